"""Clipping, loss scaling and skipped steps."""

import math
import warnings

import pytest
import torch

import mock_driver
from assertions import assert_all_close, assert_optimizers_close, assert_state
from fused_adam import NonFiniteWarning
from placements import CPU
from snapshots import assert_rejected, assert_step_rejected, take_snapshot, to_bits
from support import clone_params, flush_warnings, get_params, run_scaled_step


def test_norm_spans_groups_and_gradients_are_not_modified(placement):
    first, second = placement.make_ones(1, grad=3), placement.make_ones(1, grad=4)
    optimizer = placement.make_adamw([{"params": first}, {"params": second}], max_grad_norm=1)
    optimizer.step()
    assert optimizer.grad_norm == 5
    assert_state(optimizer, first, m=0.06, v=0.00036)
    assert_state(optimizer, second, m=0.08, v=0.00064)
    assert (first.grad, second.grad) == (3, 4)


def test_each_step_returns_a_new_norm_tensor(placement):
    param, optimizer = placement.make_param_and_adamw(1, max_grad_norm=1)
    assert optimizer.grad_norm is None
    norms = []
    for grad in (1, 2, 3):
        param.grad.fill_(grad)
        optimizer.step()
        norms.append(optimizer.grad_norm)
    assert norms == [1, 2, 3]
    optimizer.max_grad_norm = None
    optimizer.step()
    assert optimizer.grad_norm is None
    optimizer.max_grad_norm = -1
    assert_step_rejected(optimizer, ValueError, "max_grad_norm")


def test_f16_gradient_whose_square_overflows_f16(placement):
    param = placement.make_ones(1, grad=300, dtype=torch.float16)
    optimizer = placement.make_adamw([param], max_grad_norm=1)
    optimizer.step()
    assert_all_close(optimizer.state[param]["exp_avg"], 0.1)


def test_non_finite_norm_skips_the_step_and_warns(placement):
    params = [placement.make_ones(5000), placement.make_ones(77)]
    optimizer = placement.make_adamw(params, max_grad_norm=1e9)
    for skip_count, value in enumerate((math.inf, math.nan), 1):
        for param in params:
            param.grad = torch.full_like(param, 0.5)
        params[-1].grad[-1] = value
        with pytest.warns(NonFiniteWarning, match=f"skipped {skip_count} step"):
            optimizer.step()
            assert not optimizer.grad_norm.isfinite()
            flush_warnings(optimizer)
        for param in params:
            assert_state(optimizer, param, 1, 0, 0)
            assert optimizer.state[param]["step"] == 0
    for param in params:
        param.grad = torch.full_like(param, 0.5)
    optimizer.step()
    assert_state(optimizer, params[-1])


def make_scaler(placement):
    scaler = torch.amp.GradScaler(placement.device, init_scale=1024)
    scaler.scale(torch.ones((), device=placement.device))
    return scaler


@pytest.mark.parametrize("max_norm", [None, 1])
@pytest.mark.parametrize("unscale_first", [False, True])
def test_grad_scaler_unscales_once(placement, unscale_first, max_norm):
    param, scaler = placement.make_ones(1, grad=512), make_scaler(placement)
    optimizer = placement.make_adamw([param], max_grad_norm=max_norm)
    if unscale_first:
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    assert_state(optimizer, param)
    assert optimizer.grad_norm == (max_norm and 0.5)


@pytest.mark.parametrize("max_norm", [None, 1])
@pytest.mark.parametrize("unscale_first", [False, True])
def test_overflow_skips_the_step_without_warning(placement, unscale_first, max_norm):
    optimizer = placement.train_adamw(2, max_grad_norm=max_norm)
    before, scaler = take_snapshot(optimizer), make_scaler(placement)
    get_params(optimizer)[-1].grad[-1, -1, -1, -1] = math.inf
    if unscale_first:
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    scaler.update()
    assert take_snapshot(optimizer) == before
    assert scaler.get_scale() == 512


def test_f16_weights_under_grad_scaler(placement):
    param, scaler = placement.make_ones(1, grad=512, dtype=torch.float16), make_scaler(placement)
    optimizer = placement.make_adamw([param], max_grad_norm=1)
    scaler.step(optimizer)
    assert to_bits(param) == to_bits(torch.tensor([0.9], dtype=torch.float16))
    assert_all_close(optimizer.state[param]["exp_avg"], 0.05)


def test_loss_scaling_with_overflows_matches_torch(placement):
    params = placement.make_random(shapes=[(9, 7), (100,)])
    actual = placement.make_adamw(params)
    expected = torch.optim.AdamW(clone_params(params), lr=0.1, weight_decay=0)
    for optimizer in (actual, expected):
        scaler = torch.amp.GradScaler(placement.device, init_scale=2.0**126, growth_interval=3)
        for _ in range(12):
            loss = sum((param - 3).square().sum() for param in get_params(optimizer))
            run_scaled_step(scaler, optimizer, loss)
    assert 0 < actual.state[params[0]]["step"] < 12
    assert_optimizers_close(actual, expected, 5e-6)


@pytest.mark.parametrize("in_hook", [False, True])
def test_retry_after_error_unscales_once(placement, in_hook):
    param, scaler = placement.make_ones(1, grad=512), make_scaler(placement)
    optimizer = placement.make_adamw([param])
    optimizer.param_groups[0]["lr"] = math.nan
    hook = optimizer.register_step_pre_hook(lambda *_: int("lr") if in_hook else None)
    with hook, assert_rejected(optimizer, ValueError, "lr"):
        scaler.step(optimizer)
    assert not {"grad_scale", "found_inf"} & vars(optimizer).keys()
    optimizer.param_groups[0]["lr"] = 0.1
    scaler.step(optimizer)
    assert_state(optimizer, param)


@pytest.mark.parametrize("max_norm, count_per_step", [(1, 1), (None, 3)])
def test_warnings_report_totals_with_backoff_at_the_caller(max_norm, count_per_step):
    param, optimizer = CPU.make_param_and_adamw(3, grad=math.nan, max_grad_norm=max_norm)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for step in range(1100):
            param.grad.fill_(math.nan if step < 20 else 0.5)
            optimizer.step()
    totals = [int(str(warning.message).split()[1]) for warning in caught]
    assert totals == [count_per_step * steps for steps in (1, 2, 4, 8, 16, 20)]
    assert {warning.filename for warning in caught} == {__file__}


def test_only_grad_scaler_skips_suppress_the_warning(placement):
    param, scaler = placement.make_ones(1), make_scaler(placement)
    optimizer = placement.make_adamw([param], max_grad_norm=1)
    with pytest.warns(NonFiniteWarning, match="skipped 1 step") as caught:
        for grad in (math.inf, math.inf, 1e30, 1, 1, 1, 1):
            param.grad.fill_(grad)
            scaler.step(optimizer)
            scaler.update()
            # Reading the count synchronizes, so the GPU's status arrives before the next step.
            step = optimizer.state[param]["step"].item()
    assert (step, [warning.filename for warning in caught]) == (4, [__file__])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_unbounded_loss_scale_growth_does_not_stall_training(placement, dtype):
    if dtype == torch.bfloat16 and placement.device == "cuda" and not mock_driver.IN_USE:
        pytest.skip("GradScaler has no CUDA kernel for bf16 gradients in torch 2.11")
    param = placement.make_ones(16, grad=None, dtype=dtype)
    optimizer = placement.make_adamw([param], lr=1e-4, max_grad_norm=1)
    scaler = torch.amp.GradScaler(placement.device, growth_interval=10)
    step_count = 0
    for _ in range(2000):
        run_scaled_step(scaler, optimizer, 3 * param.float().sum())
        if param.grad.isfinite().all():
            step_count += 1
            assert optimizer.grad_norm == 12
    assert optimizer.state[param]["step"] == step_count
    assert 1900 < step_count < 2000, "the scale never overflowed"
    assert_all_close(param, 1 - step_count * 1e-4, rtol=2**-8)
