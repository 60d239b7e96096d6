"""vLLM from end to end on a GPU, with its own kernels, torch.compile and CUDA graphs."""

import pytest
import torch
from models import tokens
from transformers import DynamicCache
from vllm_engine import ON_GPU, engine, generated, tiny

import centrifuge
from centrifuge._hf.cache import cache_argument
from centrifuge._quoka.vllm import attention

OPTIONS = {"budget": 64, "chunk": 64, "queries": 16, "dense_tail": 4}


@torch.no_grad()
def error(model, prompts, outputs):
    """Of the log-probabilities of the tokens that vLLM chose, as 16 bits may change a choice."""
    errors = []
    for prompt, output in zip(prompts, outputs, strict=True):
        cached = cache_argument(model, DynamicCache(config=model.config))
        state = model(prompt[None], **cached)
        for token, score in output:
            errors.append(abs(state.logits[0, -1].log_softmax(0)[token] - score))
            state = model(torch.tensor([[token]]), **cached)
    return torch.stack(errors).mean()


@pytest.mark.parametrize(
    ("device", "backend", "eager"),
    [
        pytest.param("cuda", "QUOKA", False, marks=pytest.mark.gpu),
        pytest.param("cuda", "QUOKA", True, marks=pytest.mark.gpu),
        pytest.param("cuda", "QUOKA_TRITON", False, marks=pytest.mark.gpu),
        pytest.param("cpu", "QUOKA", True, marks=pytest.mark.skipif(ON_GPU, reason="checks this test's own limits")),
    ],
)
def test_both_methods_in_16_bits(tmp_path, spy, device, backend, eager):
    shape = {"head_dim": 64, "max_position_embeddings": 2048}
    packed = centrifuge.quantize(tiny(**shape))
    packed.save_pretrained(tmp_path)
    prompts = [tokens(1, length, seed=length)[0] for length in (300, 9, 450, 520, 30, 380)]
    quoka = OPTIONS | {"backend": "triton" if device == "cuda" else "cpu"}  # "auto" would leave these prompts dense
    with engine(tmp_path, backend, quoka, dtype="float16", enforce_eager=eager, max_num_batched_tokens=2048) as llm:
        op = spy(attention, "quoka_paged_attention")
        outputs = generated(llm, prompts)
    assert {call[0].device.type for call in op} == {device}
    without = [error(x, prompts, outputs) for x in (packed, centrifuge.patch_prefill(tiny(**shape), **OPTIONS))]
    assert error(centrifuge.patch_prefill(packed, **OPTIONS), prompts, outputs) < min(without) / 3
