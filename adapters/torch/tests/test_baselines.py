"""Compares weights and moments with torch's and DeepSpeed's optimizers, over random options."""

import inspect
import random

import pytest
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.ops import adam as deepspeed

import fused_adam
from assertions import assert_near, assert_optimizers_close
from placements import Placement
from support import clone_params, get_params, run_steps, set_grads

# Large enough that no tensor's largest magnitude is the small result of a cancellation.
SHAPES = [(17, 3), (0,), (33, 70), (2, 3, 4, 5), (4099,)]


def sample_options(rng):
    return {
        "lr": 10 ** rng.uniform(-4, -1.5),
        "betas": (rng.choice([0.0, 0.5, 0.9, 0.95]), rng.choice([0.9, 0.95, 0.999])),
        "eps": 10 ** rng.uniform(-8, -3),
        "weight_decay": rng.choice([0, 0.01, 0.3]),
    }


def make_groups(params, group_options):
    return [{"params": params[:2]}, {"params": params[2:], **group_options}]


@pytest.mark.parametrize("seed", range(40))
def test_matches_torch(placement, seed):
    rng = random.Random(seed)
    name, max_norm = rng.choice(["Adam", "AdamW"]), rng.choice([None, 0.5, 1e6])
    options, group_options = (
        sample_options(rng) | {key: rng.random() < 0.4 for key in ("amsgrad", "maximize")}
        for _ in range(2)
    )
    params = placement.make_random(shapes=SHAPES)
    cls, groups = getattr(fused_adam, name), make_groups(params, group_options)
    actual = cls(groups, **options, max_grad_norm=max_norm, offload=placement.offload)
    reference_groups = make_groups(clone_params(params), group_options)
    expected = getattr(torch.optim, name)(reference_groups, **options)

    for step in range(12):
        skipped_index = rng.randrange(2 * len(params))
        for optimizer in (actual, expected):
            set_grads(get_params(optimizer), step)
            if skipped_index < len(params):
                get_params(optimizer)[skipped_index].grad = None
        actual.step()
        if max_norm is not None:
            norm = torch.nn.utils.clip_grad_norm_(get_params(expected), max_norm)
            assert_near(actual.grad_norm, norm)
        expected.step()
    assert_optimizers_close(actual, expected, 5e-6)


@pytest.mark.parametrize("seed", range(15))
@pytest.mark.parametrize(
    "name, mode", [("DeepSpeedCPUAdam", "adamw_mode"), ("FusedAdam", "adam_w_mode")]
)
def test_follows_deepspeed(device, name, mode, seed):
    rng = random.Random(seed)
    options = sample_options(rng) | {key: rng.random() < 0.5 for key in (mode, "bias_correction")}
    shapes = [shape for shape in SHAPES if 0 not in shape]
    # DeepSpeed builds FusedAdam for one kind of device, which on the mock driver is the CPU.
    reference_device = get_accelerator().device_name() if name == "FusedAdam" else "cpu"
    params = Placement(device).make_random(shapes=shapes)
    reference_params = Placement(reference_device).make_random(shapes=shapes)
    group_options = sample_options(rng)
    actual = getattr(fused_adam, name)(make_groups(params, group_options), **options)
    expected = getattr(deepspeed, name)(make_groups(reference_params, group_options), **options)
    # DeepSpeed takes 1 - beta2 in f32, which at 0.999 is off by 1.3e-5.
    assert_optimizers_close(run_steps(actual, range(12)), run_steps(expected, range(12)), 3e-5)


@pytest.mark.parametrize(
    "baseline",
    [torch.optim.Adam, torch.optim.AdamW, deepspeed.FusedAdam, deepspeed.DeepSpeedCPUAdam],
)
def test_signature_extends_the_baseline(baseline):
    def get_arguments(cls):
        return [(a.name, a.kind, a.default) for a in inspect.signature(cls).parameters.values()]

    actual = get_arguments(getattr(fused_adam, baseline.__name__))
    expected = get_arguments(baseline)
    assert actual[: len(expected)] == expected
    assert {kind for _, kind, _ in actual[len(expected) :]} == {inspect.Parameter.KEYWORD_ONLY}
    assert issubclass(getattr(fused_adam, baseline.__name__), torch.optim.Optimizer)
