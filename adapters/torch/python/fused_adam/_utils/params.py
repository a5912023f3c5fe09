"""Identifies parameters by their position in an optimizer's groups."""

from collections.abc import Iterator
from typing import Any, TypeAlias

from torch import Tensor

from .._native import describe_param

ParamGroup: TypeAlias = dict[str, Any]
# The index of a parameter's group, and the parameter's index in that group.
Position: TypeAlias = tuple[int, int]
# `(position, param, grad)`.
ParamGrad: TypeAlias = tuple[Position, Tensor, Tensor]


def iterate_params(groups: list[ParamGroup]) -> Iterator[tuple[Position, Tensor, ParamGroup]]:
    """Yields `(position, param, group)` for each parameter."""
    for group_index, group in enumerate(groups):
        for index, param in enumerate(group["params"]):
            yield (group_index, index), param, group


def is_fsdp1_param(param: Tensor) -> bool:
    """Whether `param` is an FSDP1 flat parameter, or a view of one."""
    return getattr(param, "_fsdp_flattened", False) or getattr(param, "_is_flat_param", False)


class prefix_errors:
    """A context manager that puts a parameter's name before a `TypeError` or `ValueError`."""

    __slots__ = ("_groups", "_position")

    def __init__(self, groups: list[ParamGroup], position: Position) -> None:
        self._groups, self._position = groups, position

    def __enter__(self) -> None:
        pass

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, TypeError | ValueError):
            error.args = (f"{describe_param(self._groups, self._position)}: {error}",)
