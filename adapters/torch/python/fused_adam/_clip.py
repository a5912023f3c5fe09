"""Clips the gradients of one or several optimizers by their global norm."""

import math
import threading
from collections.abc import Iterable, Sequence
from typing import cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer

from ._native import describe_param
from ._optimizer import FusedOptimizer
from ._step.builders import HostGrads, build_norm_batch
from ._step.executor import Executor
from ._step.grad_norm import check_norm_is_computable
from ._step.options import StepOptions
from ._step.step import step_parameters
from ._utils.call_stack import disable_compile
from ._utils.dtensor import get_local_tensor
from ._utils.options import NormGroup, check_norm_group, is_offloaded, parse_max_norm
from ._utils.params import ParamGroup, iterate_params
from ._utils.wrappers import unwrap_optimizer


class _NormCalculator:
    """Computes the global norm of some optimizers' gradients, and caches the tables for that."""

    def __init__(self) -> None:
        self._executor, self._lock = Executor(), threading.Lock()
        # The names of the parameters that last had a non-finite gradient.
        self.non_finite_params: Sequence[str] = ()

    def compute_norm(
        self, optimizers: list[Optimizer], norm_group: NormGroup, host_grads: HostGrads
    ) -> Tensor:
        """Returns the norm, in one pass that does not synchronize with a GPU."""
        groups: list[ParamGroup] = []
        offloaded_groups = set()
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                if isinstance(optimizer, FusedOptimizer) and is_offloaded(
                    group, optimizer.defaults
                ):
                    offloaded_groups.add(len(groups))
                groups.append(group)
        options = StepOptions(max_grad_norm=math.inf, norm_group=norm_group)
        check_norm_is_computable(groups, options)
        cache = self._executor.scan_cache
        batch = build_norm_batch(groups, options, cache, host_grads, offloaded_groups)
        with self._lock:
            norm = step_parameters(batch, self._executor).grad_norm
            if (status := self._executor.poll_status()) and status.non_finite_params:
                self.non_finite_params = _describe_params(optimizers, status.non_finite_params)
        return cast("Tensor", norm)


# Keyed by the first optimizer of a call.
_calculators: WeakKeyDictionary[Optimizer, _NormCalculator] = WeakKeyDictionary()


@disable_compile
@torch.no_grad()
def clip_grad_norm_(
    optimizers: Optimizer | Iterable[Optimizer], max_norm: float, *, norm_group: NormGroup = None
) -> Tensor:
    """Clips the gradients of all `optimizers` by their global 2-norm, and returns that norm.

    The gradients of this package's optimizers are read once and not written: their next `step`
    applies the factor, and is skipped if the norm is not finite. Those of other optimizers are
    scaled in place. Nothing synchronizes with a GPU.

    Call it after the last `backward` of a step, and after a GradScaler's `unscale_`. If you call it
    twice for the same gradients, the tighter clip applies. Under `release_gradients`, every
    backward pass of the step needs `accumulate=True`.

    Args:
        optimizers: One optimizer or several, which may be in the wrappers of other libraries.
        max_norm: The maximum norm. `math.inf` and 0 only compute the norm.
        norm_group: With several ranks, as for `Adam`. The default is that of the optimizers.
    """
    max_norm = parse_max_norm("max_norm", max_norm) or math.inf
    check_norm_group(norm_group)
    wrapped = optimizers if isinstance(optimizers, Iterable) else [optimizers]
    unwrapped = list(dict.fromkeys(map(unwrap_optimizer, wrapped)))
    if not unwrapped:
        raise ValueError("there is no optimizer to clip")
    if len(unwrapped) > 1:
        _check_disjoint(unwrapped)

    fused = [optimizer for optimizer in unwrapped if isinstance(optimizer, FusedOptimizer)]
    host_grads: dict[int, Tensor] = {}
    for fused_optimizer in fused:
        if max_norm != math.inf:
            fused_optimizer._pending_clip.check_can_defer()
        host_grads |= fused_optimizer._release.flush_gradients(fused_optimizer, "clip_grad_norm_")
        fused_optimizer._release.check_can_clip()

    if (calculator := _calculators.get(unwrapped[0])) is None:
        calculator = _calculators.setdefault(unwrapped[0], _NormCalculator())
    norm_group = _get_common_norm_group(fused) if norm_group is None else norm_group
    norm = calculator.compute_norm(unwrapped, norm_group, host_grads)
    # CUDA divides by a scalar through its reciprocal, and the CPU must be bitwise identical.
    divisor = ((norm + 1e-6) * (1 / max_norm)).clamp_(min=1)
    for optimizer in unwrapped:
        if isinstance(optimizer, FusedOptimizer):
            names = calculator.non_finite_params
            optimizer._pending_clip.defer(optimizer.param_groups, host_grads, divisor, names)
        elif max_norm != math.inf:
            _scale_grads(optimizer, divisor.reciprocal())
    return norm


def _get_common_norm_group(optimizers: list[FusedOptimizer]) -> NormGroup:
    norm_groups = {optimizer.norm_group for optimizer in optimizers} - {None}
    if len(norm_groups) > 1:
        raise ValueError(
            f"the optimizers differ in norm_group ({', '.join(sorted(map(repr, norm_groups)))}), "
            "so pass the one for their global norm"
        )
    return next(iter(norm_groups), None)


def _describe_params(optimizers: list[Optimizer], flat_indices: list[int]) -> list[str]:
    """Names the parameters at `flat_indices`, which count across all `optimizers`."""
    params = [
        (optimizer_index, position)
        for optimizer_index, optimizer in enumerate(optimizers)
        for position, _, _ in iterate_params(optimizer.param_groups)
    ]
    # A GPU reports late, so a parameter may have been removed since.
    selected = (params[index] for index in flat_indices if index < len(params))
    return [
        describe_param(optimizers[optimizer_index].param_groups, position)
        + (f" of optimizer {optimizer_index}" if len(optimizers) > 1 else "")
        for optimizer_index, position in selected
    ]


def _check_disjoint(optimizers: list[Optimizer]) -> None:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    param_ids = [id(param) for group in groups for param in group["params"]]
    if len(set(param_ids)) != len(param_ids):
        raise ValueError("a parameter is in two of the optimizers, and would be clipped twice")


def _scale_grads(optimizer: Optimizer, factor: Tensor) -> None:
    grads_by_device: dict[torch.device, list[Tensor]] = {}
    for _, param, _ in iterate_params(optimizer.param_groups):
        if param.grad is not None:
            grad = get_local_tensor(param.grad)
            grads_by_device.setdefault(grad.device, []).append(grad)
    for device, grads in grads_by_device.items():
        torch._foreach_mul_(grads, factor.to(device))
