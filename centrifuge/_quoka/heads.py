"""Finds the heads that look far back, with no data: on random tokens and then their start again, those copy."""

import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from centrifuge._quoka.options import HEADS, HEADS_SHARE, Rule
from centrifuge._quoka.reference import Softmax

Heads = list[list[int]]  # pairs of a layer's number and a query head's
_TOKENS = 672


def prompt(vocabulary: int, longest: int | None) -> Tensor:
    """512 tokens and their first 160; in proportion for a model that takes fewer. Special tokens lie at the ends."""
    length = min(_TOKENS, longest - 8 * (longest > 16) if longest else _TOKENS)  # some number positions from 2
    generator = torch.Generator("cpu").manual_seed(0)
    ids = torch.randint(vocabulary // 50, vocabulary // 2 + 1, (length * 16 // 21,), generator=generator, device="cpu")
    return torch.cat((ids, ids))[:length]


def attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, softmax: Softmax) -> tuple[Tensor, Tensor]:
    """Dense attention of one sequence, [heads, tokens, dim].

    Also each head's reach: its last queries' mean top weight on far keys.
    """
    k, v = (x.repeat_interleave(len(q) // len(x), 0).float() for x in (k, v))
    scores, length = softmax.scale * q.float() @ k.mT, k.shape[1]
    scores = scores if softmax.softcap is None else softmax.softcap * (scores / softmax.softcap).tanh()
    sinks = torch.full_like(scores[:, 0, 0], -math.inf) if softmax.sink_logits is None else softmax.sink_logits
    scores = torch.cat((scores.masked_fill(~visible, -math.inf), sinks[:, None, None].expand(-1, q.shape[1], 1)), -1)
    weights = scores.softmax(-1)[..., :-1]
    far = weights.tril(length - q.shape[1] - length * 8 // 21)[:, -(length * 4 // 21) :, min(4, length - 1) :]
    return (weights @ v).to(q.dtype), far.amax(-1).mean(-1)


def choose(reach: Mapping[int, Tensor]) -> Heads:
    """The best of all layers. The earlier wins a tie."""
    found = [(-x, layer, head) for layer, own in reach.items() for head, x in enumerate(own.nan_to_num().tolist())]
    return sorted([layer, head] for _, layer, head in sorted(found)[: math.ceil(HEADS_SHARE * len(found))])


def wanted(name: str, rule: Rule, given: Any) -> Any:
    """The heads as far as the options settle them: None where they are yet to be found."""
    if given is not None and name != HEADS:
        raise ValueError(f"Only rule={HEADS!r} takes heads; leave out one of the two.")
    keeps_all = isinstance(rule.budget, float) and rule.budget == 1
    return [] if given is None and (name != HEADS or keeps_all) else given


def checked(heads: Any, layers: int, count: int) -> Heads:
    """`count` is the number of query heads."""
    pairs = [list(x) if isinstance(x, Iterable) else [] for x in (heads if isinstance(heads, Iterable) else [heads])]
    for pair in pairs:
        are_whole = len(pair) == 2 and all(isinstance(x, numbers.Integral) for x in pair)
        if not (are_whole and 0 <= pair[0] < layers and 0 <= pair[1] < count):
            raise ValueError(
                f"heads must list pairs of a layer below {layers} and a head below {count}, as centrifuge.find_heads "
                f"gives them for this model; got {pair or heads!r:.60}"
            )
    return [[int(x) for x in pair] for pair in pairs]


def queries_of(heads: Heads, rule: Rule, layer: int, own: range) -> tuple[int, ...]:
    """The probes of these heads of a layer."""
    chosen = {head for at, head in heads if at == layer}
    return tuple(rule.chunk if head in chosen else rule.queries for head in own)
