"""The input of one step. Filling a batch validates it, and changes no weight or state."""

from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._native import AddResult, TensorList
from .._state.schema import TENSOR_KEYS, StateEntry
from .._state.updates import StateUpdates
from .._utils import devices
from .._utils.dtensor import get_dtensor_class, get_local_tensor, has_same_sharding, is_dtensor
from .._utils.params import ParamGroup, Position
from .._utils.storage import check_storage, is_readable
from .._utils.tensors import is_dense
from .._utils.validation import check_device, check_shape, check_supported, check_writable
from .options import StepOptions
from .torch_fallback import FallbackParam
from .transfers import ForeignStorages, wrap_foreign


@dataclass(slots=True)
class Operands:
    """One parameter and the tensors that accompany it, other than its state."""

    position: Position
    param: Tensor
    grad: Tensor
    # Receives the updated weight in 16 bits.
    copy: Tensor | None
    is_offloaded: bool
    # Whether it gets bf16 moments if its group has int8.
    force_bf16_moments: bool = False


class Batch:
    """The tensors and options that `step_parameters` takes.

    Attributes:
        native: The tensor descriptors of the fused step.
        state_updates: New and converted state, if there is any.
        fallback_params: The parameters that torch updates.
        foreign_storages: The storages of tensors on foreign devices.
        is_committed: Whether `step_parameters` has validated the batch and begun to write.
        is_applied: Whether its fused update has finished. The torch fallback follows that.
    """

    def __init__(
        self,
        groups: list[ParamGroup],
        defaults: dict[str, Any],
        state: dict[Tensor, Any],
        options: StepOptions,
        norm_only: bool = False,
    ) -> None:
        self.groups, self.state, self.options = groups, state, options
        self.native = TensorList(
            groups,
            defaults,
            dtensor_class=get_dtensor_class(),
            use_inspector=devices.HAS_INSPECTOR,
            needs_norm=options.needs_norm,
            norm_only=norm_only,
        )
        self.state_updates: StateUpdates | None = None
        self.fallback_params: list[FallbackParam] = []
        self.foreign_storages: ForeignStorages = {}
        self.is_committed = self.is_applied = False

    def add(self, operands: Operands, entry: StateEntry) -> bool:
        """Adds a parameter with the state `entry`, copying its gradient if necessary.

        Returns `False` if `entry` must be converted first. Raises for any other problem.
        """
        result = self.try_add(operands, entry)
        if result == AddResult.NEEDS_GRAD_COPY:
            operands.grad = copy_grad(operands.param, operands.grad, operands.is_offloaded)
            result = self.try_add(operands, entry)
        if result not in (AddResult.ADDED, AddResult.NEEDS_STATE_CONVERSION):
            _raise_for(result, operands)
        return result == AddResult.ADDED

    def try_add(self, operands: Operands, entry: StateEntry) -> AddResult:
        """Adds a parameter with the state `entry`, unless it needs a copy or a conversion."""
        param, copy = operands.param, operands.copy
        weight, grad = param, operands.grad
        if is_dtensor(param):
            if not has_same_sharding(param, grad):
                return AddResult.NEEDS_GRAD_COPY
            weight, grad = get_local_tensor(param), get_local_tensor(grad)
        if not devices.HAS_INSPECTOR:
            if not _is_readable(weight):
                return AddResult.INVALID_WEIGHT
            if not _is_readable(grad):
                return AddResult.NEEDS_GRAD_COPY
            if not _is_readable(copy):
                return AddResult.INVALID_COPY
            if not all(_is_readable(entry.get(key)) for key in TENSOR_KEYS):
                entry = {}
        is_offloaded, storages = operands.is_offloaded, self.foreign_storages
        return self.native.try_add(
            operands.position,
            param,
            weight=wrap_foreign(weight, storages) if is_offloaded else weight,
            grad=wrap_foreign(grad, storages) if is_offloaded else grad,
            copy=wrap_foreign(copy, storages) if is_offloaded and copy is not None else copy,
            entry=entry,
            force_bf16_moments=operands.force_bf16_moments,
        )


def copy_grad(param: Tensor, grad: Tensor, is_offloaded: bool) -> Tensor:
    """Copies `grad` to a tensor with `param`'s layout and sharding. Raises if it is unsupported."""
    if is_dtensor(param):
        if not is_dtensor(grad):
            actual = type(grad).__name__
            raise TypeError(f"the gradient of a DTensor must be a DTensor, not a {actual}")
        check_storage(get_local_tensor(grad), "the gradient")
        # The result of a collective is an `AsyncCollectiveTensor` until the copy below reads it.
        grad = grad.redistribute(param.device_mesh, param.placements)
    else:
        check_supported(grad, "gradient", is_offloaded)
    check_shape(grad, param, "the gradient")
    check_device(get_local_tensor(grad), get_local_tensor(param), "the gradient")
    return torch.empty_like(param, dtype=grad.dtype).copy_(grad)


def _is_readable(value: object) -> bool:
    return not isinstance(value, Tensor) or is_readable(get_local_tensor(value))


def _raise_for(result: AddResult, operands: Operands) -> NoReturn:
    """Raises the error that `result` stands for, with the details that only torch has."""
    weight = get_local_tensor(operands.param)
    if result == AddResult.INVALID_WEIGHT:
        role, tensor = "weight", weight
    elif operands.copy is None or result in (
        AddResult.NEEDS_GRAD_COPY,
        AddResult.GRAD_SHAPE_MISMATCH,
        AddResult.GRAD_DEVICE_MISMATCH,
    ):
        role, tensor = "gradient", get_local_tensor(operands.grad)
    else:
        role, tensor = "copy", operands.copy

    match result:
        case AddResult.GRAD_SHAPE_MISMATCH | AddResult.COPY_SHAPE_MISMATCH:
            check_shape(tensor, weight, f"the {role}")
        case AddResult.GRAD_DEVICE_MISMATCH | AddResult.COPY_DEVICE_MISMATCH:
            check_device(tensor, weight, f"the {role}")
        case AddResult.COPY_STRIDE_MISMATCH:
            raise ValueError(f"the {role} has strides {tensor.stride()}, not {weight.stride()}")
    # DLPack does not say why it cannot export a tensor.
    check_supported(tensor, role, operands.is_offloaded)
    check_writable(tensor, role)
    if is_dense(tensor):
        raise ValueError(f"the {role} has no storage")
    raise ValueError(
        f"the {role} must be dense and non-overlapping, but has shape {tuple(tensor.shape)} and "
        f"strides {tensor.stride()}; make it contiguous"
    )
