"""Runs a batch. `step`, `release_gradients`, `clip_grad_norm_` and `ops` all go through here."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._native import SUM_WORDS, DeviceGroup, PendingStep, begin
from .._utils.devices import is_capturing
from .._utils.dtensor import get_local_tensor
from .._utils.storage import check_storage
from . import grad_norm
from .batch import Batch
from .executor import DeviceInputs, Executor, retry_on_driver_oom
from .torch_fallback import step_with_torch


class GradNorms(NamedTuple):
    """The global norm and the per-tensor norms. Each is `None` unless the options require it."""

    grad_norm: Tensor | None
    grad_norms: Tensor | None


def step_parameters(batch: Batch, executor: Executor, thread_count: int | None = None) -> GradNorms:
    """Updates the parameters of `batch`, by default on as many CPU threads as torch uses.

    If it raises while `batch.is_committed` is false, nothing has changed.
    """
    device_groups = batch.native.finalize_device_groups()
    if is_capturing() and not batch.native.is_empty:
        _check_capturable(device_groups)
    thread_count = thread_count or torch.get_num_threads()
    needs_reduction = batch.options.needs_norm and (
        len(device_groups) > 1
        or grad_norm.spans_ranks(batch.options.norm_group, batch.native.shardings)
    )
    updates = batch.state_updates

    with executor.lock:
        try:
            pending, inputs = retry_on_driver_oom(
                _begin_step, batch, executor, device_groups, needs_reduction, thread_count
            )
            with pending:
                if needs_reduction:
                    _reduce_sums(batch, device_groups, inputs)
                if updates is not None:
                    updates.commit()
                batch.is_committed = True
                # Autograd cannot see a write through a raw address, but must detect stale graphs.
                torch.autograd.graph.increment_version(batch.native.written_tensors)
                pending.apply()
                batch.is_applied = True
        finally:
            # A Ctrl-C during `apply` is raised after the update has finished.
            if updates is not None and batch.is_committed:
                updates.write_back()
            if batch.foreign_storages:
                executor.release_storages()
        executor.record_step([group_inputs.stepper for group_inputs in inputs])
        norms = GradNorms(inputs[0].grad_norm, inputs[0].grad_norms)
        if batch.fallback_params:
            _step_fallback_params(batch, executor, norms)
    return norms


def _check_capturable(device_groups: list[DeviceGroup]) -> None:
    """Raises unless all groups are on the capturing GPU. Work elsewhere would not be replayed."""
    capturing_index = torch.cuda.current_device()
    for group in device_groups:
        if group.gpu_index != capturing_index:
            device = "the CPU" if group.gpu_index is None else f"cuda:{group.gpu_index}"
            raise RuntimeError(
                f"a graph on cuda:{capturing_index} cannot capture the step of parameters "
                f"on {device}"
            )


def _begin_step(
    batch: Batch,
    executor: Executor,
    device_groups: list[DeviceGroup],
    needs_reduction: bool,
    thread_count: int,
) -> tuple[PendingStep, list[DeviceInputs]]:
    """Allocates each device group's scalars, validates the step and sums the squares."""
    native = batch.native
    max_grad_norm, max_tensor_norm, _, _, loss_scale, found_inf = batch.options
    all_inputs: list[DeviceInputs] = []
    for group in device_groups:
        stepper, device = executor.get_stepper(group, batch.foreign_storages)
        lrs = {index: _to_f32(lr, device, "lr") for index, lr in native.device_lrs.items()}
        inputs = DeviceInputs(stepper, lrs)
        if isinstance(loss_scale, Tensor):
            inputs.loss_scale = _to_f32(loss_scale, device, "grad_scale")
        if found_inf is not None:
            inputs.found_inf = _to_f32(found_inf, device, "found_inf")
        if max_grad_norm is not None and needs_reduction:
            inputs.sum_of_squares = torch.zeros(SUM_WORDS, dtype=torch.int64, device=device)
        if max_grad_norm is not None and not all_inputs:
            inputs.grad_norm = torch.empty((), dtype=torch.float32, device=device)
        if max_tensor_norm is not None:
            count = native.param_count
            inputs.per_tensor_sums = torch.empty(count, SUM_WORDS, dtype=torch.int64, device=device)
            inputs.grad_norms = torch.empty(count, dtype=torch.float32, device=device)
        all_inputs.append(inputs)
    return begin(native, all_inputs, batch.options, thread_count), all_inputs


def _to_f32(value: Tensor | float, device: torch.device, name: str) -> Tensor:
    if not isinstance(value, Tensor):
        return torch.full((), value, dtype=torch.float32, device=device)
    value = get_local_tensor(value)
    check_storage(value, name)
    return value.to(device, torch.float32).resolve_neg()


def _reduce_sums(
    batch: Batch, device_groups: list[DeviceGroup], all_inputs: list[DeviceInputs]
) -> None:
    global_sums: grad_norm.PartialSums = []
    per_tensor_sums: grad_norm.PartialSums = []
    for group, inputs in zip(device_groups, all_inputs, strict=True):
        if inputs.sum_of_squares is not None:
            global_sums.append((group.sharding, inputs.sum_of_squares))
        if inputs.per_tensor_sums is not None:
            per_tensor_sums.append((group.sharding, inputs.per_tensor_sums))
    shardings = batch.native.shardings
    if global_sums:
        grad_norm.reduce_global_sum(global_sums, shardings, batch.options.norm_group, batch.groups)
    if per_tensor_sums:
        grad_norm.reduce_per_tensor_sums(per_tensor_sums, shardings, batch.groups)


def _step_fallback_params(batch: Batch, executor: Executor, norms: GradNorms) -> None:
    try:
        rejected = step_with_torch(batch.fallback_params, batch.state, batch.options, *norms)
    except BaseException:
        # The other parameters have already been updated.
        executor.poison()
        raise
    for item in rejected:
        executor.record_rejection(item.flat_index, get_local_tensor(item.param).numel())
