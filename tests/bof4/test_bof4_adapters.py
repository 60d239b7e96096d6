"""Merging an adapter, and finding its 4-bit base again."""

import copy
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from backends import relative_error
from models import build, tokens
from qlora import adapted, logits, peft, trained_on
from transformers import AutoModelForCausalLM

import centrifuge
from centrifuge._bof4.hf.base import Base, OtherBase
from centrifuge.cli._shared.errors import UsageError
from centrifuge.cli._shared.loading import Source

SAMPLES = Path(__file__).parents[1] / "samples"
load = AutoModelForCausalLM.from_pretrained
pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


def four_bit_layers(model):
    return [m for m in model.modules() if isinstance(m, centrifuge.nn.BOF4Linear)]


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {}),
        ("gpt2", {}),
        ("qwen2", {"use_dora": True}),
        ("qwen2", {"target_modules": ["q_proj"], "lora_bias": True}),
    ],
)
@pytest.mark.parametrize("safe", [False, True])
def test_merging_keeps_all_of_a_small_adapter(family, config, safe, tmp_path):
    base = centrifuge.quantize(build(family))
    before, model = logits(base), adapted(base, 0.003, **config)
    effect = logits(model) - before
    merged = model.merge_and_unload(safe_merge=safe)
    merged.save_pretrained(tmp_path)
    assert not four_bit_layers(merged)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())
    for each in (merged, load(tmp_path)):
        assert relative_error(logits(each) - before, effect) < 2e-3


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize("targets", [["lm_head"], ["embed_tokens", "up_proj"]])
def test_an_adapter_on_one_of_two_tied_matrices(targets, tmp_path):
    model = adapted(centrifuge.quantize(build(tie_word_embeddings=True)), target_modules=targets)
    want = logits(model)
    model.merge_and_unload().save_pretrained(tmp_path)
    assert relative_error(logits(load(tmp_path)), want) < 1e-5


def test_merging_after_the_rest_was_cast_to_fp32():
    model = adapted(peft.prepare_model_for_kbit_training(centrifuge.quantize(build().bfloat16())))
    want = logits(model)
    assert relative_error(logits(model.merge_and_unload()), want) < 1e-5


@pytest.mark.parametrize("kind", ["lora", "ia3"])
def test_unmerging_brings_the_very_codes_back(kind):
    base = centrifuge.quantize(build())
    layers = four_bit_layers(base)
    model = adapted(base) if kind == "lora" else peft.get_peft_model(base, peft.IA3Config(init_ia3_weights=False))
    want = logits(model)
    model.merge_adapter()
    assert len(four_bit_layers(model)) < len(layers)
    assert relative_error(logits(model), want) < 1e-5
    model.unmerge_adapter()
    assert four_bit_layers(model) == layers
    assert torch.equal(logits(model), want)


def four_bit_state(model):
    state = {name.replace(".base_layer", ""): x for name, x in model.state_dict().items()}
    return {name.removeprefix("base_model.model."): x for name, x in state.items() if not x.is_floating_point()}


@pytest.mark.parametrize("case", ["at load", "in memory", "calibrated", "calibrated at load", "checkpoint", "bfloat16"])
def test_the_very_base_is_had_again(case, saved_llama, tmp_path):
    model = adapted(trained_on(case, saved_llama, tmp_path))
    model.save_pretrained(folder := tmp_path / "adapter")
    assert (folder / "bof4_base.safetensors").exists() == ("calibrated" in case)
    again = [Source(str(folder)).model(dtype="auto")]
    if case != "checkpoint":
        base = load(saved_llama, quantization_config=centrifuge.BOF4Config.from_adapter(folder))
        again.append(peft.PeftModel.from_pretrained(base, folder))
        again[-1].save_pretrained(tmp_path / "resumed")
        assert Base.of(tmp_path / "resumed").source == Base.of(folder).source
    for each in again:
        torch.testing.assert_close(four_bit_state(each), four_bit_state(model), rtol=0, atol=0)
    assert torch.equal(logits(again[0]), logits(model))


def test_an_adapter_that_transformers_itself_holds(saved_llama, tmp_path):
    model = trained_on("calibrated", saved_llama, tmp_path)
    model.add_adapter(peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(Source(str(tmp_path)).model()), logits(model))


def test_a_runs_checkpoints_share_one_copy_of_a_calibrated_base(saved_llama, tmp_path):
    model, files = adapted(trained_on("calibrated", saved_llama, tmp_path)), []
    for name in "abbc":
        model.save_pretrained(tmp_path / name)
        files.append((tmp_path / name / "bof4_base.safetensors").stat().st_ino)
    assert len(set(files)) == 1
    for name in "abc":
        shutil.rmtree(tmp_path / name)
    model.save_pretrained(tmp_path / "d")
    assert torch.equal(logits(Source(str(tmp_path / "d")).model()), logits(model))


@pytest.mark.parametrize("fault", ["moved", "replaced", "weights deleted", "changed before quantizing"])
def test_a_base_that_cannot_be_rebuilt(fault, saved_llama, tmp_path):
    dense, folder = shutil.copytree(saved_llama, tmp_path / "dense"), tmp_path / "adapter"
    base = load(dense)
    if fault == "changed before quantizing":
        base.model.layers[1].mlp.up_proj.weight.data.mul_(1.01)
    base = centrifuge.quantize(base, calibration=tokens() if fault == "weights deleted" else None)
    base.save_pretrained(tmp_path / "kept")
    (model := adapted(base)).save_pretrained(folder)
    want = logits(model)
    (folder / "bof4_base.safetensors").unlink(missing_ok=True)
    if fault in ("moved", "replaced"):
        dense.rename(tmp_path / "elsewhere")
    if fault == "replaced":
        build(initializer_range=0.33).save_pretrained(dense)
    with pytest.raises(UsageError, match=r"[Pp]ass --base"):
        Source(str(folder)).model()
    assert torch.equal(logits(Source(str(folder), str(tmp_path / "kept")).model()), want)


def test_another_machines_rounding_is_told_from_another_base(saved_llama, tmp_path):
    adapted(model := trained_on("at load", saved_llama, tmp_path)).save_pretrained(tmp_path)
    base, layer = Base.of(tmp_path), four_bit_layers(model)[0]
    assert base.check(model) == 0
    layer.codes.data[0, 0, 0] ^= 1
    assert 0 < base.check(model) < 0.01
    layer.codes.data[:, 0, 1] ^= 1
    with pytest.raises(OtherBase, match="q_proj"):
        base.check(model)


def test_peft_warns_of_another_base_and_a_dense_adapter_has_no_record(saved_llama, tmp_path):
    adapted(trained_on("at load", saved_llama, tmp_path)).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="these are dense.*from_adapter"):
        dense = peft.PeftModel.from_pretrained(load(saved_llama), tmp_path)
    with pytest.warns(UserWarning, match="4-bit weights were others"):
        peft.PeftModel.from_pretrained(trained_on("calibrated", saved_llama, None), tmp_path)
    dense.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="not saved from a model with BOF4 weights"):
        centrifuge.BOF4Config.from_adapter(tmp_path)


def test_version_1_of_the_record_opens(tmp_path):
    base = Base.of(folder := SAMPLES / "bof4-base-v1")
    assert (base.source, base.dtype) == ("weights", "float32")
    stock = load(SAMPLES / "bof4-v2")
    want = logits(stock)
    dense = copy.deepcopy(stock).dequantize()
    dense.save_pretrained(tmp_path)
    again = load(tmp_path, quantization_config=centrifuge.BOF4Config.from_adapter(folder))
    assert base.check(again) == 0
    assert torch.equal(logits(again), want)
    record = json.loads((folder / "bof4_base.json").read_text())
    (tmp_path / "bof4_base.json").write_text(json.dumps(record | {"version": 2}))
    with pytest.raises(NotImplementedError, match="upgrade Centrifuge"):
        Base.of(tmp_path)


def test_the_manuals_loftq_start_is_the_best_of_its_rank():
    manual = (Path(__file__).parents[2] / "docs/quantize.md").read_text()
    (recipe,) = (x for x in re.findall(r"```python\n(.*?)```", manual, re.DOTALL) if "linalg.svd" in x)
    model = build()
    tuned = adapted(centrifuge.quantize(copy.deepcopy(model)), 0.0, lora_alpha=16)
    layer, dense = (x.get_decoder().layers[1].mlp.up_proj for x in (tuned, model))
    sizes = torch.linalg.svdvals(dense.weight - layer.base_layer.dequantize())
    exec(recipe, {"model": model, "tuned": tuned, "centrifuge": centrifuge, "torch": torch})
    torch.testing.assert_close((layer(torch.eye(64)).T - dense.weight).norm(), sizes[4:].norm())
