"""`centrifuge score`, and training on what it writes."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from models import build, token_losses, tokens
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import centrifuge
from centrifuge._training.ops import spans_cpu
from centrifuge.cli import _score
from centrifuge.cli._main import main

Dataset = pytest.importorskip("datasets").Dataset
ROOT = Path(__file__).parents[2]
SAMPLE = ROOT / "tests/samples/scores-v1.jsonl"


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture
def score(tmp_path, saved_model):
    """Scores these records, and returns the exit code."""

    def run(records, *arguments, model=saved_model):
        (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, records)))
        paths = [tmp_path / "in.jsonl", "--model", model, "--out", tmp_path / "out.jsonl", *arguments]
        return main(["score", "--device", "cpu", *map(str, paths)])

    return run


def alone(model, ids):
    return token_losses(model.eval()(torch.tensor([ids])).logits, torch.tensor([ids]))[0].tolist()


def test_text_is_packed_whole(score, tmp_path, saved_model):
    assert score([{"text": "caf\u00e9 au lait"}, {"question": "Why?", "answer": "So."}], "--tokens", 10) == 0
    rows, model = read(tmp_path / "out.jsonl"), AutoModelForCausalLM.from_pretrained(saved_model)
    labels = [label for row in rows for label in row["labels"] if label != -100]
    assert labels == AutoTokenizer.from_pretrained(saved_model).encode("caf\u00e9 au lait<end>Why?\nSo.<end>")
    assert [len(row["input_ids"]) for row in rows] == [10, 10, 10]
    for row in rows:
        assert row["reference_loss"] == pytest.approx(alone(model, row["input_ids"]), abs=1e-4)


def test_tokenized_rows_keep_their_columns_and_ignore_their_batch_mates(score, tmp_path):
    model, (a, b, c) = build(), tokens().tolist()
    model.save_pretrained(tmp_path / "llama")
    records = [
        {"input_ids": a, "source": "a"},
        {"input_ids": b[:1]},
        {"input_ids": b[:5], "labels": [-100] * 5},
        {"input_ids": [0, 0, *c[:6]], "attention_mask": [0, 0, *[1] * 6]},
        {"input_ids": a[:4] + b[:5], "position_ids": [*range(4), *range(5)]},
        {"input_ids": c[:3], "position_ids": [0, 1, 2]},
    ]
    assert score(records, model=tmp_path / "llama") == 0
    rows = read(tmp_path / "out.jsonl")
    assert all(record.items() <= row.items() for record, row in zip(records, rows, strict=True))
    got = [row["reference_loss"] for row in rows]
    parts = [*got[:3], got[3][2:], [*got[4][:3], 0], got[4][4:], got[5]]
    for losses, ids in zip(parts, (a, b[:1], b[:5], c[:6], a[:4], b[:5], c[:3]), strict=True):
        assert losses == pytest.approx(alone(model, ids), abs=1e-4)


@pytest.mark.parametrize(
    ("records", "arguments", "message"),
    [
        ([], [], "no text"),
        ([{"input_ids": [1, 2]}, {"text": "a"}], [], "line 2 has no input_ids"),
        ([{"text": "a"}, {"input_ids": [1, 2]}], [], "line 2 has input_ids"),
        ([{"input_ids": [1, 260]}], [], "from 0 to 259"),
        ([{"input_ids": [[1, 2]]}], [], "whole numbers"),
        ([{"input_ids": [1] * 257}], [], "split it"),
        ([{"input_ids": [1, 2], "attention_mask": [1]}], [], "differ in length"),
        ([{"input_ids": [1, 2], "centrifuge_scores_version": 2}], [], "upgrade"),
        ([{"input_ids": [1, 2]}], ["--tokens", 8], "leave it out"),
        ([{"text": "a"}], ["--tokens", 257], "from 2 to 256"),
        ([{"text": "a"}], ["--model", ROOT / "docs"], "cannot load"),
        ([{"text": "a"}], ["--out", ROOT / "docs"], "is a folder"),
    ],
)
def test_bad_input_is_named_and_leaves_the_old_file(score, tmp_path, capsys, records, arguments, message):
    (tmp_path / "out.jsonl").write_text("old")
    assert score(records, *arguments) == 2
    assert message in capsys.readouterr().err
    assert (tmp_path / "out.jsonl").read_text() == "old"


def test_the_data_is_never_replaced(score, tmp_path):
    assert score([{"text": "a"}], "--out", tmp_path / "in.jsonl") == 2
    assert read(tmp_path / "in.jsonl") == [{"text": "a"}]


def test_a_failure_halfway_leaves_the_old_file(score, tmp_path, monkeypatch, capsys):
    answers = iter([torch.ones(1, 2), torch.full((1, 2), torch.inf)])
    monkeypatch.setattr(_score.scoring, "losses", lambda *_: next(answers))
    (tmp_path / "out.jsonl").write_text("old")
    assert score([{"input_ids": [1, 2]}] * 2, "--batch", 1) == 2
    assert "not finite" in capsys.readouterr().err
    assert (tmp_path / "out.jsonl").read_text() == "old"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl"]


def test_version_1_scores_train_and_are_what_is_written(score, tmp_path):
    assert score(read(SAMPLE)) == 0
    assert [row.keys() for row in read(tmp_path / "out.jsonl")] == [row.keys() for row in read(SAMPLE)]
    data = Dataset.from_json(str(SAMPLE), cache_dir=tmp_path / "cache")
    model = centrifuge.patch(build(), 0.5, "excess_loss")
    arguments = TrainingArguments(tmp_path, use_cpu=True, max_steps=1, save_strategy="no", report_to=[])
    Trainer(model, arguments, train_dataset=data).train()
    chosen = sorted((centrifuge.last_step(model).weight != 0).int().tolist())
    assert chosen == [[0, 1, 0, 0, 0], [1, 0, 0, 1, 0]]  # where the sample's reference_loss is low


def test_the_rho_1_example(tmp_path, saved_model, monkeypatch, capsys, spy):
    AutoTokenizer.from_pretrained(saved_model).save_pretrained(tmp_path)
    build(vocab_size=260).save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "argv", ["rho1.py", "--model", str(tmp_path), "--steps", "2", "--cpu"])
    run, ours = subprocess.run, [sys.executable, "-m", "centrifuge"]  # a new process would take seconds
    monkeypatch.setattr(subprocess, "run", lambda x, **k: main([*map(str, x[3:])]) if x[:3] == ours else run(x, **k))
    backward = spy(spans_cpu, "backward")
    runpy.run_path(str(ROOT / "examples/rho1.py"), run_name="__main__")
    assert [round(len(call[0]) / 512, 1) for call in backward] == [0.6] * 4
    assert "Rho-1" in capsys.readouterr().out.splitlines()[-1]
