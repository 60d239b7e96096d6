"""The parts of a benchmark: its size, its candidates, and the models that they run."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from centrifuge._quoka.options import BUDGET

TINYLLAMA: dict[str, Any] = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "num_hidden_layers": 22,
    "vocab_size": 32000,
}
SMOLLM2: dict[str, Any] = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "num_hidden_layers": 30,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
}
SMOLLM2_360M = SMOLLM2 | {
    "hidden_size": 960,
    "intermediate_size": 2560,
    "num_attention_heads": 15,
    "num_key_value_heads": 5,
    "num_hidden_layers": 32,
}

FILTERED, STOCK = "filtered", "stock SDPA"

Skip = Callable[[str], None]  # told what could not be measured, and why


@dataclass(frozen=True)
class Case:
    device: torch.device
    dtype: torch.dtype
    batch: int
    tokens: int
    layers: int
    drops: tuple[float, ...]
    budget: int = BUDGET


@dataclass(frozen=True, eq=False)
class Candidate:
    """`run` runs once and returns its metrics, each of which is compared with that of every baseline."""

    name: str
    run: Callable[[], dict[str, float]]
    drop: float | None = None
    baselines: tuple[Candidate, ...] = ()
    work: dict[str, float] = field(default_factory=dict)  # of a kernel's run: its "operations", or the "bytes" it reads


def llama(case: Case, shape: dict[str, Any] = TINYLLAMA) -> Any:
    """A model with random weights.

    With fewer layers, the vocabulary is cut in proportion, so that the head keeps its share of the work.
    """
    vocabulary = 64 * round(shape["vocab_size"] * case.layers / shape["num_hidden_layers"] / 64)
    sizes = {"num_hidden_layers": case.layers, "vocab_size": vocabulary, "max_position_embeddings": case.tokens}
    with case.device:
        return AutoModelForCausalLM.from_config(
            AutoConfig.for_model(**{"model_type": "llama"} | shape | sizes),
            dtype=case.dtype,
            attn_implementation="sdpa",
        ).train()


def twin(model: nn.Module) -> Any:
    """A copy that shares the weights."""
    return copy.deepcopy(model, {id(p): p for p in model.parameters()})


def tokens(case: Case, model: Any) -> torch.Tensor:
    return torch.randint(model.config.vocab_size, (case.batch, case.tokens), device=case.device)


def word_tokenizer(size: int) -> Any:
    """A tokenizer for a model with random weights: token 7 is the word `w7`, and a chat is its messages' words."""
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(size)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    return PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template)
