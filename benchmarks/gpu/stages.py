"""The stages of `make gpu-check`, and their cases. A function whose name ends in `_job` runs in a worker."""

import contextlib
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jobs as headline_jobs
import pytest
import torch
import triton
from torch._inductor import config as inductor_config
from triton.runtime.errors import OutOfResources

from centrifuge.cli._bench.harness import Results
from centrifuge.cli._bench.harness import gpu_jobs as kernels
from gpu import assembly
from gpu.pool import Failure, Job, Skipped
from gpu.run import Run, Stage

KERNELS = "train --drop 0.5", "prefill --tokens 32768", "bof4 --tokens 1", "train --drop 0.5 --batch 1"
_PYTEST = "-q", "--tb=short", "-p", "no:cacheprovider", "--no-header", "--disable-warnings"


def compile_job(device: torch.device, launch: Callable[[], object], settings: dict[str, Any] | None = None) -> None:
    """Fills Triton's cache on disk, which all processes share."""
    if device.type == "cpu":
        triton.runtime.driver.set_active(assembly.AbsentGPU(90))
    with kernels.with_settings(device, settings or {}), assembly.compiling_only() as compiled:
        launch()
    for kernel in compiled:
        if device.type == "cuda":
            with contextlib.suppress(*[OutOfResources] * (settings is not None)):  # tuning rules that value out
                kernel[1, 1, 1]  # loads it, for which Triton may compile a launcher in C
        if settings is None:
            print(json.dumps(assembly.describe(kernel)))


def _torch_compile_job(device: torch.device, case: str) -> None:
    """The block sizes that it picks are not kept, as other workers share the GPU and would disturb their timing."""
    with inductor_config.patch(autotune_local_cache=False):
        kernels.compile_suite(device, case)


def _compiling(run: Run, case: str) -> Job:
    return Job(f"torch.compile for {case}", partial(_torch_compile_job, run.device, case), 200)


def _compile(run: Run) -> None:
    launches = kernels.launches()
    names = ["train: head"] if run.is_rehearsal else launches
    jobs = [Job(name, build, 120) for name, build in kernels.builds(run.device).items()]
    if not run.is_rehearsal:  # layers compile alike, however many there are
        jobs += [_compiling(run, "compiled --layers 1"), _compiling(run, "tree")]
    jobs += [Job(name, partial(compile_job, run.device, launches[name]), 60) for name in names]
    list(run.jobs(jobs, "compile", aloud=False))


def _check_job(device: torch.device, number: int) -> None:
    if not kernels.passes_check(device, number):
        raise Failure


def _check(run: Run) -> None:
    for listing in list(run.jobs([Job("listing the checks", partial(kernels.check_names, run.device), 60)])):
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


def _tests(run: Run) -> None:
    selection = ("-k", "top_k_is_a_stable_sort and 3-40 or test_a_side_stream") if run.is_rehearsal else ("-m", "gpu")
    for listing in list(run.jobs([Job("collecting", partial(_collect_job, *selection), 60)], aloud=False)):
        tests, whole = listing.value
        jobs = [] if whole else [Job("collecting all files", partial(_test_job, "--collect-only", *selection), 60)]
        jobs += [] if run.is_rehearsal else [_compiling(run, "peers")]
        # Every file's first test, then every file's second, and so on, in case that time runs out.
        files = [test.partition("::")[0] for test in tests]
        turns = sorted(range(len(tests)), key=lambda i: i - files.index(files[i]))
        list(run.jobs([*jobs, *(Job(tests[i], partial(_test_job, tests[i]), 60) for i in turns)], aloud=False))


def _whole_job(device: torch.device, name: str, _: Path | None) -> Results:
    return kernels.show(headline_jobs.measure(name, device, rounds=1 if device.type == "cpu" else 3))


def _benchmarks(name: str, seconds: int, *cases: str, job: Any = kernels.bench) -> tuple[str, Stage]:
    def stage(run: Run) -> None:
        merged = None
        wanted = {case.split()[0]: case for case in cases}.values() if run.is_rehearsal else cases
        jobs = [Job(case, partial(job, run.device, case, run.table), _most(case)) for case in wanted]
        for outcome in run.jobs(jobs, "alone"):
            if merged is None:
                merged = outcome.value
            else:
                merged.rows += outcome.value.rows
                merged.notes = list(dict.fromkeys(merged.notes + outcome.value.notes))
            merged.write(run.folder / f"{name}.json")

    return name, Stage(seconds, stage)


def _most(case: str) -> int:
    usual = 90 if case in headline_jobs.JOBS else 40
    return {"exact": 400, "peers": 240, "compiled": 120, "compact": 120, "steps": 90}.get(case.split()[0], usual)


def _exact(run: Run) -> None:
    """The main result. Its worker compiles what it needs, and checks and times the kernels, with the GPU to itself."""
    _, timing = _benchmarks("exact", 0, "exact")
    timing.run(run)


def _ranks(run: Run) -> None:
    list(run.jobs(Job(name, partial(kernels.one_rank.run, name, run.device), 60) for name in kernels.one_rank.CASES))


def _profile(run: Run) -> None:
    jobs = [Job(case, partial(kernels.show_profile, run.device, case), 30) for case in KERNELS]
    list(run.jobs(jobs, "alone", aloud=False))


def _tune(run: Run) -> None:
    knobs, settings = kernels.knobs(run.device), {}
    if not run.is_rehearsal:
        launches = [(k.name, value, k.launch) for k in knobs if k.launch for value in (None, *k.values)]
        jobs = [
            Job(f"compiling {name} = {value}", partial(compile_job, run.device, launch, {name: value}), 30)
            for name, value, launch in launches
        ]
        list(run.jobs(jobs, aloud=False, share=0.5))
    for knob in knobs:
        trials = {f"{knob.name} at {value}": value for value in knob.values}
        jobs = [Job(key, partial(kernels.trial, run.device, knob, x, settings), 20) for key, x in trials.items()]
        ratios = {trials[outcome.job.name]: outcome.value for outcome in run.jobs(jobs, "alone", aloud=False)}
        if (best := knob.choose(knob, ratios)) is not None:
            settings[knob.name] = best
        found = ", ".join(f"{value}: {ratio:.2f}" for value, ratio in ratios.items())
        run.say(f"{knob.name}: {'as it was' if best is None else best} ({found})")
        run.table = kernels.write_table(run.folder / "tuned", run.device, settings)


STAGES = dict(
    [
        ("exact", Stage(90, _exact, may_overrun=True)),
        ("compile", Stage(50, _compile)),
        ("doctor", Stage(25, _check)),
        _benchmarks("steps", 30, "steps --tokens 7168"),
        ("ranks", Stage(15, _ranks)),
        _benchmarks("compiled", 20, "compiled", "tree"),
        _benchmarks("kernels", 20, *KERNELS),
        _benchmarks("headline", 30, *headline_jobs.JOBS, job=_whole_job),
        ("profile", Stage(10, _profile)),
        ("tests", Stage(45, _tests)),
        ("tune", Stage(30, _tune)),
        _benchmarks("train", 10, "train", "train --drop 0.5 --batch 1"),
        _benchmarks("compact", 10, "compact", "hybrid --tokens 14336"),
        _benchmarks(
            "prefill",
            20,
            "prefill --tokens 131072",
            "decode --tokens 131072",
            "first-token",
            "next-token",
            *kernels.lengths("prefill")[:-1],
        ),
        _benchmarks("bof4", 10, *kernels.lengths("bof4"), *kernels.lengths("experts")),
        _benchmarks("host", 10, "host"),
        _benchmarks("attention", 5, *kernels.lengths("attention")),
        _benchmarks("peers", 10, "peers"),
        _benchmarks("generate", 10, "generate", "quantize"),
        _benchmarks("stacks", 10, "checkpointing", "recomputation", "memory"),
    ]
)
