"""The command line's arguments. Each command is imported only when it runs."""

import argparse
import importlib
import sys
import textwrap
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
_MODEL = "a Hugging Face model's name, or a folder"
_WIDE_ON_A_CPU = "float32 on a CPU, the model's own on a GPU"
_WIDTH = 79
_DESCRIPTION = """\
Centrifuge makes language models cheaper to train. It computes a shared prefix,
such as a system prompt, once, and skips padding. The gradient stays the same.
Start with `centrifuge estimate`, and then use `centrifuge run --verify`.

For inference it has sparse attention and 4-bit weights. Both are lossy.
`centrifuge COMMAND --help` explains a command."""

Parser = argparse.ArgumentParser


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


def _command(commands: Any, name: str, summary: str, description: str, example: str, **options: Any) -> Parser:
    """`summary` is its line in `centrifuge --help`."""
    return commands.add_parser(
        name,
        help=summary,
        description=textwrap.fill(description, _WIDTH),
        epilog=f"example:\n  {example}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        **options,
    )


# Options that several commands have.


def _add_base(command: Parser) -> None:
    what = "for a PEFT adapter, its base model (default: the one that the adapter names)"
    command.add_argument("--base", metavar="MODEL", help=what)


def _add_fields(command: Parser, what: str = "the text, in order") -> None:
    command.add_argument("--fields", nargs="+", metavar="NAME", help=f"the fields of a record that hold {what}")


def _add_device(command: Parser, default: str = "a GPU if there is one") -> None:
    command.add_argument("--device", help=f"cpu, cuda or cuda:N (default: {default})")


def _add_dtype(command: Parser, default: str, what: str = "the precision to compute in") -> None:
    command.add_argument("--dtype", choices=_DTYPES, help=f"{what} (default: {default})")


def _add_count(command: Parser, flag: str, what: str, **options: Any) -> None:
    command.add_argument(flag, type=_count, metavar="N", help=what, **options)


def _add_methods(command: Parser) -> None:
    command.add_argument("--quoka", action="store_true", help="read long prompts with sparse attention")
    _add_count(command, "--budget", f"with --quoka, how many earlier tokens each token sees (default: {BUDGET})")
    _add_count(
        command,
        "--queries",
        "with --quoka, how many queries of each chunk choose those tokens "
        f"(default: {FEW_QUERIES}, or {QUERIES} with --rule pooled or paper)",
    )
    command.add_argument("--rule", choices=(HEADS, *RULES), help=f"how --quoka chooses them (default: {HEADS})")
    command.add_argument(
        "--heads",
        type=Path,
        metavar="FILE",
        help="the attention heads that look far back, as JSON from centrifuge.find_heads (default: found at the start)",
    )
    _add_count(command, "--decode-budget", "how many earlier tokens a generated token sees (default: all)")
    command.add_argument("--bof4", action="store_true", help="quantize the weights to 4 bits as they load")


# Training.


def _add_estimate(commands: Any) -> None:
    command = _command(
        commands,
        "estimate",
        "say how much training work your data would save",
        "Finds the padding and the shared prefixes in your data, and says how much training work Centrifuge would "
        "save. It loads no weights and needs no GPU.",
        "centrifuge estimate HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --batch-size 2 --accumulation 8",
    )
    command.add_argument("model", help=f"{_MODEL}; only its config and its tokenizer are read")
    what = f"your chats, texts, preference pairs or prompts, as {FORMATS}"
    command.add_argument("--data", required=True, type=Path, metavar="FILE", help=what)
    _add_count(command, "--batch-size", "your per_device_train_batch_size", required=True)
    _add_count(command, "--accumulation", "your gradient_accumulation_steps (default: %(default)s)", default=1)
    _add_count(command, "--generations", "for prompts, as in GRPO: how many completions each gets")
    _add_count(command, "--completion-length", "for prompts: how many tokens a completion usually has")
    _add_count(command, "--max-length", "cut each sample off after so many tokens (default: no limit)")
    command.add_argument("--json", action="store_true", help="print JSON instead of a table")
    _add_base(command)
    _add_fields(command)
    what = "cpu, cuda or cuda:N; only a hybrid's estimate depends on it (default: a GPU if there is one)"
    command.add_argument("--device", help=what)


def _add_run(commands: Any) -> None:
    command = _command(
        commands,
        "run",
        "run your training command, computing shared prefixes once",
        "Runs a training script or command with no edits, and patches the model that its Trainer trains. Shared "
        "prefixes are then computed once, and padding is skipped. The gradient stays the same, unless you pass --drop.",
        "centrifuge run --verify trl sft --config sft.yaml\n  torchrun --nproc-per-node 2 -m centrifuge run train.py",
        usage="%(prog)s [options] (SCRIPT | COMMAND | -m MODULE) [its arguments]",
        allow_abbrev=False,
    )
    command.add_argument(
        "--verify",
        action="store_true",
        help="compute the first step without Centrifuge too, and compare the gradients and the times",
    )
    command.add_argument(
        "--group-by-prefix",
        action="store_true",
        help="keep samples with the same prefix together when shuffling; this can save more, and changes the batches",
    )
    command.add_argument(
        "--drop",
        type=_share,
        metavar="SHARE",
        help="skip the backward of this share of the tokens, for an approximate gradient (default: 0)",
    )
    rules = "sample", "random", "loss", "entropy"
    command.add_argument("--select", choices=rules, help=f"how --drop chooses the tokens to keep (default: {SELECT})")
    command.add_argument(
        "--check-recomputation",
        action="store_true",
        help="watch for faulty hardware: stop if a checkpointed layer gives another output when it is recomputed",
    )
    command.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a Python module, and its arguments")
    command.add_argument("script", nargs=argparse.REMAINDER, help="a Python file or a command, and its arguments")


def _add_demo(commands: Any) -> None:
    command = _command(
        commands,
        "demo",
        "fine-tune a small model with Centrifuge and without",
        "Fine-tunes a small model three times on the same batches: without Centrifuge, with exact gradients, and with "
        "some tokens left out of the backward. It prints each run's time, memory and loss.",
        "centrifuge demo --steps 4",
    )
    command.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help=f"{_MODEL} (default: %(default)s)")
    what = f"what to train on, as {FORMATS} (default: chats about Python's language reference)"
    command.add_argument("--data", type=Path, metavar="FILE", help=what)
    _add_count(command, "--steps", "optimizer steps in each run (default: %(default)s)", default=8)
    _add_count(command, "--tokens", "the most tokens in a sequence (default: %(default)s)", default=256)
    _add_count(command, "--batch", f"sequences in a step (default: {by_device(DEMO_BATCH)})")
    what = "the share of the tokens that the third run leaves out of the backward (default: %(default)s)"
    command.add_argument("--drop", type=_share, default=TRIAL_DROP, metavar="SHARE", help=what)
    _add_base(command)
    _add_fields(command)
    _add_device(command)


def _add_score(commands: Any) -> None:
    command = _command(
        commands,
        "score",
        "score a data set with a reference model, for filtering",
        "Writes your data with a reference model's loss on each token. Training with select='excess_loss' reads those "
        "losses, to choose the tokens that it learns from.",
        "centrifuge score texts.jsonl --model HuggingFaceTB/SmolLM2-135M --out scored.jsonl",
    )
    command.add_argument("data", type=Path, help=f"your texts, chats or input_ids, as {FORMATS}")
    command.add_argument("--model", required=True, help=f"the reference model: {_MODEL}")
    command.add_argument("--out", required=True, type=Path, metavar="FILE", help="the JSON Lines file to write")
    _add_count(command, "--tokens", f"pack the text into sequences of so many tokens (default: {SCORE_TOKENS})")
    _add_count(command, "--batch", "sequences in a forward pass (default: %(default)s)", default=4)
    _add_dtype(command, _WIDE_ON_A_CPU)
    _add_base(command)
    _add_fields(command)
    _add_device(command)


# Inference.


def _add_recipe(command: Parser) -> None:
    choices: dict[str, tuple[Any, str]] = {
        "variant": (VARIANTS, "the 16 values that a weight can take"),
        "metric": (METRICS, "the error to keep small: squared or absolute"),
        "block_size": (BLOCK_SIZES, "how many weights share a scale"),
    }
    for name, (allowed, what) in choices.items():
        default = getattr(Recipe, name)
        flag = "--" + name.replace("_", "-")
        what = f"{what} (default: %(default)s)"
        command.add_argument(flag, type=type(default), choices=allowed, default=default, help=what)
    outliers = command.add_mutually_exclusive_group()
    outliers.add_argument(
        "--outlier-quantile",
        type=_share,
        default=Recipe.outlier_quantile,
        metavar="Q",
        help="unusually large weights stay in 16 bits; a higher Q keeps fewer of them (default: %(default)s)",
    )
    outliers.add_argument(
        "--no-outliers", dest="outlier_quantile", action="store_const", const=None, help="keep no weight in 16 bits"
    )
    command.add_argument(
        "--no-search",
        dest="search",
        action="store_false",
        help="do not search for each block's best scale; this is faster, and has more error",
    )
    command.add_argument(
        "--column-scales",
        action=argparse.BooleanOptionalAction,
        help="give each input column a scale too (default: on, unless --no-search is given)",
    )


def _add_quantize(commands: Any) -> None:
    command = _command(
        commands,
        "quantize",
        "write a copy of a model with 4-bit weights",
        "Writes a copy of a model with 4-bit BOF4 weights, and prints its size and its error. This is lossy: test the "
        "copy with `centrifuge compare`.",
        "centrifuge quantize HuggingFaceTB/SmolLM2-135M smol-bof4",
    )
    command.add_argument("model", help=_MODEL)
    command.add_argument("out", type=Path, help="a new folder for the copy")
    _add_recipe(command)
    command.add_argument(
        "--skip", nargs="+", action="extend", metavar="MODULE", help="leave these modules as they are, as in down_proj"
    )
    command.add_argument("--vision", action="store_true", help="quantize the encoders of images and sound too")
    what = f"fit the weights to text like yours, for less error; the file is {FORMATS}"
    command.add_argument("--calibrate", type=Path, metavar="FILE", help=what)
    _add_count(command, "--tokens", f"how many tokens of that file to use (default: {CALIBRATION_TOKENS})")
    _add_dtype(command, "the model's own", "the precision of the weights that are not quantized")
    _add_base(command)
    _add_fields(command)
    _add_device(command)


def _add_export(commands: Any) -> None:
    command = _command(
        commands,
        "export",
        "turn a 4-bit model or an adapter into a plain checkpoint",
        "Writes a plain transformers checkpoint from a BOF4 checkpoint or a PEFT adapter. It loads without Centrifuge.",
        "centrifuge export my-adapter my-model",
    )
    command.add_argument("source", help=f"a BOF4 checkpoint or an adapter: {_MODEL}")
    command.add_argument("out", type=Path, help="a new folder for the checkpoint")
    _add_dtype(command, "the model's own", "the precision to write")
    _add_base(command)
    _add_device(command, "cpu")


def _add_serve(commands: Any) -> None:
    command = _command(
        commands,
        "serve",
        "serve a model with sparse attention or 4-bit weights",
        "Starts transformers' OpenAI-compatible server, with sparse attention or 4-bit weights. Options that are not "
        "listed here go to `transformers serve`, such as --continuous-batching and --max-model-len N.",
        "centrifuge serve HuggingFaceTB/SmolLM2-135M-Instruct --quoka --bof4",
        allow_abbrev=False,
    )
    command.add_argument("model", help=_MODEL)
    _add_methods(command)
    what = "the address to listen on (default: %(default)s, which only this machine can reach)"
    command.add_argument("--host", default="127.0.0.1", help=what)
    what = "the port to listen on; 0 takes any free one (default: %(default)s)"
    command.add_argument("--port", type=_port, default=8000, help=what)
    _add_dtype(command, "the model's own")
    _add_base(command)
    _add_device(command, "all GPUs, or else the CPU")


def _add_test_options(command: Parser) -> None:
    command.add_argument(
        "--metric",
        nargs="+",
        help="for harness logs, the scores to compare, where 1 is right; "
        "a task uses the first that it has (default: accuracy)",
    )
    command.add_argument("--filter", nargs="+", help="for harness logs, the filters to use (default: a task's first)")
    what = "how often the test may report a loss where there is none (default: %(default)s)"
    command.add_argument("--alpha", type=_share, default=ALPHA, help=what)
    what = "for several tasks: pooled adds their counts, and fisher combines their p-values (default: %(default)s)"
    command.add_argument("--combine", choices=COMBINATIONS, default=COMBINATIONS[0], help=what)


def _add_compare(commands: Any) -> None:
    command = _command(
        commands,
        "compare",
        "test whether a model got worse",
        "Runs two models on your data, and tests whether the second is worse. Without --data, it compares two logs of "
        "lm-evaluation-harness. The exit status is 1 for a significant loss, 0 for none, 2 for an error, and 3 where "
        "the data were too few to show a loss.",
        "centrifuge compare HuggingFaceTB/SmolLM2-135M --data answers.jsonl --bof4",
    )
    command.add_argument("baseline", metavar="MODEL", help=f"the baseline: {_MODEL}; without --data, a harness log")
    command.add_argument("candidate", metavar="OTHER", nargs="?", help="the model or log to judge (default: MODEL)")
    command.add_argument(
        "--data",
        type=Path,
        nargs="+",
        action="extend",
        metavar="FILE",
        help=f"texts, or prompts with answers, as {FORMATS}; each file is a task",
    )
    _add_methods(command)
    _add_count(command, "--limit", "use only the first N samples of each file")
    _add_count(command, "--tokens", f"the most tokens of a text that are read at once (default: {COMPARE_TOKENS})")
    what = "accept this rise in a text's perplexity; 0.02 is 2%% (default: 0)"
    command.add_argument("--tolerance", type=_share, metavar="SHARE", help=what)
    command.add_argument(
        "--match",
        choices=("start", "contains", "number"),
        help=f"a right reply starts with the answer, contains it, or has the same last number (default: {MATCH})",
    )
    _add_count(command, "--new-tokens", "the most tokens in a reply (default: by the length of its answer)")
    command.add_argument("--chat", action="store_true", help="put each prompt into the model's chat template")
    _add_dtype(command, _WIDE_ON_A_CPU)
    _add_test_options(command)
    command.add_argument("--out", type=Path, metavar="FILE", help="also write the results here, as JSON")
    _add_base(command)
    _add_fields(command, "a text, or a prompt and its answer")
    _add_device(command)


# This machine.


def _add_doctor(commands: Any) -> None:
    command = _command(
        commands,
        "doctor",
        "check the kernels on this machine",
        "Checks each kernel against plain PyTorch, and a few training steps against the unpatched model. It saves the "
        "results, and later runs use no kernel that failed. The exit status is 1 if a check failed.",
        "centrifuge doctor",
    )
    _add_device(command)


def _add_bench(commands: Any) -> None:
    command = _command(
        commands,
        "bench",
        "time Centrifuge beside PyTorch and other libraries",
        "Times training steps and kernels on this machine, beside PyTorch and the other libraries that are installed. "
        "Models have random weights. docs/benchmarks.md says what each suite times.",
        "centrifuge bench --suite exact --out results.json",
    )
    what = f"what to time: any of {', '.join(_SUITES)} (default: train attention)"
    command.add_argument("--suite", nargs="+", choices=_SUITES, default=_SUITES[:2], metavar="SUITE", help=what)
    _add_dtype(command, "bfloat16, but float32 on a CPU without AVX-512")
    what = f"shares of the tokens to leave out of the backward (default: {TRIAL_DROP}, and more in train and attention)"
    command.add_argument("--drop", nargs="+", type=_share, metavar="SHARE", help=what)
    _add_count(command, "--budget", f"in sparse attention, how many earlier tokens each token sees (default: {BUDGET})")
    what = f"lengths of a sequence; in bof4, rows of input (default: by the suite, {TRAINING_TOKENS} for training)"
    _add_count(command, "--tokens", what, nargs="+")
    _add_count(command, "--layers", f"the model's layers (default: {by_device(BENCH_LAYERS)}; all for SmolLM2's shape)")
    _add_count(command, "--batch", f"sequences in a batch (default: for training, {by_device(BENCH_BATCH)}; else one)")
    _add_count(command, "--repeats", f"the least number of timed rounds (default: {by_device(BENCH_ROUNDS)})")
    command.add_argument("--out", type=Path, metavar="FILE", help="write the results here as JSON, after every round")
    _add_device(command)


def _add_report(commands: Any) -> None:
    command = _command(
        commands,
        "report",
        "print the results that bench or compare saved",
        "Prints a file that `centrifuge bench --out` or `centrifuge compare --out` wrote.",
        "centrifuge report results.json --plot results.png",
    )
    command.add_argument("file", type=Path, help="the JSON file")
    command.add_argument("--plot", type=Path, metavar="IMAGE", help="also draw a benchmark, as .png, .svg or .pdf")


def _parser() -> Parser:
    parser = Parser(prog="centrifuge", description=_DESCRIPTION, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--version", action="version", version=f"centrifuge {centrifuge.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, title="commands")
    training = _add_estimate, _add_run, _add_demo, _add_score
    inference = _add_quantize, _add_export, _add_serve, _add_compare
    for add in (*training, *inference, _add_doctor, _add_bench, _add_report):
        add(commands)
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
