"""What 4-bit weights cost a model: weight error, KL and perplexity, against NF4's.

    quality.py run TEXT OTHER [--model 135M]   runs what quality.jsonl lacks. OTHER is text of another kind
    quality.py report                          prints the table

The start of TEXT is scored. Calibration takes its end, or the start of OTHER.
"""

from __future__ import annotations

import argparse
import copy
import math
from pathlib import Path
from typing import Any

import peers
import torch
from tabulate import tabulate
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import centrifuge
from centrifuge.cli._bench import harness

FORMAT = "centrifuge-bof4-quality"
ROWS, LENGTH, CALIBRATION = 6, 1024, 16384
PLAIN = {"search": False, "outlier_quantile": None}
METHODS: dict[str, dict[str, Any]] = {
    "NF4": {"variant": "nf4", **PLAIN},
    "default": {},
    "calibrated, same kind": {},
    "calibrated, other kind": {},
    "BOF4-S with OPQ": {"search": False},
    "no column scales": {"column_scales": False},
    "default, 8-bit inputs": {"compute_dtype": "int8"},
}
MODELS = {size: f"HuggingFaceTB/SmolLM2-{size}" for size in ("135M", "360M")}
MODELS["1B MoE"] = "ibm-granite/granite-3.1-1b-a400m-instruct"
OF_A_MIXTURE = "unquantized", "NF4", "default", "calibrated, same kind"
# The highest ratios to NF4, of weight MSE and of KL.
TARGETS = {"default": (0.75, 0.6), "calibrated, same kind": (None, 0.33), "calibrated, other kind": (None, 0.6)}


def read(path: Path) -> dict[tuple[str, str], dict[str, Any]]:
    return {(run["model"], run["method"]): run for run in harness.Log(path, FORMAT).read()}


def predictions(model: Any, rows: Tensor) -> list[Tensor]:
    return [model(row[None, :-1], use_cache=False).logits[0].log_softmax(-1) for row in rows]


def scores(ours: list[Tensor], dense: list[Tensor], rows: Tensor) -> dict[str, float]:
    kl = sum(float((p.exp() * (p - q)).sum(-1).mean()) for q, p in zip(ours, dense, strict=True))
    loss = sum(-float(q.gather(1, row[1:, None]).mean()) for q, row in zip(ours, rows, strict=True))
    return {"kl": kl / len(rows), "perplexity": math.exp(loss / len(rows))}


def run(options: argparse.Namespace) -> None:
    device = harness.pick_device(None)
    harness.as_if_decoding(LENGTH)
    for size in options.model:
        name = MODELS[size]
        stock = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
        tokenizer = AutoTokenizer.from_pretrained(name)
        text, other = (
            torch.tensor(tokenizer.encode("\n\n".join(harness.documents(path)), verbose=False), device=device)
            for path in (options.text, options.other)
        )
        if len(text) < ROWS * (LENGTH + 1) + CALIBRATION or len(other) < CALIBRATION:
            raise SystemExit(f"TEXT needs {ROWS * (LENGTH + 1) + CALIBRATION:,} tokens, and OTHER {CALIBRATION:,}")
        rows = text[: ROWS * (LENGTH + 1)].view(ROWS, -1)
        samples = {"same kind": text[-CALIBRATION:].view(-1, 512), "other kind": other[:CALIBRATION].view(-1, 512)}
        dense = predictions(stock, rows)
        for method in OF_A_MIXTURE if "MoE" in size else ("unquantized", *METHODS, *peers.PEERS):
            if (size, method) in read(options.results):
                continue
            if reason := method in peers.PEERS and peers.missing(method):
                print(f"{method}: not measured, as {reason}")
                continue
            found = scores(dense, dense, rows) | {"bits": 16, "error": 0}
            if method in peers.PEERS:
                error = peers.apply(method, model := copy.deepcopy(stock))
                found = scores(predictions(model, rows), dense, rows) | {"bits": peers.BITS, "error": error}
            elif method in METHODS:
                config, sample = centrifuge.BOF4Config(**METHODS[method]), samples.get(method.partition(", ")[2])
                with harness.tallying() as tallies:
                    model = centrifuge.quantize(harness.twin(stock), config, calibration=sample)
                totals = harness.total(tallies.values())
                found = scores(predictions(model, rows), dense, rows) | {"bits": totals.bits, "error": totals.error}
            harness.Log(options.results, FORMAT).add({"model": size, "method": method} | found)


def against(value: float, baseline: float, target: float | None) -> str:
    verdict = "" if target is None else f" (<= {target}: {'met' if value / baseline <= target else 'MISSED'})"
    return f"{value / baseline:.3f}{verdict}"


def report(options: argparse.Namespace) -> None:
    records, lines = read(options.results), []
    for (size, method), r in sorted(records.items(), key=lambda item: (item[0][0], -item[1]["kl"])):
        nf4, targets = records[size, "NF4"], TARGETS.get(method * ("MoE" not in size), (None, None))
        ratios = [against(r[key], nf4[key], target) for key, target in zip(("error", "kl"), targets, strict=True)]
        lines.append([size, method, f"{r['bits']:.2f}", *ratios, f"{r['kl']:.3f}", f"{r['perplexity']:.2f}"])
    headers = "model", "method", "bits", "weight MSE / NF4's", "KL / NF4's", "KL", "perplexity"
    print(tabulate(lines, headers, "github", disable_numparse=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--results", type=Path, default=Path(__file__).with_suffix(".jsonl"))
    commands = parser.add_subparsers(required=True)
    commands.add_parser("report").set_defaults(action=report)
    running = commands.add_parser("run")
    running.set_defaults(action=run)
    for name in ("text", "other"):
        running.add_argument(name, type=Path, help="UTF-8 text or JSON Lines")
    running.add_argument("--model", nargs="+", choices=MODELS, default=("135M", "360M"))
    options = parser.parse_args()
    harness.keep_freed_memory()
    with torch.no_grad():
        options.action(options)


if __name__ == "__main__":
    main()
