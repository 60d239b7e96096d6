"""What the workers of `make gpu-check` run. On a CPU they rehearse, at tiny sizes."""

import json
import shutil
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from centrifuge._bof4 import on_cuda, products
from centrifuge._runtime import native
from centrifuge._runtime.proofs import timings
from centrifuge.cli import _report
from centrifuge.cli._bench import bof4_suites, prefill_suites
from centrifuge.cli._bench import command as bench_command
from centrifuge.cli._bench.gpu import one_rank, profile, variants
from centrifuge.cli._bench.gpu.tune import knobs, trial
from centrifuge.cli._bench.gpu.variants import of_the_benchmarks as launches
from centrifuge.cli._bench.suites import SUITES
from centrifuge.cli._doctor import command as doctor
from centrifuge.cli._main import _parser
from centrifuge.cli._shared import cases, writing
from centrifuge.cli._shared.results import Results
from centrifuge.kernels import _tuning

__all__ = ["knobs", "launches", "one_rank", "trial"]


def shrink_for_rehearsal() -> None:
    warnings.filterwarnings("ignore", "Centrifuge expects no gain")
    tiny = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    for shape in (cases.TINYLLAMA, cases.SMOLLM2, cases.SMOLLM2_360M):
        shape.update(tiny, vocab_size=64 * shape["num_hidden_layers"])
    bof4_suites.SHAPE, prefill_suites.HEADS, bench_command._LEAST_SECONDS = (32, 64), (2, 1, 16), 0
    bof4_suites.EXPERTS, bof4_suites.HIDDEN, bof4_suites.INNER = 16, 64, 32


def never_time_kernels() -> None:
    """For a worker that shares the GPU. Its times would be noise, and the user's cache would keep them."""
    vars(timings)["fastest_first"] = lambda backends, *_: backends


def builds(device: torch.device) -> dict[str, Callable[[], object]]:
    """The C++ and CUDA libraries, by name."""
    found: dict[str, Callable[[], object]] = {"the CPU's kernels": native.build}
    if device.type == "cuda" and shutil.which("nvcc"):
        found["the CUDA kernel"] = partial(on_cuda.build, torch.cuda.get_device_capability())
    return found


def with_settings(device: torch.device, settings: dict[str, Any]) -> AbstractContextManager[Any]:
    """Launches on the meta device then take this device's tuning table, and these settings."""
    return _tuning.trying(variants.META, _tuning.table(device) | settings)


def check_names(device: torch.device) -> list[str]:
    return [f"{check.name}, {check.dtype}, {check.backend}, {check.details}" for check in doctor.checks(device)]


def passes_check(device: torch.device, number: int) -> bool:
    return bool(list(doctor.checks(device))[number].run())


def lengths(suite: str) -> list[str]:
    """The suite's cases, as arguments of `centrifuge bench --suite`."""
    return [f"{suite} --tokens {n}" for n in SUITES[suite].lengths + SUITES[suite].gpu_lengths]


def _options(device: torch.device, arguments: str) -> Any:
    words = ["bench", "--device", device.type, "--suite", *arguments.split()]
    if device.type == "cpu":
        suite = SUITES[words[4]]
        layers = "2" if words[4] == "hybrid" else "1"
        words += ["--repeats", "1"] + ["--layers", layers] * bool(suite.layers) + ["--budget", "8"] * suite.budgeted
        tokens = {"experts": 1, "bof4": 1, "generate": 2}.get(words[4], 400 if suite.budgeted else 32)
        words += [] if words[4] == "quantize" else ["--tokens", str(tokens)]
    return _parser().parse_args(words)


def compile_suite(device: torch.device, arguments: str) -> None:
    """Runs a suite's candidates once. `torch.compile` takes a minute or more, and keeps what it made on disk."""
    options = _options(device, arguments)
    suite = options.suite[0]
    bench_command._warmed_up(suite, next(bench_command.cases(suite, options, device)), print)


def show(results: Results) -> Results:
    for row in results.rows:
        print(*filter(None, _report.line(row)), sep=" | ")
    for note in results.notes:
        print(note)
    return results


def bench(device: torch.device, arguments: str, table: Path | None) -> Results:
    products._checked.clear()  # its launches were settled under another table
    with _tuning.trying(device, _tuning.read(table)[1] if table else {}):
        results = bench_command.measure(_options(device, arguments))
    results.notes += ["with the tuning table of this run"] * bool(table)
    return show(results)


def show_profile(device: torch.device, arguments: str) -> None:
    options = _options(device, arguments)
    profile.show(options.suite[0], next(bench_command.cases(options.suite[0], options, device)))


def write_table(folder: Path, device: torch.device, settings: dict[str, Any]) -> Path:
    name = _tuning.device_name(device)
    table = {"format": _tuning.FORMAT, "version": _tuning.VERSION, "device": name}
    with writing.replacing(path := folder / _tuning.shipped_path(name).name) as partial_file:
        partial_file.write_text(json.dumps(table | {"settings": _tuning.table(device) | settings}, indent=1))
    return path
