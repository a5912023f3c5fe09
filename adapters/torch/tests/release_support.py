"""Helpers shared by the tests of `release_gradients` and of other accelerators."""

from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fused_adam._backward import buckets
from snapshots import take_snapshot, to_bits
from support import get_params

WIDTH, LAYER_COUNT = 96, 4


class TiedMlp(nn.Module):
    """An MLP with tied input and output weights, one unused parameter and one frozen parameter.

    Its operators are deterministic on every device, which an embedding's backward may not be.
    """

    def __init__(self, device, dtype=torch.bfloat16):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(LAYER_COUNT))
        self.tied = nn.Parameter(torch.randn(WIDTH, 7).T / 4)
        self.unused = nn.Parameter(torch.ones(3))
        self.layers[1].bias.requires_grad_(False)
        self.reentrant = None
        self.layer_order = list(range(LAYER_COUNT))
        self.to(device, dtype)

    def forward(self, seed):
        data = torch.randn(5, 7, generator=torch.Generator().manual_seed(seed)).to(self.tied)
        x = data @ self.tied
        for layer in (self.layers[index] for index in self.layer_order):
            if self.reentrant is None:
                x = layer(x).tanh()
            else:
                x = checkpoint(lambda x, f=layer: f(x).tanh(), x, use_reentrant=self.reentrant)
        return (x @ self.tied.T - data).square().sum()


def make_mlp(placement, dtype=torch.bfloat16, **options):
    """Returns a model and its optimizer, which has two parameter groups."""
    model = TiedMlp(placement.device, dtype)
    named_params = list(model.named_parameters())
    groups = [{"params": named_params[::2]}, {"params": named_params[1::2], "lr": 0.02}]
    return model, placement.make_adamw(groups, **{"lr": 0.01, "weight_decay": 0.1} | options)


@contextmanager
def set_bucket_bytes(byte_count):
    with mock.patch.multiple(buckets, MIN_BUCKET_BYTES=byte_count, MAX_BUCKET_BYTES=byte_count):
        yield


def train_mlp(model, optimizer, release, micro_batches=1, steps=3):
    """Trains, and returns the bits of the weights, the state and each step's gradient norms."""
    norms = []
    for step in range(steps):
        optimizer.param_groups[0]["lr"] *= 0.9
        for index in range(micro_batches):
            loss = model(step * micro_batches + index)
            accumulate = index < micro_batches - 1
            with optimizer.release_gradients(accumulate) if release else nullcontext():
                loss.backward()
        optimizer.step()
        model.zero_grad()
        norms.append((to_bits(optimizer.grad_norm), to_bits(optimizer.grad_norms)))
    return take_snapshot(optimizer), norms


def accumulate_in_f32(optimizer):
    """Makes a standard loop accumulate its rounded gradients in f32, as offloaded release does."""
    accumulated = {}

    def accumulate(param):
        accumulated[param] = accumulated.get(param, 0) + param.grad.float()
        param.grad = None

    def assign_grads(*_):
        while accumulated:
            param, total = accumulated.popitem()
            param.grad_dtype = None
            param.grad = total

    def reset_grads(*_):
        for param in trainable:
            param.grad, param.grad_dtype = None, param.dtype

    trainable = [param for param in get_params(optimizer) if param.requires_grad]
    for param in trainable:
        param.register_post_accumulate_grad_hook(accumulate)
    optimizer.register_step_pre_hook(assign_grads)
    optimizer.register_step_post_hook(reset_grads)


def probe_waits(driver, prepare):
    """Returns each driver wait call of a workload, and whether omitting it changes the result.

    `prepare` returns the workload. The workload returns a function that reads the result, whose
    waits are not counted.
    """

    def run_without_wait(wait_index):
        workload = prepare()
        driver.mock_driver_reset()
        driver.mock_driver_ignore_wait(wait_index)
        read_result = workload()
        call = driver.mock_driver_last_injected_call()
        driver.mock_driver_reset()
        result = read_result()
        torch.cuda.synchronize()
        return result, call

    (expected, _), waits = run_without_wait(2**63), []
    while (outcome := run_without_wait(len(waits)))[1] is not None:
        waits.append((outcome[1].decode(), outcome[0] != expected))
    return waits
