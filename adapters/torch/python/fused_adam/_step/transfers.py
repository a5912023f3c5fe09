"""Offload from a *foreign* device, which the crate has no driver for, through torch's copies.

The crate runs the pipeline, and asks `TorchTransfers` for each copy and each wait. It identifies a
tensor by a synthetic address, since `data_ptr()` need not be an address on such a device.
"""

from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from .._native import ForeignTensor
from .._utils.devices import is_foreign
from .._utils.storage import is_readable
from .._utils.tensors import CPU, is_strided, is_wrapper_subclass

# A synthetic address consists of a tag bit that no real address has, a storage index and a byte
# offset, so that the crate's overlap check works on it.
_ADDRESS_TAG, _OFFSET_BITS = 1 << 62, 40

# Maps a storage and a dtype to the storage index and a tensor that has both, in index order.
ForeignStorages: TypeAlias = dict[tuple[int, torch.dtype], tuple[int, Tensor]]


def wrap_foreign(tensor: Tensor, storages: ForeignStorages) -> "Tensor | ForeignTensor":
    """Wraps a readable foreign `tensor` and registers it in `storages`. Returns others as is."""
    if not is_foreign(tensor) or not is_strided(tensor):
        return tensor
    if is_wrapper_subclass(tensor) or not is_readable(tensor):
        return tensor
    key = tensor.untyped_storage()._cdata, tensor.dtype
    storage_index, _ = storages.setdefault(key, (len(storages), tensor))
    offset = int(tensor.storage_offset()) * tensor.element_size()
    return ForeignTensor(tensor, _ADDRESS_TAG + (storage_index << _OFFSET_BITS) + offset)


class TorchTransfers:
    """Implements the crate's `Transfers` trait for one device, through foreign.rs.

    Attributes:
        tensors: While a step runs, a tensor for each storage index.
    """

    def __init__(self, device: torch.device) -> None:
        self.tensors: Sequence[Tensor] = ()
        self._device = device
        self._download_stream, self._upload_stream = torch.Stream(device), torch.Stream(device)
        self._buffers: dict[int, Tensor] = {}
        self._events: dict[int, torch.Event] = {}

    def pin(self, buffer_index: int, nbytes: int) -> int:
        self._buffers.pop(buffer_index, None)
        try:
            buffer = torch.empty(nbytes, dtype=torch.uint8, device=CPU, pin_memory=True)
        except RuntimeError as error:
            raise MemoryError(f"cannot pin {nbytes} bytes of host memory for offload") from error
        self._buffers[buffer_index] = buffer
        return buffer.data_ptr()

    def synchronize(self) -> None:
        torch.accelerator.current_stream(self._device).synchronize()
        # The previous step may have run on another stream.
        self._upload_stream.synchronize()

    # Inference mode may write to any tensor, and only it may write to inference tensors.
    @torch.inference_mode()
    def copy(self, is_download: bool, regions: list[tuple[int, int, int]], event: int) -> None:
        stream = self._download_stream if is_download else self._upload_stream
        with stream:
            for device_address, host_address, nbytes in regions:
                on_device = self._view_device_region(device_address, nbytes)
                on_host = self._view_host_region(host_address, nbytes).view(on_device.dtype)
                target, source = (on_host, on_device) if is_download else (on_device, on_host)
                target.copy_(source, non_blocking=True)
        self._events[event] = stream.record_event()

    def wait_on_host(self, event: int) -> None:
        self._events[event].synchronize()

    def wait_on_download_stream(self, event: int) -> None:
        self._download_stream.wait_event(self._events[event])

    def wait_on_current_stream(self, event: int) -> None:
        torch.accelerator.current_stream(self._device).wait_event(self._events[event])

    def drain(self) -> None:
        self._download_stream.synchronize()
        self._upload_stream.synchronize()

    def _view_device_region(self, address: int, nbytes: int) -> Tensor:
        storage_index, offset = divmod(address - _ADDRESS_TAG, 1 << _OFFSET_BITS)
        tensor = self.tensors[storage_index].detach()
        element_size = tensor.element_size()
        return tensor.as_strided((nbytes // element_size,), (1,), offset // element_size)

    def _view_host_region(self, address: int, nbytes: int) -> Tensor:
        offsets = ((address - buffer.data_ptr(), buffer) for buffer in self._buffers.values())
        offset, buffer = next(item for item in offsets if 0 <= item[0] < len(item[1]))
        return buffer[offset : offset + nbytes]
