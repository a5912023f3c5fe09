"""The benchmark cases and their parameters."""

import functools
import itertools
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.nn import Parameter

_WORKLOADS_PATH = Path(__file__).parents[3] / "benches/workloads.txt"

F32, BF16 = (torch.float32,), (torch.bfloat16,)


@dataclass(frozen=True)
class Case:
    """One step to time, and its target speedups on a CPU and on a GPU."""

    workload: str
    name: str
    cpu_target: float | None = None
    gpu_target: float | None = None
    dtypes: tuple[torch.dtype, ...] = F32
    moments: Literal["f32", "bf16", "int8"] = "f32"
    ema: bool = False
    dtensors: bool = False
    clipped: bool = False
    offload: bool = False
    gpu_only: bool = False
    unaligned: bool = False
    group_per_param: bool = False
    mostly_zero: bool = False
    new_addresses: bool = False


_BF16_CLIP = Case("gpt2", "bf16 clip", 2, 2, BF16, clipped=True)

TARGETS = [
    Case("gpt2", "f32", 1.0, 1.1),
    Case("gpt2", "f32 clip", 1.25, 1.4, clipped=True),
    _BF16_CLIP,
    replace(_BF16_CLIP, name="+bf16 moments", cpu_target=3.2, gpu_target=2.7, moments="bf16"),
    replace(_BF16_CLIP, name="+int8 moments", cpu_target=2.8, gpu_target=3, moments="int8"),
    Case("gpt2", "bf16 ema", 2.2, 2, BF16, ema=True),
    Case("gpt2", "+clip", dtypes=BF16, ema=True, clipped=True),
    Case("lora", "f32 clip", 3.8, 5, clipped=True),
    Case("tiny", "f32", 5, 5),
    Case("tiny", "DTensors", 8, 8, dtensors=True),
    Case("mlp", "f32 clip", 2.2, 3, clipped=True),
    Case("gpt2", "bf16 offload", None, 2, BF16, offload=True, gpu_only=True),
    Case("llama", "f32", None, 1.1, gpu_only=True),
    replace(_BF16_CLIP, workload="llama", cpu_target=None, gpu_only=True),
]

UNTUNED = [
    Case("odd", "f32 clip", clipped=True),
    Case("odd", "unaligned", clipped=True, unaligned=True),
    Case("odd", "mixed dtypes", dtypes=(*F32, *BF16, torch.float16), clipped=True),
    Case("odd", "f16 clip", dtypes=(torch.float16,), clipped=True),
    Case("odd", "int8 moments", dtypes=BF16, moments="int8", clipped=True),
    Case("odd", "mostly zero", clipped=True, mostly_zero=True),
    Case("lora", "group per param", clipped=True, group_per_param=True),
    Case("lora", "new addresses", clipped=True, new_addresses=True),
    Case("huge", "f32 clip", clipped=True),
]


def read_lengths(workload: str, dry_run: bool) -> list[int]:
    """Returns the tensor lengths of `workload`. A dry run gets at most 6 short tensors."""
    lengths: list[int] = []
    for line in _WORKLOADS_PATH.read_text().splitlines():
        if line.startswith(f"{workload} "):
            repeats, *sizes = (math.prod(map(int, field.split("*"))) for field in line.split()[1:])
            lengths += sizes * repeats
    return [min(n, 3000) for n in lengths[:6]] if dry_run else lengths


def make_params(case: Case, lengths: list[int], device: torch.device) -> list[Parameter]:
    """Returns random parameters with gradients."""

    def make_tensor(length: int, dtype: torch.dtype, bound: float) -> Tensor:
        buffer = torch.empty(length + case.unaligned, dtype=dtype, device=device)
        return buffer[int(case.unaligned) :].uniform_(-bound, bound)

    params = []
    for length, dtype in zip(lengths, itertools.cycle(case.dtypes)):
        params.append(Parameter(make_tensor(length, dtype, 0.1)))
        params[-1].grad = grad = make_tensor(length, dtype, 0.01)
        if case.mostly_zero:
            grad[length // 100 :] = 0
    return list(map(_to_dtensor, params)) if case.dtensors else params


def get_grad(param: Tensor) -> Tensor:
    """Returns `param.grad`, which must not be None."""
    assert param.grad is not None
    return param.grad


@functools.cache
def _get_mesh(device_type: str) -> DeviceMesh:
    """Returns a single-rank mesh: the case measures only the cost of accessing local shards."""
    store = dist.HashStore()  # type: ignore[attr-defined]
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    return init_device_mesh(device_type, (1,))


def _to_dtensor(param: Parameter) -> Parameter:
    def shard(tensor: Tensor) -> Tensor:
        return DTensor.from_local(tensor, _get_mesh(param.device.type), [Shard(0)])

    sharded = Parameter(shard(param.detach()))
    sharded.grad = shard(get_grad(param))
    return sharded
