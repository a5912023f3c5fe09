"""Inspects the call stack. An optimizer has no other way to tell which library has wrapped it."""

import inspect
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TypeVar, cast

import torch

_Function = TypeVar("_Function", bound=Callable[..., object])


def is_called_from(*packages: str) -> bool:
    """Whether the stack has a frame from one of `packages` or their submodules."""
    prefixes = tuple(f"{package}." for package in packages)
    return any(f"{module}.".startswith(prefixes) for module, _ in _iterate_frames())


def find_calling_function(module_name: str) -> str | None:
    """Returns the name of the innermost function on the stack that belongs to `module_name`."""
    frames = (frame for module, frame in _iterate_frames() if module == module_name)
    return next((frame.f_code.co_name for frame in frames), None)


def get_user_stacklevel() -> int:
    """Returns the `stacklevel` of the innermost frame outside fused_adam and torch."""
    for level, (module, _) in enumerate(_iterate_frames()):
        if module.partition(".")[0] not in ("fused_adam", "torch"):
            return level
    return 1


def disable_compile(function: _Function) -> _Function:
    """Excludes `function` from `torch.compile`, because it needs the addresses of real tensors."""
    return cast("_Function", torch.compiler.disable(function))


def _iterate_frames() -> Iterator[tuple[str, FrameType]]:
    """Yields `(module_name, frame)` pairs, from the iterating frame outwards."""
    frame = inspect.currentframe()
    while frame is not None and (frame := frame.f_back) is not None:
        yield frame.f_globals.get("__name__") or "", frame
