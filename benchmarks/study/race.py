"""Which method reaches the stock run's final quality soonest?

    race.py train DATA [--setting ...]   runs what races.jsonl lacks; several may run at once
    race.py time DATA [--setting ...]    times each method's step, in turns; run nothing beside it
    race.py report                       prints the table and draws race.png

DATA is a folder with gsm8k-train.jsonl, gsm8k-test.jsonl and wikitext2-valid.txt.
A run's quality does not depend on the machine's load and its time does, so the two are measured apart.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import math
import statistics
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from settings import DROPS, SETTINGS, steps_to
from tabulate import tabulate

from centrifuge.cli._bench import harness
from centrifuge.cli._bench.harness import Results, Row

FORMAT = "centrifuge-race"
TUNING, SEEDS = 0, (1, 2, 3)
LONGER = 1.25  # a filtered run's steps, over the others'


def read(folder: Path, **wanted: Any) -> list[dict[str, Any]]:
    return harness.Log(folder / "races.jsonl", FORMAT).read(**wanted)


def final(folder: Path, name: str, setting: Any, method: str, rate: float, seed: int = TUNING) -> float:
    """After the stock run's steps; lower is better. It trains if it must."""
    key = {"setting": name, "method": method, "rate": rate, "seed": seed}
    if not read(folder, **key):
        steps = round(setting.steps * (LONGER if method == "filtered" and seed != TUNING else 1))
        curve = [[done, round(x, 5)] for done, x in setting.curve(method, rate, seed, steps)]
        harness.Log(folder / "races.jsonl", FORMAT).add(key | {"curve": curve})
        print(key, curve[-1], flush=True)
    found = setting.sign * dict(read(folder, **key)[0]["curve"])[setting.steps]
    return math.inf if math.isnan(found) else found


def train(options: argparse.Namespace) -> None:
    """The rate is doubled or halved until both neighbours are worse."""
    for name in options.setting:
        setting = SETTINGS[name](options.data)
        for method in DROPS:
            with contextlib.suppress(Timeout), FileLock(options.folder / ".locks" / f"{name}-{method}", timeout=0):
                run, rate = functools.partial(final, options.folder, name, setting, method), setting.rate
                while (best := min(rate, rate * 2, rate / 2, key=run)) != rate:
                    rate = best
                for seed in SEEDS:
                    run(rate, seed)


def time_steps(options: argparse.Namespace) -> None:
    rows = []
    for name in options.setting:
        stock = (seconds := SETTINGS[name](options.data).seconds()).pop("stock")
        rows += [Row("race", {"setting": name}, m, "seconds", x, "stock", stock, None) for m, x in seconds.items()]
    Results.now(torch.device("cpu"), rows, ["whole steps, in fp32"]).write(options.folder / "race-times.json")


def _share(x: float) -> str:
    return f"{x:.2f}" if math.isfinite(x) else "never"


def report(options: argparse.Namespace) -> None:
    """Each seed races the stock run of the same seed, and the mean curves race each other."""
    from matplotlib.figure import Figure

    times, lines = Results.read(options.folder / "race-times.json"), []
    names = list(dict.fromkeys(row.settings["setting"] for row in times.rows))
    figure = Figure(figsize=(11, 3.6 * math.ceil(len(names) / 2)), layout="constrained")
    for place, name in enumerate(names, 1):
        kind, rows = SETTINGS[name], [row for row in times.rows if row.settings["setting"] == name]
        axes, step = figure.add_subplot(math.ceil(len(names) / 2), 2, place), statistics.mean(rows[0].baseline_samples)
        runs = {m: [r for s in SEEDS for r in read(options.folder, setting=name, method=m, seed=s)] for m in DROPS}
        curves = {m: [r["curve"] for r in own] for m, own in runs.items()}
        for own in curves.values():
            own.append([[x[0][0], statistics.mean(y for _, y in x)] for x in zip(*own, strict=True)])
        goals, steps = [curve[-1][1] for curve in curves["exact"]], curves["exact"][0][-1][0]
        for method, cost in {"stock": 1.0, **{row.metric: row.ratio["median"] for row in rows}}.items():
            source = "filtered" if method.startswith("filtered") else "exact"
            needs = [steps_to(x, goal, kind.sign) for x, goal in zip(curves[source], goals, strict=True)]
            *each, mean = (cost * (x / steps if source == "filtered" else 1) for x in needs)
            verdict = f"<= {kind.target}: {'met' if mean <= kind.target else 'MISSED'}" * (
                method.split(",")[0] in DROPS
            )
            end = dict(map(tuple, curves[source][-1]))[steps]
            cells = (
                f"{runs[source][0]['rate']:g}",
                f"{cost:.2f}",
                f"{end:.3f}",
                _share(mean),
                ", ".join(map(_share, each)),
            )
            lines.append([name, method, *cells, verdict])
            axes.plot(*zip(*[(done * step * cost, y) for done, y in curves[source][-1]], strict=True), label=method)
        axes.axhline(goals[-1], color="grey", linestyle=":")
        axes.set(title=name, xlabel="seconds of training steps", ylabel=kind.quality, xlim=(0, None))
        axes.legend(fontsize=8)
    headers = ["setting", "method", "rate", "a step", "quality at equal steps", "time to the goal", "by seed", "target"]
    print(tabulate(lines, headers, "github", disable_numparse=True))
    figure.suptitle(f"Means of three seeds; {harness.describe(times.hardware)}", fontsize=9, parse_math=False)
    figure.savefig(options.folder / "race.png", dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, default=Path(__file__).parent, help="where the results are")
    commands = parser.add_subparsers(required=True)
    for label, action in {"train": train, "time": time_steps}.items():
        (command := commands.add_parser(label)).set_defaults(run=action)
        command.add_argument("data", type=Path)
        command.add_argument("--setting", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    commands.add_parser("report").set_defaults(run=report)
    harness.keep_freed_memory()
    arguments = parser.parse_args()
    arguments.run(arguments)
