import re

import pytest
import torch

from centrifuge._runtime import native
from centrifuge._runtime.proofs import store, verdicts
from centrifuge._training.ops import logits_cpu, spans_cpu
from centrifuge._training.ops.attention_checks import AttentionVariant
from centrifuge.cli._doctor import kernels
from centrifuge.cli._main import main

pytestmark = pytest.mark.usefixtures("new_run")
CPU = torch.device("cpu")


@pytest.fixture
def doctor(monkeypatch, capsys):
    monkeypatch.setattr("centrifuge.cli._shared.machine.keep_freed_memory", lambda: False)
    return lambda: (main(["doctor", "--device", "cpu"]), capsys.readouterr().out)


def test_it_shows_every_verdict_and_renews_those_of_earlier_runs(doctor, monkeypatch, new_run):
    used = AttentionVariant(torch.float32, 6, 3, 24)
    with monkeypatch.context() as patches:
        patches.setattr(spans_cpu, "backward", None)
        assert verdicts.of("cpu", CPU, used).failure
    status, printed = doctor()
    assert status == 0
    assert printed.count("ok, error") == 3 * 13 + 1 + 10
    assert re.search("earlier runs used:\n.*\nattention .* ok, .* heads 6, kv_heads 3, dim 24\n", printed)
    assert f"The C++ kernels use {native.ISAS[native.best_isa(torch.bfloat16)]}." in printed
    assert str(store.folder(CPU)) in printed
    assert {x["kernel"] for x in store.questions(CPU)} == kernels._KINDS.keys() - {"row gather"}
    new_run()
    assert verdicts.of("cpu", CPU, used).failure is None


def test_it_names_a_wrong_kernel(doctor, monkeypatch):
    monkeypatch.setattr(logits_cpu, "gradient", lambda *_: None)
    monkeypatch.setattr(kernels, "usual", lambda _: [kernels.Kernel("cpu", kernels.HeadVariant(torch.float32), False)])
    status, printed = doctor()
    assert status == 1
    assert re.search("cross-entropy .* FAILED.*\n    It gave a wrong result", printed)
    assert re.search("patch .* FAILED", printed)


def test_it_prints_as_it_goes(doctor, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(logits_cpu, "gradient", interrupted)
    status, printed = doctor()
    assert (status, printed.count("ok, error")) == (130, 2)
