"""16-bit weights and compact moments."""

import pytest
import torch

from assertions import assert_all_close, assert_near
from placements import CPU, HALF_DTYPES
from snapshots import take_snapshot, to_bits
from support import clone_params, read_moment, run_steps, run_steps_with_f32_copy


def repeat_step(optimizer, steps):
    for _ in range(steps):
        optimizer.step()


@pytest.mark.parametrize("master_weights", [True, False])
@pytest.mark.parametrize("lr, decay, grad, expected", [(1e-4, 0, 1, 0.9), (1e-3, 0.1, 0, 0.9048)])
def test_small_updates_accumulate(placement, master_weights, lr, decay, grad, expected):
    param = placement.make_ones(65536, grad=grad, dtype=torch.bfloat16)
    options = {"lr": lr, "weight_decay": decay, "master_weights": master_weights}
    repeat_step(placement.make_adamw([param], **options), 1000)
    if master_weights:
        assert_all_close(param, expected, rtol=2**-8)
    else:
        assert param.double().mean().item() == pytest.approx(expected, abs=5e-4)


def test_bf16_master_weight_is_bitwise_identical_to_f32(placement):
    bf16_params = placement.make_random(torch.bfloat16)
    f32_params = clone_params(param.float() for param in bf16_params)
    optimizer = placement.make_adamw(bf16_params, lr=1e-3)
    reference = placement.make_adamw(f32_params, lr=1e-3)
    run_steps_with_f32_copy(optimizer, reference, range(20))
    for bf16_param, f32_param in zip(bf16_params, f32_params, strict=True):
        assert to_bits(optimizer.master_weight(bf16_param)) == to_bits(f32_param)


@pytest.mark.parametrize("moments, tolerance", [("bf16", 0.002), ("int8", 0.01)])
def test_compact_moments_decay(placement, moments, tolerance):
    param, optimizer = placement.make_param_and_adamw(65536, grad=0, moments=moments)
    zeros = torch.zeros_like(param)
    optimizer.state[param] = {"step": 0, "exp_avg": zeros, "exp_avg_sq": zeros + 1}
    repeat_step(optimizer, 1000)
    mean = read_moment(optimizer, param, "exp_avg_sq").mean().item()
    assert mean == pytest.approx(0.368, abs=tolerance)


@pytest.mark.parametrize("value", [5, 1, 0])
@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_edited_weight_overrides_the_remainder(placement, dtype, value):
    [param] = placement.make_random(dtype, [(4096,)])
    optimizer = run_steps(placement.make_adamw([param], lr=1e-3), range(5))
    param.data.fill_(value)
    optimizer.param_groups[0]["lr"] = 0
    optimizer.step()
    assert_all_close(param, value, rtol=0)
    if value == 0:
        optimizer.param_groups[0]["lr"] = 0.1
        param.grad.fill_(10)
        optimizer.step()
        assert (param < 0).all()


def test_stochastic_rounding_is_unbiased_and_differs_by_tensor_and_seed(placement):
    def step_with_seed(seed):
        params = [placement.make_ones(10**6, grad=-1, dtype=torch.bfloat16) for _ in range(2)]
        placement.make_adamw(params, lr=2**-9, master_weights=False, seed=seed).step()
        return params

    first, second = step_with_seed(0)
    assert (first > 1).double().mean().item() == pytest.approx(0.25, abs=0.003)
    assert not torch.equal(first, second)
    assert torch.equal(first, step_with_seed(0)[0])
    assert not torch.equal(first, step_with_seed(1)[0])


def test_random_bits_are_independent_of_other_gradients(placement):
    def snapshot_last_param(first_grad):
        grads = first_grad, 0.5
        params = [placement.make_ones(999, grad=grad, dtype=torch.bfloat16) for grad in grads]
        optimizer = placement.make_adamw(params, moments="bf16", master_weights=False)
        optimizer.step()
        return take_snapshot(optimizer)[1]

    assert snapshot_last_param(None) == snapshot_last_param(0.5)


@pytest.mark.parametrize("pattern", ["steady", "noisy", "spike"])
def test_int8_update_is_bounded_over_a_wide_dynamic_range(placement, pattern):
    magnitudes = torch.cat([torch.tensor([0, 1e-4]), torch.logspace(0, -7.5229, 30)])
    params = [placement.make_ones(32), placement.make_ones(32)]
    groups = [{"params": params[0], "moments": "int8"}, {"params": params[1]}]
    optimizer = placement.make_adamw(groups, lr=1e-3, eps=1e-15)
    updates = []
    for step in range(3000):
        factor = {"steady": 1, "noisy": torch.randn(32), "spike": 1e3 if step == 100 else 1}
        for param in params:
            param.data.zero_()
            param.grad = (magnitudes * factor[pattern]).to(placement.device)
        optimizer.step()
        updates.append(torch.stack(params).detach())
    quantized, exact = torch.stack(updates).unbind(1)
    assert quantized.abs().max() <= 2e-3
    assert not quantized[:, 0].any()
    if pattern == "steady":
        assert_near(quantized[:, 1].sum(), exact[:, 1].sum(), 0.3)


def test_int8_tracks_tiny_gradients(placement):
    def measure_distance(moments):
        param = placement.make_ones(4096)
        param.grad = torch.linspace(0.5e-12, 1.5e-12, 4096, device=placement.device)
        repeat_step(placement.make_adamw([param], lr=1e-3, eps=1e-15, moments=moments), 300)
        return (1 - param).mean()

    assert_near(measure_distance("int8"), measure_distance("f32"), 0.02)


@pytest.mark.parametrize(
    "options, byte_count",
    [
        ({}, 10),
        ({"master_weights": False}, 8),
        ({"moments": "bf16"}, 6),
        ({"moments": "int8"}, 4.125),
    ],
)
def test_state_bytes_per_bf16_element(options, byte_count):
    param = CPU.make_ones(4096, dtype=torch.bfloat16)
    entry = run_steps(CPU.make_adamw([param], **options), range(1)).state[param]
    assert sum(v.nbytes for v in entry.values() if torch.is_tensor(v)) == byte_count * 4096 + 8
