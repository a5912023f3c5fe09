"""Runs of Hugging Face's Trainer, compared with the same runs using torch's AdamW."""

import math
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from accelerate.state import AcceleratorState
from accelerate.utils import DistributedType
from torch.distributed.tensor import DTensor
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments
from transformers.distributed import DistributedConfig
from transformers.trainer_callback import PrinterCallback, TrainerCallback

import fused_adam
from assertions import GpuElementCounter, assert_no_torch_norm, assert_state_device
from fused_adam.huggingface import use
from placements import CPU, GPU, OFFLOAD, Placement, require_devices
from rank_pool import WORLD_SIZE, RankPool
from snapshots import list_to_bits, take_snapshot
from support import run_python
from trainer_support import ADAM_OPTIONS, MAX_NORM, STEPS, Curves


@pytest.fixture(autouse=True)
def _isolate_test(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    # accelerate caches its device and precision in process-global state.
    AcceleratorState._reset_state(reset_partial_state=True)


def make_llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=32))


def make_lora_model():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, lora_alpha=64, target_modules="all-linear")
    return peft.get_peft_model(make_llama(), config)


def make_trainer(placement=CPU, model=make_llama, cls=Trainer, trainer_kwargs=None, **settings):
    defaults = {
        "output_dir": "out",
        "max_steps": STEPS,
        "per_device_train_batch_size": 2,
        "learning_rate": ADAM_OPTIONS["lr"],
        "adam_beta1": ADAM_OPTIONS["betas"][0],
        "adam_beta2": ADAM_OPTIONS["betas"][1],
        "adam_epsilon": ADAM_OPTIONS["eps"],
        "weight_decay": ADAM_OPTIONS["weight_decay"],
        "max_grad_norm": MAX_NORM,
        "use_cpu": placement.device == "cpu",
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    arguments = TrainingArguments(**defaults | settings)
    # With several GPUs, Trainer would split each batch over them.
    arguments._n_gpu = min(arguments.n_gpu, 1)
    sequences = torch.randint(32, (16, 6), generator=torch.Generator().manual_seed(0))
    dataset = [{"input_ids": tokens, "labels": tokens} for tokens in sequences]
    trainer = cls(model and model(), arguments, train_dataset=dataset, **trainer_kwargs or {})
    trainer.remove_callback(PrinterCallback)
    return trainer


def run_trainer(trainer, **train_kwargs):
    trainer.train(**train_kwargs)
    steps = [record for record in trainer.state.log_history if "loss" in record]
    return Curves([step["loss"] for step in steps], [step["grad_norm"] for step in steps])


def run_with_use(trainer, **options):
    """Trains after `use`, and asserts that each step computes exactly one gradient norm."""
    use(trainer, **options)
    spy = mock.patch("fused_adam.huggingface.clip_grad_norm_", wraps=fused_adam.clip_grad_norm_)
    with assert_no_torch_norm(), spy as clip:
        curves = run_trainer(trainer)
    assert clip.call_count == STEPS
    assert type(trainer.optimizer.optimizer) is fused_adam.AdamW
    return curves


def get_optimizer_kwargs(placement=CPU):
    options = ADAM_OPTIONS | {"offload": placement.offload}
    return {"optimizer_cls_and_kwargs": (fused_adam.AdamW, options)}


@pytest.mark.parametrize(
    "settings, tolerance",
    [
        ({}, 1e-4),
        ({"max_grad_norm": 0}, 1e-4),
        ({"gradient_accumulation_steps": 2}, 1e-4),
        ({"model": make_lora_model}, 1e-4),
        ({"bf16": True}, 2e-2),
    ],
    ids=["default", "unclipped", "accumulation", "lora", "bf16"],
)
def test_matches_torch(placement, settings, tolerance):
    expected = run_trainer(make_trainer(placement, **settings))
    trainer = make_trainer(placement, **settings)
    run_with_use(trainer, offload=placement.offload).assert_close(expected, tolerance)
    assert_state_device(placement, trainer.optimizer)


def test_flop_count_traverses_the_model_once():
    reference, trainer = make_trainer(model=make_lora_model), make_trainer(model=make_lora_model)
    reference.train()
    model = trainer.model
    with mock.patch.object(model, "num_parameters", wraps=model.num_parameters) as spy:
        run_with_use(trainer)
    assert (spy.call_count, trainer.state.total_flos) == (1, reference.state.total_flos)


def test_optimizer_class_alone_matches_torch(placement):
    trainer = make_trainer(placement, trainer_kwargs=get_optimizer_kwargs(placement))
    run_trainer(trainer).assert_close(run_trainer(make_trainer(placement)))


@pytest.mark.gpu
@pytest.mark.parametrize("placement", [GPU, OFFLOAD], ids=["gpu", "offload"])
def test_fp16_skips_the_same_steps_as_torch(placement):
    def make_fp16_trainer(**settings):
        trainer = make_trainer(placement, fp16=True, **settings)
        trainer.accelerator.scaler = torch.amp.GradScaler(init_scale=2.0**20)
        return trainer

    reference = make_fp16_trainer(optim="adamw_torch")
    expected = run_trainer(reference)
    assert not math.isfinite(expected.norms[0]) and math.isfinite(expected.norms[-2])
    # A norm that overflows may be infinite or NaN.
    is_finite = [math.isfinite(norm) for norm in expected.norms]

    for trainer_kwargs in (None, get_optimizer_kwargs(placement)):
        trainer = make_fp16_trainer(trainer_kwargs=trainer_kwargs)
        run = run_trainer if trainer_kwargs else partial(run_with_use, offload=placement.offload)
        actual = run(trainer)
        assert [math.isfinite(norm) for norm in actual.norms] == is_finite
        assert actual.losses == pytest.approx(expected.losses, rel=5e-3)
        assert actual.norms[-2:] == pytest.approx(expected.norms[-2:], rel=5e-3)
        assert trainer.lr_scheduler.last_epoch == sum(is_finite)
        assert reference.lr_scheduler.last_epoch == sum(is_finite)


def _check_matches_torch(directory, sharded):
    def load_model():
        # transformers shards a model as it loads it. accelerate would do so only on GPUs.
        config = DistributedConfig(fsdp_size=WORLD_SIZE) if sharded else None
        loaded = LlamaForCausalLM.from_pretrained(directory, distributed_config=config)
        assert any(isinstance(param, DTensor) for param in loaded.parameters()) == sharded
        return loaded

    settings = {"model": load_model, "output_dir": str(directory), "gradient_accumulation_steps": 2}
    expected = run_trainer(make_trainer(**settings))
    trainer = make_trainer(**settings, trainer_kwargs=get_optimizer_kwargs())
    run_trainer(trainer).assert_close(expected)
    actual = run_with_use(make_trainer(**settings))
    actual.assert_close(expected)
    trainer = make_trainer(**settings)
    if sharded:
        use(trainer, release_gradients=True, offload=True)
        assert run_trainer(trainer) == actual
    else:
        with pytest.raises(RuntimeError, match="before DDP"):
            use(trainer, release_gradients=True, offload=True)
    return actual


@pytest.mark.parametrize("sharded", [False, True], ids=["ddp", "fsdp2"])
def test_matches_torch_on_two_ranks(ranks, tmp_path, sharded):
    make_llama().save_pretrained(tmp_path)
    first, second = ranks.run(_check_matches_torch, tmp_path, sharded)
    assert first == second


def _check_resume(placement, directory):
    def run_variant(**train_kwargs):
        settings = {"output_dir": str(directory), "save_strategy": "steps", "save_steps": 5}
        trainer = make_trainer(placement, lambda: make_llama().bfloat16(), **settings)
        use(trainer, moments="int8", offload=placement.offload)
        curves = run_trainer(trainer, **train_kwargs)
        trainer.accelerator.wait_for_everyone()
        return curves, take_snapshot(trainer.optimizer)

    uninterrupted = run_variant()
    assert run_variant(resume_from_checkpoint=str(directory / "checkpoint-5")) == uninterrupted


def test_resumed_run_is_bitwise_identical(placement, tmp_path):
    _check_resume(placement, tmp_path)


def test_resumed_run_is_bitwise_identical_on_two_ranks(ranks, tmp_path):
    ranks.run(_check_resume, CPU, tmp_path)


def _check_accelerate_fsdp2(directory):
    config = {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}
    settings = {"ddp_backend": "gloo", "fsdp": True, "fsdp_config": config}
    expected = run_trainer(make_trainer(GPU, **settings, output_dir=str(directory)))
    for placement in (GPU, OFFLOAD):
        output_directory = directory / f"offload-{placement.offload}"
        settings |= {"output_dir": str(output_directory), "save_strategy": "steps", "save_steps": 5}
        trainer = make_trainer(placement, **settings)
        actual = run_with_use(trainer, offload=placement.offload)
        actual.assert_close(expected)
        assert trainer.accelerator.is_fsdp2

        resumed = make_trainer(placement, **settings | {"save_strategy": "no"})
        use(resumed, offload=placement.offload, release_gradients=placement.offload)
        checkpoint = str(output_directory / "checkpoint-5")
        assert run_trainer(resumed, resume_from_checkpoint=checkpoint) == actual
        assert_state_device(placement, resumed.optimizer)


@pytest.mark.gpu
def test_matches_torch_and_resumes_under_accelerate_fsdp2(tmp_path):
    require_devices("cuda:1")
    with RankPool(tmp_path / "store", with_gpus=True) as ranks:
        ranks.run(_check_accelerate_fsdp2, tmp_path)


@pytest.mark.gpu
def test_offloaded_state_loads_into_host_memory_with_several_ranks():
    trainer = make_trainer(OFFLOAD, max_steps=1, save_strategy="steps", save_steps=1)
    use(trainer, offload=True)
    trainer.train()
    before = take_snapshot(trainer.optimizer)
    trainer.optimizer.state.clear()

    with mock.patch.object(TrainingArguments, "world_size", 2):
        with GpuElementCounter() as with_use:
            trainer._load_optimizer_and_scheduler("out/checkpoint-1")
        assert take_snapshot(trainer.optimizer) == before
        with GpuElementCounter() as without_use:
            Trainer._load_optimizer_and_scheduler(trainer, "out/checkpoint-1")
    assert with_use.element_count == 0 < without_use.element_count


class CustomGroupsTrainer(Trainer):
    """Builds parameter groups as sentence-transformers does."""

    def get_optimizer_cls_and_kwargs(self, args, model=None):
        cls, settings = super().get_optimizer_cls_and_kwargs(args, model)
        head, body = model.lm_head.parameters(), model.model.parameters()
        return cls, settings | {"params": [{"params": head, "lr": 0.01}, {"params": body}]}


class CustomOptimizerTrainer(Trainer):
    def create_optimizer(self, model=None):
        cls, settings = self.get_optimizer_cls_and_kwargs(self.args)
        self.optimizer = cls(self.model.parameters(), **settings)
        return self.optimizer


@pytest.mark.parametrize("cls", [CustomGroupsTrainer, CustomOptimizerTrainer])
def test_subclass_keeps_its_groups(cls):
    run_with_use(make_trainer(cls=cls)).assert_close(run_trainer(make_trainer(cls=cls)))


@pytest.mark.parametrize("options", [ADAM_OPTIONS | {"offload": False}, {"ema": 0.9}])
def test_configured_fused_adam_is_kept_and_completed_by_trainer_settings(options):
    trainer = make_trainer(trainer_kwargs={"optimizer_cls_and_kwargs": (fused_adam.AdamW, options)})
    run_with_use(trainer).assert_close(run_trainer(make_trainer()))


def test_each_trial_uses_current_arguments_and_latest_options():
    trainer = make_trainer(model=None, trainer_kwargs={"model_init": make_llama}, max_steps=1)
    use(trainer, amsgrad=True)
    use(trainer, moments="bf16")
    for eps in (1e-3, 1e-5):
        trainer.args.adam_epsilon = eps
        trainer.train()
        defaults = trainer.optimizer.defaults
        assert (defaults["eps"], defaults["moments"], defaults["amsgrad"]) == (eps, "bf16", False)


def test_loop_that_bypasses_the_hooks_still_clips():
    trainer = make_trainer()
    use(trainer)
    del trainer._clip_grad_norm, trainer._get_grad_norm
    run_trainer(trainer).assert_close(run_trainer(make_trainer()))


FUSED_KWARGS = get_optimizer_kwargs()
SGD_KWARGS = {"optimizer_cls_and_kwargs": (torch.optim.SGD, {})}


class TestValidation:
    @pytest.mark.parametrize("name", ["_clip_grad_norm", "_get_grad_norm"])
    def test_transformers_version_without_a_method(self, name, monkeypatch):
        trainer = make_trainer()
        monkeypatch.delattr(Trainer, name)
        with pytest.raises(RuntimeError, match=f"transformers [0-9].* has no {name}"):
            use(trainer)
        assert "create_optimizer" not in vars(trainer)

    def test_subclass_with_custom_clipping(self):
        cls = type("Custom", (Trainer,), {"_clip_grad_norm": lambda self, model: 0.0})
        pattern = r"Custom overrides _clip_grad_norm.*optimizer_cls_and_kwargs"
        with pytest.raises(TypeError, match=pattern):
            use(make_trainer(cls=cls))

    def test_subclass_that_creates_another_optimizer(self):
        class Custom(Trainer):
            def create_optimizer(self, model=None):
                self.optimizer = torch.optim.AdamW(self.model.parameters())

        trainer = make_trainer(cls=Custom)
        use(trainer)
        before = list_to_bits(trainer.model.parameters())
        with pytest.raises(TypeError, match=r"Custom has created .* torch\.optim\.adamw\.AdamW"):
            trainer.train()
        assert list_to_bits(trainer.model.parameters()) == before

    @pytest.mark.parametrize(
        "distributed_type, advice",
        [
            (DistributedType.DEEPSPEED, "gradient_clipping"),
            (DistributedType.FSDP, "'version': 2"),
            (DistributedType.MEGATRON_LM, "optimizer_cls_and_kwargs"),
        ],
    )
    def test_engine_that_hides_gradients(self, distributed_type, advice):
        trainer = make_trainer()
        trainer.accelerator = SimpleNamespace(distributed_type=distributed_type, is_fsdp2=False)
        with pytest.raises(RuntimeError, match=advice):
            use(trainer)

    @pytest.mark.parametrize(
        "settings, options, error, match",
        [
            ({}, {"lr": 0.1}, ValueError, "learning_rate"),
            ({}, {"max_grad_norm": 1.0}, ValueError, "max_grad_norm from the Trainer"),
            ({}, {"moments": "int4"}, ValueError, "int4"),
            ({}, {"momnets": "int8"}, TypeError, "momnets"),
            ({"optim": "adafactor"}, {}, ValueError, "drop optim='adafactor'"),
            ({"trainer_kwargs": FUSED_KWARGS}, {"moments": "int8"}, ValueError, "give moments to"),
            ({"trainer_kwargs": SGD_KWARGS}, {}, ValueError, "another optimizer"),
        ],
    )
    def test_option_that_would_be_ignored(self, settings, options, error, match):
        trainer = make_trainer(**settings)
        with pytest.raises(error, match=match):
            use(trainer, **options)

    def test_argument_that_is_not_a_trainer(self):
        with pytest.raises(TypeError, match=r"instance of transformers\.Trainer"):
            use(Trainer)


def test_trainer_libraries_are_imported_lazily():
    program = """
import sys, fused_adam
print({"transformers", "accelerate", "lightning", "pytorch_lightning"} & set(sys.modules))
print(hasattr(fused_adam, "keras"), fused_adam.huggingface.use.__name__)
sys.modules["lightning"] = sys.modules["pytorch_lightning"] = None
try:
    fused_adam.lightning
except ModuleNotFoundError as error:
    print(error)
"""
    imported, names, advice = run_python("-c", program, device="cpu").splitlines()
    assert (imported, names) == ("set()", "False use")
    assert "pip install lightning" in advice


def train_with_release(placement, release, **settings):
    """Returns the snapshot after a run, and the logged gradient norms."""
    trainer = make_trainer(placement, gradient_accumulation_steps=2, **settings)
    had_gradients = set()
    use(trainer, release_gradients=release, offload=placement.offload)

    class GradientRecorder(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            had_gradients.update(param.grad is not None for param in model.parameters())

    trainer.add_callback(GradientRecorder())
    trainer.train()
    assert had_gradients == {not release}
    norms = [record.get("grad_norm") for record in trainer.state.log_history[:STEPS]]
    return take_snapshot(trainer.optimizer.optimizer), norms


def test_release_gradients_is_bitwise_identical(placement):
    settings = {"max_grad_norm": 0, "max_steps": 3}
    actual, norms = train_with_release(placement, True, **settings)
    assert actual == train_with_release(placement, False, **settings)[0]
    assert set(norms) == {None}


def test_released_gradients_are_clipped_on_the_host(device):
    placement = Placement(device, offload=True)
    actual = train_with_release(placement, True, max_steps=3)
    assert actual == train_with_release(placement, False, max_steps=3)


def test_unsupported_release_gradients_settings_are_rejected():
    with pytest.raises(ValueError, match=r"offload=True, or set max_grad_norm=0"):
        use(make_trainer(), release_gradients=True)
    trainer = make_trainer(trainer_kwargs=get_optimizer_kwargs())
    use(trainer, release_gradients=True)
    with pytest.raises(ValueError, match=r"offload=True, or set max_grad_norm=0"):
        trainer.train()
    trainer = make_trainer(max_grad_norm=0)
    trainer.accelerator.scaler = torch.GradScaler("cpu")
    with pytest.raises(ValueError, match="bf16=True"):
        use(trainer, release_gradients=True)
