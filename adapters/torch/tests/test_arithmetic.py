"""Known values and edge cases of the Adam update."""

import math

import pytest
import torch

import fused_adam
from assertions import assert_all_close, assert_state
from placements import CPU, DTYPES, MOMENT_FORMATS
from snapshots import assert_step_rejected, list_to_bits, take_snapshot, to_bits
from support import flush_warnings, run_steps


def test_decay_is_decoupled_in_adamw_only(placement):
    first, second = placement.make_ones(3), placement.make_ones(3)
    adamw = placement.make_adamw([first], weight_decay=0.1)
    adam = fused_adam.Adam([second], lr=0.1, weight_decay=0.1, offload=placement.offload)
    adamw.step()
    adam.step()
    assert_state(adamw, first, p=0.89)
    assert_state(adam, second, m=0.06, v=0.00036)


@pytest.mark.parametrize("grad, p", [(1e-8, 0.95), (1, 0.9)])
def test_one_step(placement, grad, p):
    param, optimizer = placement.make_param_and_adamw(3, grad=grad)
    optimizer.step()
    assert_state(optimizer, param, p, 0.1 * grad, 0.001 * grad**2)


def test_each_tensor_has_a_separate_step_count(placement):
    early, late = placement.make_ones(3), placement.make_ones(3, grad=None)
    optimizer = placement.make_adamw([early, late], weight_decay=0.1)
    optimizer.step()
    optimizer.step()
    assert_all_close(late, 1, rtol=0)
    assert late not in optimizer.state
    late.grad = early.grad
    optimizer.step()
    assert_state(optimizer, late, p=0.89)


def test_per_group_options(placement):
    first, second = placement.make_ones(3), placement.make_ones(3)
    groups = [{"params": first, "weight_decay": 0.1}, {"params": second, "lr": 0.01}]
    optimizer = placement.make_adamw(groups)
    optimizer.step()
    assert_state(optimizer, first, p=0.89)
    assert_state(optimizer, second, p=0.99)


@pytest.mark.parametrize("lr, grad", [(0, 0.5), (0.1, 0)])
@pytest.mark.parametrize("master_weights", [True, False])
@pytest.mark.parametrize("moments", MOMENT_FORMATS)
def test_zero_lr_or_gradient_keeps_the_weights(placement, moments, master_weights, lr, grad):
    params = [param for dtype in DTYPES for param in placement.make_random(dtype)]
    before = list_to_bits(params)
    for param in params:
        param.grad = torch.full_like(param, grad)
    placement.make_adamw(params, lr=lr, moments=moments, master_weights=master_weights).step()
    assert list_to_bits(params) == before


@pytest.mark.parametrize("eps", [0, 1e-30])
def test_update_is_bounded_with_tiny_eps(placement, eps):
    param = placement.make_ones(101)
    param.grad = torch.logspace(-25, 0, 101, device=placement.device)
    optimizer = placement.make_adamw([param], eps=eps)
    for _ in range(100):
        param.data.zero_()
        optimizer.step()
        assert param.abs().max() <= 0.101


INVALID_OPTIONS = [
    ("betas", (1.0, 0.999)),
    ("betas", (0.9, 1.0)),
    ("betas", (math.nan, 0.9)),
    ("lr", -math.inf),
    ("lr", math.nan),
    ("eps", -1e-8),
    ("eps", math.nan),
    ("weight_decay", math.nan),
    ("moments", "f16"),
]


@pytest.mark.parametrize("name, value", INVALID_OPTIONS)
def test_invalid_option_is_rejected_wherever_it_is_set(placement, name, value):
    with pytest.raises(ValueError, match=name):
        placement.make_adamw([placement.make_ones(3)], **{name: value})
    optimizer = placement.train_adamw(1)
    with pytest.raises(ValueError, match=name):
        optimizer.add_param_group({"params": [placement.make_ones(3)], name: value})
    assert len(optimizer.param_groups) == 1
    optimizer.param_groups[0][name] = value
    assert_step_rejected(optimizer, ValueError, name)


@pytest.mark.parametrize(
    "name, value, error",
    [
        ("max_grad_norm", -1, ValueError),
        ("max_grad_norm", math.nan, ValueError),
        ("seed", -1, ValueError),
        ("norm_group", "world", ValueError),
        ("lr", "0.1", TypeError),
        ("betas", 0.9, TypeError),
    ],
)
def test_invalid_argument_is_rejected(name, value, error):
    with pytest.raises(error, match=name):
        fused_adam.AdamW([torch.ones(3)], **{name: value})


def test_per_group_max_grad_norm_is_rejected():
    with pytest.raises(ValueError, match="max_grad_norm spans all groups"):
        fused_adam.AdamW([{"params": [torch.ones(3)], "max_grad_norm": 1.0}])


def test_moment_decays_to_zero_and_torch_keeps_subnormals(placement):
    param, optimizer = placement.make_param_and_adamw(3, grad=1e-3)
    optimizer.step()
    param.grad.zero_()
    for _ in range(2000):
        optimizer.step()
    assert_all_close(optimizer.state[param]["exp_avg"], 0)
    assert (torch.full((1 << 17,), 1e-38) / 4).view(torch.int32).all()


@pytest.mark.parametrize("grad", [math.nan, math.inf, 1e30])
def test_non_finite_element_is_skipped_and_reported(placement, grad):
    param, optimizer = placement.make_param_and_adamw(100)
    optimizer.step()
    tensors = [param, optimizer.state[param]["exp_avg"], optimizer.state[param]["exp_avg_sq"]]
    before = [tensor[7].item() for tensor in tensors]
    param.grad[7] = grad
    with pytest.warns(fused_adam.NonFiniteWarning, match="left 1 element"):
        optimizer.step()
        flush_warnings(optimizer)
    assert [tensor[7].item() for tensor in tensors] == before
    assert_all_close(param[8:], 0.8)


def test_result_is_independent_of_thread_count():
    def run_variant(thread_count):
        torch.set_num_threads(thread_count)
        params = CPU.make_random(torch.bfloat16, [(1 << 20,), (999, 777)])
        optimizer = fused_adam.AdamW(params, max_grad_norm=1, moments="int8")
        return [take_snapshot(run_steps(optimizer, range(2))), to_bits(optimizer.grad_norm)]

    original_count = torch.get_num_threads()
    try:
        assert run_variant(1) == run_variant(2) == run_variant(5)
    finally:
        torch.set_num_threads(original_count)
