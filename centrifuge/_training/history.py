"""What outlasts a model's steps: where its rows went, and what it has warned of."""

import operator
import warnings
from dataclasses import dataclass, field

FATES = "padding", "shared", "cached", "no_gradient", "dropped", "computed"
FP8 = "fp8"  # the topic of a warning


@dataclass
class History:
    kept: int = 0
    real: int = 0
    warnings: dict[str, str] = field(default_factory=dict)  # by their topics
    rows: tuple[int, ...] = (0,) * len(FATES)
    has_filtered: bool = False

    def warn_once(self, message: str, topic: str | None = None) -> None:
        if (topic or message) not in self.warnings:
            self.warnings[topic or message] = message
            warnings.warn(message, stacklevel=1)

    def warn_of_work(self, what: str, reason: object, topic: str | None = None) -> None:
        self.warn_once(
            f"Centrifuge computes {what}, as {reason}. The result is right, but takes longer.",
            topic or f"{what}: {str(reason).translate(str.maketrans('', '', '0123456789'))}",  # once for all layers
        )

    def has_warned_of(self, work: str) -> bool:
        return any(topic.startswith(work) for topic in self.warnings)

    def note(self, message: str) -> None:
        """For the closing summary alone."""
        self.warnings[message] = message

    @property
    def uses_fp8(self) -> bool:
        return FP8 in self.warnings

    def note_fp8(self) -> None:
        self.warn_once(
            "Centrifuge's rounding differs from the stock model's in fp8, whose scales depend on which rows are "
            "computed together. The gradients differ by about as much as fp8 differs from bf16.",
            FP8,
        )

    def shares_since(self, before: tuple[int, ...]) -> dict[str, float]:
        """The share of each kind of row, under its name in the logs."""
        rows = list(map(operator.sub, self.rows, before))
        return {f"rows/{name}": count / sum(rows) for name, count in zip(FATES, rows, strict=True)} if any(rows) else {}

    def count(self, kept: int, real: int, fates: tuple[int, ...]) -> dict[str, int]:
        self.kept, self.real, self.rows = self.kept + kept, self.real + real, tuple(map(operator.add, self.rows, fates))
        self.has_filtered |= kept < real
        return dict(zip(FATES, fates, strict=True))
