"""`patch_prefill` under transformers' continuous batching, against the same model on one request at a time."""

import pytest
import torch
import transformers
from models import FAMILIES, build, tokens
from packaging.version import Version
from transformers import ContinuousBatchingConfig, DynamicCache, GenerationConfig

import centrifuge
from centrifuge._hf.cache import cache_argument
from centrifuge._quoka import on_cpu

OPTIONS = {"budget": 16, "chunk": 8, "queries": 4, "dense_tail": 4}
IS_OLD = Version(transformers.__version__) < Version("5.27")
recent = pytest.mark.skipif(IS_OLD, reason="needs transformers 5.27")


def batched(model, prompts, step=256):
    settings = ContinuousBatchingConfig(num_blocks=32, page_size=32, max_batch_tokens=step, return_logprobs=True)
    greedy = GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1)
    results = list(model.generate_batch([x.tolist() for x in prompts], greedy, settings).values())
    assert [x.error for x in results] == [None] * len(prompts)
    return [(x.generated_tokens, pytest.approx(x.logprobs, abs=1e-4)) for x in results]


@torch.no_grad()
def alone(model, prompt, step=256):
    cache, chosen, scores = DynamicCache(config=model.config), [], []
    for piece in prompt[None].split(step, 1):
        logits = model(piece, **cache_argument(model, cache)).logits
    for _ in range(4):
        score, token = logits[0, -1].log_softmax(0).max(0)
        chosen, scores = [*chosen, int(token)], [*scores, float(score)]
        logits = model(token[None, None], **cache_argument(model, cache)).logits
    return chosen, scores


@recent
@pytest.mark.parametrize(
    ("family", "attention"), [("llama", "sdpa"), ("gemma3_text", "sdpa"), ("gpt_oss", "eager"), ("gpt2", "sdpa")]
)
@pytest.mark.rare(when=lambda family: family not in ("llama", "gpt_oss"))
def test_requests_get_what_they_would_alone(family, attention, spy):
    mixed = {"layer_types": ["full_attention", "sliding_attention"]} if "layer_types" in FAMILIES[family] else {}
    model = build(family, attn_implementation=attention, **mixed).eval()  # a sparse last layer would change nothing
    prompts = [tokens(1, length, seed=length)[0] for length in (61, 9, 90)]
    dense = [alone(model, prompt) for prompt in prompts]
    sparse = [alone(centrifuge.patch_prefill(model, **OPTIONS), prompt) for prompt in prompts]
    kernel = spy(on_cpu, "attention")
    assert sparse == batched(model, prompts) != dense
    assert kernel


@recent
def test_a_prompt_in_several_steps():
    model, prompt = centrifuge.patch_prefill(build().eval(), **OPTIONS), tokens(1, 100)[0]
    assert batched(model, [prompt], step=40) == [alone(model, prompt, step=40)]


@recent
def test_short_prompts_run_the_stock_attention(spy):
    model, prompt, kernel = build().eval(), tokens(1, 12)[0], spy(on_cpu, "attention")
    assert [alone(model, prompt)] == batched(centrifuge.patch_prefill(model, budget=1024), [prompt])
    assert not kernel


def test_older_batching_is_refused():
    model = centrifuge.patch_prefill(build().eval(), **OPTIONS)
    with pytest.raises(NotImplementedError, match=r"transformers 5\.27"):
        model(tokens(1, 40), write_index=[], max_seqlen_q=40)
