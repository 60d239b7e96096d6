"""The command line's arguments. Each command is imported only when it runs."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence
from pathlib import Path

import centrifuge
from centrifuge.cli._errors import UsageError
from centrifuge.ops._bof4_recipe import VARIANTS, Recipe
from centrifuge.reference._bof4_levels import BLOCK_SIZES, METRICS

_SUITES = (
    "train",
    "attention",
    "checkpointing",
    "lora",
    "peers",
    "memory",
    "prefill",
    "first-token",
    "bof4",
    "generate",
    "quantize",
)
_DTYPES = ("bfloat16", "float16", "float32")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, got {text!r}")
    return int(text)


def _share(text: str) -> float:
    try:
        if 0 <= float(text) < 1:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a share, at least 0 and below 1, got {text!r}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="centrifuge", description=centrifuge.__doc__)
    parser.add_argument("--version", action="version", version=f"centrifuge {centrifuge.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    demo = commands.add_parser("demo", help="fine-tune a small model, stock and patched, and compare them")
    demo.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M", help="a hub name or a folder (default: %(default)s)"
    )
    demo.add_argument(
        "--data", type=Path, metavar="FILE", help="UTF-8 text or JSON Lines (default: Python's language reference)"
    )
    demo.add_argument("--steps", type=_count, default=8, help="default: %(default)s")
    demo.add_argument("--tokens", type=_count, default=512, help="the length of a sequence (default: %(default)s)")
    demo.add_argument("--batch", type=_count, help="sequences in a step (default: 1 on a CPU, 16 on a GPU)")
    demo.add_argument("--drop", type=_share, default=0.5, help="default: %(default)s")

    doctor = commands.add_parser("doctor", help="say which back end each op gets, and check it")

    bench = commands.add_parser(
        "bench", help="time the filtered backward, sparse prefill or BOF4 against stock and peers"
    )
    bench.add_argument("--suite", nargs="+", choices=_SUITES, default=_SUITES[:2], help="default: train attention")
    bench.add_argument("--dtype", choices=_DTYPES, help="default: bfloat16, but float32 on a CPU without AVX-512")
    bench.add_argument(
        "--drop", nargs="+", type=_share, help="default: 0.5, and for train and attention other shares too"
    )
    bench.add_argument("--budget", type=_count, help="the keys that a chunk keeps in a prefill (default: 1024)")
    bench.add_argument(
        "--tokens", nargs="+", type=_count, help="default: 4096, 32768 for first-token; ops run at many. For bof4, rows"
    )
    bench.add_argument("--layers", type=_count, help="default: 4 on a CPU, 22 on a GPU; 30 for SmolLM2's shape")
    bench.add_argument("--batch", type=_count, help="default: 1, but 4 for training on a GPU")
    bench.add_argument("--repeats", type=_count, help="the least number of rounds (default: 3 on a CPU, 7 on a GPU)")
    bench.add_argument("--out", type=Path, metavar="FILE", help="write JSON results here, after every round")

    score = commands.add_parser("score", help="add a reference model's token losses to a data set, for excess_loss")
    score.add_argument("data", type=Path, help="UTF-8 text, or JSON Lines with text or with input_ids")
    score.add_argument("--model", required=True, help="the reference model: a hub name or a folder")
    score.add_argument("--out", required=True, type=Path, metavar="FILE", help="the JSON Lines file to write")
    score.add_argument("--tokens", type=_count, help="the length that text is packed to (default: 1024)")
    score.add_argument("--batch", type=_count, default=4, help="rows in a forward pass (default: %(default)s)")
    score.add_argument("--dtype", choices=_DTYPES, help="default: float32 on a CPU, the model's own on a GPU")

    quantize = commands.add_parser("quantize", help="write a BOF4 copy of a model, and report its size and error")
    quantize.add_argument("model", help="a hub name or a folder")
    quantize.add_argument("out", type=Path, help="a new folder")
    for name, choices in {"variant": VARIANTS, "metric": METRICS, "block_size": BLOCK_SIZES}.items():
        default = getattr(Recipe, name)
        flag = "--" + name.replace("_", "-")
        quantize.add_argument(flag, type=type(default), choices=choices, default=default, help="default: %(default)s")
    outliers = quantize.add_mutually_exclusive_group()
    outliers.add_argument(
        "--outlier-quantile", type=_share, default=Recipe.outlier_quantile, metavar="Q", help="default: %(default)s"
    )
    outliers.add_argument(
        "--no-outliers", dest="outlier_quantile", action="store_const", const=None, help="keep no weight in 16 bits"
    )
    quantize.add_argument(
        "--no-search", dest="search", action="store_false", help="scale by each block's largest weight"
    )
    quantize.add_argument(
        "--skip", nargs="+", action="extend", metavar="MODULE", help="more modules to leave as they are"
    )
    quantize.add_argument(
        "--calibrate", type=Path, metavar="FILE", help="UTF-8 text or JSON Lines; holds the whole model in memory"
    )
    quantize.add_argument("--tokens", type=_count, help="how many to calibrate on (default: 16384)")
    quantize.add_argument("--dtype", choices=_DTYPES, help="of what is not quantized (default: the model's own)")

    for command in (demo, doctor, bench, score, quantize):
        command.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")

    report = commands.add_parser("report", help="print the results that `bench --out` wrote")
    report.add_argument("file", type=Path)
    report.add_argument("--plot", type=Path, metavar="IMAGE", help="also draw them, as .png, .svg or .pdf")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        return importlib.import_module(f"centrifuge.cli._{options.command}").run(options)
    except (UsageError, OSError, NotImplementedError) as error:
        print(f"centrifuge {options.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
