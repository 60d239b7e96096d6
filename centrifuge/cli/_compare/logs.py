"""Pairs the samples in two outputs of lm-evaluation-harness's --log_samples."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from centrifuge.cli._compare.comparison import Task
from centrifuge.cli._compare.samples import Note
from centrifuge.cli._shared import reading
from centrifuge.cli._shared.errors import UsageError

_FILE = re.compile(r"samples_(.+?)(?:_\d{4}-\d\d-\d\dT[\d.-]+)?\.jsonl")
_ACCURACY = re.compile(r"(?:.*_)?(?:acc|accuracy|em|exact_match|pass@1|pass_at_1|math_verify)(?:_.*)?")
_BULKY = "doc", "arguments", "resps", "filtered_resps", "target"


class _Line(NamedTuple):
    place: str
    fields: dict[str, Any]


def _task_of(path: Path) -> str:
    return named[1] if (named := _FILE.fullmatch(path.name)) else path.stem


def _files(path: Path) -> dict[str, Path]:
    if path.is_file():
        return {_task_of(path): path}
    found: dict[str, Path] = {}
    for file in sorted(path.rglob("samples_*.jsonl")):
        if (other := found.setdefault(_task_of(file), file)) != file:
            raise UsageError(
                f"{path} holds several runs of {_task_of(file)} ({other}, {file}); name a file, or keep one"
            )
    if not found:
        raise UsageError(
            f"{path} holds no samples_*.jsonl of lm-evaluation-harness's --log_samples. To run models, add --data FILE"
        )
    return found


def _lines(path: Path) -> dict[str, dict[int, _Line]]:
    """A log's lines, by filter and document. The harness writes a document once for each filter."""
    found: dict[str, dict[int, _Line]] = defaultdict(dict)
    for place, record in reading.records(path):
        if not isinstance(record, dict) or type(record.get("doc_id")) is not int:
            raise UsageError(
                f"{place} has no doc_id, so --log_samples did not write it. To run models, add --data FILE"
            )
        line = _Line(place, {name: x for name, x in record.items() if name not in _BULKY})
        if found[str(record.get("filter", "none"))].setdefault(record["doc_id"], line) is not line:
            raise UsageError(f"{place} repeats document {record['doc_id']}; a log must hold one run")
    if not found:
        raise UsageError(f"{path} has no samples in it")
    return dict(found)


def _paired(paths: tuple[Path, Path], wanted: list[str] | None) -> tuple[str, list[tuple[_Line, _Line]]]:
    logs = [_lines(path) for path in paths]
    shared = [name for name in logs[0] if name in logs[1]]
    usable = [name for name in wanted or shared if name in shared] or [name for name in shared if name == "none"]
    if not usable:
        have = " and ".join(f"{path} has {', '.join(log)}" for path, log in zip(paths, logs, strict=True))
        raise UsageError(f"the logs share no filter{' that --filter names' * bool(wanted)}: {have}")
    before, after = (log[usable[0]] for log in logs)
    if alone := before.keys() ^ after.keys():
        raise UsageError(
            f"{(before | after)[min(alone)].place} has no partner: {len(alone)} documents are in one log alone. "
            "Run both models on the same documents, with the same --limit"
        )
    pairs = [(before[number], after[number]) for number in sorted(before)]
    for one, other in pairs:
        if any(one.fields.get(name) != other.fields.get(name) for name in ("doc_hash", "target_hash")):
            raise UsageError(f"{one.place} and {other.place} have one doc_id but different documents or answers")
    return usable[0], pairs


def _is_binary(value: object) -> bool:
    return isinstance(value, int | float) and value in (0, 1)


def _metric(pairs: list[tuple[_Line, _Line]], wanted: list[str] | None) -> str | None:
    first = pairs[0][0]
    if wanted is None:
        names = [name for name in first.fields if _ACCURACY.fullmatch(name)]
        return next((name for name in names if all(_is_binary(x.fields.get(name)) for x, _ in pairs)), None)
    if name := next((name for name in wanted if name in first.fields), None):
        return name
    raise UsageError(f"{first.place} has {first.fields.get('metrics', 'other metrics')}; add one of them to --metric")


def _score(line: _Line, metric: str) -> bool:
    if not _is_binary(value := line.fields.get(metric)):
        raise UsageError(f"{line.place}: {metric} is {value!r:.40}, and the test needs scores of 0 or 1")
    return bool(value)


def _by_length(name: str, pairs: list[tuple[_Line, _Line]], wanted: list[str] | None, note: Note) -> list[Task]:
    """RULER keys a sample's score by its context length, with -1 under the others. Each length is a task."""
    found: dict[int, list[Any]] = defaultdict(list)
    for pair in pairs:
        own, other = ({n: x for n, x in line.fields.items() if n.isdecimal() and x != -1} for line in pair)
        if not own and not found:
            return []
        are_shares = all(isinstance(x, int | float) and 0 <= x <= 1 for x in (*own.values(), *other.values()))
        if len(own) != 1 or own.keys() != other.keys() or not are_shares:
            raise UsageError(f"{pair[0].place} and {pair[1].place} must have a score from 0 to 1 under one length")
        found[int(*own)].append(((*own.values(), *other.values()), {"doc_id": pair[0].fields["doc_id"]}))
    if not (lengths := [length for length in sorted(found) if not wanted or str(length) in wanted]):
        raise UsageError(f"{name} has the lengths {sorted(found)}; add one of them to --metric")
    if not all(_is_binary(x) for length in lengths for scores, _ in found[length] for x in scores):
        note(f"{name} gives partial credit: a sample counts as one that got worse if its score fell at all.")
    return [Task(f"{name}@{x}", str(x), [s for s, _ in found[x]], [d for _, d in found[x]]) for x in lengths]


def _unseen(name: str, pairs: list[tuple[_Line, _Line]], seen: dict[str, str], note: Note) -> list[tuple[_Line, _Line]]:
    """The test needs independent samples, so a document counts in the first task that has it, as noted in `seen`."""
    owners = [seen.setdefault(str(x.fields["doc_hash"]), name) if "doc_hash" in x.fields else name for x, _ in pairs]
    own, others = [x for x, owner in zip(pairs, owners, strict=True) if owner == name], sorted(set(owners) - {name})
    if not own:
        raise UsageError(
            f"{name} has only documents of {', '.join(others)}, which would count twice; name files, to compare one "
            "task at a time"
        )
    if others:
        note(f"{name}: left out {len(pairs) - len(own)} documents that {', '.join(others)} has too.")
    return own


def tasks(
    baseline: Path, candidate: Path, metrics: list[str] | None, filters: list[str] | None, note: Note
) -> Iterator[Task]:
    before, after = _files(baseline), _files(candidate)
    if baseline.is_file() and candidate.is_file():
        after = dict.fromkeys(before, candidate)
    if alone := before.keys() ^ after.keys():
        raise UsageError(
            f"only one of the logs has {', '.join(sorted(alone))}; run both on the same tasks, or name files"
        )
    seen: dict[str, str] = {}
    used: set[str] = set()
    for name in before:
        chosen, pairs = _paired((before[name], after[name]), filters)
        is_by_length = bool(_by_length(name, pairs, metrics, lambda _: None))
        if (metric := "" if is_by_length else _metric(pairs, metrics)) is None:
            note(f"{name} is left out, as it has no accuracy of 0 or 1; --metric names another such score.")
            continue
        used.add(chosen)
        if any(one.fields.get("prompt_hash") != other.fields.get("prompt_hash") for one, other in pairs):
            note(f"{name}: the two runs had different prompts, so the test covers that change too.")
        pairs = _unseen(name, pairs, seen, note)
        if is_by_length:
            yield from _by_length(name, pairs, metrics, note)
            continue
        scores = [(_score(one, metric), _score(other, metric)) for one, other in pairs]
        label = metric if chosen == "none" else f"{metric}, {chosen}"
        yield Task(name, label, scores, [{"doc_id": x.fields["doc_id"]} for x, _ in pairs])
    if not used:
        raise UsageError("no task has an accuracy of 0 or 1; name a metric with such scores by --metric")
    if filters and used.isdisjoint(filters):
        raise UsageError(f"no task has the filter {', '.join(filters)}; leave out --filter")
