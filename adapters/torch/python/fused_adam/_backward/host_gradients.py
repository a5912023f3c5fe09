"""Accumulates released gradients in f32, in host memory."""

import torch
from torch import Tensor

from .._native import AccumulationBatch
from .._step.batch import copy_grad
from .._step.executor import Executor, retry_on_driver_oom
from .._step.transfers import ForeignStorages, wrap_foreign
from .._utils import devices
from .._utils.dtensor import get_local_tensor, has_same_sharding, wrap_local_tensor
from .._utils.storage import is_readable
from .._utils.tensors import CPU, has_same_layout


class Accumulation:
    """One pass that adds gradients on one device to their accumulators."""

    def __init__(self) -> None:
        self._native = AccumulationBatch(use_inspector=devices.HAS_INSPECTOR)
        self._foreign_storages: ForeignStorages = {}

    def try_add(self, param: Tensor, grad: Tensor, accumulator: Tensor, overwrite: bool) -> bool:
        """Returns `False` unless `grad` is readable and has `accumulator`'s layout and sharding."""
        local = get_local_tensor(grad)
        if not has_same_sharding(param, grad) or not (devices.HAS_INSPECTOR or is_readable(local)):
            return False
        source = wrap_foreign(local, self._foreign_storages)
        return self._native.try_add(source, get_local_tensor(accumulator), overwrite=overwrite)

    def run(self, executor: Executor, thread_count: int) -> None:
        """Downloads and adds the gradients, after the work on the current stream."""
        if (device_group := self._native.device_group) is None:
            return
        with executor.lock:
            try:
                storages = self._foreign_storages
                stepper, _ = retry_on_driver_oom(executor.get_stepper, device_group, storages)
                self._native.run(stepper, thread_count)
            finally:
                executor.release_storages()


class HostGradients:
    """Replaces `.grad` for the parameters of offloaded groups.

    Attributes:
        grads: The accumulators that have received a gradient since the last step, keyed by
            `id(param)`. Each has the shape and sharding that `.grad` would have.
    """

    def __init__(self) -> None:
        self.grads: dict[int, Tensor] = {}
        # Accumulators are reused across steps. The reference to the parameter keeps its id unique.
        self._accumulators: dict[int, tuple[Tensor, Tensor]] = {}

    def add(self, accumulation: Accumulation, param: Tensor, grad: Tensor) -> Tensor:
        """Adds `grad` to `accumulation`, and returns the accumulator that running it updates."""
        is_first = id(param) not in self.grads
        accumulator = self._get_accumulator(param) if is_first else self.grads[id(param)]
        if not accumulation.try_add(param, grad, accumulator, overwrite=is_first):
            grad = copy_grad(param, grad, is_offloaded=True)
            if not accumulation.try_add(param, grad, accumulator, overwrite=is_first):
                raise ValueError(
                    f"the weight had shape {tuple(accumulator.shape)} and strides "
                    f"{accumulator.stride()}, but these changed to {tuple(param.shape)} and "
                    f"{param.stride()} while it had a gradient"
                )
        # A pending clip detects the change through the version counter.
        torch.autograd.graph.increment_version(accumulator)
        self.grads[id(param)] = accumulator
        return accumulator

    def _get_accumulator(self, param: Tensor) -> Tensor:
        weight = get_local_tensor(param)
        if id(param) in self._accumulators:
            local = get_local_tensor(self._accumulators[id(param)][1])
            if local.shape == weight.shape and has_same_layout(weight, local):
                return self._accumulators[id(param)][1]
            del self._accumulators[id(param)], local
        try:
            local = torch.empty_like(weight, dtype=torch.float32, device=CPU)
        except RuntimeError as error:
            raise MemoryError(
                f"cannot allocate {4 * weight.numel()} bytes of host memory for a gradient"
            ) from error
        accumulator = wrap_local_tensor(local, param)
        self._accumulators[id(param)] = param, accumulator
        return accumulator
