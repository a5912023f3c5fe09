"""Connects the native module to torch, and opens its devices."""

import functools

import torch
import torch.distributed as dist
from torch import Tensor

from .._native import Device, load_libtorch

# With the inspector, the native module checks each operand's storage. Without it, Python must call
# `is_readable` on a tensor before passing it.
HAS_INSPECTOR, USES_TORCH_THREADS = load_libtorch(torch._C.__file__, torch.empty(0, device="cpu"))


@functools.cache
def get_native_device(gpu_index: int | None) -> Device:
    """Returns a GPU, or the CPU for `None`. It is never closed, since that would select it."""
    if gpu_index is None:
        return Device()
    with torch.cuda.device(gpu_index):
        return Device(gpu_index, is_hip=bool(torch.version.hip))


def is_foreign(tensor: Tensor) -> bool:
    """Whether `tensor` is on an accelerator that the crate has no driver for, such as an XPU."""
    return not (tensor.is_cpu or tensor.is_cuda or tensor.is_meta)


def is_capturing() -> bool:
    """Whether the current stream is capturing a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def get_world_size() -> int:
    """Returns the number of ranks, which is 1 without a process group."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
