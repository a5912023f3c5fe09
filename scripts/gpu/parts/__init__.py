"""The parts of the GPU check. Their functions run in the repository's root."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from parts import candle, core, pytorch, tch
from runner import Runner, Step


@dataclass(frozen=True)
class Part:
    build: Callable[[Path], None]  # fills an empty bundle directory
    create_steps: Callable[[Runner], list[Step]]  # test_runner.py limits their total `seconds`
    prepare: Callable[[Runner], None] = lambda runner: None  # runs first, with no timeout


PARTS = {
    "core": Part(core.build_bundle, core.create_steps),
    "torch": Part(pytorch.build_bundle, pytorch.create_steps, pytorch.install_wheels),
    "candle": Part(candle.build_bundle, candle.create_steps, candle.add_cuda_libraries),
    "tch": Part(tch.build_bundle, tch.create_steps, tch.select_libtorch),
}
