"""`quantize`, and quantizing while loading."""

import copy
import gc
import pickle
import warnings
import weakref

import pytest
import torch
from backends import relative_error
from bof4_models import assert_same, dense_twin, load, logits, quantized_names
from models import FAMILIES, USUAL, build, tokens
from torch import nn
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

import centrifuge
from centrifuge import BOF4Config
from centrifuge._bof4 import on_cpu as bof4_on_cpu
from centrifuge._bof4.hf import replacing
from centrifuge.nn import BOF4Linear

pytestmark = pytest.mark.filterwarnings("ignore:BOF4 skipped")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.rare(when=lambda family: family not in USUAL)
def test_families_in_memory_while_loading_and_from_a_sharded_save(family, tmp_path, spy):
    stock, fused = build(family), spy(bof4_on_cpu.Product, "__call__")
    stock.save_pretrained(tmp_path / "dense")
    model = centrifuge.quantize(copy.deepcopy(stock))
    assert relative_error(logits(model), logits(dense_twin(model, stock))) < 1e-5
    assert len(fused) == len(quantized_names(model)) >= 8
    assert type(model.get_output_embeddings()) is nn.Linear
    streamed = load(tmp_path / "dense", quantization_config=BOF4Config())
    assert_same(streamed, model)
    for i, source in enumerate((model, streamed)):
        source.save_pretrained(tmp_path / str(i), max_shard_size=("20KB", "1GB")[i])
        again, report = load(tmp_path / str(i), output_loading_info=True)
        assert not any(report.values())
        assert_same(again, model)
        assert torch.equal(logits(again), logits(model))


def test_loading_never_holds_two_dense_layers(tmp_path):
    build().save_pretrained(tmp_path)
    seen = []

    def watch(name, weight, layer):
        gc.collect()
        assert not any(earlier() is not None for earlier in seen[:-1]), name
        seen.append(weakref.ref(weight))

    token = replacing.observer.set(watch)
    try:
        load(tmp_path, quantization_config=BOF4Config())
    finally:
        replacing.observer.reset(token)
    assert len(seen) == 14


@pytest.mark.parametrize("stored", [False, True])
def test_device_maps(stored, tmp_path):
    from transformers.integrations.accelerate import compute_module_sizes
    from transformers.modeling_utils import get_total_byte_count

    stock, options = build(), {} if stored else {"quantization_config": BOF4Config()}
    model = centrifuge.quantize(copy.deepcopy(stock))
    (model if stored else stock).save_pretrained(tmp_path / "model")
    mixed = dict.fromkeys(
        ["lm_head", *(f"model.{x}" for x in ("embed_tokens", "layers.0", "norm", "rotary_emb"))], "cpu"
    )
    for device_map in ("auto", "cpu", mixed | {"model.layers.1": "disk"}):
        loaded = load(tmp_path / "model", device_map=device_map, offload_folder=tmp_path / "offload", **options)
        assert relative_error(logits(loaded, tokens(2, 12).to(loaded.device)).cpu(), logits(model)) < 1e-3
    assert loaded.model.layers[1].mlp.up_proj.codes.is_meta
    # What transformers reserves on a GPU before it loads weights or an adapter.
    size = compute_module_sizes(model, model.hf_quantizer)[0][""]
    reserved = get_total_byte_count(model, dict.fromkeys(model.state_dict(), "gpu"), model.hf_quantizer)["gpu"]
    assert reserved == pytest.approx(size, rel=0.01)


def test_other_dtypes_classes_and_dequantizing(tmp_path):
    stock = build("gpt2")
    model = centrifuge.quantize(copy.deepcopy(stock), BOF4Config("bof4", "mae", 32))
    model.save_pretrained(tmp_path / "bof4")
    half = load(tmp_path / "bof4", dtype=torch.float16)
    assert half.config.quantization_config == BOF4Config("bof4", "mae", 32)
    assert half.transformer.h[0].mlp.c_fc.dequantize().dtype == logits(half).dtype == torch.float16
    assert relative_error(logits(half), logits(model)) < 1e-2
    assert len(quantized_names(AutoModel.from_pretrained(tmp_path / "bof4"))) == 8
    stock.save_pretrained(tmp_path / "dense")
    classifier = AutoModelForSequenceClassification.from_pretrained(
        tmp_path / "dense", quantization_config=BOF4Config()
    )
    assert type(classifier.score) is nn.Linear
    twin = dense_twin(model, stock)
    model.dequantize().save_pretrained(tmp_path / "back")
    assert_same(load(tmp_path / "back"), twin)


def test_generate_with_sparse_prefill_and_a_compiled_model(spy):
    from centrifuge._quoka import on_cpu

    stock, sparse = build().eval(), spy(on_cpu, "attention")
    model = centrifuge.quantize(copy.deepcopy(stock))
    with torch.no_grad():
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(compiled(tokens(1, 5), use_cache=False).logits, logits(model, tokens(1, 5)))
    got, want = (
        centrifuge.patch_prefill(m, 16, chunk=8, dense_tail=8).generate(
            tokens(1, 90), max_new_tokens=6, do_sample=False
        )
        for m in (model, dense_twin(model, stock))
    )
    assert torch.equal(got, want)
    assert len(sparse) == 4


def test_a_skip_list_adds_to_the_default(tmp_path):
    stock, config = build("qwen2"), BOF4Config(skip=["layers.0", "layers.*.self_attn", "up_proj"])
    stock.save_pretrained(tmp_path)
    for model in (centrifuge.quantize(stock, config), load(tmp_path, quantization_config=config)):
        assert quantized_names(model) == {"model.layers.1.mlp.gate_proj", "model.layers.1.mlp.down_proj"}
        assert model.lm_head.weight is model.model.embed_tokens.weight
    with pytest.raises(ValueError, match=r"\['proj'\], which match no module"):
        centrifuge.quantize(build(), BOF4Config(skip="proj"))


def test_weights_that_are_left_are_named():
    def model():
        return nn.ModuleDict({"linear": nn.Linear(64, 64), "conv": nn.Conv1d(8, 8, 3)})

    with pytest.warns(UserWarning, match=r"skipped conv\.weight:"):
        centrifuge.quantize(model())
    with warnings.catch_warnings(action="error"):
        centrifuge.quantize(model(), BOF4Config(skip=["conv"]))


def test_a_plain_model_with_shared_layers_hooks_and_calibration():
    shared, tied, calls = nn.Linear(64, 64), [nn.Linear(64, 64) for _ in range(2)], []
    tied[1].weight = tied[0].weight
    handle = shared.register_forward_hook(lambda module, *_: calls.append(type(module)))
    model = centrifuge.quantize(nn.Sequential(shared, shared, *tied), calibration=torch.randn(200, 64))
    assert model[0] is model[1]
    assert [type(m) for m in model] == [BOF4Linear, BOF4Linear, nn.Linear, nn.Linear]
    model(torch.randn(64))
    handle.remove()
    model(torch.randn(64))
    assert calls == [nn.Linear] * 2 + [BOF4Linear] * 2


def test_calibration_brings_the_model_closer_in_one_pass():
    stock, sample, held_out = build(), tokens(12, 100, seed=2) % 9, tokens(4, 100, seed=3) % 9
    plain, fitted = (centrifuge.quantize(copy.deepcopy(stock), calibration=x) for x in (None, sample))
    assert fitted.training
    errors = [relative_error(logits(model, held_out), logits(stock, held_out)) for model in (plain, fitted)]
    assert errors[1] < 0.7 * errors[0]
    calls = []
    stock.model.layers[0].register_forward_hook(lambda *_: calls.append(1))
    assert_same(centrifuge.quantize(stock, calibration=list(sample)), fitted)
    assert len(calls) == len(sample)


def test_calibration_on_text(saved_model):
    text, tokenizer = "Some text to calibrate on. " * 20, AutoTokenizer.from_pretrained(saved_model)
    ids = list(torch.tensor(tokenizer.encode(text)).split(256))
    got = centrifuge.quantize(load(saved_model), calibration=text, tokenizer=tokenizer)
    assert_same(got, centrifuge.quantize(load(saved_model), calibration=ids))


def test_a_failure_leaves_the_model_as_it_was(tmp_path):
    model = build()
    model.model.layers[1].mlp.up_proj.weight.detach()[3, 4] = torch.inf
    model.save_pretrained(tmp_path)
    before, skipping = copy.deepcopy(model), BOF4Config(skip="up_proj")
    for message, attempt in {
        r"layers\.1\.mlp\.up_proj\.weight has NaN": lambda: centrifuge.quantize(model),
        r"model\.layers\.1\.mlp\.up_proj\.weight has NaN": lambda: load(tmp_path, quantization_config=BOF4Config()),
        r"inputs to model\.layers\.1\.mlp\.down_proj": lambda: centrifuge.quantize(
            model, skipping, calibration=tokens()
        ),
        "tokenizer too": lambda: centrifuge.quantize(model, skipping, calibration="text"),
        "calibration is empty": lambda: centrifuge.quantize(model, skipping, calibration=[]),
        "already quantized": lambda: centrifuge.quantize(centrifuge.quantize(build())),
        "no nn.Linear": lambda: centrifuge.quantize(nn.Sequential(nn.ReLU())),
    }.items():
        with pytest.raises(ValueError, match=message):
            attempt()
    assert_same(model, before)
    assert not hasattr(model.config, "quantization_config")
    assert not any(m._forward_pre_hooks for m in model.modules())


class Own(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.table, self.first = nn.Embedding(97, 64), nn.Linear(64, 64)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(64, 97), nn.Linear(97, 64)) for _ in range(2))
        self.heads = nn.ModuleDict({f"of_{count}": nn.Linear(64, count) for count in outputs})


@pytest.mark.parametrize("outputs", [[97], [128], [2], [97, 1]])
def test_the_heads_of_a_plain_model_stay_dense(outputs):
    model = centrifuge.quantize(Own(outputs))
    dense = [m for m in model.modules() if type(m) is nn.Linear]
    assert dense == list(model.heads.values())


def test_a_state_dict_with_a_4_bit_head_still_loads():
    stored, model = (centrifuge.quantize(Own([97])) for _ in range(2))
    stored.heads["of_97"] = head = centrifuge.nn.BOF4Linear.from_linear(stored.heads["of_97"])
    (model := pickle.loads(pickle.dumps(model))).load_state_dict(stored.state_dict())
    assert torch.equal(model.heads["of_97"].weight, head.dequantize())
