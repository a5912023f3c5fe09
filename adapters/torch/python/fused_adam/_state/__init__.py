"""The contents of `optimizer.state`: their schema, their conversion, and saving and loading."""
