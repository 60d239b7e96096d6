"""The launchers follow a tuning table, and a table that cannot be used is refused."""

import itertools
import json
from pathlib import Path

import pytest
import torch
from backends import TRITON, device_of, relative_error, results

from centrifuge._bof4 import launching
from centrifuge._quoka import planning
from centrifuge._quoka.options import make_rule
from centrifuge.kernels import _tuning
from centrifuge.ops import filtered_attention, quoka_attention

SAMPLE, CPU = Path(__file__).parents[1] / "samples/tuning-v1.json", torch.device("cpu")


@pytest.fixture
def use(monkeypatch):
    def forget():
        _tuning.table.cache_clear()
        _tuning._table.cache_clear()

    forget()
    yield lambda path: monkeypatch.setenv(_tuning.VARIABLE, str(path))
    forget()


def test_version_1_reaches_each_launcher(use, monkeypatch):
    pytest.importorskip("triton")
    from centrifuge.kernels.bof4 import _launch as bof4
    from centrifuge.kernels.quoka import _launch as quoka
    from centrifuge.kernels.training import _attention

    use(SAMPLE)
    q = torch.empty(8, 2, 16, dtype=torch.float16)
    options = _attention._launcher("dq", q, q, None).options
    assert [options[name] for name in ("ROWS", "STEP", "num_warps", "num_stages")] == [16, 32, 4, 2]
    assert _attention._launcher("dkdv", q, q, None).options["ROWS"] == 128
    assert quoka.tilings(q.dtype, CPU, 16)[1] == (32, 16, 4, 2)
    assert (bof4.parts(8, 64, CPU), bof4.parts(16, 64, CPU), launching.fused_rows("triton", CPU)) == (4, 8, 32)
    monkeypatch.setattr("centrifuge._runtime.backends.native_to", lambda _: "triton")
    rule = make_rule(64, 16, 4, None, None, None, "pooled")
    assert planning.tuned(rule, "auto", CPU).exact_up_to == 5120


def test_a_gpu_reads_the_table_that_ships_for_it_under_any_of_its_names(use, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Some GPU 80GB")
    monkeypatch.setattr(_tuning, "SHIPPED", tmp_path)
    (tmp_path / "some-gpu-80gb.json").write_text(SAMPLE.read_text().replace('"cpu"', '"Some GPU 80GB"'))
    with _tuning.trying(torch.device("cuda"), {"bof4.cuda": True}):
        assert _tuning.setting(torch.device("cuda:0"), "bof4.cuda", False)
    assert _tuning.setting(torch.device("cuda:0"), "bof4.fused_rows", 64) == 32
    assert not _tuning.table(CPU)


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", [TRITON])
def test_every_tile_size_that_tuning_tries_is_right(backend):
    from centrifuge.cli._bench.gpu import tune

    device = torch.device(device_of(backend))
    q, k = (torch.randn(1, heads, 300, 16, device=device).half() for heads in (2, 1))
    keep = torch.rand(1, 300, device=device) < 0.7

    def both(backend):
        sparse = quoka_attention(q, k, k, 140, chunk=64, dense_tail=0, backend=backend)
        return sparse, *results(filtered_attention, [q, k, k], q, keep, window=250, backend=backend)

    want = both("reference")
    for tiling, scoring in zip(tune._TILINGS, itertools.cycle(tune._SCORING)):
        names = "attention.forward", "attention.dq", "attention.dkdv", "quoka.attend"
        with _tuning.trying(device, {f"{name}.16": tiling for name in names} | {"quoka.score.16": scoring}):
            assert max(map(relative_error, both(backend), want)) < 3e-3


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_table_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "table.json").write_text(SAMPLE.read_text(), encoding, newline="\r\n")
    assert _tuning.read(tmp_path / "table.json") == ("cpu", json.loads(SAMPLE.read_text())["settings"])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("}\n}", "", "cannot read"),
        ('"version": 1', '"version": 2', "version 2"),
        ("bof4.cuda", "bof4.cdua", "bof4.cdua"),
        ("[16, 32, 4, 2]", "[16, 32]", "attention.dq.16"),
        ("[16, 32, 4, 2]", "[24, 32, 4, 2]", "attention.dq.16"),
        ("5120", '"5120"', "quoka.crossover"),
        ("", "", "measured on cpu, and this GPU is Other"),
    ],
)
def test_a_table_that_cannot_be_used(old, new, message, use, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Other")
    (tmp_path / "table.json").write_text(SAMPLE.read_text().replace(old, new))
    use(tmp_path / "table.json")
    with pytest.raises(ValueError, match=message):
        _tuning.table(torch.device("cuda"))
