"""Rho-1 on two CPU cores: learn from a noisy corpus, on the tokens that a reference model finds worth learning.

The clean text is Python's language reference. The corpus is another part of it, with a hex dump after each paragraph.
"""

import argparse
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import centrifuge

TOKENS, BATCH, HELD_OUT = 256, 2, 8

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--steps", type=int, default=12, choices=range(1, 41), metavar="1..40")
parser.add_argument("--cpu", action="store_true", help="even if there is a GPU")
options = parser.parse_args()
tokenizer, rng = AutoTokenizer.from_pretrained(options.model), random.Random(0)


def packed(paragraphs: list[str], rows: int) -> Dataset:
    ids = tokenizer("\n\n".join(paragraphs), verbose=False)["input_ids"]
    sequences = [ids[row * TOKENS : (row + 1) * TOKENS] for row in range(rows)]
    return Dataset.from_dict({"input_ids": sequences, "labels": sequences})


def train(data: Dataset, folder: Path, filtered: bool = False) -> Trainer:
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype="float32", use_cache=False)
    if filtered:
        centrifuge.patch(model, drop=0.4, select="excess_loss")  # reads the data's reference_loss column
    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=BATCH,
        num_train_epochs=1,
        learning_rate=2e-4,
        save_strategy="no",
        use_cpu=options.cpu,
    )
    trainer = Trainer(model, arguments, train_dataset=data)
    trainer.train()
    return trainer


paragraphs = sorted({paragraph for topic in topics.values() for paragraph in topic.split("\n\n")})
rng.shuffle(paragraphs)
clean, held_out = packed(paragraphs[0::3], options.steps * BATCH), packed(paragraphs[1::3], HELD_OUT)
noisy = packed([f"{paragraph}\n{rng.randbytes(12).hex(' ')}" for paragraph in paragraphs[2::3]], options.steps * BATCH)

with tempfile.TemporaryDirectory() as scratch:
    reference, corpus, scored = (Path(scratch, name) for name in ("reference", "corpus.jsonl", "scored.jsonl"))

    # 1. Train a reference model on the clean text.
    train(clean, reference).save_model()

    # 2. Score the corpus with it, once.
    noisy.to_json(corpus)
    score = ["score", corpus, "--model", reference, "--out", scored, *["--device=cpu"] * options.cpu]
    subprocess.run([sys.executable, "-m", "centrifuge", *score], check=True)
    data = Dataset.from_json(str(scored), cache_dir=scratch)

    # 3. Train on the corpus: on every token, then on the 60% with the highest excess loss.
    lines = []
    for name, filtered in (("every token", False), ("Rho-1", True)):
        trainer = train(data, Path(scratch), filtered)
        seconds, loss = trainer.state.log_history[-1]["train_runtime"], trainer.evaluate(held_out)["eval_loss"]
        lines.append(f"{name:>12}: {seconds:.0f} s, loss on held-out clean text {loss:.3f}")
print(*lines, sep="\n")
