"""The result of `centrifuge compare`, as a file and as text. Its format is in docs/formats.md."""

import dataclasses
import json
import math
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tabulate import tabulate

from centrifuge._degradation import Degradation, mcnemar
from centrifuge.cli._shared import writing
from centrifuge.cli._shared.machine import describe

FORMAT, VERSION = "centrifuge-compare", 1
TEXTS = "perplexity"  # the metric of a task of texts

_RESOURCES: dict[str, tuple[str, Callable[[float], str]]] = {
    "first_token_seconds": ("time to first token", lambda x: f"{x:.3f} s"),
    "tokens_per_second": ("tokens a second", lambda x: f"{x:.1f}"),
    "weight_bytes": ("weights", lambda x: f"{x / 2**20:,.1f} MiB"),
    "peak_bytes": ("peak memory", lambda x: f"{x / 2**20:,.1f} MiB"),
}


@dataclass
class Task:
    """One task: for each sample, the baseline's and the candidate's score, and what the file says of it if
    they differ.
    """

    name: str
    metric: str
    scores: Sequence[tuple[float, float]]
    details: list[dict[str, Any]]
    figures: dict[str, Any] = field(default_factory=dict)


def _counts(test: Degradation) -> dict[str, Any]:
    return {f.name: getattr(test, f.name) for f in dataclasses.fields(test) if f.name != "tasks"}


def _entry(task: Task, test: Degradation) -> dict[str, Any]:
    before, after = (sum(side) / len(side) for side in zip(*task.scores, strict=True))
    entry = {"name": task.name, "metric": task.metric, **_counts(test)}
    entry |= {} if task.metric == TEXTS else {"accuracy": {"baseline": before, "candidate": after}}
    flips = [(a > b, x) for (a, b), x in zip(task.scores, task.details, strict=True) if a != b]
    return entry | task.figures | {"changed": [{"change": "worse" if was else "better", **x} for was, x in flips]}


def judge(tasks: list[Task], alpha: float, combine: str) -> dict[str, Any]:
    def test(scores: dict[str, list[tuple[bool, bool]]]) -> Degradation:
        before, after = ({name: [x[side] for x in pairs] for name, pairs in scores.items()} for side in (0, 1))
        return mcnemar.degradation_test(before, after, alpha=alpha, combine=combine)

    result = test({task.name: [(a > b, a < b) for a, b in task.scores] for task in tasks})
    worst = test({task.name: [(was > 0 or task.metric == TEXTS, False) for was, _ in task.scores] for task in tasks})
    verdict = _counts(result) | {"alpha": alpha, "combine": combine, "could_fail": worst.significant}
    return {"verdict": verdict, "tasks": [_entry(task, result.tasks[task.name]) for task in tasks]}


def _finite(value: Any) -> Any:
    """JSON has no infinity."""
    if isinstance(value, dict):
        return {name: _finite(x) for name, x in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def document(fields: dict[str, Any]) -> dict[str, Any]:
    return {"format": FORMAT, "version": VERSION, **_finite(fields)}


def write(result: dict[str, Any], path: Path) -> None:
    with writing.replacing(path) as partial:
        partial.write_text(json.dumps(result, indent=1) + "\n", encoding="utf-8")


def _number(value: float | None, style: str) -> str:
    return "infinite" if value is None else format(value, style)


def _task_table(result: dict[str, Any]) -> str:
    def row(task: dict[str, Any]) -> dict[str, str]:
        cells = {"task": task["name"], "metric": task.get("metric", ""), "samples": str(task["samples"])}
        for name, style in (("accuracy", ".1%"), ("perplexity", ".5g")):
            cells[name] = " -> ".join(_number(x, style) for x in task.get(name, {}).values())
        cells["KL"] = _number(task["kl"], ".3g") if "kl" in task else ""
        return cells | {"worse": str(task["worse"]), "better": str(task["better"]), "p": f"{task['p_value']:.3g}"}

    rows = list(map(row, result["tasks"]))
    rows += [row(result["verdict"] | {"name": f"all ({result['verdict']['combine']})"})] * (len(rows) > 1)
    columns = {name: cells for name in rows[0] if any(cells := [x[name] for x in rows])}
    return tabulate(columns, "keys", disable_numparse=True)


def _resource_table(result: dict[str, Any]) -> str:
    found, rows = result["resources"], []
    for name, (label, shown) in _RESOURCES.items():
        before, after = found[name]["baseline"], found[name]["candidate"]
        rows.append([label, shown(before), shown(after), f"{after / before:.2f}"])
    headers = [f"a prompt of {found['prompt_tokens']:,} tokens", "baseline", "candidate", "ratio"]
    return f"{tabulate(rows, headers, disable_numparse=True)}\non {describe(result['hardware'])}"


def _bounds(result: dict[str, Any]) -> Iterator[str]:
    """Answers and texts are not pooled here, as their losses have different units."""
    tasks, alpha = result["tasks"], result["verdict"]["alpha"]
    if answers := [task for task in tasks if task["metric"] != TEXTS]:
        samples, worse, better = (sum(task[name] for task in answers) for name in ("samples", "worse", "better"))
        bound = mcnemar.loss_bound(samples, worse, better, alpha)
        yield f"a loss of up to {100 * bound:.2f} points of accuracy (seen: {100 * (worse - better) / samples:.2f})"
    for task in (task for task in tasks if task["metric"] == TEXTS):
        rise = task["median_rise"]
        size = "any size" if rise["bound"] is None else f"up to {rise['bound']:.2%}"
        seen = _number(rise["seen"], ".2%")
        yield f"a rise of {size} in the perplexity of the median text of {task['name']} (seen: {seen})"


def _verdict(result: dict[str, Any]) -> str:
    verdict = result["verdict"]
    test = f"p = {verdict['p_value']:.3g}, against alpha = {verdict['alpha']:g}"
    if verdict["significant"]:
        first = f"SIGNIFICANT LOSS: {test}. The data allow"
    elif verdict["could_fail"]:
        first = f"No significant loss: {test}. The data could have missed"
    else:
        first = (
            f"No significant loss ({test}), but NO LOSS COULD HAVE SHOWN: there are too few texts, or too few answers "
            "that the baseline got right. The data could have missed"
        )
    return f"{first}, at {100 - 100 * verdict['alpha']:g}% confidence, {'; and '.join(_bounds(result))}."


def text(result: dict[str, Any]) -> str:
    parts = [f"baseline:  {result['baseline']}\ncandidate: {result['candidate']}", _task_table(result)]
    parts += [_resource_table(result)] if result["resources"] else []
    parts += ["\n".join(result["notes"])] if result["notes"] else []
    return "\n\n".join([*parts, textwrap.fill(_verdict(result), 110, break_long_words=False, break_on_hyphens=False)])
