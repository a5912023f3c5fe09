"""The exponential moving average (EMA) of the weights."""

import math

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import fused_adam
from assertions import assert_all_close
from distributed_support import Model, train_model
from placements import CPU, DTYPES, MOMENT_FORMATS, OPTIMIZER_CLASSES
from rank_pool import on_two_ranks
from snapshots import list_to_bits, take_snapshot, to_bits
from support import roundtrip_state, run_steps


@pytest.mark.parametrize("dtype", DTYPES)
def test_matches_lerp_of_master_weights(placement, dtype):
    model = nn.ParameterList(placement.make_random(dtype))
    optimizer = placement.make_adamw(model.parameters(), lr=1e-5, ema=0.5)
    expected = optimizer.ema_state_dict(model)
    assert list_to_bits(expected.values()) == [to_bits(p.detach().float()) for p in model]
    for step in range(10):
        optimizer.param_groups[0]["ema"] = decay = (1 + step) / (10 + step)
        run_steps(optimizer, [step])
        for key, master in optimizer.master_state_dict(model).items():
            expected[key] = expected[key].cpu().double().lerp(master.cpu().double(), 1 - decay)
    for key, ema in optimizer.ema_state_dict(model).items():
        assert (ema.dtype, ema.device) == (torch.float32, model[0].device)
        torch.testing.assert_close(ema.cpu().double(), expected[key], rtol=3e-7, atol=1e-9)


@pytest.mark.parametrize("moments", MOMENT_FORMATS)
def test_resumed_run_is_bitwise_identical_to_cpu(placement, moments):
    uninterrupted = CPU.make_adamw(CPU.make_random(torch.bfloat16), moments=moments, ema=0.9)
    params = placement.make_random(torch.bfloat16)
    first, second = (placement.make_adamw(params, moments=moments, ema=0.9) for _ in range(2))
    for optimizer in (uninterrupted, first):
        run_steps(optimizer, range(2)).param_groups[0]["ema"] = 0.99
    second.load_state_dict(roundtrip_state(first))
    actual = take_snapshot(run_steps(second, range(2, 4)))
    assert actual == take_snapshot(run_steps(uninterrupted, range(2, 4)))


@pytest.mark.parametrize("cls", OPTIMIZER_CLASSES)
def test_starts_when_enabled_and_pauses_when_disabled(cls):
    model = nn.ParameterList([CPU.make_ones(3)])
    optimizer = cls(model.parameters(), lr=0.1, weight_decay=0, ema=False)
    optimizer.step()
    with pytest.raises(ValueError, match="keeps no EMA"):
        optimizer.ema_state_dict(model)
    for decay in (0.75, None):
        optimizer.param_groups[0]["ema"] = decay
        optimizer.step()
        ema = optimizer.ema_state_dict(model)["0"]
        assert_all_close(ema, 0.875)
        ema.zero_()


@pytest.mark.filterwarnings("ignore::fused_adam.NonFiniteWarning")
def test_skipped_step_keeps_the_ema(placement):
    model = nn.ParameterList([placement.make_ones(3, grad=math.inf)])
    optimizer = placement.make_adamw(model.parameters(), ema=0.5, max_grad_norm=1)
    optimizer.step()
    assert_all_close(optimizer.ema_state_dict(model)["0"], 1)


def test_paused_ema_is_restored():
    optimizers = [CPU.make_adamw([CPU.make_ones(1)], ema=0.5) for _ in range(2)]
    optimizers[0].param_groups[0]["ema"] = None
    optimizers[1].load_state_dict(roundtrip_state(optimizers[0]))
    assert optimizers[1].param_groups[0]["ema"] is None


def test_ema_is_rejected_after_cast_to_f64():
    model = nn.ParameterList([CPU.make_ones(3)])
    optimizer = run_steps(CPU.make_adamw(model.parameters(), ema=0.5), range(1))
    with pytest.raises(ValueError, match="its ema cannot be read"):
        optimizer.ema_state_dict(model.double())


@on_two_ranks
def test_ema_of_dtensor_is_a_dtensor():
    emas = []
    for wrap in (fully_shard, nn.parallel.DistributedDataParallel):
        model = Model()
        wrapped = wrap(model)
        optimizer = fused_adam.AdamW(model.parameters(), lr=0.01, ema=0.8)
        train_model(wrapped, optimizer, range(4))
        emas.append(optimizer.ema_state_dict(model))
    torch.testing.assert_close({key: x.full_tensor() for key, x in emas[0].items()}, emas[1])


@pytest.mark.parametrize("decay, error", [(True, TypeError), (1.5, ValueError), ("0.9", TypeError)])
def test_invalid_decay_is_rejected(decay, error):
    with pytest.raises(error, match="ema"):
        CPU.make_adamw([CPU.make_ones(1)], ema=decay)
