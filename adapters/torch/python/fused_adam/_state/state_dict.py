"""Converts between live state and the `state_dict` format of torch and DeepSpeed."""

from collections import UserDict, defaultdict
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from .._native import validate_group
from .._utils.call_stack import find_calling_function
from .._utils.dtensor import get_local_tensor, is_dtensor
from .._utils.options import GLOBAL_OPTIONS, STORAGE_OPTIONS, normalize_options
from .._utils.params import ParamGroup, prefix_errors
from .._utils.storage import check_storage
from .._utils.tensors import CPU
from .._utils.validation import needs_torch_fallback
from . import schema
from .conversion import convert_state
from .mapped import view_state_on_host
from .quantized import to_sharded_entry
from .remainder import get_unmerged_remainders, to_elementwise_entry
from .schema import COUNTER_KEYS, QUANTIZED_LAYOUT_KEYS, StateEntry


def _to_torch_count(count: int) -> Tensor:
    """Returns a step count as torch stores it. Its foreach path crashes on an integer tensor."""
    dtype = torch.float32 if count <= 2**24 else torch.float64
    return torch.full((), count, dtype=dtype, device=CPU)


def export_state_dict(optimizer: Optimizer, state_dict: StateDict, int_counts: bool) -> StateDict:
    """Converts `state_dict` to the format of the optimizer that `optimizer` replaces."""
    state, groups = dict(view_state_on_host(state_dict["state"])), state_dict["param_groups"]
    for group_index, (group, saved) in enumerate(zip(optimizer.param_groups, groups, strict=True)):
        for index, (param, key) in enumerate(zip(group["params"], saved["params"], strict=True)):
            if isinstance(state.get(key), dict):
                with prefix_errors(optimizer.param_groups, (group_index, index)):
                    state[key] = _to_reshardable_entry(param, state[key])
    # With a "step" key in a group, integer counts would identify DeepSpeed's FusedAdam on loading.
    _export_integers(state, int_counts and not any("step" in group for group in groups))
    # A process group cannot be pickled.
    groups = [group | {"norm_group": None} if "norm_group" in group else group for group in groups]
    return {**state_dict, "state": state, "param_groups": list(map(normalize_options, groups))}


def _to_reshardable_entry(param: Tensor, entry: StateEntry) -> StateEntry:
    if is_dtensor(param):
        return to_sharded_entry(param, entry)
    # FSDP1 gathers one state element for each element of its flat parameter.
    return to_elementwise_entry(entry) if getattr(param, "_is_flat_param", False) else entry


def _export_integers(state: dict[Any, Any], int_counts: bool) -> None:
    """Replaces each entry of `state` by one with its counters and layout keys in saved form."""
    counters: defaultdict[torch.device, dict[tuple[Any, str], Tensor]] = defaultdict(dict)
    for param_key, entry in state.items():
        if not isinstance(entry, dict):
            continue
        for key in COUNTER_KEYS:
            counter = entry.get(key)
            if isinstance(counter, Tensor) and (counter.dtype, counter.numel()) == (torch.int64, 1):
                check_storage(counter, f"the {key} of parameter {param_key}")
                counters[counter.device][param_key, key] = counter.reshape(())
        # A flattened distributed checkpoint rejects tuples.
        if layout_keys := [key for key in QUANTIZED_LAYOUT_KEYS if key in entry]:
            state[param_key] = entry | {
                key: torch.as_tensor(entry[key], dtype=torch.int64, device=CPU)
                for key in layout_keys
            }
    # Stacking them costs one copy, and so one synchronization, per device.
    for device_counters in counters.values():
        counts = torch.stack(list(device_counters.values())).tolist()
        for (param_key, key), count in zip(device_counters, counts, strict=True):
            saved_count = count if int_counts else _to_torch_count(count)
            state[param_key] = state[param_key] | {key: saved_count}


def hide_offloaded_state(optimizer: Optimizer, state_dict: StateDict) -> StateDict:
    """If accelerate is wrapping `optimizer`, puts offloaded entries in mappings that it skips.

    Its wrapper moves every tensor of the `state_dict` to the GPU and loads the result.
    Offloaded state may not fit there.
    """
    if find_calling_function("accelerate.optimizer") != "__init__":
        return state_dict
    state = dict(state_dict["state"])
    for group in state_dict["param_groups"]:
        if group.get("offload", optimizer.defaults["offload"]):
            state |= {key: UserDict(state[key]) for key in group["params"] if key in state}
    return {**state_dict, "state": state}


@torch.no_grad()
def import_state_dict(
    optimizer: Optimizer, state_dict: StateDict, fixed_options: Collection[str]
) -> tuple[StateDict, dict[Tensor, StateEntry]]:
    """Returns the part of `state_dict` for torch's loader, and the converted remaining entries.

    torch's loader would corrupt those by casting them to the weight's dtype. `optimizer` keeps its
    storage options, its global options, its `fixed_options`, and any that `state_dict` lacks.
    """
    groups, saved_groups = optimizer.param_groups, state_dict["param_groups"]
    if [len(g["params"]) for g in groups] != [len(g["params"]) for g in saved_groups]:
        # torch's loader raises its usual error for this.
        return state_dict, {}

    torch_state, converted, merged_groups = dict(state_dict["state"]), {}, []
    for group_index, (group, saved) in enumerate(zip(groups, saved_groups, strict=True)):
        loaded_group = group | saved
        entries: list[StateEntry] = [
            {} if needs_torch_fallback(optimizer, param, loaded_group) else torch_state.pop(key, {})
            for param, key in zip(group["params"], saved["params"], strict=True)
        ]
        ignored = [*STORAGE_OPTIONS, *GLOBAL_OPTIONS, *fixed_options]
        if "ema" in saved:
            # A decay that was set in a group may follow a schedule, as `lr` does.
            ignored.remove("ema")
        if _is_from_deepspeed_fused_adam(saved, entries):
            entries = _repair_deepspeed_counts(saved, entries)
            ignored.append("step")
        merged = {key: group[key] for key in (*optimizer.defaults, *ignored) if key in group}
        merged |= {key: value for key, value in saved.items() if key not in ignored}
        validate_group(merged, optimizer.defaults)
        merged_groups.append(normalize_options(merged))

        for index, (param, entry) in enumerate(zip(group["params"], entries, strict=True)):
            if entry:
                with prefix_errors(groups, (group_index, index)):
                    converted[param] = _import_entry(
                        param, entry, merged, optimizer.defaults, is_from_adam="betas" in saved
                    )
    # Undoes `hide_offloaded_state`.
    torch_state |= {k: dict(v) for k, v in torch_state.items() if isinstance(v, UserDict)}
    return {**state_dict, "state": torch_state, "param_groups": merged_groups}, converted


def _import_entry(
    param: Tensor,
    entry: StateEntry,
    group: ParamGroup,
    defaults: dict[str, Any],
    is_from_adam: bool,
) -> StateEntry:
    if not schema.is_initialized(entry):
        # In Adam's state, unknown keys are a wrapper's. In SGD's, they are the state itself.
        if not is_from_adam:
            raise schema.make_missing_key_error(entry, "step")
        return dict(entry)
    if get_local_tensor(param).is_meta:
        raise ValueError("the weight is on meta, where its state would be lost; load it first")
    # The weight may be loaded later, so only the next step can merge a remainder into it.
    loaded = convert_state(param, entry, group, defaults) | get_unmerged_remainders(param, entry)
    # A counter is never shared with `state_dict`.
    return loaded | {key: loaded[key].clone().reshape(()) for key in COUNTER_KEYS & loaded.keys()}


def _is_from_deepspeed_fused_adam(group: ParamGroup, entries: list[StateEntry]) -> bool:
    """Whether that class saved `group`. A "step" key alone may be the user's."""
    counts = [group.get("step"), *(entry.get("step", 0) for entry in entries)]
    # DeepSpeedCPUAdam always has "amsgrad". FusedAdam has it only after loading fused_adam's state.
    is_cpu_adam = "amsgrad" in group and "decoupled_weight_decay" not in group
    return "bias_correction" in group and not is_cpu_adam and all(type(c) is int for c in counts)


def _repair_deepspeed_counts(group: ParamGroup, entries: list[StateEntry]) -> list[StateEntry]:
    """Sets each entry's count to the one that DeepSpeed's FusedAdam used for the whole group.

    That class increments only the last parameter's count. Its early releases keep it in the group.
    """
    count = max((entry["step"] for entry in entries if "step" in entry), default=group["step"])
    return [
        {**entry, "step": count} if schema.is_initialized(entry) else entry for entry in entries
    ]
