"""Makes Hugging Face's Trainer use `fused_adam.AdamW`, and moves its clipping into the step."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer, TrainingArguments
from transformers import __version__ as transformers_version
from transformers.utils.import_utils import is_sagemaker_mp_enabled

from ._adam import AdamW
from ._clip import clip_grad_norm_
from ._optimizer import FusedOptimizer
from ._trainers import get_norm_group, is_fused
from ._utils.dtensor import is_dtensor
from ._utils.options import is_offloaded
from ._utils.wrappers import unwrap_optimizer

__all__ = ["use"]

_NORM_METHODS = ("_clip_grad_norm", "_get_grad_norm")
_PATCHED_METHODS = (
    *_NORM_METHODS,
    "get_optimizer_cls_and_kwargs",
    "create_optimizer",
    "_load_optimizer_and_scheduler",
    "training_step",
    "floating_point_ops",
)
# Each option that comes from the Trainer, and its name in `TrainingArguments`.
_TRAINER_ARGUMENTS = {
    "lr": "learning_rate",
    "betas": "adam_beta1 and adam_beta2",
    "eps": "adam_epsilon",
    "weight_decay": "weight_decay",
    "max_grad_norm": "max_grad_norm",
}
_ALTERNATIVE_HINT = (
    "To keep the Trainer's own clipping, leave out use() and give the Trainer "
    "optimizer_cls_and_kwargs=(fused_adam.AdamW, {'lr': ...})"
)
_RELEASE_CLIP_ERROR = (
    "the Trainer's max_grad_norm needs all gradients at once, but release_gradients frees them one "
    "by one; pass offload=True, or set max_grad_norm=0 in its args and clip by max_tensor_norm"
)


def use(trainer: Trainer, *, release_gradients: bool = False, **options: Any) -> None:
    """Makes `trainer` train with `fused_adam.AdamW`, and clip inside its step.

    The learning rate, betas, eps, decay groups and `max_grad_norm` are the Trainer's. The
    gradients of the optimizer's parameters are read once for the norm and are not written, so
    callbacks see them unclipped.

    Args:
        trainer: A `transformers.Trainer`, or an instance of a subclass, before `train`. If it was
            given a fused_adam optimizer, it keeps that one.
        release_gradients: Whether to run each backward pass under the optimizer's method of that
            name. That needs `offload=True`, or else `max_grad_norm=0` in the Trainer's arguments.
            Callbacks then see no gradients, and without clipping no `grad_norm` is logged.
        options: Further keywords of `fused_adam.AdamW`, such as `moments="int8"`.
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(f"use() takes an instance of transformers.Trainer, not {trainer!r}")
    _check_methods(trainer)
    _check_parallelism(trainer)
    _check_options(trainer, options)
    if release_gradients:
        _check_release(trainer, options)
    if trainer.optimizer_cls_and_kwargs is not None:
        # The Trainer passes these keywords unchanged, without adding its own settings.
        (cls, kwargs), args = trainer.optimizer_cls_and_kwargs, trainer.args
        betas = args.adam_beta1, args.adam_beta2
        settings = {"lr": args.learning_rate, "betas": betas, "eps": args.adam_epsilon}
        trainer.optimizer_cls_and_kwargs = cls, settings | kwargs
    patch = _TrainerPatch(trainer, options, release_gradients)
    for name in _PATCHED_METHODS:
        setattr(trainer, name, getattr(patch, name.removeprefix("_")))


class _TrainerPatch:
    """Replaces `_PATCHED_METHODS` on one trainer, and delegates to the originals where it can.

    `args.max_grad_norm` is not modified, so a training loop that bypasses them still clips.
    """

    def __init__(self, trainer: Any, options: dict[str, Any], release_gradients: bool) -> None:
        self._trainer, self._release_gradients = trainer, release_gradients
        self._options = {"norm_group": "replicated"} | options
        # Keyed by the number of parameters that the optimizer had when they were counted.
        self._flops_per_token: dict[int, int] = {}
        self.originals = {name: _get_original_method(trainer, name) for name in _PATCHED_METHODS}

    def _get_optimizer(self) -> FusedOptimizer:
        optimizer = unwrap_optimizer(self._trainer.optimizer)
        if not isinstance(optimizer, FusedOptimizer):
            raise TypeError(
                f"{type(self._trainer).__name__} has created a different optimizer, "
                f"{_format_class(type(optimizer))}; have its create_optimizer return a "
                "fused_adam.AdamW, or take the class from self.get_optimizer_cls_and_kwargs"
            )
        return optimizer

    def get_optimizer_cls_and_kwargs(self, *args: Any, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        # A subclass may add parameters here, and a hyperparameter search changes them per trial.
        cls, settings = self.originals["get_optimizer_cls_and_kwargs"](*args, **kwargs)
        if cls not in (torch.optim.AdamW, AdamW):
            raise TypeError(
                f"use() replaces torch's AdamW, but {type(self._trainer).__name__} chose "
                f"{_format_class(cls)}. {_ALTERNATIVE_HINT}"
            )
        return AdamW, settings | self._options

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        created = self.originals["create_optimizer"](*args, **kwargs)
        optimizer = self._get_optimizer()
        # Each call of `train` gets here.
        self._flops_per_token.clear()
        if self._release_gradients:
            # The Trainer's `model.zero_grad` does not drop the gradients on the host.
            optimizer.zero_grad()
        return created

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        if not self._release_gradients:
            return self.originals["training_step"](*args, **kwargs)
        optimizer, is_clipped = self._get_optimizer(), self._trainer.args.max_grad_norm > 0
        if is_clipped and not all(
            is_offloaded(g, optimizer.defaults) for g in optimizer.param_groups
        ):
            raise ValueError(_RELEASE_CLIP_ERROR)
        is_last_micro_batch = self._trainer.accelerator.sync_gradients
        with optimizer.release_gradients(accumulate=is_clipped or not is_last_micro_batch):
            return self.originals["training_step"](*args, **kwargs)

    def floating_point_ops(self, inputs: dict[str, Any]) -> Any:
        # For its `total_flos`, the Trainer traverses the model between each backward pass and the
        # step. With LoRA that takes longer than the step does.
        count_flops, trainer = self.originals["floating_point_ops"], self._trainer
        tokens = inputs.get(getattr(trainer.model, "main_input_name", "input_ids"))
        is_linear = getattr(count_flops, "__func__", None) is Trainer.floating_point_ops
        if not (is_linear and trainer.optimizer and isinstance(tokens, Tensor) and tokens.numel()):
            return count_flops(inputs)
        param_count = sum(len(group["params"]) for group in trainer.optimizer.param_groups)
        if param_count not in self._flops_per_token:
            self._flops_per_token[param_count] = count_flops(inputs) // tokens.numel()
        return self._flops_per_token[param_count] * tokens.numel()

    def clip_grad_norm(self, model: torch.nn.Module) -> Tensor:
        return self._clip_and_get_norm(self._trainer.args.max_grad_norm)

    def get_grad_norm(
        self, model: torch.nn.Module, grad_norm: Tensor | None = None
    ) -> Tensor | None:
        # Released gradients that were not clipped have been applied and freed.
        return (
            self._clip_and_get_norm(math.inf)
            if grad_norm is None and not self._release_gradients
            else grad_norm
        )

    def _clip_and_get_norm(self, max_norm: float) -> Tensor:
        optimizer = self._get_optimizer()
        self._trainer.accelerator.unscale_gradients()
        return clip_grad_norm_(optimizer, max_norm, norm_group=get_norm_group(optimizer))

    def load_optimizer_and_scheduler(self, *args: Any, **kwargs: Any) -> None:
        # With several ranks the Trainer reads the whole state onto `args.device`. Offloaded state
        # may not fit there, and `load_state_dict` moves each tensor to its device anyway.
        arguments = self._trainer.args
        self._trainer.args = _CpuArguments(arguments)
        try:
            self.originals["_load_optimizer_and_scheduler"](*args, **kwargs)
        finally:
            self._trainer.args = arguments


class _CpuArguments:
    """A proxy for the Trainer's arguments whose `device` is the CPU."""

    device = torch.device("cpu")

    def __init__(self, arguments: TrainingArguments) -> None:
        self._arguments = arguments

    def __getattr__(self, name: str) -> Any:
        return getattr(self._arguments, name)


def _format_class(cls: Any) -> str:
    return f"{cls.__module__}.{cls.__name__}" if isinstance(cls, type) else repr(cls)


def _get_original_method(trainer: Trainer, name: str) -> Any:
    """Returns the trainer's method, bypassing any patch from an earlier `use`."""
    method = getattr(trainer, name)
    owner = getattr(method, "__self__", None)
    return owner.originals[name] if isinstance(owner, _TrainerPatch) else method


def _check_methods(trainer: Trainer) -> None:
    if missing := [name for name in _PATCHED_METHODS if not hasattr(Trainer, name)]:
        raise RuntimeError(
            f"the Trainer of transformers {transformers_version} has no {missing[0]}, which use() "
            f"replaces; transformers 5.27 has it. {_ALTERNATIVE_HINT}"
        )
    for name in _NORM_METHODS:
        if getattr(_get_original_method(trainer, name), "__func__", None) is not getattr(
            Trainer, name
        ):
            raise TypeError(
                f"{type(trainer).__name__} overrides {name}, which use() would replace. "
                + _ALTERNATIVE_HINT
            )


def _check_parallelism(trainer: Trainer) -> None:
    """Rejects setups that shard gradients as plain tensors, or that clip inside an engine."""
    distributed_type = trainer.accelerator.distributed_type.value
    if distributed_type == "DEEPSPEED":
        raise RuntimeError(
            "a DeepSpeed engine clips by itself, at gradient_clipping in its configuration; leave "
            "out use(), and give the Trainer optimizer_cls_and_kwargs=(fused_adam.AdamW, {...})"
        )
    if distributed_type == "FSDP" and not trainer.accelerator.is_fsdp2:
        raise RuntimeError(
            "FSDP1 does not expose how it shards the gradients; set fsdp_config={'version': 2}. "
            + _ALTERNATIVE_HINT
        )
    if distributed_type in ("MEGATRON_LM", "XLA") or is_sagemaker_mp_enabled():
        raise RuntimeError(
            "Megatron-LM, XLA and SageMaker's model parallelism reduce gradients in their own "
            f"ways, so use() cannot compute their norm. {_ALTERNATIVE_HINT}"
        )


def _check_release(trainer: Trainer, options: dict[str, Any]) -> None:
    if trainer.accelerator.scaler is not None:
        raise ValueError("fp16's GradScaler cannot see released gradients; set bf16=True instead")
    if trainer.accelerator.distributed_type.value.startswith("MULTI_") and not any(
        map(is_dtensor, trainer.model.parameters() if trainer.model else ())
    ):
        raise RuntimeError(
            "release_gradients would take gradients before DDP has reduced them; use FSDP2"
        )
    uses_default_optimizer = trainer.optimizer is None and trainer.optimizer_cls_and_kwargs is None
    if uses_default_optimizer and trainer.args.max_grad_norm > 0 and not is_offloaded(options, {}):
        raise ValueError(_RELEASE_CLIP_ERROR)


def _check_options(trainer: Trainer, options: dict[str, Any]) -> None:
    for option, argument in _TRAINER_ARGUMENTS.items():
        if option in options:
            raise ValueError(f"use() takes {option} from the Trainer; set {argument} in its args")
    if trainer.optimizer is None and trainer.optimizer_cls_and_kwargs is None:
        optim = getattr(trainer.args.optim, "value", trainer.args.optim)
        if optim not in ("adamw_torch", "adamw_torch_fused"):
            raise ValueError(
                f"use() would drop optim={optim!r}; leave that argument out. For 8-bit state, "
                "pass moments='int8' to use()"
            )
        # This rejects an invalid option now, and not after the data has been loaded.
        AdamW([{"params": []}], **options)
        return

    cls = (trainer.optimizer_cls_and_kwargs or [None])[0]
    if not (
        is_fused(trainer.optimizer) or (isinstance(cls, type) and issubclass(cls, FusedOptimizer))
    ):
        raise ValueError(
            "the Trainer already has another optimizer, which use() would drop; call use() before "
            "train(), and leave out the Trainer's optimizers and optimizer_cls_and_kwargs"
        )
    if options:
        raise ValueError(
            f"the Trainer already has its optimizer, so give {', '.join(options)} to that one"
        )
