"""Decides which tensors the fused step supports, and raises errors for the others."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .devices import is_foreign
from .dtensor import get_local_tensor, is_dtensor
from .options import is_offloaded
from .params import ParamGroup
from .storage import check_storage
from .tensors import is_dense, is_expanded, is_strided, is_wrapper_subclass

_SUPPORTED_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def check_supported(tensor: Tensor, role: str, is_offloaded: bool) -> None:
    """Raises unless the fused step supports `tensor`'s layout, dtype, class and device."""
    if not is_strided(tensor):
        raise TypeError(f"the {role} is sparse or nested, and only dense tensors are supported")
    if tensor.dtype not in _SUPPORTED_DTYPES:
        raise TypeError(f"the {role} is {tensor.dtype}, not float32, float16 or bfloat16; cast it")
    if is_wrapper_subclass(tensor):
        name = type(tensor).__name__
        raise TypeError(f"the {role} is a {name}, and DTensor is the only supported wrapper")
    if tensor.is_meta or (is_foreign(tensor) and not is_offloaded):
        raise ValueError(
            f"the {role} is on {tensor.device}, not on the CPU or a CUDA or HIP GPU"
            + ("" if tensor.is_meta else "; any other accelerator needs offload=True")
        )
    check_storage(tensor, f"the {role}")


def check_writable(tensor: Tensor, role: str) -> None:
    """Raises unless the step can write `tensor`'s values directly to its storage."""
    if tensor.is_neg() or tensor._is_zerotensor():
        raise ValueError(
            f"the {role} is a lazy negation or a lazy zero, whose memory does not hold its values; "
            "replace it by its clone()"
        )


def check_shape(tensor: Tensor, expected: Tensor, name: str) -> None:
    """Raises unless `tensor` has the shape of `expected`."""
    if tensor.shape != expected.shape:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, not {tuple(expected.shape)}")


def check_device(tensor: Tensor, weight: Tensor, name: str) -> None:
    """Raises unless `tensor` is on `weight`'s device."""
    if tensor.device != weight.device:
        raise ValueError(f"{name} is on {tensor.device}, and the weight on {weight.device}")


def check_dtensor_matches(tensor: Tensor, param: Tensor, name: str) -> None:
    """Raises unless both or neither of `tensor` and `param` are DTensors."""
    if is_dtensor(tensor) != is_dtensor(param):
        expected = "a DTensor" if is_dtensor(param) else "a plain tensor"
        actual = type(tensor).__name__
        raise TypeError(f"{name} must be {expected}, as its parameter is, but is a {actual}")


def needs_torch_fallback(optimizer: Optimizer, param: Tensor, group: ParamGroup) -> bool:
    """Whether torch's Adam updates `param`. The classes that replace DeepSpeed's never use it."""
    has_fallback = isinstance(optimizer, torch.optim.Adam)
    return has_fallback and get_fallback_reason(param, group, optimizer.defaults) is not None


def get_fallback_reason(param: Tensor, group: ParamGroup, defaults: dict[str, Any]) -> str | None:
    """Says why only torch can update `param`. Returns `None` if the fused step can, or neither."""
    weight = get_local_tensor(param)
    if not is_strided(weight) or weight.is_meta:
        return None
    if group.get("differentiable"):
        return "differentiable=True"
    if weight.dtype == torch.float64 or weight.is_complex():
        return f"a weight of {weight.dtype}"
    if is_wrapper_subclass(weight):
        return f"a {type(weight).__name__}"
    if is_foreign(weight) and not is_offloaded(group, defaults):
        return f"a weight on {weight.device}"
    return None if is_dense(weight) or is_expanded(weight) else "a non-dense weight"
