"""Tensor sizes, views and layouts, and the tensors that are rejected."""

import itertools

import pytest
import torch
from torch import Tensor
from torch.nn import Parameter

import fused_adam
import mock_driver
from assertions import assert_all_close, assert_optimizers_close, assert_state
from placements import CPU, DTYPES, MOMENT_FORMATS
from snapshots import assert_step_rejected, take_snapshot
from support import clone_params, run_steps, set_grads


@pytest.mark.parametrize("lengths", [[1, 1, 0, 1, 0], [0]])
def test_empty_tensors_among_others(placement, lengths):
    params = [placement.make_ones(length) for length in lengths]
    optimizer = placement.make_adamw(params)
    optimizer.step()
    for param in params:
        assert_state(optimizer, param)
        assert optimizer.state[param]["step"] == 1


def test_no_gradients_at_all(placement):
    optimizer = placement.make_adamw([placement.make_ones(3, grad=None)], max_grad_norm=1)
    optimizer.step()
    assert not optimizer.state
    assert optimizer.grad_norm == 0


@pytest.mark.parametrize("moments", MOMENT_FORMATS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_unaligned_views_match_aligned_tensors(placement, dtype, moments):
    lengths = [*range(131), 2047, 2048, 2049, 65535, 65537]
    aligned = CPU.make_random(dtype, [(length,) for length in lengths])
    starts = list(itertools.accumulate((length + 1 for length in lengths), initial=1))
    assert {start % 8 for start in starts} == set(range(8))
    weights, grads = torch.full((2, starts[-1]), 7, dtype=dtype, device=placement.device)
    set_grads(aligned, 0)
    views = []
    for start, param in zip(starts, aligned, strict=False):
        span = slice(start, start + len(param))
        views.append(Parameter(weights[span].copy_(param.detach())))
        views[-1].grad = grads[span].copy_(param.grad)

    actual = placement.make_adamw(views, moments=moments)
    expected = CPU.make_adamw(aligned, moments=moments)
    for optimizer in (actual, actual, expected, expected):
        optimizer.step()
    assert take_snapshot(actual) == take_snapshot(expected)
    assert_all_close(weights[[start - 1 for start in starts]], 7)


def test_overlap_is_rejected_but_adjacent_views_are_accepted(placement):
    buffer = torch.ones(16, device=placement.device)

    def make_view(start, end):
        param = Parameter(buffer[start:end])
        param.grad = torch.full_like(param, 0.5)
        return param

    optimizer = placement.make_adamw([make_view(0, 8), make_view(4, 12)])
    pattern = r"parameter \d of group 0: .* overlaps .* parameter \d"
    assert_step_rejected(optimizer, ValueError, pattern)

    first, second = make_view(0, 8), make_view(8, 16)
    optimizer = placement.make_adamw([first, second])
    first.grad, original_grad = buffer[8:], first.grad
    assert_step_rejected(optimizer, ValueError, "overlaps")
    first.grad = original_grad
    optimizer.step()
    assert_all_close(buffer, 0.9)


def test_duplicate_tensor_is_rejected(placement):
    with pytest.warns(UserWarning, match="duplicate"):
        optimizer = placement.make_adamw([placement.make_ones(4)] * 2)
    assert_step_rejected(optimizer, ValueError, "overlaps")


def make_param(weight):
    param = Parameter(weight)
    param.grad = weight.clone()
    return param


def make_sparse_grad_param(device):
    param = Parameter(torch.ones(4, device=device))
    param.grad = torch.ones(4, device=device).to_sparse()
    return param


def make_short_grad_param(device):
    param = make_param(torch.ones(4, device=device))
    param.grad.data = torch.ones(3, device=device)
    return param


def make_freed_param(device):
    param = make_param(torch.ones(4, device=device))
    param.untyped_storage().resize_(0)
    return param


def make_wrapper_param(device):
    class Wrapper(Tensor):
        @classmethod
        def __torch_dispatch__(cls, *_, **__):
            raise NotImplementedError

    grad = torch.ones(4, device=device)
    param = Tensor._make_wrapper_subclass(Wrapper, (4,), device=grad.device, requires_grad=True)
    param.grad = grad
    return param


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize(
    "factory, error, pattern",
    [
        (lambda d: make_param(torch.ones(4, device=d).double()), TypeError, "float64"),
        (lambda d: make_param(torch.ones(4, device=d).cfloat()), TypeError, "complex64"),
        (lambda d: make_param(torch.ones(4, device=d).to_sparse()), TypeError, "weight is sparse"),
        (make_sparse_grad_param, TypeError, "gradient is sparse"),
        (make_short_grad_param, ValueError, r"gradient has shape \(3,\), not \(4,\)"),
        (lambda d: make_param(torch.ones(4, device="meta")), ValueError, "on meta"),
        (lambda d: make_param(torch.ones(8, device=d)[::2]), ValueError, r"strides \(2,"),
        (lambda d: make_param(torch.ones(1, device=d).expand(4)), ValueError, r"strides \(0,"),
        (make_freed_param, ValueError, "storage of 0 bytes"),
        (make_wrapper_param, TypeError, "is a Wrapper"),
    ],
)
def test_invalid_last_tensor_is_named_and_changes_nothing(placement, factory, error, pattern, warm):
    if "sparse" in pattern:
        mock_driver.skip_if_unsupported("sparse tensors", placement.device)
    valid_params = [placement.make_ones(4) for _ in range(99)]
    # AdamW would fall back to torch's step for these.
    needs_fallback = pattern in ("float64", "complex64", r"strides \(2,", "is a Wrapper")
    cls = fused_adam.FusedAdam if needs_fallback else fused_adam.AdamW
    named_params = [(f"layer{index}", param) for index, param in enumerate(valid_params)]
    optimizer = cls(named_params, offload=placement.offload)
    if warm:
        optimizer.step()
    optimizer.add_param_group({"params": [("head", factory(placement.device))]})
    assert_step_rejected(optimizer, error, f"parameter `head`: .*{pattern}", valid_params)
    assert len(optimizer.state) == (99 if warm else 0)


@pytest.mark.parametrize("weight_order", [(0, 1, 2, 3), (0, 2, 3, 1), (3, 1, 0, 2)])
@pytest.mark.parametrize("grad_order", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_any_dense_layout(placement, weight_order, grad_order):
    def make_permuted(order):
        return torch.empty_permuted((2, 3, 4, 5), order, device=placement.device).normal_()

    param = Parameter(make_permuted(weight_order))
    [reference_param] = clone_params([param.contiguous()])
    actual = placement.make_adamw([param])
    expected = torch.optim.AdamW([reference_param], lr=0.1, weight_decay=0)
    for _ in range(3):
        param.grad = reference_param.grad = make_permuted(grad_order)
        actual.step()
        expected.step()
    assert_optimizers_close(actual, expected)


def test_expanded_gradient(placement):
    param = placement.make_ones(4, 3)
    param.grad = torch.tensor(0.5, device=placement.device).expand(4, 3)
    optimizer = placement.make_adamw([param])
    optimizer.step()
    assert_state(optimizer, param)


def test_lazily_negated_gradient(placement):
    param = placement.make_ones()
    optimizer = placement.make_adamw([param])
    optimizer.step()
    param.grad = torch.tensor(0.5j, device=placement.device).conj().imag
    assert param.grad.is_neg()
    optimizer.step()
    assert_all_close(optimizer.state[param]["exp_avg"], -0.005)


def test_gradient_in_a_new_buffer(placement):
    param, optimizer = placement.make_param_and_adamw(5)
    optimizer.step()
    old_grad, param.grad = param.grad, torch.full_like(param, -0.5)
    optimizer.step()
    assert_all_close(optimizer.state[param]["exp_avg"], -0.005)
    assert_all_close(old_grad, 0.5)


def test_gradient_of_another_dtype(placement):
    param = placement.make_ones(5, grad=None)
    param.grad_dtype = torch.bfloat16
    param.grad = torch.full_like(param, 0.5, dtype=torch.bfloat16)
    optimizer = placement.make_adamw([param])
    optimizer.step()
    assert_state(optimizer, param)


def test_parameter_subclass(placement):
    class Tagged(Parameter):
        pass

    subclassed = Tagged(torch.ones(3, device=placement.device))
    tagged = placement.make_adamw([placement.make_ones(3), subclassed])
    reference = placement.make_adamw([placement.make_ones(3), placement.make_ones(3)])
    actual = take_snapshot(run_steps(tagged, range(3)))
    assert actual == take_snapshot(run_steps(reference, range(3)))
