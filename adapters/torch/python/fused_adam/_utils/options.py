"""Validates options, and normalizes them to built-in Python types.

`torch.load` rejects a checkpoint that contains NumPy scalars or a configuration library's lists.
"""

from collections.abc import Iterable
from enum import Enum
from numbers import Integral, Real
from typing import Any, Literal, TypeAlias

import torch.distributed as dist
from torch import Tensor

from .._native import parse_moments

NormGroup: TypeAlias = "dist.ProcessGroup | Literal['replicated'] | None"

# These determine how state is stored. A group has them only if the user has set them there, since
# distributed checkpointing needs live and saved groups, torch's included, to have the same keys.
STORAGE_OPTIONS = ("moments", "master_weights", "offload", "ema")
# These apply to all groups, and are attributes of the optimizer.
GLOBAL_OPTIONS = ("max_grad_norm", "max_tensor_norm", "seed", "norm_group")

_FLOAT_OPTIONS = ("lr", "eps", "weight_decay", "ema", "max_grad_norm", "max_tensor_norm")


def normalize_options(options: dict[str, Any]) -> dict[str, Any]:
    """Converts the values to built-in types. Tensors stay, since they may be updated in place."""
    return {key: _normalize_option(key, value) for key, value in options.items()}


def _normalize_option(key: str, value: Any) -> Any:
    if key == "moments":
        return parse_moments(value)
    if key == "offload" and isinstance(value, str):
        return {"cpu": True, "mapped": "mapped"}.get(value.lower(), value)
    if key == "ema" and value is False:
        return None
    if key == "betas" and isinstance(value, Iterable) and not isinstance(value, Tensor):
        return tuple(map(_normalize_float, value))
    return _normalize_float(value) if key in _FLOAT_OPTIONS else _normalize_scalar(value)


def _normalize_float(value: Any) -> Any:
    is_number = hasattr(value, "__float__") and not isinstance(value, Tensor)
    return float(value) if is_number and type(value) not in (int, bool) else value


def _normalize_scalar(value: Any) -> Any:
    """Converts only numbers, since schedulers and users add arbitrary values to a group."""
    if type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0:
        return value.item()
    if isinstance(value, bool | Enum) or not isinstance(value, Real):
        return value
    return int(value) if isinstance(value, Integral) else float(value)


def parse_max_norm(name: str, value: Any) -> float | None:
    """Returns `None` for no clipping, which 0 means in Hugging Face's Trainer and in DeepSpeed."""
    if value is None:
        return None
    if not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number or None, not {value!r}")
    if not (max_norm := float(value)) >= 0:
        raise ValueError(f"{name} must be above 0, or 0 or None not to clip, not {max_norm}")
    return max_norm or None


def check_norm_group(norm_group: object) -> None:
    """Raises unless `norm_group` is a `NormGroup`."""
    if norm_group not in (None, "replicated") and not (
        dist.is_available() and isinstance(norm_group, dist.ProcessGroup)
    ):
        raise ValueError(f"norm_group must be a process group or 'replicated', not {norm_group!r}")


def check_global_options(optimizer: object, group: dict[str, Any]) -> None:
    """Raises if `group` sets a global option to another value than `optimizer` has."""
    for key in GLOBAL_OPTIONS:
        if key in group and group[key] != getattr(optimizer, key):
            raise ValueError(
                f"{key} spans all groups, so give it to the optimizer or set optimizer.{key}; "
                f"a group has {group[key]!r}, and the optimizer {getattr(optimizer, key)!r}"
            )


def is_offloaded(group: dict[str, Any], defaults: dict[str, Any]) -> bool:
    """Whether the CPU updates the group, as with `offload=True`."""
    offload = group["offload"] if "offload" in group else defaults.get("offload")
    return offload.lower() == "cpu" if isinstance(offload, str) else bool(offload)
