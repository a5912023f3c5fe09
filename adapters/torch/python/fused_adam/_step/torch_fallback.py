"""Updates with torch's Adam the parameters that the fused step does not support, such as f64 ones.

They are part of the same norm and the same `state_dict`. Their state has torch's format.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adam import adam

from .._native import get_unscale_factor
from .._state.conversion import TORCH_MOMENT_KEYS, convert_state_for_torch
from .._state.remainder import REMAINDER_SPECS, merge_remainder
from .._state.schema import KNOWN_KEYS, StateEntry
from .._utils.devices import is_capturing, is_foreign
from .._utils.dtensor import get_local_tensor, redistribute_like
from .._utils.storage import check_storage
from .._utils.tensors import CPU
from .._utils.validation import check_shape, get_fallback_reason
from .options import StepOptions


class FallbackParam(NamedTuple):
    """A parameter that torch updates in this step."""

    param: Tensor
    grad: Tensor
    # Its group's options, including the defaults.
    group: dict[str, Any]
    flat_index: int
    # The unscaled norm of the local gradient. If the step needs no norm, 0 or NaN.
    local_norm: Tensor


def prepare_fallback(
    param: Tensor,
    grad: Tensor,
    entry: StateEntry,
    group: dict[str, Any],
    flat_index: int,
    options: StepOptions,
) -> FallbackParam:
    """Checks that torch can update `param`, and measures its gradient."""
    _check_supported(param, grad, entry, group)
    if options.needs_norm:
        # The norm of a scaled gradient might overflow f32, so it is unscaled as in the kernels.
        local_norm = compute_local_norm(param, grad, get_unscale_factor(_get_loss_scale(options)))
    else:
        local_norm = torch.where(_get_local_values(param, grad).isfinite().all(), 0.0, math.nan)
    return FallbackParam(param, grad, group, flat_index, local_norm)


def compute_local_norm(param: Tensor, grad: Tensor, factor: float = 1.0) -> Tensor:
    """Returns the norm of `factor` times any local gradient, as an f32 that the crate can read."""
    values = _get_local_values(param, grad)
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    norm: Tensor = torch.linalg.vector_norm(values if factor == 1 else values * factor)
    if type(norm) is Tensor and (norm.is_cpu or norm.is_cuda):
        return norm.to(torch.float32)
    return torch.tensor(norm.item(), dtype=torch.float32, device=CPU)


def step_with_torch(
    params: list[FallbackParam],
    state: dict[Tensor, StateEntry],
    options: StepOptions,
    grad_norm: Tensor | None,
    grad_norms: Tensor | None,
) -> list[FallbackParam]:
    """Updates `params`, skipping and clipping as the fused step has. It synchronizes.

    Returns the parameters that were left unchanged because their own gradient is not finite.
    """
    loss_scale = _get_loss_scale(options)
    global_clip = _get_clip_factor(options.max_grad_norm, grad_norm)
    if options.found_inf or global_clip is None or not 0 < loss_scale < math.inf:
        return []
    rejected = []
    for item in params:
        tensor_norm = None if grad_norms is None else grad_norms[item.flat_index]
        tensor_clip = _get_clip_factor(options.max_tensor_norm, tensor_norm)
        if tensor_clip is None or not item.local_norm.isfinite():
            rejected.append(item)
            continue
        with torch.set_grad_enabled(bool(item.group["differentiable"])):
            _update_param(item, state[item.param], loss_scale, min(global_clip, tensor_clip))
    return rejected


def _get_loss_scale(options: StepOptions) -> float:
    return 1.0 if options.loss_scale is None else float(options.loss_scale)


def _get_local_values(param: Tensor, grad: Tensor) -> Tensor:
    grad = get_local_tensor(redistribute_like(grad, param)).detach()
    if grad.layout != torch.strided:
        grad = grad.to_sparse_coo().coalesce().values()
    elif type(grad) is Tensor:
        check_storage(grad, "the gradient")
    return grad


def _get_clip_factor(max_norm: float | None, norm: Tensor | None) -> float | None:
    """Returns `None` if `norm` is not finite."""
    if max_norm is None or norm is None:
        return 1.0
    return min(1.0, max_norm / (float(norm) + 1e-6)) if norm.isfinite() else None


def _check_supported(param: Tensor, grad: Tensor, entry: StateEntry, group: dict[str, Any]) -> None:
    """Raises if torch's Adam would fail, or would ignore an option."""
    if grad.layout != torch.strided:
        raise TypeError("the gradient is sparse, and only dense tensors are supported")
    weight, regroup = get_local_tensor(param), "put it in a group with"
    is_mapped = group["offload"] == "mapped"
    needs_master = group["master_weights"] and param.dtype in REMAINDER_SPECS
    features = [
        (group["moments"] != "f32", "bf16 or int8 moments", f'{regroup} "moments": "f32"'),
        (group["ema"] is not None, "EMA", f'{regroup} "ema": None'),
        (is_mapped and is_foreign(weight), "mapped offload", f'{regroup} "offload": True'),
        (group["offload"] and not weight.is_cpu, "offload", f'{regroup} "offload": False'),
        (needs_master, "master weights", f'{regroup} "master_weights": False'),
        (not group.get("bias_correction", True), "bias_correction=False", "remove that key"),
        (grad.dtype != param.dtype, "gradients of another dtype", "leave grad_dtype unset"),
        (is_capturing(), "graph capture here", "give it to a separate torch optimizer"),
    ]
    for is_used, feature, remedy in features:
        if is_used:
            reason = get_fallback_reason(param, group, {})
            raise ValueError(f"{reason} needs torch's own step, which has no {feature}; {remedy}")
    keys = KNOWN_KEYS.intersection(entry)
    if keys and not keys >= {"step", "exp_avg", "exp_avg_sq"}:
        raise ValueError(
            f"torch's own step cannot resume from {sorted(keys)}; convert int8 state first, by "
            'loading it for the old model with moments="f32"'
        )
    for key in keys.intersection(TORCH_MOMENT_KEYS):
        check_shape(entry[key], param, key)


def _update_param(item: FallbackParam, entry: StateEntry, loss_scale: float, clip: float) -> None:
    param, group = item.param, item.group
    merge_remainder(param, entry)
    for spec in REMAINDER_SPECS.values():
        for key in spec.accepted_keys:
            entry.pop(key, None)
    convert_state_for_torch(param, entry, group["amsgrad"])
    grad = redistribute_like(item.grad, param)
    lr, (beta1, beta2) = group["lr"], group["betas"]
    if not group["differentiable"]:
        lr, beta1, beta2 = float(lr), float(beta1), float(beta2)
    adam(
        [param],
        [grad if loss_scale == clip == 1 else grad / loss_scale * clip],
        [entry["exp_avg"]],
        [entry["exp_avg_sq"]],
        [entry["max_exp_avg_sq"]] if group["amsgrad"] else [],
        [entry["step"]],
        foreach=False,
        differentiable=group["differentiable"],
        has_complex=param.is_complex(),
        decoupled_weight_decay=group["decoupled_weight_decay"],
        amsgrad=group["amsgrad"],
        beta1=beta1,
        beta2=beta2,
        lr=lr,
        weight_decay=group["weight_decay"],
        eps=group["eps"],
        maximize=group["maximize"],
    )
