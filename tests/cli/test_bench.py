"""`centrifuge bench` and `centrifuge report`, on tiny shapes."""

import dataclasses
import functools
import json
import re
from pathlib import Path

import pytest
import torch
from cutting import watch_calls
from models import build, grouped

from centrifuge._bof4 import on_cpu
from centrifuge._quoka import on_cpu as quoka_on_cpu
from centrifuge._training.model import recomputation
from centrifuge._training.ops import spans_cpu, spans_merged
from centrifuge.cli import _report
from centrifuge.cli._bench import bof4_suites, compact_suite, exact_suite, host_suite, hybrid_suite, peers, suites
from centrifuge.cli._bench import command as bench_command
from centrifuge.cli._main import main
from centrifuge.cli._shared import cases, machine
from centrifuge.cli._shared.results import Results
from centrifuge.kernels import _tuning

ROOT = Path(__file__).parents[2]
SAMPLE = ROOT / "tests/samples/bench-v1.json"
TINY = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}


@pytest.fixture(autouse=True)
def _tiny(monkeypatch):
    monkeypatch.setattr(machine, "keep_freed_memory", lambda: False)
    monkeypatch.setattr(bench_command, "_LEAST_SECONDS", 0)
    for name, value in TINY.items():
        for shape in (cases.TINYLLAMA, cases.SMOLLM2):
            monkeypatch.setitem(shape, name, value)


def test_peak_memory_counts_what_is_held_at_once():
    with machine.peak_memory(torch.device("cpu")) as peak:
        for _ in range(3):
            held = [torch.empty(2**20), torch.empty(2**19)]
            held.clear()
    assert peak.bytes == 6 * 2**20


def bench(folder, *arguments, device="cpu"):
    size = ["--device", device, "--tokens", "32", "--layers", "2", "--repeats", "1", "--dtype", "float32"]
    assert main(["bench", *size, "--out", str(folder / "results.json"), "--suite", *arguments]) == 0
    return Results.read(folder / "results.json")


def test_each_suite_skips_rows_and_names_its_baseline(tmp_path, spy):
    backward = spy(spans_cpu, "backward")
    found = {(r.suite, r.baseline, r.metric): r for r in bench(tmp_path, "checkpointing", "memory").rows}
    assert len(backward) == 3 * 2 * 2  # candidates, layers, and the warm-up
    assert all(15 <= len(call[0]) <= 17 for call in backward)
    assert found["memory", "filtered", "peak above gradients"].settings["candidate"] == "filtered, mask ahead"
    saved = found["checkpointing", "stock checkpointing", "saved activations"]
    assert saved.baseline_samples == [pytest.approx(2 * 32 * 64 * 4, rel=0.02)]  # the input of each layer
    assert 2 < saved.ratio["median"] < 2.5  # with keys and values, each half as wide here, and RoPE's tables


def test_an_absent_peer_is_noted_and_only_the_baseline_is_compiled(tmp_path, monkeypatch):
    graphs = []
    compile_ = functools.partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph)
    monkeypatch.setattr(torch, "compile", compile_)
    results = bench(tmp_path, "peers")
    assert len(graphs) == 1
    assert {row.baseline for row in results.rows} == {"torch.compile"}
    assert results.notes == ["Liger: not measured, as its kernels need a GPU"]


@pytest.mark.gpu
def test_liger_runs_for_its_own_candidates_alone(tmp_path, spy, monkeypatch):
    pytest.importorskip("tabulate")
    rope = spy(pytest.importorskip("liger_kernel.ops.rope"), "rope_backward")
    monkeypatch.setattr(torch, "compile", lambda model, **_: model)
    assert {row.baseline for row in bench(tmp_path, "peers", device="cuda").rows} == {"torch.compile", "Liger"}
    assert len(rope) == 2 * 2 * 2  # candidates, layers, and the warm-up


def test_the_prefill_suites_time_the_kernel_under_each_rule(tmp_path, spy, capsys):
    kernel = spy(quoka_on_cpu, "attention")
    rows = bench(tmp_path, "prefill", "first-token", "--tokens", "1100", "--budget", "200").rows
    assert [(r.suite, r.settings["candidate"], r.settings["budget"], r.unit, r.target) for r in rows] == [
        (suite, rule, 200, "seconds", None)
        for suite in ("prefill", "first-token")
        for rule in ("heads", "all", "pooled", "paper")
    ]
    rules = "pooled", "all", "pooled", "paper"  # "heads" is "pooled" with probes for each head
    assert [(call[4].rule.name, call[4].rule.budget) for call in kernel] == [
        (rule, 200) for rule in (*rules, *(x for x in rules for _layer in range(2)))
    ]
    printed = capsys.readouterr().out
    assert main(["report", str(tmp_path / "results.json"), "--plot", str(tmp_path / "plot.png")]) == 0
    assert capsys.readouterr().out == printed
    assert printed.count("budget 200") == 8


def test_the_host_suite(tmp_path, monkeypatch, spy):
    monkeypatch.setattr(host_suite, "_CALLS", 2)
    products, rows = spy(on_cpu.Product, "__call__"), bench(tmp_path, "host").rows
    assert [(row.metric, row.unit, row.baseline) for row in rows] == [
        ("step", "seconds", "stock SDPA"),
        ("launches in a layer's backward", "count", "stock SDPA"),
        ("step", "seconds", host_suite.SHARED),
        ("launches in a layer's backward", "count", host_suite.SHARED),
        ("call", "seconds", "nn.Linear"),
    ]
    assert rows[1].samples[0] > rows[3].samples[0] > 14  # each has its GEMMs, and the replay adds to that
    assert len(products) == 2 * 2
    assert main(["report", str(tmp_path / "results.json"), "--plot", str(tmp_path / "plot.png")]) == 0


def test_a_gpus_step_has_a_target_for_one_sequence():
    case, stock = bench_command._standard("train", torch.device("cuda")), cases.Candidate("stock SDPA", dict)
    samples = {(stock, "step"): [2.0], (cases.Candidate("filtered", dict, 0.5, (stock,)), "step"): [1.0]}
    for batch, want in ((4, 0.7), (1, 0.85), (2, None)):
        assert [
            row.target for row in bench_command._rows("train", dataclasses.replace(case, batch=batch), samples)
        ] == [want]


def test_prefill_targets():
    case, stock = bench_command._standard("prefill", torch.device("cpu")), cases.Candidate("stock SDPA", dict)
    samples = {(cases.Candidate(rule, dict, None, (stock,)), "attention"): [1.0] for rule in ("pooled", "paper")}
    samples[stock, "attention"] = [2.0]
    for change, want in (({}, [1 / 6, 1 / 8]), ({"tokens": 200}, [1 / 0.95] * 2), ({"budget": 512}, [None] * 2)):
        assert [
            row.target for row in bench_command._rows("prefill", dataclasses.replace(case, **change), samples)
        ] == want


@pytest.mark.parametrize("arguments", ["prefill --drop 0.5", "prefill --layers 2", "train --budget 64"])
def test_an_option_that_no_suite_reads_is_refused(arguments, capsys):
    assert main(["bench", "--suite", *arguments.split()]) == 2
    assert arguments.split()[1] in capsys.readouterr().err


def test_targets_hold_for_the_standard_case_alone():
    case, stock = bench_command._standard("peers", torch.device("cpu")), cases.Candidate("torch.compile", dict)
    samples = {(stock, "step"): [2.0], (cases.Candidate("filtered", dict, 0.5, (stock,)), "step"): [1.0]}
    assert [row.target for row in bench_command._rows("peers", case, samples)] == [0.72]
    assert [row.target for row in bench_command._rows("peers", dataclasses.replace(case, layers=1), samples)] == [None]


@pytest.mark.parametrize(
    ("capability", "arguments", "dtype", "warned"),
    [("AVX512", [], "bfloat16", False), ("AVX2", [], "float32", False), ("AVX2", ["--dtype=float16"], "float16", True)],
)
def test_slow_16_bit_gemms_are_avoided_or_named(monkeypatch, capsys, capability, arguments, dtype, warned):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    assert main(["bench", "--device=cpu", "--suite=attention", "--tokens=8", "--repeats=1", *arguments]) == 0
    printed = capsys.readouterr()
    assert f"1 x 8 {dtype}" in printed.out
    assert ("use --dtype float32" in printed.err) == warned


def test_bench_writes_results_that_report_reads(tmp_path, capsys):
    out = tmp_path / "new folder/results.json"
    arguments = ["--device", "cpu", "--tokens", "32", "--layers", "1", "--repeats", "2", "--drop", "0.5"]
    assert main(["bench", *arguments, "--out", str(out)]) == 0
    printed, rows = capsys.readouterr().out, Results.read(out).rows
    assert [(row.suite, row.metric, len(row.samples), row.target) for row in rows] == [
        ("train", "backward", 2, None),
        ("train", "step", 2, None),
        ("train", "peak memory", 1, None),
        ("attention", "backward", 2, None),
    ]
    assert main(["report", str(out), "--plot", str(tmp_path / "plot.png")]) == 0
    assert capsys.readouterr().out == printed
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_the_bof4_suites_compare_like_with_like(tmp_path, monkeypatch, capsys, spy):
    pytest.importorskip("bitsandbytes")
    monkeypatch.setattr(bof4_suites, "SHAPE", (64, 128))
    monkeypatch.setattr(bench_command, "_LEAST_SECONDS", 0)
    monkeypatch.setitem(cases.SMOLLM2_360M, "intermediate_size", 128)
    fused, out = spy(on_cpu.Product, "__call__"), tmp_path / "bof4.json"
    command = ["bench", "--device", "cpu", "--repeats", "1", "--out", str(out), "--suite"]
    assert main([*command, "bof4"]) == 0
    targets = {(r.settings["tokens"], r.baseline): r.target for r in Results.read(out).rows if r.target}
    assert targets == {(1, "bitsandbytes NF4"): 0.8, (8, "bitsandbytes NF4"): 0.8, (256, "dense"): 1.1}
    assert {len(x) for _, x, *_ in fused} == {1, 8, 32, 64, 128}
    dense, peer, ours = (
        bof4_suites._copies(name, torch.device("cpu"), torch.bfloat16, (64, 128))[-1](torch.eye(128).bfloat16())
        for name in ("dense", "bitsandbytes NF4", "BOF4")
    )
    assert 0 < (ours - dense).norm() < (peer - dense).norm() < 0.12 * 0.02 * (64 * 128) ** 0.5
    assert main([*command, "generate", "quantize", "--layers", "1", "--tokens", "2"]) == 0
    rates = [row for row in Results.read(out).rows if row.suite == "generate"]
    assert {row.baseline for row in rates} >= {"dense", "bitsandbytes NF4"}
    assert capsys.readouterr().out.count("tokens/s") == 2 * len(rates)
    assert main(["report", str(out), "--plot", str(tmp_path / "plot.png")]) == 0


def test_the_recomputation_suite_checks_one_candidate(tmp_path, spy):
    sums = spy(recomputation, "checksums")
    rows = [row for row in bench(tmp_path, "recomputation").rows if row.metric == "step"]
    assert [row.baseline for row in rows] == [suites.UNCHECKED, suites.TO_THE_END]
    assert len(sums) == 2 * 2 * (1 + len(rows[0].samples))  # layers, runs of each, and the warm-up


def test_a_kernels_rate_is_its_own_work_over_its_time(tmp_path, capsys):
    size = ["--device", "cpu", "--tokens", "32", "--repeats", "1", "--dtype", "float32", "--drop", "0"]
    assert main(["bench", *size, "--out", str(tmp_path / "results.json"), "--suite", "attention"]) == 0
    (row,) = Results.read(tmp_path / "results.json").rows
    assert row.settings["operations"] == 5 * 2 * (32 * 33 / 2) * cases.TINYLLAMA["hidden_size"]
    row.samples, row.settings["operations"] = [2.0], 3e12
    assert "1.5 TFLOP/s" in _report.line(row)


def test_version_1_results_open_whole(tmp_path, capsys):
    Results.read(SAMPLE).write(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(SAMPLE.read_text())
    assert main(["report", str(SAMPLE)]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"backward +50% +4.00 s +2.00 s +0.500 +0.400-0.750 \(3\) +<= 0.50: met", printed)
    assert re.search(r"peak memory +50% +1.00 GiB +2.00 GiB .*MISSED", printed)


@pytest.mark.parametrize("path", sorted((ROOT / "benchmarks/results").rglob("*.json")), ids=lambda path: path.name)
def test_committed_results_open(path):
    assert _tuning.read(path) if path.parent.name == "tuned" else Results.read(path).rows


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:200], "not a whole result file"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "upgrade"),
    ],
)
def test_bad_result_files(tmp_path, capsys, change, message):
    (tmp_path / "bad.json").write_text(change(SAMPLE.read_text()))
    assert main(["report", str(tmp_path / "bad.json")]) == 2
    assert message in capsys.readouterr().err


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    results, path = Results.read(SAMPLE), tmp_path / "results.json"
    path.write_text("old")

    def fill_the_disk(self, text, **_):
        self.write_bytes(text[:10].encode())
        raise OSError("No space left")

    monkeypatch.setattr(Path, "write_text", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        results.write(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_the_compact_suite(tmp_path, spy):
    pytest.importorskip("trl")
    backward, out = spy(spans_cpu, "backward"), tmp_path / "results.json"
    arguments = ["--suite", "compact", "--tokens", "48", "--layers", "1", "--repeats", "1", "--dtype", "float32"]
    assert main(["bench", *arguments, "--device", "cpu", "--out", str(out)]) == 0
    found = {(row.settings["candidate"], row.baseline, row.metric) for row in Results.read(out).rows}
    assert found >= compact_suite.TARGETS.keys()
    assert {("half padding", peer, "step") for peer in ("padding-free", "packing")} <= found
    assert {36 + 8 * 12, 48 + 15 * 8} <= {len(call[0]) for call in backward}


def test_the_hybrid_suite(tmp_path, monkeypatch):
    narrow = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "vocab_size": 1536}
    narrow |= {f"linear_num_{name}_heads": 1 for name in ("key", "value")}
    monkeypatch.setattr(hybrid_suite, "QWEN3_5", hybrid_suite.QWEN3_5 | narrow)
    calls, out = watch_calls(monkeypatch), tmp_path / "results.json"
    arguments = ["--suite", "hybrid", "--tokens", "70", "--layers", "2", "--repeats", "1"]
    assert main(["bench", *arguments, "--device", "cpu", "--out", str(out)]) == 0
    found = {(row.settings["candidate"], row.baseline, row.metric) for row in Results.read(out).rows}
    assert found == hybrid_suite.TARGETS.keys()
    assert {width for _, width, _ in calls} == {60, 10}


def test_the_compiled_suite_compiles_its_peer_which_computes_the_stock_loss(tmp_path, monkeypatch):
    graphs = []
    compile_ = functools.partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph)
    monkeypatch.setattr(torch, "compile", compile_)
    torch.compiler.reset()
    results = bench(tmp_path, "compiled")
    assert graphs
    assert {row.baseline for row in results.rows} >= {f"{exact_suite.COMPILED}, {compact_suite.ONE_PROMPT}"}
    assert results.notes == ["Liger: not measured, as its kernels need a GPU"]
    ids, real, labels = grouped().values()
    peer = peers.with_flash_attention(build(), ids.device)
    torch.testing.assert_close(peer(**peers.padding_free(ids, labels, real)).loss, build()(**grouped()).loss)


def test_the_tree_suite_times_both_kinds_of_kernel(tmp_path, spy):
    own, merged, out = spy(spans_cpu, "backward"), spy(spans_merged, "backward"), tmp_path / "results.json"
    assert (
        main(["bench", "--suite", "tree", "--tokens", "40", "--batch", "3", "--device", "cpu", "--out", str(out)]) == 0
    )
    assert {len(call[0]) for call in own} == {len(call[0]) for call in merged} == {40 + 3 * 16}
    assert len(Results.read(out).rows) == 3
