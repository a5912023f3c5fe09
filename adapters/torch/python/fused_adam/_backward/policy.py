"""Chooses what `release_gradients` does with each parameter's gradient."""

import math
from enum import Enum, auto
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from .._step.options import StepOptions
from .._utils.devices import get_world_size, is_capturing
from .._utils.dtensor import is_dtensor
from .._utils.options import is_offloaded
from .._utils.params import Position, is_fsdp1_param
from .._utils.validation import needs_torch_fallback


class GradientPolicy(Enum):
    """What happens to a gradient during the backward pass."""

    # The parameter's device updates the parameter.
    UPDATE_ON_DEVICE = auto()
    # The CPU updates the parameter, as `offload=True` requests.
    UPDATE_ON_HOST = auto()
    # The gradient is added to an f32 accumulator in host memory, which `step` applies.
    ACCUMULATE_ON_HOST = auto()


class ReleasedParam(NamedTuple):
    """A parameter whose gradient is released."""

    position: Position
    param: Tensor
    policy: GradientPolicy
    # The mean shard size. All ranks must fill their buckets identically, even with uneven shards.
    local_numel: int

    @property
    def local_nbytes(self) -> int:
        """The mean size of a shard in bytes."""
        return self.local_numel * self.param.element_size()


def assign_policies(
    optimizer: Optimizer, options: StepOptions, accumulate: bool
) -> list[ReleasedParam]:
    """Returns the parameters to release. The others keep their gradients until `step`."""
    world_size = get_world_size()
    released, has_reduced, has_unreduced = [], False, False
    for group_index, group in enumerate(optimizer.param_groups):
        is_on_host = is_offloaded(group, optimizer.defaults)
        for index, param in enumerate(group["params"]):
            if not param.requires_grad:
                continue
            if options.max_grad_norm is not None and not is_on_host:
                raise ValueError(
                    "max_grad_norm needs all gradients at once, but release_gradients frees those "
                    f"of group {group_index} one by one; clip by max_tensor_norm, or set "
                    "offload=True"
                )
            if not _is_reduced_before_hook(param, world_size):
                has_unreduced = True
                continue
            has_reduced = True
            if (accumulate and not is_on_host) or needs_torch_fallback(optimizer, param, group):
                continue
            # A DTensor's norm needs a collective, and all collectives must come from one thread.
            needs_collective = options.max_tensor_norm is not None and is_dtensor(param)
            if not is_on_host:
                policy = GradientPolicy.UPDATE_ON_DEVICE
            elif accumulate or options.max_grad_norm is not None or needs_collective:
                policy = GradientPolicy.ACCUMULATE_ON_HOST
            else:
                policy = GradientPolicy.UPDATE_ON_HOST
            position = group_index, index
            released.append(ReleasedParam(position, param, policy, get_local_numel(param)))

    if has_unreduced and not has_reduced:
        raise RuntimeError(
            "release_gradients would take gradients before DDP or FSDP1 has reduced them; with "
            "several ranks it needs DTensors whose mesh has every rank, as fully_shard creates"
        )
    if is_capturing() and any(p.policy is not GradientPolicy.UPDATE_ON_DEVICE for p in released):
        raise RuntimeError("offload=True runs on the host, so a graph cannot capture it")
    return released


def get_local_numel(param: Tensor) -> int:
    """Returns the mean number of elements that a rank has of `param`."""
    if not is_dtensor(param):
        return param.numel()
    mesh_dims = zip(param.device_mesh.shape, param.placements, strict=True)
    shard_count = math.prod(size for size, placement in mesh_dims if not placement.is_replicate())
    return param.numel() // shard_count


def _is_reduced_before_hook(param: Tensor, world_size: int) -> bool:
    """Whether the gradient that a hook sees already includes all ranks' contributions."""
    if is_dtensor(param):
        return param.device_mesh.size() == world_size
    return world_size == 1 and not is_fsdp1_param(param)
