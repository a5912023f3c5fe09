"""`release_gradients`: steps and gradient accumulation that run during the backward pass."""
