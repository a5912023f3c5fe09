"""Using or freeing an optimizer must not invalidate an unrelated CUDA graph capture."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from assertions import assert_all_close
from placements import Placement

pytestmark = pytest.mark.gpu


def run_during_capture(function, thread):
    counter, graph = torch.zeros(3, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), ThreadPoolExecutor(1) as executor:
        counter += 1
        if thread == "same":
            function()
        else:
            executor.submit(function).result()
    graph.replay()
    graph.replay()
    assert_all_close(counter, 2)


@pytest.mark.parametrize("thread", ["same", "other"])
@pytest.mark.parametrize("offload", [False, True, "mapped"])
def test_optimizer_is_garbage_collected(offload, thread):
    placement = Placement("cuda", offload)
    param = placement.make_ones(5000)
    owner = [placement.make_adamw([param], max_grad_norm=1e3)]
    owner[0].step()
    executor = weakref.ref(owner[0]._executor)

    def collect():
        owner.clear()
        gc.collect()
        assert executor() is None

    run_during_capture(collect, thread)
    assert_all_close(param, 0.9)


def test_optimizer_steps_on_another_stream():
    placement, stream = Placement("cuda"), torch.cuda.Stream()
    param, optimizer = placement.make_param_and_adamw(5000)
    optimizer.step()

    def step():
        with torch.cuda.stream(stream):
            optimizer.step()

    run_during_capture(step, "other")
    stream.synchronize()
    assert_all_close(param, 0.8)
