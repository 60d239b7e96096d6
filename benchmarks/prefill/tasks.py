"""What the prefill study asks of a model: to predict text, and to recall facts hidden in it."""

from __future__ import annotations

import functools
import random
from typing import Any, NamedTuple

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


_heads_of = functools.lru_cache(maxsize=1)(centrifuge.find_heads)


def use(model: Any, method: str, budget: int) -> Any:
    if method == "dense":
        return centrifuge.unpatch(model)
    # A named back end, as on a GPU `auto` leaves prompts this short to dense attention.
    backend = "cpu" if model.device.type == "cpu" else "triton"
    heads = _heads_of(model) if method == "heads" else None
    return centrifuge.patch_prefill(model, **options(method, budget), heads=heads, backend=backend)


def log_probabilities(model: Any, prompt: Tensor) -> Tensor:
    return model(prompt[None], logits_to_keep=SCORED, use_cache=False).logits[0].log_softmax(-1)


def kl(ours: Tensor, dense: Tensor) -> float:
    """The mean over the tokens, of log-probabilities [tokens, vocabulary]."""
    return round((dense.exp() * (dense - ours)).sum(-1).mean().item(), 5)


def text_scores(ours: Tensor, dense: Tensor, following: Tensor) -> dict[str, float]:
    return {"kl": kl(ours, dense), "loss": round(-ours.gather(1, following[:, None]).mean().item(), 5)}


class Answer(NamedTuple):
    """What a model predicts where a fact's number belongs."""

    digits: Tensor  # the right tokens
    predicted: Tensor  # log-probabilities [tokens, vocabulary]
    position: int

    @property
    def is_right(self) -> bool:
        """Whether greedy decoding gives all the digits."""
        return torch.equal(self.predicted.argmax(-1), self.digits)

    @property
    def log_probability(self) -> float:
        return round(self.predicted.gather(1, self.digits[:, None]).sum().item(), 4)


class Quiz:
    """Five-digit numbers hidden in a text."""

    def __init__(self, model: Any, tokenizer: Any, text: Tensor, seed: int) -> None:
        self.model, self.tokenizer, self.text, self.draw = model, tokenizer, text, random.Random(seed)
        self.cache = DynamicCache(config=model.config)

    def encode(self, words: str) -> Tensor:
        return torch.tensor(self.tokenizer.encode(words, add_special_tokens=False), device=self.text.device)

    def hide(self, subjects: list[str], shifts: tuple[float, ...], spare: int) -> None:
        """Five facts at a time lie at the five depths, moved by the next of `shifts`."""
        self.facts = [(f"The {x} is", self.encode(f" {self.draw.randrange(10**4, 10**5)}")) for x in subjects]
        self.haystack = self.text[:-spare].clone()
        self.starts = []
        for i, (opening, digits) in enumerate(self.facts):
            sentence = torch.cat((self.encode(f"\n{opening}"), digits, self.encode(".\n")))
            start = int(len(self.haystack) * (DEPTHS[i % 5] + shifts[i // 5]))
            self.haystack[start : start + len(sentence)] = sentence
            self.starts.append(start)

    def read(self, prompt_length: int) -> None:
        self.cache = DynamicCache(config=self.model.config)
        cached = cache_argument(self.model, self.cache)
        self.model(self.haystack[None], **cached, logits_to_keep=1, prompt_length=prompt_length)

    def answers(self, pieces: list[Tensor], prompt_length: int, singly: bool = False) -> list[Answer]:
        """The pieces are questions and answers in turn. They follow the haystack, and are then taken back."""
        ids = torch.cat(pieces)
        options = cache_argument(self.model, self.cache) | {"prompt_length": prompt_length}
        logits = torch.cat([self.model(x[None], **options).logits[0] for x in ids.split(1 if singly else len(ids))])
        self.cache.crop(-len(ids))
        found = []
        end = 0
        for question, digits in zip(pieces[::2], pieces[1::2], strict=True):
            start = end + len(question)
            end = start + len(digits)
            found.append(Answer(digits, logits[start - 1 : end - 1].log_softmax(-1), len(self.haystack) + start))
        return found

    def ask(self, order: list[int], singly: bool = False) -> list[Answer]:
        """In the midst of a prompt, one question after the other. The result is in the facts' order."""
        pieces = []
        lead = "\n\nAs the text above says:\n"
        for i in order:
            words, digits = self.facts[i]
            pieces += [self.encode(lead + words), digits]
            lead = ".\n"
        by_fact = dict(zip(order, self.answers(pieces, 2 * len(self.text), singly), strict=True))
        return [by_fact[i] for i in sorted(by_fact)]

    def keys(self) -> list[str]:
        return [f"special magic number for {key}" for key in self.draw.sample(KEYS, 10)]


def recall(model: Any, tokenizer: Any, text: Tensor, seed: int) -> dict[str, list[bool]]:
    """A needle and a key at each depth, asked for at the prompt's end and in the midst of it."""
    quiz, at_end = Quiz(model, tokenizer, text, seed), []
    quiz.hide([*quiz.draw.sample(NEEDLES, 5), *quiz.keys()], (0, -0.02, 0.06), 2 * TAIL)
    quiz.read(len(text))
    for opening, digits in quiz.facts[:10]:
        question = torch.cat((text[-2 * TAIL :], quiz.encode(f"\n\nAs the text above says:\n{opening}")))[-TAIL:]
        at_end += [x.is_right for x in quiz.answers([question, digits], len(quiz.haystack) + TAIL)]
    midst = [x.is_right for x in quiz.ask(quiz.draw.sample(range(10), 10))]
    return {"needle, end": at_end[:5], "keys, end": at_end[5:], "needle, midst": midst[:5], "keys, midst": midst[5:]}


def questions(
    model: Any, tokenizer: Any, text: Tensor, seed: int, settings: list[tuple[str, int]]
) -> list[dict[str, Any]]:
    """Ten needles and ten keys, all asked for in the midst. The first of the settings must be "dense".

    Under "decoding", questions and answers come a token at a time, after the dense prompt.
    """
    quiz = Quiz(model, tokenizer, text, seed)
    quiz.hide([*quiz.draw.sample(NEEDLES + MORE_NEEDLES, 10), *quiz.keys()], (0, -0.05, -0.02, 0.03), 3 * TAIL)
    order = quiz.draw.sample(range(20), 20)
    runs, last = [], None
    for method, budget in settings:
        use(model, method, budget)
        if (last, method) != ("dense", "decoding"):
            quiz.read(2 * len(text))
        runs.append(quiz.ask(order, singly=method == "decoding"))
        last = method
    return [
        {
            "needles": [x.is_right for x in answers[:10]],
            "keys": [x.is_right for x in answers[10:]],
            "distances": [x.position - start for x, start in zip(answers, quiz.starts, strict=True)],
            "log_probabilities": [x.log_probability for x in answers],
            "kls": [kl(x.predicted, dense.predicted) for x, dense in zip(answers, runs[0], strict=True)],
        }
        for answers in runs
    ]
