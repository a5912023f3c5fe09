"""Raises when Python code reads a weight whose gradient has been released.

Autograd checks the versions of saved tensors only. A checkpointed region, a hook or a `Function`
can fetch the weight again, and would get its updated value. So a released weight's `__class__` is
swapped until the context exits, which adds no cost to operations on other tensors.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils._pytree import tree_leaves

# A function that formats the error message of each guarded weight, keyed by `id(weight)`.
_formatters: dict[int, Callable[[], str]] = {}
_thread_state = threading.local()


class _GuardedTensor(Tensor):
    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
        if not hasattr(_thread_state, "is_exempt") and _may_depend_on_values(func, result):
            for argument in tree_leaves((args, kwargs)):
                if (format_error := _formatters.get(id(argument))) is not None:
                    raise RuntimeError(format_error())
        return result


class _GuardedParameter(_GuardedTensor, Parameter):
    pass


_GUARDED_CLASSES: dict[type, type[Tensor]] = {Tensor: _GuardedTensor, Parameter: _GuardedParameter}
_ORIGINAL_CLASSES = {guarded: original for original, guarded in _GUARDED_CLASSES.items()}
_PYTHON_CONVERSIONS = {"item", "tolist", "numpy", "__bool__", "__float__", "__int__"}


def _may_depend_on_values(func: Callable[..., Any], result: object) -> bool:
    """Whether `result` may depend on a weight's values. Its shape and its gradient do not."""
    name = getattr(func, "__name__", "")
    if name.startswith("new_") or name.endswith("_like") or func == Tensor.grad.__get__:  # type: ignore[union-attr]
        return False
    return name in _PYTHON_CONVERSIONS or any(isinstance(x, Tensor) for x in tree_leaves(result))


def install_read_guard(weight: Tensor, format_error: Callable[[], str]) -> None:
    """Makes reading `weight`'s values raise. Subclasses, such as DTensor, are not guarded."""
    if (guarded_class := _GUARDED_CLASSES.get(type(weight))) is not None:
        _formatters[id(weight)] = format_error
        weight.__class__ = guarded_class


def remove_read_guard(weight: Tensor) -> None:
    """Undoes any `install_read_guard`."""
    weight.__class__ = _ORIGINAL_CLASSES.get(type(weight), type(weight))
    _formatters.pop(id(weight), None)


def exempt_current_thread() -> None:
    """Lets the calling thread read guarded weights, so that it can update them."""
    _thread_state.is_exempt = True
