"""maturin's build backend, with the nvcc from NVIDIA's wheels as a fallback."""

import os
from importlib import metadata

from maturin import *  # noqa: F403 - pip looks up the hooks in this module


def _append_nvcc_to_path() -> None:
    try:
        files = metadata.files("nvidia-cuda-nvcc") or []
    except metadata.PackageNotFoundError:
        return
    nvcc_dirs = [os.path.dirname(file.locate()) for file in files if file.name == "nvcc"]
    # The crate's build searches CUDA_HOME, CUDA_PATH and then PATH for the first nvcc that compiles
    # the kernels, so the wheel's nvcc is used only if all others are missing or broken.
    os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), "/usr/local/cuda/bin", *nvcc_dirs])


# Otherwise cudarc queries the nvcc on PATH, and fails on a version newer than it supports. The
# package calls only driver functions that exist in every version.
os.environ.setdefault("CUDARC_CUDA_VERSION", "13000")
os.environ["MATURIN_NO_MISSING_BUILD_BACKEND_WARNING"] = "1"
_append_nvcc_to_path()
