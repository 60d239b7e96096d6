"""`centrifuge export`."""

import signal
import subprocess
import sys
import time

import pytest
import torch
from backends import relative_error
from models import build, tokens
from qlora import adapted, logits, trained_on
from safetensors.torch import load_file
from tiny import tiny
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import centrifuge
from centrifuge.cli import _export
from centrifuge.cli._main import main
from centrifuge.cli._shared.machine import peak_memory

load = AutoModelForCausalLM.from_pretrained
pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:.*tie")


def export(source, out, *options):
    return main(["export", str(source), str(out), *options])


def shapes(folder):
    return {name: x.shape for file in folder.glob("model*.safetensors") for name, x in load_file(file).items()}


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "gpt_oss", "vision"])
@pytest.mark.parametrize("adapter", [False, True])
def test_it_has_the_originals_layout_and_the_tuned_models_logits(family, adapter, tmp_path):
    auto = AutoModelForImageTextToText if family == "vision" else AutoModelForCausalLM
    (tiny("qwen3_5", auto) if family == "vision" else build(family)).save_pretrained(tmp_path / "dense")
    config = centrifuge.BOF4Config(skip=["conv1d"] * (family == "vision"))
    model = auto.from_pretrained(tmp_path / "dense", quantization_config=config)
    experts = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"], "target_modules": ["q_proj"]}
    model = adapted(model, **experts if family in ("mixtral", "gpt_oss") else {}) if adapter else model
    model.save_pretrained(tmp_path / "source")
    assert export(tmp_path / "source", tmp_path / "out") == 0
    assert shapes(tmp_path / "out") == shapes(tmp_path / "dense")
    assert relative_error(logits(auto.from_pretrained(tmp_path / "out")), logits(model)) < 1e-4


@pytest.mark.parametrize(
    ("base", "options"),
    [
        ("calibrated", {"use_dora": True}),
        ("checkpoint", {"modules_to_save": ["lm_head", "input_layernorm"]}),
        ("tied", {"target_modules": ["lm_head", "q_proj"]}),
        ("dense", {}),
        ("tied dense", {"target_modules": ["embed_tokens"]}),
    ],
)
def test_other_adapters(base, options, saved_llama, tmp_path):
    if "tied" in base:
        build(tie_word_embeddings=True).save_pretrained(saved_llama := tmp_path / "tied")
    model = adapted(load(saved_llama) if "dense" in base else trained_on(base, saved_llama, tmp_path), **options)
    for p in (p for name, p in model.named_parameters() if "modules_to_save" in name):
        p.data.mul_(1.2)
    model.save_pretrained(tmp_path / "source")
    assert export(tmp_path / "source", tmp_path / "out") == 0
    assert relative_error(logits(load(tmp_path / "out")), logits(model)) < 1e-5


@pytest.fixture(scope="module")
def tuned(saved_llama, tmp_path_factory):
    model = adapted(trained_on("at load", saved_llama, None))
    model.save_pretrained(folder := tmp_path_factory.mktemp("adapter"))
    return folder, logits(model)


def test_it_loads_without_centrifuge(tuned, tmp_path):
    assert export(tuned[0], tmp_path / "out") == 0
    script = "import sys; sys.modules['centrifuge'] = None; import torch, transformers as t\n"
    script += "t.AutoTokenizer.from_pretrained('out').convert_tokens_to_ids('w7') == 7 or sys.exit(1)\n"
    script += (
        f"torch.save(t.AutoModelForCausalLM.from_pretrained('out')(torch.tensor({tokens().tolist()})).logits, 'x')"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert relative_error(torch.load(tmp_path / "x"), tuned[1]) < 1e-5
    assert not any(b"bof4" in file.read_bytes().lower() for file in (tmp_path / "out").glob("*.json"))


def test_another_dtype_is_rounded_once(tuned, tmp_path):
    for name in ("float32", "bfloat16"):
        assert export(tuned[0], tmp_path / name, "--dtype", name) == 0
    wide, narrow = (load(tmp_path / name, dtype="auto") for name in ("float32", "bfloat16"))
    torch.testing.assert_close(narrow.state_dict(), wide.bfloat16().state_dict(), rtol=0, atol=0)


def test_the_dense_model_never_exists(tmp_path):
    dense = build(num_hidden_layers=16, hidden_size=128, intermediate_size=512)
    size = sum(p.nbytes for p in dense.parameters())
    centrifuge.quantize(dense).save_pretrained(tmp_path / "base")
    adapted(load(tmp_path / "base")).save_pretrained(tmp_path / "source")
    with peak_memory(torch.device("cpu")) as peak:
        assert export(tmp_path / "source", tmp_path / "out") == 0
    assert 0.1 < peak.bytes / size < 0.35


def test_refusals_and_failures_leave_nothing(tuned, saved_llama, tmp_path, capsys, monkeypatch):
    def refused(cause, source, *options):
        assert export(source, tmp_path / "out", *options) == 2
        assert cause in capsys.readouterr().err
        assert not any(tmp_path.iterdir())

    def full(*_):
        raise OSError("No space left on device")

    refused("plain checkpoint already", saved_llama)
    refused("is a whole model", saved_llama, "--base", str(saved_llama))
    monkeypatch.setattr(_export, "_plain", full)
    refused("No space left", tuned[0])
    assert export(tuned[0], saved_llama) == 2
    assert "not an empty folder" in capsys.readouterr().err


def test_a_process_that_is_killed_outright_leaves_nothing(tmp_path):
    script = "import os, pathlib; from centrifuge.cli._shared.writing import new_folder\n"
    script += "with new_folder(pathlib.Path('out')) as x: (x / 'shard').write_text('a'); os.kill(os.getpid(), 9)"
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=False).returncode == -signal.SIGKILL
    deadline = time.monotonic() + 30
    while any(tmp_path.iterdir()) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("command", ["quantize {source} {out}", "compare {source} --bof4 --data {data}"])
def test_a_tuned_model_is_rounded_again_only_after_an_export(command, tuned, tmp_path, capsys):
    (tmp_path / "a.txt").write_text("w3 w4 w5 w6")
    assert main(command.format(source=tuned[0], out=tmp_path / "out", data=tmp_path / "a.txt").split()) == 2
    assert "run `centrifuge export`" in capsys.readouterr().err
