"""Inspects the class and the memory layout of a tensor."""

import torch
from torch import Tensor

CPU, META = torch.device("cpu"), torch.device("meta")


def is_wrapper_subclass(tensor: Tensor) -> bool:
    """Whether `tensor` overrides `__torch_dispatch__`, so that its storage may lack its values."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_strided(tensor: Tensor) -> bool:
    """Whether `tensor` is neither sparse nor nested."""
    return tensor.layout == torch.strided and not tensor.is_nested


def is_expanded(tensor: Tensor) -> bool:
    """Whether `tensor` repeats elements through a stride of 0."""
    dims = zip(tensor.shape, tensor.stride(), strict=True)
    return any(size != 1 and stride == 0 for size, stride in dims)


def has_same_layout(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors of one shape hold the same logical element at each offset."""
    dims = zip(first.shape, first.stride(), second.stride(), strict=True)
    return first.numel() == 0 or all(size == 1 or left == right for size, left, right in dims)


def is_dense(tensor: Tensor) -> bool:
    """Whether `tensor` is contiguous in some permutation of its dimensions."""
    # `empty_like` preserves the strides of dense tensors only.
    return tensor.is_contiguous() or has_same_layout(tensor, torch.empty_like(tensor, device=META))


def from_bytes(data: bytearray, dtype: torch.dtype) -> Tensor:
    """Copies `data` into a flat tensor in host memory."""
    if not data:
        return torch.empty(0, dtype=dtype, device=CPU)
    # The clone has torch's alignment, and a storage that can be shared and resized.
    return torch.frombuffer(data, dtype=dtype).clone()


def get_version(tensor: Tensor) -> int:
    """Returns `tensor`'s version counter, or 0 for an inference tensor, which has none."""
    return 0 if tensor.is_inference() else tensor._version
