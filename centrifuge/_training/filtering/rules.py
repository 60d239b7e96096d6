"""Which rows carry gradient. Nothing here waits for the device."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from centrifuge._training.settings import Select

# "sample" scores a token 1 - P(label), the size of its gradient at the logits, plus a floor.
# The floor bounds the weights, and keeps some tokens that are already learnt as keys and values.
_FLOOR = 0.1
# Where there are prompts, a row also scores the attention that it receives, in units of the mean row's, to a power.
# That is steep, as no weight makes up for a dropped key: rows well above the mean are always kept. It leaves the
# floor only its first job.
_ATTENDED = 1.6
_POWER = 6
_UNATTENDED = 0.01
_PROMPTED_FLOOR = 0.02

Attended = Callable[[Tensor], Tensor | None]  # from the weights of the queries to what each row receives


@dataclass
class RuleInputs:
    """What the rules read, each [batch, seq]."""

    token_loss: Tensor
    labelled: Tensor
    entropy: Tensor | None = None
    reference_loss: Tensor | None = None
    emphasis: Tensor | None = None  # the size of the caller's own weight on each loss

    @property
    def active(self) -> Tensor:
        return self.labelled if self.emphasis is None else self.labelled & (self.emphasis != 0)


def draw(probability: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """Keeps each row with its probability, and as many rows as those sum to, rounded up or down.

    This is systematic sampling in a random order: one random offset, then every whole number that
    the running sum passes marks a row. A steady count gives steady step times and memory.
    """
    p = probability.flatten().double()
    order = torch.randperm(len(p), generator=generator, device=p.device)
    offset = torch.rand(1, generator=generator, dtype=p.dtype, device=p.device)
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


def _ask(select: Callable[[Tensor], Tensor], token_loss: Tensor) -> Tensor:
    answer = select(token_loss.clone())
    if not isinstance(answer, Tensor) or not (answer.dtype == torch.bool or answer.is_floating_point()):
        found = answer.dtype if isinstance(answer, Tensor) else type(answer).__name__
        raise TypeError(f"select must return a bool mask or floating-point scores; got {found}")
    if answer.shape != token_loss.shape:
        raise ValueError(f"select must return shape {list(token_loss.shape)}, as token_loss; got {list(answer.shape)}")
    return answer.detach().to(token_loss.device)


def _ranking(select: Select, evidence: RuleInputs) -> Tensor:
    if callable(select):
        return _ask(select, evidence.token_loss)
    if select == "loss":
        return evidence.token_loss
    if select == "entropy":
        if evidence.entropy is None:
            raise NotImplementedError("select='entropy' needs entropies, which this trainer's head does not compute.")
        return evidence.entropy
    if evidence.reference_loss is None:
        raise ValueError(
            "select='excess_loss' needs patch(..., reference=model), or reference_loss in each batch, which "
            "`centrifuge score` computes. If your data has that column, your collator left it out."
        )
    return evidence.token_loss - evidence.reference_loss.to(evidence.token_loss.device)


def _odds(select: Select, evidence: RuleInputs, floor: float) -> Tensor:
    if select == "random":
        return evidence.active.float()
    score = floor - torch.expm1(-evidence.token_loss)
    if evidence.emphasis is not None:
        score = score * evidence.emphasis / evidence.emphasis.max()
    return score.nan_to_num(1).clamp(min=1e-12) * evidence.active


def _as_key(received: Tensor, real: Tensor) -> Tensor:
    received = received * real
    return (
        _ATTENDED * (received / (received.sum() / received.count_nonzero()).clamp(min=1e-30)).nan_to_num() ** _POWER
        + _UNATTENDED
    ) * real


def prompt_odds(received: Tensor | None, share: float, prompt: Tensor, real: Tensor) -> Tensor:
    """The probability of each row of `prompt`, of which a share is kept."""
    if received is None:
        return share * prompt
    return proportional(_as_key(received, real) * prompt, share * prompt.sum().double())


def rate(keep: Tensor, among: Tensor) -> Tensor:
    return (keep & among).sum() / among.sum().clamp(min=1)


def choose(
    select: Select, share: float, evidence: RuleInputs, real: Tensor, attended: Attended
) -> tuple[Tensor, Tensor]:
    """The kept rows, and for each row the share of rows like it that are kept.

    With prompts, "sample" spends one budget on all rows. Otherwise labelled and unlabelled rows each have their own,
    and labelled rows that the caller gave no weight get what room is left after those that it did.
    """
    labelled = evidence.labelled
    active = evidence.active
    odds = _odds(select, evidence, _FLOOR)
    if (received := attended(odds)) is not None and select == "sample":
        rows = real | active
        odds = _odds(select, evidence, _PROMPTED_FLOOR)
        score = odds + _as_key(received, rows) * (odds.sum() / active.sum().clamp(min=1)).clamp(min=1e-12)
        probability = proportional(score, share * rows.sum().double())
        return draw(probability), probability
    budget = share * labelled.sum().double()
    total = budget.minimum(active.sum())
    if select not in ("sample", "random"):
        keep = _ranking(select, evidence)
        if keep.dtype != torch.bool:
            score = keep.nan_to_num().masked_fill(~active, -torch.inf).flatten()
            keep = score.argsort(descending=True, stable=True).argsort().view_as(active) < total.round().clamp(min=1)
        keep, probability = keep & active, rate(keep, active)
    elif share == 1:
        keep = active
        probability = active.float()
    else:
        probability = proportional(odds, total)
        keep = draw(probability)
    idle = labelled & ~active
    others = prompt_odds(received, share, real & ~labelled, real)
    others = others + ((budget - total) / idle.sum().clamp(min=1)).float() * idle
    return keep | (others > 0 if share == 1 else draw(others)), torch.where(active, probability, others)
