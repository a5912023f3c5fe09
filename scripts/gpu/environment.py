"""The directories of scripts/env.sh, and helpers for environment variables."""

import os
from pathlib import Path


def get_variable(name: str, default: str | Path) -> str:
    """Returns the environment variable `name`, or `default` if it is unset or empty."""
    return os.environ.get(name) or str(default)


def extend_search_path(name: str, *directories: str | Path, prepend: bool = False) -> None:
    """Adds `directories` to the colon-separated environment variable `name`."""
    current = os.environ.get(name, "")
    entries = [*directories, current] if prepend else [current, *directories]
    os.environ[name] = ":".join(str(entry) for entry in entries if entry)


def enter_repository() -> None:
    os.chdir(REPOSITORY)
    extend_search_path("PATH", TOOLS / "cuda/bin", prepend=True)


REPOSITORY = Path(__file__).resolve().parents[2]
TOOLS = REPOSITORY / get_variable("FUSED_ADAM_TOOLS", Path.home() / ".cache/fused-adam")
TARGET = REPOSITORY / get_variable("CARGO_TARGET_DIR", "target")
BUNDLES = REPOSITORY / get_variable("FUSED_ADAM_BUNDLES", "bundle")
VENV_PYTHON = TOOLS / "venv/bin/python"
