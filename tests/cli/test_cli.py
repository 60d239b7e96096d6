import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from models import build

from centrifuge.cli._main import _parser, main
from centrifuge.cli._shared import layouts, machine, reading
from centrifuge.cli._shared.errors import UsageError

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def _leave_malloc_alone(monkeypatch):
    monkeypatch.setattr(machine, "keep_freed_memory", lambda: False)


@pytest.mark.parametrize("data", [[], ["--data", str(ROOT / "README.md")]], ids=["chats", "packed text"])
def test_demo(saved_model, tmp_path, capsys, data):
    build(vocab_size=260).save_pretrained(shutil.copytree(saved_model, tmp_path, dirs_exist_ok=True))
    options = ["--tokens", "128", "--steps", "3", "--batch", "2", "--device", "cpu"]
    assert main(["demo", "--model", str(tmp_path), *options, *data]) == 0
    printed = capsys.readouterr().out
    for name in ("backward time", "step time", "peak memory"):
        assert re.search(rf"{name} +[\d.]+ \w+( +[\d.]+ \w+ +[\d.]+x){{2}}", printed)
    start, stock, exact, filtered = map(float, re.search(r"\(from (\S+)\) +(\S+) +(\S+) +(\S+)", printed).groups())
    assert max(stock, filtered) < start
    assert exact == stock
    assert ("% shared" in printed) == (not data)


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
    assert layouts.documents(tmp_path / "a.JSONL") == ["caf\u00e9\u2028au lait", "Why?\nSo.", "Hi\nHello"]
    (tmp_path / "a.txt").write_bytes(f"{bom}one{newline}two{newline}".encode())
    assert layouts.documents(tmp_path / "a.txt") == ["one\ntwo"]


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
    monkeypatch.setattr(reading, "LIMIT", 100)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=message):
        layouts.documents(tmp_path / name)


def test_help_imports_no_heavy_library():
    script = """
import contextlib, sys
from centrifuge.cli._main import main
for command in "", *sys.argv[1:]:
    with contextlib.suppress(SystemExit):
        main([*command.split(), "--help"])
sys.exit(sorted({"torch", "numpy", "scipy", "transformers", "triton"} & sys.modules.keys()) or 0)
"""
    commands = re.search("{(.*?)}", _parser().format_usage())[1].split(",")
    printed = subprocess.check_output([sys.executable, "-c", script, *commands], cwd=ROOT, text=True)
    assert printed.count("usage: centrifuge") == len(commands) + 1 > 8
    assert subprocess.check_output([sys.executable, "-m", "centrifuge", "--help"], text=True) in printed
