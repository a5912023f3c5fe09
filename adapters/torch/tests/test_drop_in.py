"""Adam and AdamW accept everything that torch's do, falling back to torch's step if necessary."""

import copy
import math
from unittest import mock

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch.nn import Parameter
from torch.testing._internal.two_tensor import TwoTensor

import fused_adam
from assertions import assert_all_close, assert_near, assert_state
from fused_adam._step import torch_fallback
from placements import CPU, Placement
from snapshots import assert_step_rejected, take_snapshot
from support import flush_warnings, roundtrip_state, run_python, run_scaled_step, run_steps

TENSOR_KINDS = {
    "f32": lambda x: x,
    "f64": lambda x: x.double(),
    "complex": lambda x: torch.complex(x, x.flip(0)),
    "non-dense": lambda x: x.repeat_interleave(2, 1)[:, ::2],
    "subclass": lambda x: TwoTensor(x, x.clone()),
}


def make_tensor(kind, seed):
    return TENSOR_KINDS[kind](torch.randn(3, 4, generator=torch.Generator().manual_seed(seed)))


def step_with_grads(optimizer, params, kinds, steps, clip=None):
    for step in steps:
        for index, (param, kind) in enumerate(zip(params, kinds, strict=True)):
            param.grad = make_tensor(kind, 10 * step + index + 1).to(param.device)
        if clip:
            clip(params)
        optimizer.step()


def assert_params_close(params, reference_params, **tolerance):
    for actual, expected in zip(params, reference_params, strict=True):
        actual, expected = (getattr(x, "a", x).detach().cpu() for x in (actual, expected))
        torch.testing.assert_close(actual, expected, **tolerance)


@pytest.fixture(scope="module")
def optim_db_inputs(tmp_path_factory):
    """Loaded in a subprocess, because importing torch's test suite changes global settings."""
    path = tmp_path_factory.mktemp("optim_db") / "inputs.pt"
    program = """if True:
        import sys, torch
        from torch.testing._internal.common_optimizers import optim_db
        adams = [info for info in optim_db if issubclass(info.optim_cls, torch.optim.Adam)]
        cases = {i.optim_cls.__name__: i.optim_inputs_func("cuda", torch.float32) for i in adams}
        torch.save({name: [case.kwargs for case in cases[name]] for name in cases}, sys.argv[1])
    """
    run_python("-c", program, path, device="cpu")
    return torch.load(path)


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
@pytest.mark.parametrize("kind", ["f32", "f64", "complex"])
def test_all_optim_db_inputs(optim_db_inputs, name, kind, device):
    assert len(optim_db_inputs[name]) >= 10
    for case in optim_db_inputs[name]:
        for flags in ({}, {"foreach": True}, {"fused": True}):
            params = [Parameter(make_tensor(kind, 0).to(device))]
            reference_params = [Parameter(make_tensor(kind, 0))]
            optimizer = getattr(fused_adam, name)(params, **copy.deepcopy(case) | flags)
            # torch can capture only on a GPU.
            reference = getattr(torch.optim, name)(reference_params, **case | {"capturable": False})
            step_with_grads(optimizer, params, [kind], range(5))
            step_with_grads(reference, reference_params, [kind], range(5))
            assert_params_close(params, reference_params)


@pytest.mark.parametrize("clip_method", ["max_grad_norm", "clip_grad_norm_", "max_tensor_norm"])
def test_native_and_fallback_tensors_share_clip_and_state_dict(clip_method):
    params = [Parameter(make_tensor(kind, 0)) for kind in TENSOR_KINDS]
    reference_params = [Parameter(make_tensor(kind, 0)) for kind in TENSOR_KINDS]
    options = {"lr": 0.1, "eps": 0.1, "amsgrad": True}
    reference = torch.optim.AdamW(reference_params, **options)

    def clip_reference(params):
        norms = [getattr(param.grad, "a", param.grad).norm().item() for param in params]
        for param, norm in zip(params, norms, strict=True):
            param.grad /= norm if clip_method == "max_tensor_norm" else math.hypot(*norms)

    def clip_fused(_):
        if clip_method == "clip_grad_norm_":
            fused_adam.clip_grad_norm_(optimizer, 1)

    optimizer, clip_option = None, {} if clip_method == "clip_grad_norm_" else {clip_method: 1}
    for steps in (range(2), range(2, 4)):
        state = optimizer and copy.deepcopy(optimizer.state_dict())
        optimizer = fused_adam.AdamW(params, **options, **clip_option)
        if state:
            optimizer.load_state_dict(state)
        step_with_grads(optimizer, params, TENSOR_KINDS, steps, clip_fused)
        step_with_grads(reference, reference_params, TENSOR_KINDS, steps, clip_reference)
    assert_params_close(params, reference_params, rtol=1e-5, atol=1e-6)


def test_state_survives_torch_round_trip_and_casts():
    param, optimizer = CPU.make_param_and_adamw(3)
    optimizer.step()
    param.data, param.grad = param.data.double(), None
    param.grad = torch.full_like(param, 0.5)
    optimizer.step()
    reference = torch.optim.AdamW([param])
    reference.load_state_dict(roundtrip_state(optimizer))
    reference.step()
    optimizer.load_state_dict(roundtrip_state(reference))
    param.data, param.grad = param.data.float(), None
    param.grad = torch.full_like(param, 0.5)
    optimizer.step()
    assert_all_close(param, 0.6, 1e-5)
    assert optimizer.state[param]["step"] == 4


def test_f64_model_resumes_from_bf16_master_weights():
    bf16_param = CPU.make_ones(3, dtype=torch.bfloat16)
    f64_param = CPU.make_ones(3, dtype=torch.float64)
    first, second = CPU.make_adamw([bf16_param], lr=1e-3), CPU.make_adamw([f64_param], lr=1e-3)
    first.step()
    second.load_state_dict(roundtrip_state(first))
    second.step()
    assert_all_close(f64_param, 0.998)
    assert set(second.state[f64_param]) == {"step", "exp_avg", "exp_avg_sq"}


def test_set_master_weight_initializes_all_state():
    dtypes = torch.bfloat16, torch.float32, torch.float64
    params = [CPU.make_ones(2, dtype=dtype) for dtype in dtypes]
    optimizer = CPU.make_adamw(params)
    optimizer.set_master_weight(params[0], torch.full((2,), 0.999))
    assert [optimizer.state[param]["step"] for param in params] == [0, 0, 0]
    optimizer.step()
    assert_state(optimizer, params[2])


def test_accelerate_prepares_offloaded_fallback_parameters():
    param, optimizer = CPU.make_param_and_adamw(2, dtype=torch.float64, offload=True)
    optimizer.step()
    try:
        Accelerator(cpu=True).prepare(optimizer)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    assert_state(optimizer, param)


def test_differentiable_step_matches_torch():
    def compute_meta_gradient(cls):
        start = torch.tensor([1.0, -2.0], requires_grad=True)
        param = start.clone()
        optimizer = cls([param], lr=0.1, eps=0.5, differentiable=True)
        param.grad = 2 * start
        optimizer.step()
        return torch.autograd.grad(param.square().sum(), start)[0]

    actual = compute_meta_gradient(fused_adam.AdamW)
    torch.testing.assert_close(actual, compute_meta_gradient(torch.optim.AdamW))


@pytest.mark.parametrize("max_norm", [None, 1])
def test_fallback_skips_non_finite_gradient(max_norm):
    f32_param, f64_param = CPU.make_ones(1), CPU.make_ones(2, grad=math.nan, dtype=torch.float64)
    optimizer = CPU.make_adamw([f32_param, f64_param], max_grad_norm=max_norm)
    with pytest.warns(fused_adam.NonFiniteWarning, match="parameter 1 of group 0"):
        optimizer.step()
    assert_all_close(f64_param, 1)
    assert_all_close(f32_param, 1 if max_norm else 0.9)


@pytest.mark.parametrize("max_norm", [None, 5])
def test_fallback_warning_counts_all_elements_of_the_skipped_parameter(device, max_norm):
    params = [Placement(device).make_ones(3, dtype=d) for d in (torch.float32, torch.float64)]
    params[1].grad[0] = math.nan
    optimizer = Placement(device).make_adamw(params, max_tensor_norm=max_norm)
    with pytest.warns(fused_adam.NonFiniteWarning, match="left 3 element.*parameter 1 of group 0$"):
        optimizer.step()
        flush_warnings(optimizer)
    assert_state(optimizer, params[0])
    assert_all_close(params[1], 1, rtol=0)


def test_failed_fallback_step_consumes_the_pending_clip():
    params = [CPU.make_ones(2, grad=1e3, dtype=d) for d in (torch.float32, torch.float64)]
    optimizer = CPU.make_adamw(params, max_grad_norm=math.inf)
    saved = copy.deepcopy(optimizer.state_dict())
    fused_adam.clip_grad_norm_(optimizer, 1)
    failure = mock.patch.object(torch_fallback, "adam", side_effect=KeyboardInterrupt)
    with failure, pytest.raises(KeyboardInterrupt):
        optimizer.step()
    optimizer.load_state_dict(saved)
    for param in params:
        param.grad.fill_(3)
    optimizer.step()
    assert_all_close(optimizer.grad_norm, 6)


def test_norms_of_native_and_fallback_gradients_are_unscaled(device):
    params = [Parameter(make_tensor(kind, 0).to(device)) for kind in ("f32", "f64", "f32")]
    optimizer = fused_adam.AdamW(params, max_grad_norm=1, max_tensor_norm=2)
    optimizer.grad_scale = torch.tensor(1024.0, device=device)
    run_steps(optimizer, range(1))
    norms = torch.stack([(param.grad.cpu().double() / 1024).norm() for param in params])
    torch.testing.assert_close(optimizer.grad_norms.cpu().double(), norms, rtol=1e-6, atol=0)
    assert_near(optimizer.grad_norm, norms.norm())


def test_fallback_supports_grad_scaler():
    param = CPU.make_ones(2, grad=None, dtype=torch.float64)
    optimizer, scaler = CPU.make_adamw([param]), torch.amp.GradScaler("cpu")
    for factor in (math.inf, 0.5):
        run_scaled_step(scaler, optimizer, param.sum() * factor)
    assert_state(optimizer, param)


@pytest.mark.parametrize("max_norm", [None, 1])
@pytest.mark.parametrize("kind", ["non-dense", "f64"])
def test_growing_loss_scale_does_not_stall_the_fallback(kind, max_norm):
    params = [Parameter(make_tensor(kind, 0)), CPU.make_ones(3, grad=None)]
    optimizer = CPU.make_adamw(params, max_grad_norm=max_norm)
    scaler = torch.amp.GradScaler("cpu", growth_interval=1)
    for _ in range(150):
        run_scaled_step(scaler, optimizer, sum(param.sum() for param in params))
    assert [optimizer.state[param]["step"] for param in params] == [150, 150]
    assert_all_close(optimizer.state[params[0]]["exp_avg"], 15**-0.5 if max_norm else 1, 1e-5)


def test_f16_weights_keep_fused_unscaling_under_accelerate():
    program = compile("supported = optimizer._step_supports_amp_scaling", "", "exec")
    for dtype in (torch.float16, torch.float32):
        optimizer = CPU.make_adamw([CPU.make_ones(dtype=dtype)])
        scope = {"__name__": "accelerate.optimizer", "optimizer": optimizer}
        exec(program, scope)
        assert scope["supported"] == (dtype == torch.float16)


@pytest.mark.parametrize("option", [{"moments": "int8"}, {"ema": 0.9}, {"master_weights": True}])
def test_fallback_rejects_unsupported_option_with_advice(option):
    param = Parameter(torch.ones(4, dtype=torch.bfloat16)[::2])
    param.grad = torch.ones_like(param)
    optimizer = CPU.make_adamw([CPU.make_ones(1), param], **{"master_weights": False} | option)
    pattern = "parameter 1 of group 0: a non-dense weight.*in a group"
    assert_step_rejected(optimizer, ValueError, pattern)
    before = take_snapshot(optimizer)
    optimizer.param_groups[0].update(moments="f32", ema=None, master_weights=False)
    optimizer.step()
    assert take_snapshot(optimizer) != before


def test_repr_shows_extra_options():
    text = repr(CPU.make_adamw([CPU.make_ones(1)], max_grad_norm=2, moments="int8"))
    assert all(line in text for line in ("max_grad_norm: 2\n", "moments: int8\n", "lr: 0.1\n"))
