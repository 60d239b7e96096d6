"""Registering with vLLM, through the entry point."""

import logging
import pickle
import subprocess
import sys

import pytest
from vllm_engine import vllm

from centrifuge._vllm import register

SCRIPT = """
import sys, torch
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backends.registry import AttentionBackendEnum

def names():
    return [*QUANTIZATION_METHODS, *((x.name, x.value) for x in AttentionBackendEnum.__members__.values())]

assert "centrifuge" not in sys.modules
before = names()
load_general_plugins()
once = names()
sys.modules["centrifuge._vllm"].register()
assert names() == once and set(before) < set(once)
assert not torch.cuda.is_initialized()
heavy = "centrifuge.kernels._launcher", "centrifuge._quoka.vllm", "scipy.stats"
print([x if isinstance(x, str) else x[0] for x in once if x not in before], [x for x in heavy if x in sys.modules])
"""


def test_registering_is_light_and_safe_to_repeat():
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT], text=True)
    assert printed.splitlines()[-1] == "['bof4', 'QUOKA', 'QUOKA_TRITON'] []"


def test_a_back_end_unpickles_before_the_plugins_load():
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    register()
    sent = pickle.dumps([AttentionBackendEnum.QUOKA, AttentionBackendEnum.QUOKA_TRITON])
    script = "import pickle, sys; print(*(x.name for x in pickle.load(sys.stdin.buffer)))"
    assert subprocess.check_output([sys.executable, "-c", script], input=sent).endswith(b"QUOKA QUOKA_TRITON\n")


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    caplog.set_level(logging.INFO, "vllm")  # as vLLM sets it once an engine starts
    return caplog


def test_an_older_vllm_is_left_alone(monkeypatch, log):
    monkeypatch.setattr(vllm, "__version_tuple__", (0, 20, 0))
    register()
    assert "need vLLM 0.35 or later" in log.text


def test_a_changed_vllm_still_starts(monkeypatch, log):
    monkeypatch.delattr("vllm.model_executor.layers.quantization.register_quantization_config")
    register()
    assert "do not fit this vLLM" in log.text
