"""The clip factor that `clip_grad_norm_` defers to an optimizer's next step."""

import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._utils.devices import is_capturing
from .._utils.params import ParamGroup
from .._utils.tensors import get_version
from .builders import HostGrads

_CAPTURE_MISMATCH = (
    "a graph applies only a clip_grad_norm_ that was captured too; capture it with the step, "
    "or give the optimizer max_grad_norm"
)


class _Clip(NamedTuple):
    # The step divides the gradients by this, and is skipped if it is not finite.
    divisor: Tensor
    # The names of the parameters that last had a non-finite gradient.
    non_finite_params: Sequence[str]
    is_captured: bool
    # The first gradient is checked on behalf of all, through its identity and its version counter.
    param: Tensor
    grad: weakref.ref[Tensor]
    version: int

    def find_grad(self, host_grads: HostGrads) -> Tensor | None:
        """Returns the first gradient, unless it has been replaced or dropped."""
        grad = host_grads.get(id(self.param), self.param.grad)
        return grad if grad is self.grad() else None


class PendingClip:
    """Holds at most one clip, and raises rather than apply it to other gradients."""

    def __init__(self) -> None:
        self._clip: _Clip | None = None
        # Graph replays read these.
        self._captured_divisors: list[Tensor] = []
        self._has_unclipped_graph = False

    def check_can_defer(self) -> None:
        """Raises if the next step might be a graph replay, which would ignore a new clip."""
        if self._has_unclipped_graph and not is_capturing():
            raise RuntimeError(_CAPTURE_MISMATCH)

    def defer(
        self,
        groups: list[ParamGroup],
        host_grads: HostGrads,
        divisor: Tensor,
        non_finite_params: Sequence[str],
    ) -> None:
        """Stores a clip for the gradients of `groups`. If they have one, the tighter applies."""
        params = (param for group in groups for param in group["params"])
        param = next((p for p in params if p.grad is not None or id(p) in host_grads), None)
        if param is None or (grad := host_grads.get(id(param), param.grad)) is None:
            self.clear()
            return
        previous, is_captured = self._clip, is_capturing()
        if previous is not None and previous.is_captured == is_captured:
            previous_grad = previous.find_grad(host_grads)
            if previous_grad is not None and get_version(previous_grad) == previous.version:
                # If the previous divisor is not finite, neither is the new one.
                finite_divisor = previous.divisor.nan_to_num(1, 1).to(divisor.device)
                divisor = torch.maximum(divisor, finite_divisor)
        self._clip = _Clip(
            divisor, non_finite_params, is_captured, param, weakref.ref(grad), get_version(grad)
        )

    def clear(self) -> None:
        """Discards the clip."""
        self._clip = None

    def fold_into_loss_scale(
        self, loss_scale: Tensor | float | None, host_grads: HostGrads
    ) -> Tensor | float | None:
        """Returns `loss_scale` times the clip's divisor, which is how the step applies the clip."""
        if (clip := self._clip) is None:
            return loss_scale
        if clip.find_grad(host_grads) is None:
            raise RuntimeError(
                "the gradients were replaced after clip_grad_norm_ and before its step; call it "
                "again for the new ones, or call the optimizer's zero_grad to drop the clip"
            )
        if clip.is_captured != is_capturing():
            raise RuntimeError(_CAPTURE_MISMATCH)
        if isinstance(loss_scale, Tensor):
            loss_scale = loss_scale.to(clip.divisor.device)
        return clip.divisor if loss_scale is None else clip.divisor * loss_scale

    def finish_step(self) -> Sequence[str]:
        """Discards the clip, and returns the parameters to name if the step was skipped."""
        clip, self._clip = self._clip, None
        if clip is None:
            self._has_unclipped_graph |= is_capturing()
            return ()
        if clip.is_captured:
            self._captured_divisors.append(clip.divisor)
        return clip.non_finite_params
