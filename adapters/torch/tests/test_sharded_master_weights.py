"""Master weights under FSDP, on two ranks."""

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel as Fsdp1
from torch.distributed.tensor import DTensor, Replicate

import fused_adam
from distributed_support import (
    Model,
    load_checkpoint,
    make_sharded_model,
    save_checkpoint,
    train_model,
)
from rank_pool import on_two_ranks
from snapshots import list_to_bits, take_snapshot, to_bits


def gather_master_bits(optimizer, model):
    return [to_bits(value.full_tensor()) for value in optimizer.master_state_dict(model).values()]


@on_two_ranks
@pytest.mark.parametrize("offload", [False, True])
def test_master_weights_of_dtensors_are_dtensors(offload):
    model, pretrained = make_sharded_model(torch.bfloat16), Model().state_dict()
    optimizer = fused_adam.AdamW(model.parameters(), lr=0, offload=offload)
    optimizer.load_master_state_dict(model, pretrained)
    train_model(model, optimizer, range(1))
    assert gather_master_bits(optimizer, model) == list_to_bits(pretrained.values())

    master = optimizer.master_weight(model.tall)
    assert isinstance(master, DTensor)
    assert master.placements == model.tall.placements
    optimizer.set_master_weight(model.tall, (master / 3).redistribute(placements=[Replicate()]))
    assert gather_master_bits(optimizer, model)[0] == to_bits(pretrained["tall"] / 3)

    f32_model = make_sharded_model(torch.float32)
    reader = fused_adam.AdamW(f32_model.parameters())
    reader.load_master_state_dict(f32_model, optimizer.master_state_dict(model))
    assert gather_master_bits(reader, f32_model) == gather_master_bits(optimizer, model)


def convert_remainders_to_0_1(optimizer):
    for param, entry in optimizer.state.items():
        remainder = entry.pop("remainder_bf16").to_local().view(torch.bfloat16).squeeze(-1)
        entry["remainder"] = torch.empty_like(param)
        entry["remainder"].to_local().copy_(remainder)


@on_two_ranks
@pytest.mark.parametrize("flatten", [False, True])
def test_distributed_checkpoint_of_release_0_1(tmp_path, flatten):
    models = make_sharded_model(torch.bfloat16), make_sharded_model(torch.bfloat16)
    writer, reader = (fused_adam.AdamW(model.parameters()) for model in models)
    train_model(models[0], writer, range(3))
    expected = gather_master_bits(writer, models[0])
    convert_remainders_to_0_1(writer)
    save_checkpoint(tmp_path, models[0], writer, flatten)

    get_optimizer_state_dict(models[1], reader)
    convert_remainders_to_0_1(reader)
    load_checkpoint(tmp_path, models[1], reader, flatten)
    assert gather_master_bits(reader, models[1]) == expected
    assert "remainder" not in reader.state[models[1].tall]


@on_two_ranks
def test_fsdp1_saves_the_remainders():
    model = Fsdp1(Model().bfloat16(), device_id=torch.device("cpu"))
    writer, reader = (fused_adam.AdamW(model.parameters()) for _ in range(2))
    train_model(model, writer, range(3))
    state = Fsdp1.optim_state_dict(model, writer)
    reader.load_state_dict(Fsdp1.optim_state_dict_to_load(model, reader, state))
    assert take_snapshot(reader) == take_snapshot(writer)
