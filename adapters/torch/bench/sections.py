"""The benchmark sections. Each `run_*` function prints one table, under its docstring."""

import functools
import io
import itertools
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import Parameter
from torch.optim import Optimizer

import baselines
import fused_adam
import workloads
from baselines import MAX_NORM, OPTIONS
from timing import Harness
from workloads import Case, get_grad

OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {
    "fused_adam": functools.partial(fused_adam.AdamW, **OPTIONS),
    "torch": functools.partial(torch.optim.AdamW, **OPTIONS, fused=True),
}


def _print_row(label: str, *cells: str) -> None:
    print(f"{label:<21}" + "".join(f"{cell:>11}" for cell in cells), flush=True)


def _format_ms(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1e3:.3f}"


def _format_target(speedup: float, target: float) -> str:
    return f"{target:g}x {'met' if speedup >= target else 'MISS'}"


def _print_comparison(label: str, times: dict[str, float], target: float | None = None) -> None:
    speedup = times["torch"] / times["fused_adam"]
    target_cells = [] if target is None else [_format_target(speedup, target)]
    time_cells = (_format_ms(times[name]) for name in ("fused_adam", "torch"))
    _print_row(label, *time_cells, f"{speedup:.2f}x", *target_cells)


def _print_step_table(harness: Harness, cases: list[Case]) -> None:
    on_gpu = harness.device.type == "cuda"
    columns = ("fused_adam", "torch", "DeepSpeed")
    _print_row("ms", *columns, "speedup", "target", "of bound", "other", "speedup")
    for case in cases:
        if case.gpu_only and not (on_gpu or harness.dry_run):
            continue
        times = _time_case(harness, case)
        seconds, other, bound = times["fused_adam"], times.get("other"), times.get("bound")
        speedups = [times[name] / seconds for name in ("torch", "DeepSpeed") if name in times]
        target = case.gpu_target if on_gpu else case.cpu_target
        # A target is relative to the faster baseline, so it cannot be checked without DeepSpeed.
        is_comparable = "DeepSpeed" in times or case.dtensors
        _print_row(
            f"{case.workload:<6}{case.name}",
            *(_format_ms(times.get(name)) for name in columns),
            f"{min(speedups):.2f}x" if speedups else "-",
            _format_target(min(speedups), target) if target is not None and is_comparable else "-",
            "-" if bound is None else f"{bound / seconds:.0%}",
            _format_ms(other),
            "-" if other is None else f"{other / seconds:.2f}x",
        )
    print("speedup: relative to the faster of torch's fused AdamW and DeepSpeed.")
    print("of bound: the time of the step's memory traffic alone, over fused_adam's.")
    print("other: DeepSpeedCPUAdam with grad_scale and bf16_copy; on a GPU's int8 row, FlashAdamW.")


def _time_case(harness: Harness, case: Case) -> dict[str, float]:
    lengths = workloads.read_lengths(case.workload, harness.dry_run)
    params = workloads.make_params(case, lengths, harness.device)
    steps = {"fused_adam": baselines.make_fused_adam_step(case, params)}
    steps |= baselines.Baselines(case, params).make_steps(harness.excluded)
    if case.workload in ("gpt2", "llama", "huge") and not case.offload:
        steps["bound"] = baselines.make_bandwidth_bound(case, params)
    setup = _make_grad_rotator(params, len(steps)) if case.new_addresses else None
    return harness.measure_medians(steps, setup)


def _make_grad_rotator(params: list[Parameter], step_count: int) -> Callable[[], None]:
    # With step_count + 1 sets, no step sees the same gradient addresses in consecutive calls.
    clones = [[get_grad(param).clone() for param in params] for _ in range(step_count + 1)]
    grad_sets = itertools.cycle(clones)

    def rotate_grads() -> None:
        for param, grad in zip(params, next(grad_sets), strict=True):
            param.grad = grad

    return rotate_grads


def run_targets(harness: Harness) -> None:
    """Steps that have a target speedup."""
    _print_step_table(harness, workloads.TARGETS)


def run_untuned(harness: Harness) -> None:
    """Shapes and data that the code was not tuned on."""
    _print_step_table(harness, workloads.UNTUNED)


def run_host(harness: Harness) -> None:
    """Host time per tensor of 8 elements. The target for `overhead` is 400 ns."""
    _print_row("ns per tensor", "overhead", "fused_adam", "torch")
    for count in [10] if harness.dry_run else [200, 2000, 20_000, 100_000]:
        params = workloads.make_params(Case("", ""), [8] * count, harness.device)
        skipped: Any = OPTIMIZERS["fused_adam"](params)
        skipped.found_inf = torch.ones((), device=harness.device)
        steps = {"overhead": skipped.step}
        steps |= {name: factory(params).step for name, factory in OPTIMIZERS.items()}
        times = harness.measure_medians(steps, wait=False)
        cells = (f"{seconds / count * 1e9:.0f}" for seconds in times.values())
        _print_row(f"{count} tensors", *cells)
    print("overhead: a step skipped by found_inf, which does everything except the update itself.")


def run_lifecycle(harness: Harness) -> None:
    """The first step, and saving and loading with an in-memory file."""

    def time_phases(factory: Callable[..., Optimizer], params: list[Parameter]) -> dict[str, float]:
        optimizer, file = factory(params), io.BytesIO()

        def load() -> None:
            file.seek(0)
            optimizer.load_state_dict(torch.load(file))

        return {
            "first step": harness.time_call(optimizer.step),
            "save": harness.time_call(lambda: torch.save(optimizer.state_dict(), file)),
            "load": harness.time_call(load),
        }

    _print_row("ms", "fused_adam", "torch", "speedup")
    for workload in ("gpt2", "tiny"):
        lengths = workloads.read_lengths(workload, harness.dry_run)
        params = workloads.make_params(Case("", ""), lengths, harness.device)
        runs = [
            {name: time_phases(factory, params) for name, factory in OPTIMIZERS.items()}
            for _ in range(3)
        ]
        for phase in runs[0]["fused_adam"]:
            times = {
                name: statistics.median(run[name][phase] for run in runs) for name in OPTIMIZERS
            }
            _print_comparison(f"{workload:<6}{phase}", times)


def run_loop(harness: Harness) -> None:
    """A clipped step directly after a transformer's backward, with its thread and cache state."""
    _print_row("ms", "fused_adam", "torch", "speedup")
    for width in [16] if harness.dry_run else [128, 512]:
        _print_comparison(f"4 layers of {width}", _time_after_backward(harness, width))


def _time_after_backward(harness: Harness, width: int) -> dict[str, float]:
    layers = (nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True) for _ in range(4))
    model = nn.Sequential(*layers).to(harness.device)
    params, batch = list(model.parameters()), torch.randn(4, 32, width, device=harness.device)
    baseline = OPTIMIZERS["torch"](params)

    def backward() -> None:
        model.zero_grad()
        (model(batch) - batch.roll(1, 1)).square().mean().backward()

    steps: dict[str, baselines.Step] = {
        "fused_adam": OPTIMIZERS["fused_adam"](params, max_grad_norm=MAX_NORM).step,
        "torch": lambda: (nn.utils.clip_grad_norm_(params, MAX_NORM), baseline.step()),
    }
    return harness.measure_medians(steps, backward)


def run_trainer(harness: Harness) -> None:
    """Inside Hugging Face's Trainer, from the end of backward to the end of a clipped step."""
    import hf_trainer  # Only this section needs peft.

    _print_row("ms", "fused_adam", "torch", "speedup", "target")
    models = ("gpt2", hf_trainer.make_gpt2, 1.3, 1.4), ("lora", hf_trainer.make_lora, 3, 5)
    for workload, make_model, cpu_target, gpu_target in models:
        target = gpu_target if harness.device.type == "cuda" else cpu_target
        times = hf_trainer.measure_medians(harness, make_model(harness.dry_run))
        _print_comparison(f"{workload:<6}f32 Trainer", times, target)


def run_training(harness: Harness) -> None:
    """Full iterations of a 1.1B-parameter bf16 Llama on 8,192 tokens, and their peak memory."""
    if harness.device.type != "cuda":
        print("Skipped: requires a GPU.")
        return
    import iterations  # Only this section and `trainer` need transformers.

    _print_row("", "ms", "step, ms", "GPU", "host")
    no_step = None
    for label, package, make_update in iterations.SETUPS:
        if package in harness.excluded:
            continue
        if no_step is None:
            # The first iterations of a process also initialize libraries, which allocate memory.
            iterations.measure_cost(harness, make_update)
        cost = iterations.measure_cost(harness, make_update)
        no_step = no_step or cost
        time_cells = _format_ms(cost.seconds), _format_ms(cost.seconds - no_step.seconds)
        _print_row(label, *time_cells, f"{cost.gpu_bytes:.2f}", f"{cost.host_bytes:.1f}")
    print("GPU, host: bytes per parameter.")
    print("step: the time beyond forward and backward. compact: int8 moments and no remainder.")


def run_eight_bits(harness: Harness) -> None:
    """A clipped bf16 step with int8 moments and no remainder, versus other 8-bit optimizers."""
    _print_row("ms", "fused_adam", "baseline", "speedup")
    case = Case("", "", dtypes=workloads.BF16)
    for workload, package in itertools.product(("gpt2", "lora"), ("bitsandbytes", "torchao")):
        if package in harness.excluded:
            continue
        lengths = workloads.read_lengths(workload, harness.dry_run)
        params = workloads.make_params(case, lengths, harness.device)
        options = {"max_grad_norm": MAX_NORM, "moments": "int8", "master_weights": False}
        optimizer = OPTIMIZERS["fused_adam"](params, **options)
        baseline = baselines.prepend_clip(baselines.make_8bit_step(package, params), params, True)
        times = harness.measure_medians({"fused_adam": optimizer.step, "torch": baseline})
        _print_comparison(f"{workload:<6}{package}", times)


SECTIONS = {
    "targets": run_targets,
    "untuned": run_untuned,
    "host": run_host,
    "lifecycle": run_lifecycle,
    "loop": run_loop,
    "trainer": run_trainer,
    "training": run_training,
    "eight_bits": run_eight_bits,
}
