"""What outlasts a model's steps: where its rows went, and what it has warned of."""

import operator
import warnings
from dataclasses import dataclass, field
from typing import NamedTuple

FATES = "padding", "shared", "cached", "no_gradient", "dropped", "computed"
_WITHOUT_DIGITS = str.maketrans("", "", "0123456789")

# What Centrifuge does where a saving is lost.
EVERY_ROW = "computes every token of the batch"
PREFIX_AGAIN = "computes a shared prefix again in each micro-batch"
RIGHT_BUT_SLOWER = "The result is right, but takes longer."


class Reason(NamedTuple):
    """Why something is not saved. A model warns once for each topic, and its closing summary lists them."""

    message: str
    topic: str

    @classmethod
    def saying(cls, message: str) -> "Reason":
        return cls(message, message)

    @classmethod
    def for_computing(cls, what: str, cause: object) -> "Reason":
        """A cause ends with its remedy, if the user has one. docs/warnings.md lists them."""
        message = f"Centrifuge {what}. {RIGHT_BUT_SLOWER} The cause: {cause}."
        for_all_layers = str(cause).translate(_WITHOUT_DIGITS)
        return cls(message, f"{what}: {for_all_layers}")


FP8 = Reason(
    "Centrifuge's rounding differs from the stock model's in fp8, because fp8's scales depend on which tokens are "
    "computed together. The gradients differ by about as much as fp8 differs from bf16. For an exact run, train in "
    "bf16.",
    "fp8",
)


@dataclass
class History:
    kept: int = 0
    real: int = 0
    warnings: dict[str, str] = field(default_factory=dict)  # by their topics
    rows: tuple[int, ...] = (0,) * len(FATES)
    has_filtered: bool = False

    def warn(self, reason: Reason) -> None:
        if reason.topic not in self.warnings:
            self.warnings[reason.topic] = reason.message
            warnings.warn(reason.message, stacklevel=1)

    def warn_once(self, message: str, topic: str | None = None) -> None:
        self.warn(Reason(message, topic or message))

    def warn_of_work(self, what: str, cause: object, topic: str | None = None) -> None:
        reason = Reason.for_computing(what, cause)
        self.warn_once(reason.message, topic or reason.topic)

    def has_warned_of(self, work: str) -> bool:
        return any(topic.startswith(work) for topic in self.warnings)

    def note(self, message: str) -> None:
        """Adds a line to the closing summary, with no warning."""
        self.warnings[message] = message

    @property
    def uses_fp8(self) -> bool:
        return FP8.topic in self.warnings

    def shares_since(self, before: tuple[int, ...]) -> dict[str, float]:
        """The share of each kind of row, under its name in the logs."""
        rows = list(map(operator.sub, self.rows, before))
        if not any(rows):
            return {}
        return {f"rows/{name}": count / sum(rows) for name, count in zip(FATES, rows, strict=True)}

    def count(self, kept: int, real: int, fates: tuple[int, ...]) -> dict[str, int]:
        self.kept += kept
        self.real += real
        self.rows = tuple(map(operator.add, self.rows, fates))
        self.has_filtered |= kept < real
        return dict(zip(FATES, fates, strict=True))
