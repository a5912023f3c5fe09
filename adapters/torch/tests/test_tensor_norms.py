"""Per-tensor gradient norms, and parameter names in warnings."""

import math

import pytest
import torch

import fused_adam
from assertions import assert_all_close, assert_no_sync, assert_optimizers_close, assert_state
from fused_adam import NonFiniteWarning
from placements import CPU, GPU, OPTIMIZER_CLASSES, Placement
from snapshots import take_snapshot
from support import clone_params, flush_warnings, run_steps, set_grads


def test_matches_torch_clip_of_each_parameter(placement):
    params = placement.make_random()
    reference_params = clone_params(param.cpu() for param in params)
    groups = [{"params": params[:2]}, {"params": params[2:]}]
    optimizer = fused_adam.AdamW(groups, max_tensor_norm=2, offload=placement.offload)
    reference = torch.optim.AdamW(reference_params)
    for step in range(4):
        run_steps(optimizer, [step])
        set_grads(reference_params, step)
        norms = [torch.nn.utils.clip_grad_norm_(param, 2) for param in reference_params]
        reference.step()
        torch.testing.assert_close(optimizer.grad_norms.cpu(), torch.stack(norms))
    assert_optimizers_close(optimizer, reference, 2e-6)
    assert optimizer.grad_norm is None


def test_bitwise_identical_to_cpu(placement):
    options = {"dtype": torch.bfloat16, "max_tensor_norm": 1, "max_grad_norm": 40}
    actual, expected = placement.train_adamw(3, **options), CPU.train_adamw(3, **options)
    assert take_snapshot(actual) == take_snapshot(expected)
    assert actual.grad_norms.tolist() == expected.grad_norms.tolist()


@pytest.mark.parametrize("cls", OPTIMIZER_CLASSES)
def test_infinite_max_norm_only_measures(cls, device):
    params = [CPU.make_ones(4), CPU.make_ones(1, grad=None), Placement(device).make_ones(16)]
    optimizer = cls(params, lr=0.1, weight_decay=0, max_tensor_norm=math.inf)
    optimizer.step()
    assert optimizer.grad_norms.tolist() == [1, 0, 2]
    assert_state(optimizer, params[2])
    optimizer.max_tensor_norm = 0
    optimizer.step()
    assert optimizer.grad_norms is None


def test_non_finite_parameter_is_skipped(placement):
    finite, non_finite = placement.make_ones(4), placement.make_ones(3, grad=math.nan)
    optimizer = placement.make_adamw([finite, non_finite], max_tensor_norm=5)
    with pytest.warns(NonFiniteWarning, match="left 3 element.*in parameter 1 of group 0$"):
        optimizer.step()
        assert optimizer.grad_norms.tolist() == [1, math.inf]
        flush_warnings(optimizer)
    assert_state(optimizer, finite)
    assert_all_close(non_finite, 1)
    assert optimizer.state[non_finite]["step"] == 0


@pytest.mark.parametrize("max_norm", [None, 1])
def test_warning_names_the_parameters(placement, max_norm):
    grads = 0.5, math.inf, 0.5, 0.5, math.inf
    named_params = [(f"w{i}", placement.make_ones(2, grad=grad)) for i, grad in enumerate(grads)]
    groups = [{"params": named_params[:3]}, {"params": named_params[3:]}]
    optimizer = placement.make_adamw(groups, max_grad_norm=max_norm)
    with pytest.warns(NonFiniteWarning, match="last in parameter `w1`, parameter `w4`$"):
        # A GPU reports the warning at a later step.
        for _ in range(3):
            optimizer.step()
            named_params[0][1].cpu()


@pytest.mark.gpu
def test_does_not_synchronize():
    optimizer = GPU.make_adamw([GPU.make_ones(4), GPU.make_ones(16)], max_tensor_norm=1)
    optimizer.step()
    with assert_no_sync():
        optimizer.step()
    assert optimizer.grad_norms.tolist() == [1, 2]


@pytest.mark.parametrize("max_norm", [-1, math.nan])
def test_invalid_max_tensor_norm_is_rejected(max_norm):
    with pytest.raises(ValueError, match="max_tensor_norm must be above 0"):
        CPU.make_adamw([CPU.make_ones(1)], max_tensor_norm=max_norm)
