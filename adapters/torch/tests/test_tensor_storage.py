"""Tensors whose storage does not hold their values: lazy negations and shrunken storages."""

import sys

import pytest
import torch

import fused_adam
from assertions import assert_all_close, assert_state
from fused_adam import ops
from fused_adam._utils import devices
from placements import CPU, Placement
from snapshots import take_snapshot, to_bits
from support import get_params, run_steps, set_grads

STATE_KEYS = ["step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "remainder_bf16"]


@pytest.fixture(autouse=True, params=["native", "python"])
def _select_checks(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(devices, "HAS_INSPECTOR", False)
    elif sys.platform == "linux":
        assert devices.HAS_INSPECTOR, "every step would take the slow path"


def make_neg_view(tensor):
    """Returns a view with the values of `tensor`, whose storage holds their negations."""
    return tensor.detach().neg()._neg_view()


def shrink_storage(tensor, length):
    """Moves `tensor` to offset 2 of a new storage, and resizes that to `length` elements."""
    tensor.data = tensor.new_zeros(2 + tensor.numel())[2:].view(tensor.shape)
    tensor.untyped_storage().resize_(length * tensor.element_size())


def make_warm_optimizer(placement, **options):
    params = [placement.make_ones(4, dtype=torch.bfloat16) for _ in range(2)]
    return run_steps(placement.make_adamw(params, amsgrad=True, **options), range(2))


@pytest.mark.parametrize("key", ["gradient", *STATE_KEYS])
def test_lazily_negated_gradient_or_state(placement, key):
    optimizer = make_warm_optimizer(placement)
    param = get_params(optimizer)[1]
    set_grads(get_params(optimizer), 2)
    if key == "gradient":
        param.grad = make_neg_view(param.grad)
    else:
        optimizer.state[param][key] = make_neg_view(optimizer.state[param][key])
    optimizer.step()
    assert take_snapshot(optimizer) == take_snapshot(run_steps(make_warm_optimizer(placement), [2]))


def test_lazily_negated_scalars(placement):
    param = placement.make_ones(3, grad=2)
    scalars = (torch.tensor(value, device=placement.device) for value in (0.1, 4.0, 0.0))
    lr, scale, found_inf = map(make_neg_view, scalars)
    optimizer = placement.make_adamw([param], lr=lr)
    optimizer.grad_scale, optimizer.found_inf = scale, found_inf
    optimizer.step()
    assert_state(optimizer, param)


def test_lazy_clone_is_not_modified(placement):
    param = CPU.make_ones(3)
    optimizer = placement.make_adamw([param])
    optimizer.step()
    weight, moment = param.detach()._lazy_clone(), optimizer.state[param]["exp_avg"]._lazy_clone()
    optimizer.step()
    assert_all_close(weight, 0.9)
    assert_all_close(moment, 0.05)


@pytest.mark.parametrize("length", [0, 2])
@pytest.mark.parametrize("key", ["weight", "gradient", *STATE_KEYS, "exp_avg_int8"])
def test_undersized_storage_is_rejected(placement, key, length):
    optimizer = make_warm_optimizer(placement, moments="int8" if "int8" in key else "f32")
    first, param = get_params(optimizer)
    before = take_snapshot(optimizer, [first])
    tensors = {"weight": param, "gradient": param.grad} | optimizer.state[param]
    shrink_storage(tensors[key], length)
    with pytest.raises(ValueError, match=f"parameter 1 .*{key} has a storage of .* restore"):
        optimizer.step()
    assert take_snapshot(optimizer, [first]) == before
    if key not in ("weight", "gradient"):
        with pytest.raises(ValueError, match=f"{key}.* has a storage of .* but needs"):
            optimizer.load_state_dict(optimizer.state_dict())


@pytest.mark.parametrize("name", ["grad_scale", "found_inf"])
def test_scalar_with_empty_storage_is_rejected(placement, name):
    optimizer = make_warm_optimizer(placement)
    setattr(optimizer, name, torch.ones((), device=placement.device))
    shrink_storage(getattr(optimizer, name), 0)
    with pytest.raises(ValueError, match=f"{name} has a storage of .* but needs"):
        optimizer.step()


@pytest.mark.parametrize("fault", ["lazy negation", "storage of"])
@pytest.mark.parametrize("name", ["weight", "gradient", "exp_avg", "exp_avg_sq", "copy"])
def test_operators_validate_each_operand(device, name, fault):
    values = {"weight": 1.0, "gradient": 0.5, "exp_avg": 0.0, "exp_avg_sq": 0.0}
    operands = {key: torch.full((4,), value, device=device) for key, value in values.items()}
    operands["copy"] = operands["weight"].half()
    if fault == "storage of":
        shrink_storage(operands[name], 5)
    else:
        operands[name] = make_neg_view(operands[name])
    ops.create_adam(0)
    arguments = 0, 1, 0.1, 0.9, 0.999, 1e-8, 0, True, *operands.values()
    if (name, fault) == ("gradient", "lazy negation"):
        ops.adam_update_copy(*arguments)
        assert_all_close(operands["weight"], 0.9)
        return
    before = [to_bits(tensor) for key, tensor in operands.items() if key != name]
    with pytest.raises(ValueError, match=f"{name} .*{fault}"):
        ops.adam_update_copy(*arguments)
    assert [to_bits(tensor) for key, tensor in operands.items() if key != name] == before


def test_lazily_negated_weight_is_rejected_in_a_warm_step(device):
    param = Placement(device).make_ones(3)
    optimizer = run_steps(fused_adam.DeepSpeedCPUAdam([param]), range(1))
    param.data = make_neg_view(param)
    with pytest.raises(ValueError, match=r"weight is a lazy negation.* clone"):
        optimizer.step()
