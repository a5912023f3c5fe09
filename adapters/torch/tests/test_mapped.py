"""Behavior specific to `offload="mapped"`. Tests that take `placement` also cover this mode."""

import copy
import io

import pytest
import torch

from assertions import assert_no_sync, stall_stream
from mock_driver import DriverCounts
from placements import CPU, GPU, MAPPED, MOMENT_FORMATS
from snapshots import take_snapshot
from support import capture_graph, roundtrip_pickle, run_steps, set_grads

pytestmark = pytest.mark.gpu


def test_pins_only_the_state_and_frees_it(driver):
    run_steps(MAPPED.make_adamw([MAPPED.make_ones(3)]), [0])
    length = (1 << 20) + 1
    param = MAPPED.make_ones(length, dtype=torch.bfloat16)
    driver.mock_driver_reset()
    before = DriverCounts(driver)
    optimizer = MAPPED.make_adamw([param], max_grad_norm=1)
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    peak_pinned_bytes = DriverCounts(driver).peak_pinned_bytes - before.pinned_bytes
    assert 10 * length <= peak_pinned_bytes < 10.1 * length
    assert DriverCounts(driver).peak_device_bytes - before.device_bytes < length
    optimizer.state.clear()
    assert DriverCounts(driver).pinned_bytes - before.pinned_bytes < 0.1 * length


def test_warm_step_does_not_synchronize_and_can_be_captured():
    optimizer = MAPPED.make_adamw([MAPPED.make_ones(5000)], max_grad_norm=1)
    reference = CPU.make_adamw([CPU.make_ones(5000)], max_grad_norm=1)
    optimizer.step()
    with assert_no_sync():
        optimizer.step()
    graph = capture_graph(optimizer.step)
    graph.replay()
    graph.replay()
    for _ in range(4):
        reference.step()
    assert take_snapshot(optimizer) == take_snapshot(reference)


@pytest.mark.parametrize("moments", MOMENT_FORMATS)
def test_state_dict_is_on_the_host_and_includes_the_last_step(moments):
    options = {"dtype": torch.bfloat16, "moments": moments, "ema": 0.9}
    optimizer, file = MAPPED.train_adamw(1, **options), io.BytesIO()
    set_grads(optimizer.param_groups[0]["params"], 1)
    stall_stream()
    optimizer.step()
    torch.save(optimizer.state_dict(), file)
    file.seek(0)
    state_dict = torch.load(file)
    tensors = [t for entry in state_dict["state"].values() for t in entry.values() if t.numel()]
    assert all(tensor.is_cpu for tensor in tensors)
    optimizer.load_state_dict(state_dict)
    assert take_snapshot(run_steps(optimizer, [2])) == take_snapshot(CPU.train_adamw(3, **options))


@pytest.mark.parametrize("clone", [copy.deepcopy, roundtrip_pickle])
def test_optimizer_copy_keeps_its_state_off_the_gpu(clone):
    optimizer = run_steps(MAPPED.make_adamw([param := MAPPED.make_ones(1 << 16)]), [0])
    param.grad, before = None, torch.cuda.memory_allocated()
    optimizer_copy = clone(optimizer)
    assert torch.cuda.memory_allocated() - before < 2 * param.nbytes
    assert take_snapshot(run_steps(optimizer_copy, [1])) == take_snapshot(run_steps(optimizer, [1]))


def test_state_moves_when_offload_changes():
    optimizer = GPU.make_adamw(params := GPU.make_random(shapes=[(1 << 16,)]))
    allocated_bytes = []
    for step, offload in enumerate([False, "mapped", False, "Mapped", True, "mapped"]):
        optimizer.param_groups[0]["offload"] = offload
        run_steps(optimizer, [step])
        allocated_bytes.append(torch.cuda.memory_allocated())
    moment_counts = [round((n - allocated_bytes[1]) / params[0].nbytes) for n in allocated_bytes]
    assert moment_counts == [2, 0, 2, 0, 0, 0]
    assert take_snapshot(optimizer) == take_snapshot(CPU.train_adamw(6, shapes=[(1 << 16,)]))


def test_freed_state_outlives_a_step_on_another_stream():
    param, optimizer = MAPPED.make_param_and_adamw(5000)
    optimizer.step()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        stall_stream()
        optimizer.step()
    optimizer.state.clear()
    torch.cuda.synchronize()
    torch.testing.assert_close(param.detach(), torch.full_like(param, 0.8))


def test_failed_pin_changes_nothing(driver):
    param, optimizer = MAPPED.make_param_and_adamw(5000)
    run_steps(MAPPED.make_adamw([MAPPED.make_ones(3)]), [0])
    driver.mock_driver_fail_allocation(1)
    with pytest.raises(MemoryError, match=r"20000 bytes.*cannot pin"):
        optimizer.step()
    assert not optimizer.state
    optimizer.step()
    torch.testing.assert_close(param.detach(), torch.full_like(param, 0.9))


def test_unknown_offload_mode_is_rejected():
    with pytest.raises(ValueError, match="offload must be False, True or 'mapped', not 'nvme'"):
        CPU.make_adamw([CPU.make_ones(1)], offload="nvme")
