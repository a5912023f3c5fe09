"""Devices, offload modes and dtypes that tests run with, and factories for each placement."""

from dataclasses import dataclass

import pytest
import torch
from torch.nn import Parameter

import fused_adam
from support import run_steps

OPTIMIZER_CLASSES = [
    fused_adam.Adam,
    fused_adam.AdamW,
    fused_adam.FusedAdam,
    fused_adam.DeepSpeedCPUAdam,
]
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
HALF_DTYPES = [torch.float16, torch.bfloat16]
MOMENT_FORMATS = ["f32", "bf16", "int8"]
SHAPES = [(5, 3), (1,), (0,), (), (33, 70), (2, 3, 4, 5)]


@dataclass(frozen=True)
class Placement:
    """The device of a test's parameters, and the `offload` mode of their optimizer state."""

    device: str
    offload: bool | str = False

    def make_ones(self, *shape, grad=0.5, dtype=torch.float32):
        param = Parameter(torch.ones(shape, dtype=dtype, device=self.device))
        param.grad = None if grad is None else torch.full_like(param, grad)
        return param

    def make_random(self, dtype=torch.float32, shapes=SHAPES):
        generator = torch.Generator().manual_seed(1)
        tensors = (torch.randn(shape, generator=generator) for shape in shapes)
        return [Parameter(tensor.to(self.device, dtype)) for tensor in tensors]

    def make_adamw(self, params, **options):
        """With the defaults, one step from p = 1, g = 0.5 gives p = 0.9, m = 0.05, v = 0.00025."""
        defaults = {"lr": 0.1, "weight_decay": 0, "offload": self.offload}
        return fused_adam.AdamW(params, **defaults | options)

    def make_param_and_adamw(self, *shape, grad=0.5, dtype=torch.float32, **options):
        param = self.make_ones(*shape, grad=grad, dtype=dtype)
        return param, self.make_adamw([param], **options)

    def train_adamw(self, step_count, dtype=torch.float32, shapes=SHAPES, **options):
        """Returns an optimizer of random parameters after `step_count` steps."""
        optimizer = self.make_adamw(self.make_random(dtype, shapes), **options)
        return run_steps(optimizer, range(step_count))


CPU, CPU_OFFLOAD = Placement("cpu"), Placement("cpu", offload=True)
GPU, OFFLOAD = Placement("cuda"), Placement("cuda", offload=True)
MAPPED = Placement("cuda", offload="mapped")


def make_pytest_params(**placements):
    """Uses each keyword as the test ID, and marks the placements that need a GPU."""
    marks = {"cpu": (), "cuda": pytest.mark.gpu}
    return [pytest.param(p, id=name, marks=marks[p.device]) for name, p in placements.items()]


def require_devices(*devices):
    if "cuda:1" in devices and torch.cuda.device_count() < 2:
        pytest.skip("torch finds only one GPU")
