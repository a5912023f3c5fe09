"""Warns of skipped steps and rejected elements, without synchronizing with a GPU."""

import warnings
from collections import deque
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._utils.call_stack import get_user_stacklevel
from .._utils.devices import is_capturing
from .._utils.dtensor import get_local_tensor
from .._utils.tensors import CPU
from .executor import StatusDelta

# The maximum number of steps by which a warning is delayed.
_MAX_WARNING_INTERVAL = 1000
_MAX_NAMED_PARAMS = 4


class NonFiniteWarning(RuntimeWarning):
    """A step encountered non-finite values, and kept them out of the weights and the state."""


class _RateLimitedWarning:
    """Warns on the 1st, 2nd, 4th, 8th... increase of a total, or after `_MAX_WARNING_INTERVAL`."""

    def __init__(self, template: str) -> None:
        self._template = template
        self._total = self._increase_count = self._reported_increases = 0
        self._steps_since_warning = 0
        self._param_names: Sequence[str] = ()

    def update(self, total: int, param_names: Sequence[str]) -> None:
        self._steps_since_warning += 1
        if total > self._total:
            self._total, self._param_names = total, param_names
            self._increase_count += 1
        if self._increase_count > self._reported_increases and (
            self._increase_count >= 2 * self._reported_increases
            or self._steps_since_warning >= _MAX_WARNING_INTERVAL
        ):
            self._reported_increases, self._steps_since_warning = self._increase_count, 0
            message = self._template.format(self._total)
            if self._param_names:
                names = ", ".join(self._param_names[:_MAX_NAMED_PARAMS])
                others = " and others" if len(self._param_names) > _MAX_NAMED_PARAMS else ""
                message += f". This happened last in {names}{others}"
            warnings.warn(message, NonFiniteWarning, stacklevel=get_user_stacklevel())


class NonFiniteMonitor:
    """Keeps one optimizer's totals of skipped steps and rejected elements, and warns of them.

    The steppers count every skipped step, but those that GradScaler requests are routine. So its
    `found_inf` flags are counted as they reach the host, and only the difference is reported.
    """

    def __init__(self) -> None:
        self._skip_warning = _RateLimitedWarning(
            "skipped {} step(s) so far, because a norm or loss scale was not finite"
        )
        self._rejection_warning = _RateLimitedWarning(
            "left {} element(s) unchanged so far, because their new values were not finite"
        )
        self._skipped_steps = self._requested_skips = self._unrequested_skips = 0
        self._rejected_elements = 0
        # Each step's `found_inf`, the event of its copy to the host, and `_skipped_steps` by then.
        self._pending_flags: deque[tuple[Tensor | float, torch.cuda.Event | None, int]] = deque()
        self._has_captured_flag = False
        self._param_names: Sequence[str] = ()

    def update(
        self,
        status: StatusDelta | None,
        describe_param: Callable[[int], str],
        found_inf: Tensor | float | None = None,
        default_names: Sequence[str] = (),
    ) -> None:
        """Call this after each step. `default_names` apply if `status` names no parameter."""
        has_history = self._skipped_steps or self._rejected_elements or self._pending_flags
        if status is None and found_inf is None and not has_history:
            return
        if is_capturing():
            self._has_captured_flag |= found_inf is not None
            return
        if status is not None:
            self._param_names = list(map(describe_param, status.non_finite_params)) or default_names
            self._skipped_steps += status.skipped_steps
            self._rejected_elements += status.rejected_elements

        # The first call frees pinned memory of earlier flags for the next copy to reuse.
        self._count_arrived_flags()
        self._pending_flags.append((*_copy_flag_to_host(found_inf), self._skipped_steps))
        self._count_arrived_flags()
        # The flags of graph replays are not counted, so their skips would appear unrequested.
        if not self._has_captured_flag:
            self._skip_warning.update(self._unrequested_skips, self._param_names)
        self._rejection_warning.update(self._rejected_elements, self._param_names)

    def _count_arrived_flags(self) -> None:
        while self._pending_flags:
            flag, copied, skipped_steps = self._pending_flags[0]
            if copied is not None and not copied.query():
                return
            self._pending_flags.popleft()
            self._requested_skips += bool(flag)
            # A stepper's count lags behind the flags, so this may be late but is never too high.
            self._unrequested_skips = skipped_steps - self._requested_skips


def _copy_flag_to_host(
    flag: Tensor | float | None,
) -> tuple[Tensor | float, torch.cuda.Event | None]:
    if not isinstance(flag, Tensor):
        return flag or 0, None
    flag = get_local_tensor(flag)
    if not flag.is_cuda:
        return flag.item(), None
    host_flag, copied = flag.to(CPU, non_blocking=True), torch.cuda.Event()
    copied.record(torch.cuda.current_stream(flag.device))
    return host_flag, copied
