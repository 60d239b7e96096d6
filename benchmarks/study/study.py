"""Held-out loss against time, for dense training and each way to choose tokens.

    study.py train NAME FILE [TEST_FILE]   runs what losses.jsonl lacks; several may run at once
    study.py time FILE                     times each method's step, in turns; run nothing beside it
    study.py report                        prints the tables and draws study.png

A run's loss does not depend on the machine's load and its time does, so the two are measured apart.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import training
from filelock import FileLock, Timeout
from tabulate import tabulate

from centrifuge.cli._bench import harness
from centrifuge.cli._bench.harness import Results, Row

FORMAT = "centrifuge-study"
SEEDS = 0, 1, 2
RULES = "sample", "random", "loss", "entropy", "excess_loss"

# (method, steps, held-out sequences). 14 and 40 dense steps have the FLOPs of the filtered runs, and 48 the time.
PLANS = {
    "long": [("dense", 40, 64), ("dense", 48, 64), ("sample", 60, 64)],
    "rules": [("dense", 14, 16), *((method, 21, 16) for method in ("dense", "masked", *RULES))],
}


def read_losses(folder: Path) -> list[dict[str, Any]]:
    return harness.Log(folder / "losses.jsonl", FORMAT).read()


def train(options: argparse.Namespace) -> None:
    for method, steps, held_out in (job for plan in options.plans for job in PLANS[plan]):
        for seed in SEEDS:
            key = {"data": options.name, "method": method, "steps": steps, "seed": seed, "held_out": held_out}
            key["autocast"] = options.autocast
            try:
                with FileLock(options.folder / ".locks" / "-".join(map(str, key.values())), timeout=0):
                    if not any(key.items() <= record.items() for record in read_losses(options.folder)):
                        loss = training.train(tuple(options.files), method, steps, seed, held_out, options.autocast)
                        harness.Log(options.folder / "losses.jsonl", FORMAT).add(key | {"loss": round(loss, 5)})
                        print(key, loss, flush=True)
            except Timeout:
                continue  # another process has it


def time_steps(options: argparse.Namespace) -> None:
    """The ranking rules differ by one sort, and `loss` stands for them all."""
    runs = {method: training.Run(method, 60, options.autocast) for method in ("dense", "masked", *RULES[:3])}
    seconds: dict[str, list[float]] = defaultdict(list)
    for done, ids in enumerate(training.packed(options.file).split(training.BATCH)[:7]):
        for method, run in list(runs.items())[:: (-1) ** done]:
            start = time.perf_counter()
            run.step(ids)
            seconds[method].append(time.perf_counter() - start)
    settings = {"dtype": "autocast" if options.autocast else "float32", "drop": 0.5}
    settings |= {"batch": training.BATCH, "tokens": training.TOKENS}
    rows = [
        Row("study", settings, method, "seconds", seconds[method][2:], "dense", seconds["dense"][2:], None)
        for method in list(runs)[1:]
    ]
    notes = ["whole steps with AdamW, after two to warm up"]
    Results.now(torch.device("cpu"), rows, notes).write(options.folder / "times.json")


def step_seconds(times: Results, method: str) -> float:
    ratios = {"dense": 1.0} | {row.metric: row.ratio["median"] for row in times.rows}
    timed_as = method if method in ratios else "loss" if method in RULES else "sample"
    return ratios[timed_as] * statistics.median(times.rows[0].baseline_samples)


Panel = dict[tuple[str, int], dict[int, float]]  # (method, steps): the loss of each seed


def panels(folder: Path) -> dict[str, Panel]:
    """The runs that can be compared with one another, by title."""
    found: dict[str, Panel] = defaultdict(lambda: defaultdict(dict))
    for r in sorted(read_losses(folder), key=lambda r: (r["held_out"], r["data"])):
        precision = "bf16 autocast" if r["autocast"] else "fp32"
        title = f"{r['data']}, {precision}, {r['held_out'] * training.TOKENS:,} tokens held out"
        found[title][r["method"], r["steps"]][r["seed"]] = r["loss"]
    return found


def lines(panel: Panel, times: Results) -> Iterator[list[Any]]:
    """Each seed is compared with the shortest dense run of the same seed, which saw the same first batches."""
    base = panel[min(key for key in panel if key[0] == "dense")]
    for (method, steps), losses in sorted(panel.items(), key=lambda item: statistics.mean(item[1].values())):
        gaps = [loss - base[seed] for seed, loss in losses.items() if seed in base] or [float("nan")]
        gap = f"{statistics.mean(gaps):+.3f} ({min(gaps):+.3f} to {max(gaps):+.3f})"
        seconds = steps * step_seconds(times, method)
        yield [method, steps, f"{seconds:.0f}", f"{statistics.mean(losses.values()):.3f}", gap, len(losses)]


def report(options: argparse.Namespace) -> None:
    from matplotlib.figure import Figure

    times, found = Results.read(options.folder / "times.json"), panels(options.folder)
    rows = (len(found) + 1) // 2
    figure, colours = Figure(figsize=(11, 4.2 * rows), layout="constrained"), {}
    for place, (title, panel) in enumerate(found.items(), 1):
        axes = figure.add_subplot(rows, 2, place)
        headers = ["method", "steps", "seconds", "loss", "against the shortest dense run", "seeds"]
        print(title, tabulate(lines(panel, times), headers, "github", disable_numparse=True), "", sep="\n\n")
        for method in dict.fromkeys(method for method, _ in sorted(panel)):
            runs = sorted((steps, list(losses.values())) for (m, steps), losses in panel.items() if m == method)
            xs, means = [n * step_seconds(times, method) for n, _ in runs], [statistics.mean(y) for _, y in runs]
            colour = "black" if method == "dense" else colours.setdefault(method, f"C{len(colours)}")
            axes.plot(xs, means, marker="o", color=colour, label=method)
            for x, (_, losses) in zip(xs, runs, strict=True):
                axes.plot([x] * len(losses), losses, "_", color=colour, alpha=0.6)
        axes.set(title=title, xlabel="seconds of training", ylabel="held-out loss; dashes are seeds")
        axes.margins(x=0.15)
    named = {label: line for axes in figure.axes for line, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    figure.legend(named.values(), named, loc="outside lower center", ncols=5, fontsize=9)
    timed = f"steps timed in {times.rows[0].settings['dtype']} on {harness.describe(times.hardware)}"
    figure.suptitle(f"SmolLM2-135M, half of the tokens dropped; {timed}", fontsize=9)
    figure.savefig(options.folder / "study.png", dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, default=Path(__file__).parent, help="where the results are")
    parser.add_argument("--fp32", dest="autocast", action="store_false", help="for a CPU with no bf16 instructions")
    commands = parser.add_subparsers(required=True)
    (command := commands.add_parser("train")).set_defaults(run=train)
    command.add_argument("name")
    command.add_argument("files", nargs="+", type=Path)
    command.add_argument("--plans", nargs="+", choices=PLANS, default=list(PLANS))
    (command := commands.add_parser("time")).set_defaults(run=time_steps)
    command.add_argument("file", type=Path)
    commands.add_parser("report").set_defaults(run=report)
    harness.keep_freed_memory()
    arguments = parser.parse_args()
    arguments.run(arguments)
