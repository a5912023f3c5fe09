"""The model that the two-rank tests train, and its single-process reference run."""

import math

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from placements import CPU

LR, MAX_NORM = 0.01, 0.3


class Model(nn.Module):
    """Sharded by rows over two ranks, `tall` has uneven shards and `flat` has an empty shard."""

    def __init__(self):
        super().__init__()
        self.tall, self.flat = map(nn.Parameter, CPU.make_random(shapes=[(5, 3), (1, 3)]))

    def forward(self, x):
        return ((x * self.flat) @ self.tall.T - 1).square().mean()


def make_sharded_model(dtype=torch.float32, mesh_shape=(2,)):
    dim_names = ("replicate", "shard")[-len(mesh_shape) :]
    mesh = init_device_mesh("cpu", mesh_shape, mesh_dim_names=dim_names)
    return fully_shard(Model().to(dtype), mesh=mesh)


def make_batch(step, is_global=False):
    data = torch.randn(8, 3, generator=torch.Generator().manual_seed(step))
    return data if is_global else data.chunk(2)[dist.get_rank()]


def train_model(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        model(make_batch(step).to(next(model.parameters()).dtype)).backward()
        optimizer.step()


def train_reference(steps, max_norm=MAX_NORM):
    """Trains with torch's AdamW on the global batches, and returns it with its last norm."""
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=LR)
    for step in range(steps):
        optimizer.zero_grad()
        model(make_batch(step, is_global=True)).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        optimizer.step()
    assert max_norm == math.inf or norm > max_norm
    return optimizer, norm


def save_checkpoint(directory, model, optimizer, flatten=False):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    state = dict(zip("mo", get_state_dict(model, optimizer, options=options), strict=True))
    dcp.save(state, checkpoint_id=directory)


def load_checkpoint(directory, model, optimizer, flatten=False, planner=None):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    state = dict(zip("mo", get_state_dict(model, optimizer, options=options), strict=True))
    dcp.load(state, checkpoint_id=directory, planner=planner)
    set_state_dict(
        model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"], options=options
    )
