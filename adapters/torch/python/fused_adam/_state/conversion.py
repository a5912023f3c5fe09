"""Initializes one parameter's state, or converts it from any format that it may have."""

from typing import Any

import torch
from torch import Tensor

from .._native import StateRequirements, StateSpec, StorageKind
from .._utils.dtensor import get_local_tensor, has_same_sharding, is_dtensor
from .._utils.params import ParamGroup
from .._utils.tensors import CPU, META, has_same_layout
from .._utils.validation import check_dtensor_matches, check_shape
from . import quantized, schema
from .mapped import is_mapped, to_mapped
from .remainder import convert_remainder
from .schema import KNOWN_KEYS, STATE_SPECS, StateEntry

TORCH_MOMENT_KEYS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


def get_requirements(
    param: Tensor, group: ParamGroup, defaults: dict[str, Any]
) -> StateRequirements:
    """Returns the state that `param` needs in `group`. `defaults` supplies missing options."""
    force_bf16_moments = quantized.shards_may_split_blocks(param)
    return StateRequirements(
        group, defaults, str(param.dtype), force_bf16_moments=force_bf16_moments
    )


def convert_state(
    param: Tensor, entry: StateEntry, group: ParamGroup, defaults: dict[str, Any]
) -> StateEntry:
    """Returns `entry` in the format that the fused step needs, with zeros for new fields.

    Tensors that already have that format are shared, and `entry` itself is not modified.
    """
    requirements = get_requirements(param, group, defaults)
    if is_dtensor(param) and any(placement.is_partial() for placement in param.placements):
        raise ValueError("a weight cannot have a Partial placement; use Shard or Replicate")
    schema.check_state_storage(entry)
    sources = schema.find_specs(entry)
    counts = {
        name: _read_count(entry, spec)
        for name, spec in sources.items()
        if spec.kind == StorageKind.COUNTER
    }
    _check_complete(entry, sources, counts)

    weight_device = get_local_tensor(param).device
    uses_mapped_memory = requirements.is_mapped and weight_device.type == "cuda"
    retained = (spec for spec in requirements.disabled if spec.name in sources)
    converted: StateEntry = {}
    for spec in (*requirements.required, *retained):
        source = sources.get(spec.name)
        device = CPU if requirements.is_offloaded else weight_device
        # Counters stay on the GPU: each is 8 bytes, and would cost a PCIe round trip.
        must_be_mapped = uses_mapped_memory and spec.kind != StorageKind.COUNTER
        if must_be_mapped and not is_mapped(entry.get(spec.key)):
            # The intermediate tensor must not use GPU memory.
            device = META if source is None else CPU
        match spec.kind:
            case StorageKind.COUNTER:
                tensor = _convert_counter(entry.get(spec.key), counts.get(spec.name, 0), device)
            case StorageKind.ELEMENTWISE:
                values = _read_values(param, entry, source)
                tensor = _convert_elementwise(
                    param, values, spec.key, schema.get_dtype(spec), device
                )
            case StorageKind.QUANTIZED:
                tensor = _convert_quantized(param, entry, source, spec, device)
            case _:
                tensor = convert_remainder(param, entry, spec, device)
        if must_be_mapped:
            tensor = to_mapped(tensor, weight_device)
        elif is_mapped(tensor):
            tensor = tensor.clone()
        converted[spec.key] = tensor
    if any(spec.kind == StorageKind.QUANTIZED for spec in requirements.required):
        converted |= quantized.get_layout_keys(param)
    return converted | {key: value for key, value in entry.items() if key not in KNOWN_KEYS}


def convert_state_for_torch(param: Tensor, entry: StateEntry, amsgrad: bool) -> None:
    """Converts `entry` in place to the format that torch's Adam needs, with zeros for new keys."""
    for key in TORCH_MOMENT_KEYS[: 3 if amsgrad else 2]:
        # The model may have been cast or moved since the state was created.
        entry[key] = entry[key].to(param) if key in entry else torch.zeros_like(param)
    count = entry.get("step", 0)
    if not (isinstance(count, Tensor) and count.is_floating_point() and count.is_cpu):
        entry["step"] = torch.tensor(float(count), device=CPU)


def _check_complete(
    entry: StateEntry, sources: dict[str, StateSpec], counts: dict[str, int]
) -> None:
    """Raises if `entry` has taken a step, but lacks a field that the step must have written.

    Those are the unconditional fields, and the other fields of the same option. A missing remainder
    is always valid, and means zero.
    """
    used_options = {
        spec.option
        for name, spec in sources.items()
        if spec.kind in (StorageKind.ELEMENTWISE, StorageKind.QUANTIZED) or counts.get(name)
    }
    for spec in STATE_SPECS:
        is_required = bool(used_options) if spec.option is None else spec.option in used_options
        if is_required and spec.name not in sources and spec.kind != StorageKind.REMAINDER:
            raise schema.make_missing_key_error(entry, spec.name)


def _read_count(entry: StateEntry, spec: StateSpec) -> int:
    count = entry[spec.key]
    if isinstance(count, Tensor) and count.numel() == 1:
        count = get_local_tensor(count).item()
    if not isinstance(count, int | float) or not 0 <= count < 2**63 or count != int(count):
        raise ValueError(f"{spec.key} must be a non-negative integer, not {count!r}")
    return int(count)


def _convert_counter(counter: object, count: int, device: torch.device) -> Tensor:
    if type(counter) is Tensor and (counter.dtype, counter.device) == (torch.int64, device):
        return counter.resolve_neg()
    return torch.full((), count, dtype=torch.int64, device=device)


def _read_values(param: Tensor, entry: StateEntry, source: StateSpec | None) -> Tensor | None:
    """Returns the field `source` of `entry`, dequantized if necessary, in any layout."""
    if source is not None and source.kind == StorageKind.QUANTIZED:
        return quantized.QuantizedField(param, entry, source).dequantize()
    return None if source is None else entry.get(source.key)


def _convert_quantized(
    param: Tensor,
    entry: StateEntry,
    source: StateSpec | None,
    spec: StateSpec,
    device: torch.device,
) -> Tensor:
    if source == spec:
        field = quantized.QuantizedField(param, entry, spec)
        if field.has_layout_of(param):
            return field.data.to(device)
    if (values := _read_values(param, entry, source)) is None:
        return quantized.make_zeros(param, spec, device)
    values = _convert_elementwise(param, values, spec.name, torch.float32, CPU)
    return quantized.quantize(values, spec).to(device)


def _convert_elementwise(
    param: Tensor, values: Tensor | None, key: str, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Returns `values`, or zeros for `None`, with `param`'s layout and sharding."""
    if values is None:
        return torch.zeros_like(param, dtype=dtype, device=device)
    if not isinstance(values, Tensor) or not values.is_floating_point():
        actual = values.dtype if isinstance(values, Tensor) else type(values).__name__
        raise TypeError(f"{key} must be a floating-point tensor, not {actual}")
    check_shape(values, param, key)
    check_dtensor_matches(values, param, key)
    local = get_local_tensor(values)
    if local.layout != torch.strided:
        raise TypeError(f"{key} is sparse; replace it by its to_dense()")
    if (
        has_same_sharding(param, values)
        and (local.dtype, local.device) == (dtype, device)
        and has_same_layout(get_local_tensor(param), local)
        and not (local.is_neg() or local._is_zerotensor())
    ):
        return values
    return torch.empty_like(param, dtype=dtype, device=device).copy_(values)
