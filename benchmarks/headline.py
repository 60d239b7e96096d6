"""Measures the README's figures on this machine, and writes the results, the README's tables and a plot.

    headline.py run [DATA] [--jobs ...]   measures, and then reports. Run nothing beside it
    headline.py report                    writes the tables and the plot again

DATA is a folder with gsm8k-train.jsonl, gsm8k-test.jsonl and wikitext2-valid.txt. Without it, the models are built from
configs, 1B to 8B on a GPU, and only times are measured. The README is rewritten only for the default --results.
"""

import argparse
import re
import statistics
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jobs

from centrifuge.cli._bench import harness
from centrifuge.cli._bench.harness import Results, Row

RESULTS, README = Path(__file__).with_name("results") / "headline.json", Path(__file__).parents[1] / "README.md"
EXACT = {
    "chat SFT": "SFT on chats with one system prompt",
    "turns": "SFT with a sample for each of five turns",
    "DPO": "DPO with one system prompt",
    "GRPO": "GRPO, with the sampling",
    "distillation": "distillation from a 360M teacher, with the sampling",
    "image": "GRPO on an image, with the sampling",
    "hybrid": "SFT of a hybrid model on chats",
}
NOTHING_SHARED = "packed text with no shared prefix, as in pretraining"
LOSSY = {
    "filtering": "`drop=0.5`: the time to the same loss, for LoRA with masked prompts",
    "long prompt": "reading {tokens:,} tokens with sparse attention",
    "4-bit generation": "generating a token with 4-bit weights",
}
HEADERS = "model", "without", "best alternative", "with Centrifuge", "share of the time"


def _time(samples: list[float]) -> str:
    seconds = statistics.median(samples)
    return f"{seconds * 1e3:.0f} ms" if seconds < 1 else f"{seconds:.{int(seconds < 100)}f} s"


def _cost(rows: list[Row]) -> str:
    found = {(row.metric, row.baseline): row for row in rows}
    if row := found.get(("answers found", jobs.STOCK)):
        facts = 20 * len(rows[0].samples)
        return f"finds {row.samples[0]} of {facts} needles in a haystack; {row.baseline_samples[0]} with full attention"
    if row := found.get(("perplexity", jobs.STOCK)):
        nf4 = found["perplexity", "NF4"].baseline_samples[0]
        return f"perplexity {row.samples[0]:.2f}; {row.baseline_samples[0]:.2f} without, {nf4:.2f} with NF4"
    return "an approximate gradient" if rows[0].suite == "filtering" else "not measured"


def _cells(label: str, rows: list[Row], without_peer: str = "not measured") -> list[str]:
    times = {row.baseline: row for row in rows if row.unit == "seconds" and row.baseline != "exact"}
    stock = times.pop(jobs.STOCK)
    peer = max(times.values(), key=lambda row: row.ratio["median"], default=None)
    return [
        label.format(**stock.settings),
        stock.settings["model"].removesuffix("-Instruct"),
        _time(stock.baseline_samples),
        f"{_time(peer.baseline_samples)}, {peer.baseline}" if peer else without_peer,
        _time(stock.samples),
        "**{median:.2f}** ({min:.2f}\N{EN DASH}{max:.2f})".format(**stock.ratio),
    ]


def _markdown(headers: tuple[str, ...], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |\n" for cells in (headers, *rows)]
    return "".join([lines[0], "|---" * len(headers) + "|\n", *lines[1:]])


def tables(results: Results) -> dict[str, str]:
    """The exact jobs and the lossy ones, each under its first header."""
    by_job = defaultdict(list)
    for row in results.rows:
        by_job[row.suite].append(row)
    exact = [_cells(label, by_job[job]) for job, label in EXACT.items() if by_job[job]]
    unshared = [row for row in by_job["sharing"] if not row.settings["shared"]]
    exact += [_cells(NOTHING_SHARED, [row], "none") for row in unshared]
    lossy = [[*_cells(label, by_job[job]), _cost(by_job[job])] for job, label in LOSSY.items() if by_job[job]]
    return {
        "training job": _markdown(("training job", *HEADERS), exact),
        "lossy method": _markdown(("lossy method", *HEADERS, "cost in quality"), lossy),
    }


def plot(results: Results, path: Path) -> None:
    """The layers can do no less of stock's work than the share of the rows that are distinct."""
    from matplotlib.figure import Figure

    axes = (figure := Figure(figsize=(6.4, 3.6), layout="constrained")).subplots()
    axes.plot((0, 100), (1, 0), "--", color="grey", label="the layers' limit: each distinct token once")
    if rows := [row for row in results.rows if row.suite == "sharing"]:
        xs = [100 * row.settings["shared"] * (1 - 1 / row.settings["batch"]) for row in rows]
        axes.plot(xs, [row.ratio["median"] for row in rows], "o-", label="eight sequences with one prefix")
        axes.fill_between(xs, *([row.ratio[end] for row in rows] for end in ("min", "max")), alpha=0.2)
    for row, marker in zip((row for row in results.rows if row.metric == jobs.ROWS), "sD^vPX*", strict=False):
        step = next(x for x in results.rows if (x.suite, x.metric, x.baseline) == (row.suite, "step", jobs.STOCK))
        axes.plot(100 * (1 - row.ratio["median"]), step.ratio["median"], marker, label=row.suite)
    axes.set(
        xlabel="tokens that are copies or padding, %", ylabel="share of the time without Centrifuge", ylim=(0, None)
    )
    axes.set_title(harness.describe(results.hardware), size=9, parse_math=False)
    axes.legend(fontsize=7, loc="upper right", ncols=2)
    figure.savefig(path, dpi=110)


def report(options: argparse.Namespace) -> None:
    results = Results.read(options.results)
    written = tables(results)
    print(*written.values(), *results.notes, sep="\n")
    plot(results, options.results.with_suffix(".png"))
    if options.results != RESULTS:
        return
    page = README.read_text(encoding="utf-8")
    for header, text in written.items():
        (old,) = re.findall(rf"^\| {header} \|.*\n(?:\|.*\n)+", page, re.MULTILINE)
        page = page.replace(old, text)
    with harness.replacing(README) as partial:
        partial.write_text(page, encoding="utf-8")


def run(options: argparse.Namespace) -> None:
    """Jobs that are named take the place of their rows in a file from this machine."""
    device = harness.pick_device(options.device)
    results = (
        Results.read(options.results) if options.jobs and options.results.exists() else Results.now(device, [], [])
    )
    if results.hardware != harness.hardware(device):
        raise SystemExit(f"{options.results} is from another machine; run all jobs, or name other --results")
    if options.data is None and options.results == RESULTS:
        raise SystemExit("The README's figures need DATA. For models from configs, name other --results")
    # A process for each job, as the memory that one keeps would crowd the next.
    with ProcessPoolExecutor(1, initializer=harness.keep_freed_memory, max_tasks_per_child=1) as pool:
        for name in options.jobs or jobs.JOBS:
            results.update(pool.submit(jobs.measure, name, device, options.data, options.rounds).result())
            results.write(options.results)
    report(options)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--results", type=Path, default=RESULTS)
    commands = parser.add_subparsers(required=True)
    commands.add_parser("report").set_defaults(action=report)
    (running := commands.add_parser("run")).set_defaults(action=run)
    running.add_argument("data", type=Path, nargs="?")
    running.add_argument("--jobs", nargs="+", choices=jobs.JOBS)
    running.add_argument("--rounds", type=int, default=3)
    running.add_argument("--device")
    arguments = parser.parse_args()
    arguments.action(arguments)
