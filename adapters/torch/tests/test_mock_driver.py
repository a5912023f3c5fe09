"""Checks that torch on the mock driver exposes GPU bugs, which all other GPU tests rely on."""

import pytest
import torch
from torch import nn

from assertions import assert_all_close, assert_near, assert_no_sync
from support import run_python

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("driver")]


def test_operator_runs_only_when_its_stream_is_awaited():
    tensor, side_stream = torch.ones(3, device="cuda"), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side_stream):
        tensor.mul_(2)
    assert_all_close(tensor + 1, 2)
    torch.cuda.current_stream().wait_stream(side_stream)
    assert_all_close(tensor + 1, 3)


@pytest.mark.parametrize("recorded, expected", [(False, 7), (True, 1)])
def test_premature_memory_reuse_is_observable(recorded, expected):
    torch.cuda.empty_cache()
    tensor, side_stream = torch.ones(1 << 19, device="cuda"), torch.cuda.Stream()
    side_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side_stream):
        copy = tensor.clone()
    if recorded:
        tensor.record_stream(side_stream)
    del tensor
    assert_all_close(torch.full_like(copy, 7), 7)
    side_stream.synchronize()
    assert_all_close(copy, expected)


def test_copy_to_pinned_memory_is_asynchronous():
    host = torch.zeros(3, pin_memory=True)
    host.copy_(torch.ones(3, device="cuda"), non_blocking=True)
    assert host.is_pinned()
    assert_all_close(host, 0)
    torch.cuda.synchronize()
    assert_all_close(host, 1)


def test_backward_does_not_synchronize_and_matches_cpu():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0)
    model, tokens = nn.Sequential(nn.Embedding(5, 8), layer), torch.arange(5)
    model(tokens)[tokens].exp().mean().backward()
    expected = [param.grad for param in model.parameters()]
    model.zero_grad()
    model, tokens = model.cuda(), tokens.cuda()
    with assert_no_sync():
        model(tokens)[tokens].exp().mean().backward()
    for param, grad in zip(model.parameters(), expected, strict=True):
        assert_near(param.grad, grad, 1e-4)


@pytest.mark.parametrize("read", [torch.Tensor.item, torch.Tensor.cpu, torch.nonzero])
def test_synchronizing_operators_synchronize(read):
    tensor = torch.ones(1, device="cuda")
    with pytest.raises(AssertionError, match="synchronized"), assert_no_sync():
        read(tensor)


@pytest.mark.parametrize("last_layer", [nn.Softmax(0), nn.LogSoftmax(0), nn.RMSNorm(4)], ids=str)
def test_gpu_fused_layers_under_autocast(last_layer):
    model, grads = nn.Sequential(nn.Linear(4, 4), last_layer).cuda(), []
    for autocast in (False, True):
        with torch.autocast("cuda", enabled=autocast):
            loss = model(torch.ones(4, device="cuda"))[0]
        grads.append(torch.autograd.grad(loss, model[0].weight)[0])
    assert_near(*grads, 1e-2)


def test_data_dependent_operators():
    numbers = torch.arange(1, 5, device="cuda")
    assert numbers[numbers > 2].tolist() == [3, 4]
    assert (12 // numbers).tolist() == [12, 6, 4, 3]


@pytest.mark.parametrize("other_device", ["cpu", "cuda:1"])
def test_operands_on_two_devices_are_rejected(other_device):
    with pytest.raises(RuntimeError, match="on the same device"):
        torch.ones(3, device="cuda") + torch.ones(3, device=other_device)


def test_random_numbers_use_the_gpu_generator():
    def draw_random():
        return nn.functional.dropout(torch.rand(20, device="cuda")).tolist()

    cpu_rng_state, gpu_rng_state = torch.get_rng_state(), torch.cuda.get_rng_state()
    first = draw_random()
    assert draw_random() != first
    torch.cuda.set_rng_state(gpu_rng_state)
    assert draw_random() == first
    assert torch.equal(torch.get_rng_state(), cpu_rng_state)


def test_graph_replays_operators():
    tensor, graph = torch.ones(3, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tensor += 2 * tensor
    graph.replay()
    graph.replay()
    assert_all_close(tensor, 9)


@pytest.mark.parametrize(
    "statement, message",
    [
        ("torch._C._cuda_sleep(1)", "a CUDA kernel was launched"),
        ("torch.ones(3).cuda()[torch.tensor([3]).cuda()]", "aten::index failed on the device"),
    ],
)
def test_invalid_device_work_aborts_the_process(statement, message):
    with pytest.raises(AssertionError, match=message):
        run_python("-c", f"import torch; torch.cuda.init(); {statement}")
