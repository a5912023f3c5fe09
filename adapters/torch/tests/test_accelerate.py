"""Training loops under accelerate, compared with the same loops using torch's AdamW."""

import math

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from accelerate.utils import GradScalerKwargs

import fused_adam
from assertions import GpuElementCounter, assert_state_device
from placements import CPU, GPU, OFFLOAD
from snapshots import take_snapshot
from trainer_support import (
    ADAM_OPTIONS,
    MAX_NORM,
    STEPS,
    Curves,
    compute_loss,
    make_batches,
    make_network,
)


def reset_accelerate():
    """accelerate caches its first device and precision in process-global state."""
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(autouse=True)
def _isolate_accelerate():
    reset_accelerate()
    yield
    reset_accelerate()


def run_loop(placement, variant, **settings):
    """Returns the curves and the skipped steps.

    `variant` is "torch", "import" (fused_adam's AdamW) or "clip" (also its `clip_grad_norm_`).
    """
    reset_accelerate()
    accelerator = Accelerator(cpu=placement == CPU, gradient_accumulation_steps=2, **settings)
    model = make_network()
    if variant == "torch":
        optimizer = torch.optim.AdamW(model.parameters(), **ADAM_OPTIONS)
    else:
        optimizer = fused_adam.AdamW(model.parameters(), **ADAM_OPTIONS, offload=placement.offload)
    model, optimizer = accelerator.prepare(model, optimizer)

    def clip_grads():
        if variant != "clip":
            return accelerator.clip_grad_norm_(model.parameters(), MAX_NORM)
        accelerator.unscale_gradients()
        return fused_adam.clip_grad_norm_(optimizer, MAX_NORM, norm_group="replicated")

    curves, skipped = Curves(), []
    for batch in make_batches(2 * STEPS, accelerator.process_index):
        with accelerator.accumulate(model):
            loss = compute_loss(model, batch.to(accelerator.device))
            accelerator.backward(loss)
            curves.losses.append(loss.item())
            if accelerator.sync_gradients:
                norm = clip_grads().item()
                curves.norms.append(norm if math.isfinite(norm) else math.nan)
            optimizer.step()
            optimizer.zero_grad()
            skipped.append(optimizer.step_was_skipped)
    if variant != "torch":
        assert_state_device(placement, optimizer)
    return curves, skipped


def assert_matches_torch(placement, tolerance=1e-4, **settings):
    expected, expected_skips = run_loop(placement, "torch", **settings)
    for variant in ("import", "clip"):
        actual, actual_skips = run_loop(placement, variant, **settings)
        actual.assert_close(expected, tolerance)
        assert actual_skips == expected_skips
    return expected_skips


@pytest.mark.parametrize("precision, tolerance", [("no", 1e-4), ("bf16", 1e-2)])
def test_matches_torch(placement, precision, tolerance):
    assert not any(assert_matches_torch(placement, tolerance, mixed_precision=precision))


@pytest.mark.gpu
@pytest.mark.parametrize("placement", [GPU, OFFLOAD], ids=["gpu", "offload"])
def test_fp16_reports_skipped_steps(placement):
    scaler = GradScalerKwargs(init_scale=2.0**20)
    settings = {"mixed_precision": "fp16", "kwargs_handlers": [scaler]}
    skipped = assert_matches_torch(placement, 5e-3, **settings)
    assert skipped[1] and not skipped[-1]


def test_matches_torch_on_two_ranks(ranks):
    ranks.run(assert_matches_torch, CPU)


@pytest.mark.gpu
@pytest.mark.parametrize("moments", ["f32", "int8"])
def test_prepare_leaves_offloaded_state_on_the_host(moments, tmp_path):
    optimizer = OFFLOAD.train_adamw(2, torch.bfloat16, moments=moments)
    before, accelerator = take_snapshot(optimizer), Accelerator()
    with GpuElementCounter() as counter:
        prepared = accelerator.prepare(optimizer)
    assert counter.element_count == 0
    assert take_snapshot(optimizer) == before

    # The wrapper's state dict has plain dict entries.
    assert {type(entry) for entry in prepared.state_dict()["state"].values()} == {dict}
    accelerator.save_state(tmp_path)
    optimizer.state.clear()
    accelerator.load_state(tmp_path)
    assert take_snapshot(optimizer) == before
