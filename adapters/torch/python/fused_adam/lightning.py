"""Moves Lightning's clipping by norm into the fused step."""

import functools
import importlib
import importlib.util
import math
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from ._clip import clip_grad_norm_
from ._optimizer import FusedOptimizer
from ._trainers import get_norm_group, is_fused
from ._utils.wrappers import unwrap_optimizer

__all__ = ["FusedClipping"]

# Lightning is published under two names, and each Trainer accepts only its package's callbacks.
_PACKAGES = [
    importlib.import_module(name)
    for name in ("lightning.pytorch", "pytorch_lightning")
    if importlib.util.find_spec(name.partition(".")[0])
]
if not _PACKAGES:
    raise ModuleNotFoundError(
        "fused_adam.lightning needs `pip install lightning`", name="lightning"
    )

if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningModule, Trainer
else:
    Callback = type("Callback", tuple(package.Callback for package in _PACKAGES), {})


class FusedClipping(Callback):
    """Clips at the Trainer's `gradient_clip_val` inside the step of fused_adam's optimizers.

    It also handles `self.clip_gradients` under manual optimization. Gradients are read once for
    the norm and are not written, so hooks that run after the clip see them unclipped. Lightning
    still does any clipping by value, and clips other optimizers.

    Args:
        log_as: The name under which the norm before clipping is logged, or `None` not to log it.
            With several optimizers, each one's index follows, as in "grad_norm/0".
    """

    def __init__(self, log_as: str | None = "grad_norm") -> None:
        if log_as is not None and not isinstance(log_as, str):
            raise TypeError(
                f"log_as must be a name or None, not {log_as!r}; "
                "the maximum norm is the Trainer's gradient_clip_val"
            )
        self.log_as = log_as
        # The norms of this batch.
        self._norms: dict[Optimizer, Tensor] = {}
        # The maximum norm of each clip that its optimizer's step has not applied yet.
        self._pending_max_norms: dict[Optimizer, float] = {}
        self._step_hooks: dict[Optimizer, RemovableHandle] = {}

    def on_fit_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        plugin, strategy = trainer.precision_plugin, trainer.strategy
        if not any(map(is_fused, trainer.optimizers)):
            warnings.warn(
                "FusedClipping does nothing: no optimizer is fused_adam's, or an engine holds it",
                stacklevel=1,
            )
            return
        if _inherits_methods(strategy, "Strategy", "load_optimizer_state_dict"):
            vars(strategy)["load_optimizer_state_dict"] = functools.partial(
                _load_optimizer_states, strategy
            )
        if _inherits_methods(plugin, "Precision", "clip_grad_by_norm", "main_params"):
            vars(plugin)["clip_grad_by_norm"] = functools.partial(self._clip_by_norm, trainer)
        else:
            warnings.warn(
                f"FusedClipping leaves clipping to {type(plugin).__name__}, which overrides it",
                stacklevel=1,
            )

    def on_before_backward(
        self, trainer: "Trainer", pl_module: "LightningModule", loss: Tensor
    ) -> None:
        for optimizer in list(self._pending_max_norms):
            self._apply_pending_clip(trainer, optimizer)

    def on_train_batch_end(
        self, trainer: "Trainer", pl_module: "LightningModule", *args: Any, **kwargs: Any
    ) -> None:
        norms, self._norms = self._norms, {}
        if self.log_as is None:
            return
        for index, optimizer in enumerate(trainer.optimizers):
            if is_fused(optimizer) and (norm := norms.get(unwrap_optimizer(optimizer))) is not None:
                suffix = f"/{index}" if len(trainer.optimizers) > 1 else ""
                pl_module.log(self.log_as + suffix, norm, on_step=True, on_epoch=False)

    def on_fit_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        vars(trainer.precision_plugin).pop("clip_grad_by_norm", None)
        vars(trainer.strategy).pop("load_optimizer_state_dict", None)
        for hook in self._step_hooks.values():
            hook.remove()
        self._norms, self._pending_max_norms, self._step_hooks = {}, {}, {}

    def on_exception(
        self, trainer: "Trainer", pl_module: "LightningModule", exception: BaseException
    ) -> None:
        self.on_fit_end(trainer, pl_module)

    def _clip_by_norm(self, trainer: "Trainer", optimizer: Optimizer, clip_val: float) -> None:
        if not is_fused(optimizer):
            _clip_in_place(trainer, optimizer, clip_val)
            return
        fused = cast(FusedOptimizer, unwrap_optimizer(optimizer))
        if fused in self._pending_max_norms:
            self._apply_pending_clip(trainer, fused)
        self._norms[fused] = clip_grad_norm_(fused, clip_val, norm_group=get_norm_group(fused))
        # Under automatic optimization nothing comes between the clip and the step.
        if not trainer.lightning_module.automatic_optimization:
            self._pending_max_norms[fused] = clip_val
            if fused not in self._step_hooks:
                self._step_hooks[fused] = fused.register_step_post_hook(self._on_step_end)

    def _on_step_end(self, optimizer: Optimizer, *_: object) -> None:
        self._pending_max_norms.pop(optimizer, None)

    def _apply_pending_clip(self, trainer: "Trainer", optimizer: Any) -> None:
        """Scales the gradients in place, before another backward pass or clip uses them."""
        _clip_in_place(trainer, optimizer, self._pending_max_norms.pop(optimizer))
        # This drops the factor that the step would have applied.
        clip_grad_norm_(optimizer, math.inf, norm_group=get_norm_group(optimizer))


def _clip_in_place(trainer: "Trainer", optimizer: Optimizer, clip_val: float) -> None:
    plugin = trainer.precision_plugin
    type(plugin).clip_grad_by_norm(plugin, optimizer, clip_val)


def _inherits_methods(instance: object, base: str, *methods: str) -> bool:
    """Whether `instance` has these methods from Lightning's class named `base`."""
    cls = type(instance)
    return all(getattr(cls, name).__qualname__ == f"{base}.{name}" for name in methods)


def _load_optimizer_states(strategy: Any, checkpoint: Mapping[str, Any]) -> None:
    """Loads the state of fused_adam's optimizers after Lightning has moved all state to the GPU.

    They move each tensor to its device themselves, which for offloaded state is the CPU.
    """
    pairs = list(zip(strategy.optimizers, checkpoint["optimizer_states"], strict=False))
    states = [saved | {"state": {}} if is_fused(optimizer) else saved for optimizer, saved in pairs]
    type(strategy).load_optimizer_state_dict(strategy, {**checkpoint, "optimizer_states": states})
    for optimizer, saved in pairs:
        if is_fused(optimizer):
            optimizer.load_state_dict(saved)
