"""The steps that are timed: fused_adam's, each baseline's, and the memory bandwidth bound."""

import functools
import importlib
from collections.abc import Callable, Container
from typing import Any

import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from torch import Tensor
from torch.nn import Parameter
from torch.nn.utils import clip_grad_norm_, get_total_norm

import fused_adam
from workloads import BF16, F32, Case, get_grad

Step = Callable[[], object]

OPTIONS: dict[str, Any] = {"lr": 1e-4, "weight_decay": 0.01}
MAX_NORM = 1.0
EMA_DECAY = 0.999
# Elements that DeepSpeed converts to bf16 per host-to-device copy.
UPLOAD_CHUNK_ELEMENTS = 1 << 24


def _make_groups(case: Case, params: list[Parameter]) -> list[Any]:
    return [{"params": param} for param in params] if case.group_per_param else params


def make_fused_adam_step(case: Case, params: list[Parameter]) -> Step:
    """Returns fused_adam's step for `case`."""
    optimizer = fused_adam.AdamW(
        _make_groups(case, params),
        **OPTIONS,
        max_grad_norm=MAX_NORM if case.clipped else None,
        ema=EMA_DECAY if case.ema else None,
        moments=case.moments,
        offload=case.offload,
    )
    return optimizer.step


def _chain(first: Step, second: Step) -> Step:
    return lambda: (first(), second())


def prepend_clip(step: Step, params: list[Parameter], clipped: bool) -> Step:
    """Returns `step`, preceded by torch's `clip_grad_norm_` if `clipped`."""
    return (lambda: (clip_grad_norm_(params, MAX_NORM), step())) if clipped else step


def make_8bit_step(package: str, params: list[Parameter]) -> Step:
    """Returns the step of `AdamW8bit` from `package`."""
    step: Step = importlib.import_module(f"{package}.optim").AdamW8bit(params, **OPTIONS).step
    return step


class Baselines:
    """The baselines need f32 master copies of 16-bit weights, and share one set to save memory."""

    def __init__(self, case: Case, params: list[Parameter]) -> None:
        self.case, self.params = case, params
        self.masters = [self._make_master(param) for param in params]
        pairs = zip(self.masters, params, strict=True)
        self.weights = {master: param for master, param in pairs if master is not param}

    def make_steps(self, excluded: Container[str]) -> dict[str, Step]:
        """Returns the steps that support the case by column name, omitting `excluded` classes."""
        case, on_gpu = self.case, self.masters[0].is_cuda
        steps = {}
        deepspeed_class = FusedAdam if on_gpu else DeepSpeedCPUAdam
        # DeepSpeed cannot step a DTensor.
        if deepspeed_class.__name__ not in excluded and not case.dtensors:
            deepspeed = deepspeed_class(_make_groups(case, self.masters), **OPTIONS)
            steps["DeepSpeed"] = self._add_master_copies(deepspeed.step)
            has_fused_path = case.clipped or case.offload
            if has_fused_path and not on_gpu and case.dtypes in (F32, BF16):
                steps["other"] = self._make_deepspeed_fused_step(deepspeed)
        if not case.offload:
            fused = torch.optim.AdamW(_make_groups(case, self.masters), **OPTIONS, fused=True)
            steps["torch"] = self._add_master_copies(fused.step)
        if on_gpu and case.moments == "int8" and "FlashAdamW" not in excluded:
            from flashoptim import FlashAdamW  # Requires Triton and a GPU.

            flash = FlashAdamW(self.params, **OPTIONS, master_weight_bits=32)
            steps["other"] = prepend_clip(flash.step, self.params, case.clipped)
        if case.ema:
            masters = [master.data for master in self.masters]
            emas = [master.clone() for master in masters]
            update_emas = functools.partial(torch._foreach_lerp_, emas, masters, 1 - EMA_DECAY)
            steps = {name: _chain(step, update_emas) for name, step in steps.items()}
        return steps

    def _make_master(self, param: Parameter) -> Parameter:
        if param.dtype == torch.float32:
            return param
        master = Parameter(self._allocate_like(param, torch.float32).copy_(param.detach()))
        master.grad = self._allocate_like(param, torch.float32)
        return master

    def _allocate_like(self, param: Tensor, dtype: torch.dtype) -> Tensor:
        if self.case.offload:
            return torch.empty(param.shape, dtype=dtype, pin_memory=param.is_cuda)
        return torch.empty_like(param, dtype=dtype)

    def _make_grad_copy(self) -> Step:
        if not self.weights:
            return lambda: None
        master_grads = [get_grad(master) for master in self.weights]

        def copy_grads() -> None:
            grads = [get_grad(weight) for weight in self.weights.values()]
            torch._foreach_copy_(master_grads, grads, non_blocking=True)
            if self.case.offload and grads[0].is_cuda:
                torch.cuda.synchronize()

        return copy_grads

    def _add_master_copies(self, step: Step) -> Step:
        copy_grads = self._make_grad_copy()
        update = prepend_clip(step, self.masters, self.case.clipped)
        if not self.weights:
            return update
        weights, masters = [w.data for w in self.weights.values()], [m.data for m in self.weights]
        return lambda: (copy_grads(), update(), torch._foreach_copy_(weights, masters, True))

    def _make_deepspeed_fused_step(self, optimizer: DeepSpeedCPUAdam) -> Step:
        """DeepSpeed 0.20 can scale gradients and write bf16 weights inside its step."""
        copy_grads = self._make_grad_copy()
        staging = {
            master: (
                self._allocate_like(weight, weight.dtype) if self.case.offload else weight.data
            ).view(-1)
            for master, weight in self.weights.items()
        }

        def upload(master: Parameter, start: int, count: int, chunk: Tensor) -> None:
            if self.case.offload:
                weight = self.weights[master].data.view(-1)
                weight[start : start + count].copy_(chunk, non_blocking=True)

        bf16_copy = (
            UPLOAD_CHUNK_ELEMENTS,
            lambda master, start, count: staging[master][start : start + count],
            upload,
        )
        weights, masters = [w.data for w in self.weights.values()], [m.data for m in self.weights]
        # DeepSpeed's AVX2 kernel does not support bf16_copy.
        copies_in_step = bool(weights) and optimizer.copy_supported()

        def step() -> None:
            copy_grads()
            scale = 1.0
            if self.case.clipped:
                norm = get_total_norm([get_grad(master) for master in self.masters]).item()
                scale = min(1.0, MAX_NORM / (norm + 1e-6))
            optimizer.step(grad_scale=scale, bf16_copy=bf16_copy if copies_in_step else None)
            if weights and not copies_in_step:
                torch._foreach_copy_(weights, masters, True)

        return step


def make_bandwidth_bound(case: Case, params: list[Parameter]) -> Step:
    """Returns a function with the step's memory traffic, as simple operators on flat tensors."""
    ones = functools.partial(torch.ones, device=params[0].device)
    word_count = sum(param.nbytes for param in params) // 4
    moment_bytes = {"f32": 8, "bf16": 4, "int8": 2.125}[case.moments]
    state_bytes = sum(
        p.numel() * (moment_bytes + 4 * case.ema + 4 - p.element_size()) for p in params
    )
    weights, grads, state = ones(word_count), ones(word_count), ones(int(state_bytes) // 4)
    return lambda: (grads.sum() if case.clipped else None, weights.add_(grads), state.neg_())
