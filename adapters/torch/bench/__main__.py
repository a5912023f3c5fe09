"""Benchmarks fused_adam against torch's and DeepSpeed's optimizers, interleaved in one process.

python adapters/torch/bench [--device cuda] [SECTION...]
"""

import argparse
import os

import torch


def main() -> None:
    """Runs the sections named on the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help="default: all")
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device)
    parser.add_argument("--rounds", type=int, default=11, help="samples for each median")
    parser.add_argument("--dry-run", action="store_true", help="smoke test with tiny sizes")
    parser.add_argument(
        "--without",
        action="append",
        default=[],
        choices=["DeepSpeedCPUAdam", "FusedAdam", "FlashAdamW", "bitsandbytes", "torchao"],
        help="exclude a baseline; each of these compiles kernels on first use",
    )
    args = parser.parse_args()

    # DeepSpeed reads this when it is imported.
    os.environ.setdefault("DS_ACCELERATOR", args.device)
    import deepspeed

    import fused_adam.__main__
    import sections
    from timing import Harness

    if unknown := set(args.sections) - set(sections.SECTIONS):
        parser.error(f"unknown section {unknown.pop()}; choose from {', '.join(sections.SECTIONS)}")
    fused_adam.__main__.main()
    print(f"timing on {args.device}, against DeepSpeed {deepspeed.__version__}")
    if args.dry_run:
        print("Dry run: the timings are not meaningful.")
    torch.manual_seed(0)
    rounds = 1 if args.dry_run else args.rounds
    harness = Harness(torch.device(args.device), rounds, args.dry_run, frozenset(args.without))
    for name in args.sections or sections.SECTIONS:
        print(f"\n{name}: {sections.SECTIONS[name].__doc__}")
        sections.SECTIONS[name](harness)


if __name__ == "__main__":
    main()
