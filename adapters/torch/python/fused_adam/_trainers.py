"""Helpers for the integrations with Hugging Face's Trainer and with Lightning."""

from typing import Any

from ._optimizer import FusedOptimizer
from ._utils.options import NormGroup
from ._utils.wrappers import unwrap_optimizer


def is_fused(optimizer: Any) -> bool:
    """Whether `optimizer` is or wraps an optimizer of this package."""
    try:
        return isinstance(unwrap_optimizer(optimizer), FusedOptimizer)
    except TypeError:
        # It is not a torch optimizer, or it is inside an engine that does the clipping.
        return False


def get_norm_group(optimizer: FusedOptimizer) -> NormGroup:
    """Returns the optimizer's `norm_group`, or else "replicated", which is how both trainers clip.

    They assume that a plain gradient is the same on every rank, and reduce a DTensor's norm over
    its mesh. That is correct for one process, DDP, FSDP2 and tensor parallelism.
    """
    return "replicated" if optimizer.norm_group is None else optimizer.norm_group
