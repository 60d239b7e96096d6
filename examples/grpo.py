"""GRPO on a CPU in about a minute, stock and with one line added.

A small model starts from random weights. A prompt is a list of words, mostly of one topic, and a reply earns the share
of its words that are of that topic: 0.25 by chance.
"""

import argparse
import random
import statistics
import tempfile
import time
from typing import Any

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

import centrifuge

TOPICS = [[f"{topic}{i}" for i in range(16)] for topic in ("bird", "fish", "tree", "rock")]
WORDS = [word for topic in TOPICS for word in topic]
PROMPT, REPLY, GROUP, BATCH = 80, 16, 8, 32


class Meter(TrainerCallback):
    """Gives the rewards. An update lasts from them to the step's end, which leaves out the sampling."""

    def __init__(self) -> None:
        self.rewards, self.seconds = list[float](), list[float]()

    def reward(self, completions: list[str], topic: list[int], **_: Any) -> list[float]:
        rewards = [
            sum(w in TOPICS[i] for w in text.split()) / REPLY for text, i in zip(completions, topic, strict=True)
        ]
        self.rewards.append(statistics.mean(rewards))
        self.start = time.perf_counter()
        return rewards

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(time.perf_counter() - self.start)


CHECKPOINTING = (
    "activation_checkpointing" if hasattr(GRPOConfig, "activation_checkpointing") else "gradient_checkpointing"
)


def prompts(count: int, rng: random.Random) -> Dataset:
    topics = [rng.randrange(len(TOPICS)) for _ in range(count)]
    texts = [" ".join(rng.choices(TOPICS[i] * 4 + WORDS, k=PROMPT)) for i in topics]
    return Dataset.from_dict({"prompt": texts, "topic": topics})


def train(drop: float | None, steps: int, rate: float = 6e-4, seed: int = 0, entropy_quantile: float = 1.0) -> Meter:
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(["<end>", *WORDS])}, "<end>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", pad_token="<end>")
    torch.manual_seed(seed)
    shape = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "num_attention_heads": 4}
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=len(tokenizer), pad_token_id=0, eos_token_id=0, bos_token_id=None, **shape)
    )
    if drop is not None:
        centrifuge.patch(model, drop=drop)
    with tempfile.TemporaryDirectory() as folder:
        arguments = GRPOConfig(
            folder,
            max_steps=steps,
            learning_rate=rate,
            lr_scheduler_type="constant",
            seed=seed,
            per_device_train_batch_size=BATCH,
            num_generations=GROUP,
            max_completion_length=REPLY,
            top_entropy_quantile=entropy_quantile,
            **{CHECKPOINTING: False},
            use_cpu=True,
            bf16=False,
            save_strategy="no",
            disable_tqdm=True,
        )
        meter, data = Meter(), prompts(steps * BATCH // GROUP, random.Random(seed))
        trainer = GRPOTrainer(model, meter.reward, arguments, data, processing_class=tokenizer, callbacks=[meter])
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return meter


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--entropy-quantile", type=float, default=1.0, help="the share of tokens that have a loss")
    options = parser.parse_args()
    for name, drop in {"stock": None, "drop=0": 0, "drop=0.5": 0.5}.items():
        meter = train(drop, options.steps, entropy_quantile=options.entropy_quantile)
        print(
            f"{name:>8}: reward {statistics.mean(meter.rewards[-5:]):.2f} after {sum(meter.seconds):.1f} s of updates"
        )
