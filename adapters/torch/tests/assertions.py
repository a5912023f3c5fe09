"""Assertions on approximate values, on stream synchronization and on the operators that run."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from support import get_params


def stall_stream():
    """Keeps the current stream busy for about half a second."""
    torch.cuda._sleep(10**9)


@contextmanager
def assert_no_sync():
    """Fails if the host synchronizes with the current stream, through torch or the crate."""
    stall_stream()
    event = torch.cuda.current_stream().record_event()
    yield
    assert not event.query(), "the host synchronized with the stream"
    event.synchronize()


def assert_all_close(tensor, value, rtol=1e-6):
    actual = tensor.detach().cpu().double()
    torch.testing.assert_close(actual, torch.full_like(actual, value), rtol=rtol, atol=0)


def assert_state(optimizer, param, p=0.9, m=0.05, v=0.00025):
    """Checks the moments too, because the update is almost invariant to the gradient's scale."""
    assert_all_close(param, p)
    assert_all_close(optimizer.state[param]["exp_avg"], m)
    assert_all_close(optimizer.state[param]["exp_avg_sq"], v)


def assert_near(actual, expected, tolerance=1e-6):
    """`tolerance` is relative to the largest magnitude in `expected`."""
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    max_magnitude = expected.abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * max_magnitude)


def assert_optimizers_close(optimizer, reference, tolerance=1e-6):
    """Compares the weights and every moment."""
    for param, reference_param in zip(get_params(optimizer), get_params(reference), strict=True):
        assert_near(param, reference_param, tolerance)
        entry = reference.state.get(reference_param, {})
        expected = {key: value for key, value in entry.items() if "exp_avg" in key}
        assert {key for key in optimizer.state.get(param, {}) if "exp_avg" in key} == set(expected)
        for key, value in expected.items():
            assert_near(optimizer.state[param][key], value, tolerance)


def assert_state_device(placement, optimizer):
    device_types = {state["exp_avg"].device.type for state in optimizer.state.values()}
    assert device_types == {"cpu" if placement.offload is True else placement.device}


@contextmanager
def assert_no_torch_norm():
    """Fails if torch computes a norm, which would be a second pass over the gradients."""
    second_pass = mock.Mock(side_effect=AssertionError("torch took a norm"))
    with (
        mock.patch.object(torch, "_foreach_norm", second_pass),
        mock.patch.object(torch.linalg, "vector_norm", second_pass),
    ):
        yield


class GpuElementCounter(TorchDispatchMode):
    """Counts the GPU tensor elements that operators create or write."""

    element_count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if not func.is_view:
            tensors = (leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor))
            self.element_count += sum(tensor.numel() for tensor in tensors if tensor.is_cuda)
        return result
