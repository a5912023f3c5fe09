"""Per-tensor gradient norms and `clip_grad_norm_` on two ranks."""

import math
import warnings

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import fused_adam
from assertions import assert_all_close, assert_near
from placements import CPU
from rank_pool import on_two_ranks


def make_sharded_params():
    """The gradient norms are 3, 4, 12 and 84, with total norm 85. Rank 1's first shard is empty."""
    mesh, params = init_device_mesh("cpu", (2,)), []
    for shape, placement, dtype, grad in [
        ((1, 9), Shard(0), torch.float32, 1),
        ((4, 4), Replicate(), torch.float32, 1),
        ((3, 3), Shard(0), torch.float64, 4),
        ((2, 2), Shard(1), torch.float32, 42),
    ]:
        param = nn.Parameter(distribute_tensor(torch.ones(shape, dtype=dtype), mesh, [placement]))
        param.grad = torch.full_like(param, grad)
        params.append(param)
    return params


@on_two_ranks
def test_per_tensor_norm_spans_shards():
    params = [*make_sharded_params(), CPU.make_ones(4)]
    optimizer = CPU.make_adamw(params, max_tensor_norm=6, betas=(0, 0.9))
    for _ in range(2):
        optimizer.step()
        assert optimizer.grad_norms.tolist() == [3, 4, 12, 84, 1]
    for param, clipped in zip(params, [1, 1, 2, 3], strict=False):
        assert_all_close(optimizer.state[param]["exp_avg"].full_tensor(), clipped)

    # Only rank 0 has elements of this parameter, but both ranks skip it.
    params[0].grad.to_local().fill_(math.nan)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fused_adam.NonFiniteWarning)
        optimizer.step()
    assert [optimizer.state[param]["step"] for param in params[:2]] == [2, 3]


@on_two_ranks
def test_clip_grad_norm_spans_ranks():
    params = make_sharded_params()
    optimizer, sgd = CPU.make_adamw(params[:3], betas=(0, 0.9)), torch.optim.SGD(params[3:])
    assert_near(fused_adam.clip_grad_norm_([optimizer, sgd], 42.5), torch.tensor(85.0))
    optimizer.step()
    assert_all_close(params[3].grad.full_tensor(), 21)
    for param, clipped in zip(params, [0.5, 0.5, 2], strict=False):
        assert_all_close(optimizer.state[param]["exp_avg"].full_tensor(), clipped)

    unsharded = CPU.make_adamw([CPU.make_ones(4)])
    with pytest.raises(RuntimeError, match="needs norm_group"):
        fused_adam.clip_grad_norm_(unsharded, 1)
    assert fused_adam.clip_grad_norm_(unsharded, 1, norm_group="replicated") == 1
    unsharded.norm_group = torch.distributed.group.WORLD
    assert_near(fused_adam.clip_grad_norm_(unsharded, 1), torch.tensor(2.0).sqrt())
