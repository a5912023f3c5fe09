"""Replacements for `torch.optim.Adam` and `torch.optim.AdamW`."""

from collections.abc import Callable
from typing import ClassVar, overload

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ._optimizer import FusedOptimizer, Loss, Moments, Offload
from ._utils.options import NormGroup


# Libraries such as accelerate distinguish Adam from AdamW with `isinstance`.
class Adam(FusedOptimizer, torch.optim.Adam):
    """`torch.optim.Adam` in one fused step over all parameters.

    The arguments up to `decoupled_weight_decay` are torch's. `foreach`, `capturable` and `fused`
    have no effect, since the step is always fused. A CUDA graph can capture it, unless the CPU or
    torch updates a parameter.

    Args:
        max_grad_norm: Clips the 2-norm of all gradients together inside the step, and skips a step
            whose norm is not finite. The gradients themselves are not written. 0 means `None`.
        max_tensor_norm: Clips each gradient by its own 2-norm, and skips a parameter whose
            norm is not finite. `math.inf` only computes `grad_norms`. A DTensor's norm spans its
            mesh, and any other tensor's is local.
        ema: The decay of an f32 exponential moving average of the weights, which `ema_state_dict`
            returns. A group may set its own, and it may change between steps.
        moments: How moments are stored: "f32", "bf16" or "int8", or torch's dtype for one of them.
            A group may set its own.
        master_weights: Whether 16-bit weights keep f32 precision, at 2 bytes each. If not, they
            are rounded stochastically. A group may set its own.
        offload: Whether parameters on an accelerator keep their state in host memory. With `True`
            the CPU updates it there, and with "mapped" the GPU does. A group may set its own.
        seed: Seeds stochastic rounding. Replicas need the same one.
        norm_group: For clipping with several ranks: "replicated" if each has all the gradients, or
            else the process group that they are sharded over, such as the one across a pipeline's
            stages. Only DTensors whose meshes contain every rank need neither.
    """

    _fixed_options: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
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
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": decoupled_weight_decay,
            "ema": ema,
            "moments": moments,
            "master_weights": master_weights,
            "offload": offload,
        }
        super().__init__(params, defaults, max_grad_norm, max_tensor_norm, seed, norm_group)

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], Loss]) -> Loss: ...

    def step(self, closure: Callable[[], Loss] | None = None) -> Loss | None:
        """Updates each parameter that has a gradient, and returns what `closure` returned."""
        return self._step_with_closure(closure)


class AdamW(Adam, torch.optim.AdamW):
    """`torch.optim.AdamW` in one fused step over all parameters. `Adam` lists the extra arguments.

    Example:
        >>> weight = torch.ones(3, requires_grad=True)
        >>> optimizer = fused_adam.AdamW([weight], lr=0.1, weight_decay=0.1, max_grad_norm=1.0)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> weight.detach(), optimizer.grad_norm
        (tensor([0.8900, 0.8900, 0.8900]), tensor(1.7321))
    """

    _fixed_options = ("decoupled_weight_decay",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        max_tensor_norm: float | None = None,
        ema: float | None = None,
        moments: Moments = "f32",
        master_weights: bool = True,
        offload: Offload = False,
        seed: int = 0,
        norm_group: NormGroup = None,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
            max_grad_norm=max_grad_norm,
            max_tensor_norm=max_tensor_norm,
            ema=ema,
            moments=moments,
            master_weights=master_weights,
            offload=offload,
            seed=seed,
            norm_group=norm_group,
        )
