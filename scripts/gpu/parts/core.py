"""The core crate: its tests, the sanitizers and the benchmark."""

import json
import subprocess
import sys
from itertools import groupby
from pathlib import Path

from programs import add_program
from runner import Runner, Step

# A short test in which, even on a large GPU, warps advance from one tensor to the next and count
# rejected elements. Those are the parts of the update kernel that reuse shared memory.
SHARED_MEMORY_TEST = "properties::lengths_around_each_boundary"


def build_bundle(bundle: Path) -> None:
    add_program(bundle / "bench", "--bench", "step")
    add_program(bundle / "driver", "--test", "driver")
    suite = add_program(bundle / "suite", "--test", "suite")
    # A filter that matches no test would pass every sanitizer. `cuda::` is listed only with a GPU.
    if f"scalar::{SHARED_MEMORY_TEST}:" not in subprocess.check_output([suite, "--list"]).decode():
        sys.exit(f"the suite has no test {SHARED_MEMORY_TEST}")


def summarize_sweep(path: Path) -> list[str]:
    """Returns each case's fastest launch configuration in the benchmark's JSON output."""
    records = map(json.loads, path.read_text().splitlines())
    lines = []
    for (workload, row), group in groupby(records, lambda case: (case["workload"], case["row"])):
        configurations = list(group)
        best = max(configurations, key=lambda configuration: configuration["speed"])
        [default] = [configuration for configuration in configurations if configuration["default"]]
        lines.append(
            f"{workload:<9}{row:<13}{best['speed']:.3f}x at {best['threads']} threads, "
            f"{best['blocks']} blocks/SM, {best['offload_tiles']} tiles; "
            f"noise {abs(default['speed'] - 1):.1%}"
        )
    return lines


def create_steps(runner: Runner) -> list[Step]:
    suite, driver, bench = (str(runner.scratch / name) for name in ("suite", "driver", "bench"))
    bench_command = [bench, "--device=cuda", *(["--dry-run"] if runner.dry_run else [])]

    def run_benchmark(pattern: str, *sections: str) -> None:
        runner.summarize(*bench_command, *sections, pattern=pattern)

    def run_sweep() -> None:
        path = runner.scratch / "sweep.jsonl"
        runner.run(*bench_command, "sweep", "--json", path)
        runner.notes += summarize_sweep(path)

    def create_sanitizer_step(tool: str, seconds: int, *command: str) -> Step:
        return Step(tool, seconds, lambda: runner.sanitize(tool, *command), needs_gpu=True)

    untuned_pattern = "per tensor  target|^micro +f32 |targets met"
    skip_slow_tests = "--skip", "huge_", "--skip", "::reference::", "--skip", "::precision::"
    return [
        # The golden vectors take seconds, and show whether the timings are of correct results.
        Step("golden", 10, lambda: runner.run(suite, "cuda::golden::")),
        Step("steps", 70, lambda: run_benchmark("^(workload|gpt2|llama +f32 )", "steps")),
        Step("suite", 120, lambda: runner.run(suite, "cuda::")),
        Step("driver", 25, lambda: runner.run(driver)),
        Step("sweep", 30, run_sweep),
        Step("untuned", 35, lambda: run_benchmark(untuned_pattern, "untuned", "host", "lifecycle")),
        # A sanitizer slows down every launch, so memcheck skips the slowest tests. The other tools
        # are slower still, and run one test or the benchmark's dry run. Both reach every kernel.
        create_sanitizer_step("memcheck", 60, suite, "cuda::", *skip_slow_tests),
        create_sanitizer_step("racecheck", 30, suite, "--exact", f"cuda::{SHARED_MEMORY_TEST}"),
        create_sanitizer_step("synccheck", 15, suite, "--exact", f"cuda::{SHARED_MEMORY_TEST}"),
        create_sanitizer_step("initcheck", 15, *bench_command, "--dry-run", "steps", "untuned"),
        Step("scaling", 25, lambda: run_benchmark("targets met|^dry run", "scaling")),
    ]
