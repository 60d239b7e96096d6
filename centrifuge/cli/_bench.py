"""`centrifuge bench`: alternates the candidates in one process, and compares them round by round."""

from __future__ import annotations

import argparse
import dataclasses
import datetime
import gc
import time
from collections import defaultdict
from collections.abc import Iterator

import torch
from tqdm import tqdm

from centrifuge.cli import _measure, _report, _suites
from centrifuge.cli._errors import UsageError
from centrifuge.cli._results import Results, Row
from centrifuge.cli._suites import Case

_LENGTHS = {"train": (4096,), "attention": (4096, 512, 1024, 2048, 8192, 16384)}
_DROPS = {"train": (0.5, 0.0, 0.25, 0.75), "attention": (0.5, 0.25, 0.75)}
_CPU_WARM_UP_TOKENS = 128  # a full-size round can take a CPU a quarter of an hour
_LEAST_SECONDS, _MOST_ROUNDS = 3.0, 15  # quick cases get more rounds

Samples = dict[tuple[str, float | None], list[float]]


def _default_size(device: torch.device) -> tuple[int, int]:
    """The batch and the layers."""
    return (1, 4) if device.type == "cpu" else (4, _suites.LAYERS)


def _rounds(suite: str, case: Case, repeats: int) -> Iterator[Samples]:
    """Yields all samples so far after each round."""
    build, on_cpu = getattr(_suites, suite), case.device.type == "cpu"
    torch.manual_seed(0)
    candidates = build(dataclasses.replace(case, tokens=min(case.tokens, _CPU_WARM_UP_TOKENS)) if on_cpu else case)
    for candidate in candidates.values():
        candidate()
    if on_cpu:
        candidates = build(case)
    samples: Samples = defaultdict(list)
    order, start = list(candidates), time.perf_counter()
    with tqdm(total=repeats * len(order), desc=f"{suite}, {case.tokens} tokens", leave=False) as progress:
        for done in range(max(repeats, _MOST_ROUNDS)):
            if done >= repeats and time.perf_counter() - start > _LEAST_SECONDS:
                break
            for drop in order:
                for metric, value in candidates[drop]().items():
                    samples[metric, drop].append(value)
                progress.update(done < repeats)
            order.reverse()
            yield samples


def _rows(suite: str, case: Case, samples: Samples) -> Iterator[Row]:
    batch, layers = _default_size(case.device)
    settings = {"dtype": str(case.dtype).removeprefix("torch."), "batch": case.batch, "tokens": case.tokens}
    standard = (case.dtype, case.batch, case.tokens) == (torch.bfloat16, batch, 4096)
    if suite == "train":
        settings["layers"], standard = case.layers, standard and case.layers == layers
    for (metric, drop), values in samples.items():
        if drop is not None:
            target = _suites.TARGETS.get((case.device.type, suite, metric, drop)) if standard else None
            unit = "bytes" if metric == "peak memory" else "seconds"
            yield Row(
                suite,
                settings | {"drop": drop},
                metric,
                unit,
                values[:],
                "stock SDPA",
                samples[metric, None][:],
                target,
            )


def run(options: argparse.Namespace) -> int:
    device = _measure.pick_device(options.device)
    if options.layers and "train" not in options.suite:
        raise UsageError("--layers applies to the train suite alone")
    if options.tokens and min(options.tokens) < 2:
        raise UsageError("--tokens must be at least 2, so that there is a token to predict")
    if options.out:
        if options.out.is_dir():
            raise UsageError(f"--out needs a file's name, and {options.out} is a folder")
        options.out.parent.mkdir(parents=True, exist_ok=True)
    notes = ["glibc keeps freed memory, for all candidates alike"] if _measure.keep_freed_memory() else []
    created = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    results = Results(created, _measure.hardware(device), _measure.versions(), notes, [])
    batch, layers = _default_size(device)
    repeats = options.repeats or (3 if device.type == "cpu" else 7)
    for suite in options.suite:
        drops = tuple(options.drop or _DROPS[suite])
        for tokens in options.tokens or _LENGTHS[suite]:
            case = Case(
                device, getattr(torch, options.dtype), options.batch or batch, tokens, options.layers or layers, drops
            )
            finished = len(results.rows)
            for samples in _rounds(suite, case, repeats):
                results.rows[finished:] = _rows(suite, case, samples)
                if options.out:
                    results.write(options.out)
            gc.collect()
    print(_report.text(results))
    return 0
