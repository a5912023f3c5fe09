"""Behavior specific to the DeepSpeed-compatible classes and operators."""

import sys

import pytest
import torch
from deepspeed.ops import adam as deepspeed
from deepspeed.ops.op_builder import CPUAdamBuilder, FusedAdamBuilder

import fused_adam
from assertions import assert_all_close, assert_near, assert_optimizers_close, assert_state
from fused_adam import ops
from placements import CPU, HALF_DTYPES, Placement
from snapshots import assert_rejected, list_to_bits, to_bits
from support import clone_params, run_steps, set_grads

# lr, beta1, beta2, eps, weight_decay and bias_correction.
OPTIONS = (0.1, 0.9, 0.999, 1e-8, 0, True)
NOOP_FLAG = torch.zeros(1, dtype=torch.int32)


def make_operands(length=5, device="cpu", moments=torch.float32):
    """Returns the weight, the gradient and both moments."""
    ones = torch.ones(length, device=device)
    return [ones, ones / 2, *torch.zeros(2, length, dtype=moments, device=device)]


def call_multi_tensor_adam(operand_lists, mode=1, decay=0, step=1):
    params, grads, *moments = zip(*operand_lists, strict=True)
    tensor_lists = [grads, params, *moments]
    ops.multi_tensor_adam(65536, NOOP_FLAG, tensor_lists, *OPTIONS[:4], step, mode, 1, decay)


@pytest.mark.parametrize("bias_correction", [False, True])
@pytest.mark.parametrize("adamw_mode", [False, True])
def test_adam_update_follows_deepspeed(adamw_mode, bias_correction):
    options, results = (0.01, 0.8, 0.9, 1e-6, 0.1), []
    for module in (ops, CPUAdamBuilder().load()):
        torch.manual_seed(0)
        p, (m, v) = torch.randn(1000), torch.zeros(2, 1000)
        assert module.create_adam(999, *options, adamw_mode, False) == 0
        for step in (1, 2, 3, 10):
            module.adam_update(999, step, *options, bias_correction, p, torch.randn(1000), m, v)
        assert module.destroy_adam(999) == 0
        results.append((p, m, v))
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected, 2e-6)
    with pytest.raises(ValueError, match="call create_adam first"):
        ops.adam_update(999, 1, *OPTIONS, *make_operands())


@pytest.mark.parametrize("mode, expected", [(0, (0.9, 0.06)), (1, (0.89, 0.05))])
def test_multi_tensor_adam(device, mode, expected):
    operand_lists = [make_operands(length, device) for length in (1, 0, 70000)]
    call_multi_tensor_adam(operand_lists, mode, decay=0.1)
    for p, _, m, _ in operand_lists:
        assert_all_close(p, expected[0])
        assert_all_close(m, expected[1])


def test_ops_accept_all_bf16_operands(device):
    operands = [tensor.bfloat16() for tensor in make_operands(4096, device)]
    call_multi_tensor_adam([operands])
    assert_all_close(operands[0].double().mean(), 0.9, rtol=1e-3)
    assert_all_close(operands[2].double().mean(), 0.05, rtol=1e-3)


F16_MOMENT_OPERANDS = make_operands(moments=torch.float16)
BF16_MOMENT_OPERANDS = make_operands(moments=torch.bfloat16)


@pytest.mark.parametrize(
    "last, step, error, pattern",
    [
        (F16_MOMENT_OPERANDS, 1, TypeError, "float32 or bfloat16, not torch.float16"),
        (BF16_MOMENT_OPERANDS, 1, ValueError, "parameter 1 .* must be torch.float32"),
        ([*make_operands()[:3], torch.zeros(4)], 1, ValueError, "the parameter's shape"),
        ([tensor.double() for tensor in make_operands()], 1, TypeError, "float64"),
        (make_operands(), 0, ValueError, "step must be"),
    ],
)
def test_ops_reject_invalid_operands_and_change_nothing(last, step, error, pattern):
    first = make_operands()
    with pytest.raises(error, match=pattern):
        call_multi_tensor_adam([first, last], step=step)
    assert list_to_bits(first) == list_to_bits(make_operands())


@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_adam_update_copy(device, dtype):
    p, *others = make_operands(100_003)
    p.normal_()
    before, copy = p.clone(), torch.zeros_like(p, dtype=dtype, device=device)
    ops.create_adam(1)
    ops.adam_update_copy(1, 1, *OPTIONS, p, *others, copy)
    assert_near(p, before - 0.1)
    assert to_bits(copy) == to_bits(p.to(dtype))
    with pytest.raises(ValueError, match="a copy must be f16 or bf16"):
        ops.adam_update_copy(1, 2, *OPTIONS, p, *others, copy.float())


@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_fp16_param_groups(device, dtype):
    params = CPU.make_random()
    copies = [torch.zeros(p.numel(), dtype=dtype, device=device) for p in params]
    optimizer = fused_adam.DeepSpeedCPUAdam([{"params": params[:2]}, {"params": params[2:]}])
    reference = fused_adam.DeepSpeedCPUAdam(clone_params(params))
    for step in range(3):
        set_grads(params, step)
        optimizer.step(fp16_param_groups=[copies[:2], copies[2:]])
        assert list_to_bits(copies) == [to_bits(p.to(dtype).flatten()) for p in params]
    assert_optimizers_close(optimizer, run_steps(reference, range(3)), 0)

    with assert_rejected(optimizer, ValueError, r"groups of \[6\] tensors, not of \[2, 4\]"):
        optimizer.step(fp16_param_groups=copies)
    with assert_rejected(optimizer, ValueError, "parameter 0 of group 0: the copy has shape"):
        optimizer.step(fp16_param_groups=[copies[1::-1], copies[2:]])


@pytest.mark.parametrize("nest", [lambda x: x, lambda x: [x], lambda x: [[x]]])
def test_fp16_param_groups_nesting_is_optional(nest):
    copy = torch.zeros(3, dtype=torch.float16)
    fused_adam.DeepSpeedCPUAdam([CPU.make_ones(3)], lr=0.1).step(None, nest(copy))
    assert_all_close(copy, 0.9, rtol=1e-3)


def test_grad_scale_and_bf16_copy_match_deepspeed():
    def run_variant(cls):
        [param] = CPU.make_random(shapes=[(3000,)])
        optimizer, copy = cls([param], betas=(0.8, 0.9)), torch.zeros(3000, dtype=torch.bfloat16)
        bf16_copy = (
            1024,
            lambda _, start, count: torch.empty(count, dtype=torch.bfloat16),
            lambda _, start, count, out: copy[start : start + count].copy_(out),
        )
        set_grads([param], 0)
        # DeepSpeed's AVX2 kernel does not support bf16_copy.
        has_copy = cls is fused_adam.DeepSpeedCPUAdam or optimizer.copy_supported()
        optimizer.step(grad_scale=0.25, bf16_copy=bf16_copy if has_copy else None)
        if has_copy:
            assert to_bits(copy) == to_bits(param.bfloat16())
        return optimizer

    actual = run_variant(fused_adam.DeepSpeedCPUAdam)
    assert_optimizers_close(actual, run_variant(deepspeed.DeepSpeedCPUAdam))


def test_cpu_adam_keeps_its_state_on_the_host(device):
    param = Placement(device).make_ones(3)
    optimizer = fused_adam.DeepSpeedCPUAdam([param], lr=0.1)
    optimizer.step()
    assert_state(optimizer, param)
    assert all(tensor.is_cpu for tensor in optimizer.state[param].values())


@pytest.mark.parametrize(
    "dtype, expected",
    [(torch.bfloat16, torch.bfloat16), (torch.float16, torch.float32), (torch.float32,) * 2],
)
def test_without_fp32_optimizer_states(dtype, expected):
    param = CPU.make_ones(3, dtype=dtype)
    optimizer = fused_adam.DeepSpeedCPUAdam([param], fp32_optimizer_states=False)
    assert run_steps(optimizer, range(1)).state[param]["exp_avg"].dtype == expected


@pytest.mark.parametrize("set_grad_none", [False, True])
def test_set_grad_none(set_grad_none):
    param = CPU.make_ones(1)
    fused_adam.FusedAdam([param], set_grad_none=set_grad_none).zero_grad()
    assert param.grad == (None if set_grad_none else 0)


def test_deepspeed_operator_does_not_shadow_the_package():
    assert FusedAdamBuilder().load().__name__.endswith("fused_adam")
    assert sys.modules["fused_adam"] is fused_adam


def test_grad_scale_by_position():
    param = CPU.make_ones(3, grad=1)
    optimizer = fused_adam.DeepSpeedCPUAdam([param], lr=0.1)
    with assert_rejected(optimizer, TypeError, "both by position and by name"):
        optimizer.step(None, 0.5, grad_scale=0.5)
    optimizer.step(None, 0.5, None)
    assert_state(optimizer, param)


def test_deprecated_step_arguments_must_be_none():
    param = CPU.make_ones(3)
    optimizer = fused_adam.FusedAdam([param], lr=0.1)
    with assert_rejected(optimizer, RuntimeError, "scale is not supported"):
        optimizer.step(scale=2.0)
    with assert_rejected(optimizer, TypeError, "takes only"):
        optimizer.step(gradients=None)
    optimizer.step(None, None, None, scale=None, grad_norms=None, grad_scaler=None)
    assert_state(optimizer, param)


def test_fused_adam_under_grad_scaler():
    param, scaler = CPU.make_ones(3, grad=512), torch.amp.GradScaler("cpu", init_scale=1024)
    optimizer = fused_adam.FusedAdam([param], lr=0.1)
    scaler.scale(torch.ones(()))
    scaler.step(optimizer)
    assert_state(optimizer, param)


@pytest.mark.parametrize("multi_tensor", [False, True])
def test_ops_rounding_differs_per_tensor_and_is_reproducible(multi_tensor):
    def run_variant(steps):
        ops.create_adam(2)
        operand_lists = [[tensor.bfloat16() for tensor in make_operands(4096)] for _ in steps]
        for operands, step in zip(operand_lists, steps, strict=True):
            if multi_tensor:
                call_multi_tensor_adam([operands], step=step)
            else:
                ops.adam_update(2, step, *OPTIONS, *operands)
        return [to_bits(operands[0]) for operands in operand_lists]

    results = run_variant([7, 3, 7, 8, 4, 8])
    assert len(set(results)) == 6
    assert run_variant([7, 3, 7, 8, 4, 8]) == results
