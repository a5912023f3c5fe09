"""Checks whether a tensor's storage holds its values, and whether it is shared."""

import sys

import torch
from torch import Tensor

from .tensors import CPU, is_strided, is_wrapper_subclass


def check_storage(tensor: Tensor, name: str) -> None:
    """Raises unless `tensor`'s storage holds all its elements. torch would read past the end."""
    if tensor.is_meta:
        raise ValueError(f"{name} is on meta, where a tensor has no values; materialize it first")
    if (required_bytes := _get_required_bytes(tensor)) and (
        actual_bytes := tensor.untyped_storage().nbytes()
    ) < required_bytes:
        raise ValueError(
            f"{name} has a storage of {actual_bytes} bytes, but needs {required_bytes}; "
            "it was resized, so restore the storage and its values first"
        )


def is_readable(tensor: Tensor) -> bool:
    """Whether `tensor`'s storage is large enough, and its negation bit is clear."""
    if tensor.is_neg():
        return False
    required_bytes = _get_required_bytes(tensor)
    return required_bytes == 0 or tensor.untyped_storage().nbytes() >= required_bytes


def _get_required_bytes(tensor: Tensor) -> int:
    if is_wrapper_subclass(tensor) or not is_strided(tensor):
        return 0
    if tensor.numel() == 0 or tensor._is_zerotensor():
        return 0
    dims = zip(tensor.shape, tensor.stride(), strict=True)
    last_offset = int(tensor.storage_offset()) + sum((size - 1) * stride for size, stride in dims)
    return (last_offset + 1) * tensor.element_size()


def _count_references(tensor: Tensor) -> tuple[int, int]:
    """Returns the storage's use count, and the reference count of the view's base."""
    use_count = torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)
    if tensor._base is None:
        return use_count, 0
    # A view keeps its base alive, even if nothing else can reach the base.
    return use_count - 1, sys.getrefcount(tensor._base)


# Both counts include internal references, whose number depends on the versions of Python and torch.
_UNSHARED_COUNTS = _count_references(torch.empty(1, device=CPU).view(1))


def is_aliased(tensor: Tensor) -> bool:
    """Whether another tensor or process shares `tensor`'s storage."""
    if tensor.is_cpu and tensor.is_shared():
        return True
    counts = zip(_count_references(tensor), _UNSHARED_COUNTS, strict=True)
    return any(actual > unshared for actual, unshared in counts)
