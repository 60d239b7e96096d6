"""`centrifuge compare` on logs of lm-evaluation-harness 0.4.13.

samples/harness is what `lm_eval --log_samples` wrote for SmolLM2-135M and its BOF4 copy, on three small local tasks.
The harness reported: products, acc 0.45 and 0.45; sums, exact_match 0.30 and 0.15 (0 and 0 under its second filter).
"""

import json
import shutil
from pathlib import Path

import pytest

from centrifuge.cli._main import main


@pytest.fixture
def logs(tmp_path):
    return Path(shutil.copytree(Path(__file__).parents[1] / "samples/harness", tmp_path / "logs"))


def file(logs, side, task):
    return next((logs / side).glob(f"samples_{task}_*"))


def rewrite(path, change):
    records = change([json.loads(line) for line in path.read_text().splitlines()])
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def compare(logs, *options, sides=("dense", "bof4")):
    status = main(["compare", *(str(logs / side) for side in sides), *options, "--out", str(logs / "out.json")])
    return status, json.loads((logs / "out.json").read_text()) if status != 2 else None


def summary(result):
    return {x["name"]: (x["metric"], *x["accuracy"].values(), x["worse"], x["better"]) for x in result["tasks"]}


def test_folders_give_the_harness_own_accuracies(logs):
    status, result = compare(logs)
    assert summary(result) == {
        "products": ("acc", 0.45, 0.45, 1, 1),
        "sums": ("exact_match, first-number", 0.3, 0.15, 3, 0),
    }
    assert (status, result["verdict"]["samples"], result["verdict"]["p_value"]) == (0, 40, pytest.approx(6 / 32))
    assert [note.split(",")[0] for note in result["notes"]] == ["prose is left out"]
    assert compare(logs, "--alpha", "0.2")[0] == 1
    assert compare(logs, "--alpha", "0.2", sides=("bof4", "dense"))[0] == 0


def test_files_and_the_choice_of_metric_and_filter(logs):
    renamed = file(logs, "bof4", "products").rename(logs / "mine.jsonl")
    _, result = compare(logs, "--metric", "f1", "acc_norm", sides=(file(logs, "dense", "products"), renamed))
    assert summary(result) == {"products": ("acc_norm", 0.45, 0.45, 1, 1)}
    _, result = compare(logs, "--filter", "verbatim", sides=[file(logs, side, "sums") for side in ("dense", "bof4")])
    assert summary(result) == {"sums": ("exact_match, verbatim", 0, 0, 0, 0)}


def test_order_a_bom_crlf_and_blank_lines_change_nothing(logs):
    before = compare(logs)[1]["tasks"]
    for path in (logs / "bof4").iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + b"\r\n\r\n".join(reversed(path.read_bytes().splitlines())))
    assert compare(logs)[1]["tasks"] == before


def test_other_prompts_are_noted(logs):
    rewrite(file(logs, "bof4", "products"), lambda rows: [row | {"prompt_hash": "x"} for row in rows])
    assert "products: the two runs had different prompts" in " ".join(compare(logs)[1]["notes"])


def test_a_document_in_two_tasks_counts_once(logs, capsys):
    want = compare(logs)[1]["verdict"]
    copies = [shutil.copy(file(logs, x, "sums"), logs / x / "samples_sums_again.jsonl") for x in ("dense", "bof4")]
    assert compare(logs)[0] == 2
    assert "sums_again has only documents of sums" in capsys.readouterr().err
    for path in copies:
        rewrite(path, lambda rows: [*rows, rows[0] | {"doc_id": 99, "doc_hash": "new", "exact_match": 1}])
    status, result = compare(logs)
    assert (status, result["verdict"]["samples"], result["verdict"]["p_value"]) == (0, 41, want["p_value"])
    assert "sums_again: left out 20 documents that sums has too." in result["notes"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda rows: rows[:-1], "line 20 has no partner"),
        (lambda rows: [*rows, rows[0]], "line 21 repeats document 0"),
        (lambda rows: [rows[0], rows[1] | {"doc_hash": "x"}, *rows[2:]], "line 2 have one doc_id but different"),
        (lambda rows: [rows[0], rows[1] | {"acc": 0.5}, *rows[2:]], "line 2: acc is 0.5"),
        (lambda rows: [rows[0], {"text": "a"}], "line 2 has no doc_id"),
        (lambda rows: [], "no samples"),
    ],
)
def test_logs_that_do_not_pair_are_refused(logs, capsys, change, cause):
    rewrite(file(logs, "bof4", "products"), change)
    assert compare(logs)[0] == 2
    assert cause in capsys.readouterr().err


def test_other_refusals(logs, capsys):
    def refused(cause, *options, **sides):
        assert compare(logs, *options, **sides)[0] == 2
        assert cause in capsys.readouterr().err

    refused("several runs of products", sides=(".", "bof4"))
    refused("there is no log", sides=("dense", "absent"))
    refused("--limit applies to models", "--limit", "5")
    refused("has ['acc', 'acc_norm']", "--metric", "f1")
    refused("no filter that --filter names", "--filter", "strict")
    refused("no task has the filter", "--filter", "strict", sides=[file(logs, "dense", "products")] * 2)
    refused("no task has an accuracy", sides=[file(logs, "dense", "prose")] * 2)
    file(logs, "bof4", "sums").unlink()
    refused("only one of the logs has sums")


def ruler(folder, side, scores):
    (folder / side).mkdir()
    lines = [{"doc_id": i, "filter": "none", "4096": -1.0, length: x} for i, (length, x) in enumerate(scores)]
    (folder / side / "samples_niah.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def test_ruler_is_read_by_length(tmp_path, capsys):
    ruler(tmp_path, "dense", [("4096", 1.0)] * 2 + [("8192", 0.75)] * 6)
    ruler(tmp_path, "bof4", [("4096", 1.0)] * 2 + [("8192", 0.5)] * 6)
    status, result = compare(tmp_path)
    assert summary(result) == {"niah@4096": ("4096", 1, 1, 0, 0), "niah@8192": ("8192", 0.75, 0.5, 6, 0)}
    assert (status, result["verdict"]["p_value"]) == (1, pytest.approx(1 / 64))
    assert "partial credit" in result["notes"][0]
    assert compare(tmp_path, "--metric", "4096")[0] == 3  # two samples could show no loss
    ruler(tmp_path, "other", [("4096", 1.0)] * 8)
    assert compare(tmp_path, sides=("dense", "other"))[0] == compare(tmp_path, "--metric", "16")[0] == 2
    assert "under one length" in capsys.readouterr().err
