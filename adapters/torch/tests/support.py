"""Helpers that step, copy and serialize an optimizer, or run a Python subprocess."""

import io
import os
import pickle
import subprocess
import sys
from pathlib import Path

import torch
from torch.nn import Parameter

import fused_adam

REPOSITORY = Path(__file__).parents[3]


def run_python(*arguments, device="cuda"):
    """Runs Python, asserts success and returns stdout. `device="cpu"` hides all GPUs."""
    env = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    command = [sys.executable, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | env)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def get_params(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def clone_params(params):
    return [Parameter(param.detach().clone()) for param in params]


def set_grads(params, step):
    """Sets random gradients that depend only on `step` and the shapes."""
    generator = torch.Generator().manual_seed(step)
    for param in params:
        param.grad = torch.empty_like(param).copy_(torch.randn(param.shape, generator=generator))


def run_steps(optimizer, steps):
    for step in steps:
        set_grads(get_params(optimizer), step)
        optimizer.step()
    return optimizer


def run_steps_with_f32_copy(optimizer, f32_optimizer, steps):
    """Steps both optimizers with the same gradients, rounded to the dtype of `optimizer`'s."""
    for step in steps:
        run_steps(optimizer, [step])
        for param, f32_param in zip(get_params(optimizer), get_params(f32_optimizer), strict=True):
            f32_param.grad = param.grad.float()
        f32_optimizer.step()


def run_scaled_step(scaler, optimizer, loss):
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()


def capture_graph(function):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        function()
    return graph


def roundtrip_state(optimizer):
    """Returns the state dict after a round trip through `torch.save` and `torch.load`."""
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def roundtrip_pickle(value):
    return pickle.loads(pickle.dumps(value))


def read_moment(optimizer, param, key):
    """Returns the moment `key` as an f32 CPU tensor, whatever its storage format."""
    [cpu_param] = clone_params([param.cpu()])
    reader = fused_adam.AdamW([cpu_param])
    reader.load_state_dict(reader.state_dict() | {"state": {0: optimizer.state[param]}})
    return reader.state[cpu_param][key]


def flush_warnings(optimizer):
    """A GPU reports a warning at a later step, so this steps an empty tensor until it arrives."""
    param = get_params(optimizer)[0]
    if not param.is_cuda:
        return
    optimizer.zero_grad()
    empty = Parameter(torch.ones(0, device="cuda"))
    empty.grad = torch.ones_like(empty)
    optimizer.add_param_group({"params": [empty]})
    for _ in range(3):
        torch.cuda.synchronize()
        optimizer.step()
    del optimizer.state[optimizer.param_groups.pop()["params"][0]]
