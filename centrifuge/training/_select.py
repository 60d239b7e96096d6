"""Which rows carry gradient. Nothing here waits for the device."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor

from centrifuge.ops import _backends

_RULES = ("sample", "random")
_SCORE_CEILING = 1.3  # a token that is already learnt scores 0.3, a surprising one 1.3


@dataclass
class Settings:
    drop: float
    select: str | Callable[[Tensor], Tensor]
    backend: str
    warned_of_no_drop: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.drop, bool) or not isinstance(self.drop, Real):
            raise TypeError(f"drop must be a number, the share of tokens to skip; got {self.drop!r}")
        if not 0 <= self.drop < 1:
            raise ValueError(f"drop is the share of tokens to skip, at least 0 and below 1; got {self.drop}")
        self.drop = float(self.drop)
        if not callable(self.select) and self.select not in _RULES:
            raise ValueError(f"select must be 'sample', 'random' or a callable; got {self.select!r}")
        _backends.check_name(self.backend)


def draw(probability: Tensor) -> Tensor:
    """Keeps each row with its probability, and as many rows as those sum to, rounded up or down.

    This is systematic sampling in a random order: one random offset, then every whole number that
    the running sum passes marks a row. A steady count gives steady step times and memory.
    """
    p = probability.flatten().double()
    order = torch.randperm(len(p), device=p.device)
    offset = torch.rand(1, dtype=p.dtype, device=p.device)
    marks = torch.cat((offset, p[order])).cumsum(0).floor().diff() > 0
    keep = torch.empty_like(marks).index_copy_(0, order, marks)
    return ((keep & (p > 0)) | (p >= 1)).view_as(probability)


def proportional(score: Tensor, total: Tensor) -> Tensor:
    """min(1, c * score), with c such that it sums to `total`.

    That sum is the least, over k, of k + c * (the sum of all but the k best scores).
    """
    rest = score.flatten().double().sort().values.cumsum(0).flip(0)
    c = ((total - torch.arange(len(rest), device=rest.device)) / rest.clamp(min=1e-30)).max()
    return (c * score).clamp(max=1).float()


def _ask(select: Callable[[Tensor], Tensor], token_loss: Tensor, labelled: Tensor, share: float) -> Tensor:
    answer = select(token_loss.clone())
    if not isinstance(answer, Tensor) or not (answer.dtype == torch.bool or answer.is_floating_point()):
        found = answer.dtype if isinstance(answer, Tensor) else type(answer).__name__
        raise TypeError(f"select must return a bool mask or floating-point scores; got {found}")
    if answer.shape != labelled.shape:
        raise ValueError(f"select must return shape {list(labelled.shape)}, as token_loss; got {list(answer.shape)}")
    answer = answer.detach().to(labelled.device)
    if answer.dtype == torch.bool:
        return answer & labelled
    score = answer.nan_to_num().masked_fill(~labelled, -torch.inf).flatten()
    rank = score.argsort(descending=True, stable=True).argsort().view_as(labelled)
    return rank < (share * labelled.sum().double()).round().clamp(min=1).minimum(labelled.sum())


def choose(settings: Settings, token_loss: Tensor, labelled: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
    """The kept rows, and for each row the share of rows like it that are kept."""
    share, prompt = 1 - settings.drop, real & ~labelled
    if callable(settings.select):
        keep = _ask(settings.select, token_loss, labelled, share)
        probability = keep.sum() / labelled.sum().clamp(min=1)
    elif share == 1:
        keep, probability = labelled, labelled.float()
    else:
        probability = share * labelled
        if settings.select == "sample":
            score = (_SCORE_CEILING - torch.exp(-token_loss)).nan_to_num(_SCORE_CEILING) * labelled
            probability = proportional(score, share * labelled.sum().double())
        keep = draw(probability)
    return keep | (prompt if share == 1 else draw(share * prompt)), torch.where(labelled, probability, share)
