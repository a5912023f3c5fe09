"""Helpers shared by the tests of Trainer, accelerate and Lightning."""

from dataclasses import dataclass, field

import pytest
import torch
from torch import nn

STEPS = 8
# Smaller than every gradient norm in these runs, so that every step is clipped.
MAX_NORM = 0.25
# The large eps makes the update's magnitude depend on the clip factor.
ADAM_OPTIONS = {"lr": 0.05, "betas": (0.8, 0.95), "eps": 1e-2, "weight_decay": 0.1}


@dataclass
class Curves:
    """The losses and gradient norms that a run logged."""

    losses: list[float] = field(default_factory=list)
    norms: list[float] = field(default_factory=list)

    def assert_close(self, expected, tolerance=1e-4):
        assert len(self.losses) >= len(self.norms) >= STEPS // 2
        assert min(norm for norm in expected.norms if norm == norm) > MAX_NORM
        assert self.losses == pytest.approx(expected.losses, rel=tolerance)
        assert self.norms == pytest.approx(expected.norms, rel=tolerance, nan_ok=True)


def make_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 24), nn.Tanh(), nn.Linear(24, 8))


def make_batches(count, rank=0):
    generator = torch.Generator().manual_seed(rank)
    return list(2 * torch.randn(count, 4, 8, generator=generator))


def compute_loss(model, batch):
    return (model(batch).float() - batch.roll(1, 1)).square().mean()
