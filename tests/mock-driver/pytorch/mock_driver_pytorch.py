"""Selects a replacement for each of torch's CUDA kernels.

`import torch` calls `install`, which the adjacent dist-info directory registers as an entry point.
"""

import atexit
import ctypes
import functools
import os
from collections.abc import Callable

import torch
from torch import Tensor

# The CUDA implementations of these operators only manage or copy memory, and launch no kernel.
_KERNEL_FREE_OPERATORS = {
    "_efficientzerotensor",
    "_fused_sdp_choice",
    "_local_scalar_dense",
    "_pin_memory",
    "empty",
    "empty_strided",
    "is_pinned",
    "is_set_to",
    "record_stream",
    "resize_",
    "set_",
}

_library = torch.library.Library("aten", "IMPL")


def install() -> None:
    """Replaces the kernels, and disables the libraries that have no CPU equivalent."""
    operators = ctypes.CDLL(os.environ["MOCK_DRIVER_OPERATORS"])
    _replace_kernels(operators)
    _avoid_fused_operators()
    torch.cuda._sleep = lambda cycles: torch.cuda.check_error(operators.stall_current_stream())

    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)

    # The driver's own exit handler drains the queue too late to run torch's operators.
    atexit.register(ctypes.CDLL("libcuda.so.1").mock_driver_drain)


def _replace_kernels(operators: ctypes.CDLL) -> None:
    for op in torch._C._dispatch_get_all_op_names():
        namespace, _, name = op.partition("::")
        packet, _, overload = name.partition(".")
        if namespace != "aten" or not _has_kernel(op, "CUDA") or packet in _KERNEL_FREE_OPERATORS:
            continue
        results = torch._C._get_schema(f"aten::{packet}", overload).returns
        if any(result.alias_info and not result.alias_info.is_write for result in results):
            continue  # A view operator launches no kernel.
        if packet.startswith("_foreach_") and _has_kernel(op, "CompositeExplicitAutograd"):
            # The composite code loops over the tensors, which may be on different devices.
            operators.replace_with_composite_code(name.encode())
        elif packet == "native_dropout":
            # Its CPU code calls other operators, so it uses the GPU's random generator.
            operators.replace_with_cpu_code(name.encode())
        else:
            operators.replace_with_host_kernel(name.encode())
    operators.replace_with_copy(b"copy_")


def _avoid_fused_operators() -> None:
    """Makes torch use the CPU's decomposition where it would select a GPU-only operator."""

    def cast_and_apply(
        operator: Callable[..., Tensor], tensor: Tensor, dim: int, dtype: torch.dtype | None = None
    ) -> Tensor:
        return operator(tensor.to(dtype or tensor.dtype), dim, False)

    aten = torch.ops.aten
    for name, implementation in {
        "softmax.int": functools.partial(cast_and_apply, aten._softmax),
        "log_softmax.int": functools.partial(cast_and_apply, aten._log_softmax),
        "_fused_rms_norm": aten._fused_rms_norm.default.decompose,
    }.items():
        _library.impl(name, implementation, "AutogradCUDA")


def _has_kernel(operator: str, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator, key)
