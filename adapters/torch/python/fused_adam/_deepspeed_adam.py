"""Replacements for DeepSpeed's `FusedAdam` and `DeepSpeedCPUAdam`."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, cast

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ._native import parse_moments
from ._optimizer import FusedOptimizer, Loss, Moments, Offload
from ._utils.options import NormGroup

_Bf16Copy: TypeAlias = tuple[
    int, Callable[[Tensor, int, int], Tensor], Callable[[Tensor, int, int, Tensor], object]
]
_DEPRECATED_ARGS = ("grads", "output_params", "scale", "grad_norms", "grad_scaler")


class _DeepSpeedOptimizer(FusedOptimizer):
    _has_int_counts = True

    @property
    def adam_w_mode(self) -> bool:
        """Whether weight decay is decoupled."""
        return bool(self.defaults["decoupled_weight_decay"])


class FusedAdam(_DeepSpeedOptimizer):
    """`deepspeed.ops.adam.FusedAdam`, on any device. `Adam` lists the keyword-only arguments."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        *,
        max_grad_norm: float | None = None,
        max_tensor_norm: float | None = None,
        ema: float | None = None,
        moments: Moments = "f32",
        master_weights: bool = True,
        offload: Offload = False,
        seed: int = 0,
        norm_group: NormGroup = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "decoupled_weight_decay": bool(adam_w_mode),
            "ema": ema,
            "moments": moments,
            "master_weights": master_weights,
            "offload": offload,
        }
        self.set_grad_none = set_grad_none
        super().__init__(params, defaults, max_grad_norm, max_tensor_norm, seed, norm_group)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"set_grad_none": self.set_grad_none}

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Drops the gradients or zeroes them, by default as `set_grad_none` says."""
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    # GradScaler would not set `grad_scale` and `found_inf` if this signature named `grad_scaler`.
    def step(  # type: ignore[override]
        self, closure: Callable[[], Loss] | None = None, *args: None, **kwargs: None
    ) -> Loss | None:
        """Updates each parameter that has a gradient, and returns what `closure` returned.

        DeepSpeed's `grads`, `output_params`, `scale`, `grad_norms` and `grad_scaler` must be None.
        """
        if len(args) > len(_DEPRECATED_ARGS) or kwargs.keys() - _DEPRECATED_ARGS[len(args) :]:
            raise TypeError(
                f"after closure, step takes only {', '.join(_DEPRECATED_ARGS)}, once each"
            )
        for name, value in (*zip(_DEPRECATED_ARGS, args, strict=False), *kwargs.items()):
            if value is not None:
                raise RuntimeError(f"{name} is not supported and must be None, not {value!r}")
        return self._step_with_closure(closure)


class DeepSpeedCPUAdam(_DeepSpeedOptimizer):
    """`deepspeed.ops.adam.DeepSpeedCPUAdam`. `Adam` lists the keyword-only arguments.

    The state is in host memory and the CPU updates it. Parameters may be on any accelerator.
    Without `fp32_optimizer_states`, a group of bf16 parameters gets bf16 moments. f16 has too small
    a range for moments, so other groups keep f32.
    """

    def __init__(
        self,
        model_params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
        *,
        max_grad_norm: float | None = None,
        max_tensor_norm: float | None = None,
        ema: float | None = None,
        moments: Moments = "f32",
        master_weights: bool = True,
        seed: int = 0,
        norm_group: NormGroup = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "decoupled_weight_decay": bool(adamw_mode),
            "ema": ema,
            "moments": moments,
            "master_weights": master_weights,
            "offload": True,
        }
        self.fp32_optimizer_states = fp32_optimizer_states
        super().__init__(model_params, defaults, max_grad_norm, max_tensor_norm, seed, norm_group)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"fp32_optimizer_states": self.fp32_optimizer_states}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group, which may set any option but the two max norms, `seed` and `norm_group`."""
        super().add_param_group(param_group)
        all_bf16 = {param.dtype for param in param_group["params"]} == {torch.bfloat16}
        moments = param_group.get("moments", self.defaults["moments"])
        if all_bf16 and not self.fp32_optimizer_states and parse_moments(moments) == "f32":
            param_group["moments"] = "bf16"

    def step(  # type: ignore[override]
        self,
        closure: Callable[[], Loss] | None = None,
        fp16_param_groups: Tensor
        | Sequence[Tensor]
        | Sequence[Sequence[Tensor]]
        | float
        | None = None,
        bf16_copy: _Bf16Copy | None = None,
        *,
        grad_scale: float = 1.0,
    ) -> Loss | None:
        """Updates each parameter that has a gradient, and returns what `closure` returned.

        Args:
            closure: Evaluates the model and returns the loss.
            fp16_param_groups: An f16 or bf16 tensor for each f32 parameter, on any device,
                which receives its new value in the same pass. A list for each group; one list if
                there is one group; or one tensor if there is one parameter. A number here is
                `grad_scale`, which has this position in DeepSpeed 0.20.
            grad_scale: Multiplies the gradients as they are read.
            bf16_copy: `(piece_numel, before_piece, after_piece)`, as in DeepSpeed 0.20. The pieces
                are copied after the step, so `fp16_param_groups` is faster.
        """
        if isinstance(fp16_param_groups, int | float):
            if grad_scale != 1:
                raise TypeError("grad_scale was given both by position and by name")
            grad_scale, fp16_param_groups = fp16_param_groups, None
        if not 0 < grad_scale < float("inf"):
            raise ValueError(f"grad_scale must be finite and above 0, not {grad_scale}")
        if bf16_copy is not None and bf16_copy[0] < 1:
            raise ValueError(f"piece_numel of bf16_copy must be at least 1, not {bf16_copy[0]}")
        copies = None if fp16_param_groups is None else self._normalize_copies(fp16_param_groups)
        loss = self._step_with_closure(closure, copies, grad_scale)
        if bf16_copy is not None:
            self._copy_in_pieces(*bf16_copy)
        return loss

    def _normalize_copies(self, copies: Tensor | Sequence[Any]) -> Sequence[Sequence[Tensor]]:
        copies = [copies] if isinstance(copies, Tensor) else copies
        copies = [copies] if copies and isinstance(copies[0], Tensor) else copies
        actual = [len(group) for group in copies]
        expected = [len(group["params"]) for group in self.param_groups]
        if actual != expected:
            raise ValueError(f"fp16_param_groups has groups of {actual} tensors, not of {expected}")
        return cast("Sequence[Sequence[Tensor]]", copies)

    @torch.no_grad()
    def _copy_in_pieces(
        self,
        piece_numel: int,
        before_piece: Callable[[Tensor, int, int], Tensor],
        after_piece: Callable[[Tensor, int, int, Tensor], object],
    ) -> None:
        for param in (p for group in self.param_groups for p in group["params"]):
            if param.grad is not None:
                for index, piece in enumerate(param.flatten().split(piece_numel)):
                    region = param, index * piece_numel, len(piece)
                    after_piece(*region, before_piece(*region).copy_(piece))
