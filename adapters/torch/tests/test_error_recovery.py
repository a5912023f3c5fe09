"""Steps during a graph capture, after an error in mid-step, and on a GPU that is out of memory."""

import copy
import gc
import itertools
import pickle
from ctypes import c_uint64
from unittest import mock

import pytest
import torch

from assertions import assert_state
from fused_adam import _optimizer
from fused_adam._step import grad_norm
from placements import CPU, GPU, Placement, require_devices
from snapshots import assert_rejected, assert_step_rejected, take_snapshot
from support import clone_params, roundtrip_state, run_steps

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")]


@pytest.mark.parametrize("other_device, name", [("cpu", "the CPU"), ("cuda:1", "cuda:1")])
def test_capture_rejects_gradients_on_another_device(other_device, name):
    require_devices(other_device)
    optimizer = run_steps(CPU.make_adamw([Placement(other_device).make_ones(3)]), range(1))
    before = take_snapshot(optimizer)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        with pytest.raises(RuntimeError, match=f"cannot capture the step of parameters on {name}"):
            optimizer.step()
        optimizer.zero_grad()
        optimizer.step()
    assert take_snapshot(optimizer) == before


@pytest.mark.parametrize("devices", [("cuda", "cpu", "cuda"), ("cuda:1", "cpu", "cuda:0")])
def test_step_aborted_after_the_norm_has_no_effect(devices):
    require_devices(*devices)

    def make_warm_optimizer(devices):
        shapes = zip(devices, [5, 2049, 4100], strict=True)
        params = [Placement(device).make_ones(length) for device, length in shapes]
        return run_steps(CPU.make_adamw(params, max_grad_norm=1), [0])

    optimizer = make_warm_optimizer(devices)
    with mock.patch.object(grad_norm, "reduce_global_sum", side_effect=KeyboardInterrupt):
        assert_step_rejected(optimizer, KeyboardInterrupt, None)
    actual = take_snapshot(run_steps(optimizer, [1]))
    assert actual == take_snapshot(run_steps(make_warm_optimizer(("cpu",) * 3), [1]))


def exhaust_gpu_memory(driver, cached_bytes):
    """Leaves no free GPU memory except `cached_bytes` in torch's caching allocator."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.empty(cached_bytes, dtype=torch.uint8, device="cuda")
    driver.mock_driver_fill_devices()


def test_driver_out_of_memory_empties_torch_cache(driver):
    param, optimizer = GPU.make_param_and_adamw(3)
    exhaust_gpu_memory(driver, cached_bytes=64 << 20)
    reserved = torch.cuda.memory_reserved()
    optimizer.step()
    assert torch.cuda.memory_reserved() == reserved - (64 << 20)
    assert_state(optimizer, param)


def test_out_of_memory_is_reported_and_step_can_be_retried(driver):
    param, optimizer = GPU.make_param_and_adamw(3)
    exhaust_gpu_memory(driver, cached_bytes=0)
    assert_step_rejected(optimizer, torch.OutOfMemoryError, "even with torch's cache emptied")
    driver.mock_driver_reset()
    optimizer.step()
    assert_state(optimizer, param)


def test_first_step_recovers_from_any_failed_allocation(driver):
    failed_calls = set()
    for index in itertools.count():
        param, optimizer = GPU.make_param_and_adamw(3, max_grad_norm=1)
        driver.mock_driver_fail_allocation(index)
        try:
            optimizer.step()
        except MemoryError:
            # Emptying the GPU cache frees no host memory, so the caller must retry.
            assert driver.mock_driver_last_injected_call() == b"cuMemHostAlloc"
            optimizer.step()
        call = driver.mock_driver_last_injected_call()
        driver.mock_driver_reset()
        assert_state(optimizer, param)
        if call is None:
            break
        failed_calls.add(call)
    assert {b"cuMemAlloc_v2", b"cuMemHostAlloc", b"cuEventCreate"} <= failed_calls


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("first_device", ["cpu", "cuda:1"])
def test_failed_call_completes_aborts_or_poisons_the_step(driver, first_device, offload):
    params = [Placement(first_device).make_ones(3), GPU.make_ones(3)]
    optimizer = run_steps(CPU.make_adamw(params, offload=offload), range(2))
    weights = clone_params(params)
    state = roundtrip_state(optimizer)
    before = take_snapshot(optimizer)
    after, poisoned_count = take_snapshot(run_steps(optimizer, [1])), 0
    run, failed_calls = _optimizer.step_parameters, []

    for index in itertools.count():
        for param, weight in zip(params, weights, strict=True):
            param.data.copy_(weight.data)
        optimizer.load_state_dict(copy.deepcopy(state))

        def run_with_failure(*arguments, index=index):
            driver.mock_driver_reset()
            driver.mock_driver_fail_calls(c_uint64(index), c_uint64(index))
            try:
                return run(*arguments)
            finally:
                failed_calls.append(driver.mock_driver_last_injected_call())
                driver.mock_driver_reset()

        try:
            with mock.patch.object(_optimizer, "step_parameters", run_with_failure):
                optimizer.step()
            assert take_snapshot(optimizer) == after
        except RuntimeError as error:
            if "partly written" not in str(error):
                assert take_snapshot(optimizer) == before
                continue
            poisoned_count += 1
            for call in (optimizer.step, optimizer.state_dict, lambda: pickle.dumps(optimizer)):
                with assert_rejected(optimizer, RuntimeError, "interrupted.* load_state_dict"):
                    call()
        if failed_calls[-1] is None:
            break
    assert poisoned_count >= 2
