"""`check_gradient` with half dropped, inside TRL's trainers: LoRA on SmolLM2-135M, with GSM8K's questions as prompts.

    cosines.py gsm8k-train.jsonl [--select random]

DPO prefers a question's own answer to another's, and GRPO rewards digits. Each line is the mean over the first batches.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

import trl
from datasets import Dataset
from peft import LoraConfig
from settings import MODEL
from transformers import AutoModelForCausalLM, PrinterCallback

import centrifuge

BATCHES = 2


def checks(name: str, data: list[dict[str, str]], select: str, parts: dict[str, Any], **options: Any) -> list[Any]:
    found = []

    class Checking(getattr(trl, f"{name}Trainer")):
        def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            found.append(centrifuge.check_gradient(model, inputs, 0.5, select, loss=super().compute_loss))
            return next(p for p in model.parameters() if p.requires_grad).sum() * 0

    with tempfile.TemporaryDirectory() as folder:
        options |= {"max_steps": BATCHES, "use_cpu": True, "bf16": False, "save_strategy": "no", "disable_tqdm": True}
        trainer = Checking(
            AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"),
            args=getattr(trl, f"{name}Config")(folder, activation_checkpointing=False, **options),
            train_dataset=Dataset.from_list(data),
            peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
            **parts,
        )
        centrifuge.patch(trainer.model, 0)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return found


def digits(completions: list[str], **_: Any) -> list[float]:
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in completions]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--select", default="sample")
    arguments = parser.parse_args()
    problems = map(json.loads, arguments.file.read_bytes().splitlines()[:64])
    pairs = [(f"Question: {x['question']}\nAnswer:", f" {x['answer']}") for x in problems]
    preferences = [{"prompt": p, "chosen": a, "rejected": pairs[i - 1][1]} for i, (p, a) in enumerate(pairs)]
    runs: dict[str, Any] = {
        "SFT": ([{"prompt": p, "completion": a} for p, a in pairs], {}, {"per_device_train_batch_size": 4}),
        "DPO": (preferences, {}, {"per_device_train_batch_size": 2}),
        "GRPO": (
            [{"prompt": p} for p, _ in pairs],
            {"reward_funcs": digits},
            {"num_generations": 4, "max_completion_length": 32},
        ),
    }
    for label, (rows, own, settings) in runs.items():
        results = checks(label, rows, arguments.select, own, **settings)
        cosine, norm = (statistics.mean(getattr(x, field) for x in results) for field in ("cosine", "norm"))
        print(f"{label}: cosine {cosine:.3f}, norm {norm:.2f}", flush=True)
