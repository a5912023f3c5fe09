"""Stores Rust executables in a bundle, compressed, and unpacks them."""

import gzip
import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path


def add_program(path: Path, *cargo_options: str, cargo: Sequence[str] = ("cargo",)) -> str:
    """Builds one executable and stores it as `path`.gz. Returns its path in the build directory."""
    command = [*cargo, "build", "--release", "--locked", *cargo_options]
    output = subprocess.check_output([*command, "--message-format=json-render-diagnostics"])
    messages = map(json.loads, output.splitlines())
    executables: list[str] = [entry["executable"] for entry in messages if entry.get("executable")]
    if len(executables) != 1:
        sys.exit(f"expected one executable for {cargo_options}, but cargo built {executables}")
    subprocess.check_call(["strip", "--strip-debug", "-o", path, executables[0]])
    path.with_suffix(".gz").write_bytes(gzip.compress(path.read_bytes(), compresslevel=6))
    path.unlink()
    return executables[0]


def unpack_programs(bundle: Path, output_directory: Path) -> None:
    for archive in bundle.glob("*.gz"):
        program = output_directory / archive.stem
        program.write_bytes(gzip.decompress(archive.read_bytes()))
        program.chmod(0o755)
