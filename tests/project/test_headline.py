"""The headline's trainer jobs, on tiny random models. The rehearsal of `make gpu-check` runs the others."""

import subprocess
import sys
from pathlib import Path

import jobs
import pytest
import torch

from centrifuge.cli._shared.results import Results

pytest.importorskip("trl")
CPU = torch.device("cpu")


def test_the_distinct_rows_of_a_conversation_are_its_last_samples():
    setup, history, lengths = jobs.Setup(CPU, None), [], []
    for i in range(5):
        history += [setup.prompt(i)[1], *setup.answer(i)]
        lengths.append(len(setup.tokenizer.apply_chat_template(history, return_dict=False)))
    step, _, rows = jobs.measure("turns", CPU, rounds=2).rows
    assert (rows.samples, rows.baseline_samples) == ([lengths[-1]] * 2, [sum(lengths)] * 2)
    assert (step.baseline, len(step.samples), len(step.baseline_samples)) == ("stock", 2, 2)


@pytest.mark.rare(when=lambda job: job != "chat_sft")
@pytest.mark.parametrize(
    ("job", "peers"),
    [
        ("chat_sft", ["packing"]),
        ("hybrid", ["one chat at a time"]),
        ("dpo", ["one pair at a time"]),
        ("grpo", ["one micro-batch"]),
        ("distillation", ["one prompt at a time"]),
    ],
)
def test_a_job_has_its_peers_and_rows_to_share(job, peers):
    *steps, rows = jobs.measure(job, CPU, rounds=1).rows
    assert [row.baseline for row in steps] == ["stock", *peers]
    assert 0 < rows.ratio["median"] < 0.8


@pytest.mark.exhaustive
def test_the_command_writes_the_results_the_table_and_the_plot(tmp_path):
    script, out = Path(jobs.__file__).with_name("headline.py"), tmp_path / "results.json"
    command = [sys.executable, script, "--results", out, "run", "--rounds", "1", "--jobs", "turns", "sharing"]
    assert "| SFT with a sample for each of five turns |" in subprocess.check_output(command, text=True)
    assert {row.suite for row in Results.read(out).rows} == {"turns", "sharing"}
    assert out.with_suffix(".png").exists()
