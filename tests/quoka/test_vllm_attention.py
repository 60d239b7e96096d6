"""The QUOKA back ends in vLLM's engine, against transformers with `patch_prefill`."""

from types import SimpleNamespace

import pytest
import torch
from models import tokens
from vllm_engine import ON_GPU, OPTIONS, engine, expected, generated, tiny

import centrifuge
from centrifuge._quoka import on_cpu
from centrifuge._quoka.options import make_rule
from centrifuge._quoka.vllm import attention, finding

pytestmark = pytest.mark.skipif(ON_GPU, reason="compares in fp32; test_vllm_gpu.py covers a GPU")
BACKENDS = pytest.mark.parametrize("backend", ["QUOKA", "QUOKA_TRITON"])


def prompts(*lengths):
    return [tokens(1, length, seed=length)[0] for length in lengths]


def saved(folder, family="llama", quoka=OPTIONS, **overrides):
    tiny(family, **overrides).save_pretrained(folder)
    return tiny(family, **overrides), centrifuge.patch_prefill(tiny(family, **overrides), **quoka)


@BACKENDS
def test_long_prefills_alone_leave_vllms_kernels(tmp_path, spy, backend):
    (dense, sparse), batch = saved(tmp_path), prompts(70, 9, 12, 90, 61, 5)
    want = [expected(sparse, x) for x in batch]
    with engine(tmp_path, backend) as llm:
        op, kernel = spy(attention, "quoka_paged_attention"), spy(on_cpu, "attention")
        assert generated(llm, batch[1:3]) == want[1:3]
        assert not op
        got = generated(llm, batch)
        assert sorted(length for call in op for length in call[4].diff().tolist()) == sorted([61, 70, 90] * 3)
        assert len(kernel) == len(op)
    assert got == want
    assert [x == expected(dense, prompt) for x, prompt in zip(got, batch, strict=True)] == [len(x) < 16 for x in batch]


@BACKENDS
def test_a_prompt_in_pieces_beside_a_decoding_request(tmp_path, backend):
    (_, sparse), (short, long) = saved(tmp_path), prompts(8, 150)
    with engine(tmp_path, backend, max_num_batched_tokens=64) as llm:
        assert generated(llm, [long]) == [expected(sparse, long, 64)]
        assert generated(llm, [short, long]) == [expected(sparse, short), expected(sparse, long, [56, 63, 31])]


def test_a_cached_prefix(tmp_path):
    (_, sparse), (long,) = saved(tmp_path), prompts(150)
    with engine(tmp_path, enable_prefix_caching=True) as llm:
        generated(llm, [long[:64]])
        assert generated(llm, [long]) == [expected(sparse, long, [64, 86])]


@pytest.mark.parametrize("layout", ["LBHNC", "LBNHC", "BLHNC", "BLNHC"])
def test_each_cache_layout(tmp_path, monkeypatch, spy, layout):
    monkeypatch.setenv("VLLM_KV_CACHE_LAYOUT", layout)
    (_, sparse), batch = saved(tmp_path), prompts(70, 9)
    with engine(tmp_path) as llm:
        op = spy(attention, "quoka_paged_attention")
        assert generated(llm, batch) == [expected(sparse, x) for x in batch]
    block, token, head, _ = op[0][1].stride()
    assert (head > token, block > 16 * 2 * 64) == (layout[2] == "H", layout[0] == "B")


@pytest.mark.parametrize(
    ("backend", "family", "quoka"),
    [
        ("QUOKA", "gemma2", OPTIONS),
        ("QUOKA_TRITON", "gemma3_text", OPTIONS),
        ("QUOKA", "granite", OPTIONS | {"rule": "paper", "budget": 0.4}),
        ("QUOKA", "gpt2", OPTIONS | {"backend": "triton"}),
    ],
)
def test_windows_caps_scales_and_options(tmp_path, backend, family, quoka):
    (dense, sparse), batch = saved(tmp_path, family, quoka | {"backend": "cpu"}), prompts(9, 100)
    with engine(tmp_path, backend, quoka) as llm:
        assert [expected(sparse, x) for x in batch] == generated(llm, batch) != [expected(dense, x) for x in batch]


DECODING = OPTIONS | {"decode_budget": 64}


@pytest.mark.parametrize(
    ("backend", "family", "quoka", "size"),
    [
        ("QUOKA", "llama", DECODING, 32),
        ("QUOKA", "gemma2", DECODING | {"budget": 1.0}, 64),
        ("QUOKA_TRITON", "llama", DECODING | {"backend": "triton"}, 32),
    ],
)
def test_decoding(tmp_path, backend, family, quoka, size):
    (_, sparse), batch = saved(tmp_path, family, quoka | {"backend": "cpu"}), prompts(127, 9, 200)
    want = [expected(sparse, x) for x in batch]
    with engine(tmp_path, backend, quoka, block_size=size) as llm:
        assert generated(llm, batch) == want
    centrifuge.patch_prefill(sparse, **quoka | {"decode_budget": None, "backend": "cpu"})
    assert [
        x == expected(sparse, prompt)
        for x, prompt in zip([[(t, s.expected) for t, s in x] for x in want], batch, strict=True)
    ] == [False, True, False]


def test_decoding_beside_a_prefill_and_after_a_cached_prefix(tmp_path):
    (_, sparse), (first, second) = saved(tmp_path, quoka=DECODING), prompts(100, 150)
    with engine(tmp_path, quoka=DECODING, block_size=32, max_num_batched_tokens=128, enable_prefix_caching=True) as llm:
        assert generated(llm, [first, second]) == [expected(sparse, first), expected(sparse, second, [28, 122])]
        assert generated(llm, [first]) == [expected(sparse, first)]


def test_what_a_graph_captures_serves_every_length(tmp_path, monkeypatch):
    (_, sparse), batch, build = saved(tmp_path, quoka=DECODING), prompts(9, 100), attention.QuokaBuilder.build
    with engine(tmp_path, quoka=DECODING, block_size=32) as llm:

        def as_captured(self, common_prefix_len, common_attn_metadata, **_):
            with monkeypatch.context() as patch:
                patch.setattr(attention.QuokaBuilder, "build", build)
                if common_attn_metadata.max_query_len > 1:
                    return self.build(0, common_attn_metadata)
                captured.append(self.build_for_cudagraph_capture(common_attn_metadata))
                return captured[-1]

        captured = []
        monkeypatch.setattr(attention.QuokaBuilder, "build", as_captured)
        assert [generated(llm, [x])[0] for x in batch] == [expected(sparse, x) for x in batch]
    assert [x.quoka_decodes for x in captured] == [True] * 4


def test_a_padded_batch_is_longer_than_its_flags():
    sizes = {"max_query_len": 90, "max_seq_len": 90, "num_reqs": 3, "causal": True}
    lengths = {
        "query_start_loc_cpu": torch.tensor([0, 90, 130, 130]),
        "seq_lens_cpu_upper_bound": torch.tensor([90, 90, 0]),
    }
    batch = SimpleNamespace(**sizes, **lengths, is_prefilling=torch.tensor([True, False]))
    builder = SimpleNamespace(selects=True, rule=make_rule(**OPTIONS, rule="pooled"))
    assert attention.QuokaBuilder._sparse_requests(builder, batch) == [True, False, False]


def test_the_memory_profile_sees_the_scratch(tmp_path, spy):
    from centrifuge.kernels.quoka._launch import WAVE_BYTES

    tiny().save_pretrained(tmp_path)
    with engine(tmp_path, quoka=OPTIONS | {"backend": "triton"}) as llm:
        made = spy(torch.Tensor, "new_empty")
        llm.collective_rpc(lambda worker: worker.model_runner.profile_run())
        assert any(call[1:] == (WAVE_BYTES,) for call in made)


def test_heads_can_be_given_and_are_needed_under_lora(tmp_path):
    given = OPTIONS | {"heads": [[0, 1], [1, 2]]}
    (dense, sparse), batch = saved(tmp_path, quoka=given), prompts(100)
    with engine(tmp_path, quoka=given) as llm:
        assert (
            [expected(sparse, *batch)]
            == generated(llm, batch)
            != [expected(centrifuge.patch_prefill(dense, **OPTIONS), *batch)]
        )
    for name, value in {"rule": "heads", "queries": 4}.items():
        with (
            pytest.raises(NotImplementedError, match=f"LoRA is on.*leave out '{name}'"),
            engine(tmp_path, quoka={name: value}, enable_lora=True),
        ):
            pass


@pytest.mark.parametrize("obstacle", ["at the start", "in the pass"])
def test_without_heads_every_query_probes(tmp_path, monkeypatch, spy, obstacle):
    """The shorter prompt would lose keys under another rule, and here stays with vLLM's kernel."""

    def fail(*_):
        raise RuntimeError("no pass")

    quoka, batch = {"budget": 16, "chunk": 16, "dense_tail": 4}, prompts(50, 100)
    dense, sparse = saved(tmp_path, quoka=quoka | {"rule": "all"})
    want = [expected(dense, batch[0]), expected(sparse, batch[1])]
    monkeypatch.setattr(finding, *(("_find", fail) if obstacle == "in the pass" else ("_obstacle", lambda _: obstacle)))
    with engine(tmp_path, quoka=quoka) as llm:
        generated(llm, prompts(5))  # with the cache's size given, the first request is the first pass
        op, kernel = spy(attention, "quoka_paged_attention"), spy(on_cpu, "attention")
        assert generated(llm, batch) == want
    assert [call[4].diff().tolist() for call in op] == [[100]] * 3
    assert [call[4].rule.name for call in kernel] == ["all"] * 3
    assert want[1] != [(t, s.expected) for t, s in expected(dense, batch[1])]


def test_sliding_windows_stay_exact(tmp_path, spy):
    tiny("mistral").save_pretrained(tmp_path)
    with engine(tmp_path) as llm:
        op = spy(attention, "quoka_paged_attention")
        assert generated(llm, prompts(100)) == [expected(tiny("mistral"), *prompts(100))]
    assert not op


@pytest.mark.parametrize(
    ("quoka", "cause"),
    [
        ({"buget": 8}, "takes a dict of budget"),
        (8, "takes a dict"),
        ({"budget": -1}, "budget"),
        (DECODING, "multiple of 32"),
    ],
)
def test_bad_options_stop_the_start(tmp_path, quoka, cause):
    tiny().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=cause), engine(tmp_path, quoka=quoka):
        pass


def test_alibi_is_refused(tmp_path):
    tiny("bloom").save_pretrained(tmp_path)
    with pytest.raises(NotImplementedError, match="ALiBi"), engine(tmp_path):
        pass


@BACKENDS
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({}, None),
        ({"head_size": 512}, "head_size"),
        ({"kv_cache_dtype": "fp8"}, "kv_cache_dtype"),
        ({"has_sink": True}, "sinks"),
        ({"use_mla": True}, "MLA"),
        ({"use_mm_prefix": True}, "multimodal"),
        ({"use_batch_invariant": True}, "batch invariance"),
        ({"use_dcp": True}, "DCP"),
        ({"use_pcp": True}, "PCP"),
        ({"device_capability": (7, 5)}, "compute capability"),
    ],
)
def test_what_vllm_is_told_to_refuse(backend, change, cause):
    """Its CUDA platform asks this of a chosen back end, and raises with the reasons."""
    from vllm.platforms.interface import DeviceCapability
    from vllm.plugins import load_general_plugins
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    load_general_plugins()
    usual = dict.fromkeys(["use_mla", "has_sink", "use_sparse", "use_mm_prefix", "use_per_head_quant_scales"], False)
    usual |= {"head_size": 128, "dtype": torch.bfloat16, "kv_cache_dtype": "auto", "block_size": 16}
    asked = usual | {"attn_type": "decoder", "device_capability": (9, 0)} | change
    asked["device_capability"] = DeviceCapability(*asked["device_capability"])
    reasons = AttentionBackendEnum[backend].get_class().validate_configuration(**asked)
    assert cause in "; ".join(reasons) if cause else not reasons
