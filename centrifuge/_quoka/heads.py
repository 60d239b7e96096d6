"""Finds the heads that look far back, with no data: on random tokens and then their start again, those copy.

Which heads copy depends on the distance. So the start is repeated at several distances, up to the model's context.
Only the positions jump there, and one short pass tries them all.
"""

import math
import numbers
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from centrifuge._quoka.options import HEADS, HEADS_SHARE, SINKS, Rule
from centrifuge._quoka.reference import Softmax

Heads = list[list[int]]  # pairs of a layer's number and a query head's
_SOURCE, _COPY = 512, 160  # the random tokens, and those of them that are repeated
_LEAST_REACH = 0.1  # of a model's best head. Pretrained models have about 0.9, and random weights 0.01


@dataclass(frozen=True)
class Prompt:
    """`source` random tokens, and then their first `copy` again for each distance."""

    ids: Tensor
    positions: Tensor
    source: int
    copy: int

    def visible(self, window: int | None) -> Tensor:
        """[tokens, tokens]: a copy sees the source and itself, as far back as the layer's window goes."""
        token = torch.arange(len(self.ids), device="cpu")
        part = ((token - self.source) // self.copy).clamp(min=-1)  # the source is -1
        visible = (part[:, None] == part) | (part == -1)
        if window is not None:
            visible &= self.positions[:, None] - self.positions < window
        return visible


def context_of(config: Any) -> int | None:
    """The most positions that a transformers config takes, if it says."""
    stated = getattr(config, "max_position_embeddings", None) or getattr(config, "max_target_positions", None)
    rope = getattr(config, "rope_parameters", None) or {}
    if stated and rope.get("rope_type") == "yarn" and rope.get("factor"):  # users add YaRN and leave the rest
        return max(stated, int(rope["factor"] * (rope.get("original_max_position_embeddings") or stated)))
    return stated


def _distances(source: int, copy: int, context: int) -> list[int]:
    """They double, and end with three quarters and the whole of the context. No two copies overlap."""
    farthest = context - copy
    doubled = [source << i for i in range((farthest // source).bit_length())]
    distances = [source]
    for distance in sorted([*doubled, farthest * 3 // 4, farthest]):
        if distance >= distances[-1] + copy:
            distances.append(distance)
    return distances


def make_prompt(vocabulary: int, context: int | None) -> Prompt:
    """A model with a short context gets a prompt in proportion."""
    if context is None:
        context = _SOURCE + _COPY
    elif context > 16:
        context -= 8  # some models number their positions from 2
    length = min(_SOURCE + _COPY, context)
    source = length * _SOURCE // (_SOURCE + _COPY)
    copy = length - source
    generator = torch.Generator("cpu").manual_seed(0)
    # Special tokens lie at the vocabulary's ends.
    ids = torch.randint(vocabulary // 50, vocabulary // 2 + 1, (source,), generator=generator, device="cpu")
    starts = _distances(source, copy, context)
    spans = [(0, source), *((start, start + copy) for start in starts)]
    positions = torch.cat([torch.arange(*span, device="cpu") for span in spans])
    return Prompt(torch.cat((ids, ids[:copy].repeat(len(starts)))), positions, source, copy)


def _weights(q: Tensor, k: Tensor, visible: Tensor, softmax: Softmax) -> Tensor:
    scores = softmax.scale * q.float() @ k.mT
    if softmax.softcap is not None:
        scores = softmax.softcap * (scores / softmax.softcap).tanh()
    scores = scores.masked_fill(~visible, -math.inf)
    if softmax.sink_logits is None:
        return scores.softmax(-1)
    sinks = softmax.sink_logits[:, None, None].expand(-1, q.shape[1], 1)
    return torch.cat((scores, sinks), -1).softmax(-1)[..., :-1]


def attend(prompt: Prompt, q: Tensor, k: Tensor, v: Tensor, visible: Tensor, softmax: Softmax) -> tuple[Tensor, Tensor]:
    """Dense attention on the prompt, whose q, k and v are [heads, tokens, dim].

    Also each head's reach, [heads, distances]: the top weight on a far key, averaged over a copy's later queries.
    """
    k, v = (x.repeat_interleave(len(q) // len(x), 0).float() for x in (k, v))
    token = torch.arange(len(prompt.ids), device=q.device)
    source = slice(prompt.source)
    outs = [_weights(q[:, source], k[:, source], visible[..., source, source], softmax) @ v[:, source]]
    reaches = []
    for start in range(prompt.source, len(prompt.ids), prompt.copy):
        rows = slice(start, start + prompt.copy)
        keys = torch.cat((token[source], token[rows]))
        weights = _weights(q[:, rows], k[:, keys], visible[..., rows, keys], softmax)
        outs.append(weights @ v[:, keys])
        far = weights.tril(prompt.source // 2)[:, prompt.copy // 5 :, min(SINKS, prompt.source) :]
        reaches.append(far.amax(-1).mean(-1))
    return torch.cat(outs, 1).to(q.dtype), torch.stack(reaches, 1)


def _best(reach: Tensor) -> set[int]:
    """The earlier head wins a tie."""
    return set(reach.argsort(descending=True, stable=True)[: math.ceil(HEADS_SHARE * len(reach))].tolist())


def choose(by_layer: Mapping[int, Tensor]) -> Heads:
    """The best heads of all layers at any distance, and the best at the shortest."""
    layers = sorted(by_layer)
    names = [[layer, head] for layer in layers for head in range(len(by_layer[layer]))]
    if not names:
        return []
    reach = torch.cat([by_layer[layer].cpu() for layer in layers]).nan_to_num()
    if not reach.amax(0).all():
        warnings.warn(
            "Centrifuge could not tell which heads look far back: in its search, no head gave far tokens any weight. "
            "So every head counts as one, which is safe but slower. To choose them yourself, pass heads.",
            stacklevel=1,
        )
        return names
    chosen = _best(reach.amax(1))
    if reach.max() >= _LEAST_REACH:
        chosen |= _best(reach[:, 0])
    else:
        warnings.warn(
            "Centrifuge found no head that copies from far back, so its choice of heads is arbitrary. "
            "That is expected with random weights. With a trained model, pass rule='all', or it may miss far facts.",
            stacklevel=1,
        )
    return [names[i] for i in sorted(chosen)]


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
