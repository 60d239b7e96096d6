"""Runs cases in worker processes. A worker that fails, dies or hangs is replaced, so that costs one case."""

import contextlib
import faulthandler
import gc
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any
from unittest import mock

PASSED, SKIPPED, FAILED, HUNG, LEFT_OUT = "passed", "skipped", "failed", "out of time", "not started"


@dataclass(frozen=True)
class Job:
    name: str
    call: Callable[[], Any]  # which can be pickled, as its result can
    seconds: float


@dataclass(frozen=True)
class Outcome:
    job: Job
    verdict: str
    value: Any = None
    output: str = ""
    seconds: float = 0


class Failure(Exception):
    """Of a case that has printed all there is to say."""


class Skipped(Exception):
    """By a case that has printed why it cannot run here."""


def _work(pipe: Connection, log: str, prepare: Callable[[], object]) -> None:
    os.setsid()  # so that its compilers end with it
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(output, stream.fileno())
        stream.reconfigure(line_buffering=True)
    faulthandler.enable()
    prepare()
    gc.freeze()  # or each collection would walk all that was imported
    with contextlib.suppress(EOFError):
        pipe.send(None)
        while True:
            faulthandler.register(signal.SIGUSR1)
            call = pipe.recv()
            try:
                answer = PASSED, call()
            except Skipped:
                answer = SKIPPED, None
            except BaseException as error:
                answer = FAILED, None
                if not isinstance(error, Failure):
                    traceback.print_exc()
            gc.collect()
            if torch := sys.modules.get("torch"):
                with contextlib.suppress(RuntimeError):  # as after a kernel's fault, which the case has reported
                    torch.cuda.empty_cache()
            pipe.send(answer)


class _Worker:
    def __init__(self, environment: dict[str, str], prepare: Callable[[], object]) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self.log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_work, args=(theirs, self.log.name, prepare))
        with mock.patch.dict(os.environ, environment):  # libraries read it as they are imported
            self.process.start()
        theirs.close()
        self.is_ready, self.job, self.since = False, None, 0.0

    def give(self, job: Job) -> None:
        self.job, self.since = job, time.monotonic()
        self.pipe.send(job.call)

    def finish(self, job: Job, verdict: str, value: Any = None) -> Outcome:
        seconds, self.job = time.monotonic() - self.since if self.job else 0, None
        return Outcome(job, verdict, value, self.log.read().decode(errors="replace"), seconds)

    def show_where_it_hangs(self) -> None:
        os.kill(self.process.pid, signal.SIGUSR1)
        time.sleep(0.1)

    def stop(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join(5)
        self.log.close()


class Pool:
    """Each worker gets `environment` and calls `prepare` first. That time counts against no case."""

    def __init__(self, size: int, environment: dict[str, str], prepare: Callable[[], object]) -> None:
        self._start = environment, prepare
        self._workers = [_Worker(*self._start) for _ in range(size)]

    def close(self) -> None:
        while self._workers:
            self._workers.pop().stop()

    def run(self, jobs: Iterable[Job], deadline: float) -> Iterator[Outcome]:
        """Starts the jobs in order, and yields each one's outcome as it ends."""
        waiting = deque(jobs)
        while True:
            if time.monotonic() >= deadline:
                while waiting:
                    yield Outcome(waiting.popleft(), LEFT_OUT)
            for worker in self._workers:
                if waiting and worker.is_ready and worker.job is None:
                    with contextlib.suppress(BrokenPipeError):  # its death shows below
                        worker.give(waiting.popleft())
            if not waiting and not any(worker.job for worker in self._workers):
                return
            answered = wait([worker.pipe for worker in self._workers], timeout=0.2)
            for i, worker in enumerate(self._workers):
                verdict, value = None, None
                if worker.pipe in answered:
                    try:
                        verdict, value = worker.pipe.recv() or (None, None)
                        worker.is_ready = True
                    except (EOFError, ConnectionError):
                        verdict = FAILED
                elif worker.job and time.monotonic() > min(deadline, worker.since + worker.job.seconds):
                    worker.show_where_it_hangs()
                    verdict = HUNG
                # A worker that cannot start takes a case with it, so that the cause is told and the run ends.
                if verdict and (job := worker.job or (waiting and not worker.is_ready and waiting.popleft())):
                    yield worker.finish(job, verdict, value)
                if verdict not in (None, PASSED, SKIPPED):  # a kernel's fault spoils all that its process does later
                    worker.stop()
                    self._workers[i] = _Worker(*self._start)
