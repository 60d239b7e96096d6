"""All commands share one loader of models and one reader of data."""

import json
import os
import shutil
import signal

import pytest
import torch
from models import tokens, words
from safetensors.torch import load_file, save_file
from saved_adapters import adapter_of
from tiny import tiny
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

import centrifuge
from centrifuge.cli import _score
from centrifuge.cli._compare import samples
from centrifuge.cli._main import main
from centrifuge.cli._shared.cases import word_tokenizer
from centrifuge.cli._shared.loading import Source

peft = pytest.importorskip("peft")
COMMANDS = {
    "score": "score {data} --model {model} --out {out} --device cpu",
    "quantize": "quantize {model} {out} --device cpu",
    "calibrate": "quantize {model} {out} --calibrate {data} --device cpu",
    "compare": "compare {model} --bof4 --data {data} --device cpu",
}


@pytest.fixture
def command(tmp_path):
    (tmp_path / "data.jsonl").write_text("\n".join(json.dumps({"text": words(x)}) for x in tokens()))

    def run(name, model, data="data.jsonl"):
        return main(COMMANDS[name].format(model=model, data=tmp_path / data, out=tmp_path / name).split())

    return run


def saved(model, folder):
    tokenizer = word_tokenizer(97)
    tokenizer.eos_token = "w2"
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def vision(tmp_path_factory):
    return saved(tiny("qwen3_5", AutoModelForImageTextToText), tmp_path_factory.mktemp("vision"))


@pytest.mark.parametrize("case", ["plain", "more tokens", "4-bit base", "vision", "decoder of vision"])
def test_an_adapter_gives_the_logits_that_training_left(tmp_path, saved_llama, vision, case):
    base = vision if "vision" in case else saved_llama
    if case == "4-bit base":
        base = saved(centrifuge.quantize(AutoModelForCausalLM.from_pretrained(base)), tmp_path / "base")
    auto = AutoModelForImageTextToText if case == "vision" else AutoModelForCausalLM
    trained = adapter_of(base, tmp_path / "adapter", auto, 3 * (case == "more tokens"))
    got = Source(str(tmp_path / "adapter")).model()(tokens()).logits
    torch.testing.assert_close(got, trained(tokens()).logits, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", COMMANDS)
def test_an_adapter_of_a_vision_language_model(command, tmp_path, vision, name):
    adapter_of(vision, tmp_path / "adapter", AutoModelForImageTextToText)
    assert command(name, tmp_path / "adapter") in ((0, 1, 3) if name == "compare" else (0,))
    if name == "quantize":
        want = centrifuge.quantize(Source(str(tmp_path / "adapter")).model())(tokens()).logits
        written = Source(str(tmp_path / name))
        assert written.adapter is None
        assert written.tokenizer.get_vocab()["w7"] == 7
        torch.testing.assert_close(written.model()(tokens()).logits, want)


@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.parametrize(
    ("fault", "cause"),
    [("missing", "no weights for"), ("shape", "config makes it"), ("cut", "cannot load"), ("adapter", "not fit")],
)
def test_a_damaged_model(command, tmp_path, saved_llama, capsys, name, fault, cause):
    folder = tmp_path / "model"
    adapter_of(saved_llama, folder) if fault == "adapter" else shutil.copytree(saved_llama, folder)
    AutoTokenizer.from_pretrained(saved_llama, eos_token="w2").save_pretrained(folder)
    (path,) = folder.glob("*.safetensors")
    tensors = {key: x.clone() for key, x in load_file(path).items()}
    key = next(key for key in tensors if "up_proj" in key)
    tensors |= {key: tensors[key][:-1]} if fault == "shape" else {}
    save_file({k: x for k, x in tensors.items() if k != key or fault in ("shape", "cut")}, path, {"format": "pt"})
    os.truncate(path, path.stat().st_size - 9 * (fault == "cut"))
    assert command(name, folder) == 2
    last = capsys.readouterr().err.splitlines()[-1]
    assert cause in last
    assert not (tmp_path / name).exists()


@pytest.mark.parametrize("name", ["score", "calibrate", "compare"])
@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("a.csv", "Title,,\nid,body,more\n1,w3,w4", "pass them as --fields"),
        ("a.parquet", "w3", "no Parquet file"),
        ("a.jl", r'{"text": "\ud83d"}', "surrogate"),
    ],
)
def test_bad_data(command, tmp_path, saved_model, capsys, name, file, content, cause):
    (tmp_path / file).write_text(content)
    assert command(name, saved_model, file) == 2
    assert cause in capsys.readouterr().err


def test_equal_text_is_equal():
    assert samples.is_right("Caf\u00e9, I think", ("cafe\u0301",), "start")
    assert samples.is_right("CAFE\u0301", ("caf\u00e9",), "start")
    assert not samples.is_right("cafe\u0301", ("cafe",), "start")


@pytest.mark.parametrize("name", ["score", "quantize"])
def test_sigterm_leaves_nothing_behind(command, tmp_path, saved_model, monkeypatch, name):
    owner, method = (_score, "_scored") if name == "score" else (Source, "model")
    monkeypatch.setattr(owner, method, lambda *_, **__: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        command(name, saved_model)
    assert [path.name for path in tmp_path.iterdir()] == ["data.jsonl"]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
