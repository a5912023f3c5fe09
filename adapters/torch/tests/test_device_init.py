"""If a build cannot use the GPU, the error must explain how to install one that can."""

import re
import subprocess
import sys
from unittest import mock

import pytest
import torch

from fused_adam import _native
from fused_adam._utils.devices import get_native_device

REINSTALL = "pip install --force-reinstall --no-deps --no-cache-dir"


@pytest.mark.gpu
@pytest.mark.usefixtures("driver")
@pytest.mark.parametrize(
    "machine, advice",
    [
        ("uncovered-gpu", f"a CUDA 12 toolkit.* CUDA_HOME .*FUSED_ADAM_CUDA_ARCH=50.*{REINSTALL}"),
        (
            "old-driver",
            r"supports CUDA 11.4.*; update the driver\. If the package has to be rebuilt",
        ),
    ],
)
def test_advice_for_old_gpu_or_driver(machine, advice, monkeypatch):
    # An opened GPU has already loaded its kernels, so this needs a subprocess.
    program = "from fused_adam._utils import devices; devices.get_native_device(0)"
    monkeypatch.setenv("MOCK_DRIVER_MACHINE", machine)
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    error = result.stderr.splitlines()[-1]
    assert re.match(f"RuntimeError: CUDA is unavailable: .*{advice}", error), result.stderr


def test_advice_for_rocm_torch():
    if "HIP" in _native.get_gpu_backends():
        pytest.skip("this build has HIP")
    with (
        mock.patch.object(torch.version, "hip", "7.0"),
        mock.patch.object(torch.cuda, "device"),
        pytest.raises(RuntimeError, match=f"without the `hip` feature.*{REINSTALL} .*features=hip"),
    ):
        get_native_device.__wrapped__(0)
