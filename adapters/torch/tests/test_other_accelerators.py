"""Offload on a device that the crate does not support natively.

A GPU that is patched to count as unsupported has real streams. The mock driver's other accelerator
has no streams, but is not a CUDA device at all.
"""

import ctypes
import os
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import fused_adam
from fused_adam import ops
from fused_adam._step import executor, torch_fallback, transfers
from fused_adam._utils import devices, validation
from mock_driver import DriverCounts
from placements import CPU, DTYPES, MOMENT_FORMATS, OFFLOAD, SHAPES, Placement
from release_support import make_mlp, probe_waits, set_bucket_bytes, train_mlp
from snapshots import assert_step_rejected, list_to_bits, take_snapshot, to_bits
from support import roundtrip_state, run_python, run_steps, set_grads

pytestmark = pytest.mark.gpu

# Large enough that batches wrap around the ring buffer, split tensors and span several tensors.
LARGE_SHAPES = [(40_001,), *SHAPES, (3, 2048)]


@pytest.fixture
def unsupported_gpu(monkeypatch):
    for module in (transfers, torch_fallback, validation):
        monkeypatch.setattr(module, "is_foreign", lambda tensor: tensor.is_cuda)
    # Otherwise the native module would recognize CUDA tensors without calling Python.
    monkeypatch.setattr(devices, "HAS_INSPECTOR", False)
    # Opening a GPU returns None.
    monkeypatch.setattr(executor, "get_native_device", {None: devices.get_native_device(None)}.get)


def check_steps_match_cpu(device):
    def run_variant(placement, dtype, options):
        params = placement.make_random(dtype, LARGE_SHAPES)
        params[-2].data = params[-2].data.contiguous(memory_format=torch.channels_last)
        optimizer = run_steps(placement.make_adamw(params, **options), range(2))
        optimizer.load_state_dict(roundtrip_state(optimizer))
        # On a GPU, torch divides by multiplying with the reciprocal, which rounds differently.
        optimizer.set_master_weight(params[0], optimizer.master_weight(params[0]) * 0.3)
        set_grads(params, 2)
        params[1].grad = params[1].grad.T.contiguous().T
        norm = fused_adam.clip_grad_norm_(optimizer, 100)
        optimizer.step()
        norms = norm, optimizer.grad_norm, optimizer.grad_norms
        return take_snapshot(optimizer), list_to_bits(norms)

    extras = {"max_grad_norm": 1}, {"max_tensor_norm": 2, "ema": 0.9}, {"master_weights": False}
    for dtype, moments, extra in zip(DTYPES, MOMENT_FORMATS, extras, strict=True):
        options = {"moments": moments, **extra}
        actual = run_variant(Placement(device, offload=True), dtype, options)
        assert actual == run_variant(CPU, dtype, options)


def check_copies_match_cpu(device):
    def run_variant(device):
        params = CPU.make_random(shapes=LARGE_SHAPES)
        copies = [torch.zeros(shape, dtype=torch.bfloat16, device=device) for shape in LARGE_SHAPES]
        optimizer = fused_adam.DeepSpeedCPUAdam(params, lr=0.1)
        set_grads(params, 0)
        optimizer.step(fp16_param_groups=copies)
        # DeepSpeed gives each tensor a slice of one flat buffer.
        flat = torch.zeros(50_000, dtype=torch.float16, device=device)
        ops.create_adam(7)
        state = (optimizer.state[params[0]][key] for key in ("exp_avg", "exp_avg_sq"))
        tensors = params[0].data, params[0].grad, *state, flat[3 : 3 + len(params[0])]
        ops.adam_update_copy(7, 2, 0.1, 0.9, 0.999, 1e-8, 0, True, *tensors)
        ops.destroy_adam(7)
        assert to_bits(tensors[-1]) == to_bits(params[0].half())
        return take_snapshot(optimizer), list_to_bits((*copies, flat))

    assert run_variant(device) == run_variant("cpu")


def check_release_matches_standard_step(device):
    def run_variant(max_norm, release):
        mlp = make_mlp(Placement(device, offload=True), torch.float32, max_grad_norm=max_norm)
        return train_mlp(*mlp, release, micro_batches=2, steps=2)

    for max_norm in (None, 0.5):
        with set_bucket_bytes(10_000):
            assert run_variant(max_norm, release=True) == run_variant(max_norm, release=False)


def check_views_train_unless_they_overlap(device):
    def make_optimizer(*slices):
        params = [torch.nn.Parameter(flat[span]) for span in slices]
        set_grads(params, 0)
        return Placement(device, offload=True).make_adamw(params)

    flat = torch.zeros(9, device=device)
    assert_step_rejected(make_optimizer(slice(0, 5), slice(4, 9)), ValueError, "overlaps")
    make_optimizer(slice(1, 4), slice(4, 8)).step()
    assert flat.abs().tolist() == pytest.approx([0, *[0.1] * 7, 0])


def check_fallback_or_error_without_offload(device):
    param = Placement(device).make_ones(3)
    optimizer = fused_adam.FusedAdam([param])
    assert_step_rejected(optimizer, ValueError, "any other accelerator needs offload=True")
    optimizer = Placement(device).make_adamw([param])
    optimizer.step()
    assert optimizer.state[param]["exp_avg"].device == param.device
    assert param.tolist() == pytest.approx([0.9] * 3)


CHECKS = [
    check_steps_match_cpu,
    check_copies_match_cpu,
    check_release_matches_standard_step,
    check_views_train_unless_they_overlap,
]
NON_CUDA_CHECKS = [*CHECKS, check_fallback_or_error_without_offload]


@pytest.mark.usefixtures("unsupported_gpu")
@pytest.mark.parametrize("check", CHECKS)
def test_with_torch_streams(check):
    check("cuda")


@pytest.mark.usefixtures("driver")
def test_on_a_non_cuda_device():
    # A process cannot change its accelerator, so this needs a subprocess.
    assert run_python(__file__).split() == [check.__name__ for check in NON_CUDA_CHECKS]


@pytest.mark.usefixtures("unsupported_gpu")
@pytest.mark.parametrize("max_norm, download_count", [(None, 2), (1, 3)])
def test_transfer_and_pinned_byte_counts(driver, max_norm, download_count):
    param = OFFLOAD.make_ones(100_000, dtype=torch.bfloat16)
    optimizer = OFFLOAD.make_adamw([param], max_grad_norm=max_norm)
    driver.mock_driver_reset()
    with mock.patch.object(torch, "empty", wraps=torch.empty) as empty:
        optimizer.step()
    counts = DriverCounts(driver)
    assert counts.downloaded_bytes == download_count * param.nbytes
    assert (counts.uploaded_bytes, counts.pageable_copies) == (param.nbytes, 0)
    # Powers of two, which torch does not round up.
    pinned = [call.args[0] for call in empty.call_args_list if call.kwargs.get("pin_memory")]
    assert pinned == [1 << 17] * 2


@pytest.mark.usefixtures("unsupported_gpu")
@pytest.mark.parametrize("copy_only", [False, True])
def test_each_wait_is_needed(driver, copy_only):
    """The previous step is on another stream, the gradient is pending, and a read follows."""
    values, side_stream = torch.arange(16 * 2048) / 1024, torch.cuda.Stream()
    on_gpu = values.cuda()

    def prepare_workload():
        param = torch.nn.Parameter((values if copy_only else on_gpu).clone())
        param.grad = torch.ones_like(param)
        copy = torch.zeros_like(on_gpu, dtype=torch.half) if copy_only else None
        optimizer = fused_adam.DeepSpeedCPUAdam([param], lr=0.5)
        torch.cuda.synchronize()
        with side_stream:
            optimizer.step(fp16_param_groups=copy)
        param.grad.fill_(-0.5)
        if copy_only:
            copy.zero_()

        def run_workload():
            optimizer.step(fp16_param_groups=copy)
            result = (copy if copy_only else param).clone()
            return lambda: (to_bits(result), take_snapshot(optimizer))

        return run_workload

    needed = [is_needed for _, is_needed in probe_waits(driver, prepare_workload)]
    # Waits for the caller's stream and the previous step, for each of the 8 batches, for the 4
    # batches that reuse a ring slot, and for the last upload.
    assert len(needed) == 2 + 8 + 4 + 1
    # With copy_only there is no download, so the host must wait only to reuse a ring slot. The copy
    # also overwrites everything that the previous step wrote.
    assert needed.count(False) == (4 + 1 if copy_only else 0)


@pytest.mark.usefixtures("unsupported_gpu")
def test_failed_pin_is_recoverable_and_failed_copy_poisons_the_optimizer():
    optimizer = OFFLOAD.make_adamw([OFFLOAD.make_ones(3)])
    empty = torch.empty

    def fail_to_pin(*sizes, pin_memory=False, **options):
        if pin_memory:
            raise RuntimeError("out of memory")
        return empty(*sizes, **options)

    with mock.patch.object(torch, "empty", fail_to_pin):
        assert_step_rejected(optimizer, MemoryError, "cannot pin 32768 bytes")
    optimizer.step()
    error = RuntimeError("link down")
    failure = mock.patch.object(transfers.TorchTransfers, "copy", side_effect=error)
    with failure, pytest.raises(RuntimeError, match=r"link down.*restore both"):
        optimizer.step()
    with pytest.raises(RuntimeError, match="interrupted"):
        optimizer.step()


if __name__ == "__main__":
    ctypes.CDLL(Path(os.environ["MOCK_DRIVER_OPERATORS"]).with_name("accelerator.so"))
    torch.utils.rename_privateuse1_backend("npu")
    module = SimpleNamespace(is_available=lambda: True, _is_in_bad_fork=lambda: True)
    torch._register_device_module("npu", module)
    for check in NON_CUDA_CHECKS:
        check("npu")
        print(check.__name__)
