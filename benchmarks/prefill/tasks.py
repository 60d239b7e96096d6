"""What the prefill study asks of a model: to predict text, and to recall facts hidden in it."""

from __future__ import annotations

import random
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

import centrifuge
from centrifuge.cli._bench.harness import cache_argument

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
MORE_NEEDLES = "lighthouse's height", "orchard's area", "comet's distance", "library's stock", "tunnel's length"
KEYS = "apple", "river", "tiger", "copper", "violin", "meadow", "lantern", "walnut", "harbor", "saddle"


def options(method: str, budget: int) -> dict[str, Any]:
    own: dict[str, dict[str, Any]] = {
        "heads": {"rule": "heads"},
        "decoding": {"budget": 1.0, "decode_budget": budget},
        "all": {"rule": "all"},
        "pooled": {},
        "paper": {"rule": "paper"},
        "paper, dense tail": {"rule": "paper", "dense_tail": TAIL},
        "window only": {"sinks": 4, "window": budget - 4},
    }
    return {"rule": "pooled", "budget": budget} | own[method]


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


class Quiz:
    """Five-digit numbers hidden in a text. An answer is right if greedy decoding gives all of its digits."""

    def __init__(self, model: Any, tokenizer: Any, text: Tensor, seed: int) -> None:
        self.model, self.tokenizer, self.text, self.draw = model, tokenizer, text, random.Random(seed)
        self.cache = DynamicCache(config=model.config)

    def encode(self, words: str) -> Tensor:
        return torch.tensor(self.tokenizer.encode(words, add_special_tokens=False), device=self.text.device)

    def hide(self, subjects: list[str], shifts: tuple[float, ...], spare: int) -> None:
        """Five facts at a time lie at the five depths, moved by the next of `shifts`."""
        self.facts = [(f"The {x} is", self.encode(f" {self.draw.randrange(10**4, 10**5)}")) for x in subjects]
        self.haystack = self.text[:-spare].clone()
        for i, (opening, digits) in enumerate(self.facts):
            sentence = torch.cat((self.encode(f"\n{opening}"), digits, self.encode(".\n")))
            start = int(len(self.haystack) * (DEPTHS[i % 5] + shifts[i // 5]))
            self.haystack[start : start + len(sentence)] = sentence

    def read(self, prompt_length: int) -> None:
        self.cache = DynamicCache(config=self.model.config)
        cached = cache_argument(self.model, self.cache)
        self.model(self.haystack[None], **cached, logits_to_keep=1, prompt_length=prompt_length)

    def right(self, pieces: list[Tensor], prompt_length: int, singly: bool = False) -> list[bool]:
        """The pieces are questions and answers in turn. They follow the haystack, and are then taken back."""
        ids, options = torch.cat(pieces), cache_argument(self.model, self.cache) | {"prompt_length": prompt_length}
        guesses = [self.model(x[None], **options).logits[0].argmax(-1) for x in ids.split(1 if singly else len(ids))]
        self.cache.crop(-len(ids))
        hits = torch.cat(guesses)[:-1] == ids[1:]
        return [bool(x.all()) for x in hits.split([len(pieces[0]) - 1, *map(len, pieces[1:])])[1::2]]

    def ask(self, order: list[int], singly: bool = False) -> list[bool]:
        """In the midst of a prompt, one question after the other. The result is in the facts' order."""
        leads = ["\n\nAs the text above says:\n", *[".\n"] * (len(order) - 1)]
        asked = [self.facts[i] for i in order]
        pieces = [
            x for (words, digits), lead in zip(asked, leads, strict=True) for x in (self.encode(lead + words), digits)
        ]
        return [hit for _, hit in sorted(zip(order, self.right(pieces, 2 * len(self.text), singly), strict=True))]

    def keys(self) -> list[str]:
        return [f"special magic number for {key}" for key in self.draw.sample(KEYS, 10)]


def recall(model: Any, tokenizer: Any, text: Tensor, seed: int) -> dict[str, list[bool]]:
    """A needle and a key at each depth, asked for at the prompt's end and in the midst of it."""
    quiz, at_end = Quiz(model, tokenizer, text, seed), []
    quiz.hide([*quiz.draw.sample(NEEDLES, 5), *quiz.keys()], (0, -0.02, 0.06), 2 * TAIL)
    quiz.read(len(text))
    for opening, digits in quiz.facts[:10]:
        question = torch.cat((text[-2 * TAIL :], quiz.encode(f"\n\nAs the text above says:\n{opening}")))[-TAIL:]
        at_end += quiz.right([question, digits], len(quiz.haystack) + TAIL)
    midst = quiz.ask(quiz.draw.sample(range(10), 10))
    return {"needle, end": at_end[:5], "keys, end": at_end[5:], "needle, midst": midst[:5], "keys, midst": midst[5:]}


def questions(
    model: Any, tokenizer: Any, text: Tensor, seed: int, settings: list[tuple[str, int]]
) -> list[dict[str, Any]]:
    """Ten needles and ten keys, all asked for in the midst. Under "decoding", questions and answers come a token at a
    time, after the dense prompt."""
    quiz, found, last = Quiz(model, tokenizer, text, seed), [], None
    quiz.hide([*quiz.draw.sample(NEEDLES + MORE_NEEDLES, 10), *quiz.keys()], (0, -0.05, -0.02, 0.03), 3 * TAIL)
    order = quiz.draw.sample(range(20), 20)
    for method, budget in settings:
        use(model, method, budget)
        if (last, method) != ("dense", "decoding"):
            quiz.read(2 * len(text))
        hits, last = quiz.ask(order, singly=method == "decoding"), method
        found.append({"needles": hits[:10], "keys": hits[10:]})
    return found
