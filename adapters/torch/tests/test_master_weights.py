"""Reading and setting the f32 master weights."""

import copy

import pytest
import torch
from torch import nn

from assertions import assert_all_close, assert_near
from placements import CPU, DTYPES, GPU, HALF_DTYPES, OPTIMIZER_CLASSES, Placement
from snapshots import assert_rejected, list_to_bits, take_snapshot, to_bits
from support import capture_graph, get_params, roundtrip_state, run_steps, run_steps_with_f32_copy


def assert_master_close(actual, expected, dtype):
    """f32 and bf16 master weights are exact. f16 ones keep 26 bits, and none below 2**-39."""
    rtol, atol = (2**-23, 2**-39) if dtype == torch.float16 else (0, 0)
    torch.testing.assert_close(actual.cpu(), expected.detach().cpu(), rtol=rtol, atol=atol)


class TiedModel(nn.Module):
    """Has tied weights, buffers, and a layer `other` that is not given to the optimizer."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(7, 4), nn.Linear(4, 7)
        self.head.weight = self.embed.weight
        self.norm, self.other = nn.BatchNorm1d(4), nn.Linear(2, 2)

    def get_trainable(self):
        return [(name, p) for name, p in self.named_parameters() if "other" not in name]


@pytest.mark.parametrize("dtype", DTYPES)
def test_master_is_set_before_the_first_step_and_read_back(placement, dtype):
    values = [value.detach() / 3 for value in CPU.make_random()]
    params = placement.make_random(dtype)
    params[-1].data = params[-1].data.contiguous(memory_format=torch.channels_last)
    optimizer = placement.make_adamw(params, lr=0)
    for param, value in zip(params, values, strict=True):
        assert to_bits(optimizer.master_weight(param)) == to_bits(param.float())
        optimizer.set_master_weight(param, value)
    for _ in range(2):
        for param, value in zip(params, values, strict=True):
            master = optimizer.master_weight(param)
            assert (master.device, master.requires_grad) == (param.device, False)
            assert_master_close(master, value, dtype)
            assert_near(param, value, torch.finfo(dtype).eps / 2)
            master.zero_()
        run_steps(optimizer, range(1))


@pytest.mark.parametrize("cls", OPTIMIZER_CLASSES)
def test_step_uses_the_new_master_and_keeps_the_moments(device, cls):
    param = Placement(device).make_ones(3, dtype=torch.bfloat16)
    optimizer = cls([param], lr=0.1, weight_decay=0)
    optimizer.step()
    optimizer.set_master_weight(param, torch.full((3,), 1.999, dtype=torch.float64))
    optimizer.step()
    assert_all_close(optimizer.master_weight(param), 1.899)
    assert_all_close(optimizer.state[param]["exp_avg"], 0.095)


def test_export_includes_updates_below_bf16_resolution(placement):
    f32_model = nn.Linear(64, 64).to(placement.device)
    bf16_model = copy.deepcopy(f32_model).bfloat16()
    reference = placement.make_adamw(f32_model.parameters(), lr=1e-5)
    optimizer = placement.make_adamw(bf16_model.parameters(), lr=1e-5)
    optimizer.load_master_state_dict(bf16_model, f32_model.state_dict())
    initial = f32_model.weight.detach().clone()
    run_steps_with_f32_copy(optimizer, reference, range(20))
    exported = optimizer.master_state_dict(bf16_model)
    assert list_to_bits(exported.values()) == list_to_bits(f32_model.state_dict().values())
    assert (bf16_model.weight == initial.bfloat16()).float().mean() > 0.5
    assert (exported["weight"] != initial).float().mean() > 0.99


@pytest.mark.parametrize("dtype", DTYPES)
def test_pretrained_model_keeps_its_low_bits(placement, dtype):
    pretrained, model = TiedModel(), TiedModel().to(placement.device, dtype)
    pretrained.norm(torch.randn(5, 4))
    optimizer = placement.make_adamw(model.get_trainable())
    optimizer.load_master_state_dict(model, pretrained.state_dict())
    exported = optimizer.master_state_dict(model)
    assert list(exported) == list(model.state_dict())
    assert exported["head.weight"] is exported["embed.weight"]
    for key, value in pretrained.state_dict().items():
        assert not exported[key].requires_grad
        if key.startswith(("other", "norm.running", "norm.num")):
            assert to_bits(exported[key]) == to_bits(value.to(model.state_dict()[key].dtype))
        else:
            assert_master_close(exported[key], value, dtype)


@pytest.mark.parametrize(
    "overrides, error, pattern",
    [
        ({"extra": torch.ones(1)}, ValueError, r"model lacks the state's \['extra'\]"),
        ({"other.bias": torch.ones(3)}, ValueError, r"`other.bias` has shape \(3,\), not \(2,\)"),
        ({"norm.bias": [0.0] * 4}, TypeError, "`norm.bias` must be a tensor"),
        ({"norm.bias": torch.ones(4).long()}, TypeError, "must be a floating-point tensor"),
        ({"norm.bias": torch.ones(4, device="meta")}, ValueError, "is on meta"),
        ({"norm.bias": torch.full((4,), 7e4)}, ValueError, "`norm.bias`: .*within the range"),
    ],
)
def test_invalid_state_dict_changes_nothing(placement, overrides, error, pattern):
    model = TiedModel().to(placement.device, torch.float16)
    optimizer = placement.make_adamw(model.get_trainable())
    with assert_rejected(optimizer, error, pattern, list(model.parameters())):
        optimizer.load_master_state_dict(model, TiedModel().state_dict() | overrides)


def test_parameters_of_another_optimizer_are_rejected():
    optimizer, model = CPU.make_adamw([CPU.make_ones(3)]), nn.Linear(2, 2)
    with pytest.raises(ValueError, match="not one of this optimizer's parameters"):
        optimizer.master_weight(model.bias)
    with pytest.raises(ValueError, match="none of this optimizer's parameters"):
        optimizer.master_state_dict(model)


def test_fallback_parameter_keeps_its_dtype():
    model = nn.Sequential(nn.Linear(2, 2).bfloat16(), nn.Linear(2, 2).double())
    optimizer = CPU.make_adamw(model.parameters())
    optimizer.load_master_state_dict(model, optimizer.master_state_dict(model))
    dtypes = [value.dtype for value in run_steps(optimizer, [0]).master_state_dict(model).values()]
    assert dtypes == [torch.float32] * 2 + [torch.float64] * 2


def test_without_master_weights_the_master_is_the_weight(placement):
    param, optimizer = placement.make_param_and_adamw(3, dtype=torch.bfloat16, master_weights=False)
    optimizer.set_master_weight(param, torch.full((3,), 1.999))
    assert_all_close(optimizer.master_weight(param), 2, rtol=0)


def test_set_master_weight_invalidates_saved_tensors():
    param = CPU.make_ones(3, dtype=torch.bfloat16)
    loss = param.square().sum()
    CPU.make_adamw([param]).set_master_weight(param, torch.zeros(3))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.gpu
def test_captured_step_sees_a_master_that_is_set_later():
    param = GPU.make_ones(3, dtype=torch.bfloat16)
    optimizer = GPU.make_adamw([param])
    optimizer.step()
    graph = capture_graph(optimizer.step)
    optimizer.set_master_weight(param, torch.full((3,), 1.999))
    graph.replay()
    assert_all_close(optimizer.master_weight(param), 1.899)


@pytest.mark.parametrize("reloaded", [False, True])
@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_cast_to_f32_keeps_the_master(placement, dtype, reloaded):
    param, optimizer = placement.make_param_and_adamw(3, dtype=dtype, lr=1e-4, max_grad_norm=9)
    optimizer.step()
    expected = optimizer.master_weight(param)
    assert_all_close(param, 1, rtol=0)
    assert_all_close(expected, 0.9999)
    param.grad, param.data = None, param.data.float()
    param.data[0] = expected[0] = 1 / 3
    if reloaded:
        optimizer.load_state_dict(roundtrip_state(optimizer))
    assert to_bits(optimizer.master_weight(param)) == to_bits(expected)
    optimizer.param_groups[0]["lr"] = 0
    assert set(run_steps(optimizer, range(2)).state[param]) == {"step", "exp_avg", "exp_avg_sq"}
    assert to_bits(param) == to_bits(expected)


@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_state_dict_contains_no_nan(placement, dtype):
    optimizer = placement.train_adamw(3, dtype)
    tensors = [v for entry in optimizer.state_dict()["state"].values() for v in entry.values()]
    assert len(tensors) == 4 * len(get_params(optimizer))
    assert all(not t.isnan().any() and torch.equal(t, t.clone()) for t in tensors)


def test_pruned_weight_steps_with_only_its_moments_pruned(placement):
    param, optimizer = placement.make_param_and_adamw(4, 3, dtype=torch.bfloat16)
    optimizer.step()
    entry = optimizer.state[param]
    param.grad, param.data = None, param.data[1:].clone()
    entry.update({key: entry[key][1:].clone() for key in ("exp_avg", "exp_avg_sq")})
    initial, param.grad = param[0, 0].item(), torch.full_like(param, 0.5)
    optimizer.step()
    assert_all_close(optimizer.master_weight(param), initial - 0.1)


@pytest.mark.filterwarnings("ignore:Optimizer.load_state_dict currently casts")
@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_masters_survive_a_round_trip_through_torch(dtype):
    optimizer = run_steps(CPU.make_adamw(params := CPU.make_random(dtype)), range(3))
    masters = [to_bits(optimizer.master_weight(p)) for p in params]
    torch_optimizer = torch.optim.AdamW(params)
    torch_optimizer.load_state_dict(roundtrip_state(optimizer))
    optimizer.load_state_dict(roundtrip_state(torch_optimizer))
    assert [to_bits(optimizer.master_weight(param)) for param in params] == masters


def test_unaligned_remainder_is_reallocated(placement):
    optimizer, reference = (placement.train_adamw(1, torch.bfloat16) for _ in range(2))
    entry = optimizer.state[get_params(optimizer)[0]]
    old = entry["remainder_bf16"]
    entry["remainder_bf16"] = old.new_empty(old.numel() + 1)[1:].view_as(old).copy_(old)
    assert take_snapshot(run_steps(optimizer, [1])) == take_snapshot(run_steps(reference, [1]))
