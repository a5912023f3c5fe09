"""Blockwise-quantized state, such as int8 moments: flat bytes that only the crate can decode.

The bytes are one code per element, followed by the block scales. A DTensor's entry has the bytes of
the local shard. If no shard boundary splits a block, the codes and the scales are the shards of two
DTensors. Those are saved as "codes" and "tops", in a dictionary under the live key, because a
flattened distributed checkpoint restores only live keys.
"""

import math

import torch
from torch import Tensor

from .._native import StateSpec, StorageKind
from .._utils.dtensor import get_local_tensor, is_dtensor, redistribute_like, wrap_local_tensor
from .._utils.storage import check_storage
from .._utils.tensors import META, from_bytes, has_same_layout, is_dense
from .._utils.validation import check_dtensor_matches
from . import schema
from .schema import QUANTIZED_LAYOUT_KEYS, STATE_SPECS, StateEntry

_SHAPE_KEY, _STRIDES_KEY = QUANTIZED_LAYOUT_KEYS
_BLOCK_SIZE = math.lcm(*(spec.block_size for spec in STATE_SPECS))


def shards_may_split_blocks(param: Tensor) -> bool:
    """Whether `param`'s shards would split a block at some world size, which rules out int8.

    A replicated DTensor counts as sharded along dimension 0, so that each loads the other's state.
    """
    if not is_dtensor(param):
        return False
    sharded_dims = [getattr(placement, "dim", 0) for placement in param.placements]
    return not param.is_contiguous() or max(sharded_dims) >= _count_outer_dims(param.shape)


def _count_outer_dims(shape: torch.Size) -> int:
    """Returns the largest `n` for which `shape[n:]` spans whole blocks, or 0."""
    candidates = (n for n in range(len(shape)) if math.prod(shape[n:]) % _BLOCK_SIZE == 0)
    return max(candidates, default=0)


def _get_scales_shape(shape: torch.Size, outer_dims: int, spec: StateSpec) -> tuple[int, ...]:
    inner_numel = math.prod(shape[outer_dims:])
    return (*shape[:outer_dims], spec.get_nbytes(inner_numel) - inner_numel)


def get_layout_keys(param: Tensor) -> StateEntry:
    """Returns the keys that map each code to an element of `param`'s local tensor."""
    weight = get_local_tensor(param)
    if weight.is_contiguous():
        return {_SHAPE_KEY: tuple(weight.shape)}
    if is_dtensor(param):
        raise ValueError(
            "int8 moments need the shard of a contiguous DTensor to be contiguous, "
            f"but it has strides {weight.stride()}"
        )
    return {_SHAPE_KEY: tuple(weight.shape), _STRIDES_KEY: weight.stride()}


def to_sharded_entry(param: Tensor, entry: StateEntry) -> StateEntry:
    """Replaces each quantized field of a DTensor's `entry` by DTensors of its codes and scales."""
    saved = {key: value for key, value in entry.items() if key not in QUANTIZED_LAYOUT_KEYS}
    weight, outer_dims = get_local_tensor(param), _count_outer_dims(param.shape)
    for spec in schema.find_specs(entry).values():
        if spec.kind == StorageKind.QUANTIZED:
            data = QuantizedField(param, entry, spec).data
            codes = data[: weight.numel()].view(weight.shape)
            scales = data[weight.numel() :].view(_get_scales_shape(weight.shape, outer_dims, spec))
            all_scales = torch.empty(_get_scales_shape(param.shape, outer_dims, spec), device=META)
            saved[spec.key] = {
                "codes": wrap_local_tensor(codes, param),
                "tops": wrap_local_tensor(scales, param, shape_like=all_scales),
            }
    return saved


def make_zeros(param: Tensor, spec: StateSpec, device: torch.device) -> Tensor:
    """Returns quantized zeros for `param`'s local tensor."""
    nbytes = spec.get_nbytes(get_local_tensor(param).numel())
    return torch.zeros(nbytes, dtype=schema.get_dtype(spec), device=device)


def quantize(values: Tensor, spec: StateSpec) -> Tensor:
    """Quantizes the local tensor of a dense f32 tensor in host memory."""
    values = get_local_tensor(values)
    in_memory_order = values.as_strided((values.numel(),), (1,))
    return from_bytes(spec.encode(in_memory_order), schema.get_dtype(spec))


class QuantizedField:
    """One quantized field of an entry, live or saved, validated against its parameter."""

    def __init__(self, param: Tensor, entry: StateEntry, spec: StateSpec) -> None:
        self._spec = spec
        data = entry[spec.key]
        if isinstance(data, dict):
            scales_shape = _get_scales_shape(param.shape, _count_outer_dims(param.shape), spec)
            self._sharded_like = _load_sharded(param, data, spec, "codes", tuple(param.shape))
            scales = get_local_tensor(_load_sharded(param, data, spec, "tops", scales_shape))
            codes = get_local_tensor(self._sharded_like)
            self.data = torch.cat([codes.flatten(), scales.flatten().to(codes.device)])
            self._layout = torch.empty(codes.shape, device=META)
            return
        weight = get_local_tensor(param)
        data = _check_bytes(data, spec.key, (spec.get_nbytes(weight.numel()),))
        if (shape := _read_sizes(entry, _SHAPE_KEY)) != weight.shape:
            raise ValueError(f"{spec.key} has shape {shape}, not {tuple(weight.shape)}")
        self.data = data.resolve_neg().contiguous()
        self._sharded_like, self._layout = param, _read_layout(entry, shape)

    def has_layout_of(self, param: Tensor) -> bool:
        """Whether the codes are in `param`'s memory order."""
        return has_same_layout(get_local_tensor(param), self._layout)

    def dequantize(self) -> Tensor:
        """Returns the values as f32, in host memory."""
        flat = from_bytes(self._spec.decode(self.data.cpu(), self._layout.numel()), torch.float32)
        values = flat.as_strided(self._layout.shape, self._layout.stride())
        contiguous = torch.empty(self._sharded_like.shape, device=META)
        return wrap_local_tensor(values, self._sharded_like, shape_like=contiguous)


def _check_bytes(value: object, name: str, shape: tuple[int, ...]) -> Tensor:
    if isinstance(value, Tensor) and (value.dtype, value.shape) == (torch.uint8, shape):
        return value
    actual = f"a {type(value).__name__}"
    if isinstance(value, Tensor):
        actual = f"{value.dtype} with shape {tuple(value.shape)}"
    raise ValueError(f"{name} must be a uint8 tensor of shape {shape}, but is {actual}")


def _load_sharded(
    param: Tensor, saved: StateEntry, spec: StateSpec, key: str, shape: tuple[int, ...]
) -> Tensor:
    """Returns the saved codes or scales, sharded as `param` unless that could split a block."""
    name = f"the {key} of {spec.key}"
    tensor = _check_bytes(saved.get(key), name, shape)
    check_storage(get_local_tensor(tensor), name)
    check_dtensor_matches(tensor, param, name)
    if is_dtensor(tensor) and is_dtensor(param) and shards_may_split_blocks(param):
        from torch.distributed.tensor import Replicate

        return tensor.redistribute(param.device_mesh, [Replicate()] * param.device_mesh.ndim)
    return redistribute_like(tensor, param)


def _read_layout(entry: StateEntry, shape: tuple[int, ...]) -> Tensor:
    """Returns a meta tensor with the memory order of the codes."""
    if _STRIDES_KEY not in entry:
        return torch.empty(shape, device=META)
    strides = _read_sizes(entry, _STRIDES_KEY)
    if len(strides) != len(shape) or not is_dense(
        layout := torch.empty_strided(shape, strides, device=META)
    ):
        raise ValueError(f"{_STRIDES_KEY} {strides} are not those of a dense tensor of {shape}")
    return layout


def _read_sizes(entry: StateEntry, key: str) -> tuple[int, ...]:
    if key not in entry:
        raise schema.make_missing_key_error(entry, key)
    sizes = entry[key].tolist() if isinstance(entry[key], Tensor) else entry[key]
    if not isinstance(sizes, list | tuple) or not all(type(n) is int and n >= 0 for n in sizes):
        raise ValueError(f"{key} must be non-negative integers, not {sizes!r}")
    return tuple(sizes)
