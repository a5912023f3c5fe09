"""PyTorch's distributed training APIs, each compared with a single-process run."""

import copy
import functools
import math
from itertools import permutations
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import fused_adam
from assertions import assert_all_close, assert_near, assert_optimizers_close
from distributed_support import (
    LR,
    MAX_NORM,
    Model,
    load_checkpoint,
    make_sharded_model,
    save_checkpoint,
    train_model,
    train_reference,
)
from fused_adam._step.grad_norm import get_collective_device
from placements import CPU
from rank_pool import on_two_ranks
from snapshots import assert_rejected, dict_to_bits, list_to_bits, take_snapshot, to_bits
from support import get_params


def gather_optimizer(optimizer):
    """Returns an optimizer that holds the full tensor of each DTensor parameter and state field."""
    gathered = torch.optim.AdamW([param.full_tensor().detach() for param in get_params(optimizer)])
    for param, full in zip(get_params(optimizer), get_params(gathered), strict=True):
        entry = optimizer.state[param]
        gathered.state[full] = {key: entry[key].full_tensor() for key in entry if key != "step"}
    return gathered


@on_two_ranks
def test_ddp():
    model = nn.parallel.DistributedDataParallel(Model(), gradient_as_bucket_view=True)
    optimizer = fused_adam.AdamW(model.parameters(), lr=LR, max_grad_norm=MAX_NORM)
    with assert_rejected(optimizer, RuntimeError, "needs norm_group"):
        train_model(model, optimizer, range(1))
    optimizer.norm_group = "replicated"
    train_model(model, optimizer, range(6))
    expected, norm = train_reference(6)
    assert_optimizers_close(optimizer, expected)
    assert_near(optimizer.grad_norm, norm)
    return optimizer.grad_norm.item()


@on_two_ranks
def test_replicas_round_identically():
    torch.manual_seed(dist.get_rank())
    model = nn.parallel.DistributedDataParallel(Model().bfloat16())
    optimizer = fused_adam.AdamW(model.parameters(), moments="int8", master_weights=False)
    train_model(model, optimizer, range(9))
    return list_to_bits(model.parameters())


@on_two_ranks
@pytest.mark.parametrize(
    "mesh_shape, with_group", [((2,), False), ((2,), True), ((1, 2), False), ((2, 1), False)]
)
def test_fsdp2(mesh_shape, with_group):
    model = make_sharded_model(mesh_shape=mesh_shape)
    options = {"max_grad_norm": MAX_NORM, "norm_group": dist.group.WORLD if with_group else None}
    optimizer = fused_adam.AdamW(model.parameters(), lr=LR, **options)
    train_model(model, optimizer, range(6))
    expected, norm = train_reference(6)
    assert_optimizers_close(gather_optimizer(optimizer), expected)
    assert_near(optimizer.grad_norm, norm)
    return optimizer.grad_norm.item()


@on_two_ranks
def test_norm_counts_each_element_once_for_all_placements():
    mesh, rank = init_device_mesh("cpu", (2,)), dist.get_rank()
    placements = Shard(0), Replicate(), Replicate()
    params = [nn.Parameter(distribute_tensor(torch.ones(4), mesh, [p])) for p in placements]
    params[0].grad, params[1].grad = torch.full_like(params[0], 1), torch.full_like(params[1], 2)
    params[2].grad = DTensor.from_local(torch.full((4,), 1.0 + 2 * rank), mesh, [Partial()])
    params.append(CPU.make_ones(16, grad=1))
    optimizer = CPU.make_adamw(params, max_grad_norm=1)
    with pytest.raises(RuntimeError, match="needs norm_group"):
        optimizer.step()
    optimizer.norm_group = "replicated"
    optimizer.step()
    assert optimizer.grad_norm == math.sqrt(4 + 16 + 64 + 16)
    assert_all_close(optimizer.state[params[2]]["exp_avg"].to_local(), 0.04)

    # Only rank 0 has the overflow, and only rank 1 lacks a gradient.
    params[0].grad.to_local().fill_(math.inf)
    params[0].grad = params[0].grad if rank == 0 else None
    with pytest.warns(fused_adam.NonFiniteWarning, match="skipped 1 step"):
        optimizer.step()
    assert_all_close(params[1].to_local(), 0.9)


@on_two_ranks
def test_dtensor_gradient_and_state_may_have_another_layout():
    mesh, values = init_device_mesh("cpu", (2,)), torch.arange(16.0).view(4, 4)
    param = nn.Parameter(distribute_tensor(values, mesh, [Shard(0)]))
    rows = torch.ones_like(values).T[2 * dist.get_rank() :][:2]
    param.grad = DTensor.from_local(rows, mesh, [Shard(0)], shape=values.shape, stride=(1, 4))
    optimizer = CPU.make_adamw([param])
    optimizer.step()
    optimizer.state[param]["exp_avg"] = distribute_tensor(values, mesh, [Shard(1)])
    optimizer.step()
    assert_near(optimizer.state[param]["exp_avg"].full_tensor(), 0.9 * values + 0.1)

    optimizer.state[param]["exp_avg"] = torch.zeros(2, 4)
    with pytest.raises(ValueError, match=r"exp_avg has shape \(2, 4\), not \(4, 4\)"):
        optimizer.step()


@on_two_ranks
def test_norm_group_spans_pipeline_stages():
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("stage", "shard"))
    param = nn.Parameter(distribute_tensor(torch.ones(1), mesh["shard"], [Shard(0)]))
    param.grad = torch.full_like(param, 3 + dist.get_rank())
    optimizer = CPU.make_adamw([param], max_grad_norm=1)
    with pytest.raises(RuntimeError, match="mesh leaves out some ranks"):
        optimizer.step()
    assert not optimizer.state
    optimizer.norm_group = mesh.get_group("stage")
    optimizer.step()
    assert_all_close(optimizer.state[param]["exp_avg"].to_local(), 0.02 * (3 + dist.get_rank()))
    assert optimizer.grad_norm.item() == 5


@pytest.mark.parametrize(
    "backend, bound_device, devices, expected",
    [
        ("cpu:gloo,cuda:gloo", None, ["cuda:1"], "cpu"),
        ("cuda:nccl", None, ["cpu", "cuda:1"], "cuda:1"),
        ("cuda:nccl", torch.device("cuda:2"), ["cuda:1"], "cuda:2"),
        ("cuda:nccl", None, ["cpu"], "cuda"),
    ],
)
def test_norm_is_reduced_on_the_group_or_parameter_device(
    monkeypatch, backend, bound_device, devices, expected
):
    monkeypatch.setattr(dist, "get_backend_config", lambda _: backend)
    groups = [{"params": [SimpleNamespace(device=torch.device(name)) for name in devices]}]
    actual = get_collective_device(SimpleNamespace(bound_device_id=bound_device), groups)
    assert actual == torch.device(expected)


@on_two_ranks
@pytest.mark.parametrize(
    "dtype, options",
    [(torch.float32, {}), (torch.bfloat16, {"moments": "bf16", "amsgrad": True, "offload": True})],
)
def test_distributed_checkpoint_is_exact_and_reshards(tmp_path, dtype, options):
    def get_state_bits(optimizer):
        return [(to_bits(param), dict_to_bits(entry)) for param, entry in optimizer.state.items()]

    models = make_sharded_model(dtype), make_sharded_model(dtype), Model().to(dtype)
    make_optimizer = functools.partial(fused_adam.AdamW, **options)
    uninterrupted, resumed, unsharded = (make_optimizer(model.parameters()) for model in models)
    train_model(models[0], uninterrupted, range(3))
    save_checkpoint(tmp_path, models[0], uninterrupted)
    load_checkpoint(tmp_path, models[2], unsharded)
    assert [entry.pop("step") for entry in unsharded.state.values()] == [3, 3]
    assert get_state_bits(unsharded) == get_state_bits(gather_optimizer(uninterrupted))

    load_checkpoint(tmp_path, models[1], resumed)
    train_model(models[0], uninterrupted, range(3, 6))
    train_model(models[1], resumed, range(3, 6))
    actual = get_state_bits(gather_optimizer(resumed))
    assert actual == get_state_bits(gather_optimizer(uninterrupted))


@on_two_ranks
@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize(
    "writer_cls, reader_cls", list(permutations([torch.optim.AdamW, fused_adam.AdamW]))
)
def test_distributed_checkpoint_to_and_from_torch(tmp_path, flatten, writer_cls, reader_cls):
    first, second = make_sharded_model(), make_sharded_model()
    writer, reader = writer_cls(first.parameters(), lr=LR), reader_cls(second.parameters())
    train_model(first, writer, range(3))
    save_checkpoint(tmp_path, first, writer, flatten)
    load_checkpoint(tmp_path, second, reader, flatten)
    train_model(second, reader, range(3, 6))
    assert_optimizers_close(gather_optimizer(reader), train_reference(6, math.inf)[0])


@on_two_ranks
@pytest.mark.parametrize(
    "cls, group_options", [(fused_adam.FusedAdam, {}), (fused_adam.AdamW, {"moments": "int8"})]
)
def test_flattened_checkpoint(tmp_path, cls, group_options):
    models = [nn.parallel.DistributedDataParallel(Model().bfloat16()) for _ in range(2)]
    groups = ({"params": list(model.parameters()), **group_options} for model in models)
    uninterrupted, resumed = (cls([group]) for group in groups)
    train_model(models[0], uninterrupted, range(3))
    save_checkpoint(tmp_path, models[0], uninterrupted, flatten=True)
    load_checkpoint(tmp_path, models[1], resumed, flatten=True)
    assert take_snapshot(resumed) == take_snapshot(uninterrupted)


@on_two_ranks
def test_torch_bf16_checkpoint_loads_partially(tmp_path):
    first, second = make_sharded_model(torch.bfloat16), make_sharded_model(torch.bfloat16)
    reference = torch.optim.AdamW(first.parameters())
    optimizer = fused_adam.AdamW([{"params": list(second.parameters()), "moments": "f32"}])
    train_model(first, reference, range(3))
    save_checkpoint(tmp_path, first, reference)
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    load_checkpoint(tmp_path, second, optimizer, planner=planner)
    assert_optimizers_close(gather_optimizer(optimizer), gather_optimizer(reference), 0)
    for entry in optimizer.state.values():
        assert entry["step"] == 3
        assert not entry["remainder_bf16"].to_local().any()


def make_zero_optimizer(model, **options):
    # Passing norm_group through `defaults` would put the process group into the saved param_groups.
    cls = functools.partial(fused_adam.AdamW, max_grad_norm=MAX_NORM, norm_group=dist.group.WORLD)
    return ZeroRedundancyOptimizer(model.parameters(), cls, lr=LR, **options)


@on_two_ranks
def test_zero_redundancy_optimizer():
    model = nn.parallel.DistributedDataParallel(Model())
    for group in (None, "replicated"):
        options = {"max_grad_norm": MAX_NORM, "norm_group": group}
        misconfigured = ZeroRedundancyOptimizer(model.parameters(), fused_adam.AdamW, **options)
        with pytest.raises(RuntimeError, match="needs norm_group to be its process group"):
            train_model(model, misconfigured, range(1))
    optimizer = make_zero_optimizer(model)
    train_model(model, optimizer, range(6))
    reference, norm = train_reference(6)
    for param, reference_param in zip(model.parameters(), get_params(reference), strict=True):
        assert_near(param, reference_param)
        for key in ("exp_avg", "exp_avg_sq") if param in optimizer.optim.state else ():
            assert_near(optimizer.optim.state[param][key], reference.state[reference_param][key])
    assert len(optimizer.optim.state) == 1
    assert_near(optimizer.optim.grad_norm, norm)
    return optimizer.optim.grad_norm.item()


@on_two_ranks
def test_rank_without_parameters_joins_the_norm():
    optimizer = make_zero_optimizer(nn.ParameterList([CPU.make_ones(4, grad=3)]))
    optimizer.step()
    assert optimizer.optim.grad_norm.item() == 6


@on_two_ranks
@pytest.mark.parametrize("moments", ["f32", "int8"])
def test_zero_redundancy_optimizer_resumes_exactly(moments):
    model = nn.parallel.DistributedDataParallel(Model().bfloat16())
    uninterrupted = make_zero_optimizer(model, moments=moments)
    train_model(model, uninterrupted, range(3))
    for rank in range(2):
        uninterrupted.consolidate_state_dict(to=rank)
        if rank == dist.get_rank():
            state = copy.deepcopy(uninterrupted.state_dict())
    model_copy = nn.parallel.DistributedDataParallel(copy.deepcopy(model.module))
    resumed = make_zero_optimizer(model_copy, moments=moments)
    resumed.load_state_dict(state)
    train_model(model, uninterrupted, range(3, 6))
    train_model(model_copy, resumed, range(3, 6))
    assert take_snapshot(resumed.optim) == take_snapshot(uninterrupted.optim)
