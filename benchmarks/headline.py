"""Prints the README's table and draws its plot, from the files in benchmarks/results. It measures nothing."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from centrifuge.cli._bench.results import Results, Row

RESULTS = Path(__file__).with_name("results")
COLOURS = {"exact": "#9467bd", "filtered": "#1f77b4", "sparse": "#2ca02c", "4-bit": "#ff7f0e"}
SMALL = "4 layers of SmolLM2-135M"
# The method, what is timed, and the baseline; then the model, the CPU, the file, and what picks the row.
FIGURES: dict[tuple[str, str, str], tuple[str, str, str, dict[str, Any]]] = {
    ("exact", "a step, half of it padding", "stock"): (
        SMALL,
        "Xeon, fp32",
        "compact",
        {"metric": "step", "baseline": "stock, half padding"},
    ),
    ("exact", "TRL's GRPO update", "stock"): (
        SMALL,
        "Xeon, fp32",
        "compact",
        {"metric": "step", "candidate": "GRPOTrainer"},
    ),
    ("filtered", "a step on 4k tokens, half dropped", "stock"): (
        "4 layers of TinyLlama",
        "Xeon, fp32",
        "train",
        {"metric": "step", "drop": 0.5},
    ),
    ("sparse", "first token after 32k", "stock"): (SMALL, "Zen 4", "first-token", {"candidate": "heads"}),
    ("sparse", "each token after 32k", "stock"): ("SmolLM2-135M", "Zen 4", "decode", {"metric": "token"}),
    ("4-bit", "a token through the experts", "bf16"): (
        "1 layer of Qwen3-30B-A3B",
        "Zen 4",
        "bof4-model",
        {"tokens": 1, "baseline": "dense, grouped_mm"},
    ),
    **{
        ("4-bit", "each new token", name): (
            "SmolLM2-360M",
            "Zen 4",
            "bof4-model",
            {"metric": "token", "candidate": "BOF4", "baseline": baseline},
        )
        for name, baseline in {
            "bf16": "dense",
            "bitsandbytes": "bitsandbytes NF4",
            "llama.cpp": "llama.cpp IQ4_NL",
        }.items()
    },
}


def pick(file: str, wanted: dict[str, Any]) -> Row:
    (row,) = (
        row
        for row in Results.read(RESULTS / f"cpu-{file}.json").rows
        if wanted.items() <= (vars(row) | row.settings).items()
    )
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, default=RESULTS / "headline.png")
    figure = Figure(figsize=(8, 3.3), layout="constrained")
    axes = figure.subplots()
    print("| method | what is timed | shape | CPU | against | time |\n|---|---|---|---|---|---|")
    for y, ((method, what, baseline), (model, cpu, file, wanted)) in enumerate(FIGURES.items()):
        median, low, high = (pick(file, wanted).ratio[key] for key in ("median", "min", "max"))
        print(f"| {method} | {what} | {model} | {cpu} | {baseline} | {median:.2f}\N{MULTIPLICATION SIGN} |")
        axes.barh(y, median, xerr=[[median - low], [high - median]], color=COLOURS[method], capsize=2)
        axes.text(high + 0.03, y, f"{median:.2f}", va="center", size=9)
    labels = [f"{method}: {what} / {baseline}" for method, what, baseline in FIGURES]
    axes.set_yticks(range(len(labels)), labels, size=9)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.axvline(1, color="grey", linestyle="--", linewidth=1)
    axes.set_xlabel("time over the baseline's, on two CPU cores; lower is better", size=9)
    figure.savefig(parser.parse_args().plot, dpi=110)


if __name__ == "__main__":
    main()
