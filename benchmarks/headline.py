"""Prints the README's table and draws its plot, from the files in benchmarks/results. It measures nothing."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from centrifuge.cli._bench.results import Results, Row

RESULTS = Path(__file__).with_name("results")
COLOURS = {"exact": "#9467bd", "training": "#1f77b4", "prefill": "#2ca02c", "4-bit": "#ff7f0e"}
# The method, what is timed, the baseline, the file, and what picks the row.
FIGURES: list[tuple[str, str, str, str, dict[str, Any]]] = [
    (
        "exact",
        "a step, half of it padding",
        "stock",
        "cpu-compact",
        {"metric": "step", "baseline": "stock, half padding"},
    ),
    ("exact", "TRL's GRPO update", "stock", "cpu-compact", {"metric": "step", "candidate": "GRPOTrainer"}),
    ("training", "backward, half of the tokens dropped", "stock", "cpu-train", {"metric": "backward", "drop": 0.5}),
    ("training", "forward and backward, the same", "stock", "cpu-train", {"metric": "step", "drop": 0.5}),
    ("prefill", "attention at 32k tokens", "SDPA", "cpu-prefill", {"tokens": 32768, "candidate": "pooled"}),
    ("prefill", "first token at 32k tokens", "stock", "cpu-first-token-zen4", {"tokens": 32768, "candidate": "pooled"}),
    (
        "prefill",
        "a server's first token at 8k tokens",
        "stock",
        "cpu-serve",
        {"metric": "first token", "tokens": 8192, "candidate": "--quoka"},
    ),
    ("4-bit", "each new token", "bf16", "cpu-bof4-model-zen4", {"metric": "token", "baseline": "dense"}),
    (
        "4-bit",
        "each new token",
        "bitsandbytes",
        "cpu-bof4-model-zen4",
        {"metric": "token", "baseline": "bitsandbytes NF4"},
    ),
]


def pick(file: str, wanted: dict[str, Any]) -> Row:
    (row,) = (
        row
        for row in Results.read(RESULTS / f"{file}.json").rows
        if wanted.items() <= (vars(row) | row.settings).items()
    )
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, default=RESULTS / "headline.png")
    figure = Figure(figsize=(8, 3.3), layout="constrained")
    axes = figure.subplots()
    print("| method | what is timed | against | time |\n|---|---|---|---|")
    for y, (method, what, baseline, file, wanted) in enumerate(FIGURES):
        median, low, high = (pick(file, wanted).ratio[key] for key in ("median", "min", "max"))
        print(f"| {method} | {what} | {baseline} | {median:.2f}\N{MULTIPLICATION SIGN} |")
        axes.barh(y, median, xerr=[[median - low], [high - median]], color=COLOURS[method], capsize=2)
        axes.text(0.01, y, f"{median:.2f}", va="center", color="white", weight="bold", size=9)
    labels = [f"{method}: {what} / {baseline}" for method, what, baseline, *_ in FIGURES]
    axes.set_yticks(range(len(labels)), labels, size=9)
    axes.invert_yaxis()
    axes.axvline(1, color="grey", linestyle="--", linewidth=1)
    axes.set_xlabel("time over the baseline's, on two CPU cores; lower is better", size=9)
    figure.savefig(parser.parse_args().plot, dpi=110)


if __name__ == "__main__":
    main()
