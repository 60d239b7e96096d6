"""The studies' stored results still open, and their reports compare what they say."""

import json
import runpy
import shutil
import sys
from pathlib import Path

import pytest

from centrifuge._training.ops import spans_cpu

ROOT = Path(__file__).parents[2]


def cells(text):
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in text.splitlines() if line.startswith("|")]


def test_a_frozen_file_is_reported_seed_by_seed(tmp_path, script):
    shutil.copytree(ROOT / "tests/samples/study-v1", tmp_path, dirs_exist_ok=True)
    assert cells(script("study/study.py", "--folder", tmp_path, "report"))[2:] == [
        ["sample", "60", "72", "1.745", "-0.005 (-0.020 to +0.010)", "2"],
        ["dense", "40", "80", "1.750", "+0.000 (+0.000 to +0.000)", "2"],
    ]
    assert (tmp_path / "study.png").read_bytes().startswith(b"\x89PNG")


def test_a_later_format_is_refused(tmp_path, script):
    shutil.copytree(ROOT / "tests/samples/study-v1", tmp_path, dirs_exist_ok=True)
    (tmp_path / "losses.jsonl").write_text(json.dumps({"format": "centrifuge-study", "version": 2}))
    with pytest.raises(SystemExit, match=r"losses\.jsonl is not in"):
        script("study/study.py", "--folder", tmp_path, "report")


def test_a_frozen_prefill_study(tmp_path, script):
    shutil.copytree(ROOT / "tests/samples/prefill-study-v1", tmp_path, dirs_exist_ok=True)
    lines = cells(script("prefill/study.py", "--folder", tmp_path, "report"))
    assert ["135M", "4096", "512", "pooled", "0.075", "12.18", "5/5", "4/5", "1/5", "0/5"] in lines
    assert ["end", "pooled", "2/2", "2/2", "1/2", "2/2", "2/2"] in lines


def test_the_prefill_study_reports_answers_by_distance(tmp_path, script):
    run = {"format": "centrifuge-prefill-study", "version": 1, "model": "135M", "tokens": 4096, "task": "questions"}
    run |= {"prompt": 0, "method": "heads", "budget": 512, "needles": [True, False], "keys": [True]}
    measures = {"distances": [100, 3000, 2048], "log_probabilities": [-1, -4, -1], "kls": [0.01, 0.06, 0.02]}
    without = run | {"method": "pooled"}  # as the format's first files have them
    (tmp_path / "scores.jsonl").write_text(f"{json.dumps(run | measures)}\n{json.dumps(without)}\n")
    lines = cells(script("prefill/study.py", "--folder", tmp_path, "report"))
    assert ["135M", "4096", "512", "heads", "1/2", "1/1", "2/3", "-2.00", "0.030"] in lines
    assert ["135M", "4096", "512", "heads", "1/1; -1.00; 0.010", "1/2; -2.50; 0.040"] in lines
    assert ["135M", "4096", "512", "pooled", "1/2", "1/1", "2/3", "", ""] in lines


def test_a_frozen_quality_study(script):
    lines = cells(script("bof4/quality.py", "--results", ROOT / "tests/samples/bof4-quality-v1.jsonl", "report"))
    assert lines[-1] == ["135M", "default", "4.35", "0.700 (<= 0.75: met)", "0.900 (<= 0.6: MISSED)", "0.180", "14.00"]


def test_a_frozen_race(tmp_path, script):
    """The filtered curves cross 2.0 at step 12 of 16, 14 and never; their mean at 16, for a step of half the time."""
    shutil.copytree(ROOT / "tests/samples/race-v1", tmp_path, dirs_exist_ok=True)
    assert [line[1:] for line in cells(script("study/race.py", "--folder", tmp_path, "report"))[2:]] == [
        ["stock", "0.001", "1.00", "2.000", "1.00", "1.00, 1.00, 1.00", ""],
        ["exact", "0.001", "0.75", "2.000", "0.75", "0.75, 0.75, 0.75", "<= 0.6: MISSED"],
        ["filtered", "0.002", "0.50", "2.000", "0.50", "0.38, 0.44, never", "<= 0.6: met"],
    ]
    assert (tmp_path / "race.png").read_bytes().startswith(b"\x89PNG")


def test_the_grpo_example(monkeypatch, capsys, spy):
    pytest.importorskip("trl")
    backward = spy(spans_cpu, "backward")
    monkeypatch.setattr(sys, "argv", ["grpo.py", "--steps", "1"])
    runpy.run_path(str(ROOT / "examples/grpo.py"), run_name="__main__")
    assert len({line.split()[2] for line in capsys.readouterr().out.splitlines()[-3:]}) == 1  # the same first reward
    exact, filtered = (len(call[0]) for call in backward[::4])
    assert 0.4 * exact < filtered < 0.6 * exact < 0.2 * 32 * 96
