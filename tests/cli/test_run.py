"""`centrifuge run`, in processes of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from models import build, tokens, words

import centrifuge
from centrifuge.cli._shared.cases import word_tokenizer

RUN = "-m", "centrifuge", "run"
TORCHRUN = "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1", "--rdzv-backend=c10d"
TORCHRUN += ("--rdzv-endpoint=127.0.0.1:0",)
SCRIPT = """
import sys
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
ids = [{"input_ids": list(range(i, i + 24)), "labels": list(range(i, i + 24))} for i in range(16)]
options = {"use_cpu": True, "max_steps": 1, "logging_steps": 1, "report_to": [], "save_strategy": "no"}
model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
trainer = Trainer(model, TrainingArguments("out", **options), train_dataset=ids)
trainer.train()
print(f"kept {trainer.state.log_history[0]['kept_share']}.")
"""


def python(folder, *arguments):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300, check=False
    )


def test_trls_own_command_on_a_bof4_checkpoint(tmp_path):
    pytest.importorskip("trl")
    centrifuge.quantize(build()).save_pretrained(tmp_path / "model")
    tokenizer = word_tokenizer(97)
    tokenizer.eos_token = "w2"
    tokenizer.save_pretrained(tmp_path / "model")
    (tmp_path / "data").mkdir()
    (tmp_path / "data/train.jsonl").write_text("\n".join(json.dumps({"text": words(x)}) for x in tokens(8, 23)))
    settings = {"model_name_or_path": "model", "dataset_name": "data", "output_dir": "out", "use_peft": True}
    settings |= {"use_cpu": True, "bf16": False, "max_steps": 1, "logging_steps": 1, "report_to": "none"}
    (tmp_path / "sft.yaml").write_text("".join(f"{key}: {json.dumps(x)}\n" for key, x in settings.items()))
    done = python(tmp_path, *RUN, "--drop", "0.75", "--verify", "trl", "sft", "--config", "sft.yaml")
    assert done.returncode == 0, done.stderr
    assert "centrifuge run: patched PeftModelForCausalLM. With drop=0.75, the gradient is approximate." in done.stderr
    assert "The gradients differ because drop makes the gradient approximate" in done.stderr
    assert json.loads((tmp_path / "out/centrifuge.json").read_text())["exact"] is False
    state = json.loads((tmp_path / "out/checkpoint-1/trainer_state.json").read_text())
    assert state["log_history"][0]["kept_share"] == pytest.approx(0.25, abs=0.02)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("launch", "ranks"),
    [((*TORCHRUN, *RUN), 2), ((*RUN, *TORCHRUN), 2), (("-m", "accelerate.commands.launch", "--cpu", *RUN), 1)],
)
def test_under_and_around_a_launcher(tmp_path, saved_llama, launch, ranks):
    (tmp_path / "train.py").write_text(SCRIPT)
    done = python(tmp_path, *launch, "train.py", saved_llama)
    assert done.stdout.count("kept 1.0.") == ranks, done.stderr
    assert "The gradient is exact" in done.stderr
    assert "nothing was patched" not in done.stderr


PRECOMPUTING = """
import sys, torch, trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
models = [AutoModelForCausalLM.from_pretrained(sys.argv[1]) for _ in range(2)]
tokenizer, shapes, linear = AutoTokenizer.from_pretrained(sys.argv[1], eos_token="w2"), [], torch.nn.functional.linear
torch.nn.functional.linear = lambda x, *others: shapes.append(tuple(x.shape[:2])) or linear(x, *others)
data = Dataset.from_list([{"prompt": "w3 " * 40, "chosen": "w4", "rejected": "w5"}])
arguments = trl.DPOConfig("out", use_cpu=True, bf16=False, precompute_ref_log_probs=True, report_to=[])
trl.DPOTrainer(*models, arguments, train_dataset=data, processing_class=tokenizer)
print("rows", shapes[-2])
"""


def test_dpos_precomputed_reference_shares_before_any_training(tmp_path, saved_llama):
    pytest.importorskip("trl")
    (tmp_path / "train.py").write_text(PRECOMPUTING)
    done = python(tmp_path, *RUN, "train.py", saved_llama)
    assert "rows (1, 44)" in done.stdout, done.stdout + done.stderr


def test_the_bare_command_is_exact_whatever_the_default_callbacks(tmp_path, saved_llama):
    rebinding = "from transformers import trainer\ntrainer.DEFAULT_CALLBACKS = trainer.DEFAULT_CALLBACKS[:1]"
    (tmp_path / "train.py").write_text(rebinding + SCRIPT)
    done = python(tmp_path, *RUN, "train.py", saved_llama)
    assert "centrifuge: Of 192 tokens, padding included, 100.0% were computed in full." in done.stderr
    assert "kept 1.0." in done.stdout, done.stderr
    assert "centrifuge run: patched LlamaForCausalLM. The gradient is exact." in done.stderr


def test_the_script_runs_as_under_python(tmp_path):
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools/beside.py").write_text("")
    (tmp_path / "tools/a.py").write_text("import beside, sys; print(__name__, sys.argv, 'torch' in sys.modules)")
    done = python(tmp_path, *RUN, "--drop", "0", "tools/a.py", "--drop", "x", "-m", "y", "--", "-h")
    assert done.stdout == "__main__ ['tools/a.py', '--drop', 'x', '-m', 'y', '--', '-h'] False\n"
    assert (done.returncode, done.stderr.count("no transformers Trainer trained")) == (0, 1)


def test_child_processes_are_watched_and_keep_their_own_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('theirs')")
    child = "import sys; print([x.theirs for x in sys.meta_path if hasattr(x, 'theirs')][0])"
    (tmp_path / "a.py").write_text(
        "import os, subprocess, sys; os.environ['PYTHONPATH'] += os.pathsep + os.getcwd()\n"
        f"subprocess.run([sys.executable, '-c', {child!r}])"
    )
    assert python(tmp_path, *RUN, "a.py").stdout == "theirs\ntransformers.trainer\n"


@pytest.mark.parametrize(
    ("arguments", "code", "status", "said"),
    [
        (["a.py"], "raise SystemExit(7)", 7, ""),
        (["sh", "-c", "exit 5"], "", 5, ""),
        (["sh", "-c", "kill -TERM $$"], "", 143, ""),
        (["-m", "a"], "open('absent')", 1, "FileNotFoundError"),
        (["b.py"], "", 2, "there is no script b.py, and no such command"),
        (["-m", "b.c"], "", 2, "there is no module b.c"),
        (["--select", "loss", "a.py"], "", 2, "Add --drop 0.5"),
        (["--check-recomputation", "--drop", "0.5", "a.py"], "", 2, "leave it or --drop out"),
        ([], "", 2, "name a script"),
    ],
)
def test_failures(tmp_path, arguments, code, status, said):
    (tmp_path / "a.py").write_text(code)
    done = python(tmp_path, *RUN, *arguments)
    assert (done.returncode, said in done.stderr, "nothing was patched" in done.stderr) == (status, True, False)


@pytest.mark.parametrize(
    ("name", "content", "mode"),
    [
        ("./job.slurm", "#!/bin/sh\n#SBATCH -N 1\necho ran $1", 0o755),
        ("job.slurm", "#!/usr/bin/env sh\necho ran $1", 0o644),
        ("job.sh", "echo ran $1", 0o644),
        ("./job", "echo ran $1", 0o755),
        ("./job", "#!/usr/bin/env python3\nimport sys; print('ran', sys.argv[1])", 0o644),
        ("job", "import sys; print('ran', sys.argv[1])", 0o644),
    ],
)
def test_it_starts_what_a_shell_would(tmp_path, name, content, mode):
    (tmp_path / name).write_text(content)
    (tmp_path / name).chmod(mode)
    done = python(tmp_path, *RUN, name, "a")
    assert (done.returncode, done.stdout) == (0, "ran a\n"), done.stderr


def test_another_python_with_variables_and_open_files(tmp_path):
    """A virtual environment's Python is a link, and loses its packages if that is followed."""
    (tmp_path / "a.py").write_text("import os, sys; print(sys.prefix, os.environ['A'], open(sys.argv[1]).read())")
    line = f"{sys.executable} -m centrifuge run A=1 {sys.executable} a.py <(printf b)"
    done = python(tmp_path, "-c", f"import os; os.execlp('bash', 'bash', '-c', {line!r})")
    assert done.stdout == f"{sys.prefix} 1 b\n", done.stderr


@pytest.mark.parametrize(
    ("content", "mode", "cause"),
    [
        (b"#!/bin/sh\r\necho\r\n", 0o755, "has Windows' line ends"),
        (b"#!/no/shell\n", 0o755, "names /no/shell to run it"),
        (b"\x7fELF\0\0", 0o755, "Exec format error"),
        (b"\x7fELF\0\0", 0o644, "chmod +x"),
        (b"model: a b\n", 0o644, "is no Python script, and has no #! line"),
    ],
)
def test_what_cannot_start_gets_one_line(tmp_path, content, mode, cause):
    (tmp_path / "job").write_bytes(content)
    (tmp_path / "job").chmod(mode)
    done = python(tmp_path, *RUN, "./job")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr
    assert cause in done.stderr


def test_a_job_that_it_cannot_help_trains_as_it_would_have(tmp_path):
    """Each job there is compared with the same one without the launcher."""
    done = python(tmp_path, *RUN, "--drop", "0.5", "--group-by-prefix", Path(__file__).with_name("unhelped_jobs.py"))
    assert done.returncode == 0, done.stderr
    said = [line for line in done.stderr.splitlines() if line.startswith("centrifuge run:")]
    for start, cause in (
        ("Linear trains without Centrifuge", "Expected a transformers causal language model"),
        ("T5ForConditionalGeneration trains without", ""),
        ("LlamaForCausalLM trains without", "Set sequence_parallel_size to 1"),
        ("LlamaForCausalLM trains without", "has a module backward hook"),
        ("the samples are not grouped", "samples by SequentialSampler"),
    ):
        assert any(line.startswith(f"centrifuge run: {start}") and cause in line for line in said), said
    assert "nothing was patched" not in done.stderr


def test_grouping_by_prefix(tmp_path, saved_llama):
    script = SCRIPT.replace("list(range(i, i + 24))", "[i % 4 + 3] * 40 + [i]").replace("'kept_share'", "'rows/shared'")
    (tmp_path / "train.py").write_text(
        script.replace('"max_steps": 1', '"max_steps": 1, "per_device_train_batch_size": 4')
    )
    done = python(tmp_path, *RUN, "--group-by-prefix", "train.py", saved_llama)
    assert f"kept {120 / 164}." in done.stdout, done.stderr


def test_checking_the_recomputation(tmp_path, saved_llama):
    """One layer goes wrong in the second step's recomputation."""
    fault = """
import itertools
mlp, calls = model.model.layers[1].mlp, itertools.count(1)
mlp.forward = lambda x, stock=mlp.forward: stock(x) + (trainer.state.global_step == 1 and next(calls) == 2)
"""
    script = SCRIPT.replace('"max_steps": 1', '"max_steps": 2, "gradient_checkpointing": True')
    (tmp_path / "train.py").write_text(script.replace("trainer.train()", fault + "trainer.train()"))
    done = python(tmp_path, *RUN, "--check-recomputation", "train.py", saved_llama)
    assert done.returncode == 1
    assert "On rank 0, on cpu, model.layers.1 (LlamaDecoderLayer) gave another output" in done.stderr
