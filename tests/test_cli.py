import json
import re
from pathlib import Path

import pytest
import torch

from centrifuge.cli import _bench, _data, _measure, _suites
from centrifuge.cli._errors import UsageError
from centrifuge.cli._main import main
from centrifuge.cli._results import Results
from centrifuge.ops import _cpu

ROOT = Path(__file__).parent.parent
SAMPLE = ROOT / "tests/samples/bench-v1.json"


@pytest.fixture(autouse=True)
def _leave_malloc_alone(monkeypatch):
    monkeypatch.setattr(_measure, "keep_freed_memory", lambda: False)


def test_demo(saved_model, capsys, spy):
    backward = spy(_cpu, "backward")
    assert main(["demo", "--model", str(saved_model), "--tokens", "64", "--steps", "6", "--device", "cpu"]) == 0
    printed = capsys.readouterr().out
    for name in ("backward time", "step time", "peak memory"):
        assert re.search(rf"{name} +[\d.]+ \w+ +[\d.]+ \w+ +[\d.]+x", printed)
    start, stock, patched = map(float, re.search(r"\(from (\S+)\) +(\S+) +(\S+)", printed).groups())
    assert max(stock, patched) < start
    assert len(backward) == 2 * 7
    assert all(31 <= len(call[0]) <= 33 for call in backward)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data", "missing.txt"], "missing.txt"),
        (["--data", str(ROOT / "setup.py"), "--tokens", "200"], "pass more text"),
        (["--tokens", "9999"], "--tokens must be from 2 to 256"),
        (["--model", str(ROOT / "docs")], "cannot load"),
        (["--device", "tpu"], "no device 'tpu'"),
    ],
)
def test_demo_names_bad_input(saved_model, capsys, arguments, message):
    assert main(["demo", "--model", str(saved_model), *arguments]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("arguments", [["demo", "--drop", "1"], ["demo", "--steps", "0"], ["bench", "--drop", "half"]])
def test_bad_numbers(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert "expected a" in capsys.readouterr().err


@pytest.mark.parametrize("bom", ["", "\ufeff"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_data_files_as_editors_save_them(tmp_path, bom, newline):
    lines = [
        '{"id": "a1", "text": "caf\u00e9\u2028au lait"}',
        "",
        '{"question": "Why?", "answer": "So.", "score": 3}',
        '{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]}',
        "  ",
    ]
    (tmp_path / "a.JSONL").write_bytes((bom + newline.join(lines)).encode())
    assert _data.documents(tmp_path / "a.JSONL") == ["caf\u00e9\u2028au lait", "Why?\nSo.", "Hi\nHello"]
    (tmp_path / "a.txt").write_bytes(f"{bom}one{newline}two{newline}".encode())
    assert _data.documents(tmp_path / "a.txt") == ["one\ntwo"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": ', "line 3: not JSON"),
        ("a.jsonl", b'{"input_ids": [1, 2]}', "no text"),
        ("a.txt", b" \n", "no text"),
        ("a.txt", "caf\u00e9".encode("cp1252"), "not UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "UTF-16"),
        ("a.txt", b"x" * 101, "is over"),
    ],
)
def test_bad_data_files(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(_data, "_MOST_BYTES", 100)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=message):
        _data.documents(tmp_path / name)


def test_doctor(capsys):
    assert main(["doctor", "--device", "cpu"]) == 0
    printed = capsys.readouterr().out
    assert printed.count("ok, error") == 9
    assert f"backward: C++ ({_cpu.ISAS[_cpu.best_isa()]})" in printed


@pytest.mark.parametrize("factor", [1.2, torch.nan])
def test_doctor_finds_a_wrong_kernel(capsys, monkeypatch, factor):
    right = _cpu.backward
    monkeypatch.setattr(_cpu, "backward", lambda *args: tuple(factor * x for x in right(*args)))
    assert main(["doctor", "--device", "cpu"]) == 1
    assert capsys.readouterr().out.count("WRONG") == 6


def test_peak_memory_counts_what_is_held_at_once():
    with _measure.peak_memory(torch.device("cpu")) as peak:
        for _ in range(3):
            held = [torch.empty(2**20), torch.empty(2**19)]
            held.clear()
    assert peak.bytes == 6 * 2**20


def test_bench_writes_results_that_report_reads(tmp_path, capsys, monkeypatch):
    for name, value in {"HIDDEN": 64, "MLP": 96, "HEADS": 4, "KV_HEADS": 2}.items():
        monkeypatch.setattr(_suites, name, value)
    monkeypatch.setattr(_bench, "_LEAST_SECONDS", 0)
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


def test_version_1_results_open_whole(tmp_path, capsys):
    Results.read(SAMPLE).write(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(SAMPLE.read_text())
    assert main(["report", str(SAMPLE)]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"backward +50% +4.00 s +2.00 s +0.500 +0.400-0.750 \(3\) +<= 0.50: met", printed)
    assert re.search(r"peak memory +50% +1.00 GiB +2.00 GiB .*MISSED", printed)


@pytest.mark.parametrize("path", sorted((ROOT / "benchmarks/results").rglob("*.json")), ids=lambda path: path.name)
def test_committed_results_open(path):
    assert Results.read(path).rows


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
