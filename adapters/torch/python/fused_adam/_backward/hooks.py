"""Takes each gradient as soon as backward has accumulated it, so that no device holds them all."""

import functools
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from enum import Enum, auto

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._native import describe_param
from .._step.builders import HostGrads, list_host_grads, read_step_options
from .._step.executor import Executor
from .._step.options import StepOptions
from .._utils.call_stack import disable_compile, get_user_stacklevel, is_called_from
from .._utils.dtensor import get_local_tensor, is_dtensor
from .._utils.params import Position
from .._utils.storage import is_aliased
from .buckets import BucketProcessor, snapshot_options
from .policy import GradientPolicy, ReleasedParam, assign_policies, get_local_numel
from .read_guard import install_read_guard, remove_read_guard

# The ids of the parameters that have a hook from any optimizer.
_hooked_param_ids: set[int] = set()


class _Phase(Enum):
    # Outside the context of `release_gradients`.
    IDLE = auto()
    # Inside it.
    RELEASING = auto()
    # A backward pass failed after gradients were released. Only `zero_grad` leaves this phase.
    FAILED = auto()


class GradientRelease:
    """Tracks the gradients that one optimizer has released since its last step.

    Methods take the optimizer as an argument, since a reference cycle would keep its state alive.
    """

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._processor = BucketProcessor(executor)
        self._phase = _Phase.IDLE
        # Autograd runs hooks on one thread per device.
        self._lock = threading.RLock()
        # These three are keyed by `id(param)`. The gradients that the current context has taken:
        self._released: dict[int, ReleasedParam] = {}
        # The parameters that are updated before `step`:
        self._updated_in_backward: dict[int, ReleasedParam] = {}
        # The parameters that keep their gradient, because another tensor shares their storage:
        self._aliased: dict[int, ReleasedParam] = {}

    @property
    def _host_grads(self) -> HostGrads:
        return self._processor.host_gradients.grads

    @contextmanager
    def register_hooks(self, optimizer: Optimizer, accumulate: bool) -> Iterator[None]:
        """A context that releases the gradients of the backward passes inside it."""
        self._check_idle("release_gradients")
        if not self._host_grads:
            self._executor.check_not_poisoned()
        params = assign_policies(optimizer, read_step_options(optimizer), accumulate)
        param_ids = {id(released.param) for released in params}
        if not _hooked_param_ids.isdisjoint(param_ids):
            position = next(p.position for p in params if id(p.param) in _hooked_param_ids)
            name = describe_param(optimizer.param_groups, position)
            raise RuntimeError(
                f"another optimizer is releasing {name}, and would take its gradient"
            )
        self._processor.configure(params)
        release_grad = disable_compile(self._release_grad)
        self._phase = _Phase.RELEASING
        try:
            with ExitStack() as cleanup:
                cleanup.callback(self._remove_read_guards)
                cleanup.callback(_hooked_param_ids.difference_update, param_ids)
                _hooked_param_ids.update(param_ids)
                for released in params:
                    hook = functools.partial(release_grad, optimizer, released)
                    cleanup.callback(released.param.register_post_accumulate_grad_hook(hook).remove)
                yield
            self._finish_backward(optimizer)
        except BaseException as error:
            self._handle_error(error)
            # The retained gradients may be the cause of an out-of-memory error.
            if message := self._format_aliasing_warning(optimizer):
                _add_note(error, message)
            raise
        finally:
            if self._phase is _Phase.RELEASING:
                self._phase = _Phase.IDLE
            self._released.clear()
        if message := self._format_aliasing_warning(optimizer):
            warnings.warn(message, RuntimeWarning, stacklevel=get_user_stacklevel())

    def flush_gradients(self, optimizer: Optimizer, caller: str) -> HostGrads:
        """Returns the host gradients, after adding any `.grad` from outside the context."""
        self._check_idle(caller)
        if not (host_grads := self._host_grads):
            return host_grads
        try:
            for position, param, _ in list_host_grads(optimizer.param_groups, host_grads):
                if param.grad is not None:
                    policy = GradientPolicy.ACCUMULATE_ON_HOST
                    released = ReleasedParam(position, param, policy, get_local_numel(param))
                    self._release_grad(optimizer, released, param)
            self._finish_backward(optimizer)
            self._processor.wait()
        except BaseException as error:
            self._handle_error(error)
            raise
        finally:
            self._released.clear()
        return host_grads

    def check_can_clip(self) -> None:
        """Raises if some gradients have already been applied and freed."""
        if self._updated_in_backward:
            raise RuntimeError(
                "release_gradients has already applied some gradients, so their norm is unknown; "
                "use max_tensor_norm, or offload=True with accumulate=True in every backward pass"
            )

    def check_can_step(self, optimizer: Optimizer, options: StepOptions, has_copies: bool) -> None:
        """Raises unless the updates during backward match those that this step would make."""
        updated = self._updated_in_backward
        if not (updated or self._host_grads):
            return
        if is_called_from("torch.amp.grad_scaler"):
            problem = "GradScaler cannot see released gradients; train in bf16, which needs none"
        elif not updated:
            return
        elif has_copies or options.loss_scale is not None or options.found_inf is not None:
            problem = (
                "grad_scale, found_inf and fp16_param_groups cannot apply to weights that were "
                "updated during backward; release with accumulate=True"
            )
        elif options.max_grad_norm or (
            self._processor.options_snapshot != snapshot_options(optimizer, options)
        ):
            problem = "an option such as lr changed between backward and step; set it before both"
        elif with_grad := [p.position for p in updated.values() if p.param.grad is not None]:
            problem = _format_second_grad_error(optimizer, with_grad[0])
        else:
            return
        raise RuntimeError(f"{problem}. Under release_gradients, {self._describe_updates()}")

    def finish_step(self) -> list[Tensor]:
        """Starts a new step, and returns the per-tensor norms of the finished step's buckets."""
        if not self._has_released():
            return []
        grad_norms = self._processor.grad_norms
        self._reset()
        return grad_norms

    def discard_gradients(self) -> None:
        """Implements `zero_grad`."""
        if self._phase is _Phase.IDLE and not self._has_released():
            return
        with self._lock:
            self._processor.cancel()
            self._remove_read_guards()
            updates = self._describe_updates() if self._processor.updated_count else None
            self._reset()
        if updates is not None:
            message = f"zero_grad was called instead of step, but under release_gradients {updates}"
            warnings.warn(message, RuntimeWarning, stacklevel=get_user_stacklevel())

    def _release_grad(self, optimizer: Optimizer, released: ReleasedParam, param: Tensor) -> None:
        """The post-accumulate hook: moves `param.grad` to a bucket, and flushes a full bucket."""
        if (grad := param.grad) is None:
            return
        key, policy, processor = id(param), released.policy, self._processor
        weight = get_local_tensor(param)
        stream = None if weight.is_cpu else torch.accelerator.current_stream(weight.get_device())
        with self._lock:
            if key in self._updated_in_backward:
                raise RuntimeError(_format_second_grad_error(optimizer, released.position))
            is_update = policy is not GradientPolicy.ACCUMULATE_ON_HOST
            # Backward may still read an alias, such as a saved `weight.data`. DTensors are exempt:
            # FSDP2 computes with a copy of the shards, and ranks must fill buckets identically.
            if is_update and not is_dtensor(param) and is_aliased(param):
                if policy is GradientPolicy.UPDATE_ON_DEVICE:
                    self._aliased[key] = released
                    return
                policy, is_update = GradientPolicy.ACCUMULATE_ON_HOST, False
            bucket = processor.get_bucket(policy, stream)
            if key in bucket.entries:
                processor.flush(optimizer, bucket)
            self._released[key] = released
            if is_update:
                self._updated_in_backward[key] = released
            param.grad = None
            bucket.entries[key] = released.position, param, grad
            bucket.nbytes += released.local_numel * grad.element_size()
            to_guard = [(released.position, param)]
            if bucket.nbytes >= processor.bucket_bytes:
                to_guard = [(position, weight) for position, weight, _ in bucket.entries.values()]
                # The update itself reads the weights.
                for _, weight in to_guard:
                    remove_read_guard(weight)
                processor.flush(optimizer, bucket)
            for position, weight in to_guard if is_update else ():
                format_error = functools.partial(_format_late_read_error, optimizer, position)
                install_read_guard(weight, format_error)

    @disable_compile
    def _finish_backward(self, optimizer: Optimizer) -> None:
        for position, param, _, _ in self._released.values():
            if param.grad is not None:
                raise RuntimeError(
                    f"{describe_param(optimizer.param_groups, position)} had .grad assigned again "
                    "after it was released, as under DDP, which reduces gradients after the hooks "
                    "have run; use fully_shard, or leave out release_gradients"
                )
        self._processor.flush_all(optimizer)
        # Accumulation may overlap the next forward pass, but updates may not.
        if self._updated_in_backward:
            self._processor.wait()

    def _handle_error(self, error: BaseException) -> None:
        """Stops all work, and adds a note to `error` that says whether any weight has changed."""
        # A backward pass that failed on one device may still be in a hook on another.
        with self._lock:
            is_incomplete = bool(self._released or self._updated_in_backward or self._host_grads)
            self._phase = _Phase.FAILED if is_incomplete else _Phase.IDLE
            self._processor.cancel()
        remedy = " Call the optimizer's zero_grad before you continue." if is_incomplete else ""
        _add_note(error, f"Under release_gradients, {self._describe_updates()}.{remedy}")

    def _has_released(self) -> bool:
        return bool(self._updated_in_backward or self._host_grads or self._aliased)

    def _reset(self) -> None:
        self._processor.reset()
        self._released, self._updated_in_backward, self._aliased = {}, {}, {}
        if self._phase is _Phase.FAILED:
            self._phase = _Phase.IDLE

    def _remove_read_guards(self) -> None:
        with self._lock:
            for released in self._updated_in_backward.values():
                remove_read_guard(released.param)

    def _check_idle(self, caller: str) -> None:
        if self._phase is _Phase.RELEASING:
            raise RuntimeError(f"call {caller} after the block of release_gradients, not within it")
        if self._phase is _Phase.FAILED:
            raise RuntimeError(
                f"a backward pass under release_gradients failed, when {self._describe_updates()}; "
                "the gradients are incomplete, so call the optimizer's zero_grad first"
            )

    def _describe_updates(self) -> str:
        if count := self._processor.updated_count:
            return f"{count} parameter(s) had already been updated for this step"
        return "no weight had changed"

    def _format_aliasing_warning(self, optimizer: Optimizer) -> str | None:
        """Returns a message if the gradients of aliased weights take significant memory."""
        sizes = [released.local_nbytes for released in self._aliased.values()]
        # One large weight, such as a tied embedding, costs no more than its own bucket would.
        if sum(sizes) - max(sizes, default=0) <= self._processor.bucket_bytes:
            return None
        name = describe_param(optimizer.param_groups, next(iter(self._aliased.values())).position)
        return (
            f"release_gradients keeps {len(sizes)} gradients until step, such as that of {name}, "
            "because backward might read their weights through other tensors on the same memory; "
            "delete any state_dict of the model, and use no flat buffer and no retain_graph"
        )


def _add_note(error: BaseException, note: str) -> None:
    # Python 3.10 has no `add_note`.
    vars(error).setdefault("__notes__", []).append(note)


def _format_second_grad_error(optimizer: Optimizer, position: Position) -> str:
    return (
        f"{describe_param(optimizer.param_groups, position)} has a second gradient, after its "
        "first was released for an update; pass accumulate=True in all but the last backward pass "
        "before a step, and give activation checkpointing use_reentrant=False"
    )


def _format_late_read_error(optimizer: Optimizer, position: Position) -> str:
    return (
        f"{describe_param(optimizer.param_groups, position)} is read after its gradient was "
        "released for an update, so it may have changed or get a second gradient; read it after "
        "the block of release_gradients, or pass accumulate=True. If two checkpointed regions "
        "train it, pass use_reentrant=False"
    )
