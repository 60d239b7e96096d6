import dataclasses
import gc
import importlib.util
import inspect
import os
import runpy
import sys
from pathlib import Path

import pytest
import torch

os.environ["HF_HUB_OFFLINE"] = "1"  # on some CPUs, importing bitsandbytes would fetch a kernel
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"

from centrifuge._runtime import backends
from centrifuge._runtime.proofs import store, timings, verdicts
from centrifuge._training.ops.passes import Attention


def pytest_configure():
    """Halves the time of Triton's interpreter.

    It works out each sum's overflow for an assertion that is off, and sets its language up anew for each inner call.
    """
    if "TRITON_INTERPRET" not in os.environ or not importlib.util.find_spec("triton"):
        return
    from triton.runtime import interpreter

    builder, run, set_up = interpreter.interpreter_builder, interpreter.InterpretedFunction.run, interpreter._patch_lang
    if builder.options.sanitize_overflow:
        builder.options, modules = dataclasses.replace(builder.options, sanitize_overflow=False), set()
        interpreter.InterpretedFunction.run = lambda *args, **kwargs: modules.clear() or run(*args, **kwargs)
        interpreter._patch_lang = lambda fn: fn.__module__ in modules or modules.add(fn.__module__) or set_up(fn)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        for mark in item.iter_markers("rare"):
            given = getattr(getattr(item, "callspec", None), "params", {})
            if mark.kwargs["when"](**{name: given[name] for name in inspect.signature(mark.kwargs["when"]).parameters}):
                item.add_marker(pytest.mark.exhaustive)
    # One launch serves all tests on two ranks. At the head of a worker's queue, no other worker steals some.
    items.sort(key=lambda item: item.path.name != "test_distributed.py")
    gc.freeze()  # or each collection would walk through all of torch and transformers
    gc.set_threshold(50_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def trusted_kernels(tmp_path_factory):
    """A test must meet a wrong kernel, and not the one that would stand in for it. Nor should a spy see a check.

    Yields what that replaces.
    """
    real = [(verdicts, "_stored", verdicts._stored), (timings, "_stored", timings._stored)]
    folder = tmp_path_factory.mktemp("verdicts")
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(verdicts, "_stored", lambda *_: verdicts.Verdict(None, 0.0))
        patches.setattr(timings, "_stored", lambda names, *_: dict.fromkeys(names, 1.0))
        patches.setattr(store, "root", lambda: folder)
        yield real


@pytest.fixture
def new_run(trusted_kernels, monkeypatch, tmp_path):
    """Kernels are checked as they are for users, with an empty cache. `new_run()` forgets all but that cache."""

    def forget():
        for owner, name, empty in ((verdicts, "_known", {}), (timings, "_known", {}), (backends, "_warned", set())):
            monkeypatch.setattr(owner, name, empty)

    for each in trusted_kernels:
        monkeypatch.setattr(*each)
    monkeypatch.setattr(store, "root", lambda: tmp_path / "verdicts")
    forget()
    return forget


@pytest.fixture
def poisoned_empty():
    """Fills `torch.empty` with NaN, so that an element which no kernel wrote shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def spy(monkeypatch):
    """spy(owner, name) returns a list that gets the arguments of each call, except while a prompt's rows are scored."""
    scoring = []

    def unseen(function):
        def call(*args):
            scoring.append(args)
            try:
                return function(*args)
            finally:
                scoring.pop()

        return call

    monkeypatch.setattr(Attention, "received", unseen(Attention.received))

    def watch(owner, name):
        calls, original = [], getattr(owner, name)

        def watched(*args, **kwargs):
            calls.extend([] if scoring else [args])
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, watched)
        return calls

    return watch


@pytest.fixture
def script(monkeypatch, capsys):
    """script(name, *arguments) runs a file of benchmarks/ and returns what it printed. A new process takes seconds."""
    monkeypatch.setattr("centrifuge.cli._shared.machine.keep_freed_memory", lambda: False)

    def run(name, *arguments):
        path = Path(__file__).parent.parent / "benchmarks" / name
        monkeypatch.setattr(sys, "path", [str(path.parent), *sys.path])
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(path), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.fixture(scope="session")
def saved_model(tmp_path_factory):
    """A tiny GPT-2, with its default attention dropout, and a byte tokenizer."""
    from models import build
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    folder = tmp_path_factory.mktemp("model")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)
    build("gpt2", vocab_size=260, attn_pdrop=0.1).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def saved_llama(tmp_path_factory):
    """A tiny Llama that reads and writes the words w0 to w96, and never stops by itself."""
    from models import VOCAB, build

    from centrifuge.cli._shared.cases import word_tokenizer

    folder = tmp_path_factory.mktemp("llama")
    word_tokenizer(VOCAB).save_pretrained(folder)
    build(max_position_embeddings=2048, eos_token_id=None).save_pretrained(folder)
    return folder
