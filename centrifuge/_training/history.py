"""What outlasts a model's steps: where its rows went, and what it has warned of."""

import operator
import warnings
from dataclasses import dataclass, field

FATES = "padding", "shared", "cached", "no_gradient", "dropped", "computed"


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

    def warn_of_work(self, what: str, reason: object) -> None:
        self.warn_once(
            f"Centrifuge computes {what}, as {reason}. The result is right, but takes longer.",
            f"{what}: {str(reason).translate(str.maketrans('', '', '0123456789'))}",  # once for all layers
        )

    def shares_since(self, before: tuple[int, ...]) -> dict[str, float]:
        """The share of each kind of row, under its name in the logs."""
        rows = list(map(operator.sub, self.rows, before))
        return {f"rows/{name}": count / sum(rows) for name, count in zip(FATES, rows, strict=True)} if any(rows) else {}

    def count(self, kept: int, real: int, fates: tuple[int, ...]) -> dict[str, int]:
        self.kept, self.real, self.rows = self.kept + kept, self.real + real, tuple(map(operator.add, self.rows, fates))
        self.has_filtered |= kept < real
        return dict(zip(FATES, fates, strict=True))
