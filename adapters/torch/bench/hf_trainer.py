"""Times Hugging Face's Trainer from the end of backward to the end of the optimizer's step."""

import statistics
import tempfile
import time
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from transformers.trainer_callback import PrinterCallback

import fused_adam
from baselines import MAX_NORM, OPTIONS
from timing import Harness

# The trainers alternate in runs of this many steps. The first step of each run is not timed.
STEPS_PER_RUN = 4


def make_gpt2(dry_run: bool) -> nn.Module:
    """Returns GPT-2, whose parameters are the workload `gpt2`."""
    sizes: dict[str, Any] = {"n_layer": 1, "n_embd": 12, "vocab_size": 16} if dry_run else {}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def make_lora(dry_run: bool) -> nn.Module:
    """Returns a narrow 32-layer Llama with the workload `lora`: 448 tensors of 16,384 elements."""
    layers, width = (1, 16) if dry_run else (32, 256)
    sizes: dict[str, Any] = {
        "hidden_size": width,
        "intermediate_size": width,
        "num_attention_heads": 4,
    }
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=layers, vocab_size=256))
    return get_peft_model(model, LoraConfig(r=width // 4, target_modules="all-linear"))


class _TimedTrainer(Trainer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.timer = _StepTimer(self.args.device)
        self.add_callback(self.timer)
        self.remove_callback(PrinterCallback)

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        loss = super().training_step(*args, **kwargs)
        self.timer.start = self.timer.read_clock()
        return loss


class _StepTimer(TrainerCallback):
    def __init__(self, device: torch.device) -> None:
        self.synchronize = torch.get_device_module(device).synchronize
        self.start = 0.0
        self.samples: list[float] = []

    def read_clock(self) -> float:
        self.synchronize()
        return time.perf_counter()

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step > 0:
            self.samples.append(self.read_clock() - self.start)


def measure_medians(harness: Harness, model: nn.Module) -> dict[str, float]:
    """Returns the median times with `fused_adam.huggingface.use` and with torch's fused AdamW."""
    tokens = torch.arange(8)
    dataset = [{"input_ids": tokens, "labels": tokens}] * STEPS_PER_RUN
    with tempfile.TemporaryDirectory() as output_directory:
        arguments = TrainingArguments(
            output_directory,
            optim="adamw_torch_fused",
            learning_rate=OPTIONS["lr"],
            weight_decay=OPTIONS["weight_decay"],
            lr_scheduler_type="constant",
            max_grad_norm=MAX_NORM,
            max_steps=STEPS_PER_RUN,
            per_device_train_batch_size=1,
            use_cpu=harness.device.type == "cpu",
            save_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=False,
        )
        # The Trainer would split each batch over all visible GPUs.
        arguments._n_gpu = min(arguments.n_gpu, 1)
        trainers = {
            name: _TimedTrainer(model, arguments, train_dataset=dataset)
            for name in ("fused_adam", "torch")
        }
        fused_adam.huggingface.use(trainers["fused_adam"])
        while len(trainers["torch"].timer.samples) < harness.rounds:
            for trainer in trainers.values():
                trainer.train()
    return {name: statistics.median(trainer.timer.samples) for name, trainer in trainers.items()}
