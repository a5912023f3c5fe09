"""Times full training iterations of a 1.1B-parameter bf16 Llama on one GPU, per optimizer setup."""

import functools
import gc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.nn import Parameter
from transformers import LlamaConfig, LlamaForCausalLM

import baselines
import fused_adam
from baselines import MAX_NORM, OPTIONS
from timing import Harness
from workloads import BF16, Case

# Runs backward from a loss, and then the optimizer step.
Update = Callable[[Tensor], object]
UpdateFactory = Callable[[list[Parameter]], Update]

BATCH_SHAPE = 8, 1024
ROUNDS = 3


def _prepend_backward(step: baselines.Step) -> Update:
    return lambda loss: (loss.backward(), step())


def _use_fused_adam(release: bool = False, **options: Any) -> UpdateFactory:
    def make_update(params: list[Parameter]) -> Update:
        optimizer = fused_adam.AdamW(params, **OPTIONS, **options)

        def update_in_backward(loss: Tensor) -> None:
            with optimizer.release_gradients():
                loss.backward()
            optimizer.step()

        return update_in_backward if release else _prepend_backward(optimizer.step)

    return make_update


def _use_masters(column: str, **case_options: Any) -> UpdateFactory:
    """Returns the baseline of that column in the step tables, with f32 master weights."""

    def make_update(params: list[Parameter]) -> Update:
        optimizers = baselines.Baselines(Case("", "", dtypes=BF16, **case_options), params)
        return _prepend_backward(optimizers.make_steps(excluded=["FusedAdam"])[column])

    return make_update


def _make_torch_update(params: list[Parameter]) -> Update:
    return _prepend_backward(torch.optim.AdamW(params, **OPTIONS, fused=True).step)


def _use_8bit(package: str) -> UpdateFactory:
    return lambda params: _prepend_backward(baselines.make_8bit_step(package, params))


def _make_torchao_offload_update(params: list[Parameter]) -> Update:
    from torchao.optim import CPUOffloadOptimizer

    return _prepend_backward(CPUOffloadOptimizer(params, offload_gradients=True, **OPTIONS).step)


_COMPACT: dict[str, Any] = {"moments": "int8", "master_weights": False}
_use_deepspeed = functools.partial(_use_masters, "other", offload=True)
# The label, the name under which --without excludes it, and the factory. Baselines come last,
# because torch caches the pinned memory that they allocate.
SETUPS: list[tuple[str, str | None, UpdateFactory]] = [
    ("no step", None, lambda _: Tensor.backward),
    ("fused_adam", None, _use_fused_adam()),
    ("  released", None, _use_fused_adam(release=True)),
    ("fused_adam, compact", None, _use_fused_adam(**_COMPACT)),
    ("  released", None, _use_fused_adam(release=True, **_COMPACT)),
    ("fused_adam, mapped", None, _use_fused_adam(offload="mapped")),
    ("  released", None, _use_fused_adam(release=True, offload="mapped")),
    ("  compact", None, _use_fused_adam(offload="mapped", **_COMPACT)),
    ("fused_adam, offload", None, _use_fused_adam(offload=True)),
    ("  released", None, _use_fused_adam(release=True, offload=True)),
    (
        "  released, clipped",
        None,
        _use_fused_adam(release=True, offload=True, max_grad_norm=MAX_NORM),
    ),
    ("torch", None, _make_torch_update),
    ("torch, f32 masters", None, _use_masters("torch")),
    ("bitsandbytes 8 bits", "bitsandbytes", _use_8bit("bitsandbytes")),
    ("torchao offload", "torchao", _make_torchao_offload_update),
    ("DeepSpeedCPUAdam", "DeepSpeedCPUAdam", _use_deepspeed()),
    ("  clipped", "DeepSpeedCPUAdam", _use_deepspeed(clipped=True)),
    ("torchao 8 bits", "torchao", _use_8bit("torchao")),
]


@dataclass(frozen=True)
class Cost:
    """The time per iteration, and the memory in bytes per parameter."""

    seconds: float
    gpu_bytes: float
    host_bytes: float


def _make_llama(harness: Harness) -> LlamaForCausalLM:
    """Returns a model with TinyLlama's shape, whose parameters are the workload `llama`."""
    layers, width, hidden, vocab_size = (
        (1, 32, 32, 32) if harness.dry_run else (22, 2048, 5632, 32000)
    )
    sizes: dict[str, Any] = {
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_key_value_heads": 4,
    }
    config = LlamaConfig(**sizes, num_hidden_layers=layers, vocab_size=vocab_size, use_cache=False)
    config.num_attention_heads, config.head_dim = (4, 8) if harness.dry_run else (32, 64)
    with harness.device:
        return LlamaForCausalLM(config).bfloat16()


def measure_cost(harness: Harness, make_update: UpdateFactory) -> Cost:
    """Peak GPU memory is measured on a batch of 8 tokens, so that activations are negligible."""
    gc.collect()
    host_before, gpu_before = psutil.Process().memory_info().rss, torch.cuda.memory_allocated()
    model = _make_llama(harness)
    params = list(model.parameters())
    update = make_update(params)

    def iterate(*shape: int) -> None:
        tokens = torch.randint(model.config.vocab_size, shape, device=harness.device)
        update(model(tokens, labels=tokens).loss)
        model.zero_grad()

    run_iteration = functools.partial(iterate, *((1, 8) if harness.dry_run else BATCH_SHAPE))
    run_iteration()
    seconds = sorted(harness.time_call(run_iteration) for _ in range(ROUNDS))[ROUNDS // 2]
    torch.cuda.reset_peak_memory_stats()
    iterate(1, 8)
    element_count = sum(param.numel() for param in params)
    gpu_bytes = torch.cuda.max_memory_allocated() - gpu_before
    host_bytes = psutil.Process().memory_info().rss - host_before
    return Cost(seconds, gpu_bytes / element_count, max(host_bytes, 0) / element_count)
