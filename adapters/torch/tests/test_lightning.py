"""Runs of Lightning, compared with the same runs using torch's AdamW."""

import functools
import math
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

import fused_adam
from assertions import GpuElementCounter, assert_no_torch_norm
from placements import CPU, OFFLOAD
from rank_pool import WORLD_SIZE, on_two_ranks
from snapshots import list_to_bits, take_snapshot
from support import get_params
from trainer_support import (
    ADAM_OPTIONS,
    MAX_NORM,
    STEPS,
    Curves,
    compute_loss,
    make_batches,
    make_network,
)

lightning = pytest.importorskip("lightning.pytorch")
FusedClipping = fused_adam.lightning.FusedClipping

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:::pytorch_lightning")


def make_factory(placement=CPU, **options):
    return functools.partial(fused_adam.AdamW, offload=placement.offload, **options)


class AutomaticModule(lightning.LightningModule):
    """Records its losses, and the norms that torch computes or the callback logs."""

    def __init__(self, factory=torch.optim.AdamW):
        super().__init__()
        self.network, self.factory, self.curves = make_network(), factory, Curves()

    def configure_optimizers(self):
        return self.factory(self.parameters(), **ADAM_OPTIONS)

    def training_step(self, batch, index):
        loss = compute_loss(self.network, batch)
        self.curves.losses.append(loss.item())
        return loss

    def record_norm(self, norm):
        value = (norm.full_tensor() if hasattr(norm, "full_tensor") else norm).item()
        self.curves.norms.append(value if math.isfinite(value) else math.nan)

    def log(self, name, value, **kwargs):
        super().log(name, value, **kwargs)
        self.record_norm(value)


class ShardedModule(AutomaticModule):
    def configure_model(self):
        fully_shard(self.network, mesh=self.device_mesh["data_parallel"])


class ManualModule(AutomaticModule):
    """Has one optimizer per layer, and runs `script` per batch. A number in it is a max_norm."""

    def __init__(self, *factories, script):
        super().__init__()
        self.automatic_optimization, self.factories, self.script = False, factories, script

    def configure_optimizers(self):
        layers = zip(self.factories, self.network[::2], strict=True)
        return [factory(layer.parameters(), **ADAM_OPTIONS) for factory, layer in layers]

    def training_step(self, batch, index):
        self.zero_grad()
        for action in self.script.split():
            if action == "backward":
                self.manual_backward(super().training_step(batch, index))
            for optimizer in self.optimizers():
                if action == "step":
                    optimizer.step()
                elif action != "backward":
                    self.clip_gradients(optimizer, float(action), "norm")


def fit_module(module, placement=CPU, ckpt_path=None, **settings):
    """Trains `module`, and returns the trainer."""
    defaults = {
        "accelerator": placement.device,
        "devices": 1,
        "max_epochs": 1,
        "gradient_clip_val": MAX_NORM if module.automatic_optimization else None,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "use_distributed_sampler": False,
    }
    trainer = lightning.Trainer(**defaults | settings)
    rank = dist.get_rank() if dist.is_initialized() else 0
    data = DataLoader(make_batches(STEPS * trainer.accumulate_grad_batches, rank), batch_size=None)
    clip = torch.nn.utils.clip_grad_norm_
    spy = mock.patch("torch.nn.utils.clip_grad_norm_", lambda *a: module.record_norm(clip(*a)))
    with spy, mock.patch.dict(os.environ):
        trainer.fit(module, data, ckpt_path=ckpt_path)
    return trainer


def assert_matches_torch(placement, make_settings, tolerance=1e-4, cls=AutomaticModule):
    """Compares fused_adam with torch, first without and then with `FusedClipping`."""
    reference = cls()
    no_callback, with_callback = cls(make_factory(placement)), cls(make_factory(placement))
    fit_module(reference, placement, **make_settings())
    fit_module(no_callback, placement, **make_settings())
    no_callback.curves.assert_close(reference.curves, tolerance)
    with assert_no_torch_norm():
        settings = make_settings() | {"callbacks": [FusedClipping()]}
        trainer = fit_module(with_callback, placement, **settings)
    with_callback.curves.assert_close(reference.curves, tolerance)
    assert trainer.callback_metrics["grad_norm"].item() == with_callback.curves.norms[-1]
    return with_callback.curves


@pytest.mark.parametrize(
    "settings, tolerance",
    [({}, 1e-4), ({"accumulate_grad_batches": 2}, 1e-4), ({"precision": "bf16-mixed"}, 1e-2)],
    ids=["default", "accumulation", "bf16"],
)
def test_matches_torch(placement, settings, tolerance):
    assert_matches_torch(placement, lambda: settings, tolerance)


def test_fp16_skips_the_same_steps_as_torch(placement):
    def make_settings():
        scaler = torch.amp.GradScaler(placement.device, init_scale=2.0**19)
        return {"plugins": [lightning.plugins.MixedPrecision("16-mixed", placement.device, scaler)]}

    norms = assert_matches_torch(placement, make_settings, 5e-3).norms
    assert math.isnan(norms[0]) and math.isfinite(norms[-2])


@on_two_ranks
@pytest.mark.parametrize("cls", [AutomaticModule, ShardedModule], ids=["ddp", "fsdp2"])
def test_matches_torch_on_two_ranks(cls):
    def make_settings():
        fsdp2 = lightning.strategies.ModelParallelStrategy
        strategy = fsdp2(WORLD_SIZE, 1) if cls is ShardedModule else "ddp"
        return {"devices": WORLD_SIZE, "strategy": strategy}

    return assert_matches_torch(CPU, make_settings, cls=cls).norms


def test_clipping_by_value_is_left_to_lightning():
    settings = {"gradient_clip_algorithm": "value", "gradient_clip_val": 0.01}
    reference, with_callback = AutomaticModule(), AutomaticModule(make_factory())
    fit_module(reference, **settings)
    fit_module(with_callback, **settings, callbacks=[FusedClipping()])
    assert with_callback.curves.losses == pytest.approx(reference.curves.losses, rel=1e-5)
    assert not with_callback.curves.norms


@pytest.mark.parametrize("second", [make_factory(), torch.optim.AdamW], ids=["fused_adam", "torch"])
@pytest.mark.parametrize(
    "script",
    [
        "backward 0.25 step",
        "backward 0.25 backward step",
        "backward 0.25 backward 0.5 step",
        "backward 0.25 0.5 step",
    ],
)
def test_manual_optimization_with_two_optimizers(script, second):
    reference = ManualModule(torch.optim.AdamW, torch.optim.AdamW, script=script)
    with_callback = ManualModule(make_factory(), second, script=script)
    fit_module(reference)
    trainer = fit_module(with_callback, callbacks=[FusedClipping()])
    torch.testing.assert_close(with_callback.state_dict(), reference.state_dict())
    logged = {"grad_norm/0"} if second is torch.optim.AdamW else {"grad_norm/0", "grad_norm/1"}
    assert set(trainer.callback_metrics) == logged


def test_manual_optimization_computes_no_extra_norm():
    with_callback = ManualModule(make_factory(), make_factory(), script="backward 0.25 step")
    with assert_no_torch_norm():
        fit_module(with_callback, callbacks=[FusedClipping()])
    assert len(with_callback.curves.norms) == 2 * STEPS


def test_resumed_run_is_bitwise_identical(placement, tmp_path):
    def run_variant(epochs, ckpt_path=None):
        module = AutomaticModule(make_factory(placement, moments="int8"))
        settings = {"max_epochs": epochs, "precision": "bf16-true", "callbacks": [FusedClipping()]}
        return fit_module(module, placement, ckpt_path, **settings)

    run_variant(1).save_checkpoint(tmp_path / "saved")
    resumed, uninterrupted = run_variant(2, tmp_path / "saved"), run_variant(2)
    assert len(resumed.lightning_module.curves.losses) == STEPS
    assert take_snapshot(resumed.optimizers[0]) == take_snapshot(uninterrupted.optimizers[0])


@pytest.mark.gpu
def test_resume_leaves_offloaded_state_on_the_host(tmp_path):
    class CountingModule(AutomaticModule):
        def on_fit_start(self):
            self.counter = GpuElementCounter().__enter__()

        def on_train_start(self):
            self.counter.__exit__(None, None, None)

    factory, path = make_factory(OFFLOAD), tmp_path / "saved"
    fit_module(AutomaticModule(factory), OFFLOAD).save_checkpoint(path)
    with_callback, no_callback = CountingModule(factory), CountingModule(factory)
    fit_module(with_callback, OFFLOAD, path, max_epochs=2, callbacks=[FusedClipping()])
    fit_module(no_callback, OFFLOAD, path, max_epochs=2)
    moment_count = 2 * sum(map(torch.numel, no_callback.parameters()))
    assert no_callback.counter.element_count - with_callback.counter.element_count == moment_count
    assert with_callback.counter.element_count < 10


def test_logging_can_be_disabled_and_hooks_are_removed():
    trainer = fit_module(AutomaticModule(make_factory()), callbacks=[FusedClipping(log_as=None)])
    assert not trainer.callback_metrics
    assert "clip_grad_by_norm" not in vars(trainer.precision_plugin)
    assert "load_optimizer_state_dict" not in vars(trainer.strategy)


def test_supports_pytorch_lightning_package():
    package = pytest.importorskip("pytorch_lightning")
    trainer = package.Trainer(accelerator="cpu", logger=False, callbacks=[clip := FusedClipping()])
    assert clip in trainer.callbacks and isinstance(clip, package.Callback)


def test_plugin_with_custom_clipping_is_kept():
    class CustomClip(lightning.plugins.Precision):
        def clip_grad_by_norm(self, optimizer, clip_val):
            for param in get_params(optimizer):
                param.grad = None

    module = AutomaticModule(make_factory())
    with pytest.warns(UserWarning, match="leaves clipping to CustomClip"):
        fit_module(module, plugins=[CustomClip()], callbacks=[FusedClipping()])
    assert list_to_bits(module.parameters()) == list_to_bits(make_network().parameters())


def test_warns_without_a_fused_adam_optimizer():
    module = AutomaticModule()
    with pytest.warns(UserWarning, match="no optimizer is fused_adam's"):
        fit_module(module, callbacks=[FusedClipping()])
    assert len(module.curves.norms) == STEPS


def test_max_norm_as_log_name_is_rejected():
    with pytest.raises(TypeError, match="gradient_clip_val"):
        FusedClipping(1.0)
