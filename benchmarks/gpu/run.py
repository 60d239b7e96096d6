"""One run of `make gpu-check`: its clock, its workers and its files."""

import functools
import importlib
import os
import tarfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from tqdm import tqdm

from centrifuge.cli._bench import harness
from gpu.pool import FAILED, HUNG, PASSED, SKIPPED, Job, Outcome, Pool

ARCHIVE = "all.tar.gz"
_WORKER_BYTES = 4 * 2**30  # of a GPU's memory, so that idle workers leave the benchmarks room


class Stage(NamedTuple):
    seconds: int  # its share of the budget, to which comes what the stages before it have left
    run: Callable[["Run"], None]
    may_overrun: bool = False  # it gets all the time that it needs, and the later stages share the rest


def deadlines(stages: list[Stage], end: float) -> Iterator[float]:
    """Each stage's, when it is about to start."""
    start = time.monotonic()
    total = sum(stage.seconds for stage in stages)
    done = 0
    for stage in stages:
        done += stage.seconds
        yield end if stage.may_overrun else start + (end - start) * done / total
        if stage.may_overrun:
            start = time.monotonic()
            total -= done
            done = 0


def _prepare(rehearsal: bool, is_alone: bool) -> None:
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a worker that is killed would leave behind
    importlib.import_module("gpu.stages")
    importlib.import_module("transformers.models.llama.modeling_llama")
    if not is_alone:
        harness.gpu_jobs.never_time_kernels()
    if rehearsal:
        harness.gpu_jobs.shrink_for_rehearsal()


class Run:
    """On a CPU it is a rehearsal, with Triton's kernels in the interpreter."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        self.folder, self.device, self.is_rehearsal = folder, device, device.type == "cpu"
        self.table: Path | None = None  # that the stage `tune` wrote
        self._pools: dict[str, Pool] = {}
        self._stage, self._deadline, self._verdicts = "", 0.0, Counter[str]()

    def _pool(self, kind: str) -> Pool:
        """Timings have a worker of their own, which no test has touched. In a rehearsal the compiler has one."""
        if self.is_rehearsal:
            kind = "compile" if kind == "compile" else "crowd"
            size, environment = 1 + (kind == "crowd"), {"TRITON_INTERPRET": str(int(kind == "crowd"))}
            environment["TORCHDYNAMO_DISABLE"] = "1"
        else:
            kind, room = "alone" if kind == "alone" else "crowd", torch.cuda.get_device_properties().total_memory
            size, environment = 1 if kind == "alone" else min(len(os.sched_getaffinity(0)), room // _WORKER_BYTES), {}
        if kind not in self._pools:
            prepare = functools.partial(_prepare, self.is_rehearsal, kind == "alone")
            self._pools[kind] = Pool(max(1, size), environment, prepare)
        return self._pools[kind]

    def say(self, text: str, aloud: bool = True) -> None:
        with (self.folder / f"{self._stage}.log").open("a", encoding="utf-8") as log:
            print(text, file=log)
        if aloud:
            print(text, flush=True)

    def jobs(self, jobs: Iterable[Job], kind: str = "crowd", aloud: bool = True, share: float = 1) -> Iterator[Outcome]:
        """Yields those that passed. With the kind "alone" they run one by one. They get `share` of the time left."""
        deadline = time.monotonic() + share * (self._deadline - time.monotonic())
        batches = [[job] for job in jobs] if kind == "alone" else [jobs]
        for outcome in (each for batch in batches for each in self._pool(kind).run(batch, deadline)):
            self._verdicts[outcome.verdict] += 1
            passed, lines = outcome.verdict == PASSED, outcome.output.splitlines()
            went_wrong = outcome.verdict in (FAILED, HUNG)
            self.say(f"-- {outcome.job.name}: {outcome.verdict} ({outcome.seconds:.1f} s)", went_wrong)
            if lines:
                self.say("\n".join(lines), aloud and passed)
            if passed:
                yield outcome
            elif went_wrong:
                print(*lines[-12:], sep="\n", flush=True)

    def _archive(self) -> None:
        files = sorted(path for path in self.folder.rglob("*") if path.is_file() and path.name != ARCHIVE)
        with harness.replacing(self.folder / ARCHIVE) as partial, tarfile.open(partial, "w:gz") as archive:
            for path in files:
                archive.add(path, path.relative_to(self.folder))

    def all(self, stages: dict[str, Stage], end: float) -> bool:
        """Whether every case passed."""
        self.folder.mkdir(parents=True, exist_ok=True)
        versions = ", ".join(f"{name} {version}" for name, version in harness.versions().items())
        summary, passed = [harness.describe(harness.hardware(self.device)), versions], True
        summary += ["This is a rehearsal at tiny sizes. Its figures mean nothing."] * self.is_rehearsal
        print(*summary, sep="\n", flush=True)
        if self.is_rehearsal:
            end += 10 * (end - time.monotonic())
        try:
            for kind in ("crowd", "alone", "compile"):  # all start side by side
                self._pool(kind)
            limits = deadlines([*stages.values()], end)
            for self._stage, stage in stages.items():
                self._deadline = next(limits)
                for suffix in ("log", "json"):  # or an earlier run's results would pass for this one's
                    (self.folder / f"{self._stage}.{suffix}").unlink(missing_ok=True)
                self._verdicts.clear()
                start = time.monotonic()
                stage.run(self)
                counts = ", ".join(f"{count} {verdict}" for verdict, count in self._verdicts.items())
                summary.append(f"== {self._stage}: {counts}, in {time.monotonic() - start:.0f} s")
                self.say(summary[-1])
                passed &= self._verdicts.keys() - {SKIPPED} == {PASSED}
                (self.folder / "summary.log").write_text("\n".join(summary) + "\n", encoding="utf-8")
                self._archive()
        finally:
            for pool in self._pools.values():
                pool.close()
        print("", *summary, f"All results are in {self.folder / ARCHIVE}.", sep="\n")
        if not passed:
            print("A stage that is named alone, as in STAGES=tests, has all of the time.")
        return passed
