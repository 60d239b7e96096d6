"""Accuracy against speed, for dense attention, QuoKA's rules and a control that selects nothing.

    study.py run FILE [--model 135M]   runs what scores.jsonl lacks; each model or --tokens may have its own process
    study.py time                      times each method, in turns; run nothing beside it
    study.py report                    prints the tables and draws study.png

Scores do not depend on the machine's load and times do, so the two are measured apart.
"""

from __future__ import annotations

import argparse
import math
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import tasks
import torch
from tabulate import tabulate
from transformers import AutoModelForCausalLM, AutoTokenizer

from centrifuge.cli._bench import harness
from centrifuge.cli._bench.harness import Results, Row

FORMAT = "centrifuge-prefill-study"
METHODS = "paper", "pooled", "heads", "window only"
RECALL = "needle, end", "keys, end", "needle, midst", "keys, midst"
PLOTTED = "135M", 8192
DISTANCES = 2048  # the width of the report's columns, in tokens


class Trial(NamedTuple):
    """One task at one length. Each method runs at each budget, and dense attention beside them."""

    model: str
    tokens: int
    task: str
    prompts: int
    methods: tuple[str, ...]
    budgets: tuple[int, ...]

    def settings(self) -> list[tuple[str, int]]:
        return [("dense", 0), *((method, budget) for budget in self.budgets for method in self.methods)]


_ON_TEXT = *METHODS, "paper, dense tail", "all"
_ASKED = "decoding", "heads", "all", "pooled"
PLOT = Trial(*PLOTTED, "text", 2, METHODS, (512, 1024, 2048))
PLAN = (
    Trial("135M", 2048, "questions", 6, ("heads",), (512,)),
    Trial("135M", 4096, "questions", 6, _ASKED, (512,)),
    Trial("135M", 4096, "text", 6, _ON_TEXT, (512,)),
    Trial("135M", 4096, "recall", 2, METHODS, (512,)),
    Trial("135M", 6144, "questions", 6, ("heads",), (1024,)),
    Trial("135M", 8192, "questions", 6, ("decoding", "heads", "all"), (1024,)),
    PLOT,
    PLOT._replace(task="recall"),
    Trial("360M", 4096, "questions", 6, _ASKED, (512,)),
    Trial("360M", 4096, "text", 2, _ON_TEXT, (512,)),
    Trial("360M", 8192, "questions", 6, ("heads",), (1024,)),
)

Record = dict[str, Any]


def read(folder: Path) -> list[Record]:
    return harness.Log(folder / "scores.jsonl", FORMAT).read()


def run_prompt(
    model: Any, tokenizer: Any, ids: torch.Tensor, job: Record, wanted: list[tuple[str, int]]
) -> list[Record]:
    with_dense = list(dict.fromkeys([("dense", 0), *wanted]))  # which a KL needs
    if job["task"] == "questions":
        found = tasks.questions(model, tokenizer, ids[:-1], job["prompt"], with_dense)
        scores = dict(zip(with_dense, found, strict=True))
    elif job["task"] == "text":
        predicted = {x: tasks.log_probabilities(tasks.use(model, *x), ids[:-1]) for x in with_dense}
        scores = {x: tasks.text_scores(predicted[x], predicted["dense", 0], ids[-tasks.SCORED :]) for x in wanted}
    else:
        seed = job["prompt"] + job["tokens"]
        scores = {x: tasks.recall(tasks.use(model, *x), tokenizer, ids[:-1], seed) for x in wanted}
    return [job | {"method": method, "budget": budget} | scores[method, budget] for method, budget in wanted]


def run_trial(model: Any, tokenizer: Any, ids: torch.Tensor, trial: Trial, options: argparse.Namespace) -> None:
    for number in range(trial.prompts):
        job = {"model": trial.model, "tokens": trial.tokens, "task": trial.task, "prompt": number}
        done = [(r["method"], r["budget"]) for r in read(options.folder) if job.items() <= r.items()]
        wanted = [x for x in trial.settings() if x not in done]
        if not wanted:
            continue
        start = number * 20000
        prompt = ids[start : start + trial.tokens + 1]
        if len(prompt) <= trial.tokens:
            raise SystemExit(f"{options.file} is too short: it needs 110,000 tokens, and has {len(ids):,}")
        found = run_prompt(model, tokenizer, prompt, job, wanted)
        harness.Log(options.folder / "scores.jsonl", FORMAT).add(*found)
        print(job, flush=True)


def run(options: argparse.Namespace) -> None:
    device = harness.pick_device(None)
    for size in options.model:
        name = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
        tokenizer = AutoTokenizer.from_pretrained(name)
        ids = torch.tensor(tokenizer.encode(options.file.read_text("utf-8-sig"), verbose=False), device=device)
        for trial in PLAN:
            if trial.model == size and (options.tokens is None or trial.tokens in options.tokens):
                run_trial(model, tokenizer, ids, trial, options)


def time_methods(options: argparse.Namespace) -> None:
    """On four layers of the plotted model's shape: times do not depend on the weights."""
    device, seconds = harness.pick_device(None), defaultdict(list)
    case = harness.Case(device, torch.float32, 1, PLOTTED[1], 4, ())
    model = harness.llama(case, harness.SMOLLM2).eval()
    ids = torch.randint(model.config.vocab_size, (1, case.tokens), device=device)
    for done in range(6):
        for setting in PLOT.settings()[:: (-1) ** done]:
            tasks.use(model, *setting)
            start = harness.now(device)
            model(ids, logits_to_keep=1)
            seconds[setting].append(harness.now(device) - start)
    size, dense = {"dtype": "float32", "batch": 1, "tokens": case.tokens, "layers": 4}, seconds.pop(("dense", 0))[1:]
    rows = [
        Row("first-token", size | {"budget": b, "candidate": m}, "first token", "seconds", s[1:], "dense", dense, None)
        for (m, b), s in seconds.items()
    ]
    Results.now(device, rows, []).write(options.folder / "times.json")


def summary(records: list[Record]) -> Record:
    texts, recalls = ([r for r in records if r["task"] == task] for task in ("text", "recall"))
    found: Record = {name: [hit for r in recalls for hit in r[name]] for name in RECALL}
    for name in ("needles", "keys", "distances", "log_probabilities", "kls"):
        found[name] = [x for r in records for x in r.get(name, ())]
    found["hits"] = [hit for r in records if "distances" in r for hit in r["needles"] + r["keys"]]
    found["kl"] = statistics.mean(r["kl"] for r in texts) if texts else math.nan
    found["perplexity"] = math.exp(statistics.mean(r["loss"] for r in texts)) if texts else math.nan
    return found


def number(x: float, digits: int) -> str:
    return "" if math.isnan(x) else f"{x:.{digits}f}"


def fraction(hits: list[bool]) -> str:
    return f"{sum(hits)}/{len(hits)}" if hits else ""


def plot(found: dict[tuple[Any, ...], Record], folder: Path) -> None:
    from matplotlib.figure import Figure

    times = Results.read(folder / "times.json")
    speeds = {(row.settings["candidate"], row.settings["budget"]): 1 / row.ratio["median"] for row in times.rows}
    measures = {
        "KL to dense (lower is better)": lambda x: x["kl"],
        "recalled at the prompt's end, %": lambda x: 100 * statistics.mean(x[RECALL[0]] + x[RECALL[1]]),
        "recalled in its midst, %": lambda x: 100 * statistics.mean(x[RECALL[2]] + x[RECALL[3]]),
    }
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    for axes, (label, measure) in zip(figure.subplots(1, 3), measures.items(), strict=True):
        axes.plot(1, measure(found[*PLOTTED, 0, "dense"]), "k*", markersize=10, label="dense", clip_on=False)
        for method in METHODS:
            points = {b: (x, measure(found[*PLOTTED, b, m])) for (m, b), x in speeds.items() if m == method}
            axes.plot(*zip(*points.values(), strict=True), marker="o", label=method, clip_on=False)
            for budget, point in points.items():
                axes.annotate(str(budget), point, xytext=(3, 4), textcoords="offset points", fontsize=7)
        axes.set(xlabel="speed-up of the whole prefill", ylabel=label, ylim=(0, 105 if "%" in label else None))
    figure.axes[0].legend(fontsize=8)
    title = f"SmolLM2-{PLOTTED[0]}-Instruct, {PLOTTED[1]:,} tokens, by budget; {harness.describe(times.hardware)}"
    figure.suptitle(title, fontsize=9, parse_math=False)
    figure.savefig(folder / "study.png", dpi=110)


def mean(values: list[float]) -> float:
    return statistics.mean(values) if values else math.nan


def print_answers(asked: dict[tuple[Any, ...], Record]) -> None:
    """The answers to the questions: in all, and by how far back the fact lies."""
    totals, by_distance = [], []
    starts = range(0, max(tokens for _, tokens, *_ in asked), DISTANCES)
    for key, x in asked.items():
        counts = map(fraction, (x["needles"], x["keys"], x["needles"] + x["keys"]))
        totals.append([*key, *counts, number(mean(x["log_probabilities"]), 2), number(mean(x["kls"]), 3)])
        cells = []
        for start in starts:
            own = [i for i, distance in enumerate(x["distances"]) if start <= distance < start + DISTANCES]
            hits, log_probabilities, kls = ([x[name][i] for i in own] for name in ("hits", "log_probabilities", "kls"))
            cells.append(f"{fraction(hits)}; {mean(log_probabilities):.2f}; {mean(kls):.3f}" if own else "")
        by_distance.append([*key, *cells])
    names = ["model", "tokens", "budget", "method"]
    headers = [*names, "needles", "keys", "all", "log-probability", "KL"]
    print(tabulate(totals, headers, "github", disable_numparse=True), end="\n\n")
    print("Right answers; their log-probability; KL. By the distance from the answer to its fact:", end="\n\n")
    print(tabulate(by_distance, [*names, *(f"to {start + DISTANCES:,}" for start in starts)], "github"))


def report(options: argparse.Namespace) -> None:
    groups: dict[tuple[Any, ...], list[Record]] = defaultdict(list)
    for r in read(options.folder):
        groups[r["model"], r["tokens"], r["budget"], r["method"]].append(r)
    found = {key: summary(groups[key]) for key in sorted(groups)}
    lines = [
        [*key, number(x["kl"], 3), number(x["perplexity"], 2), *(fraction(x[name]) for name in RECALL)]
        for key, x in found.items()
        if x[RECALL[0]] or not math.isnan(x["kl"])
    ]
    headers = ["model", "tokens", "budget", "method", "KL", "perplexity", *RECALL]
    print(tabulate(lines, headers, "github", disable_numparse=True), end="\n\n")
    lines = []
    for where in ("end", "midst"):
        for method in ("dense", *METHODS):
            # One budget for each length, so that all methods answer the same questions.
            cells = [
                x
                for (size, tokens, b, m), x in found.items()
                if (size, m) == (PLOTTED[0], method) and b in (0, tokens // 8)
            ]
            hits = [hit for x in cells for name in RECALL if name.endswith(where) for hit in x[name]]
            lines.append([where, method, *(fraction(hits[i::5]) for i in range(5))])
    print(tabulate(lines, ["asked", "method", *(f"{depth:.0%}" for depth in tasks.DEPTHS)], "github"), end="\n\n")
    if asked := {key: x for key, x in found.items() if x["keys"]}:
        print_answers(asked)
    if (options.folder / "times.json").exists():
        plot(found, options.folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, default=Path(__file__).parent, help="where the results lie")
    commands = parser.add_subparsers(required=True)
    for name, action in {"run": run, "time": time_methods, "report": report}.items():
        commands.add_parser(name).set_defaults(action=action)
    commands.choices["run"].add_argument("file", type=Path, help="UTF-8 text")
    commands.choices["run"].add_argument("--model", nargs="+", choices=("135M", "360M"), default=("135M", "360M"))
    commands.choices["run"].add_argument("--tokens", nargs="+", type=int, choices=sorted({x.tokens for x in PLAN}))
    options = parser.parse_args()
    harness.keep_freed_memory()
    with torch.no_grad():
        options.action(options)


if __name__ == "__main__":
    main()
