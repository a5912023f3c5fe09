#!/usr/bin/env python3
"""Trains the example in each storage format, and compares the final losses over three seeds.

The default text is the source of the rayon release that Cargo.lock pins. It is identical for every
checkout, and longer than one run reads, so the model cannot memorize it.
"""

import argparse
import json
import re
import subprocess
import tempfile
from pathlib import Path
from statistics import fmean

REPOSITORY = Path(__file__).resolve().parents[2]
STEP_COUNT = 4000
SEEDS = 1, 2, 3
FORMATS = (
    "--weights f32",
    "--weights f32 --moments bf16",
    "--weights f32 --moments int8",
    "--weights bf16",
    "--weights bf16 --moments bf16",
    "--weights bf16 --moments int8",
    "--weights bf16 --no-master-weights",
    "--weights bf16 --no-master-weights --moments int8",
    "--weights f16",
)


def run_cargo(options: str, *arguments: str) -> str:
    command = ["cargo", "--locked", *options.split(), *arguments]
    return subprocess.check_output(command, cwd=REPOSITORY, text=True)


def read_rayon_source() -> tuple[str, bytes]:
    """Returns a description and the text."""
    packages = json.loads(run_cargo("metadata --format-version 1"))["packages"]
    [root] = [Path(entry["manifest_path"]).parent for entry in packages if entry["name"] == "rayon"]
    paths = sorted(root.glob("src/**/*.rs"), key=str)
    return f"the source of {root.name}", b"".join(map(Path.read_bytes, paths))


def measure_loss(text_path: str, format_options: str, seed: int) -> float:
    options = f"{format_options} --max-grad-norm 1 --steps {STEP_COUNT} --seed {seed}"
    output = run_cargo("run --quiet --release --example train --", text_path, *options.split())
    [loss] = re.findall(r"(?m)^final loss: (\S+)", output)
    return float(loss)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="the training text")
    path = parser.parse_args().file
    description, text = (str(path), path.read_bytes()) if path else read_rayon_source()
    print(f"{STEP_COUNT} steps on {description}, {len(text)} bytes; losses in nats per byte")
    print(f"{'format':<50} {f'seeds {SEEDS}':<22} {'mean':<7} versus f32")
    means = []
    with tempfile.NamedTemporaryFile(buffering=0) as text_file:
        text_file.write(text)
        for format_options in FORMATS:
            losses = [measure_loss(text_file.name, format_options, seed) for seed in SEEDS]
            means.append(fmean(losses))
            cells = " ".join(f"{loss:.4f}" for loss in losses)
            excess = means[-1] / means[0] - 1
            print(f"{format_options:<50} {cells:<22} {means[-1]:<7.4f} {excess:+.2%}", flush=True)


if __name__ == "__main__":
    main()
