"""Option values in the forms that users, schedulers and configuration libraries provide."""

from collections import UserList

import numpy as np
import pytest
import torch

import fused_adam
from assertions import assert_all_close, assert_state
from placements import CPU, MOMENT_FORMATS, OPTIMIZER_CLASSES, Placement
from snapshots import assert_step_rejected, take_snapshot
from support import roundtrip_state, run_steps


def test_classes_subclass_their_torch_counterparts():
    adam, adamw = fused_adam.Adam([CPU.make_ones(1)]), fused_adam.AdamW([CPU.make_ones(1)])
    assert isinstance(adam, torch.optim.Adam)
    assert not isinstance(adam, torch.optim.AdamW)
    assert isinstance(adamw, torch.optim.AdamW)


@pytest.mark.parametrize("cls", OPTIMIZER_CLASSES)
def test_only_the_constructor_rejects_negative_lr(device, cls):
    param, added = Placement(device).make_ones(3), Placement(device).make_ones(3)
    for params, options in [([param], {"lr": -0.1}), ([{"params": param, "lr": -0.1}], {})]:
        with pytest.raises(ValueError, match="lr must be"):
            cls(params, **options)
    optimizer = cls([param], weight_decay=0)
    optimizer.param_groups[0]["lr"] = -8.4e-5
    optimizer.add_param_group({"params": added, "lr": -0.1})
    optimizer.load_state_dict(roundtrip_state(optimizer))
    optimizer.step()
    assert_state(optimizer, param, p=1.000084)
    assert_state(optimizer, added, p=1.1)


@pytest.mark.parametrize("betas", [UserList([0.5, 0.75]), np.array([0.5, 0.75], np.float32)])
@pytest.mark.parametrize("cls", OPTIMIZER_CLASSES)
def test_options_are_saved_as_builtin_types(cls, betas):
    options = {"lr": np.float64(0.25), "betas": betas, "eps": np.array(0.5), "amsgrad": np.True_}
    optimizer = cls([CPU.make_ones(3)], **options)
    optimizer.add_param_group({"params": CPU.make_ones(3), **options})
    optimizer.add_param_group({"params": CPU.make_ones(3)})
    optimizer.param_groups[2].update(options, initial_lr=np.float32(2), epoch=np.int64(3))
    for group in roundtrip_state(run_steps(optimizer, range(1)))["param_groups"]:
        assert [group[key] for key in options] == [0.25, (0.5, 0.75), 0.5, True]
    assert (group["initial_lr"], group["epoch"]) == (2, 3)


@pytest.mark.parametrize(
    "alias, name",
    [(torch.float32, "f32"), (torch.bfloat16, "bf16"), ("bfloat16", "bf16"), (torch.int8, "int8")],
)
def test_moments_may_be_a_dtype(placement, alias, name):
    def run_variant(moments):
        optimizer = placement.train_adamw(1, moments=moments)
        optimizer.param_groups[0]["moments"] = moments
        optimizer.load_state_dict(roundtrip_state(optimizer))
        return take_snapshot(run_steps(optimizer, [1]))

    assert run_variant(alias) == run_variant(name)


def test_f16_moments_are_rejected():
    with pytest.raises(ValueError, match=r"moments must be f32, bf16 or int8, not .float16"):
        CPU.make_adamw([CPU.make_ones(3)], moments=torch.float16)


@pytest.mark.parametrize("target", MOMENT_FORMATS)
@pytest.mark.parametrize("source", MOMENT_FORMATS)
def test_moments_can_change_after_a_step_and_a_load(placement, source, target):
    param, optimizer = placement.make_param_and_adamw(64, moments=source)
    optimizer.step()
    optimizer.load_state_dict(roundtrip_state(optimizer))
    state_dict = optimizer.state_dict()
    optimizer.param_groups[0]["moments"] = target
    optimizer.step()
    entry = optimizer.state[param]
    dtype = {"f32": torch.float32, "bf16": torch.bfloat16, "int8": torch.uint8}[target]
    assert entry.get("exp_avg", entry.get("exp_avg_int8")).dtype == dtype
    assert (entry["step"], state_dict["state"][0]["step"]) == (2, 1)
    assert_all_close(param, 0.8, rtol=0.02)


def test_zero_max_grad_norm_disables_clipping(placement):
    param, optimizer = placement.make_param_and_adamw(64, max_grad_norm=0)
    optimizer.step()
    assert_state(optimizer, param)
    assert optimizer.grad_norm is None
    optimizer.max_grad_norm = -1
    pattern = "max_grad_norm must be above 0, or 0 or None not to clip"
    assert_step_rejected(optimizer, ValueError, pattern)
