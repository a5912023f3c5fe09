"""Concurrent use of one optimizer, and of the operators, from several threads."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from assertions import assert_all_close
from fused_adam import ops
from placements import OPTIMIZER_CLASSES, Placement
from snapshots import take_snapshot

THREAD_COUNT, STEPS = 4, 25


def run_in_threads(run_worker):
    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        list(pool.map(run_worker, range(THREAD_COUNT)))


@pytest.mark.parametrize("cls", OPTIMIZER_CLASSES)
def test_threads_step_and_save_one_optimizer(device, cls):
    shared = cls([Placement(device).make_ones(5000) for _ in range(2)])
    reference = cls([Placement(device).make_ones(5000) for _ in range(2)])

    def run_worker(_):
        for _ in range(STEPS):
            shared.step()
            first, second = shared.state_dict()["state"].values()
            assert first["step"] == second["step"]

    run_in_threads(run_worker)
    for _ in range(THREAD_COUNT * STEPS):
        reference.step()
    assert take_snapshot(shared) == take_snapshot(reference)


@pytest.mark.parametrize("multi_tensor", [False, True])
def test_threads_call_the_operators(device, multi_tensor):
    ops.create_adam(0)

    def run_worker(thread_index):
        p, g, m, v = (torch.full((5000,), x, device=device) for x in (1.0, 0.5, 0.0, 0.0))
        options = 0.001 * thread_index, 0.9, 0.999, 1e-8
        for step in range(1, STEPS + 1):
            if multi_tensor:
                ops.multi_tensor_adam(0, g, [[g], [p], [m], [v]], *options, step, 1, 1, 0)
            else:
                ops.adam_update(0, step, *options, 0, True, p, g, m, v)
        assert_all_close(p, 1 - options[0] * STEPS, rtol=1e-5)

    run_in_threads(run_worker)
