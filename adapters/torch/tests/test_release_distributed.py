"""`release_gradients` with several ranks."""

from contextlib import nullcontext
from itertools import product

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import fused_adam
from placements import CPU, CPU_OFFLOAD, GPU, OFFLOAD
from rank_pool import on_two_ranks
from release_support import TiedMlp, set_bucket_bytes, train_mlp
from snapshots import assert_rejected, take_snapshot


def check_fsdp2(placement, options, micro_batches):
    def run_variant(release):
        model = TiedMlp(placement.device, torch.float32)
        mesh = DeviceMesh.from_group(dist.group.WORLD, placement.device)
        # FSDP2 accepts only contiguous parameters.
        model.tied.data = model.tied.data.contiguous()
        model.reentrant = False
        for module in (*model.layers, model):
            fully_shard(module, mesh=mesh)
        forward = model.forward
        model.forward = lambda seed: forward(10 * seed + dist.get_rank())
        optimizer = placement.make_adamw(model.parameters(), lr=0.01, moments="int8", **options)
        had_grad = []
        optimizer.register_step_pre_hook(lambda *_: had_grad.append(model.tied.grad is not None))
        with set_bucket_bytes(50_000):
            result = train_mlp(model, optimizer, release, micro_batches, steps=2)
        assert had_grad == [not release] * 2
        return result

    assert run_variant(release=True) == run_variant(release=False)


GLOBAL_CLIP, TENSOR_CLIP = {"max_grad_norm": 0.5}, {"max_tensor_norm": 0.1}
CPU_CASES = [*product([CPU, CPU_OFFLOAD], [{}, TENSOR_CLIP]), (CPU_OFFLOAD, GLOBAL_CLIP)]
GPU_CASES = [(GPU, TENSOR_CLIP), (OFFLOAD, {}), (OFFLOAD, GLOBAL_CLIP)]


@pytest.mark.parametrize("micro_batches", [1, 2])
@pytest.mark.parametrize("placement, options", CPU_CASES)
def test_fsdp2(ranks, placement, options, micro_batches):
    ranks.run(check_fsdp2, placement, options, micro_batches)


@pytest.mark.gpu
@pytest.mark.parametrize("placement, options", GPU_CASES)
def test_fsdp2_on_a_gpu(three_ranks, placement, options):
    three_ranks.run(check_fsdp2, placement, options, 2)


@on_two_ranks
@pytest.mark.parametrize("placement", [CPU, CPU_OFFLOAD], ids=["resident", "offload"])
def test_only_final_gradients_are_released(placement):
    """As in tensor parallelism, one gradient is a partial sum and one is all-reduced manually."""

    def run_variant(release):
        mesh = init_device_mesh("cpu", (2,))
        full, local_param, data = CPU.make_random(shapes=[(3, 2), (3,), (4, 3)])
        weight = nn.Parameter(distribute_tensor(full.detach(), mesh, [Replicate()]))
        optimizer = placement.make_adamw([weight, local_param])
        loss = (distribute_tensor(data.detach(), mesh, [Shard(0)]) @ weight).square().sum()
        loss = loss.full_tensor() + (dist.get_rank() + 1) * local_param.sum()
        with optimizer.release_gradients() if release else nullcontext():
            loss.backward()
        assert release or weight.grad.placements[0].is_partial()
        assert (weight.grad is None) == release
        dist.all_reduce(local_param.grad)
        optimizer.step()
        return take_snapshot(optimizer)

    assert run_variant(release=True) == run_variant(release=False)


@on_two_ranks
def test_ddp_is_rejected():
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
    optimizer = fused_adam.AdamW(model.parameters())
    rejection = assert_rejected(optimizer, RuntimeError, "before DDP.*fully_shard")
    with rejection, optimizer.release_gradients():
        model(torch.ones(2)).sum().backward()


@pytest.mark.parametrize("placement", [CPU, CPU_OFFLOAD], ids=["resident", "offload"])
def test_single_rank_ddp_is_rejected(placement, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
        optimizer = placement.make_adamw(model.parameters())
        pattern = "(?s)as under DDP.*no weight had changed"
        with assert_rejected(optimizer, RuntimeError, pattern), optimizer.release_gradients():
            model(torch.ones(2)).sum().backward()
    finally:
        dist.destroy_process_group()
