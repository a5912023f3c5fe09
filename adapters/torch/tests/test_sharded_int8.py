"""int8 moments of DTensors: which shapes are quantized, and how they are saved and resharded."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import fused_adam
from assertions import assert_near
from distributed_support import load_checkpoint, save_checkpoint
from placements import CPU, Placement
from rank_pool import on_three_ranks, on_two_ranks
from snapshots import assert_rejected, dict_to_bits, list_to_bits, to_bits
from support import get_params, read_moment, run_steps

# Uneven shards, empty ones, blocks that span axes, and two shapes that cannot be quantized.
SHAPES = [(7, 64), (1, 32), (2, 16, 3, 2), (5, 33), (64,)]
IS_QUANTIZED = [True, True, True, False, False]
OPTIONS = {"lr": 0.01, "amsgrad": True, "moments": "int8", "ema": 0.9}


class Weights(nn.Module):
    def __init__(self, device="cpu"):
        super().__init__()
        for index, param in enumerate(Placement(device).make_random(torch.bfloat16, SHAPES)):
            self.register_parameter(f"w{index}", param)

    def forward(self, x):
        return sum((param.float() - x).square().mean() for param in self.parameters())


def make_mesh(device):
    return DeviceMesh.from_group(dist.group.WORLD, device)


def make_sharded(placement=CPU, **options):
    model = fully_shard(Weights(placement.device), mesh=make_mesh(placement.device))
    return model, placement.make_adamw(model.parameters(), **OPTIONS | options)


def run_sharded_steps(optimizer, steps):
    """Like `run_steps`, but gives each rank its shard of the same gradients."""
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for param in get_params(optimizer):
            grad = torch.randn(param.shape, generator=generator).to(param.dtype)
            mesh, placements = param.device_mesh, param.placements
            param.grad = distribute_tensor(grad, mesh, placements, src_data_rank=None)
        optimizer.step()
    optimizer.zero_grad()


def gather_state(optimizer):
    """Gathers each parameter's master weight and saved state, which are sharded by rows."""

    def gather_tensor(value):
        if not isinstance(value, DTensor):
            return value
        shards = [None] * dist.get_world_size()
        dist.all_gather_object(shards, value.to_local().cpu().clone())
        return torch.cat(shards)

    state = optimizer.state_dict()["state"]
    masters = map(optimizer.master_weight, get_params(optimizer))
    entries = [state[index] | {"master": master} for index, master in enumerate(masters)]
    for entry in entries:
        for key in [key for key, value in entry.items() if isinstance(value, dict)]:
            entry |= {f"{key}.{name}": part for name, part in entry.pop(key).items()}
    return [{key: gather_tensor(entry[key]) for key in sorted(entry)} for entry in entries]


def entries_to_bits(entries):
    return list(map(dict_to_bits, entries))


def train_and_save(directory):
    model, optimizer = make_sharded()
    run_sharded_steps(optimizer, range(5))
    save_checkpoint(directory, model, optimizer)
    return gather_state(optimizer)


def resume_and_save(placement, load_directory, save_directory):
    model, optimizer = make_sharded(placement)
    load_checkpoint(load_directory, model, optimizer)
    loaded = gather_state(optimizer)
    # A device-resident lr must also apply to the tensors that fall back to bf16 moments.
    optimizer.param_groups[0]["lr"] = torch.tensor(0.01, device=placement.device)
    run_sharded_steps(optimizer, range(5, 10))
    optimizer.param_groups[0]["lr"] = 0.01
    save_checkpoint(save_directory, model, optimizer)
    return loaded, gather_state(optimizer)


def load_and_gather(directory):
    model, optimizer = make_sharded()
    load_checkpoint(directory, model, optimizer)
    return gather_state(optimizer)


def test_two_rank_checkpoint_resumes_on_three_ranks(ranks, three_ranks, placement, tmp_path):
    written = ranks.run(train_and_save, tmp_path / "two")[0]
    assert ["exp_avg_int8.codes" in entry for entry in written] == IS_QUANTIZED
    directories = tmp_path / "two", tmp_path / "three"
    loaded, final = three_ranks.run(resume_and_save, placement, *directories)[0]
    assert (loaded[0]["ema"].dtype, loaded[0]["ema_step"]) == (torch.float32, 5)
    assert entries_to_bits(loaded) == entries_to_bits(written)
    actual = entries_to_bits(ranks.run(load_and_gather, tmp_path / "three")[0])
    assert actual == entries_to_bits(final)

    params = list(Weights().parameters())
    groups = [{"params": params[:3]}, {"params": params[3:], "moments": "bf16"}]
    unsharded = run_steps(CPU.make_adamw(groups, **OPTIONS), range(5))
    for group in unsharded.param_groups:
        group["lr"] = torch.tensor(0.01).item()
    run_steps(unsharded, range(5, 10))
    for param, entry, is_quantized in zip(params, final, IS_QUANTIZED, strict=True):
        master = unsharded.master_weight(param)
        # Ten steps move a weight by up to 0.1.
        assert (entry["master"] - master).abs().mean() < (2e-3 if is_quantized else 3e-4)
        # Rows that stay on rank 0 get the same random bits as in the unsharded run.
        rows = slice(math.ceil(len(param) / 3))
        assert not is_quantized or to_bits(entry["master"][rows]) == to_bits(master[rows])


@on_three_ranks
def test_set_master_weights_with_sharded_int8_moments(placement):
    model, optimizer = make_sharded(placement, lr=0)
    values = [value.detach() for value in CPU.make_random(shapes=SHAPES)]
    optimizer.load_master_state_dict(model, dict(zip(model.state_dict(), values, strict=True)))
    run_sharded_steps(optimizer, range(1))
    assert [to_bits(entry["master"]) for entry in gather_state(optimizer)] == list_to_bits(values)
    assert optimizer.master_weight(model.w0).to_local().device.type == placement.device


@on_two_ranks
@pytest.mark.parametrize("flatten", [False, True])
def test_resume_on_the_same_ranks_is_bitwise_identical(tmp_path, flatten):
    def run_iterations(model, optimizer, steps):
        for step in steps:
            model(step + dist.get_rank()).backward()
            optimizer.step()
            optimizer.zero_grad()

    uninterrupted, resumed = make_sharded(max_grad_norm=1), make_sharded(max_grad_norm=1)
    run_iterations(*uninterrupted, range(3))
    save_checkpoint(tmp_path, *uninterrupted, flatten)
    load_checkpoint(tmp_path, *resumed, flatten)
    run_iterations(*uninterrupted, range(3, 6))
    run_iterations(*resumed, range(3, 6))
    actual = entries_to_bits(gather_state(resumed[1]))
    assert actual == entries_to_bits(gather_state(uninterrupted[1]))


@on_two_ranks
def test_full_state_dict_loads_with_and_without_dtensors():
    model, optimizer = make_sharded()
    run_sharded_steps(optimizer, range(3))
    options = StateDictOptions(full_state_dict=True)
    unsharded_model = Weights()
    unsharded, resharded = CPU.make_adamw(unsharded_model.parameters(), **OPTIONS), make_sharded()
    for reader, load_options in (((unsharded_model, unsharded), None), (resharded, options)):
        weights, state = get_state_dict(model, optimizer, options=options)
        set_state_dict(
            *reader, model_state_dict=weights, optim_state_dict=state, options=load_options
        )
    assert entries_to_bits(gather_state(resharded[1])) == entries_to_bits(gather_state(optimizer))

    f32_optimizer = make_sharded(moments="f32")[1]
    f32_optimizer.load_state_dict(optimizer.state_dict())
    for key in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq"):
        actual = to_bits(read_moment(unsharded, unsharded_model.w0, key))
        assert actual == to_bits(gather_state(f32_optimizer)[0][key])


@on_two_ranks
def test_format_can_change_between_steps():
    model, optimizer = make_sharded(moments="f32")
    f32_model, f32_optimizer = make_sharded(moments="f32")
    for step, moments in enumerate(["f32", "int8", "int8", "f32"]):
        optimizer.param_groups[0]["moments"] = moments
        run_sharded_steps(optimizer, [step])
        state_dict = optimizer.state_dict()
        assert ("exp_avg_int8" in state_dict["state"][0]) == (moments == "int8")
    run_sharded_steps(f32_optimizer, range(4))
    actual = optimizer.state[model.w0]["exp_avg"]
    expected = f32_optimizer.state[f32_model.w0]["exp_avg"]
    assert_near(actual.to_local(), expected.to_local(), 2**-3)


def make_dtensor_optimizer(shape, sharding, **options):
    values = distribute_tensor(torch.ones(shape), make_mesh("cpu"), [sharding])
    return fused_adam.AdamW([nn.Parameter(values)], **{"moments": "int8"} | options)


@on_two_ranks
def test_quantized_state_reshards_to_other_placements():
    for shape, sharding, is_quantized in [
        ((4, 64), Shard(1), False),
        ((4, 64), Replicate(), True),
        ((4, 3, 32), Shard(1), True),
        ((4, 4, 16), Shard(1), False),
    ]:
        writer = make_dtensor_optimizer(shape, Shard(0))
        reader = make_dtensor_optimizer(shape, sharding)
        run_sharded_steps(writer, range(2))
        reader.load_state_dict(writer.state_dict())
        assert ("exp_avg_int8" in reader.state_dict()["state"][0]) == is_quantized
        moments = []
        for source in (writer, reader):
            f32_optimizer = make_dtensor_optimizer(shape, Replicate(), moments="f32")
            f32_optimizer.load_state_dict(source.state_dict())
            moments.append(to_bits(f32_optimizer.state_dict()["state"][0]["exp_avg"].full_tensor()))
        assert moments[0] == moments[1]
        run_sharded_steps(reader, [2])


@pytest.mark.parametrize(
    "shapes, pattern",
    [
        ({"codes": (2, 32)}, "the tops of exp_avg_int8 must be"),
        ({"codes": (64,), "tops": (2, 2)}, r"codes .* of shape \(2, 32\)"),
        ({"codes": (2, 32), "tops": (2,)}, r"tops .* of shape \(2, 2\)"),
    ],
)
def test_invalid_codes_or_block_scales_are_rejected(shapes, pattern):
    optimizer = run_steps(CPU.make_adamw([CPU.make_ones(2, 32)], moments="int8"), range(1))
    state = optimizer.state_dict()
    parts = {name: torch.zeros(shape, dtype=torch.uint8) for name, shape in shapes.items()}
    state["state"][0]["exp_avg_int8"] = parts
    with assert_rejected(optimizer, ValueError, pattern):
        optimizer.load_state_dict(state)
