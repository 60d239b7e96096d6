"""`centrifuge estimate` agrees with a real epoch, and needs no weights."""

import json
import random
import shutil
from pathlib import Path

import pytest
from models import tokens, words
from tiny import tiny
from trainers import SINGLY, tokenizer
from transformers import AutoModelForCausalLM

import centrifuge
from centrifuge._hf.wrapper import TRAINING, patch_of
from centrifuge.cli._estimate import drawing
from centrifuge.cli._main import main

SYSTEM = {"role": "system", "content": words(tokens(1, 40)[0])}


def text(draw, least=10, most=40):
    return words(tokens(1, draw.randint(least, most), draw.randrange(10**6))[0])


def conversations(count, turns=4):
    """One record for each turn, in order."""
    draw, records = random.Random(0), []
    for _ in range(count):
        messages = [SYSTEM]
        for _ in range(turns):
            messages = [*messages, *({"role": role, "content": text(draw)} for role in ("user", "assistant"))]
            records.append({"messages": messages})
    return records


def pairs():
    draw = random.Random(0)
    return [
        {"prompt": f"{SYSTEM['content']} {text(draw)}", "chosen": f" {text(draw)}", "rejected": f" {text(draw)}"}
        for _ in range(24)
    ]


def prompts():
    draw = random.Random(0)
    return [{"prompt": [SYSTEM, {"role": "user", "content": text(draw, 4, 20)}]} for _ in range(8)]


@pytest.fixture
def folder(saved_llama, tmp_path):
    """It has no weights."""
    shutil.copy(saved_llama / "config.json", tmp_path)
    tokenizer().save_pretrained(tmp_path)
    return tmp_path


def estimate(folder, records, capsys, *arguments):
    (folder / "data.jsonl").write_text("".join(f"{json.dumps(x)}\n" for x in records))
    capsys.readouterr()
    assert main(["estimate", str(folder), "--data", str(folder / "data.jsonl"), "--json", *map(str, arguments)]) == 0
    return json.loads(capsys.readouterr().out)


def computed_in_an_epoch(kind, model, folder, records, size, count, parts=None, **options):
    trl = pytest.importorskip("trl")
    from datasets import Dataset

    options |= {"per_device_train_batch_size": size, "gradient_accumulation_steps": count, "max_steps": -1}
    arguments = getattr(trl, f"{kind}Config")(
        folder, **SINGLY | {"num_train_epochs": 1, "learning_rate": 0.0} | options
    )
    given = {"args": arguments, "train_dataset": Dataset.from_list(records), "processing_class": tokenizer()}
    getattr(trl, f"{kind}Trainer")(centrifuge.patch(model), **given, **parts or {}).train()
    history = patch_of(model, TRAINING).history
    return history.shares_since((0,) * len(history.rows))["rows/computed"]


@pytest.mark.filterwarnings("ignore:Centrifuge could compute")
@pytest.mark.parametrize("order", ["shuffled", "in order", "grouped by prefix"])
def test_chats(order, folder, saved_llama, capsys):
    records, model = conversations(64), AutoModelForCausalLM.from_pretrained(saved_llama)
    found = estimate(folder, records, capsys, "--batch-size", 2, "--accumulation", 4)
    options = {"train_sampling_strategy": "sequential" if order == "in order" else "random"}
    parts = {"callbacks": [centrifuge.PatchCallback(group_by_prefix=order == "grouped by prefix")]}
    real = computed_in_an_epoch("SFT", model, folder, records, 2, 4, parts, **options)
    assert found["orders"][order]["rows_computed"] == pytest.approx(real, abs=0.02)
    assert "--group-by-prefix" in found["advice"][1]


@pytest.mark.filterwarnings("ignore:Centrifuge could compute")
def test_a_hybrid(folder, capsys):
    records, model = conversations(6, 6), tiny("qwen3_5_text", max_position_embeddings=1024)
    model.config.save_pretrained(folder)
    found = estimate(folder, records, capsys, "--batch-size", 1, "--accumulation", 6)
    real = computed_in_an_epoch("SFT", model, folder, records, 1, 6, train_sampling_strategy="sequential")
    assert found["orders"]["in order"]["rows_computed"] == pytest.approx(real, abs=0.02)
    assert real < 0.9


def test_preference_pairs(folder, saved_llama, capsys):
    found = estimate(folder, pairs(), capsys, "--batch-size", 2, "--accumulation", 3)
    real = computed_in_an_epoch("DPO", AutoModelForCausalLM.from_pretrained(saved_llama), folder, pairs(), 2, 3)
    assert found["kind"] == "preference pairs"
    assert found["orders"]["shuffled"]["rows_computed"] == pytest.approx(real, abs=0.02)


def test_prompts(folder, saved_llama, capsys):
    arguments = "--batch-size", 2, "--accumulation", 4, "--generations", 4, "--completion-length", 8
    found, model = estimate(folder, prompts(), capsys, *arguments), AutoModelForCausalLM.from_pretrained(saved_llama)
    options = {"num_generations": 4, "max_completion_length": 8, "generation_kwargs": {"suppress_tokens": [2]}}
    parts = {"reward_funcs": lambda completions, **_: [float(i % 4) for i, _ in enumerate(completions)]}
    real = computed_in_an_epoch("GRPO", model, folder, prompts(), 2, 4, parts, **options)
    assert found["orders"]["shuffled"]["rows_computed"] == pytest.approx(real, abs=0.02)


def test_a_sample_stands_for_a_large_file(folder, capsys, monkeypatch):
    records, arguments = conversations(750), ("--batch-size", 2, "--accumulation", 4)
    whole = estimate(folder, records, capsys, *arguments)
    monkeypatch.setattr(drawing, "_MOST_RECORDS", 1024)
    sampled = estimate(folder, records, capsys, *arguments)
    assert (whole["sampled"], sampled["sampled"], sampled["records"]) == (3000, 1024, 3000)
    for order, wanted in whole["orders"].items():
        assert sampled["orders"][order] == pytest.approx(wanted, abs=0.02)


def test_a_spreadsheet_with_a_title_gives_the_same(folder, capsys):
    wanted = estimate(folder, pairs(), capsys, "--batch-size", 2)
    rows = ["My pairs", "Prompt;Chosen;Rejected", *(";".join(record.values()) for record in pairs())]
    (path := folder / "pairs.csv").write_text("\r\n".join(rows), encoding="utf-8-sig")
    assert main(["estimate", str(folder), "--data", str(path), "--batch-size", "2", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == wanted


def test_it_says_where_nothing_would_be_saved(folder, capsys):
    (path := folder / "data.jsonl").write_text("".join(f"{json.dumps({'text': words(x)})}\n" for x in tokens(16, 50)))
    assert main(["estimate", str(folder), "--data", str(path), "--batch-size", "4"]) == 0
    printed = capsys.readouterr().out
    assert printed.count("100%") == 3
    assert "would not help this job" in printed


def test_its_json_has_the_keys_of_the_frozen_sample(folder, capsys):
    frozen = json.loads((Path(__file__).parents[1] / "samples/estimate-v1.json").read_text())
    found = estimate(folder, pairs(), capsys, "--batch-size", 2, "--accumulation", 3)
    assert (found["format"], found["version"], found.keys()) == (frozen["format"], frozen["version"], frozen.keys())
    assert {order: x.keys() for order, x in found["orders"].items()} == {
        o: x.keys() for o, x in frozen["orders"].items()
    }


@pytest.mark.parametrize(
    ("records", "arguments", "message"),
    [
        ([], [], "has no records"),
        ([{"prompt": "w3"}], [], "pass --generations"),
        ([{"prompt": "w3"}], ["--generations", "4"], "pass both"),
        ([{"prompt": "w3"}], ["--generations", "3", "--completion-length", "4"], "no whole groups of 3"),
        ([{"text": "w3"}], ["--generations", "2", "--completion-length", "4"], "has no prompt"),
        ([{"chosen": "w3", "rejected": "w4"}, {"chosen": "w3"}], [], "lacks chosen or rejected"),
        ([{"input_ids": ["a"]}], [], "must list whole numbers"),
    ],
)
def test_bad_input(records, arguments, message, folder, capsys):
    (path := folder / "data.jsonl").write_text("".join(f"{json.dumps(x)}\n" for x in records))
    assert main(["estimate", str(folder), "--data", str(path), "--batch-size", "4", *arguments]) == 2
    assert message in capsys.readouterr().err
