"""Converts between DTensors and their local tensors, and compares their shardings."""

import dataclasses
import sys
from typing import TYPE_CHECKING, TypeGuard

from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def get_dtensor_class() -> "type[DTensor] | None":
    """Returns the class if it has been imported. The import is slow, and some builds lack it."""
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def is_dtensor(value: object) -> TypeGuard["DTensor"]:
    """Whether `value` is a DTensor."""
    return isinstance(value, get_dtensor_class() or ())


def get_local_tensor(tensor: Tensor) -> Tensor:
    """Returns this rank's shard of a DTensor, or any other tensor itself."""
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def wrap_local_tensor(local: Tensor, param: Tensor, shape_like: Tensor | None = None) -> Tensor:
    """Wraps `local` in a DTensor with `param`'s sharding, if `param` is a DTensor.

    The global shape and strides are those of `shape_like`, which defaults to `param`.
    """
    if not is_dtensor(param):
        return local
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import TensorMeta

    shape_like = param if shape_like is None else shape_like
    meta = TensorMeta(shape_like.shape, shape_like.stride(), local.dtype)
    # `DTensor.from_local` would move offloaded state to the mesh's device.
    return DTensor(local, dataclasses.replace(param._spec, tensor_meta=meta), requires_grad=False)


def has_same_sharding(param: Tensor, other: object) -> bool:
    """Whether `other` is sharded as `param` is. Always true if `param` is not a DTensor."""
    if not is_dtensor(param):
        return True
    if not is_dtensor(other):
        return False
    expected, actual = param._spec, other._spec
    return (expected.mesh, expected.placements) == (actual.mesh, actual.placements)


def redistribute_like(tensor: Tensor, param: Tensor) -> Tensor:
    """Returns `tensor` with `param`'s sharding, if both are DTensors."""
    if is_dtensor(tensor) and is_dtensor(param) and not has_same_sharding(param, tensor):
        return tensor.redistribute(param.device_mesh, param.placements)
    return tensor
