"""`fused_adam.clip_grad_norm_`."""

import math
from types import SimpleNamespace

import pytest
import torch

import fused_adam
from assertions import assert_all_close, assert_no_sync, assert_optimizers_close, assert_state
from fused_adam import NonFiniteWarning, clip_grad_norm_
from placements import CPU, GPU, Placement
from snapshots import assert_step_rejected, to_bits
from support import clone_params, set_grads


def test_matches_torch_without_modifying_gradients(placement):
    params = placement.make_random()
    reference_params = clone_params(param.cpu() for param in params)
    optimizer = fused_adam.AdamW(params, offload=placement.offload)
    reference = torch.optim.AdamW(reference_params)
    for step, max_norm in enumerate([1, 1000, 3, math.inf]):
        set_grads(params, step)
        set_grads(reference_params, step)
        before = [(to_bits(param.grad), param.grad._version) for param in params]
        norm = clip_grad_norm_(optimizer, max_norm)
        expected = torch.nn.utils.clip_grad_norm_(reference_params, max_norm)
        torch.testing.assert_close(norm.cpu(), expected)
        optimizer.step()
        reference.step()
        assert [(to_bits(param.grad), param.grad._version) for param in params] == before
    assert_optimizers_close(optimizer, reference, 2e-6)


def test_spans_other_optimizers_and_wrappers():
    param, matrix = CPU.make_ones(4, grad=1), CPU.make_ones(2, 2, grad=1)
    f64_param = CPU.make_ones(4, grad=None, dtype=torch.float64)
    f64_param.grad = torch.ones(8, dtype=torch.float64)[::2]
    sparse = CPU.make_ones(4, grad=None)
    sparse.grad = torch.ones(4).to_sparse()
    optimizer = CPU.make_adamw([param])
    wrapped = SimpleNamespace(optimizer=optimizer)
    others = [torch.optim.Muon([matrix]), torch.optim.SGD([f64_param, sparse])]
    assert clip_grad_norm_([wrapped, optimizer, *others], 2) == 4
    assert_all_close(param.grad, 1)
    for other_param in (matrix, f64_param, sparse):
        assert_all_close(other_param.grad.to_dense(), 0.5)
    optimizer.step()
    assert_state(optimizer, param)


def test_clip_factor_is_cleared_by_step_and_zero_grad():
    param, optimizer = CPU.make_param_and_adamw(4, betas=(0, 0.999))
    for clear in (optimizer.step, optimizer.zero_grad):
        clip_grad_norm_(optimizer, 0.1)
        clear()
        param.grad = torch.full((4,), 0.5)
        optimizer.step()
        assert_all_close(optimizer.state[param]["exp_avg"], 0.5)


def test_smaller_of_two_clip_factors_applies():
    for max_norms in [(1, math.inf), (9, 1)]:
        param, optimizer = CPU.make_param_and_adamw(4, grad=10)
        assert [clip_grad_norm_(optimizer, max_norm) for max_norm in max_norms] == [20, 20]
        optimizer.step()
        assert_state(optimizer, param)


def test_clip_does_not_apply_to_later_gradients():
    param, optimizer = CPU.make_param_and_adamw(4, grad=1e6)
    clip_grad_norm_(optimizer, 1)
    param.grad = torch.full((4,), 1e3)
    assert_step_rejected(optimizer, RuntimeError, "replaced after clip_grad_norm_")
    clip_grad_norm_(optimizer, 1)
    param.grad.fill_(0.5)
    clip_grad_norm_(optimizer, 9)
    optimizer.step()
    assert_state(optimizer, param)


@pytest.mark.gpu
def test_clip_and_step_must_be_captured_together():
    param, optimizer = GPU.make_param_and_adamw(4, betas=(0, 0.999))
    clip_grad_norm_(optimizer, 1)
    optimizer.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        clip_grad_norm_(optimizer, 1)
        optimizer.step()
    for grad, clipped in [(10, 0.5), (0.1, 0.1)]:
        param.grad.fill_(grad)
        graph.replay()
        assert_all_close(optimizer.state[param]["exp_avg"], clipped)

    clip_grad_norm_(optimizer, 1)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        with pytest.raises(RuntimeError, match="capture it with the step"):
            optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        optimizer.step()
    with pytest.raises(RuntimeError, match="capture it with the step"):
        clip_grad_norm_(optimizer, 1)


def test_warning_names_the_optimizer():
    first = CPU.make_adamw([CPU.make_ones(1)])
    second = CPU.make_adamw([CPU.make_ones(1, grad=math.inf)])
    clip_grad_norm_([first, second], 1)
    with pytest.warns(NonFiniteWarning, match="in parameter 0 of group 0 of optimizer 1$"):
        second.step()


def test_non_finite_norm_skips_the_step_and_names_the_parameter(placement):
    finite, non_finite = placement.make_ones(2), placement.make_ones(2, grad=math.nan)
    optimizer = placement.make_adamw([("good", finite), ("bad", non_finite)])
    with pytest.warns(NonFiniteWarning, match="skipped . step.*in parameter `bad`$"):
        for _ in range(4):
            assert clip_grad_norm_(optimizer, math.inf) == math.inf
            optimizer.step()
    assert_all_close(finite, 1)


def test_with_grad_scaler(device):
    param = Placement(device).make_ones(4, grad=None)
    optimizer, scaler = CPU.make_adamw([param]), torch.amp.GradScaler(device)
    scaler.scale(param.sum()).backward()
    scaler.unscale_(optimizer)
    assert clip_grad_norm_(optimizer, 1) == 2
    scaler.step(optimizer)
    assert_all_close(optimizer.state[param]["exp_avg"], 0.05, 2e-6)


@pytest.mark.gpu
def test_does_not_synchronize():
    params = [GPU.make_ones(4, grad=1), GPU.make_ones(12, grad=1)]
    optimizers = [GPU.make_adamw(params[:1]), torch.optim.SGD(params[1:])]
    clip_grad_norm_(optimizers, math.inf)
    optimizers[0].step()
    with assert_no_sync():
        norm = clip_grad_norm_(optimizers, 2)
        optimizers[0].step()
    assert norm == 4
    assert_all_close(params[1].grad, 0.5)


def test_invalid_arguments_are_rejected():
    param, optimizer = CPU.make_param_and_adamw(2)
    for argument in ([param], param):
        with pytest.raises(TypeError, match="optimizers, not their parameters"):
            clip_grad_norm_(argument, 1)
    with pytest.raises(ValueError, match="no optimizer"):
        clip_grad_norm_([], 1)
    with pytest.raises(ValueError, match="clipped twice"):
        clip_grad_norm_([optimizer, torch.optim.SGD([param])], 1)
    with pytest.raises(ValueError, match="max_norm must be above 0"):
        clip_grad_norm_(optimizer, -1)
