"""The benchmark result file. Its format is in docs/benchmarks.md."""

from __future__ import annotations

import dataclasses
import json
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from centrifuge.cli._shared import writing
from centrifuge.cli._shared.errors import UsageError

FORMAT, VERSION = "centrifuge-bench", 1


@dataclass
class Row:
    """One metric of one candidate. Sample i and baseline sample i come from the same round."""

    suite: str
    settings: dict[str, Any]
    metric: str
    unit: str
    samples: list[float]
    baseline: str
    baseline_samples: list[float]
    target: float | None
    ratio: dict[str, float] = field(init=False)

    def __post_init__(self) -> None:
        ratios = [a / b for a, b in zip(self.samples, self.baseline_samples, strict=True)]
        self.ratio = {"median": statistics.median(ratios), "min": min(ratios), "max": max(ratios)}


@dataclass
class Results:
    created: str
    hardware: dict[str, Any]
    versions: dict[str, str]
    notes: list[str]
    rows: list[Row]

    def write(self, path: Path) -> None:
        text = json.dumps({"format": FORMAT, "version": VERSION, **dataclasses.asdict(self)}, indent=1)
        with writing.replacing(path) as partial:
            partial.write_text(text + "\n", encoding="utf-8")

    @classmethod
    def read(cls, path: Path) -> Results:
        with opened(path, {FORMAT: VERSION}) as data:
            return cls.of(data)

    @classmethod
    def of(cls, data: dict[str, Any]) -> Results:
        rows = [Row(**{f.name: row[f.name] for f in dataclasses.fields(Row) if f.init}) for row in data["rows"]]
        return cls(data["created"], data["hardware"], data["versions"], data["notes"], rows)


@contextmanager
def opened(path: Path, versions: dict[str, int]) -> Iterator[dict[str, Any]]:
    """A result file in one of these formats. What the block finds amiss in it is reported as its fault."""
    try:
        data = json.loads(path.read_bytes())
        if data["format"] not in versions:
            raise ValueError(f"its format is {data['format']!r}")
        if data["version"] != (known := versions[data["format"]]):
            raise UsageError(
                f"{path} has format version {data['version']}, and this release reads {known}; upgrade Centrifuge"
            )
        yield data
    except (ValueError, LookupError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise UsageError(f"{path} is not a whole result file of `centrifuge bench` or `compare` ({error!r})") from None
