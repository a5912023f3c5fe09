"""The keys of an *entry*, which is one parameter's dictionary in `optimizer.state`.

Each state field has one key per format, and state_spec.rs defines the tensor under each key. All
other keys belong to the user or a wrapper, and are preserved.

The keys are the format's version: a release that changes what a key means must use a new key.
"""

from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._native import StateSpec, StorageKind, list_state_specs
from .._utils.dtensor import get_local_tensor
from .._utils.storage import check_storage

StateEntry: TypeAlias = dict[str, Any]

STATE_SPECS = list_state_specs()
TENSOR_KEYS = frozenset(spec.key for spec in STATE_SPECS)
COUNTER_KEYS = frozenset(spec.key for spec in STATE_SPECS if spec.kind == StorageKind.COUNTER)
REMAINDER_KEYS = frozenset(spec.key for spec in STATE_SPECS if spec.kind == StorageKind.REMAINDER)
# Quantized state is flat, so these record the weight's shape and, unless it is contiguous, its
# strides. Both are tuples, and are saved as int64 tensors.
QUANTIZED_LAYOUT_KEYS = ("int8_shape", "int8_strides")
KNOWN_KEYS = frozenset(QUANTIZED_LAYOUT_KEYS).union(*(spec.accepted_keys for spec in STATE_SPECS))


def check_state_storage(entry: StateEntry) -> None:
    """Raises unless the storage of each state tensor in `entry` holds its values."""
    for key, value in entry.items():
        if key in KNOWN_KEYS and isinstance(value, Tensor):
            check_storage(get_local_tensor(value), key)


def get_dtype(spec: StateSpec) -> torch.dtype:
    """Returns the dtype of the tensor that stores `spec`."""
    dtype: torch.dtype = getattr(torch, spec.dtype)
    return dtype


def find_specs(entry: StateEntry) -> dict[str, StateSpec]:
    """Maps each field of `entry` to its format. Unquantized values override quantized ones."""
    specs = reversed(STATE_SPECS)
    return {spec.name: spec for spec in specs if not entry.keys().isdisjoint(spec.accepted_keys)}


def is_initialized(entry: StateEntry) -> bool:
    """Whether `entry` has any Adam state, and not only a wrapper's keys."""
    return not KNOWN_KEYS.isdisjoint(entry)


def make_missing_key_error(entry: StateEntry, key: str) -> ValueError:
    """Returns the error for an `entry` that lacks `key`."""
    return ValueError(
        f"the state has no {key}, only {sorted(map(str, entry))}; "
        "it is another optimizer's, or a later release's"
    )
