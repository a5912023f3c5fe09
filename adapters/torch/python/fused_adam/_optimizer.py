"""The base class of the four optimizers."""

import functools
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from numbers import Integral
from typing import Any, ClassVar, Literal, ParamSpec, TypeAlias, TypeVar, cast

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT, StateDict

from ._backward.hooks import GradientRelease
from ._master_weights import MasterWeightsMixin
from ._native import validate_group, validate_initial_group
from ._state.mapped import view_state_on_host
from ._state.schema import StateEntry
from ._state.state_dict import export_state_dict, hide_offloaded_state, import_state_dict
from ._step.builders import HostGrads, WeightCopies, build_batch, read_step_options
from ._step.diagnostics import NonFiniteMonitor
from ._step.executor import Executor
from ._step.grad_norm import merge_grad_norms, spans_ranks
from ._step.pending_clip import PendingClip
from ._step.step import step_parameters
from ._utils.call_stack import disable_compile, is_called_from
from ._utils.options import (
    GLOBAL_OPTIONS,
    STORAGE_OPTIONS,
    NormGroup,
    check_global_options,
    check_norm_group,
    normalize_options,
    parse_max_norm,
)

Moments: TypeAlias = Literal["f32", "bf16", "int8"] | torch.dtype
Offload: TypeAlias = bool | Literal["cpu", "mapped"]
Loss = TypeVar("Loss")
_Params = ParamSpec("_Params")


class _SupportsAmpScaling:
    """Tells GradScaler whether to set `grad_scale` and `found_inf` instead of synchronizing.

    It is false under Lightning, which would then reject clipping, and under accelerate, which would
    not notice skipped steps.
    """

    _LIBRARIES = ("accelerate", "lightning", "lightning_fabric", "pytorch_lightning")

    def __get__(self, optimizer: Optimizer | None, owner: object = None) -> bool:
        if optimizer is None or not is_called_from(*self._LIBRARIES):
            return True
        # GradScaler cannot unscale f16 gradients itself.
        groups = optimizer.param_groups
        return any(param.dtype == torch.float16 for group in groups for param in group["params"])


class FusedOptimizer(MasterWeightsMixin):
    """An optimizer that updates all its parameters in one fused step.

    Attributes:
        max_grad_norm: The maximum norm of all gradients together; `None` or 0 for no clipping.
            It may change between steps.
        grad_norm: The last step's norm, after unscaling and any `clip_grad_norm_`, and before
            `max_grad_norm`. Each clipped step creates a new tensor on a parameter's device, so
            nothing synchronizes until you read it.
        max_tensor_norm: As `max_grad_norm`, for the norm of each gradient.
        grad_norms: With `max_tensor_norm`, a tensor like `grad_norm` with one norm per parameter,
            in the order of the groups. A parameter without a gradient has 0.
    """

    _step_supports_amp_scaling = cast("bool", _SupportsAmpScaling())

    # The options that `load_state_dict` does not change.
    _fixed_options: ClassVar[tuple[str, ...]] = ("decoupled_weight_decay",)
    # Whether `state_dict` has step counts as `int`, as DeepSpeed's does, instead of as tensors.
    _has_int_counts: ClassVar[bool] = False

    def __init__(
        self,
        params: ParamsT,
        defaults: dict[str, Any],
        max_grad_norm: float | None,
        max_tensor_norm: float | None,
        seed: int,
        norm_group: NormGroup,
    ) -> None:
        if not isinstance(seed, Integral) or not 0 <= int(seed) < 2**64:
            raise ValueError(f"seed must be an integer from 0 to 2**64 - 1, not {seed!r}")
        check_norm_group(norm_group)
        parse_max_norm("max_grad_norm", max_grad_norm)
        parse_max_norm("max_tensor_norm", max_tensor_norm)
        validate_initial_group({}, defaults)
        self.max_grad_norm: float | None = max_grad_norm
        self.max_tensor_norm: float | None = max_tensor_norm
        self.seed: int = int(seed)
        self.norm_group: NormGroup = norm_group
        self._init_transient_state()
        # This skips `torch.optim.Adam.__init__`, whose arguments do not fit all four classes.
        Optimizer.__init__(self, params, normalize_options(defaults))
        for group in self.param_groups:
            validate_initial_group(group, self.defaults)

    def _init_transient_state(self) -> None:
        """Creates the attributes that are not pickled."""
        self.grad_norm: Tensor | None = None
        self.grad_norms: Tensor | None = None
        self._executor = Executor()
        self._monitor = NonFiniteMonitor()
        self._pending_clip = PendingClip()
        self._release = GradientRelease(self._executor)
        # The step releases the GIL, and other threads must not see it half applied.
        self._lock = threading.RLock()

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            self._executor.check_not_poisoned()
            state = view_state_on_host(self.state)
        options = {key: getattr(self, key) for key in GLOBAL_OPTIONS}
        return super().__getstate__() | options | {"state": state}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # This skips torch's Adam, which expects "step" even in an entry with only a wrapper's keys.
        Optimizer.__setstate__(self, state)
        # A pickle of release 0.1 lacks these.
        vars(self).setdefault("max_tensor_norm", None)
        self.defaults.setdefault("ema", None)
        # `load_state_dict` calls this too, and a captured graph may still need the steppers.
        if "_executor" not in vars(self):
            self._init_transient_state()

    def __repr__(self) -> str:
        options = {key: getattr(self, key) for key in GLOBAL_OPTIONS}
        options |= {key: self.defaults[key] for key in STORAGE_OPTIONS}
        lines = "".join(f"{key}: {value}\n" for key, value in options.items())
        return super().__repr__().replace("\n", f"\n{lines}", 1)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops or zeroes the gradients, and discards any clip that no step has applied."""
        self._pending_clip.clear()
        super().zero_grad(set_to_none)
        self._release.discard_gradients()

    def release_gradients(self, accumulate: bool = False) -> AbstractContextManager[None]:
        """A context for `backward` that consumes and frees each gradient as soon as it is complete.

        Call `step` afterwards, as usual. The result is bitwise identical to a loop without this
        context, except that the host accumulates 16-bit gradients in f32.

        The GPU updates a group during backward, so `max_grad_norm` cannot clip it. Only with
        `offload=True` do the gradients move to the host. The CPU updates such a group during
        backward too, unless `max_grad_norm` defers the update to `step`.

        A weight whose storage another tensor shares is updated in `step`, since backward may still
        read that tensor. Reading a released weight inside the context raises.

        An exception that leaves the context has a note that says whether any weight has changed.

        Args:
            accumulate: Whether to defer every update to a later backward pass, or to `step`. With
                `offload=True` the host then accumulates the gradients. Others stay in `.grad`.
        """
        return self._release.register_hooks(self, accumulate)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group, which may set any option but the two max norms, `seed` and `norm_group`."""
        unset_keys = []
        if isinstance(param_group, dict):
            validate_group(param_group, self.defaults)
            check_global_options(self, param_group)
            unset_keys = [key for key in STORAGE_OPTIONS if key not in param_group]
        with self._lock:
            super().add_param_group(param_group)
            for key in unset_keys:
                param_group.pop(key, None)
            param_group.update(normalize_options(param_group))

    def state_dict(self) -> StateDict:
        """Returns the state, with the keys and step counts of the class that this one replaces."""

        def export_state(_: Optimizer, state_dict: StateDict) -> StateDict:
            return export_state_dict(self, state_dict, self._has_int_counts)

        # The hook runs first, so that the user's hooks see what is saved.
        with self._lock, self.register_state_dict_post_hook(export_state, prepend=True):
            self._executor.check_not_poisoned()
            return hide_offloaded_state(self, super().state_dict())

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Loads a state from fused_adam, torch or DeepSpeed, and converts it as needed."""
        entries: dict[Tensor, StateEntry] = {}

        def extract_entries(_: Optimizer, state_dict: StateDict) -> StateDict:
            for_torch, converted = import_state_dict(self, state_dict, self._fixed_options)
            entries.update(converted)
            return for_torch

        def store_entries(_: Optimizer) -> None:
            self.state.update(entries)
            self._executor.clear_poison()

        # The hooks run between the user's and torch's loader, which would cast the state.
        with (
            self._lock,
            self.register_load_state_dict_pre_hook(extract_entries),
            self.register_load_state_dict_post_hook(store_entries, prepend=True),
        ):
            super().load_state_dict(state_dict)

    @staticmethod
    def profile_hook_step(func: Callable[_Params, Loss]) -> Callable[_Params, Loss]:
        """Wraps `step` as torch does, and removes GradScaler's attributes if it raises."""
        hooked_step = Optimizer.profile_hook_step(func)

        @functools.wraps(hooked_step)
        def step(*args: _Params.args, **kwargs: _Params.kwargs) -> Loss:
            try:
                return hooked_step(*args, **kwargs)
            except BaseException:
                # GradScaler would multiply its next scale by the one that it left here.
                if vars(args[0]).pop("found_inf", None) is not None:
                    vars(args[0]).pop("grad_scale", None)
                raise

        return step

    def _step_with_closure(
        self,
        closure: Callable[[], Loss] | None,
        copies: WeightCopies = None,
        grad_multiplier: float = 1.0,
    ) -> Loss | None:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._update_params(copies, grad_multiplier)
        return loss

    @disable_compile
    def _update_params(self, copies: WeightCopies, grad_multiplier: float) -> None:
        executor, release, clip = self._executor, self._release, self._pending_clip
        with self._lock:
            host_grads = release.flush_gradients(self, "step")
            executor.check_not_poisoned()
            loss_scale = self._get_loss_scale(grad_multiplier, host_grads)
            options = read_step_options(self, loss_scale, getattr(self, "found_inf", None))
            release.check_can_step(self, options, has_copies=copies is not None)

            batch = build_batch(self, options, executor.scan_cache, host_grads, copies)
            try:
                self.grad_norm, self.grad_norms = step_parameters(batch, executor)
            finally:
                bucket_norms = release.finish_step() if batch.is_committed else []
                non_finite_names = clip.finish_step() if batch.is_applied else ()

            if bucket_norms:
                # An empty batch runs on the CPU, and a GPU would have to wait for its zeros.
                is_reduced = spans_ranks(options.norm_group, batch.native.shardings)
                if self.grad_norms is not None and (is_reduced or not batch.native.is_empty):
                    bucket_norms.append(self.grad_norms)
                self.grad_norms = merge_grad_norms(bucket_norms)
            status, describe = executor.poll_status(), batch.native.describe_param
            self._monitor.update(status, describe, options.found_inf, non_finite_names)

    def _get_loss_scale(
        self, grad_multiplier: float, host_grads: HostGrads
    ) -> Tensor | float | None:
        """Combines GradScaler's scale, any pending clip and `grad_multiplier` in one divisor."""
        grad_scale = getattr(self, "grad_scale", None)
        scale = self._pending_clip.fold_into_loss_scale(grad_scale, host_grads)
        if grad_multiplier == 1:
            return scale
        # CUDA divides by a scalar through its reciprocal, and the CPU must be bitwise identical.
        return (1.0 if scale is None else scale) * (1 / grad_multiplier)
