"""Stores new and converted state, after the step has been validated.

torch updates state in place, in any format, and programs keep references to its tensors. The fused
step needs one exact format. So a tensor is converted by assigning its `.data`, as `Module.to` does.
If its storage is shared, the tensor stays, and each step updates a copy and writes the result back.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from .._utils.dtensor import is_dtensor
from .._utils.storage import is_aliased
from .._utils.tensors import is_expanded, is_strided
from .mapped import is_mapped
from .remainder import merge_remainder
from .schema import COUNTER_KEYS, REMAINDER_KEYS, TENSOR_KEYS, StateEntry


class StateUpdates:
    """The entries that one step creates or converts. Nothing changes before `commit`."""

    def __init__(self, state: dict[Tensor, Any]) -> None:
        self._state = state
        self._entries: list[tuple[Tensor, StateEntry]] = []
        # Initial entries. Allocating like one of them is much faster than `convert_state`.
        self._templates: dict[Hashable, StateEntry] = {}
        self._uninitialized: list[StateEntry] = []
        # A new entry, a key, and the existing tensor that takes the new tensor's data.
        self._in_place: list[tuple[StateEntry, str, Tensor]] = []
        # A shared tensor, the copy that the step updates and, for a counter, its previous value.
        self._write_backs: list[tuple[Tensor, Tensor, Tensor | None]] = []

    def add(self, param: Tensor, entry: StateEntry, converted: StateEntry) -> None:
        """Schedules `converted` to replace `entry`. Raises if shared storage cannot hold it."""
        replacement = dict(converted)
        for key, old in entry.items():
            new = converted.get(key)
            if key not in TENSOR_KEYS or old is new or not _is_updatable(old) or old is param.grad:
                continue
            # A DTensor's state is replaced, including its quantized bytes, which are plain tensors.
            if is_dtensor(param) and key not in COUNTER_KEYS:
                continue
            # A remainder that does not match the weight is dropped, not converted.
            if key in REMAINDER_KEYS and (
                new is None or (new.dtype, new.shape) != (old.dtype, old.shape)
            ):
                continue
            if _has_shared_storage(key, old):
                _check_lossless_write_back(key, old, new)
                copy = converted[key]
                self._write_backs.append((old, copy, copy.clone() if key in COUNTER_KEYS else None))
                replacement[key] = old
            elif new is not None and not (old.is_inference() or new.is_inference()):
                self._in_place.append((replacement, key, old))
        self._entries.append((param, replacement))

    def add_template(self, group_index: int, param: Tensor, initial: StateEntry) -> None:
        """Makes `param`'s `initial` entry the template for similar parameters of its group."""
        if not is_dtensor(param) and not any(map(is_mapped, initial.values())):
            self._templates[_get_template_key(group_index, param)] = initial

    def allocate_from_template(self, group_index: int, param: Tensor) -> StateEntry | None:
        """Returns an uninitialized entry for `param`, if there is a template for it."""
        template = self._templates and self._templates.get(_get_template_key(group_index, param))
        if not template:
            return None
        return {k: torch.empty_like(v) if type(v) is Tensor else v for k, v in template.items()}

    def add_uninitialized(self, param: Tensor, entry: StateEntry) -> None:
        """Schedules an `entry` from `allocate_from_template` to be zeroed and stored."""
        self._uninitialized.append(entry)
        self._entries.append((param, entry))

    def commit(self) -> None:
        """Stores the scheduled entries in the optimizer's state."""
        if self._uninitialized:
            _zero_entries(self._uninitialized)
        if self._in_place:
            self._convert_in_place()
        for param, replacement in self._entries:
            # The user may hold a reference to the dictionary, so it is updated in place.
            if entry := self._state.setdefault(param, {}):
                merge_remainder(param, entry)
            entry.update(replacement)
            for key in entry.keys() - replacement.keys():
                del entry[key]

    def write_back(self) -> None:
        """Copies the step's results to the tensors with shared storage. Call it after `commit`."""
        if not self._write_backs:
            return
        # Inference mode may write to any tensor, and only it may write to inference tensors.
        with torch.inference_mode():
            for shared, copy, previous_count in self._write_backs:
                if previous_count is None:
                    shared.copy_(copy)
                else:
                    # Other processes may have incremented the counter in the meantime.
                    shared.add_((copy - previous_count).to(shared))

    def _convert_in_place(self) -> None:
        # The lists are snapshots: under `release_gradients`, another thread may be storing state.
        entries = (entry for entry in list(self._state.values()) if isinstance(entry, dict))
        use_counts = Counter(id(value) for entry in entries for value in list(entry.values()))
        for entry, key, old in self._in_place:
            # One tensor under several keys can only be meant as their initial value.
            if use_counts[id(old)] == 1:
                old.data = entry[key].view(old.shape) if key in COUNTER_KEYS else entry[key]
                entry[key] = old


def _get_template_key(group_index: int, param: Tensor) -> Hashable:
    if not is_strided(param):
        return None
    return group_index, type(param), param.device, param.dtype, param.shape, param.stride()


def _zero_entries(entries: list[StateEntry]) -> None:
    # On a GPU, `_foreach_zero_` uses one kernel for tensors of the same dtype.
    by_device_and_dtype = defaultdict(list)
    for entry in entries:
        for value in entry.values():
            if type(value) is Tensor:
                by_device_and_dtype[value.device, value.dtype].append(value)
    with torch.inference_mode():
        for tensors in by_device_and_dtype.values():
            torch._foreach_zero_(tensors)


def _is_updatable(value: object) -> bool:
    """Whether `value` is a tensor that torch's optimizer could update in place."""
    if type(value) is not Tensor or value.layout != torch.strided or value.requires_grad:
        return False
    return value.numel() > 0 and not is_expanded(value)


def _has_shared_storage(key: str, tensor: Tensor) -> bool:
    # A storage that is not resizable is borrowed, for example from NumPy or another process. But so
    # is every CPU tensor from `torch.load`, and loaded moments must be able to change format.
    may_be_borrowed = key in COUNTER_KEYS or not tensor.is_cpu
    is_borrowed = may_be_borrowed and not tensor.untyped_storage().resizable()
    return (is_borrowed and not is_mapped(tensor)) or is_aliased(tensor)


def _check_lossless_write_back(key: str, old: Tensor, new: Tensor | None) -> None:
    if new is not None and (old.dtype == new.dtype or old.element_size() >= 4):
        return
    expected = "another format" if new is None else new.dtype
    alternative = "" if key in COUNTER_KEYS else ", set the group's moments to its format"
    raise ValueError(
        f"{key} is {old.dtype} and the step needs {expected}, but another tensor or process shares "
        f"its memory and would miss the conversion; convert it before you share it{alternative}, "
        "or put a clone() of it in the state"
    )
