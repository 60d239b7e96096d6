"""The study's stored results still open, and its report compares what it says."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
STUDY = ROOT / "benchmarks/study"


def report(folder):
    command = [sys.executable, STUDY / "study.py", "--folder", folder, "report"]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def cells(text):
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in text.splitlines() if line.startswith("|")]


def test_a_frozen_file_is_reported_seed_by_seed(tmp_path):
    shutil.copytree(ROOT / "tests/samples/study-v1", tmp_path, dirs_exist_ok=True)
    assert cells(report(tmp_path).stdout)[2:] == [
        ["sample", "60", "72", "1.745", "-0.005 (-0.020 to +0.010)", "2"],
        ["dense", "40", "80", "1.750", "+0.000 (+0.000 to +0.000)", "2"],
    ]
    assert (tmp_path / "study.png").read_bytes().startswith(b"\x89PNG")


def test_a_later_format_is_refused(tmp_path):
    shutil.copytree(ROOT / "tests/samples/study-v1", tmp_path, dirs_exist_ok=True)
    (tmp_path / "losses.jsonl").write_text(json.dumps({"format": "centrifuge-study", "version": 2}))
    result = report(tmp_path)
    assert result.returncode == 1
    assert "losses.jsonl is not in" in result.stderr
