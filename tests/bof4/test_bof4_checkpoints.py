"""Stored BOF4 weights open whole, or are refused by name. And the command that writes them."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from bof4_models import assert_same, load, logits
from packaging.version import Version
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, PreTrainedModel

import centrifuge
from centrifuge._bof4 import on_cpu
from centrifuge.cli._main import main

SAMPLE = Path(__file__).parents[1] / "samples/bof4-v1"
LAYER = "model.layers.0.mlp.down_proj"


def as_the_docs_say(tensors, header, prefix):
    """docs/formats.md, a weight at a time."""
    get = {key.removeprefix(prefix): x for key, x in tensors.items()}
    version, rows, columns, block, *more = tensors[header].tolist()
    assert len(more) == 2 * (version - 1)
    levels, codes = get["levels"].view(torch.float32).tolist(), get["codes"].flatten(1).tolist()
    scales, values = (get[name].view(torch.bfloat16)[..., 0].tolist() for name in ("scales", "outlier_values"))
    weight = [
        [levels[codes[r][c // 2] >> c % 2 * 4 & 15] * scales[r][c // block] for c in range(columns)]
        for r in range(rows)
    ]
    for r in range(rows):
        for i in range(*get["outlier_starts"][r : r + 2].tolist()):
            weight[r][get["outlier_columns"][i]] = values[i]
    if version == 1:
        return torch.tensor(weight)
    return torch.tensor(weight).view(more[0] or 1, -1, columns) * get["column_scales"].view(torch.bfloat16).mT


def test_version_2_opens_whole():
    folder, stack = SAMPLE.with_name("bof4-v2"), "model.layers.0.mlp.experts.down_proj"
    model, stored = load(folder), load_file(folder / "model.safetensors")
    torch.testing.assert_close(model.state_dict(), stored, rtol=0, atol=0)
    layer, own = model.model.layers[0], "model.layers.0.self_attn.q_proj."
    assert torch.equal(layer.mlp.experts.dequantize("down_proj"), as_the_docs_say(stored, stack, f"{stack}_"))
    assert torch.equal(layer.self_attn.q_proj.dequantize(), as_the_docs_say(stored, f"{own}weight", own)[0])
    expected = torch.tensor(json.loads((folder / "logits.json").read_text()))
    torch.testing.assert_close(logits(model, torch.tensor([[1, 5, 3]]))[0, -1], expected, rtol=0, atol=1e-4)


def test_version_1_opens_whole(tmp_path):
    model, stored = load(SAMPLE), load_file(SAMPLE / "model.safetensors")
    torch.testing.assert_close(model.state_dict(), stored, rtol=0, atol=0)
    assert torch.equal(model.get_submodule(LAYER).dequantize(), as_the_docs_say(stored, f"{LAYER}.weight", f"{LAYER}."))
    expected = json.loads((SAMPLE / "logits.json").read_text())
    torch.testing.assert_close(
        logits(model, torch.tensor([[1, 5, 3]]))[0, -1], torch.tensor(expected), rtol=0, atol=1e-4
    )


@pytest.mark.parametrize("source", ["checkpoint", "pickle"])
def test_version_1_is_saved_as_version_2_with_the_same_weights(source, tmp_path):
    ids = torch.tensor([[1, 5, 3]])
    if source == "pickle" and Version(transformers.__version__) < Version("5.27"):
        pytest.skip("the pickle is from transformers 5.27")
    pickled = SAMPLE.with_name("pickles-v1") / "quantized.pt"
    model = load(SAMPLE) if source == "checkpoint" else torch.load(pickled, weights_only=False)["model"]
    want = logits(model, ids)
    model.save_pretrained(tmp_path)
    written = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert (written["format_version"], written["column_scales"], written["vision"]) == (2, False, True)
    torch.testing.assert_close(load(tmp_path).state_dict(), model.state_dict(), rtol=0, atol=0)
    assert torch.equal(logits(load(tmp_path), ids), want)


def changed(x, index, value):
    x = x.clone()
    x[index] = value
    return x


FAULTS = [
    *(
        (name, None)
        for name in ("weight", "codes", "scales", "levels", "outlier_starts", "outlier_columns", "outlier_values")
    ),
    ("weight", lambda x: changed(x, 0, 2)),
    ("weight", lambda x: changed(x, 2, 71)),
    ("codes", lambda x: x[:-1]),
    ("codes", lambda x: x.float()),
    ("codes", torch.zeros_like),
    ("scales", lambda x: x[:, :1]),
    ("scales", lambda x: changed(x, 0, 255)),
    ("levels", lambda x: x.flip(0)),
    ("levels", lambda x: changed(x, 15, -1)),
    ("outlier_starts", lambda x: changed(x, 5, 10**6)),
    ("outlier_starts", lambda x: changed(x, -1, 10**6)),
    ("outlier_columns", lambda x: changed(x, -1, 72)),
    ("outlier_columns", lambda x: changed(x, 0, -1)),
    ("outlier_columns", torch.zeros_like),
    ("outlier_values", lambda x: x[:-1]),
    ("outlier_values", lambda x: changed(x, 0, 255)),
]


@pytest.mark.parametrize(("name", "change"), FAULTS)
def test_a_faulty_tensor_is_named_before_any_kernel_runs(name, change, tmp_path, spy):
    tensors, key, launched = load_file(SAMPLE / "model.safetensors"), f"{LAYER}.{name}", spy(on_cpu, "_matrix")
    old = tensors.pop(key)
    tensors |= {key: change(old).contiguous()} if change else {}
    shutil.copy(SAMPLE / "config.json", tmp_path)
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    model = load(SAMPLE)
    for attempt in (lambda: load(tmp_path), lambda: model.load_state_dict(tensors, strict=False)):
        with pytest.raises(ValueError, match=f"^{key} "):
            attempt()
    assert not launched
    assert_same(model, load(SAMPLE))


@pytest.mark.parametrize(("lost", "named"), [(LAYER, f"{LAYER}.weight"), ("q_proj.bias", "q_proj.bias")])
def test_a_lost_layer_or_bias_is_not_drawn_at_random(lost, named, tmp_path):
    tensors = {key: x for key, x in load_file(SAMPLE / "model.safetensors").items() if lost not in key}
    shutil.copy(SAMPLE / "config.json", tmp_path)
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match=f"{named} is missing"):
        load(tmp_path)


def test_truncated_files_and_a_newer_format(tmp_path):
    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    whole = (SAMPLE / "model.safetensors").read_bytes()
    for length, message in (
        (len(whole) - 1, r"^model\.layers\.0\.\S+ is cut off"),
        (100, "safetensors is truncated"),
        (0, "is truncated"),
    ):
        (tmp_path / "model.safetensors").write_bytes(whole[:length])
        with pytest.raises(ValueError, match=message):
            load(tmp_path)
    config = json.loads((SAMPLE / "config.json").read_text())
    config["quantization_config"] |= {"format_version": 3, "a_later_option": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=r"version 3.*upgrade Centrifuge"):
        load(tmp_path)


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.rare(when=lambda first: first)
def test_import_centrifuge_is_all_it_takes_and_without_it_loading_fails(first):
    script = f"""
{"import centrifuge" * first}
from transformers import AutoModelForCausalLM as M
try:
    M.from_pretrained({str(SAMPLE)!r})
except RuntimeError:
    print("refused")
import centrifuge
print(type(M.from_pretrained({str(SAMPLE)!r}).get_submodule({LAYER!r})).__name__)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.split() == ["refused"] * (not first) + ["BOF4Linear"]


def test_other_libraries_are_changed_only_once_bof4_is_used():
    """Here the first use is an empty model from a checkpoint's config, which accelerate then fills."""
    script = f"""
import sys, accelerate, centrifuge, peft, models
from transformers import AutoConfig, AutoModelForCausalLM as M
def changed():
    return [name for name in ("accelerate", "adapters") if f"centrifuge._bof4.hf.{{name}}" in sys.modules]
model = centrifuge.patch(peft.get_peft_model(models.build(), peft.LoraConfig()), 0.5)
model(input_ids=models.tokens(), labels=models.tokens()).loss.backward()
print(len(changed()))
with accelerate.init_empty_weights():
    model = M.from_config(AutoConfig.from_pretrained({str(SAMPLE)!r}))
model.tie_weights()
model = accelerate.load_checkpoint_and_dispatch(model, {str(SAMPLE)!r}, {{"": "cpu"}})
print(len(changed()), type(model.get_submodule({LAYER!r})).__name__)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[1], text=True)
    assert printed.split() == ["0", "2", "BOF4Linear"]


def test_the_command(saved_model, tmp_path, capsys):
    out, stock = tmp_path / "new/bof4", load(saved_model)
    options = ["--device", "cpu", "--block-size", "32", "--no-outliers", "--skip", "c_fc"]
    assert main(["quantize", str(saved_model), str(out), *options]) == 0
    printed = capsys.readouterr().out
    model, name = load(out), "transformer.h.{}.attn.c_attn"
    assert_same(
        model,
        centrifuge.quantize(
            load(saved_model), centrifuge.BOF4Config(block_size=32, outlier_quantile=None, skip="c_fc")
        ),
    )
    assert AutoTokenizer.from_pretrained(out).encode("text") == AutoTokenizer.from_pretrained(saved_model).encode(
        "text"
    )
    ours, theirs = (torch.stack([m.get_submodule(name.format(i)).weight for i in (0, 1)]) for m in (model, stock))
    error = (ours - theirs.mT).norm() / theirs.norm()
    (line,) = (line.split() for line in printed.splitlines() if line.startswith(name.format("*")))
    assert line[1:] == ["24,576", "5.13", "0.00%", f"{error:.2%}"]
    assert f"to {sum(p.nbytes for p in model.parameters()) / 1e6:.2f} MB" in printed


def test_the_command_calibrates_alike_on_any_form_of_a_file(saved_model, tmp_path):
    text = "One line of text.\n\nAnd another one.\n" * 9
    for name, data in {"plain": text.encode(), "windows": text.replace("\n", "\r\n").encode("utf-8-sig")}.items():
        (tmp_path / f"{name}.txt").write_bytes(data)
        options = ["--calibrate", str(tmp_path / f"{name}.txt"), "--tokens", "300", "--device", "cpu"]
        assert main(["quantize", str(saved_model), str(tmp_path / name), *options]) == 0
    assert_same(load(tmp_path / "plain"), load(tmp_path / "windows"))
    assert not torch.equal(logits(load(tmp_path / "plain")), logits(centrifuge.quantize(load(saved_model))))


def test_the_command_refuses_and_leaves_nothing(saved_model, tmp_path, capsys, monkeypatch):
    def fill_the_disk(self, folder):
        (folder / "config.json").touch()
        raise OSError("No space left")

    monkeypatch.setattr(PreTrainedModel, "save_pretrained", fill_the_disk)
    for message, arguments in {
        "not an empty folder": [saved_model, saved_model],
        "already quantized": [SAMPLE, tmp_path / "out"],
        "match no module": [saved_model, tmp_path / "out", "--skip", "typo"],
        "--calibrate alone": [saved_model, tmp_path / "out", "--tokens", "9"],
        "No space left": [saved_model, tmp_path / "out"],
    }.items():
        assert main(["quantize", *map(str, arguments)]) == 2
        assert message in capsys.readouterr().err
    assert not any(tmp_path.iterdir())
