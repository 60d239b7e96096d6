"""What the prefill study asks of a model: to predict text, and to recall facts hidden in it."""

from __future__ import annotations

import random
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

import centrifuge

SCORED, TAIL = 512, 128
DEPTHS = 0.1, 0.3, 0.5, 0.7, 0.9
# A needle is the only sentence of its kind. The keys share one sentence, and half of them are never asked for.
NEEDLES = (
    "vault's combination",
    "ferry's ticket number",
    "greenhouse's door code",
    "radio's password",
    "parcel's weight",
)
KEYS = "apple", "river", "tiger", "copper", "violin", "meadow", "lantern", "walnut", "harbor", "saddle"


def options(method: str, budget: int) -> dict[str, Any]:
    return {
        "pooled": {},
        "pooled, 24 queries": {"queries": 24},
        "pooled, 128 queries": {"queries": 128},
        "paper": {"rule": "paper"},
        "paper, dense tail": {"rule": "paper", "dense_tail": TAIL},
        "paper, all additions": {"rule": "paper", "sinks": 4, "window": 128, "dense_tail": TAIL},
        "window only": {"sinks": 4, "window": budget - 4},
    }[method] | {"budget": budget}


def use(model: Any, method: str, budget: int) -> Any:
    if method == "dense":
        return centrifuge.unpatch(model)
    # A named back end, as on a GPU `auto` leaves prompts this short to dense attention.
    backend = "cpu" if model.device.type == "cpu" else "triton"
    return centrifuge.patch_prefill(model, **options(method, budget), backend=backend)


def log_probabilities(model: Any, prompt: Tensor) -> Tensor:
    return model(prompt[None], logits_to_keep=SCORED, use_cache=False).logits[0].log_softmax(-1)


def text_scores(ours: Tensor, dense: Tensor, following: Tensor) -> dict[str, float]:
    kl = (dense.exp() * (dense - ours)).sum(-1).mean()
    return {"kl": round(kl.item(), 5), "loss": round(-ours.gather(1, following[:, None]).mean().item(), 5)}


def recall(model: Any, tokenizer: Any, text: Tensor, seed: int) -> dict[str, list[bool]]:
    """Whether greedy decoding gives each depth's five digits, asked at the prompt's end and in the midst of it."""

    def encode(words: str) -> Tensor:
        return torch.tensor(tokenizer.encode(words, add_special_tokens=False), device=text.device)

    draw = random.Random(seed)
    subjects = [*draw.sample(NEEDLES, 5), *(f"special magic number for {key}" for key in draw.sample(KEYS, 10))]
    facts = [(f"The {subject} is", encode(f" {draw.randrange(10**4, 10**5)}")) for subject in subjects]
    haystack, filler = text[: -2 * TAIL].clone(), text[-2 * TAIL :]
    for i, (opening, digits) in enumerate(facts):
        sentence = torch.cat((encode(f"\n{opening}"), digits, encode(".\n")))
        start = int(len(haystack) * (DEPTHS[i % 5] + (0, -0.02, 0.06)[i // 5]))
        haystack[start : start + len(sentence)] = sentence

    cache = DynamicCache(config=model.config)

    def guesses(ids: Tensor, prompt_length: int) -> Tensor:
        output = model(ids[None], past_key_values=cache, logits_to_keep=2 * TAIL, prompt_length=prompt_length)
        return output.logits[0].argmax(-1)

    def right(pieces: list[Tensor], prompt_length: int) -> list[bool]:
        """The pieces are questions and answers in turn. They follow the haystack, and are then taken back."""
        ids = torch.cat(pieces)
        hits = guesses(ids, prompt_length)[:-1] == ids[1:]
        cache.crop(-len(ids))
        return [bool(x.all()) for x in hits.split([len(pieces[0]) - 1, *map(len, pieces[1:])])[1::2]]

    guesses(haystack, len(text))
    at_end = []
    for opening, digits in facts[:10]:
        question = torch.cat((filler, encode(f"\n\nAs the text above says:\n{opening}")))[-TAIL:]
        at_end += right([question, digits], len(haystack) + TAIL)
    order = draw.sample(range(10), 10)
    leads = ["\n\nAs the text above says:\n", *[".\n"] * 9]
    pieces = [x for i, lead in zip(order, leads, strict=True) for x in (encode(lead + facts[i][0]), facts[i][1])]
    midst = [hit for _, hit in sorted(zip(order, right(pieces, 2 * len(text)), strict=True))]
    return {"needle, end": at_end[:5], "keys, end": at_end[5:], "needle, midst": midst[:5], "keys, midst": midst[5:]}
