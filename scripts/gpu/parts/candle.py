"""The candle adapter: its tests, the examples and the benchmark."""

import os
import re
import subprocess
from pathlib import Path

from environment import extend_search_path, get_variable
from programs import add_program
from runner import Runner, Step


def build_bundle(bundle: Path) -> None:
    # candle's kernels are PTX for one architecture, which also runs on all later ones.
    os.environ["CUDA_COMPUTE_CAP"] = get_variable("CUDA_COMPUTE_CAP", "80")
    script = 'source scripts/env.sh; source scripts/candle/env.sh; exec cargo "$@"'
    cargo = "bash", "-euc", script, "bash"
    options = "--package", "fused-adam-candle", "--features", "cuda"
    add_program(bundle / "tests", *options, "--test", "adapter", cargo=cargo)
    add_program(bundle / "bench", *options, "--bench", "candle", cargo=cargo)


def add_cuda_libraries(runner: Runner) -> None:
    """candle links cuBLAS and cuRAND, which a machine may have only in torch's NVIDIA wheels."""
    command = runner.python, "-c", r"import sys; print(*sys.path, sep='\n')"
    roots = subprocess.check_output(command, text=True).splitlines()
    wheel_libraries = [path for root in roots for path in Path(root).glob("nvidia/*/lib")]
    toolkit = get_variable("CUDA_HOME", "/usr/local/cuda")
    extend_search_path("LD_LIBRARY_PATH", f"{toolkit}/lib64", *wheel_libraries)


def create_steps(runner: Runner) -> list[Step]:
    tests, bench = runner.scratch / "tests", runner.scratch / "bench"
    launcher = ["scripts/mock-driver/run-candle"] if runner.dry_run else []

    def list_missing_libraries() -> None:
        """Informational only: a dry run uses stubs, and torch's wheels may not include cuRAND."""
        missing = re.findall(r"(\S+) => not found", "\n".join(runner.capture("ldd", tests)))
        runner.notes.append(f"missing libraries that a GPU run needs: {' '.join(missing) or None}")

    def run_tests(*filters: str) -> None:
        runner.run(*launcher, tests, *filters)

    def run_memcheck() -> None:
        runner.sanitize("memcheck", tests, "cuda::", "--skip", "::example::", "--skip", "100_000")

    adapter_filters = "cuda::", "--skip", "::graphs::", "--skip", "::example::"
    return [
        Step("libraries", 5, list_missing_libraries),
        Step("steps", 60, lambda: runner.summarize(bench, "steps"), needs_gpu=True),
        Step("training", 30, lambda: runner.summarize(bench, "training"), needs_gpu=True),
        Step("adapter", 50, lambda: run_tests(*adapter_filters)),
        Step("graphs", 30, lambda: run_tests("cuda::graphs::"), needs_gpu=True),
        Step("example", 60, lambda: run_tests("cuda::example::gpt::"), needs_gpu=True),
        Step("finetune", 60, lambda: run_tests("cuda::example::finetune::"), needs_gpu=True),
        Step("untuned", 70, lambda: runner.summarize(bench, "untuned", "scaling"), needs_gpu=True),
        Step("memcheck", 95, run_memcheck, needs_gpu=True),
    ]
