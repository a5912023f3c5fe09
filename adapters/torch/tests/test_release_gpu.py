"""Memory use, transfers and synchronization of `release_gradients` on a GPU."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest import mock

import pytest
import torch

from assertions import assert_all_close, assert_no_sync
from fused_adam._backward.host_gradients import Accumulation
from fused_adam._step import builders
from mock_driver import DriverCounts
from placements import GPU, OFFLOAD
from release_support import make_mlp, probe_waits, set_bucket_bytes, train_mlp
from snapshots import assert_rejected, take_snapshot, to_bits

pytestmark = pytest.mark.gpu

TENSOR_COUNT, LENGTH = 32, 1 << 15
# The size of one bf16 tensor, and of all tensors.
BUCKET_BYTES, MODEL_BYTES = 2 * LENGTH, 2 * LENGTH * TENSOR_COUNT
# Covers the loss, the tensor descriptors and the step's scalars.
SLACK_BYTES = BUCKET_BYTES // 2


@pytest.fixture(autouse=True)
def _use_one_tensor_per_bucket():
    with set_bucket_bytes(BUCKET_BYTES):
        yield


class SumModel:
    """A model whose backward yields gradients from last to first, and saves no activations."""

    def __init__(self, placement, tensor_count=TENSOR_COUNT, **options):
        make_param = partial(placement.make_ones, LENGTH, grad=None, dtype=torch.bfloat16)
        self.params = [make_param() for _ in range(tensor_count)]
        self.optimizer = placement.make_adamw(self.params, **{"lr": 0.125} | options)

    def backward(self, accumulate=False, release=True):
        loss = sum(param.sum() for param in self.params)
        with self.optimizer.release_gradients(accumulate) if release else nullcontext():
            loss.backward()

    def step(self, micro_batches=1, release=True):
        for index in range(micro_batches):
            self.backward(index < micro_batches - 1, release)
        self.optimizer.step()
        self.optimizer.zero_grad()


def measure_peak_bytes(placement, release, **options):
    """Returns the peak bytes that torch allocates on the GPU in one step, including the model."""
    gc.collect()
    before = torch.cuda.memory_allocated()
    model = SumModel(placement, **options)
    model.step(release=release)
    torch.cuda.reset_peak_memory_stats()
    model.step(release=release)
    return torch.cuda.max_memory_allocated() - before


def test_int8_moments_need_about_four_bytes_per_element():
    options = {"moments": "int8", "master_weights": False}
    max_bytes = 4.2 * MODEL_BYTES / 2 + BUCKET_BYTES + SLACK_BYTES
    assert measure_peak_bytes(GPU, release=True, **options) <= max_bytes
    assert measure_peak_bytes(GPU, release=False, **options) >= 6 * MODEL_BYTES / 2


@pytest.mark.parametrize("max_norm", [None, 1])
def test_with_offload_the_gpu_holds_the_weights_and_three_buckets(max_norm):
    max_bytes = MODEL_BYTES + 3 * BUCKET_BYTES + SLACK_BYTES
    assert measure_peak_bytes(OFFLOAD, release=True, max_grad_norm=max_norm) <= max_bytes
    assert measure_peak_bytes(OFFLOAD, release=False, max_grad_norm=max_norm) >= 2 * MODEL_BYTES


@pytest.mark.parametrize("micro_batches", [1, 3])
@pytest.mark.parametrize("max_norm", [None, 1])
def test_each_byte_is_transferred_once(driver, micro_batches, max_norm):
    model = SumModel(OFFLOAD, max_grad_norm=max_norm)
    model.step(micro_batches)
    driver.mock_driver_reset()
    model.step(micro_batches)
    counts = DriverCounts(driver)
    # Device-to-host: each micro-batch's gradients and the weights. Host-to-device: the weights.
    assert 0 <= counts.downloaded_bytes - (micro_batches + 1) * MODEL_BYTES < SLACK_BYTES
    assert 0 <= counts.uploaded_bytes - MODEL_BYTES < SLACK_BYTES


@pytest.mark.parametrize("max_norm", [None, 1])
def test_transfers_overlap_backward(driver, max_norm):
    model, observed = SumModel(OFFLOAD, max_grad_norm=max_norm), []
    model.params[0].register_hook(lambda _: observed.append(DriverCounts(driver)))
    driver.mock_driver_reset()
    model.backward()
    # The worker may lag by two buckets, and the last gradient has not been computed yet.
    assert observed[0].downloaded_bytes >= MODEL_BYTES - 3 * BUCKET_BYTES
    assert (observed[0].uploaded_bytes >= MODEL_BYTES - 3 * BUCKET_BYTES) == (max_norm is None)
    model.optimizer.step()


@pytest.mark.parametrize("placement", [GPU, OFFLOAD], ids=["resident", "offload"])
def test_updates_overlap_backward(placement):
    model, observed = SumModel(placement), []
    model.params[0].register_hook(lambda _: observed.append(len(model.optimizer.state)))
    model.step()
    assert observed[0] >= TENSOR_COUNT - 3
    assert_all_close(torch.stack(model.params), 0.875)


@pytest.mark.usefixtures("driver")
@pytest.mark.parametrize("placement", [GPU, OFFLOAD], ids=["resident", "offload"])
def test_buckets_of_a_warm_step_take_the_native_scan(placement):
    model = SumModel(placement, 3)
    original = builders._add_on_slow_path
    for is_warm in (False, True):
        with mock.patch.object(builders, "_add_on_slow_path", wraps=original) as slow_path:
            model.step()
        assert slow_path.called != is_warm


@contextmanager
def block_worker():
    """Blocks the worker thread until the context exits."""
    unblocked, run = threading.Event(), Accumulation.run

    def run_when_unblocked(*arguments):
        assert unblocked.wait(60)
        run(*arguments)

    with mock.patch.object(Accumulation, "run", run_when_unblocked):
        try:
            yield
        finally:
            unblocked.set()


def test_backward_waits_for_the_host_only_when_the_queue_is_full():
    short, long = SumModel(OFFLOAD, 2), SumModel(OFFLOAD, 4)
    third_grad, fourth_grad = threading.Event(), threading.Event()
    long.params[1].register_hook(lambda _: third_grad.set())
    long.params[0].register_hook(lambda _: fourth_grad.set())
    with ThreadPoolExecutor(1) as executor:
        with block_worker():
            short.backward(accumulate=True)
            future = executor.submit(long.backward, accumulate=True)
            assert third_grad.wait(60)
            assert not fourth_grad.wait(0.1)
        future.result()
    for model in (short, long):
        model.optimizer.step()
        assert_all_close(torch.stack(model.params), 0.875)


def test_resident_buckets_do_not_synchronize():
    model = SumModel(GPU, 3, max_tensor_norm=1)
    model.step()
    torch.cuda.synchronize()
    with assert_no_sync():
        model.step()
    assert_all_close(model.optimizer.grad_norms, LENGTH**0.5)


@pytest.mark.parametrize("accumulate", [False, True])
def test_each_wait_is_needed(driver, accumulate):
    """Uses a single batch, because the Rust tests cover the ring buffer's and stepper's waits."""
    optimizer = OFFLOAD.make_adamw([param := OFFLOAD.make_ones(100, grad=None)])

    def run_workload(slope):
        with optimizer.release_gradients(accumulate):
            (param * slope).sum().backward()
        optimizer.step()
        observed = param.clone()
        return lambda: (to_bits(observed), to_bits(optimizer.state[param]["exp_avg"]))

    def prepare_workload():
        # Fills the ring buffer and freed memory with stale values that differ from the next step's.
        run_workload(torch.full_like(param, -3))
        optimizer.state.clear()
        param.data.fill_(1)
        torch.cuda.synchronize()
        return lambda: run_workload(torch.full_like(param, 0.5))

    needed = [call for call, is_needed in probe_waits(driver, prepare_workload) if is_needed]
    # The worker's stream waits for the gradient, the host for that stream and for each download,
    # and the step's stream for the upload. If the worker steps, the caller's stream waits for it.
    final_waits = ["cuEventSynchronize" if accumulate else "cuStreamWaitEvent", "cuStreamWaitEvent"]
    download_waits = ["cuStreamWaitEvent", "cuStreamSynchronize", "cuEventSynchronize"]
    assert needed == download_waits + final_waits


@pytest.mark.parametrize("placement", [GPU, OFFLOAD], ids=["resident", "offload"])
def test_backward_on_another_stream(placement):
    expected = train_mlp(*make_mlp(placement), release=False)
    model, optimizer = make_mlp(placement)
    side_stream, forward = torch.cuda.Stream(), model.forward

    def forward_on_side_stream(seed):
        side_stream.wait_stream(torch.cuda.current_stream())
        with side_stream:
            loss = forward(seed)
        torch.cuda.current_stream().wait_stream(side_stream)
        return loss

    model.forward = forward_on_side_stream
    assert train_mlp(model, optimizer, release=True) == expected


def test_capture_accepts_resident_and_rejects_offloaded_buckets():
    eager, replayed = (SumModel(GPU, 3, max_tensor_norm=1) for _ in range(2))
    offloaded = SumModel(OFFLOAD, 1)
    graph, side_stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side_stream.wait_stream(torch.cuda.current_stream())
    with side_stream:
        replayed.step()
    with torch.cuda.graph(graph, stream=side_stream):
        replayed.step()
        with pytest.raises(RuntimeError, match="a graph cannot capture it"):
            offloaded.backward()
    for _ in range(2):
        graph.replay()
    for _ in range(3):
        eager.step()
    assert take_snapshot(replayed.optimizer) == take_snapshot(eager.optimizer)
    assert to_bits(replayed.optimizer.grad_norms) == to_bits(eager.optimizer.grad_norms)


@pytest.mark.parametrize("max_norm", [None, 1])
def test_host_memory_is_bounded_and_reused(driver, max_norm):
    model = SumModel(OFFLOAD, max_grad_norm=max_norm)
    driver.mock_driver_reset()
    before = DriverCounts(driver).pinned_bytes
    model.step()
    # The ring holds at most half of a pass: of one bucket's weights and gradients, or all weights.
    max_bytes = (MODEL_BYTES / 2 if max_norm else 0) + 3 * BUCKET_BYTES
    assert DriverCounts(driver).peak_pinned_bytes - before < max_bytes
    accumulators = model.optimizer._release._processor.host_gradients._accumulators
    buffers = [buffer for _, buffer in accumulators.values()]
    assert sum(buffer.nbytes for buffer in buffers) == (2 * MODEL_BYTES if max_norm else 0)
    pinned_bytes = DriverCounts(driver).pinned_bytes
    model.step()
    assert DriverCounts(driver).pinned_bytes <= pinned_bytes
    next_buffers = [buffer for _, buffer in accumulators.values()]
    assert list(map(id, next_buffers)) == list(map(id, buffers))


@pytest.mark.parametrize("accumulate", [False, True])
def test_recovers_from_each_failed_driver_allocation(driver, accumulate):
    messages = []
    SumModel(OFFLOAD, 1).step()
    for index in range(100):
        model = SumModel(OFFLOAD, 1)
        loss, before = model.params[0].sum(), take_snapshot(model.optimizer)
        try:
            # The failure is injected after torch's allocations for backward.
            with set_bucket_bytes(MODEL_BYTES), model.optimizer.release_gradients(accumulate):
                loss.backward()
                driver.mock_driver_reset()
                driver.mock_driver_fail_allocation(index)
            model.optimizer.step()
        except (MemoryError, RuntimeError) as error:
            messages.append(f"{error!r}")
            is_updated = "had already been updated" in str(vars(error).get("__notes__"))
            assert is_updated == (take_snapshot(model.optimizer) != before)
            if not is_updated:
                model.optimizer.zero_grad()
                model.step()
        failed_call = driver.mock_driver_last_injected_call()
        driver.mock_driver_reset()
        assert_all_close(model.params[0], 0.875)
        if failed_call is None:
            break
    assert sum("MemoryError" in text and "cannot pin" in text for text in messages) >= 2
    assert all("memory" in text.lower() for text in messages), messages


def test_host_out_of_memory_for_accumulated_gradients():
    model = SumModel(OFFLOAD, 2, max_grad_norm=1)
    error = RuntimeError("can't allocate memory")
    failure = mock.patch.object(torch, "empty_like", side_effect=error)
    pattern = f"(?s){4 * LENGTH} bytes of host.*no weight had"
    with assert_rejected(model.optimizer, MemoryError, pattern), failure:
        model.backward()
    model.optimizer.zero_grad()
    model.step()
    assert_all_close(torch.stack(model.params), 0.875)
