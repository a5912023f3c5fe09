"""Saving and loading the state of fused_adam, torch and DeepSpeed optimizers."""

from functools import partial
from itertools import permutations
from pathlib import Path

import pytest
import torch
from deepspeed.ops import adam as deepspeed
from torch.nn import Parameter

import fused_adam
from assertions import assert_near, assert_optimizers_close
from placements import CPU, DTYPES, GPU, MOMENT_FORMATS, Placement
from snapshots import assert_rejected, list_to_bits, take_snapshot, to_bits
from support import clone_params, get_params, read_moment, roundtrip_state, run_steps

FIXTURE_DIRECTORY = Path(__file__).parent
SHAPES = [(17, 3), (100,), (33, 70)]


@pytest.mark.parametrize("master_weights", [True, False])
@pytest.mark.parametrize("moments", MOMENT_FORMATS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_resumed_run_is_bitwise_identical(placement, dtype, moments, master_weights):
    options = {"moments": moments, "master_weights": master_weights, "max_grad_norm": 1}
    uninterrupted = CPU.train_adamw(10, dtype, lr=0.01, amsgrad=True, **options)
    params = clone_params(param.to(placement.device) for param in get_params(uninterrupted))
    resumed = placement.make_adamw(params, **options)
    resumed.load_state_dict(roundtrip_state(uninterrupted))
    assert take_snapshot(resumed) == take_snapshot(uninterrupted)
    actual = take_snapshot(run_steps(resumed, range(10, 20)))
    assert actual == take_snapshot(run_steps(uninterrupted, range(10, 20)))


def test_moments_are_not_cast_to_the_weight_dtype(placement):
    param = placement.make_ones(3, dtype=torch.bfloat16)
    optimizer = run_steps(placement.make_adamw([param]), range(1))
    before = to_bits(optimizer.state[param]["exp_avg"].fill_(1 + 2**-20))
    optimizer.load_state_dict(roundtrip_state(optimizer))
    assert to_bits(optimizer.state[param]["exp_avg"]) == before


@pytest.mark.parametrize("step_count", [2**24, 2**24 + 1, 2**40 + 1])
def test_large_step_count_is_exact(step_count):
    param = CPU.make_ones(3)
    optimizer = run_steps(CPU.make_adamw([param]), range(1))
    optimizer.state[param]["step"].fill_(step_count)
    optimizer.load_state_dict(roundtrip_state(optimizer))
    assert optimizer.state[param]["step"].item() == step_count


def transfer_state(writer_cls, reader_cls, params):
    """Runs five steps in `writer_cls`, then five in a `reader_cls` built with default options."""
    writer = writer_cls(clone_params(params), lr=0.01, betas=(0.8, 0.9), weight_decay=0.1)
    run_steps(writer, range(5))
    reader = reader_cls(clone_params(get_params(writer)))
    reader.load_state_dict(roundtrip_state(writer))
    return run_steps(reader, range(5, 10))


@pytest.mark.parametrize("flags", [{}, {"foreach": True}, {"fused": True}, {"amsgrad": True}])
@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_to_and_from_torch(device, name, flags):
    make_fused = partial(getattr(fused_adam, name), **flags)
    make_torch = partial(getattr(torch.optim, name), **flags)

    params = Placement(device).make_random(shapes=SHAPES)
    expected = transfer_state(make_torch, make_torch, params)
    assert_optimizers_close(transfer_state(make_torch, make_fused, params), expected)
    assert_optimizers_close(transfer_state(make_fused, make_torch, params), expected)


@pytest.mark.parametrize("name", ["DeepSpeedCPUAdam", "FusedAdam"])
def test_to_and_from_deepspeed(name):
    on_gpu = name == "FusedAdam" and torch.cuda.is_available()
    params = (GPU if on_gpu else CPU).make_random(shapes=SHAPES)
    fused_cls, deepspeed_cls = getattr(fused_adam, name), getattr(deepspeed, name)
    expected = transfer_state(torch.optim.AdamW, torch.optim.AdamW, params)
    pairs = [
        (deepspeed_cls, fused_cls),
        (fused_cls, deepspeed_cls),
        (deepspeed_cls, fused_adam.AdamW),
        (fused_cls, torch.optim.AdamW),
    ]
    for writer_cls, reader_cls in [*pairs, (torch.optim.AdamW, fused_cls)]:
        assert_optimizers_close(transfer_state(writer_cls, reader_cls, params), expected, 3e-6)


@pytest.mark.parametrize(
    "writer_cls, reader_cls",
    [
        (torch.optim.AdamW, fused_adam.AdamW),
        (fused_adam.AdamW, fused_adam.AdamW),
        (fused_adam.FusedAdam, fused_adam.FusedAdam),
        (deepspeed.DeepSpeedCPUAdam, fused_adam.DeepSpeedCPUAdam),
    ],
)
def test_user_step_key_in_a_group_is_kept_and_ignored(writer_cls, reader_cls):
    params = CPU.make_random(shapes=SHAPES)
    writer = run_steps(writer_cls([{"params": params, "step": 50}]), range(1))
    params[0].grad = None
    writer.step()
    reader = reader_cls(params)
    reader.load_state_dict(roundtrip_state(writer))
    assert [reader.state[param]["step"] for param in params] == [1, 2, 2]
    assert reader.param_groups[0]["step"] == 50


def test_step_counts_survive_a_round_trip_through_deepspeed():
    params = (GPU if torch.cuda.is_available() else CPU).make_random(shapes=SHAPES)
    optimizer = run_steps(fused_adam.FusedAdam(params), range(2))
    baseline = deepspeed.FusedAdam(params)
    baseline.load_state_dict(roundtrip_state(optimizer))
    optimizer.load_state_dict(roundtrip_state(run_steps(baseline, range(3))))
    assert [optimizer.state[param]["step"] for param in params] == [5, 5, 5]


def test_group_moment_format_is_saved_but_not_loaded():
    writer = run_steps(CPU.make_adamw([{"params": CPU.make_ones(3), "moments": "int8"}]), range(1))
    assert roundtrip_state(writer)["param_groups"][0].keys() == writer.param_groups[0].keys()
    for group_options, dtype in [({}, torch.float32), ({"moments": "bf16"}, torch.bfloat16)]:
        param = CPU.make_ones(3)
        reader = CPU.make_adamw([{"params": param, **group_options}])
        reader.load_state_dict(roundtrip_state(writer))
        assert run_steps(reader, range(1)).state[param]["exp_avg"].dtype == dtype


def test_keys_match_torch():
    actual = run_steps(fused_adam.AdamW(CPU.make_random()), range(1)).state_dict()
    expected = run_steps(torch.optim.AdamW(CPU.make_random()), range(1)).state_dict()
    assert actual["param_groups"] == expected["param_groups"]
    assert actual.keys() == expected.keys()
    assert actual["state"][0].keys() == expected["state"][0].keys()
    assert to_bits(actual["state"][0]["step"]) == to_bits(expected["state"][0]["step"])


@pytest.mark.parametrize(
    "writer_cls, reader_cls",
    [
        (fused_adam.AdamW, torch.optim.AdamW),
        (fused_adam.DeepSpeedCPUAdam, deepspeed.DeepSpeedCPUAdam),
        (fused_adam.FusedAdam, deepspeed.FusedAdam),
    ],
)
def test_other_optimizers_reject_int8_state(writer_cls, reader_cls):
    writer = writer_cls(CPU.make_random(shapes=SHAPES), moments="int8")
    state = roundtrip_state(run_steps(writer, range(2)))
    reader = reader_cls(CPU.make_random(shapes=SHAPES))
    with pytest.raises(KeyError, match="exp_avg"):
        reader.load_state_dict(state)
        run_steps(reader, range(1))
    assert list_to_bits(get_params(reader)) == list_to_bits(CPU.make_random(shapes=SHAPES))


def test_f16_moments_are_converted_to_f32():
    params = CPU.make_random(torch.float16, SHAPES)
    baseline = run_steps(deepspeed.DeepSpeedCPUAdam(params, fp32_optimizer_states=False), range(2))
    optimizer = fused_adam.DeepSpeedCPUAdam(params, fp32_optimizer_states=False)
    optimizer.load_state_dict(roundtrip_state(baseline))
    for param in params:
        assert baseline.state[param]["exp_avg"].dtype == torch.float16
        actual = to_bits(optimizer.state[param]["exp_avg"])
        assert actual == to_bits(baseline.state[param]["exp_avg"].float())


@pytest.mark.parametrize("target", MOMENT_FORMATS)
@pytest.mark.parametrize("source", MOMENT_FORMATS)
@pytest.mark.parametrize(
    "formats", list(permutations([torch.channels_last, torch.contiguous_format]))
)
def test_state_is_converted_to_the_reader_format_and_layout(placement, formats, source, target):
    [values] = placement.make_random(shapes=[(2, 3, 4, 5)])
    old, new = (Parameter(values.detach().clone(memory_format=layout)) for layout in formats)
    writer = run_steps(placement.make_adamw([old], moments=source), range(3))
    reader = placement.make_adamw([new], moments=target)
    reader.load_state_dict(roundtrip_state(writer))
    assert ("exp_avg_int8" in reader.state[new]) == (target == "int8")
    for key in ("exp_avg", "exp_avg_sq"):
        assert_near(read_moment(reader, new, key), read_moment(writer, old, key), 2**-4)
    assert run_steps(reader, range(1)).state[new]["step"] == 4


@pytest.mark.parametrize("moments", ["f32", "int8"])
@pytest.mark.parametrize(
    "shape, strides, pattern",
    [
        ((32, 64), (1, 64), r"has shape \(64, 32\), not \(32, 64\)"),
        ((2048,), (1, 64), r"has shape \(64, 32\), not \(2048,\)"),
        ((64, 32), (1,), "int8_strides"),
        ((64, 32), (1, 1), "int8_strides"),
        ((64, 32), (-1, 64), "int8_strides"),
    ],
)
def test_int8_state_of_another_shape_is_rejected(moments, shape, strides, pattern):
    writer = CPU.make_adamw([Parameter(torch.ones(32, 64).T)], moments="int8")
    state = roundtrip_state(run_steps(writer, range(1)))
    state["state"][0]["int8_strides"] = torch.tensor(strides)
    reader = CPU.make_adamw([CPU.make_ones(*shape)], moments=moments)
    with assert_rejected(reader, ValueError, f"parameter 0 of group 0: .*{pattern}"):
        reader.load_state_dict(state)


def test_remainder_of_another_dtype_is_dropped():
    writer = CPU.train_adamw(3, torch.float16)
    reader = CPU.make_adamw(CPU.make_random(torch.bfloat16))
    reader.load_state_dict(roundtrip_state(writer))
    assert not any(entry["remainder_bf16"].any() for entry in reader.state.values())


def rename_key(entry, old, new):
    entry[new] = entry.pop(old)


@pytest.mark.parametrize(
    "corrupt, error, pattern",
    [
        (
            lambda e, g: e.update(exp_avg=torch.ones(7)),
            ValueError,
            "parameter 2 .* exp_avg has shape",
        ),
        (lambda e, g: e.update(exp_avg=e["exp_avg"].char()), TypeError, "floating-point"),
        (lambda e, g: e.update(step=-1), ValueError, "step must be"),
        (lambda e, g: e.update(step=torch.tensor(1.5)), ValueError, "step must be"),
        (lambda e, g: e.pop("step"), ValueError, "no step"),
        (lambda e, g: rename_key(e, "exp_avg", "exp_avg_int4"), ValueError, "a later release's"),
        (lambda e, g: rename_key(e, "exp_avg", "exp_avg_int8"), ValueError, r"shape .2482,., but"),
        (lambda e, g: g.update(lr=float("nan")), ValueError, "lr must be"),
        (lambda e, g: g["params"].pop(), ValueError, "doesn't match the size"),
    ],
)
def test_invalid_state_is_rejected(corrupt, error, pattern):
    optimizer = CPU.train_adamw(2, shapes=SHAPES)
    state = roundtrip_state(optimizer)
    run_steps(optimizer, range(2)).param_groups[0]["lr"] = 0.5
    corrupt(state["state"][2], state["param_groups"][0])
    with assert_rejected(optimizer, error, pattern):
        optimizer.load_state_dict(state)
    assert optimizer.param_groups[0]["lr"] == 0.5


def make_all_formats_optimizer(weights):
    params = clone_params(weights)
    groups = [{"params": params[i::3], "moments": name} for i, name in enumerate(MOMENT_FORMATS)]
    return CPU.make_adamw(groups, amsgrad=True)


def decode_and_step(optimizer, grads):
    """Returns the decoded moments, and the weights and EMAs after one more step with `grads`."""
    params, keys = get_params(optimizer), ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
    moments = [read_moment(optimizer, param, key).clone() for param in params for key in keys]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    optimizer.step()
    weights = [param.detach().float() for param in params]
    emas = [entry["ema"] for entry in map(optimizer.state.get, params) if "ema" in entry]
    return [torch.stack(moments), torch.stack(weights), *emas]


def write_fixture(name):
    """Writes the fixture of a new format, from the weights and gradients of state-0.1.pt.

    In this directory: python -c "import test_state_dict as t; t.write_fixture('state-0.2.pt')"
    """
    original = torch.load(FIXTURE_DIRECTORY / "state-0.1.pt", weights_only=True)
    optimizer = make_all_formats_optimizer(original["weights"])
    optimizer.param_groups[1]["ema"] = 0.9
    run_steps(optimizer, range(5))
    params = get_params(optimizer)
    # Inverts the round-robin assignment of weights to groups in `make_all_formats_optimizer`.
    indices = [index for group in range(3) for index in range(group, len(params), 3)]
    weights = [params[indices.index(index)].detach().clone() for index in range(len(params))]
    grads = original["grads"]
    fixture = {"weights": weights, "state_dict": roundtrip_state(optimizer), "grads": grads}
    with (FIXTURE_DIRECTORY / name).open("xb") as file:
        torch.save(fixture | {"meaning": decode_and_step(optimizer, grads)}, file)


@pytest.mark.parametrize(
    "path", sorted(FIXTURE_DIRECTORY.glob("state-*.pt")), ids=lambda path: path.name
)
def test_fixture_of_each_release_loads_exactly(path):
    """Never regenerate a fixture: add a new one for each new format."""
    fixture = torch.load(path, weights_only=True)
    optimizer = make_all_formats_optimizer(fixture["weights"])
    optimizer.load_state_dict(fixture["state_dict"])
    actual = list_to_bits(decode_and_step(optimizer, fixture["grads"]))
    assert actual == list_to_bits(fixture["meaning"])


def test_remainders_of_release_0_1_keep_every_bit():
    fixture = torch.load(FIXTURE_DIRECTORY / "state-0.1.pt", weights_only=True)
    optimizer = make_all_formats_optimizer(fixture["weights"])
    optimizer.load_state_dict(fixture["state_dict"])
    old, new = fixture["state_dict"]["state"], roundtrip_state(optimizer)["state"]
    keys = {torch.bfloat16: "remainder_bf16", torch.float16: "remainder_f16"}
    remainders = {index: entry["remainder"] for index, entry in old.items() if "remainder" in entry}
    assert {remainder.dtype for remainder in remainders.values()} == keys.keys()
    for index, remainder in remainders.items():
        assert "remainder" not in new[index]
        assert to_bits(new[index][keys[remainder.dtype]])[2] == to_bits(remainder)[2]
