"""Owns the native steppers that run an optimizer's steps."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

from .._native import DeviceGroup, DriverOutOfMemory, ScanCache, Stepper
from .._utils.devices import get_native_device, is_capturing
from .._utils.tensors import CPU
from .transfers import ForeignStorages, TorchTransfers

_Params = ParamSpec("_Params")
_Result = TypeVar("_Result")


@dataclass(slots=True)
class DeviceInputs:
    """The stepper and the scalar tensors of one device group, for `_native.begin`."""

    stepper: Stepper
    # The learning rates that are device tensors, by group index.
    lrs: dict[int, Tensor]
    loss_scale: Tensor | None = None
    found_inf: Tensor | None = None
    # These receive the global sum of squares and norm.
    sum_of_squares: Tensor | None = None
    grad_norm: Tensor | None = None
    # With `max_tensor_norm`, these receive each parameter's sum of squares and norm.
    per_tensor_sums: Tensor | None = None
    grad_norms: Tensor | None = None


class StatusDelta(NamedTuple):
    """What the steps since the last `poll_status` have left unchanged."""

    skipped_steps: int
    rejected_elements: int
    # The flat indices of the parameters that last had a non-finite value, in ascending order.
    non_finite_params: list[int]


class Executor:
    """One stepper per device group. A thread must hold `lock` while it uses them."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.scan_cache = ScanCache()
        # Each stepper, with the device of its scalar inputs and outputs.
        self._steppers: dict[DeviceGroup, tuple[Stepper, torch.device]] = {}
        self._transfers: dict[DeviceGroup, TorchTransfers] = {}
        # The steppers that have run since `poll_status`, starting with those of the last step.
        self._unpolled: list[Stepper] = []
        # The flat index and size of each parameter that the torch fallback has since rejected.
        self._fallback_rejections: list[tuple[int, int]] = []
        self._children: list[Executor] = []

    def create_child(self) -> "Executor":
        """Returns an executor for concurrent use, which is polled and poisoned with this one."""
        self._children.append(Executor())
        return self._children[-1]

    def get_stepper(
        self, group: DeviceGroup, storages: ForeignStorages
    ) -> tuple[Stepper, torch.device]:
        """Returns `group`'s stepper, and the device of its scalar inputs and outputs.

        A foreign device's stepper references `storages` until `release_storages` is called.
        """
        if (stepper := self._steppers.get(group)) is None:
            stepper = self._steppers[group] = self._create_stepper(group, storages)
        if storages and group in self._transfers:
            self._transfers[group].tensors = [tensor for _, tensor in storages.values()]
        return stepper

    def release_storages(self) -> None:
        """Drops the references to foreign tensors, which would keep the gradients alive."""
        for transfers in self._transfers.values():
            transfers.tensors = ()

    def _create_stepper(
        self, group: DeviceGroup, storages: ForeignStorages
    ) -> tuple[Stepper, torch.device]:
        if (index := group.foreign_index) is not None:
            devices = (tensor.device for _, tensor in storages.values())
            device = next(device for device in devices if (device.index or 0) == index)
            transfers = self._transfers[group] = TorchTransfers(device)
            return Stepper.with_transfers(get_native_device(None), index, transfers), CPU
        if (index := group.gpu_index) is None:
            return Stepper(get_native_device(None)), CPU
        if is_capturing():
            raise RuntimeError("take one step before capturing a graph")
        return Stepper(get_native_device(index)), torch.device("cuda", index)

    def record_step(self, steppers: list[Stepper]) -> None:
        """Marks `steppers` for the next `poll_status`."""
        self._unpolled = steppers + [s for s in self._unpolled if s not in steppers]

    def record_rejection(self, flat_index: int, numel: int) -> None:
        """Adds a parameter that torch's fallback left unchanged to the next `poll_status`."""
        self._fallback_rejections.append((flat_index, numel))

    def poll_status(self) -> StatusDelta | None:
        """Returns the counts that have become known since the last call, unless both are 0.

        Call it once after each step. It does not synchronize, so a GPU's counts arrive late.
        """
        statuses = list(self._poll_steppers())
        if not any(statuses):
            return None
        # All device groups skip a step together, so only the first one's skips count.
        skipped_steps = statuses[0][0] if statuses[0] else 0
        changed = [status for status in statuses if status]
        params = sorted({index for _, _, indices in changed for index in indices})
        return StatusDelta(skipped_steps, sum(rejected for _, rejected, _ in changed), params)

    def _poll_steppers(self) -> Iterator[tuple[int, int, list[int]] | None]:
        if self._unpolled:
            with self.lock:
                steppers, self._unpolled = self._unpolled, []
                statuses = [] if is_capturing() else [s.poll_status() for s in steppers]
                while self._fallback_rejections:
                    flat_index, numel = self._fallback_rejections.pop()
                    statuses.append((0, numel, [flat_index]))
            yield from statuses
        for child in self._children:
            yield from child._poll_steppers()

    def poison(self) -> None:
        """Makes every step raise until `clear_poison` is called."""
        self._apply_to_steppers(Stepper.poison)

    def check_not_poisoned(self) -> None:
        """Raises if a step failed after it began to write, and the poison was not cleared since."""
        self._apply_to_steppers(Stepper.check_not_poisoned)

    def clear_poison(self) -> None:
        """Allows steps again, after the weights and the state have been restored."""
        self._apply_to_steppers(Stepper.clear_poison)

    def _apply_to_steppers(self, method: Callable[[Stepper], None]) -> None:
        with self.lock:
            for stepper, _ in self._steppers.values():
                method(stepper)
        for child in self._children:
            if child._steppers:
                child._apply_to_steppers(method)


def retry_on_driver_oom(
    function: Callable[_Params, _Result], *args: _Params.args, **kwargs: _Params.kwargs
) -> _Result:
    """Calls `function`. If the driver runs out of memory, empties torch's cache and retries."""
    try:
        return function(*args, **kwargs)
    except DriverOutOfMemory as error:
        if is_capturing():
            raise torch.OutOfMemoryError(str(error)) from None
    # The driver allocates the kernels and their tables, and cannot use memory that torch caches.
    torch.cuda.empty_cache()
    try:
        return function(*args, **kwargs)
    except DriverOutOfMemory as error:
        raise torch.OutOfMemoryError(f"{error}, even with torch's cache emptied") from None
