"""The `torch.optim.Optimizer` interface and its common usage patterns."""

import copy
import gc
import pickle
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import fused_adam
import mock_driver
from assertions import assert_all_close, assert_optimizers_close, assert_state
from placements import CPU, OPTIMIZER_CLASSES, Placement
from snapshots import assert_rejected, assert_step_rejected, take_snapshot
from support import clone_params, get_params, roundtrip_pickle, run_steps


def make_optimizer_pair(placement, **options):
    params = placement.make_random(shapes=[(6, 5, 4, 3), (100,)])
    actual = fused_adam.AdamW(params, offload=placement.offload, **options)
    return actual, torch.optim.AdamW(clone_params(params), **options)


def test_closure_runs_with_grad_enabled(placement):
    param, optimizer = placement.make_param_and_adamw(4, grad=None)

    def closure():
        loss = param.sum() / 2
        loss.backward()
        return loss

    with torch.no_grad():
        assert optimizer.step(closure) == 2
    assert_state(optimizer, param)


def test_added_group_and_frozen_parameters(placement):
    frozen = [torch.ones(3, dtype=dtype) for dtype in (torch.float32, torch.float64, torch.int8)]
    optimizer = placement.make_adamw([placement.make_ones(3), *frozen], weight_decay=0.1)
    optimizer.step()
    late = placement.make_ones(3)
    optimizer.add_param_group({"params": late, "lr": 0.01, "weight_decay": 0})
    optimizer.step()
    assert_state(optimizer, late, p=0.99)
    assert len(optimizer.state) == 2
    assert_all_close(frozen[0], 1)


@pytest.mark.parametrize("flags", [{"fused": True}, {"foreach": True}, {"capturable": True}])
def test_torch_implementation_flags_are_accepted(placement, flags):
    param, optimizer = placement.make_param_and_adamw(3, **flags)
    optimizer.step()
    assert_state(optimizer, param)
    optimizer.zero_grad(set_to_none=False)
    assert_all_close(param.grad, 0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("tensor_lr", [False, True])
@pytest.mark.parametrize(
    "make_scheduler",
    [
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=10),
        lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 10),
    ],
)
def test_schedulers(placement, make_scheduler, tensor_lr):
    actual, expected = make_optimizer_pair(placement, lr=0.05)
    if tensor_lr:
        actual.param_groups[0]["lr"] = torch.tensor(0.05, device=placement.device)
    for optimizer in (actual, expected):
        scheduler = make_scheduler(optimizer)
        for step in range(8):
            run_steps(optimizer, [step])
            scheduler.step()
    assert_optimizers_close(actual, expected, 2e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(), (1,)])
def test_tensor_options_are_read_at_each_step(placement, dtype, shape):
    lr = torch.full(shape, 0.1, dtype=dtype, device=placement.device)
    betas = tuple(torch.tensor([0.9, 0.999], dtype=torch.float64))
    param, optimizer = placement.make_param_and_adamw(3, lr=lr, betas=betas)
    optimizer.step()
    lr.fill_(0.01)
    optimizer.step()
    assert_state(optimizer, param, 0.89, 0.095, 0.00049975)


@pytest.mark.parametrize("cls", OPTIMIZER_CLASSES)
def test_each_hook_runs_once(cls):
    optimizer, calls = cls([CPU.make_ones(3)]), []
    methods = "step", "state_dict", "load_state_dict"
    names = [f"{method}_{phase}" for method in methods for phase in ("pre", "post")]
    for name in names:
        getattr(optimizer, f"register_{name}_hook")(lambda *_, name=name: calls.append(name))
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    assert calls == names


def test_state_dict_hooks_can_replace_the_dict():
    param = CPU.make_ones(3)
    optimizer, counts = run_steps(CPU.make_adamw([param]), range(2)), []
    optimizer.register_state_dict_post_hook(lambda _, state_dict: {"inner": state_dict})
    optimizer.register_load_state_dict_pre_hook(lambda _, state_dict: state_dict["inner"])
    optimizer.register_load_state_dict_post_hook(lambda o: counts.append(o.state[param]["step"]))
    state_dict = optimizer.state_dict()
    assert state_dict["inner"]["state"][0]["step"].dtype == torch.float32
    optimizer.load_state_dict(state_dict)
    assert counts == [2]


@pytest.mark.parametrize("clone", [copy.deepcopy, roundtrip_pickle])
@pytest.mark.parametrize("cls", OPTIMIZER_CLASSES)
def test_copy_trains_identically(device, cls, clone):
    params = Placement(device).make_random(torch.bfloat16)
    optimizer = run_steps(cls(params, max_grad_norm=0.5, moments="int8", seed=7), range(3))
    optimizer_copy = clone(optimizer)
    optimizer_copy.zero_grad()
    actual = take_snapshot(run_steps(optimizer_copy, range(3, 6)))
    assert actual == take_snapshot(run_steps(optimizer, range(3, 6)))


def test_pickle_references_only_the_public_module():
    assert b"fused_adam._" not in pickle.dumps((CPU.train_adamw(1), fused_adam.clip_grad_norm_))
    # This is how release 0.2 pickled the function.
    assert pickle.loads(b"cfused_adam._clip\nclip_grad_norm_\n.") is fused_adam.clip_grad_norm_


def transpose_layout(tensor):
    return tensor.transpose(0, -1).contiguous().transpose(0, -1)


def set_data(tensor, value):
    tensor.data = value


def replace_param(optimizer, old):
    [new] = clone_params([old * 2])
    optimizer.param_groups[0]["params"][0] = new
    optimizer.state[new] = optimizer.state.pop(old)


def shrink_param(optimizer, param):
    for tensor in (param, optimizer.state[param]["exp_avg"], optimizer.state[param]["exp_avg_sq"]):
        tensor.data = tensor.data[:2].clone()
    param.grad = None


EDITS = {
    "moment in place": lambda o, p: o.state[p]["exp_avg"].zero_(),
    "moment replaced": lambda o, p: o.state[p].update(exp_avg=torch.ones_like(p)),
    "moment's data": lambda o, p: set_data(o.state[p]["exp_avg"], torch.ones_like(p)),
    "moment's storage": lambda o, p: o.state[p]["exp_avg"].share_memory_(),
    "moment's layout": lambda o, p: o.state[p].update(
        exp_avg=transpose_layout(o.state[p]["exp_avg"])
    ),
    "step in place": lambda o, p: o.state[p]["step"].fill_(50),
    "step replaced": lambda o, p: o.state[p].update(step=torch.tensor(50.0)),
    "entry deleted": lambda o, p: o.state.pop(p),
    "entry cleared": lambda o, p: o.state[p].clear(),
    "entry copied": lambda o, p: o.state.update({p: copy.deepcopy(o.state[p])}),
    "state replaced": lambda o, p: setattr(o, "state", type(o.state)(dict)),
    "weight in place": lambda o, p: p.data.clamp_(-0.1, 0.1),
    "weight's data": lambda o, p: set_data(p, p.data * 2),
    "weight's layout": lambda o, p: set_data(p, p.data.to(memory_format=torch.channels_last)),
    "weight replaced": replace_param,
    "weight shrunk": shrink_param,
    "order reversed": lambda o, p: o.param_groups[0]["params"].reverse(),
    "groups replaced": lambda o, p: setattr(o, "param_groups", [o.param_groups[0] | {"lr": 0.2}]),
}


@pytest.mark.parametrize("edit", EDITS)
def test_edit_between_steps_matches_torch(placement, edit):
    actual, expected = make_optimizer_pair(placement, lr=0.05)
    for optimizer in (actual, expected):
        run_steps(optimizer, range(3))
        EDITS[edit](optimizer, get_params(optimizer)[0])
        run_steps(optimizer, range(3, 6))
    assert_optimizers_close(actual, expected)


def test_weight_larger_than_its_state_is_rejected(placement):
    param = placement.make_ones(3)
    optimizer = run_steps(placement.make_adamw([param]), range(1))
    param.data = torch.ones(9, device=placement.device)
    with pytest.raises(ValueError, match=r"exp_avg has shape \(3,\), not \(9,\)"):
        run_steps(optimizer, range(1))


def test_storage_format_can_change_between_steps(placement):
    param, optimizer = placement.make_param_and_adamw(64)
    optimizer.step()
    entry = optimizer.state[param]
    entry["note"] = "custom"
    param.data, param.grad = param.data.bfloat16(), None
    param.grad = torch.full_like(param, 0.5)
    optimizer.param_groups[0].update(moments="int8", amsgrad=True)
    optimizer.step()
    code_keys = {"exp_avg_int8", "exp_avg_sq_int8", "max_exp_avg_sq_int8"}
    assert set(entry) == {"step", "remainder_bf16", "note", "int8_shape", *code_keys}
    assert_all_close(param, 0.8, rtol=0.02)


def test_float_moment_replaces_int8_codes(placement):
    param, optimizer = placement.make_param_and_adamw(64, moments="int8")
    optimizer.step()
    optimizer.state[param]["exp_avg"] = torch.full_like(param, -8)
    optimizer.step()
    assert (param > 1).all()


def test_step_invalidates_saved_tensors(placement):
    param, optimizer = placement.make_param_and_adamw(3)
    for _ in range(2):
        loss = param.square().sum()
        optimizer.step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_gradients_and_state_are_not_leaked(placement):
    param = placement.make_ones(3)
    optimizer = run_steps(placement.make_adamw([param]), range(2))
    grad, state = weakref.ref(param.grad), weakref.ref(optimizer.state[param]["exp_avg"])
    optimizer.zero_grad()
    assert grad() is None
    del optimizer
    gc.collect()
    assert state() is None


def test_default_device_and_dtype_do_not_affect_the_state(placement):
    param, optimizer = placement.make_param_and_adamw(3, max_grad_norm=9)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())
    finally:
        torch.set_default_dtype(torch.float32)
    assert_state(optimizer, param)


@pytest.mark.parametrize("compile_step", [False, True])
@pytest.mark.parametrize(
    "device, backend",
    [
        ("cpu", "aot_eager"),
        pytest.param("cuda", "aot_eager", marks=pytest.mark.gpu),
        pytest.param("cuda", "inductor", marks=pytest.mark.gpu),
    ],
)
def test_compiled_model_or_training_step(device, backend, compile_step):
    if backend == "inductor":
        mock_driver.skip_if_unsupported("Triton kernels")

    def run_variant(cls, compile_fn):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8)).to(device)
        optimizer = cls(model.parameters(), lr=1e-2)
        forward = model if compile_step else compile_fn(model)

        def step(batch):
            optimizer.zero_grad()
            (forward(batch) - batch).square().mean().backward()
            optimizer.step()

        for batch in torch.randn(4, 32, 8, device=device):
            (compile_fn(step) if compile_step else step)(batch)
        return optimizer

    actual = run_variant(fused_adam.AdamW, partial(torch.compile, backend=backend))
    assert_optimizers_close(actual, run_variant(torch.optim.AdamW, lambda function: function), 1e-4)


@pytest.mark.parametrize("key", ["max_grad_norm", "seed"])
def test_global_option_set_on_a_group_is_rejected(placement, key):
    optimizer = placement.make_adamw([placement.make_ones(3)])
    optimizer.param_groups[0][key] = 1
    assert_step_rejected(optimizer, ValueError, f"set optimizer.{key}")


def test_seed_may_be_a_numpy_integer(placement):
    def run_variant(seed):
        return take_snapshot(placement.train_adamw(1, moments="bf16", seed=seed))

    assert run_variant(np.int64(3)) == run_variant(3) != run_variant(4)


def test_int8_state_is_rejected_after_a_reshape(placement):
    param = placement.make_ones(4, 8)
    optimizer = run_steps(placement.make_adamw([param], moments="int8"), range(1))
    param.data = param.data.view(8, 4)
    with assert_rejected(optimizer, ValueError, r"exp_avg_int8 has shape \(4, 8\), not \(8, 4\)"):
        run_steps(optimizer, range(1))


@pytest.mark.parametrize("cast_to_f32", [False, True])
def test_unused_remainder_is_dropped(placement, cast_to_f32):
    param = placement.make_ones(3, dtype=torch.bfloat16)
    optimizer = run_steps(placement.make_adamw([param]), range(1))
    if cast_to_f32:
        param.grad, param.data = None, param.data.float()
    else:
        optimizer.param_groups[0]["master_weights"] = False
    assert set(run_steps(optimizer, [1]).state[param]) == {"step", "exp_avg", "exp_avg_sq"}
    assert optimizer.state[param]["step"] == 2
