"""The build of the CPU library, and its indexing."""

import ctypes
import os
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from centrifuge._runtime import backends, native
from centrifuge._training.ops import spans_cpu, spans_reference
from centrifuge._training.ops.visibility import Spans
from centrifuge.ops import filtered_attention


@pytest.fixture
def sources(tmp_path, monkeypatch):
    """An empty cache, and a source that builds at once."""
    (tmp_path / "answer.cpp").write_text('extern "C" int answer() { return 42; }')
    monkeypatch.setattr(native, "SOURCES", tmp_path)
    monkeypatch.setenv("CENTRIFUGE_CACHE", str(tmp_path / "a cache"))
    native.load.cache_clear()
    yield tmp_path
    native.load.cache_clear()
    backends._warn_of_reference.cache_clear()


def test_builds_once_for_each_source(sources, spy):
    first = native.build()
    runs = spy(subprocess, "run")
    assert native.build() == first
    assert [call[0][-1] for call in runs] == ["--version"]
    (sources / "new.h").write_text("// changed")
    assert native.build() != first


def test_concurrent_builds(sources):
    with ThreadPoolExecutor(4) as pool:
        (path,) = set(pool.map(lambda _: native.build(), range(4)))
    assert ctypes.CDLL(str(path)).answer() == 42


def test_a_killed_build_blocks_nobody(sources, monkeypatch):
    compiler, started = sources / "compiler", sources / "started"
    compiler.write_text(
        f'#!/bin/sh\nif [ "$1" != --version ] && [ ! -e {started} ]; then\n'
        f'  for out; do :; done; echo partial > "$out"; touch {started}; exec sleep 60\nfi\n'
        f'exec {shutil.which("c++")} "$@"\n'
    )
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    if (child := os.fork()) == 0:
        try:
            os.setpgid(0, 0)
            native.build()
        finally:
            os._exit(1)
    for _ in range(600):
        if started.exists():
            break
        time.sleep(0.05)
    os.killpg(child, signal.SIGKILL)
    os.waitpid(child, 0)
    assert started.exists()
    assert native.load().answer() == 42


@pytest.mark.parametrize("fault", ["no compiler", "bad source"])
def test_without_a_library_auto_warns_once_and_cpu_raises(sources, monkeypatch, spy, fault):
    if fault == "no compiler":
        monkeypatch.setenv("CXX", "no-such-compiler")
    else:
        (sources / "answer.cpp").write_text("not C++")
    q, keep = torch.randn(1, 1, 4, 8), torch.ones(1, 4, dtype=torch.bool)
    plain = spy(spans_reference, "forward")
    with pytest.warns(UserWarning, match=r"(?s)slow reference path.*CXX") as caught:
        assert torch.equal(*(filtered_attention(q, q, q, keep) for _ in range(2)))
    assert (len(caught), len(plain)) == (1, 2)
    with pytest.raises(RuntimeError, match=r"(?s)backend='cpu' cannot run.*install g\+\+"):
        filtered_attention(q, q, q, keep, backend="cpu")


def test_keys_past_two_to_the_31_elements():
    """Only the last rows are touched, so the rest takes no memory."""
    keys, dim = 2**31 // 64 + 8, 64
    k = torch.empty(1, keys, dim)
    k[0, -4:] = torch.randn(4, dim)
    q, dout = torch.randn(2, 3, 1, dim)
    spans = torch.tensor([[0], [0], [keys - 4], [keys]], dtype=torch.int32).repeat(1, 3)
    out, lse, dq, dkv = torch.empty_like(q), torch.empty(3, 1), torch.empty_like(q), torch.zeros(2, 3, dim)
    ends = torch.full((keys,), 3, dtype=torch.int32)
    problem = spans_cpu._problem(q, k, k, out, lse, Spans(spans[2:], ends))
    spans_cpu._launch("forward", problem, 0.1, None, threads=1)
    problem.splits, problem.kept = 1, 3
    problem.bounds, problem.dout, problem.dq, problem.dk, problem.dv = (x.data_ptr() for x in (spans, dout, dq, *dkv))
    spans_cpu._launch("backward", problem, 0.1, None, threads=1)
    want = (q.requires_grad_() @ k[0, -4:].T * 0.1).softmax(-1) @ k[0, -4:]
    torch.testing.assert_close((out, dq), (want, *torch.autograd.grad(want, q, dout)))
    assert not dkv.any()  # those keys were dropped ones
