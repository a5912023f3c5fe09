"""GPU-only behavior: torch's streams and graphs, multiple devices, and offload."""

import math

import pytest
import torch

import fused_adam
from assertions import assert_all_close, assert_no_sync, assert_state, stall_stream
from placements import CPU, DTYPES, GPU, MOMENT_FORMATS, OFFLOAD, Placement, require_devices
from snapshots import list_to_bits, take_snapshot, to_bits
from support import capture_graph, get_params, run_steps, set_grads

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("moments", MOMENT_FORMATS)
@pytest.mark.parametrize("master_weights", [True, False])
def test_resident_offloaded_and_mixed_steps_match_cpu(moments, master_weights):
    def run_variant(device, offloads):
        params = [param for dtype in DTYPES for param in Placement(device).make_random(dtype)]
        groups = [{"params": params[i::2], "offload": offloads[i]} for i in range(2)]
        options = {"max_grad_norm": 1, "moments": moments, "master_weights": master_weights}
        optimizer = fused_adam.AdamW(groups, **options)
        return take_snapshot(run_steps(optimizer, range(100))), to_bits(optimizer.grad_norm)

    expected = run_variant("cpu", (False, False))
    for offloads in [(False, False), (True, True), (False, True), ("mapped", True)]:
        assert run_variant("cuda", offloads) == expected


@pytest.mark.parametrize("moments", MOMENT_FORMATS)
@pytest.mark.parametrize("placement", [GPU, OFFLOAD])
def test_device_lr_grad_scale_and_found_inf_match_cpu(placement, moments):
    def run_variant(placement):
        lr, scale = torch.tensor([0.125, 4.0], device=placement.device)
        params = placement.make_random(torch.bfloat16, [(5,), (2049,), (4100,)])
        optimizer = placement.make_adamw(params, lr=lr, max_grad_norm=1, moments=moments)
        optimizer.grad_scale = scale
        for step, found_inf in enumerate([0.0, 1.0, 0.0]):
            optimizer.found_inf = torch.tensor(found_inf, device=placement.device)
            run_steps(optimizer, [step])
        return take_snapshot(optimizer), to_bits(optimizer.grad_norm)

    assert run_variant(placement) == run_variant(CPU)


@pytest.mark.parametrize("placement", [GPU, OFFLOAD])
def test_step_is_ordered_on_the_current_stream(placement):
    param, optimizer = placement.make_param_and_adamw(1 << 24, grad=0)
    optimizer.step()
    optimizer.state[param]["step"].zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        stall_stream()
        param.grad.fill_(0.5)
        optimizer.step()
        result = param.detach().clone()
    torch.cuda.synchronize()
    assert_all_close(result, 0.9)


def test_queued_steps_with_changing_addresses_and_lr():
    def run_variant(placement):
        optimizer = placement.train_adamw(1, max_grad_norm=1)
        params, grads = get_params(optimizer), []
        for step in range(100):
            set_grads(params, step)
            grads.append([param.grad for param in params])
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            stall_stream()
            for step in range(100):
                for param, grad in zip(params, grads[step], strict=True):
                    param.grad = grad
                optimizer.param_groups[0]["lr"] = 0.1 / (step + 1)
                optimizer.step()
        torch.cuda.synchronize()
        return take_snapshot(optimizer)

    assert run_variant(GPU) == run_variant(CPU)


def test_warm_step_does_not_synchronize_under_grad_scaler():
    param = GPU.make_ones(1000)
    optimizer = GPU.make_adamw([param], lr=torch.tensor(0.1, device="cuda"), max_grad_norm=1)
    scaler = torch.amp.GradScaler("cuda")
    scaler.scale(torch.ones((), device="cuda"))

    def step():
        scaler.step(optimizer)
        scaler.update()

    step()
    step()
    torch.cuda.synchronize()
    with assert_no_sync():
        step()
        optimizer.step()
    assert optimizer.state[param]["step"] == 4


def test_warning_is_reported_at_a_later_step():
    param = GPU.make_ones(3)
    optimizer = run_steps(GPU.make_adamw([param]), range(2))
    param.grad[0] = math.nan
    torch.cuda.synchronize()
    with assert_no_sync():
        optimizer.step()
    with pytest.warns(fused_adam.NonFiniteWarning, match="left 1 element"):
        for step in range(3):
            torch.cuda.synchronize()
            run_steps(optimizer, [step])


@pytest.mark.parametrize("max_norm", [None, 10.0])
def test_graph_replays_with_new_lr_between_eager_steps(max_norm):
    captured, eager = GPU.make_ones(3), GPU.make_ones(3, grad=None)
    lr = torch.zeros((), device="cuda")
    groups = [{"params": captured, "lr": lr}, {"params": eager}]
    optimizer = GPU.make_adamw(groups, max_grad_norm=max_norm, capturable=True)
    optimizer.step()
    for tensor in optimizer.state[captured].values():
        tensor.zero_()

    graph = capture_graph(optimizer.step)
    norm, grad = optimizer.grad_norm, captured.grad
    assert_all_close(captured, 1)

    captured.grad, eager.grad = None, grad.clone()
    for lr_value, expected in [(0.1, 0.9), (0.01, 0.89), (0.001, 0.889)]:
        lr.fill_(lr_value)
        graph.replay()
        optimizer.step()
        assert_all_close(captured, expected)
    assert optimizer.state[captured]["step"] == 3
    assert_all_close(eager, 0.7)
    if max_norm:
        assert_all_close(norm, math.sqrt(0.75))


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize(
    "placement, warm, pattern", [(GPU, False, "take one step before"), (OFFLOAD, True, "capture")]
)
def test_unsupported_capture_is_rejected(placement, warm, pattern):
    param, optimizer = placement.make_param_and_adamw(3)
    if warm:
        optimizer.step()
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match=pattern):
        optimizer.step()
    optimizer.step()
    assert_all_close(param, 0.8 if warm else 0.9)


@pytest.mark.parametrize("other_device", ["cpu", "cuda:1"])
def test_multiple_devices_share_norm_lr_and_found_inf(other_device):
    require_devices(other_device)
    first, second = GPU.make_ones(1, grad=3), Placement(other_device).make_ones(1, grad=4)
    lr = torch.tensor(0.1, device="cuda")
    optimizer = GPU.make_adamw([first, second], lr=lr, max_grad_norm=1)
    optimizer.found_inf = torch.ones((), device="cuda")
    optimizer.step()
    optimizer.found_inf.zero_()
    optimizer.step()
    assert optimizer.grad_norm == 5
    assert_state(optimizer, first, m=0.06, v=0.00036)
    assert_state(optimizer, second, m=0.08, v=0.00064)
    assert torch.cuda.current_device() == 0


def test_state_follows_a_model_to_another_device():
    moved = CPU.train_adamw(3)
    for param in get_params(moved):
        param.grad, param.data = None, param.data.cuda()
    assert take_snapshot(run_steps(moved, range(3, 6))) == take_snapshot(CPU.train_adamw(6))


def test_gradient_on_another_device_is_rejected():
    param = CPU.make_ones(3)
    param.data = param.data.cuda()
    with pytest.raises(ValueError, match="the gradient is on cpu, and the weight on cuda:0"):
        GPU.make_adamw([param]).step()


def test_offloaded_state_uses_no_gpu_memory():
    param = GPU.make_ones(1 << 27, dtype=torch.bfloat16)
    optimizer, before = OFFLOAD.make_adamw([param], max_grad_norm=1), torch.cuda.memory_allocated()
    optimizer.step()
    assert torch.cuda.memory_allocated() - before < 1 << 20
    assert all(tensor.is_cpu for tensor in optimizer.state[param].values())


def test_more_elements_than_32_bits_can_index():
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("the GPU has less than 24 GiB free")
    param = GPU.make_ones(2**31 + 17, dtype=torch.bfloat16)
    GPU.make_adamw([param], moments="bf16").step()
    assert list_to_bits(param.aminmax()) == [to_bits(torch.tensor(0.9).bfloat16())] * 2
    del param
    torch.cuda.empty_cache()
