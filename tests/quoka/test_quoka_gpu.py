"""What only a GPU can show of QuoKA. The kernels' own tests also run there, under the same marker."""

import pytest
import torch
from backends import relative_error
from models import build, tokens
from prompts import OPTIONS, RULES, batch, dense, qkv

import centrifuge
from centrifuge._quoka import op
from centrifuge.cli._shared.machine import peak_memory
from centrifuge.ops import quoka_attention, quoka_paged_attention

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("rule", RULES)
def test_a_long_prompt_on_a_side_stream(rule, spy):
    launched = spy(op, "launch")
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # a launch on the default stream would overtake its inputs
        inputs = [torch.randn(1, heads, 10000, 128, device="cuda").bfloat16() for heads in (32, 8, 8)]
        got, again = (quoka_attention(*inputs, rule=rule) for _ in range(2))
        assert torch.equal(got, again)  # no race
        assert relative_error(got, quoka_attention(*inputs, rule=rule, backend="reference")) < 2e-2
    assert [call[0] for call in launched] == ["triton"] * 2


def test_auto_leaves_a_middling_prompt_to_sdpa(spy):
    launched, inputs = spy(op, "launch"), qkv(3000, 4000, dim=64, backend="triton", dtype=torch.bfloat16)
    assert relative_error(quoka_attention(*inputs), dense(*inputs)) < 1e-2
    assert not launched


def test_a_device_that_is_not_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    inputs = [x.to("cuda:1") for x in qkv(400)]
    assert relative_error(*(quoka_attention(*inputs, 64, backend=name) for name in ("triton", "reference"))) < 1e-5


def test_memory_at_128k_tokens():
    q, k, v = (torch.randn(1, heads, 2**17, 128, device="cuda", dtype=torch.bfloat16) for heads in (32, 8, 8))
    with peak_memory(q.device) as peak:
        out = quoka_attention(q, k, v)
    assert peak.bytes - out.nbytes < 1e9
    want = quoka_attention(q[:, :, -512:], k, v, backend="reference")
    assert relative_error(out[:, :, -512:], want) < 2e-2


def test_both_ops_replay_in_a_cuda_graph():
    """A wait for the device would fail the capture."""
    inputs, (paged, _) = qkv(200, backend="triton"), batch(device="cuda")
    real = torch.arange(200, device="cuda")[None] > 5

    def both():
        options = OPTIONS | {"backend": "triton"}
        return quoka_attention(*inputs, key_mask=real, **options), quoka_paged_attention(*paged, **options)

    both()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = both()
    inputs[0].normal_(), paged[0].normal_()
    graph.replay()
    assert all(map(torch.equal, got, both()))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_matches_the_cpu(cache, spy):
    def logits(device, backend):
        model = centrifuge.patch_prefill(build("gemma3_text").eval().to(device), 32, 16, dense_tail=8, backend=backend)
        options = {"cache_implementation": cache, "prefill_chunk_size": 64, "disable_compile": True}
        options |= {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}
        return model.generate(tokens(2, 200).to(device), **options).logits[0].cpu()

    launched = spy(op, "launch")
    assert relative_error(logits("cuda", "triton"), logits("cpu", "cpu")) < 1e-3
    assert {call[0] for call in launched} == {"triton", "cpu"}
