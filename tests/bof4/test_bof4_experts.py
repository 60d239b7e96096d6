"""Mixtures of experts: quantizing, saving, loading, calibrating and QLoRA."""

import contextlib
import copy
import pickle

import pytest
import torch
from backends import Ops, relative_error
from bof4_experts import adapted, mixture
from bof4_models import load, logits
from bof4_v1 import saved_as_version_1
from models import checkpointed, gradient_error, step_error, tokens
from safetensors.torch import load_file, save_file

import centrifuge
from centrifuge._bof4 import grouped, on_cpu
from centrifuge._bof4.hf.experts import BOF4Experts
from centrifuge._hf.wrapper import Hook
from centrifuge.cli._shared import machine

peft = pytest.importorskip("peft")
MIXTURES = "qwen3_moe", "mixtral", "gpt_oss", "deepseek_v3"
mixtures = pytest.mark.parametrize("family", MIXTURES)
rare = pytest.mark.rare(when=lambda family: family in ("mixtral", "deepseek_v3"))


def dequantized(model):
    return copy.deepcopy(model).dequantize()


@mixtures
def test_every_way_gives_one_model(family, tmp_path, spy):
    stock, calls = mixture(family), spy(on_cpu, "grouped")
    stock.save_pretrained(tmp_path / "dense")
    model = centrifuge.quantize(copy.deepcopy(stock))
    want, twin = logits(model), dequantized(model)
    assert len(calls) == 2 * sum(isinstance(m, BOF4Experts) for m in model.modules()) > 0
    assert [type(m) for m in twin.modules()] == [type(m) for m in stock.modules()]
    assert (
        1e-3
        < relative_error(twin.state_dict()[key := "model.layers.1.mlp.experts.down_proj"], stock.state_dict()[key])
        < 0.1
    )
    assert relative_error(want, logits(twin)) < 1e-5
    model.save_pretrained(tmp_path / "saved")
    other = centrifuge.quantize(mixture(family, initializer_range=0.3))
    other.load_state_dict(model.state_dict())
    as_read = load(tmp_path / "dense", quantization_config=centrifuge.BOF4Config())
    for each in (load(tmp_path / "saved"), as_read, other, pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(each.state_dict(), model.state_dict(), rtol=0, atol=0)
        assert torch.equal(logits(each), want)
        assert each.num_parameters() == stock.num_parameters()
    assert model.generate(tokens(), max_new_tokens=3).equal(twin.generate(tokens(), max_new_tokens=3))


def test_nearly_all_of_the_decoder_is_quantized():
    sizes = {"hidden_size": 512, "moe_intermediate_size": 256, "num_experts": 8, "num_hidden_layers": 1}
    stock = mixture("qwen3_moe", **sizes, head_dim=64)
    _quantize = pytest.importorskip("centrifuge.cli._quantize")
    with _quantize.tallying() as tallies:
        count = sum(p.numel() for p in stock.model.layers.parameters())
        centrifuge.quantize(stock)
    total = _quantize.total(tallies.values())
    assert total.weights / count > 0.97
    assert total.bits < 4.45


def test_the_dense_experts_of_version_1_are_named_when_it_is_saved_again(tmp_path):
    want = logits(saved_as_version_1(mixture("mixtral"), tmp_path / "old"))
    load(tmp_path / "old").save_pretrained(tmp_path / "new")
    model = load(tmp_path / "new")
    assert model.config.quantization_config.skip == ["experts"]
    assert not any(isinstance(m, BOF4Experts) for m in model.modules())
    assert torch.equal(logits(model), want)


@pytest.mark.parametrize("name", ["down_proj", "down_proj_column_scales", "gate_up_proj_bias", "gate_up_proj_codes"])
def test_a_missing_tensor_is_named(tmp_path, name):
    centrifuge.quantize(mixture("gpt_oss")).save_pretrained(tmp_path)
    tensors = {key: x.clone() for key, x in load_file(tmp_path / "model.safetensors").items()}
    del tensors[f"model.layers.1.mlp.experts.{name}"]
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match=rf"experts\.{name} is missing"):
        load(tmp_path)


@mixtures
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.rare(
    when=lambda family, checkpointing: family in MIXTURES[1::2] or (checkpointing and family != "gpt_oss")
)
def test_qlora_with_adapters_on_the_experts(family, checkpointing):
    model = centrifuge.quantize(mixture(family))
    twin, model = adapted(dequantized(model)), adapted(model)
    assert model.get_nb_trainable_parameters() == twin.get_nb_trainable_parameters()
    if checkpointing:
        checkpointed(model)
    for each in (model, twin):
        each(input_ids=tokens(), labels=tokens()).loss.backward()
    assert gradient_error(model, twin) < 1e-4
    for _ in range(2):
        assert step_error(centrifuge.patch(model, 0.5), twin, tokens(), input_ids=tokens()) < 1e-4


@pytest.mark.parametrize("is_hooked", [False, True])
def test_the_filtered_backward_repeats_no_product(is_hooked):
    model = centrifuge.patch(adapted(centrifuge.quantize(mixture("qwen3_moe"))), 0.5)
    for layer in model.get_decoder().layers if is_hooked else ():
        layer.mlp.register_forward_hook(Hook(lambda *_: None))  # as a library's, which leaves the layer whole
    loss = model(input_ids=tokens(), labels=tokens()).loss
    with Ops() as ops:
        loss.backward()
    kept = centrifuge.last_step(model).rows["computed"]
    assert [(len(x), transposed) for x, *_, transposed, _ in ops.calls[grouped._PRODUCT]] == [(2 * kept, True)] * 4


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_an_adapter_reloads_on_either_model_and_merges(family, tmp_path):
    base = centrifuge.quantize(mixture(family))
    model = peft.get_peft_model(
        copy.deepcopy(base), peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    )
    model = model if family == "qwen3_moe" else adapted(copy.deepcopy(base))
    assert any("experts" in name for name, p in model.named_parameters() if p.requires_grad)
    model.save_pretrained(tmp_path)
    want = logits(model)
    for each in (dequantized(base), copy.deepcopy(base)):
        with (
            contextlib.nullcontext() if getattr(each, "is_quantized", False) else pytest.warns(match="these are dense")
        ):
            assert relative_error(logits(peft.PeftModel.from_pretrained(each, tmp_path)), want) < 1e-5
    with model.disable_adapter():
        assert torch.equal(logits(model), logits(base))
    model.merge_adapter()
    assert relative_error(logits(model), want) < 1e-5
    model.unmerge_adapter()
    assert torch.equal(logits(model), want)
    assert relative_error(logits(model.merge_and_unload()), want) < 1e-5


def test_experts_compile_whole():
    model = centrifuge.quantize(mixture("gpt_oss")).model.layers[0].mlp.eval()
    x = torch.randn(1, 5, 64)
    torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(x), model(x))


@rare
@pytest.mark.parametrize("family", [*MIXTURES, "gpt2"])
def test_calibrating_from_disk_is_as_in_memory_and_helps(family, tmp_path):
    stock, text = mixture(family), tokens(8, 64, seed=2)
    stock.save_pretrained(tmp_path / "dense", max_shard_size="100KB")
    model = load(tmp_path / "dense", quantization_config=centrifuge.BOF4Config(calibration=text))
    fitted = centrifuge.quantize(copy.deepcopy(stock), calibration=text)
    torch.testing.assert_close(model.state_dict(), fitted.state_dict(), rtol=0, atol=0)
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(load(tmp_path / "saved")), logits(fitted))
    if family != "gpt2":
        seen, plain = [], centrifuge.quantize(copy.deepcopy(stock))
        stock.model.layers[1].mlp.experts.register_forward_hook(lambda _, args, y: seen.append((args, y)))
        stock.eval()(text)
        errors = [relative_error(m.model.layers[1].mlp.experts(*seen[0][0]), seen[0][1]) for m in (fitted, plain)]
        assert errors[0] < 0.95 * errors[1]


def test_experts_that_the_text_never_reaches():
    stock = mixture("qwen3_moe", num_experts=16)
    with pytest.warns(UserWarning, match=r"never reached some of model\.layers\.\*\.mlp\.experts"):
        model = centrifuge.quantize(copy.deepcopy(stock), calibration=tokens(1, 3))
    got, want = (m.model.layers[0].mlp.experts.down_proj for m in (dequantized(model), stock))
    assert max(map(relative_error, got, want)) < 0.15


@pytest.mark.parametrize("calibration", [None, tokens(2, 32)])
@pytest.mark.filterwarnings("ignore:The calibration never")
def test_the_dense_model_never_exists(tmp_path, calibration):
    stock = mixture("qwen3_moe", num_hidden_layers=12, num_experts=16, moe_intermediate_size=64)
    stock.save_pretrained(tmp_path)
    with machine.peak_memory(torch.device("cpu")) as peak:
        model = load(tmp_path, quantization_config=centrifuge.BOF4Config(calibration=calibration))
    result, layer = (sum(p.nbytes for p in m.parameters()) for m in (model, stock.model.layers[0]))
    statistics = 4 * 64**2 * (2 * 16 + 4) * (calibration is not None)
    mapped = (tmp_path / "model.safetensors").stat().st_size * (1 + bool(statistics))  # the profiler counts these
    assert layer < peak.bytes - mapped < result + 2 * layer + statistics
