"""`centrifuge bench`: alternates the candidates in one process, and compares them round by round."""

import argparse
import dataclasses
import gc
import sys
import time
from collections import defaultdict
from collections.abc import Iterator

import torch
from tqdm import tqdm

from centrifuge.cli import _report
from centrifuge.cli._bench.compact_suite import GROUP
from centrifuge.cli._bench.host_suite import CALL, LAUNCHES
from centrifuge.cli._bench.suites import ONE_SEQUENCE_TARGETS, SUITES, TARGETS
from centrifuge.cli._bench.trainer_cases import WORK
from centrifuge.cli._shared import machine, writing
from centrifuge.cli._shared.cases import FILTERED, Candidate, Case, Skip
from centrifuge.cli._shared.errors import UsageError
from centrifuge.cli._shared.results import Results, Row

_CPU_WARM_UP_TOKENS = 128  # a full-size round can take a CPU a quarter of an hour
_LEAST_SECONDS, _MOST_ROUNDS = 3.0, 15  # quick cases get more rounds

_TIMES = "backward", "step", "attention", "first token", "product", "token", "quantizing", CALL

Samples = dict[tuple[Candidate, str], list[float]]


def _usual_dtype(device: torch.device) -> torch.dtype:
    """The dtype to time. Without AVX-512, PyTorch's 16-bit GEMMs fall back to plain loops, and one step can take an
    hour.
    """
    fast = device.type != "cpu" or torch.backends.cpu.get_cpu_capability() == "AVX512"
    return torch.bfloat16 if fast else torch.float32


def _standard(name: str, device: torch.device) -> Case:
    """The case for which the targets hold, in bf16 and in the usual dtype."""
    on_gpu, suite = device.type != "cpu", SUITES[name]
    layers = suite.layers[on_gpu] if suite.layers else 0
    return Case(
        device,
        suite.dtype or (None if on_gpu else suite.cpu_dtype) or _usual_dtype(device),
        suite.gpu_batch if on_gpu else suite.cpu_batch,
        suite.lengths[0],
        layers,
        suite.drops,
    )


def _warmed_up(name: str, case: Case, skip: Skip) -> list[Candidate]:
    suite = SUITES[name]
    torch.manual_seed(0)
    small = case.device.type == "cpu" and not suite.compiles
    warm_up = dataclasses.replace(case, tokens=min(case.tokens, _CPU_WARM_UP_TOKENS)) if small else case
    candidates = list(suite.build(warm_up, skip))
    for candidate in candidates:
        candidate.run()
    return list(suite.build(case, skip)) if small else candidates


def _rounds(name: str, case: Case, repeats: int, skip: Skip) -> Iterator[Samples]:
    """Yields all samples so far after each round."""
    samples: Samples = defaultdict(list)
    order, start = _warmed_up(name, case, skip), time.perf_counter()
    with tqdm(total=repeats * len(order), desc=f"{name}, {case.tokens} tokens", leave=False) as progress:
        for done in range(max(repeats, _MOST_ROUNDS)):
            if done >= repeats and time.perf_counter() - start > _LEAST_SECONDS:
                break
            for candidate in order:
                for metric, value in candidate.run().items():
                    samples[candidate, metric].append(value)
                progress.update(done < repeats)
            order.reverse()
            yield samples


def _rows(name: str, case: Case, samples: Samples) -> Iterator[Row]:
    suite = SUITES[name]
    usual = dataclasses.replace(_standard(name, case.device), drops=case.drops)
    if not case.drops:  # inference has targets at several lengths
        usual = dataclasses.replace(usual, tokens=case.tokens)
    targets = TARGETS
    if case.drops and case.batch == 1 < usual.batch:
        usual, targets = dataclasses.replace(usual, batch=1), ONE_SEQUENCE_TARGETS
    standard = case in (usual, dataclasses.replace(usual, dtype=torch.bfloat16))
    size = {"dtype": str(case.dtype).removeprefix("torch."), "batch": case.batch, "tokens": case.tokens}
    size |= {"layers": case.layers} if case.layers else {}
    for (ours, metric), values in samples.items():
        settings = size | ({} if ours.drop is None else {"drop": ours.drop})
        settings |= {"budget": case.budget} if suite.budgeted else {}
        settings |= {} if ours.name == FILTERED else {"candidate": ours.name}
        settings |= ours.work if metric in _TIMES else {}
        unit = "seconds" if metric in _TIMES else "count" if metric in (LAUNCHES, WORK) else "bytes"
        for theirs in ours.baselines:
            key = case.device.type, name, ours.name, theirs.name, metric, ours.drop or 0
            target = suite.target(name, case, ours.name, theirs.name) if suite.target else targets.get(key)
            target = target if standard else None
            yield Row(name, settings, metric, unit, values[:], theirs.name, samples[theirs, metric][:], target)


def cases(name: str, options: argparse.Namespace, device: torch.device) -> Iterator[Case]:
    suite, standard = SUITES[name], _standard(name, device)
    dtype = getattr(torch, options.dtype) if options.dtype else standard.dtype
    layers = standard.layers and (options.layers or standard.layers)
    drops = suite.drops and tuple(options.drop or suite.drops)
    budget = (suite.budgeted and options.budget) or standard.budget
    for tokens in options.tokens or suite.lengths + (() if device.type == "cpu" else suite.gpu_lengths):
        yield Case(device, dtype, options.batch or standard.batch, tokens, layers, drops, budget)


def measure(options: argparse.Namespace) -> Results:
    device = machine.pick_device(options.device)
    if options.layers and not any(SUITES[name].layers for name in options.suite):
        raise UsageError(f"--layers does not apply to the {options.suite[0]} suite")
    if options.drop and not any(SUITES[name].drops for name in options.suite):
        raise UsageError("--drop does not apply to the inference suites")
    if options.budget and not any(SUITES[name].budgeted for name in options.suite):
        raise UsageError("--budget applies to the suites of sparse attention alone")
    if options.tokens and min(options.tokens) < 2 and not all(SUITES[name].dtype for name in options.suite):
        raise UsageError("--tokens must be at least 2, so that there is a token to predict")
    if (options.tokens or options.batch) and set(options.suite) == {"quantize"}:
        raise UsageError("--tokens and --batch do not apply to the quantize suite")
    if {"compact", "exact"} & set(options.suite) and (options.batch or 0) % GROUP:
        raise UsageError(f"This suite has groups of {GROUP} sequences; --batch must be a multiple of that")
    if options.out:
        writing.prepare(options.out)
    notes = ["glibc keeps freed memory, for all candidates alike"] if machine.keep_freed_memory() else []
    dtype = getattr(torch, options.dtype) if options.dtype else None
    if dtype and dtype.itemsize < _usual_dtype(device).itemsize and set(options.suite) != {"prefill"}:
        notes.append("PyTorch's 16-bit GEMMs can be 100 times slower without AVX-512; for timings, use --dtype float32")
        print(notes[-1], file=sys.stderr)
    results = Results.now(device, [], notes)

    def skip(note: str) -> None:
        if note not in notes:
            notes.append(note)

    for name in options.suite:
        for case in cases(name, options, device):
            finished = len(results.rows)
            for samples in _rounds(name, case, options.repeats or SUITES[name].rounds[device.type != "cpu"], skip):
                results.rows[finished:] = _rows(name, case, samples)
                if options.out:
                    results.write(options.out)
            samples.clear()  # its keys hold the models
            gc.collect()
    return results


def run(options: argparse.Namespace) -> int:
    print(_report.text(measure(options)))
    return 0
