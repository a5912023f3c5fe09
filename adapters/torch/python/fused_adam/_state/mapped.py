"""The state of `offload="mapped"`: pinned host memory, viewed as a GPU or a CPU tensor."""

from copy import copy
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from .._native import MappedMemory
from .._utils.devices import get_native_device
from .._utils.dtensor import get_local_tensor, wrap_local_tensor
from .._utils.tensors import CPU

# Values of DLPack's `DLDeviceType`.
_DLPACK_CPU = 1
_DLPACK_GPU = 10 if torch.version.hip else 2


def is_mapped(value: object) -> bool:
    """Whether `value` is a GPU tensor whose storage is mapped host memory."""
    if not isinstance(value, Tensor):
        return False
    local = get_local_tensor(value)
    return local.is_cuda and _find_memory(local) is not None


def to_mapped(tensor: Tensor, device: torch.device) -> Tensor:
    """Returns a dense `tensor` in mapped memory of the GPU `device`. A meta tensor gives zeros."""
    if is_mapped(tensor) and tensor.device == device:
        return tensor
    local = get_local_tensor(tensor)
    if local.numel() == 0:
        return wrap_local_tensor(torch.empty_like(local, device=device), tensor)
    offset = int(local.storage_offset())
    if (memory := _find_memory(local)) is None:
        stream = torch.cuda.current_stream(device).cuda_stream
        memory, offset = MappedMemory(get_native_device(device.index), local.nbytes, stream), 0
        if not local.is_meta:
            _make_view(memory, local, offset, CPU).copy_(local)
    return wrap_local_tensor(_make_view(memory, local, offset, device), tensor)


def view_state_on_host(state: dict[Any, Any]) -> dict[Any, Any]:
    """Replaces each mapped tensor by a CPU view of its memory, and synchronizes its GPU.

    A copy of the result, or a file saved from it, then needs no GPU memory.
    """
    gpus = set()

    def view_on_host(value: Any) -> Any:
        if not is_mapped(value):
            return value
        local = get_local_tensor(value)
        gpus.add(local.device)
        memory = _find_memory(local)
        assert memory is not None
        return wrap_local_tensor(_make_view(memory, local, int(local.storage_offset()), CPU), value)

    host_entries = {
        param: {key: view_on_host(value) for key, value in entry.items()}
        for param, entry in state.items()
        if isinstance(entry, dict) and any(map(is_mapped, entry.values()))
    }
    if not host_entries:
        return state
    for gpu in gpus:
        torch.cuda.synchronize(gpu)
    # `copy` preserves the type, which is `defaultdict` for an optimizer's state.
    host_state = copy(state)
    host_state.update(host_entries)
    return host_state


def _find_memory(tensor: Tensor) -> MappedMemory | None:
    if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor._is_zerotensor():
        return None
    return MappedMemory.find(tensor.untyped_storage().data_ptr())


def _make_view(memory: MappedMemory, like: Tensor, offset: int, device: torch.device) -> Tensor:
    dlpack_device = (_DLPACK_CPU, 0) if device == CPU else (_DLPACK_GPU, device.index)
    storage = from_dlpack(memory.to_dlpack(*dlpack_device)).untyped_storage()
    view = torch.empty(0, dtype=like.dtype, device=device)
    return view.set_(storage, offset, like.shape, like.stride())
