"""Reduces the gradients' sums of squares across device groups and ranks.

A sum of squares is a vector of integers, so its reduction is exact and independent of order.
"""

import sys
from typing import TYPE_CHECKING, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from .._utils.call_stack import is_called_from
from .._utils.devices import get_world_size
from .._utils.dtensor import get_local_tensor, is_dtensor
from .._utils.options import NormGroup
from .._utils.params import ParamGroup, is_fsdp1_param
from .._utils.tensors import CPU
from .options import StepOptions

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import Placement

Sharding: TypeAlias = "tuple[DeviceMesh, tuple[Placement, ...]]"
# A `(sharding_index, sum)` pair per device group. The index is `None` for plain tensors.
PartialSums: TypeAlias = list[tuple[int | None, Tensor]]


def check_norm_is_computable(param_groups: list[ParamGroup], options: StepOptions) -> None:
    """Raises if a norm that `options` requires could miss gradients that other ranks have."""
    if options.max_tensor_norm is not None and any(
        is_fsdp1_param(group["params"][0]) for group in param_groups if group["params"]
    ):
        raise RuntimeError(
            "max_tensor_norm needs whole parameters, but FSDP1 flattens them; use fully_shard"
        )
    if "deepspeed" in sys.modules and is_called_from("deepspeed.runtime"):
        raise RuntimeError(
            "a DeepSpeed engine gives its optimizer only a part of the gradients at a time; "
            "set gradient_clipping in its configuration instead of clipping in the optimizer"
        )
    has_process_group = _get_process_group(options.norm_group) is not None
    if options.max_grad_norm is None or has_process_group or get_world_size() == 1:
        return
    if is_called_from("torch.distributed.optim.zero_redundancy_optimizer"):
        raise RuntimeError(
            "ZeroRedundancyOptimizer gives each rank only a part of the gradients, so "
            "clipping needs norm_group to be its process group"
        )
    if options.norm_group == "replicated":
        return
    params = [p for g in param_groups for p in g["params"] if p.requires_grad or p.grad is not None]
    meshes = {param.device_mesh if is_dtensor(param) else None for param in params}
    if not meshes or None in meshes:
        raise RuntimeError(
            "clipping with several ranks needs norm_group: 'replicated' if each rank has "
            "all the gradients, as under DDP, or else the process group that they are sharded over"
        )
    if any(mesh is not None and mesh.size() != get_world_size() for mesh in meshes):
        raise RuntimeError(
            "a DTensor's mesh leaves out some ranks, so clipping needs norm_group: the "
            "process group across the pipeline's stages, or 'replicated' if those ranks have copies"
        )


def spans_ranks(norm_group: NormGroup, shardings: list[Sharding]) -> bool:
    """Whether a norm needs a collective."""
    return bool(shardings) or _get_process_group(norm_group) is not None


def reduce_global_sum(
    sums: PartialSums,
    shardings: list[Sharding],
    norm_group: NormGroup,
    param_groups: list[ParamGroup],
) -> None:
    """Overwrites each of `sums` with the sum of squares of all gradients on all ranks."""
    *by_sharding, total = _reduce_over_meshes(sums, shardings, param_groups)
    process_group = _get_process_group(norm_group)
    already_reduced = []
    for (mesh, _), partial_sum in zip(shardings, by_sharding, strict=True):
        if process_group is None or _mesh_contains_group(mesh, process_group):
            already_reduced.append(partial_sum)
        else:
            total += partial_sum
    if process_group is not None:
        _all_reduce(total, process_group, param_groups)
    for partial_sum in already_reduced:
        total += partial_sum
    for _, partial_sum in sums:
        partial_sum.copy_(total)


def reduce_per_tensor_sums(
    sums: PartialSums, shardings: list[Sharding], param_groups: list[ParamGroup]
) -> None:
    """As `reduce_global_sum`, for per-tensor sums, each of which spans only its tensor's mesh."""
    total = _reduce_over_meshes(sums, shardings, param_groups).sum(0)
    for _, partial_sum in sums:
        partial_sum.copy_(total)


def merge_grad_norms(partial_norms: list[Tensor]) -> Tensor:
    """Combines the per-tensor norms of disjoint batches, each of which has 0 for the others."""
    device = next((norms.device for norms in partial_norms if not norms.is_cpu), CPU)
    return torch.stack([norms.to(device) for norms in partial_norms]).sum(0)


def get_collective_device(
    group: "dist.ProcessGroup", param_groups: list[ParamGroup]
) -> torch.device:
    """Returns the device on which `group` can all-reduce this rank's sums.

    It does not depend on which parameters have gradients, because all ranks must use one backend,
    and NCCL needs each rank to use the same GPU in every step.
    """
    backend_config = dist.get_backend_config(group)
    if "nccl" not in backend_config and "cpu:" in backend_config:
        return CPU
    # Like NCCL, the backends of other accelerators accept no CPU tensors.
    device_type = "cuda" if "nccl" in backend_config else backend_config.partition(":")[0]
    devices = (get_local_tensor(param).device for g in param_groups for param in g["params"])
    matching_devices = (device for device in devices if device.type == device_type)
    return group.bound_device_id or next(matching_devices, None) or torch.device(device_type)


def _get_process_group(norm_group: NormGroup) -> "dist.ProcessGroup | None":
    return None if isinstance(norm_group, str) else norm_group


def _reduce_over_meshes(
    sums: PartialSums, shardings: list[Sharding], param_groups: list[ParamGroup]
) -> Tensor:
    """Stacks each sharding's total over its mesh, followed by the local total of plain tensors."""
    totals = sums[0][1].new_zeros(len(shardings) + 1, *sums[0][1].shape)
    for sharding_index, partial_sum in sums:
        totals[-1 if sharding_index is None else sharding_index] += partial_sum.to(totals.device)
    for sharding_index, (mesh, placements) in enumerate(shardings):
        for mesh_dim, placement in enumerate(placements):
            if not placement.is_replicate():
                _all_reduce(totals[sharding_index], mesh.get_group(mesh_dim), param_groups)
    return totals


def _all_reduce(tensor: Tensor, group: "dist.ProcessGroup", param_groups: list[ParamGroup]) -> None:
    reduced = tensor.to(get_collective_device(group, param_groups))
    dist.all_reduce(reduced, group=group)
    tensor.copy_(reduced)


def _mesh_contains_group(mesh: "DeviceMesh", group: "dist.ProcessGroup") -> bool:
    """Whether `mesh` has all ranks of `group`. Under pipelining, `group` adds the other stages."""
    group_ranks = set(dist.get_process_group_ranks(group))
    common_ranks = group_ranks & set(mesh.mesh.flatten().tolist())
    if common_ranks != group_ranks and len(common_ranks) > 1:
        raise RuntimeError(
            "norm_group must lie within a DTensor's mesh, or share only this rank with it, but its "
            f"ranks are {sorted(group_ranks)}, of which the mesh has {sorted(common_ranks)}"
        )
    return common_ranks == group_ranks
