"""The PyTorch package: its tests, its benchmark and its example."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from environment import VENV_PYTHON, extend_search_path, get_variable
from runner import Runner, Step

PACKAGE = "./adapters/torch"
# The mock driver cannot run the GPU kernels of these baselines.
GPU_ONLY_BASELINES = "FusedAdam", "FlashAdamW", "bitsandbytes", "torchao"


def build_bundle(bundle: Path) -> None:
    python = get_variable("PYTHON", VENV_PYTHON)
    if not shutil.which(python):
        sys.exit(f"{python} does not exist; run `scripts/test torch`, or set PYTHON")

    def run_pip(options: str, output_directory: Path, **variables: str) -> None:
        """`options` ends with the option that takes `output_directory`."""
        command = [python, "-m", "pip", "--quiet", *options.split(), str(output_directory)]
        subprocess.check_call(command, env=os.environ | variables)

    run_pip(f"wheel {PACKAGE} --no-deps --wheel-dir", bundle)
    # DeepSpeed publishes no wheel. It compiles its operators at run time, so this one is portable.
    deepspeed = f"--group {PACKAGE}/pyproject.toml:baselines --no-build-isolation"
    run_pip(f"wheel {deepspeed} --no-deps --wheel-dir", bundle, DS_ACCELERATOR="cpu")
    # DeepSpeed's dependencies besides torch, transformers, einops, msgpack, ninja, psutil and
    # py-cpuinfo, which the GPU machine must have.
    tags = "--python-version 3.12 --platform manylinux2014_x86_64 --platform manylinux_2_28_x86_64"
    run_pip(f"download hjson pydantic --only-binary=:all: {tags} --dest", bundle / "python3.12")
    run_pip("download flashoptim expecttest torchao --no-deps --only-binary=:all: --dest", bundle)
    # bitsandbytes has 50 MB of libraries for other CUDA versions.
    run_pip("install bitsandbytes --no-deps --no-compile --target", bundle / "site")
    for library in list((bundle / "site").rglob("*.so")):
        if not library.name.endswith(("_cpu.so", "_cuda130.so")):
            library.unlink()


def get_python_command(runner: Runner) -> list[str]:
    return ["scripts/with-mock-driver", runner.python] if runner.dry_run else [runner.python]


def install_wheels(runner: Runner) -> None:
    site = runner.scratch / "site"
    os.environ["PYTHONPATH"] = f"{site}:{runner.bundle / 'site'}"
    os.environ["TORCH_EXTENSIONS_DIR"] = str(runner.scratch / "extensions")
    # DeepSpeed looks for ninja on PATH, and pip installs it in the interpreter's directory.
    extend_search_path("PATH", Path(shutil.which(runner.python) or runner.python).parent)
    # In a dry run, this builds the mock driver for this torch outside any step's timeout.
    subprocess.check_call([*get_python_command(runner), "-c", ""])
    wheels = list(runner.bundle.glob("*.whl"))
    if subprocess.call([runner.python, "-c", "import hjson, pydantic"], stderr=subprocess.DEVNULL):
        wheels += runner.bundle.glob("python3.12/*.whl")
    options = "--quiet", "--no-index", "--no-deps", "--no-compile", f"--target={site}"
    subprocess.check_call([runner.python, "-m", "pip", "install", *options, *wheels])


def run_pytest(runner: Runner, test_file: str, expression: str) -> None:
    options = "--quiet -p no:cacheprovider -m gpu --numprocesses=auto --maxprocesses=4 --tb=short"
    pytest = "env", "OMP_NUM_THREADS=2", *get_python_command(runner), "-m", "pytest"
    runner.run(*pytest, *options.split(), f"{PACKAGE}/tests/{test_file}", "-k", expression)


def run_tests(runner: Runner) -> None:
    """Runs the tests that do not need DeepSpeed's operators, and compiles those concurrently."""
    code = "import deepspeed.ops.op_builder as ops; ops.{}Builder().load()"
    operators = [] if runner.dry_run else ["CPUAdam", "FusedAdam"]
    compilers = [runner.start(runner.python, "-c", code.format(name)) for name in operators]
    # A dry run takes one file, because `scripts/test torch` runs them all on the mock driver.
    test_file = "test_gpu.py" if runner.dry_run else ""
    # The example and the benchmark have their own steps.
    expression = "not (follows_deepspeed or test_the_example or test_the_benchmark)"
    try:
        run_pytest(runner, test_file, expression)
    finally:
        # Later steps need the operators even if a test failed.
        for compiler in compilers:
            runner.wait(compiler)


def remove_stale_locks(runner: Runner) -> None:
    """A killed compilation leaves a lock file, on which torch would block forever."""
    for lock in runner.scratch.glob("extensions/*/lock"):
        lock.unlink()


def run_benchmark(runner: Runner, *sections: str) -> None:
    remove_stale_locks(runner)
    options = ["--device=cuda"]
    if runner.dry_run:
        options += ["--dry-run", *(f"--without={name}" for name in GPU_ONLY_BASELINES)]
    command = *get_python_command(runner), f"{PACKAGE}/bench", *options, *sections
    runner.summarize(*command, pattern=" {3}[^ ]+$")


def run_example(runner: Runner) -> None:
    # distilgpt2 has 350 MB, which exceeds the bundle limit. To use it, run the example once on the
    # GPU machine with network access, or copy the Hugging Face cache and set HF_HOME.
    offline, width = ("env", "HF_HUB_OFFLINE=1"), 64 if runner.dry_run else 768
    options = ["--steps=2"] if runner.dry_run else []
    code = "import huggingface_hub as hub\n"
    code += "hub.hf_hub_download('distilbert/distilgpt2', 'model.safetensors')"
    with open(os.devnull, "wb") as devnull:
        status = runner.wait(runner.start(*offline, runner.python, "-c", code, stderr=devnull))
    if status == 0:
        runner.notes.append("distilgpt2, resident and offloaded")
    else:
        runner.notes.append("distilgpt2 DID NOT RUN: it is not in the Hugging Face cache")
        runner.notes.append(f"instead, an untrained GPT-2 of width {width}, resident and offloaded")
        options.append(f"--untrained={width}")
    example = f"{PACKAGE}/examples/finetune.py"
    runner.notes += runner.capture(*offline, *get_python_command(runner), example, *options)[-1:]


def create_steps(runner: Runner) -> list[Step]:
    def run_baseline_tests() -> None:
        remove_stale_locks(runner)
        run_pytest(runner, "test_baselines.py", "follows_deepspeed")

    python = get_python_command(runner)
    return [
        Step("install", 10, lambda: runner.summarize(*python, "-m", "fused_adam")),
        # This precedes the steps that use DeepSpeed's operators, because it compiles them.
        Step("tests", 125, lambda: run_tests(runner)),
        Step("baselines", 20, run_baseline_tests, needs_gpu=True),
        Step("targets", 50, lambda: run_benchmark(runner, "targets")),
        Step("host", 15, lambda: run_benchmark(runner, "host", "loop")),
        Step("in-trainer", 20, lambda: run_benchmark(runner, "trainer")),
        Step("training", 155, lambda: run_benchmark(runner, "training")),
        Step("eight-bits", 20, lambda: run_benchmark(runner, "eight_bits")),
        Step("example", 25, lambda: run_example(runner)),
        Step("untuned", 20, lambda: run_benchmark(runner, "untuned", "lifecycle")),
    ]
