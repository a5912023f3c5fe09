"""The tch adapter: its tests and its benchmark."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

from environment import TARGET, TOOLS, extend_search_path, get_variable
from programs import add_program
from runner import Runner, Step

# Each tch release supports one libtorch version, and the programs load the libtorch of the GPU
# machine's torch. These three must match it. TCH_PYTHON is for the build and for dry runs.
TCH_VERSION = get_variable("TCH_VERSION", "0.24.0")
TCH_TORCH = get_variable("TCH_TORCH", "2.11")
TCH_PYTHON = get_variable("TCH_PYTHON", TOOLS / "venv-oldest/bin/python")


def query_torch_metadata(python: str, expression: str) -> str:
    """Evaluates `expression` on torch's package metadata. Importing torch would take seconds."""
    code = f"import importlib.metadata as m; print(m.distribution('torch').{expression})"
    return subprocess.check_output([python, "-c", code], text=True).strip()


def export_libtorch(python: str) -> None:
    libtorch = os.environ["LIBTORCH"] = query_torch_metadata(python, "locate_file('torch')")
    extend_search_path("LD_LIBRARY_PATH", f"{libtorch}/lib", prepend=True)


def build_bundle(bundle: Path) -> None:
    if not shutil.which(TCH_PYTHON):
        sys.exit(f"{TCH_PYTHON} does not exist; run `scripts/test torch`, or set TCH_PYTHON")
    export_libtorch(TCH_PYTHON)
    # Another tch version needs another lock file, so build in a copy of the checkout.
    checkout = TARGET / "tch-bundle/source"
    shutil.rmtree(checkout, ignore_errors=True)
    for name in subprocess.check_output(["git", "ls-files", "-z"], text=True).split("\0")[:-1]:
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(name, checkout / name, follow_symlinks=False)
    os.environ["CARGO_TARGET_DIR"] = str(checkout.with_name("target"))
    with contextlib.chdir(checkout):
        subprocess.check_call(["cargo", "update", "--quiet", "tch", "--precise", TCH_VERSION])
        add_program(bundle / "tests", "--package", "fused-adam-tch", "--test", "tch")
        add_program(bundle / "bench", "--package", "fused-adam-tch", "--bench", "step")


def select_libtorch(runner: Runner) -> None:
    if runner.dry_run:
        runner.python = TCH_PYTHON
    export_libtorch(runner.python)


def create_steps(runner: Runner) -> list[Step]:
    def get_command(program: str) -> list[str]:
        path = str(runner.scratch / program)
        if runner.dry_run:
            launcher = "scripts/mock-driver/run_libtorch.py"
            return ["scripts/with-mock-driver", runner.python, launcher, path]
        # The linker drops libtorch's CUDA library, because no program references its symbols.
        return ["env", f"LD_PRELOAD={os.environ['LIBTORCH']}/lib/libtorch.so", path]

    def check_version() -> None:
        version = query_torch_metadata(runner.python, "version")
        runner.notes.append(f"tch {TCH_VERSION} needs torch {TCH_TORCH}, and this is {version}")
        if not version.startswith(f"{TCH_TORCH}."):
            raise ValueError(runner.notes[-1])

    def run_benchmark() -> None:
        options = ["--dry-run"] if runner.dry_run else []
        runner.summarize(*get_command("bench"), "--workload", "gpt2,lora,tiny,odd", *options)
        if not any(line.startswith("device: CUDA") for line in runner.notes):
            raise ValueError("the benchmark did not print `device: CUDA`")

    return [
        Step("libtorch", 5, check_version),
        Step("adapter", 25, lambda: runner.run(*get_command("tests"), "cuda::")),
        Step("steps", 20, run_benchmark),
    ]
