"""The remainder: the 16 bits that extend a 16-bit weight to its f32 master weight.

It is a uint8 tensor of shape `(*weight.shape, 2)`, under a key that names the weight's dtype. Bytes
are never NaN, every `torch.distributed` backend can send them, and they shard as the weight does.
"""

import torch
from torch import Tensor

from .._native import StateSpec, StorageKind
from .._utils.dtensor import get_local_tensor, is_dtensor, redistribute_like, wrap_local_tensor
from .._utils.tensors import META, from_bytes, has_same_layout
from .._utils.validation import check_dtensor_matches
from .schema import STATE_SPECS, StateEntry

# Keyed by the weight's dtype.
REMAINDER_SPECS: dict[torch.dtype, StateSpec] = {
    getattr(torch, spec.weight_dtype): spec
    for spec in STATE_SPECS
    if spec.kind == StorageKind.REMAINDER
}
_FULL_PRECISION_DTYPES = (torch.float32, torch.float64)


def split_master(master: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """Splits a plain tensor into a weight of `dtype` and any remainder, both in host memory."""
    master = _to_contiguous_on_host(master.float())
    if dtype not in REMAINDER_SPECS:
        return master.clone(), None
    weight, remainder = REMAINDER_SPECS[dtype].split_master(master)
    return (
        from_bytes(weight, dtype).view(master.shape),
        from_bytes(remainder, torch.uint8).view(*master.shape, 2),
    )


def join_master(param: Tensor, entry: StateEntry) -> Tensor | None:
    """Returns the local f32 master weight in host memory, if `entry` has a remainder for it."""
    for dtype, spec in REMAINDER_SPECS.items():
        if param.dtype not in (dtype, *_FULL_PRECISION_DTYPES):
            continue
        if (remainder := _find_remainder(param, entry, spec)) is not None:
            weight = _to_contiguous_on_host(get_local_tensor(param))
            rounded = weight.to(dtype)
            data = spec.join_master(rounded, _to_contiguous_on_host(get_local_tensor(remainder)))
            master = from_bytes(data, torch.float32).view(weight.shape)
            # The remainder does not apply to an element that has changed since a cast to f32.
            return master if weight is rounded else master.where(rounded.float() == weight, weight)
    return None


def merge_remainder(param: Tensor, entry: StateEntry) -> None:
    """Adds the remainder to a weight that was cast to f32 or f64, before `entry` drops it."""
    if param.dtype in _FULL_PRECISION_DTYPES and (master := join_master(param, entry)) is not None:
        with torch.inference_mode():
            get_local_tensor(param).copy_(master)


def get_unmerged_remainders(param: Tensor, entry: StateEntry) -> StateEntry:
    """Returns the items of `entry` that a later `merge_remainder` needs."""
    specs = REMAINDER_SPECS.values() if param.dtype == torch.float32 else ()
    remainders = {spec.key: _find_remainder(param, entry, spec) for spec in specs}
    return {key: remainder for key, remainder in remainders.items() if remainder is not None}


def convert_remainder(
    param: Tensor, entry: StateEntry, spec: StateSpec, device: torch.device
) -> Tensor:
    """Returns `entry`'s remainder as the step needs it, or else zeros, which are always valid."""
    remainder, layout = _find_remainder(param, entry, spec), _get_layout(get_local_tensor(param))
    if remainder is not None:
        local = get_local_tensor(remainder)
        is_aligned = local.storage_offset() % 2 == 0
        if local.device == device and is_aligned and has_same_layout(layout, local):
            return remainder
    converted = torch.zeros_like(layout, device=device)
    if remainder is not None:
        converted.copy_(get_local_tensor(remainder))
    return wrap_local_tensor(converted, param, shape_like=_get_layout(param))


def to_elementwise_entry(entry: StateEntry) -> StateEntry:
    """Reinterprets the remainder with the weight's shape and dtype, under the key "remainder"."""
    entry = dict(entry)
    for dtype, spec in REMAINDER_SPECS.items():
        if spec.key in entry:
            entry[spec.name] = entry.pop(spec.key).view(dtype).squeeze(-1)
    return entry


def _find_remainder(param: Tensor, entry: StateEntry, spec: StateSpec) -> Tensor | None:
    """Returns the remainder as bytes with `param`'s sharding, if it has `param`'s shape."""
    remainder, elementwise = entry.get(spec.key), entry.get(spec.name)
    if isinstance(elementwise, Tensor) and REMAINDER_SPECS.get(elementwise.dtype) == spec:
        words = get_local_tensor(elementwise).resolve_neg().view(torch.int16).unsqueeze(-1)
        pairs = words.new_empty(words.shape).copy_(words).view(torch.uint8)
        all_pairs = torch.empty((*elementwise.shape, 2), device=META)
        remainder = wrap_local_tensor(pairs, elementwise, shape_like=all_pairs)
    if not isinstance(remainder, Tensor) or remainder.shape != (*param.shape, 2):
        return None
    check_dtensor_matches(remainder, param, spec.key)
    # torch's loader casts the bytes to the weight's dtype, which represents each byte exactly.
    remainder = remainder.to(torch.uint8)
    return redistribute_like(remainder, param) if is_dtensor(param) else remainder.resolve_neg()


def _get_layout(weight: Tensor) -> Tensor:
    """Returns a meta tensor with the shape and strides of `weight`'s remainder."""
    dense = torch.empty_like(torch.empty_strided(weight.shape, weight.stride(), device=META))
    strides = *(2 * stride for stride in dense.stride()), 1
    return torch.empty_strided((*weight.shape, 2), strides, dtype=torch.uint8, device=META)


def _to_contiguous_on_host(tensor: Tensor) -> Tensor:
    # A ZeroTensor has no storage to read.
    tensor = tensor.clone() if tensor._is_zerotensor() else tensor
    return tensor.detach().cpu().resolve_neg().contiguous()
