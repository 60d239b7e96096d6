"""The stages of `make gpu-check`, and their cases. A function whose name ends in `_job` runs in a worker."""

import contextlib
import json
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pytest
import torch
import triton
from triton.runtime.errors import OutOfResources

from centrifuge._bof4 import on_cuda, products
from centrifuge._runtime import native
from centrifuge.cli import _doctor, _report
from centrifuge.cli._bench import command as bench_command
from centrifuge.cli._bench.results import Results
from centrifuge.cli._bench.suites import COMPILED, SUITES
from centrifuge.cli._main import _parser
from centrifuge.cli._shared import writing
from centrifuge.kernels import _tuning
from gpu import assembly, profile, tune, variants
from gpu.pool import Failure, Job, Skipped
from gpu.run import Run, Stage

HEADLINE = "train --drop 0.5", "prefill --tokens 32768", "bof4 --tokens 1", "train --drop 0.5 --batch 1"
_PYTEST = "-q", "--tb=short", "-p", "no:cacheprovider", "--no-header", "--disable-warnings"


def compile_job(device: torch.device, launch: Callable[[], object], settings: dict[str, Any] | None = None) -> None:
    """Fills Triton's cache on disk, which all processes share."""
    if device.type == "cpu":
        triton.runtime.driver.set_active(assembly.AbsentGPU(90))
    with _tuning.trying(variants.META, _tuning.table(device) | (settings or {})), assembly.compiling_only() as kernels:
        launch()
    for kernel in kernels:
        if device.type == "cuda":
            with contextlib.suppress(*[OutOfResources] * (settings is not None)):  # tuning rules that value out
                kernel[1, 1, 1]  # loads it, for which Triton may compile a launcher in C
        if settings is None:
            print(json.dumps(assembly.describe(kernel)))


def _compile(run: Run) -> None:
    launches = variants.of_the_benchmarks()
    names = ["train: head"] if run.is_rehearsal else launches
    jobs = [Job("the CPU's kernels", native.build, 120)]
    if not run.is_rehearsal and shutil.which("nvcc"):
        jobs.append(Job("the CUDA kernel", partial(on_cuda.build, torch.cuda.get_device_capability()), 120))
    jobs += [Job(name, partial(compile_job, run.device, launches[name]), 60) for name in names]
    list(run.jobs(jobs, "compile", aloud=False))


def _checks_job(device: torch.device) -> list[str]:
    return [f"{check.op}, {check.dtype}, {check.backend}" for check in _doctor.checks(device)]


def _check_job(device: torch.device, number: int) -> None:
    if not list(_doctor.checks(device))[number].run():
        raise Failure


def _check(run: Run) -> None:
    for listing in list(run.jobs([Job("listing the checks", partial(_checks_job, run.device), 60)])):
        jobs = [Job(name, partial(_check_job, run.device, i), 60) for i, name in enumerate(listing.value)]
        list(run.jobs(jobs[::6] if run.is_rehearsal else jobs))


class _Watcher:
    """A plugin of pytest."""

    def __init__(self) -> None:
        self.tests, self.skipped = list[str](), False

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.tests += [item.nodeid for item in session.items]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.skipped |= report.skipped


def _collect_job(*selection: str) -> tuple[list[str], bool]:
    status = pytest.main([*_PYTEST, "-qq", "--collect-only", *selection], plugins=[watcher := _Watcher()])
    return watcher.tests, not status


def _test_job(*selection: str) -> None:
    if pytest.main([*_PYTEST, "-rs", *selection], plugins=[watcher := _Watcher()]):
        raise Failure
    if watcher.skipped:
        raise Skipped


def _case(device: torch.device, arguments: str) -> Any:
    """The options of `centrifuge bench`."""
    words = ["bench", "--device", device.type, "--suite", *arguments.split()]
    if device.type == "cpu":
        suite = SUITES[words[4]]
        words += ["--repeats", "1"] + ["--layers", "1"] * bool(suite.layers) + ["--budget", "8"] * suite.budgeted
        words += {
            "quantize": [],
            "experts": ["--tokens", "1"],
            "bof4": ["--tokens", "1"],
            "generate": ["--tokens", "2"],
        }.get(words[4], ["--tokens", "400" if suite.budgeted else "32"])
    return _parser().parse_args(words)


def _peer_job(device: torch.device) -> None:
    """`torch.compile` takes a minute or more, and keeps what it made on disk."""
    case = bench_command._standard("peers", device)
    next(each for each in SUITES["peers"].build(case, print) if each.name == COMPILED).run()


def _tests(run: Run) -> None:
    selection = ("-k", "top_k_is_a_stable_sort and 3-40 or test_a_side_stream") if run.is_rehearsal else ("-m", "gpu")
    for listing in list(run.jobs([Job("collecting", partial(_collect_job, *selection), 60)], aloud=False)):
        tests, whole = listing.value
        jobs = [] if whole else [Job("collecting all files", partial(_test_job, "--collect-only", *selection), 60)]
        jobs += [] if run.is_rehearsal else [Job("compiling the peer", partial(_peer_job, run.device), 200)]
        # Every file's first test, then every file's second, and so on, in case that time runs out.
        files = [test.partition("::")[0] for test in tests]
        turns = sorted(range(len(tests)), key=lambda i: i - files.index(files[i]))
        list(run.jobs([*jobs, *(Job(tests[i], partial(_test_job, tests[i]), 60) for i in turns)], aloud=False))


def _bench_job(device: torch.device, arguments: str, table: Path | None) -> Results:
    products._checked.clear()  # its launches were settled under another table
    with _tuning.trying(device, _tuning.read(table)[1] if table else {}):
        results = bench_command.measure(_case(device, arguments))
    results.notes += ["with the tuning table of this run"] * bool(table)
    for row in results.rows:
        print(*filter(None, _report.line(row)), sep=" | ")
    for note in results.notes:
        print(note)
    return results


def _benchmarks(name: str, seconds: int, *cases: str) -> tuple[str, Stage]:
    def stage(run: Run) -> None:
        merged = None
        wanted = {case.split()[0]: case for case in cases}.values() if run.is_rehearsal else cases
        jobs = [Job(case, partial(_bench_job, run.device, case, run.table), _most(case)) for case in wanted]
        for outcome in run.jobs(jobs, "alone"):
            if merged is None:
                merged = outcome.value
            else:
                merged.rows += outcome.value.rows
                merged.notes = list(dict.fromkeys(merged.notes + outcome.value.notes))
            merged.write(run.folder / f"{name}.json")

    return name, Stage(seconds, stage)


def _most(case: str) -> int:
    return {"peers": 240, "exact": 120, "compact": 120}.get(case, 40)


def _lengths(suite: str) -> Iterator[str]:
    return (f"{suite} --tokens {n}" for n in SUITES[suite].lengths + SUITES[suite].gpu_lengths)


def _profile_job(device: torch.device, arguments: str) -> None:
    options = _case(device, arguments)
    profile.show(options.suite[0], next(bench_command.cases(options.suite[0], options, device)))


def _profile(run: Run) -> None:
    jobs = [Job(case, partial(_profile_job, run.device, case), 30) for case in HEADLINE]
    list(run.jobs(jobs, "alone", aloud=False))


def _tune(run: Run) -> None:
    knobs, settings = tune.knobs(run.device), {}
    if not run.is_rehearsal:
        launches = [(k.name, value, k.launch) for k in knobs if k.launch for value in (None, *k.values)]
        jobs = [
            Job(f"compiling {name} = {value}", partial(compile_job, run.device, launch, {name: value}), 30)
            for name, value, launch in launches
        ]
        list(run.jobs(jobs, aloud=False, share=0.5))
    name = _tuning.device_name(run.device)
    path = run.folder / "tuned" / _tuning.shipped_path(name).name
    for knob in knobs:
        trials = {f"{knob.name} at {value}": value for value in knob.values}
        jobs = [Job(key, partial(tune.trial, run.device, knob, x, settings), 20) for key, x in trials.items()]
        ratios = {trials[outcome.job.name]: outcome.value for outcome in run.jobs(jobs, "alone", aloud=False)}
        if (best := knob.choose(knob, ratios)) is not None:
            settings[knob.name] = best
        found = ", ".join(f"{value}: {ratio:.2f}" for value, ratio in ratios.items())
        run.say(f"{knob.name}: {'as it was' if best is None else best} ({found})")
        table = {"format": _tuning.FORMAT, "version": _tuning.VERSION, "device": name}
        with writing.replacing(path) as partial_file:
            partial_file.write_text(json.dumps(table | {"settings": _tuning.table(run.device) | settings}, indent=1))
        run.table = path


STAGES = dict(
    [
        ("compile", Stage(55, _compile)),
        ("doctor", Stage(30, _check)),
        _benchmarks("exact", 45, "exact", "tree"),
        _benchmarks("headline", 30, *HEADLINE),
        ("profile", Stage(15, _profile)),
        ("tests", Stage(75, _tests)),
        ("tune", Stage(50, _tune)),
        _benchmarks("train", 20, "train", "train --drop 0.5 --batch 1"),
        _benchmarks("compact", 20, "compact"),
        _benchmarks(
            "prefill",
            30,
            "prefill --tokens 131072",
            "decode --tokens 131072",
            "first-token",
            "next-token",
            *list(_lengths("prefill"))[:-1],
        ),
        _benchmarks("bof4", 15, *_lengths("bof4"), *_lengths("experts")),
        _benchmarks("host", 10, "host"),
        _benchmarks("attention", 5, *_lengths("attention")),
        _benchmarks("peers", 20, "peers"),
        _benchmarks("generate", 15, "generate", "quantize"),
        _benchmarks("stacks", 25, "checkpointing", "memory", "lora", "hybrid"),
    ]
)
