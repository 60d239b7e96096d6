"""The result files of the benchmarks and the studies. docs/formats.md describes them."""

from __future__ import annotations

import dataclasses
import datetime
import json
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from centrifuge.cli._shared import machine, writing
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

    @classmethod
    def now(cls, device: torch.device, rows: list[Row], notes: list[str]) -> Results:
        created = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        return cls(created, machine.hardware(device), machine.versions(), notes, rows)

    def update(self, newer: Results) -> None:
        """Takes in the newer suites, and the notes that begin with their names, in the place of ours."""
        suites = tuple({row.suite for row in newer.rows})
        self.rows = [row for row in self.rows if row.suite not in suites] + newer.rows
        self.notes = list(dict.fromkeys([note for note in self.notes if not note.startswith(suites)] + newer.notes))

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


@dataclass(frozen=True)
class Log:
    """A study's runs, one JSON object a line, to which several processes may add."""

    path: Path
    format: str
    version: int = 1

    def read(self, **wanted: Any) -> list[dict[str, Any]]:
        """The runs that have these values."""
        runs = [json.loads(line) for line in self.path.read_bytes().splitlines()] if self.path.exists() else []
        if any((run.get("format"), run.get("version")) != (self.format, self.version) for run in runs):
            raise SystemExit(f"{self.path} is not in version {self.version} of {self.format}")
        return [run for run in runs if wanted.items() <= run.items()]

    def add(self, *runs: dict[str, Any]) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write("".join(json.dumps({"format": self.format, "version": self.version} | x) + "\n" for x in runs))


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
