"""The `bof4` method under vLLM's weight loaders, against the same checkpoint in transformers."""

import itertools
import json
import os
from pathlib import Path

import pytest
import torch
from bof4_v1 import saved_as_version_1
from models import GQA, tokens
from safetensors.torch import load_file, save_file
from tiny import tiny as any_tiny
from transformers import AutoModelForCausalLM
from vllm_engine import ON_GPU, OPTIONS, engine, expected, generated, tiny

import centrifuge
from centrifuge._bof4 import on_cpu
from centrifuge._bof4.vllm.quantization import BOF4Quantization
from centrifuge.nn import BOF4Linear

pytestmark = pytest.mark.skipif(ON_GPU, reason="compares in fp32; test_vllm_gpu.py covers a GPU")
PROMPT = tokens(1, 12)[0]


def saved(folder, family="llama", **options):
    model = centrifuge.quantize(tiny(family), centrifuge.BOF4Config(outlier_quantile=0.5, **options))
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("family", "code"),
    [
        *itertools.product(["qwen2", "phi3"], ["vllm", "transformers"]),
        *itertools.product(["llama", "qwen3", "mistral", "gemma2", "gemma3_text", "olmo2", "granite"], ["auto"]),
        *itertools.product(["gpt2", "gpt_neox"], ["auto"]),
    ],
)
def test_a_checkpoint_gives_what_it_does_in_transformers(tmp_path, spy, family, code):
    want = expected(saved(tmp_path, family), PROMPT)
    with engine(tmp_path, model_impl=code) as llm:
        kernel = spy(on_cpu.Product, "__call__")
        assert [want] == generated(llm, [PROMPT]) != [expected(tiny(family), PROMPT)]
    assert len(kernel) >= 3 * 3 * 4  # steps, layers, and products


@pytest.mark.parametrize("skip", [["k_proj", "down_proj"], ["layers.1"]])
def test_skipped_layers_stay_dense_even_within_a_fused_one(tmp_path, skip):
    want = expected(saved(tmp_path, "qwen2", skip=skip, block_size=32, variant="nf4"), PROMPT)
    with engine(tmp_path) as llm:
        assert generated(llm, [PROMPT]) == [want]


def test_a_dense_checkpoint_is_quantized_as_it_loads(tmp_path):
    tiny().save_pretrained(tmp_path)
    with engine(tmp_path, quantization="bof4") as llm:
        assert generated(llm, [PROMPT]) == [expected(centrifuge.quantize(tiny()), PROMPT)]


def test_two_ranks_with_both_methods(tmp_path, monkeypatch):
    """The MLP's 96 columns are cut inside a block."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    model, batch = centrifuge.patch_prefill(saved(tmp_path, "qwen2"), **OPTIONS), [PROMPT, tokens(1, 80)[0]]
    with engine(tmp_path, tensor_parallel_size=2, worker_extension_cls="vllm_engine.Worker") as llm:
        assert generated(llm, batch) == [expected(model, x) for x in batch]
        assert llm.collective_rpc("stored_rows") == [[(96, 2), (128, 1)], [(96, 2), (128, 2)]]


def test_under_torch_compile(tmp_path, spy):
    model, batch = centrifuge.patch_prefill(saved(tmp_path), **OPTIONS), [PROMPT, tokens(1, 80)[0]]
    want = [expected(model, x) for x in batch]
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    with engine(tmp_path, enforce_eager=False) as llm:
        kernel = spy(on_cpu.Product, "__call__")
        assert generated(llm, batch) == want
    assert kernel
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs


def test_the_compiler_sees_no_shape_that_depends_on_the_weights(ranks):
    graphs = []
    for whole in (layer(40, 200), layer(40, 200)):
        (shard,) = ranks(1, lambda x, **more: x.ColumnParallelLinear(200, 40, **more), {None: whole})
        torch._dynamo.reset()
        compiled = torch.compile(shard, fullgraph=True, backend=lambda graph, inputs: graphs.append(inputs) or graph)
        torch.testing.assert_close(compiled(torch.eye(200)).T, whole.dequantize())
        assert shard.weight.dtype == torch.float32
    assert [x.shape for x in graphs[0]] == [x.shape for x in graphs[1]]
    assert len(graphs[0]) == 2


def test_a_model_that_takes_its_dtype_from_a_linear(tmp_path):
    sizes = {"head_dim": 32, "vocab_size_per_layer_input": 256, "activation_sparsity_pattern": [0.0] * 4}
    model = centrifuge.quantize(any_tiny("gemma3n_text", **sizes, num_kv_shared_layers=0).eval())
    model.save_pretrained(tmp_path / "small")
    model.dequantize().save_pretrained(tmp_path / "dense")
    found = []
    for name in ("small", "dense"):
        with engine(tmp_path / name) as llm:
            found += generated(llm, [PROMPT])
    torch.testing.assert_close(*found, atol=2e-4, rtol=0)


def test_vllms_lora_adapters(tmp_path):
    import peft
    from vllm.lora.request import LoRARequest

    model = saved(tmp_path / "base", "qwen2")
    plain = expected(model, PROMPT)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    with engine(tmp_path / "base", quoka={}, enable_lora=True) as llm:
        request = LoRARequest("adapter", 1, str(tmp_path / "adapter"))
        assert generated(llm, [PROMPT], lora_request=request) == [expected(model.eval(), PROMPT)] != [plain]
        assert generated(llm, [PROMPT]) == [plain]


MIXTURES = {
    "qwen3_moe": {**GQA, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96},
    "mixtral": {},
    "gpt_oss": {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
    "deepseek_v3": {
        "head_dim": 8, "qk_nope_head_dim": 24, "v_head_dim": 32, "topk_method": "noaux_tc", "scoring_func": "sigmoid",
    },
}  # fmt: skip


def mixture(family):
    return tiny(family, **MIXTURES[family])


@pytest.mark.parametrize("family", MIXTURES)
@pytest.mark.parametrize("way", ["stored", "two ranks", "dense"])
def test_mixtures_of_experts(tmp_path, monkeypatch, spy, family, way):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    monkeypatch.setenv("VLLM_MLA_DISABLE", "1")  # its kernels need a GPU
    model, calls = centrifuge.quantize(mixture(family)), spy(on_cpu, "grouped")
    (mixture(family) if way == "dense" else model).save_pretrained(tmp_path)
    options = {"tensor_parallel_size": 2, "worker_extension_cls": "vllm_engine.Worker"} if way == "two ranks" else {}
    with engine(tmp_path, "TRITON_ATTN", quantization="bof4", **options) as llm:
        if options:
            llm.collective_rpc("count_grouped_products")
        got = generated(llm, [PROMPT])
        counts = llm.collective_rpc("grouped_products") if options else [len(calls)]
    assert [count > 0 for count in counts] == [True] * (2 if options else 1)
    assert got == [expected(model, PROMPT)]


def test_version_1_and_its_copy_in_version_2(tmp_path):
    want = expected(saved_as_version_1(tiny(), tmp_path / "old"), PROMPT)
    AutoModelForCausalLM.from_pretrained(tmp_path / "old").save_pretrained(tmp_path / "new")
    for name in ("old", "new"):
        with engine(tmp_path / name) as llm:
            assert generated(llm, [PROMPT]) == [want]


def test_the_dense_experts_of_both_are_left_to_vllm(tmp_path):
    """Its own kernels for them need its compiled code, so no engine runs here."""
    from vllm.model_executor.layers.fused_moe import RoutedExperts

    saved_as_version_1(mixture("mixtral"), tmp_path / "old")
    AutoModelForCausalLM.from_pretrained(tmp_path / "old").save_pretrained(tmp_path / "new")
    for name in ("old", "new"):
        stored = json.loads((tmp_path / name / "config.json").read_text())["quantization_config"]
        method_of = BOF4Quantization.from_config(stored).get_quant_method
        assert method_of(RoutedExperts.__new__(RoutedExperts), "model.layers.0.block_sparse_moe.experts") is None


@pytest.fixture
def ranks(monkeypatch):
    """ranks(size, make, stored) builds each rank's layer by `make`, and loads it as vLLM's models do."""
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers import linear
    from vllm.model_executor.layers.quantization import get_quantization_config
    from vllm.plugins import load_general_plugins

    def build(size, make, stored):
        load_general_plugins()
        monkeypatch.setattr(linear, "get_tensor_model_parallel_world_size", lambda: size)
        for rank in range(size):
            monkeypatch.setattr(linear, "get_tensor_model_parallel_rank", lambda rank=rank: rank)
            with set_current_vllm_config(VllmConfig()):
                config = get_quantization_config("bof4").from_config({})
                layer = make(linear, quant_config=config, bias=False, return_bias=False, prefix="layer")
                for shard, module in stored.items():
                    for name, tensor in module.state_dict().items():
                        inbox = getattr(layer, name)
                        inbox.weight_loader(inbox, tensor, *[shard] * (shard is not None))
                layer.quant_method.process_weights_after_loading(layer)
            yield layer

    return build


@pytest.mark.parametrize(
    ("prefix", "dense"),
    [
        ("language_model.model.layers.0.mlp.gate_up_proj", False),
        ("model.layers.0.mlp.gate", True),
        ("visual.blocks.0.attn.proj", True),
        ("vision_tower.encoder.layers.0.mlp.fc1", True),
        ("audio_tower.layers.0.fc1", True),
        ("multi_modal_projector.linear_1", True),
    ],
)
def test_routers_and_encoders_of_a_dense_checkpoint_stay_dense(prefix, dense):
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers.linear import ColumnParallelLinear

    weight, options = torch.randn(8, 64), {"bias": False, "return_bias": False, "disable_tp": True}
    with set_current_vllm_config(VllmConfig()):
        made = ColumnParallelLinear(64, 8, quant_config=BOF4Quantization(), prefix=prefix, **options)
        made.weight.weight_loader(made.weight, weight)
        made.quant_method.process_weights_after_loading(made)
    assert (torch.equal(made.weight, weight), hasattr(made, "bof4")) == (dense, not dense)


def layer(rows, columns):
    dense = torch.nn.Linear(columns, rows, bias=False)
    dense.weight.data.normal_().pow_(3)
    return BOF4Linear.from_linear(dense)


@pytest.mark.parametrize("fused_on_disk", [False, True])
@pytest.mark.parametrize("size", [1, 2, 8])
def test_qkv_shards_and_repeated_kv_heads(ranks, size, fused_on_disk):
    stored = {None: layer(96, 70)} if fused_on_disk else {"v": layer(16, 70), "q": layer(64, 70), "k": layer(16, 70)}
    q, k, v = torch.cat([stored[x].dequantize() for x in ([None] if fused_on_disk else "qkv")]).split([64, 16, 16])
    for rank, shard in enumerate(ranks(size, lambda x, **more: x.QKVParallelLinear(70, 8, 8, 2, **more), stored)):
        own = [x.chunk(min(size, 2))[rank * min(size, 2) // size] for x in (k, v)]
        torch.testing.assert_close(shard(torch.eye(70)).T, torch.cat([q.chunk(size)[rank], *own]))


@pytest.mark.parametrize(("size", "columns"), [(2, 256), (2, 200), (8, 168)])
def test_row_parallel_shards_cut_anywhere(ranks, size, columns):
    whole = layer(40, columns)
    shards = ranks(
        size, lambda x, **more: x.RowParallelLinear(columns, 40, reduce_results=False, **more), {None: whole}
    )
    torch.testing.assert_close(torch.cat([x(torch.eye(columns // size)) for x in shards]).T, whole.dequantize())


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        ({0: (32, 64)}, "got no weights for some of its rows"),
        ({0: (32, 64), 1: (32, 128)}, r"layer\[1\]\.weight holds"),
    ],
)
def test_a_part_that_is_absent_or_does_not_fit(ranks, stored, cause):
    stored = {shard: layer(*shape) for shard, shape in stored.items()}
    with pytest.raises(ValueError, match=cause):
        list(ranks(2, lambda x, **more: x.MergedColumnParallelLinear(64, [32, 32], **more), stored))


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("scales", None, "scales is missing"),
        ("scales", lambda x: torch.full_like(x, 255), "scales has NaN"),
        ("codes", lambda x: x[:-1], "no header of a layer"),
        ("weight", lambda x: x + 1, "upgrade Centrifuge"),
    ],
)
def test_a_damaged_checkpoint_is_named(tmp_path, name, change, cause):
    saved(tmp_path)
    tensors, key = load_file(tmp_path / "model.safetensors"), f"model.layers.1.self_attn.k_proj.{name}"
    tensors = {x: tensor.clone() for x, tensor in tensors.items()}
    tensor = tensors.pop(key)
    save_file(tensors | ({key: change(tensor)} if change else {}), tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=cause), engine(tmp_path):
        pass


def test_a_newer_format_is_refused(tmp_path):
    saved(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"]["format_version"] = 3
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="upgrade Centrifuge"), engine(tmp_path):
        pass


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("llama", {"cpu_offload_gb": 1}, "offloading"),
        ("falcon", {}, "rearranges"),
        ("mixtral", {"enable_lora": True, "quoka": {}}, "LoRA on experts"),
    ],
)
def test_refusals(tmp_path, family, options, cause):
    tiny(family).save_pretrained(tmp_path)
    with pytest.raises(NotImplementedError, match=cause), engine(tmp_path, quantization="bof4", **options):
        pass
