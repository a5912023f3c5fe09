#!/usr/bin/env python3
"""Runs what bundle.py built on an NVIDIA GPU, in under 8 minutes, and prints a table of results.

It needs CUDA 13.0 and Python 3.12 with torch, but neither Rust nor a network. PYTHON selects the
interpreter that has torch. All output goes to PART.log in $OUT, or else in bundle/logs. If a step
fails, the others still run, and the exit status is 1.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import environment
from environment import extend_search_path, get_variable
from parts import PARTS
from programs import unpack_programs
from runner import Runner, Step

QUERY_GPU = "nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv,noheader"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("steps", nargs="*", default=[], help="the steps to run (default: all)")
    parser.add_argument("--dry-run", action="store_true", help="use the mock driver and tiny sizes")
    args = parser.parse_intermixed_args()
    part, bundle = PARTS[args.part], environment.BUNDLES / args.part
    if not (bundle / "VERSION").exists():
        parser.error(f"{bundle} is not built; run scripts/gpu/bundle.py {args.part} first")

    environment.enter_repository()
    os.environ.update(PYTHONUNBUFFERED="1", FUSED_ADAM_REQUIRE="cuda")
    extend_search_path("PATH", get_variable("CUDA_HOME", "/usr/local/cuda") + "/bin")
    use_venv = args.dry_run and environment.VENV_PYTHON.exists()
    python = get_variable("PYTHON", environment.VENV_PYTHON if use_venv else "python3")
    log_path = Path(get_variable("OUT", "bundle/logs"), f"{args.part}.log").absolute()
    log_path.parent.mkdir(parents=True, exist_ok=True)
    # Steps have their own process groups, so unwind on SIGTERM in order to kill them.
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    with tempfile.TemporaryDirectory() as scratch, log_path.open("wb", buffering=0) as log:
        runner = Runner(bundle, Path(scratch), log, python, args.dry_run)
        machine_step = Step("machine", 10, lambda: runner.run(*QUERY_GPU), needs_gpu=True)
        steps = [machine_step, *part.create_steps(runner)]
        names = [step.name for step in steps]
        if unknown_names := set(args.steps).difference(names):
            parser.error(f"{args.part} has no step {min(unknown_names)}; it has {' '.join(names)}")
        if args.dry_run:
            subprocess.check_call(["scripts/build-mock-driver", "cuda"])
            extend_search_path("LD_LIBRARY_PATH", environment.TARGET / "mock-driver", prepend=True)
        unpack_programs(bundle, runner.scratch)
        part.prepare(runner)
        title = f"{args.part} at {(bundle / 'VERSION').read_text().strip()}"
        passed = runner.run_steps(title, steps, args.steps or names)
    print(f"The log is {log_path}")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
