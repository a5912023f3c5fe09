"""Fills a `Batch` from an optimizer's parameters.

The native scan adds every parameter that needs no copy or conversion, which in a warm step is all
of them. Only the others take the slow path in Python.
"""

from collections.abc import Container, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._native import AddResult, ScanCache
from .._state.conversion import convert_state
from .._state.quantized import shards_may_split_blocks
from .._state.updates import StateUpdates
from .._utils.devices import is_capturing
from .._utils.dtensor import get_local_tensor, has_same_sharding
from .._utils.options import check_global_options, is_offloaded, parse_max_norm
from .._utils.params import ParamGrad, ParamGroup, iterate_params, prefix_errors
from .._utils.storage import is_readable
from .._utils.validation import needs_torch_fallback
from .batch import Batch, Operands
from .grad_norm import check_norm_is_computable
from .options import StepOptions
from .torch_fallback import compute_local_norm, prepare_fallback
from .transfers import wrap_foreign

# For each group, a tensor per parameter that receives the updated weight in 16 bits.
WeightCopies: TypeAlias = Sequence[Sequence[Tensor]] | None
# The gradients that `release_gradients` has moved to host memory, keyed by `id(param)`.
HostGrads: TypeAlias = Mapping[int, Tensor]


def read_step_options(
    optimizer: Any,
    loss_scale: Tensor | float | None = None,
    found_inf: Tensor | float | None = None,
) -> StepOptions:
    """Validates and freezes the global options, which are public attributes of `optimizer`."""
    for group in optimizer.param_groups:
        check_global_options(optimizer, group)
    max_grad_norm = parse_max_norm("max_grad_norm", optimizer.max_grad_norm)
    max_tensor_norm = parse_max_norm("max_tensor_norm", optimizer.max_tensor_norm)
    norm_group, seed = optimizer.norm_group, optimizer.seed
    options = StepOptions(max_grad_norm, max_tensor_norm, norm_group, seed, loss_scale, found_inf)
    if options.needs_norm:
        check_norm_is_computable(optimizer.param_groups, options)
    return options


def build_batch(
    optimizer: Optimizer,
    options: StepOptions,
    cache: ScanCache,
    host_grads: HostGrads,
    copies: WeightCopies,
) -> Batch:
    """Returns a batch of all parameters that have a gradient."""
    groups, state = optimizer.param_groups, optimizer.state
    batch = Batch(groups, optimizer.defaults, state, options)
    fast_path = copies is None and not any(group.get("differentiable") for group in groups)
    if remaining := _scan(batch, cache, host_grads, fast_path):
        _add_on_slow_path(batch, optimizer, remaining, copies)
    return batch


def build_bucket_batch(
    optimizer: Optimizer, options: StepOptions, gradients: list[ParamGrad]
) -> Batch:
    """Returns a batch of only the parameters in `gradients`."""
    batch = Batch(optimizer.param_groups, optimizer.defaults, optimizer.state, options)
    if remaining := batch.native.scan_gradients(optimizer.state, gradients):
        _add_on_slow_path(batch, optimizer, remaining, None)
    return batch


def build_norm_batch(
    groups: list[ParamGroup],
    options: StepOptions,
    cache: ScanCache,
    host_grads: HostGrads,
    offloaded_groups: Container[int],
) -> Batch:
    """Returns a batch that only computes the norm of the gradients, which may be of any kind.

    The CPU downloads gradients from a foreign device only for the indices in `offloaded_groups`.
    """
    batch = Batch(groups, {}, {}, options, norm_only=True)
    for position, param, grad in _scan(batch, cache, host_grads, fast_path=True):
        local = get_local_tensor(grad)
        if has_same_sharding(param, grad) and is_readable(local):
            can_download = position[0] in offloaded_groups
            values = wrap_foreign(local, batch.foreign_storages) if can_download else local
            if batch.native.try_add_to_norm(position, param, values):
                continue
        with prefix_errors(groups, position):
            batch.native.try_add_to_norm(position, param, compute_local_norm(param, grad))
    return batch


def list_host_grads(groups: list[ParamGroup], host_grads: HostGrads) -> list[ParamGrad]:
    """Pairs each of `host_grads` with its parameter."""
    params = iterate_params(groups)
    return [(position, p, host_grads[id(p)]) for position, p, _ in params if id(p) in host_grads]


def _scan(
    batch: Batch, cache: ScanCache, host_grads: HostGrads, fast_path: bool
) -> list[ParamGrad]:
    remaining = batch.native.scan_groups(batch.state, cache, fast_path=fast_path)
    if host_grads:
        gradients = list_host_grads(batch.groups, host_grads)
        remaining += batch.native.scan_gradients(batch.state, gradients, fast_path=fast_path)
    return remaining


@torch.no_grad()
def _add_on_slow_path(
    batch: Batch, optimizer: Optimizer, gradients: list[ParamGrad], copies: WeightCopies
) -> None:
    groups, defaults = batch.groups, optimizer.defaults
    updates = batch.state_updates = StateUpdates(batch.state)
    for position, param, grad in gradients:
        group_index, index = position
        group, entry = groups[group_index], batch.state.get(param, {})
        copy = None if copies is None else copies[group_index][index]
        operands = Operands(position, param, grad, copy, is_offloaded(group, defaults))

        allocated = None if entry else updates.allocate_from_template(group_index, param)
        if allocated and batch.try_add(operands, allocated) == AddResult.ADDED:
            updates.add_uninitialized(param, allocated)
            continue

        with prefix_errors(groups, position):
            if needs_torch_fallback(optimizer, param, group):
                flat_index = batch.native.get_flat_index(position)
                item = prepare_fallback(
                    param, grad, entry, defaults | group, flat_index, batch.options
                )
                batch.fallback_params.append(item)
                if batch.options.needs_norm:
                    batch.native.try_add_to_norm(position, param, item.local_norm)
                continue
            operands.force_bf16_moments = shards_may_split_blocks(param)
            if batch.add(operands, entry):
                continue
            if is_capturing():
                raise RuntimeError(
                    "take one step before capturing a graph, and share no state with another "
                    "tensor or process unless it has the format that the optimizer gives it"
                )
            converted = convert_state(param, entry, group, defaults)
            updates.add(param, entry, converted)
            if batch.try_add(operands, converted) != AddResult.ADDED:
                raise ValueError(f"a state tensor among {sorted(converted)} has no storage")
        if not entry:
            updates.add_template(group_index, param, converted)
