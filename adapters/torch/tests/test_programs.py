"""The installed package, the example and the benchmark."""

import re
import subprocess
import sys
from importlib import metadata, resources
from pathlib import Path

import pytest

import fused_adam
from support import run_python

PACKAGE = Path(__file__).parents[1]


def test_main_module_reports_the_device_and_reason(device):
    output = run_python("-m", "fused_adam", device=device)
    version, backends, device_line, reason = output.splitlines()
    assert version.startswith(f"fused_adam {metadata.version('fused-adam')},")
    assert re.fullmatch(r"backends: (\w+ \(.+\), )*CPU", backends)
    assert device_line.startswith("device: CPU") == (device == "cpu")
    assert re.fullmatch("reason: .*(CPU only|GPU).*", reason)


def test_package_ships_type_information():
    names = {file.name for file in resources.files(fused_adam).iterdir()}
    assert {"py.typed", "_native.pyi"} <= names


@pytest.mark.skipif(sys.platform != "linux", reason="reads ELF files and /proc")
class TestOnLinux:
    def test_native_module_is_abi3_and_links_neither_torch_nor_cuda(self):
        assert fused_adam._native.__file__.endswith(".abi3.so")
        libraries = subprocess.check_output(["ldd", fused_adam._native.__file__], text=True)
        assert "libc.so" in libraries
        assert not re.search("libtorch|libc10|libcuda|libpython", libraries)

    def test_step_uses_torch_threads_and_thread_count(self):
        busy_counts = run_python(Path(__file__).with_name("count_busy_threads.py"), "3", "1", "2")
        assert busy_counts.split() == ["3", "1", "2"]


@pytest.mark.parametrize(
    "device, options, curve_count, max_loss_ratio",
    [
        pytest.param("cpu", [], 2, 0.8, marks=pytest.mark.network, id="distilgpt2"),
        pytest.param("cuda", ["--untrained=128"], 3, 0.97, marks=pytest.mark.gpu, id="untrained"),
    ],
)
def test_the_example_matches_torch(device, options, curve_count, max_loss_ratio):
    output = run_python(PACKAGE / "examples/finetune.py", "--steps=9", *options, device=device)
    rows = [line.split()[1:] for line in output.splitlines() if line[:4].strip().isdigit()]
    assert [len(row) for row in rows] == [curve_count] * 9
    losses = [float(row[-1]) for row in rows]
    assert sum(losses[-3:]) < max_loss_ratio * sum(losses[:3])


def test_the_benchmark_prints_every_table(device):
    # The mock driver cannot run the GPU kernels of these baselines.
    exclusions = ["--without=FusedAdam", "--without=FlashAdamW"] if device == "cuda" else []
    # These baselines are not test dependencies.
    exclusions += ["--without=bitsandbytes", "--without=torchao"]
    output = run_python(PACKAGE / "bench", "--dry-run", *exclusions, device=device)
    assert f"timing on {device}" in output
    labels = "gpt2  bf16 offload", "huge  f32 clip", "10 tensors", "tiny  load", "4 layers"
    if device == "cuda":
        labels += "fused_adam, mapped", "DeepSpeedCPUAdam"
    for label in (*labels, "gpt2  f32 Trainer", "lora  f32 Trainer"):
        assert re.search(rf"^{label}.* \d", output, re.MULTILINE)
