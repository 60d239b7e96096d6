"""The command line's arguments. Each command is imported only when it runs."""

import argparse
import importlib
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import centrifuge
from centrifuge._bof4.levels import BLOCK_SIZES, METRICS
from centrifuge._bof4.options import VARIANTS, Recipe
from centrifuge._degradation import ALPHA, COMBINATIONS
from centrifuge._quoka.options import BUDGET, FEW_QUERIES, HEADS, QUERIES, RULES
from centrifuge._training.options import SELECT, TRIAL_DROP
from centrifuge.cli._defaults import (
    BENCH_BATCH,
    BENCH_LAYERS,
    BENCH_ROUNDS,
    CALIBRATION_TOKENS,
    COMPARE_TOKENS,
    DEMO_BATCH,
    MATCH,
    SCORE_TOKENS,
    TRAINING_TOKENS,
    by_device,
)
from centrifuge.cli._shared.errors import UsageError
from centrifuge.cli._shared.reading import FORMATS

_SUITES = (
    "train",
    "attention",
    "checkpointing",
    "recomputation",
    "peers",
    "memory",
    "host",
    "exact",
    "compiled",
    "steps",
    "tree",
    "compact",
    "hybrid",
    "prefill",
    "first-token",
    "decode",
    "next-token",
    "bof4",
    "experts",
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


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"expected a port from 0 to 65535, got {text!r}")
    return int(text)


def _add_methods(command: argparse.ArgumentParser) -> None:
    command.add_argument("--quoka", action="store_true", help="read long prompts with sparse attention")
    command.add_argument("--budget", type=_count, help=f"the keys that a chunk keeps under --quoka (default: {BUDGET})")
    command.add_argument(
        "--queries",
        type=_count,
        help=f"a chunk's probes under --quoka (default: {FEW_QUERIES}, or {QUERIES} by --rule pooled or paper)",
    )
    command.add_argument("--rule", choices=(HEADS, *RULES), help=f"how --quoka chooses keys (default: {HEADS})")
    command.add_argument(
        "--heads", type=Path, metavar="FILE", help="JSON from find_heads (default: found at the start)"
    )
    command.add_argument(
        "--decode-budget", type=_count, metavar="N", help="the keys that a new token attends to (default: all)"
    )
    command.add_argument("--bof4", action="store_true", help="quantize the weights to 4 bits as they load")


def _add_serve(commands: Any) -> argparse.ArgumentParser:
    serve = commands.add_parser(
        "serve",
        help="run transformers' OpenAI-compatible server, with sparse prefill or 4-bit weights",
        epilog="Other options go to `transformers serve`, such as --continuous-batching and --max-model-len N.",
        allow_abbrev=False,
    )
    serve.add_argument("model", help="a hub name or a folder")
    _add_methods(serve)
    serve.add_argument("--host", default="127.0.0.1", help="default: %(default)s, which only this machine can reach")
    serve.add_argument("--port", type=_port, default=8000, help="0 takes any free one (default: %(default)s)")
    serve.add_argument("--dtype", choices=_DTYPES, help="default: the model's own")
    serve.add_argument("--device", help="cpu, cuda or cuda:N (default: all GPUs, or else the CPU)")
    return serve


def _add_run(commands: Any) -> None:
    run = commands.add_parser(
        "run",
        help="run a training script as it is, with the model that its Trainer trains patched",
        usage="%(prog)s [options] (SCRIPT | COMMAND | -m MODULE) [its arguments]",
        epilog="With several processes: torchrun --nproc-per-node 2 -m centrifuge run SCRIPT",
        allow_abbrev=False,
    )
    run.add_argument(
        "--drop", type=_share, help="the share of tokens to skip, for an approximate gradient (default: 0)"
    )
    rules = "sample", "random", "loss", "entropy"
    run.add_argument("--select", choices=rules, help=f"which tokens --drop keeps (default: {SELECT})")
    run.add_argument(
        "--group-by-prefix", action="store_true", help="shuffle groups of samples with one prefix, for other batches"
    )
    run.add_argument("--verify", action="store_true", help="also compute the first step the stock way, and compare")
    run.add_argument(
        "--check-recomputation", action="store_true", help="stop if a checkpointed layer's two outputs differ"
    )
    run.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module, and its arguments")
    run.add_argument("script", nargs=argparse.REMAINDER, help="a Python file or a command, and its arguments")


def _add_estimate(commands: Any) -> argparse.ArgumentParser:
    estimate = commands.add_parser("estimate", help="say what training on your data would save, with no weights loaded")
    estimate.add_argument("model", help="a hub name or a folder, for its config and its tokenizer")
    what = f"{FORMATS}, of chats, texts, preference pairs or prompts"
    estimate.add_argument("--data", required=True, type=Path, metavar="FILE", help=what)
    estimate.add_argument(
        "--batch-size", required=True, type=_count, metavar="N", help="of a micro-batch on one device"
    )
    estimate.add_argument(
        "--accumulation", type=_count, default=1, metavar="N", help="micro-batches in a step (default: %(default)s)"
    )
    estimate.add_argument("--generations", type=_count, metavar="N", help="completions of each prompt, as in GRPO")
    estimate.add_argument("--completion-length", type=_count, metavar="N", help="their usual number of tokens")
    estimate.add_argument(
        "--max-length", type=_count, metavar="N", help="the tokens after which a sample is cut off (default: none)"
    )
    estimate.add_argument("--json", action="store_true", help="print JSON")
    return estimate


def _add_compare(commands: Any) -> argparse.ArgumentParser:
    compare = commands.add_parser(
        "compare",
        help="test whether a model got worse, on your data or from lm-evaluation-harness logs",
        epilog="The exit status is 1 for a significant loss, 0 for none, 2 for an error, and 3 where the data were "
        "too few to show a loss.",
    )
    compare.add_argument("baseline", metavar="MODEL", help="a hub name or a folder; without --data, a harness log")
    compare.add_argument("candidate", metavar="OTHER", nargs="?", help="the same, to be judged (default: MODEL)")
    compare.add_argument(
        "--data",
        type=Path,
        nargs="+",
        action="extend",
        metavar="FILE",
        help=f"{FORMATS}, of texts or of prompts and answers; each file is a task",
    )
    _add_methods(compare)
    compare.add_argument("--limit", type=_count, metavar="N", help="use the first N samples of each file")
    compare.add_argument(
        "--tokens", type=_count, help=f"the most tokens of a text that are read at once (default: {COMPARE_TOKENS})"
    )
    compare.add_argument(
        "--tolerance", type=_share, metavar="SHARE", help="the rise in a text's perplexity to accept (default: 0)"
    )
    compare.add_argument(
        "--match",
        choices=("start", "contains", "number"),
        help=f"a right reply starts with the answer, contains it, or has the same last number (default: {MATCH})",
    )
    compare.add_argument("--new-tokens", type=_count, metavar="N", help="the longest reply (default: by the answers)")
    compare.add_argument("--chat", action="store_true", help="put each prompt into the model's chat template")
    compare.add_argument("--dtype", choices=_DTYPES, help="default: float32 on a CPU, the model's own on a GPU")
    compare.add_argument(
        "--metric",
        nargs="+",
        help="of the harness, where 1 is right; a task uses the first that it has (default: accuracy)",
    )
    compare.add_argument("--filter", nargs="+", help="of the harness, likewise (default: a task's first)")
    compare.add_argument("--alpha", type=_share, default=ALPHA, help="the rate of false alarms (default: %(default)s)")
    compare.add_argument(
        "--combine", choices=COMBINATIONS, default=COMBINATIONS[0], help="of several tasks (default: %(default)s)"
    )
    compare.add_argument("--out", type=Path, metavar="FILE", help="also write the results here, as JSON")
    return compare


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="centrifuge", description=centrifuge.__doc__)
    parser.add_argument("--version", action="version", version=f"centrifuge {centrifuge.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    demo = commands.add_parser("demo", help="fine-tune a small model, stock, exact and filtered, and compare them")
    demo.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M", help="a hub name or a folder (default: %(default)s)"
    )
    demo.add_argument(
        "--data",
        type=Path,
        metavar="FILE",
        help=f"{FORMATS} (default: chats about Python's language reference)",
    )
    demo.add_argument("--steps", type=_count, default=8, help="default: %(default)s")
    demo.add_argument(
        "--tokens", type=_count, default=256, help="the longest length of a sequence (default: %(default)s)"
    )
    demo.add_argument("--batch", type=_count, help=f"sequences in a step (default: {by_device(DEMO_BATCH)})")
    demo.add_argument("--drop", type=_share, default=TRIAL_DROP, help="of the filtered run (default: %(default)s)")

    doctor = commands.add_parser("doctor", help="check each kernel on this machine, and keep the verdicts")

    bench = commands.add_parser(
        "bench", help="time the filtered backward, sparse prefill or BOF4 against stock and peers"
    )
    bench.add_argument("--suite", nargs="+", choices=_SUITES, default=_SUITES[:2], help="default: train attention")
    bench.add_argument("--dtype", choices=_DTYPES, help="default: bfloat16, but float32 on a CPU without AVX-512")
    bench.add_argument(
        "--drop", nargs="+", type=_share, help=f"default: {TRIAL_DROP}, and for train and attention other shares too"
    )
    bench.add_argument("--budget", type=_count, help=f"the keys that a chunk keeps in a prefill (default: {BUDGET})")
    bench.add_argument(
        "--tokens",
        nargs="+",
        type=_count,
        help=f"default: by the suite, {TRAINING_TOKENS} for training. For bof4, rows",
    )
    bench.add_argument("--layers", type=_count, help=f"default: {by_device(BENCH_LAYERS)}; all for SmolLM2's shape")
    bench.add_argument("--batch", type=_count, help=f"default: for training, {by_device(BENCH_BATCH)}; else one")
    bench.add_argument(
        "--repeats", type=_count, help=f"the least number of rounds (default: {by_device(BENCH_ROUNDS)})"
    )
    bench.add_argument("--out", type=Path, metavar="FILE", help="write JSON results here, after every round")

    score = commands.add_parser("score", help="add a reference model's token losses to a data set, for excess_loss")
    score.add_argument("data", type=Path, help=f"{FORMATS}, with text, chats or input_ids")
    score.add_argument("--model", required=True, help="the reference model: a hub name or a folder")
    score.add_argument("--out", required=True, type=Path, metavar="FILE", help="the JSON Lines file to write")
    score.add_argument("--tokens", type=_count, help=f"the length that text is packed to (default: {SCORE_TOKENS})")
    score.add_argument("--batch", type=_count, default=4, help="rows in a forward pass (default: %(default)s)")
    score.add_argument("--dtype", choices=_DTYPES, help="default: float32 on a CPU, the model's own on a GPU")

    quantize = commands.add_parser("quantize", help="write a BOF4 copy of a model, and report its size and error")
    quantize.add_argument("model", help="a hub name or a folder")
    quantize.add_argument("out", type=Path, help="a new folder")
    allowed: Any = {"variant": VARIANTS, "metric": METRICS, "block_size": BLOCK_SIZES}
    for name, choices in allowed.items():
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
        "--column-scales", action=argparse.BooleanOptionalAction, help="scale each column (default: with the search)"
    )
    quantize.add_argument("--vision", action="store_true", help="quantize the encoders of images and sound too")
    quantize.add_argument("--calibrate", type=Path, metavar="FILE", help=FORMATS)
    quantize.add_argument("--tokens", type=_count, help=f"how many to calibrate on (default: {CALIBRATION_TOKENS})")
    quantize.add_argument("--dtype", choices=_DTYPES, help="of what is not quantized (default: the model's own)")

    export = commands.add_parser("export", help="write a plain checkpoint from a BOF4 checkpoint or an adapter")
    export.add_argument("source", help="a hub name or a folder")
    export.add_argument("out", type=Path, help="a new folder")
    export.add_argument("--dtype", choices=_DTYPES, help="default: the model's own")
    export.add_argument("--device", help="cpu, cuda or cuda:N (default: cpu)")

    _add_run(commands)
    estimate = _add_estimate(commands)
    serve, compare = _add_serve(commands), _add_compare(commands)
    for command in (demo, score, quantize, export, serve, compare, estimate):
        command.add_argument("--base", metavar="MODEL", help="an adapter's base (default: the one that it names)")
    for command in (demo, score, quantize, compare, estimate):
        what = "a text, or a prompt and its answer" if command is compare else "the text, in order"
        command.add_argument("--fields", nargs="+", metavar="NAME", help=f"the fields of a record that hold {what}")
    for command in (demo, doctor, bench, score, quantize, compare, estimate):
        command.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")

    report = commands.add_parser("report", help="print the results that `bench --out` or `compare --out` wrote")
    report.add_argument("file", type=Path)
    report.add_argument("--plot", type=Path, metavar="IMAGE", help="also draw them, as .png, .svg or .pdf")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options, others = parser.parse_known_args(argv)
    options.others = others
    if options.others and options.command != "serve":
        parser.error(f"unrecognized arguments: {' '.join(options.others)}")
    folder = ".command" * (options.command in ("bench", "compare", "doctor", "estimate", "run", "serve"))
    try:
        return importlib.import_module(f"centrifuge.cli._{options.command}{folder}").run(options)
    except (UsageError, OSError, NotImplementedError) as error:
        if options.command == "run" and not isinstance(error, UsageError):
            raise  # the script's own
        print(f"centrifuge {options.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except Exception:
        if options.command != "compare":
            raise
        traceback.print_exc()  # Python's own status, 1, would read as a verdict
        return 2
