"""Reads and sets the f32 master weights, and reads their EMA."""

import threading
from collections.abc import Callable, Mapping
from copy import copy
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ._state.conversion import convert_state, convert_state_for_torch, get_requirements
from ._state.remainder import REMAINDER_SPECS, join_master, split_master
from ._state.schema import REMAINDER_KEYS, check_state_storage
from ._state.updates import StateUpdates
from ._step.executor import Executor
from ._utils.dtensor import get_local_tensor, has_same_sharding, is_dtensor, wrap_local_tensor
from ._utils.options import is_offloaded
from ._utils.params import ParamGroup, Position, iterate_params, prefix_errors
from ._utils.storage import check_storage
from ._utils.validation import check_shape, check_supported, check_writable, needs_torch_fallback

# Takes a parameter and its group, and returns f32 values for the parameter.
_Getter: TypeAlias = Callable[[Tensor, ParamGroup], Tensor]


class MasterWeightsMixin(Optimizer):
    """The methods for master weights that every optimizer of this package has."""

    _executor: Executor
    _lock: threading.RLock

    def master_weight(self, param: Tensor) -> Tensor:
        """Returns an f32 copy of the value that the next step starts from, on `param`'s device.

        For a DTensor it returns a DTensor.
        """
        with self._lock:
            return self._call_getter(self._get_master, param, self._find_position(param))

    def set_master_weight(self, param: Tensor, value: Tensor) -> None:
        """Sets `param` to `value` rounded to nearest, and stores the remainder for later steps.

        Moments and step counts do not change. For a DTensor, `value` is a DTensor or a full tensor.
        """
        with self._lock:
            self._prepare_masters({param: value}, {param: self._find_position(param)})()

    def master_state_dict(self, model: nn.Module) -> dict[str, Any]:
        """Returns `model.state_dict()`, with the `master_weight` of this optimizer's parameters."""
        return self._build_model_state_dict(self._get_master, model)

    def load_master_state_dict(self, model: nn.Module, state: Mapping[str, Any]) -> None:
        """`model.load_state_dict(state)`, with `set_master_weight` for this optimizer's parameters.

        If it rejects the keys, a shape or a master weight, nothing has changed.
        """
        with self._lock:
            model_state, positions = self._match_model(model)
            if model_state.keys() != state.keys():
                raise ValueError(
                    f"the state lacks the model's {sorted(model_state.keys() - state.keys())}, and "
                    f"the model lacks the state's {sorted(state.keys() - model_state.keys())}"
                )
            # A shallow copy preserves the `_metadata` attribute, which has the modules' versions.
            resharded: Any = copy(state) if isinstance(state, dict) else dict(state)
            masters = {}
            for key, tensor in model_state.items():
                if isinstance(tensor, Tensor) and not key.endswith("_extra_state"):
                    resharded[key] = _shard_like(tensor, state[key], f"`{key}`")
                    if tensor in positions:
                        masters[tensor] = resharded[key]
            write_masters = self._prepare_masters(masters, positions)
            model.load_state_dict(resharded)
            write_masters()

    def ema_state_dict(self, model: nn.Module) -> dict[str, Any]:
        """As `master_state_dict`, with a copy of each parameter's exponential moving average.

        A parameter whose EMA has had no step, as in a group without `ema`, gives its master weight.
        """
        has_decay = any((self.defaults | group)["ema"] is not None for group in self.param_groups)
        if not has_decay and not any("ema" in entry for entry in self.state.values()):
            raise ValueError("the optimizer keeps no EMA; give it a decay, such as ema=0.999")
        return self._build_model_state_dict(self._get_ema, model)

    def _get_ema(self, param: Tensor, group: ParamGroup) -> Tensor:
        entry = self.state.get(param, {})
        if not entry.get("ema_step"):
            return self._get_master(param, group)
        # The user may have edited the entry, so it is validated and converted as in a step.
        ema = get_local_tensor(convert_state(param, entry, group, self.defaults)["ema"])
        return wrap_local_tensor(ema.to(get_local_tensor(param).device, copy=True), param)

    def _get_master(self, param: Tensor, group: ParamGroup) -> Tensor:
        weight, entry = get_local_tensor(param), self.state.get(param, {})
        check_supported(weight, "weight", is_offloaded(group, self.defaults))
        check_state_storage(entry)
        spec = REMAINDER_SPECS.get(param.dtype)
        # With `master_weights=False`, the next step drops any remainder.
        is_used = spec is None or spec in get_requirements(param, group, self.defaults).required
        master = join_master(param, entry) if is_used else None
        result = torch.empty_like(weight, dtype=torch.float32)
        return wrap_local_tensor(result.copy_(weight if master is None else master), param)

    def _build_model_state_dict(self, getter: _Getter, model: nn.Module) -> dict[str, Any]:
        """Returns `model.state_dict()`, with `getter`'s result for this optimizer's parameters."""
        with self._lock:
            state, positions = self._match_model(model)
            # Tied weights stay one tensor.
            values = {p: self._call_getter(getter, p, pos) for p, pos in positions.items()}
        for key, value in state.items():
            if isinstance(value, Tensor):
                state[key] = values[value] if value in values else value.detach()
        return state

    @torch.no_grad()
    def _call_getter(self, getter: _Getter, param: Tensor, position: Position) -> Tensor:
        self._executor.check_not_poisoned()
        with prefix_errors(self.param_groups, position):
            return getter(param, self.param_groups[position[0]])

    @torch.no_grad()
    def _prepare_masters(
        self, masters: dict[Tensor, Tensor], positions: dict[Tensor, Position]
    ) -> Callable[[], None]:
        """Validates `masters` without changing anything. Returns the function that writes them."""
        updates, split_masters = StateUpdates(self.state), {}
        fallback_params = [] if self.state else self._initialize_other_params(masters, updates)
        for param, master in masters.items():
            position, entry = positions[param], self.state.get(param, {})
            group, weight = self.param_groups[position[0]], get_local_tensor(param)
            with prefix_errors(self.param_groups, position):
                check_supported(weight, "weight", is_offloaded(group, self.defaults))
                check_writable(weight, "weight")
                local_master = get_local_tensor(_shard_like(param, master, "the value"))
                split_masters[param] = split_master(local_master, param.dtype)
                if entry or param.requires_grad or param.dtype in REMAINDER_SPECS:
                    updates.add(param, entry, convert_state(param, entry, group, self.defaults))

        def write_masters() -> None:
            updates.commit()
            for param, amsgrad in fallback_params:
                convert_state_for_torch(param, self.state[param], amsgrad)
            # Only inference mode may write to inference tensors.
            with torch.inference_mode():
                for param, (weight, remainder) in split_masters.items():
                    get_local_tensor(param).copy_(weight)
                    if remainder is not None:
                        key = REMAINDER_SPECS[param.dtype].key
                        if key in self.state[param]:
                            get_local_tensor(self.state[param][key]).copy_(remainder)
            torch.autograd.graph.increment_version(list(split_masters))

        return write_masters

    def _initialize_other_params(
        self, masters: dict[Tensor, Tensor], updates: StateUpdates
    ) -> list[tuple[Tensor, bool]]:
        """Schedules initial state for the trainable parameters that are not in `masters`.

        Once an optimizer has any state, torch's distributed checkpointing expects it for all
        parameters. Returns those that need state in torch's format, each with its `amsgrad`.
        """
        fallback_params = []
        for position, param, group in iterate_params(self.param_groups):
            if param in masters or not param.requires_grad:
                continue
            if needs_torch_fallback(self, param, group):
                fallback_params.append((param, (self.defaults | group)["amsgrad"]))
                continue
            with prefix_errors(self.param_groups, position):
                weight = get_local_tensor(param)
                check_supported(weight, "weight", is_offloaded(group, self.defaults))
                updates.add(param, {}, convert_state(param, {}, group, self.defaults))
        return fallback_params

    def _find_position(self, param: Tensor) -> Position:
        for position, candidate, _ in iterate_params(self.param_groups):
            if candidate is param:
                return position
        raise ValueError("the tensor is not one of this optimizer's parameters")

    def _match_model(self, model: nn.Module) -> tuple[dict[str, Any], dict[Tensor, Position]]:
        """Returns the model's tensors by key, and the positions of those with master weights."""
        model_state = model.state_dict(keep_vars=True)
        model_ids = set(map(id, model_state.values()))
        matches = [item for item in iterate_params(self.param_groups) if id(item[1]) in model_ids]
        if not matches:
            raise ValueError("the model's state_dict has none of this optimizer's parameters")
        positions = {}
        for position, param, group in matches:
            if not needs_torch_fallback(self, param, group):
                positions[param] = position
            elif keys := {"ema", *REMAINDER_KEYS}.intersection(self.state.get(param, {})):
                with prefix_errors(self.param_groups, position):
                    raise ValueError(
                        f"torch's own step updates it, so its {keys.pop()} cannot be read or "
                        "set; do this before you cast the model, or cast it to f32"
                    )
        return model_state, positions


def _shard_like(target: Tensor, value: object, name: str) -> Tensor:
    """Returns `value` with `target`'s sharding. Raises unless it can be copied to `target`."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if target.is_floating_point() and not value.is_floating_point():
        raise TypeError(f"{name} must be a floating-point tensor, not {value.dtype}")
    if value.layout != target.layout:
        raise TypeError(f"{name} has the layout {value.layout}, not {target.layout}")
    check_shape(value, target, name)
    check_storage(get_local_tensor(value), name)
    if not is_dtensor(target):
        if is_dtensor(value):
            raise TypeError(f"{name} is a DTensor for a plain tensor; pass its full_tensor()")
        return value
    # The import is slow, but the existence of a DTensor shows that it has already happened.
    from torch.distributed.tensor import distribute_tensor

    mesh, placements = target.device_mesh, target.placements
    if not is_dtensor(value):
        return distribute_tensor(value.detach(), mesh, placements, src_data_rank=None)
    if has_same_sharding(target, value):
        return value
    return torch.empty_like(target, dtype=value.dtype).copy_(value.redistribute(mesh, placements))
