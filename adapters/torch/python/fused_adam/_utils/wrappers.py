"""Finds the optimizer inside the wrappers of libraries such as accelerate and Lightning."""

from torch import Tensor
from torch.optim import Optimizer


def unwrap_optimizer(optimizer: object) -> Optimizer:
    """Returns the innermost optimizer."""
    if isinstance(optimizer, Tensor):
        raise TypeError("expected optimizers, not their parameters")
    if type(optimizer).__module__.startswith("deepspeed.runtime"):
        raise TypeError(
            "a DeepSpeed engine does not expose its gradients; "
            "set gradient_clipping in its configuration"
        )
    for name in ("optimizer", "_optimizer"):
        if hasattr(inner := getattr(optimizer, name, None), "param_groups"):
            return unwrap_optimizer(inner)
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"expected optimizers, not a {type(optimizer).__name__}")
    return optimizer
