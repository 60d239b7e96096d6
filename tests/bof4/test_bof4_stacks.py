"""What other libraries ask of a quantized model: counts, gradients, offloading, dtypes."""

import contextlib
import copy

import accelerate
import pytest
import torch
from accelerate import init_empty_weights, load_checkpoint_and_dispatch
from backends import relative_error
from bof4_experts import mixture
from bof4_models import load, logits
from models import build, tokens
from safetensors.torch import save_file
from tiny import tiny
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import centrifuge
from centrifuge._bof4 import on_cpu
from centrifuge._bof4.hf import replacing
from centrifuge._runtime import native
from centrifuge.nn import BOF4Linear

peft = pytest.importorskip("peft")


class Clamped(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).clamp(max=1e4)


def test_a_subclass_is_quantized_if_it_only_multiplies_and_adds():
    model = centrifuge.quantize(build("falcon", bias=True))
    assert isinstance(model.transformer.h[0].mlp.dense_h_to_4h, BOF4Linear)
    assert not replacing.is_plain(Clamped(4, 4))


def test_requires_grad_is_as_it_was_after_dequantizing(tmp_path):
    stock = mixture("qwen3_moe")
    stock.model.layers[0].self_attn.requires_grad_(False)
    model = copy.deepcopy(centrifuge.quantize(copy.deepcopy(stock)))
    model.save_pretrained(tmp_path)
    for each in (stock, model):
        each.model.layers[1].mlp.requires_grad_(False)
    flags = [{name: p.requires_grad for name, p in m.named_parameters()} for m in (model.dequantize(), stock)]
    assert flags[0] == flags[1]
    assert all(p.requires_grad for p in load(tmp_path).dequantize().parameters())


def test_training_a_4_bit_weight_names_the_way_out(tmp_path):
    centrifuge.quantize(build()).save_pretrained(tmp_path)
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["up_proj"])
    for attempt in (lambda model: model.requires_grad_(True), lambda model: peft.get_peft_model(model, config)):
        with pytest.raises(NotImplementedError, match=r"4-bit weights cannot be trained.*skip"):
            attempt(load(tmp_path))


def offloaded(folder, **options):
    places = {"model.layers.1": "disk"} | dict.fromkeys(("model.layers.0", "lm_head"), "cpu")
    places |= dict.fromkeys((f"model.{x}" for x in ("embed_tokens", "norm", "rotary_emb")), "cpu")
    return load(folder, device_map=places, offload_folder=folder / "offload", **options)


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("stored", [False, True])
def test_offloaded_layers_run_save_and_dequantize(tmp_path, family, stored):
    model = centrifuge.quantize(mixture(family))
    (model if stored else mixture(family)).save_pretrained(tmp_path)
    other = offloaded(tmp_path, **{} if stored else {"quantization_config": centrifuge.BOF4Config()})
    assert torch.equal(logits(other), logits(model))
    other.save_pretrained(tmp_path / "again")
    assert torch.equal(logits(load(tmp_path / "again")), logits(model))
    other.dequantize()
    for _ in range(2):
        assert relative_error(logits(other), logits(model)) < 1e-5
    assert all(p.is_meta for p in other.model.layers[1].parameters())


@pytest.mark.parametrize("way", ["cpu_offload", "disk_offload"])
def test_accelerates_own_offloading(tmp_path, way):
    model = centrifuge.quantize(mixture("gpt_oss"))
    want, arguments = logits(model), [tmp_path] * (way == "disk_offload")
    getattr(accelerate, way)(model, *arguments, execution_device=torch.device("cpu"))
    assert torch.equal(logits(model), want)
    assert relative_error(logits(model.dequantize()), want) < 1e-5


def test_an_adapter_loads_onto_an_offloaded_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # PEFT writes a copy of the weights, by a path that lost its first slash
    model = centrifuge.quantize(build())
    model.save_pretrained(tmp_path)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    base = offloaded(tmp_path)
    places = {f"base_model.model.{name}": place for name, place in base.hf_device_map.items()}
    other = peft.PeftModel.from_pretrained(base, tmp_path / "adapter", device_map=places, offload_dir=tmp_path / "more")
    torch.testing.assert_close(logits(other), logits(model))


@pytest.mark.parametrize("wanted", [torch.bfloat16, "int8"][: 1 + bool(native.best_isa())])
def test_the_compute_dtype(tmp_path, spy, wanted):
    centrifuge.quantize(mixture("qwen3_moe"), centrifuge.BOF4Config(compute_dtype=wanted)).save_pretrained(tmp_path)
    model, ways, ids = peft.prepare_model_for_kbit_training(load(tmp_path)), spy(on_cpu, "way"), tokens(1, 4)
    got = [model(ids).logits for _ in range(2)]
    assert set(ways) == {(torch.float32, True) if wanted == "int8" else (torch.bfloat16, False)}
    assert torch.equal(*got)
    assert 1e-4 < relative_error(got[0], centrifuge.quantize(mixture("qwen3_moe"))(ids).logits) < 5e-2


def test_the_folder_says_what_to_import(tmp_path):
    model = centrifuge.quantize(build())
    model.save_pretrained(tmp_path)
    assert "import centrifuge" in (tmp_path / "README.md").read_text()
    (tmp_path / "README.md").write_text("mine")
    model.save_pretrained(tmp_path)
    model.dequantize().save_pretrained(tmp_path / "dense")
    assert ((tmp_path / "README.md").read_text(), (tmp_path / "dense/README.md").exists()) == ("mine", False)


@pytest.mark.parametrize(("options", "dense"), [({}, True), ({"vision": True}, False)])
@pytest.mark.filterwarnings("ignore:BOF4 skipped")
def test_vision_towers(options, dense):
    model = centrifuge.quantize(tiny("qwen3_5", AutoModelForImageTextToText), centrifuge.BOF4Config(**options))
    counts = [sum(isinstance(m, BOF4Linear) for m in x.modules()) for x in (model.model.visual, model.get_decoder())]
    assert (counts[0] == 0, counts[1] > 0) == (dense, True)


def test_trl_is_stopped_from_sampling_with_vllm():
    generation = pytest.importorskip("trl.generation.vllm_generation")
    with pytest.raises(NotImplementedError, match="use_vllm=False"):
        generation.VLLMGeneration(model=centrifuge.quantize(build()), accelerator=None, processing_class=None)


@pytest.mark.parametrize("family", ["qwen2", "gpt_oss"])
@pytest.mark.parametrize(("start", "places"), [("empty", "auto"), ("empty", "disk"), ("full", None), ("full", "disk")])
def test_accelerates_own_loader(tmp_path, family, places, start):
    model = centrifuge.quantize(mixture(family))
    model.save_pretrained(tmp_path, max_shard_size="40KB" if places == "auto" else "1GB")
    if start == "empty":
        with init_empty_weights():
            other = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path))
        other.tie_weights()
    else:
        other = centrifuge.quantize(mixture(family), centrifuge.BOF4Config(block_size=32))
    if places == "disk":
        places = {"model.layers.1": "disk"} | dict.fromkeys(("model.layers.0", "lm_head"), "cpu")
        places |= dict.fromkeys((f"model.{x}" for x in ("embed_tokens", "norm", "rotary_emb")), "cpu")
    other = load_checkpoint_and_dispatch(other, str(tmp_path), places, offload_folder=tmp_path / "disk", strict=True)
    assert torch.equal(logits(other), logits(model))
    other.save_pretrained(tmp_path / "again")
    assert torch.equal(logits(load(tmp_path / "again")), logits(model))


@pytest.mark.parametrize("file", ["own.pt", "pytorch_model.bin", "own.safetensors"])
@pytest.mark.parametrize("places", [None, {"": "cpu"}, {"0": "disk", "1": "cpu", "2": "cpu"}])
def test_accelerates_loader_on_layers_of_your_own(tmp_path, file, places):
    def own():
        return torch.nn.Sequential(BOF4Linear(64, 128), torch.nn.ReLU(), BOF4Linear(128, 8, bias=False))

    model, x = own(), torch.randn(3, 64)
    (save_file if file.endswith("safetensors") else torch.save)(model.state_dict(), tmp_path / file)
    with init_empty_weights() if places else contextlib.nullcontext():
        other = own()
    checkpoint = tmp_path if file.endswith("bin") else tmp_path / file
    other = load_checkpoint_and_dispatch(other, str(checkpoint), places, offload_folder=tmp_path / "disk", strict=True)
    assert torch.equal(other(x), model(x))


def test_from_pretrained_on_a_file_of_torch_save(tmp_path):
    model = centrifuge.quantize(build())
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert torch.equal(logits(load(tmp_path)), logits(model))
