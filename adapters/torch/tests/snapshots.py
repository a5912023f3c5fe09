"""Bitwise comparison of tensors and of optimizer state."""

from contextlib import contextmanager

import pytest
import torch
from torch import Tensor

from support import get_params


def to_bits(value):
    """Returns a value that compares equal only for the same dtype, shape and bit pattern."""
    if not isinstance(value, Tensor):
        return value
    # For a DTensor, use the local shard.
    value = getattr(value, "_local_tensor", value)
    flat = torch.empty(value.numel(), dtype=value.dtype).copy_(value.detach().flatten())
    return value.dtype, value.shape, flat.view(torch.uint8).numpy().tobytes() if len(flat) else b""


def list_to_bits(values):
    return [to_bits(value) for value in values]


def dict_to_bits(entry):
    return {key: to_bits(value) for key, value in entry.items()}


def take_snapshot(optimizer, params=None):
    """Returns `to_bits` of the weights and all optimizer state."""
    entries = ((param, optimizer.state.get(param, {})) for param in params or get_params(optimizer))
    return [(to_bits(param), dict_to_bits(entry)) for param, entry in entries]


@contextmanager
def assert_rejected(optimizer, error, match, params=None):
    """Asserts that the block raises `error` and leaves the weights and state unchanged."""
    before = take_snapshot(optimizer, params)
    with pytest.raises(error, match=match):
        yield
    assert take_snapshot(optimizer, params) == before


def assert_step_rejected(optimizer, error, match, params=None):
    with assert_rejected(optimizer, error, match, params):
        optimizer.step()
