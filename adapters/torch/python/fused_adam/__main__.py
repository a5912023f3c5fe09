"""Prints the version, the backends in this build, and the device that a step would run on."""

import torch

from ._native import VERSION, get_gpu_backends
from ._utils.devices import USES_TORCH_THREADS, get_native_device


def _select_device() -> tuple[str, str]:
    """Returns a description of the device, and the reason for selecting it."""
    if not torch.cuda.is_available():
        has_gpu_support = torch.version.cuda or torch.version.hip
        reason = "torch finds no GPU" if has_gpu_support else "this torch is built for the CPU only"
        return _describe_cpu(), reason
    try:
        gpu = get_native_device(torch.cuda.current_device())
    except RuntimeError as error:
        return _describe_cpu(), f"parameters on a GPU will be rejected, because {error}"
    description = gpu.describe(torch.get_num_threads())
    return description, "it is torch's current GPU; each parameter is updated on its own device"


def _describe_cpu() -> str:
    pool = "torch's intra-op threads" if USES_TORCH_THREADS else "a separate thread pool"
    return f"{get_native_device(None).describe(torch.get_num_threads())}, on {pool}"


def main() -> None:
    """Prints the report."""
    gpus = [f"{name} ({architectures})" for name, architectures in get_gpu_backends().items()]
    device, reason = _select_device()
    print(f"fused_adam {VERSION}, torch {torch.__version__}")
    print("backends:", ", ".join([*gpus, "CPU"]))
    print("device:", device)
    print("reason:", reason)


if __name__ == "__main__":
    main()
