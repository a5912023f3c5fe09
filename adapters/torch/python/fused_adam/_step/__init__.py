"""One fused step: `batch.py` collects the parameters, and `step.py` updates them."""
