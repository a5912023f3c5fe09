"""Fine-tunes distilgpt2 with Hugging Face's Trainer, with torch's AdamW and with fused_adam's.

    pip install transformers accelerate
    python adapters/torch/examples/finetune.py [--steps 20] [--text FILE] [--untrained WIDTH]

On a GPU, fused_adam runs a second time with its state offloaded to the host. The program prints the
loss curves, and fails if they differ by TOLERANCE or more.
"""

import argparse
import copy
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainingArguments,
)
from transformers.trainer_callback import PrinterCallback

import fused_adam

MODEL = "distilbert/distilgpt2"
SEQUENCE_LENGTH = 32
TOLERANCE = 1e-3


def finetune(model: Any, sequences: torch.Tensor, variant: str, steps: int) -> list[float]:
    """Trains a copy of `model` with "torch", "fused_adam" or "offloaded"; returns its losses."""
    with tempfile.TemporaryDirectory() as output_directory:
        arguments = TrainingArguments(
            output_directory,
            max_steps=steps,
            per_device_train_batch_size=2,
            learning_rate=1e-4,
            weight_decay=0.01,
            max_grad_norm=1.0,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=False,
        )
        # The Trainer would split each batch over all visible GPUs.
        arguments._n_gpu = min(arguments.n_gpu, 1)
        dataset = [{"input_ids": tokens, "labels": tokens} for tokens in sequences]
        trainer = Trainer(copy.deepcopy(model), arguments, train_dataset=dataset)
        if variant != "torch":
            fused_adam.huggingface.use(trainer, offload=variant == "offloaded")
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return [record["loss"] for record in trainer.state.log_history if "loss" in record]


def make_untrained_model(width: int) -> GPT2LMHeadModel:
    """Returns a byte-level GPT-2 with distilgpt2's six layers and random weights."""
    torch.manual_seed(0)
    sizes: dict[str, Any] = {
        "n_layer": 6,
        "n_embd": width,
        "n_head": 4,
        "n_positions": SEQUENCE_LENGTH,
        "vocab_size": 256,
    }
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def main() -> None:
    """Trains with each optimizer and compares the loss curves."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--text", type=Path, default=Path(__file__).parents[3] / "LICENSE-MIT")
    parser.add_argument(
        "--untrained",
        type=int,
        metavar="WIDTH",
        help="download nothing, and start from random weights; distilgpt2's width is 768",
    )
    args = parser.parse_args()

    text = " ".join(args.text.read_text(encoding="utf-8").split())
    model: Any
    if args.untrained:
        model, tokens = make_untrained_model(args.untrained), list(text.encode())
    else:
        # On a GPU, transformers would otherwise download kernels for the model's layers.
        model = AutoModelForCausalLM.from_pretrained(MODEL, use_kernels=False)
        tokens = AutoTokenizer.from_pretrained(MODEL)(text).input_ids
    if len(tokens) < SEQUENCE_LENGTH:
        parser.error(f"{args.text} has {len(tokens)} tokens, but needs at least {SEQUENCE_LENGTH}")
    sequences = torch.tensor(tokens).unfold(0, SEQUENCE_LENGTH, SEQUENCE_LENGTH)

    on_gpu = torch.cuda.is_available()
    variants = ["torch", "fused_adam", "offloaded"] if on_gpu else ["torch", "fused_adam"]
    curves = torch.tensor([finetune(model, sequences, variant, args.steps) for variant in variants])

    print("step" + "".join(f"{variant:>12}" for variant in variants))
    for step, losses in enumerate(curves.T.tolist(), 1):
        print(f"{step:4}" + "".join(f"{loss:12.4f}" for loss in losses))
    device_name = torch.cuda.get_device_name() if on_gpu else "the CPU"
    max_error = (curves - curves[0]).abs().max().item()
    print(f"max loss difference on {device_name}: {max_error:.1e}")
    if not max_error < TOLERANCE:
        sys.exit(f"the loss curves differ by {max_error:.1e}, but the tolerance is {TOLERANCE:.1e}")


if __name__ == "__main__":
    main()
