"""The options of one step that apply to all parameter groups."""

from typing import NamedTuple

from torch import Tensor

from .._utils.options import NormGroup


class StepOptions(NamedTuple):
    """An immutable snapshot of an optimizer's global options and of its loss scaling."""

    max_grad_norm: float | None = None
    max_tensor_norm: float | None = None
    norm_group: NormGroup = None
    seed: int = 0
    # The step divides the gradients by this.
    loss_scale: Tensor | float | None = None
    # The step is skipped unless this is 0.
    found_inf: Tensor | float | None = None

    @property
    def needs_norm(self) -> bool:
        """Whether the step computes the global norm or per-tensor norms."""
        return self.max_grad_norm is not None or self.max_tensor_norm is not None
