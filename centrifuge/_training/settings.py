"""The arguments of `patch`, checked."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy
from torch import Tensor, nn

from centrifuge._runtime import backends
from centrifuge._runtime.sequence_group import SequenceGroup
from centrifuge._training.options import SELECT, TRIAL_DROP, NotGiven

RULES = ("sample", "random", "loss", "excess_loss", "entropy")
Select = str | Callable[[Tensor], Tensor]
_AS_IN = f"as in drop={TRIAL_DROP}, which makes the gradient approximate"
_ADD_DROP = f"by default none is dropped. Add the share to skip, {_AS_IN}; or leave select out."
NO_SECOND_OUTPUT = (
    "check_recomputation needs each layer's whole output a second time, and a filtered backward recomputes only the "
    "kept rows. Leave out drop and keep, or check_recomputation."
)
NO_FILTERING_IN_SLICES = (
    "sequence_parallel gives exact gradients, and cannot be combined with a filtered backward. "
    "Leave out drop and keep, or sequence_parallel."
)


def _checked_share(drop: object) -> float:
    if isinstance(drop, bool) or not isinstance(drop, Real):
        raise TypeError(f"drop must be a number, the share of tokens to skip, or a DropSchedule; got {drop!r}")
    if not 0 <= float(drop) < 1:
        raise ValueError(f"drop is the share of tokens to skip, at least 0 and below 1; got {drop}")
    return float(drop)


class DropSchedule:
    """A `drop` that moves in straight lines through `shares`, which are evenly spaced over the run.

    Under a `Trainer`, leave `steps` out: the schedule follows its optimizer steps, after a resume too.
    In your own loop, `steps` is the run's number of training forward passes, and `done` those already made.
    """

    def __init__(self, *shares: float, steps: int | None = None, done: int = 0) -> None:
        self.shares = tuple(map(_checked_share, shares))
        if len(shares) < 2:
            raise ValueError("A DropSchedule needs at least two shares, such as DropSchedule(0.75, 0.25).")
        if steps is not None and (type(steps) is not int or steps < 1):
            raise ValueError(f"steps must be a whole number from 1 up; got {steps!r}")
        if type(done) is not int or done < 0 or (done and steps is None):
            raise ValueError(f"done must be a whole number from 0 up, and needs steps; got {done!r}")
        self.steps = steps
        self.done = done

    def __repr__(self) -> str:
        return f"DropSchedule({', '.join(map(str, self.shares))}, steps={self.steps}, done={self.done})"

    def _advance(self, trainer_progress: tuple[int, int] | None) -> float:
        if self.steps is not None:
            done = self.done
            steps = self.steps
            self.done += 1
        elif trainer_progress is not None:
            done, steps = trainer_progress
        else:
            raise ValueError("Outside a Trainer, a DropSchedule needs steps=, the run's number of forward passes.")
        return float(numpy.interp(done / max(steps - 1, 1), numpy.linspace(0, 1, len(self.shares)), self.shares))


@dataclass
class Settings:
    drop: float | DropSchedule
    select: Select
    backend: str
    reference: nn.Module | None = None
    fused_head: bool | None = None
    compact: bool | None = None
    whole_step: bool = True
    check_recomputation: bool = False
    sequence_parallel: SequenceGroup | None = None
    has_drop: bool = True  # without one, a callable must return a mask

    @classmethod
    def of(
        cls, drop: float | DropSchedule, select: Select | None, reference: nn.Module | None, **options: Any
    ) -> "Settings":
        """The settings from what a caller wrote. A rule with no share to drop would do nothing."""
        has_drop = not isinstance(drop, NotGiven)
        if reference is not None and select is None and not has_drop:
            raise ValueError(f"reference needs select='excess_loss' and a share to skip; add both, {_AS_IN}.")
        options = {"backend": "auto"} | options
        if options.get("sequence_parallel") is not None:
            options["sequence_parallel"] = SequenceGroup.of(options["sequence_parallel"])
        made = cls(drop, SELECT if select is None else select, reference=reference, has_drop=has_drop, **options)
        if isinstance(select, str) and not has_drop:
            raise ValueError(f"select={select!r} chooses the tokens to keep, and {_ADD_DROP}")
        return made

    def __post_init__(self) -> None:
        if not isinstance(self.drop, DropSchedule):
            self.drop = _checked_share(self.drop)
        if not callable(self.select) and self.select not in RULES:
            raise ValueError(f"select must be one of {', '.join(RULES)}, or a callable; got {self.select!r}")
        if self.reference is not None and not isinstance(self.reference, nn.Module):
            raise TypeError(f"reference must be a loaded model; got {type(self.reference).__name__}")
        if self.reference is not None and self.select != "excess_loss":
            raise ValueError("Only select='excess_loss' reads a reference model; choose it, or leave reference out.")
        for name in ("fused_head", "compact"):
            if not isinstance(getattr(self, name), bool | None):
                raise TypeError(f"{name} must be True, False or None; got {getattr(self, name)!r}")
        for name in ("whole_step", "check_recomputation"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False; got {getattr(self, name)!r}")
        if self.check_recomputation and self.filters:
            raise NotImplementedError(NO_SECOND_OUTPUT)
        if self.sequence_parallel is not None and self.filters:
            raise NotImplementedError(NO_FILTERING_IN_SLICES)
        backends.check_name(self.backend)

    @property
    def caches_prefixes(self) -> bool:
        return self.whole_step and self.compact is not False

    @property
    def filters(self) -> bool:
        return bool(self.drop) or callable(self.select)

    @property
    def may_drop_rows(self) -> bool:
        """A schedule of zeros goes through the filter, and gives the stock gradient."""
        shares = self.drop.shares if isinstance(self.drop, DropSchedule) else (self.drop,)
        return any(shares) or callable(self.select)

    def next_drop(self, trainer_progress: tuple[int, int] | None) -> float:
        return self.drop._advance(trainer_progress) if isinstance(self.drop, DropSchedule) else self.drop

    @property
    def rule(self) -> Select:
        """`select`, which raises where it returns scores and no `drop` says how many of them to keep."""
        if self.has_drop or not callable(select := self.select):
            return self.select

        def mask(token_loss: Tensor) -> Tensor:
            if isinstance(answer := select(token_loss), Tensor) and answer.is_floating_point():
                raise ValueError(f"select returned scores, which rank the tokens, and {_ADD_DROP}")
            return answer

        return mask
