"""A pass that returns a cache shares any common prefix, and returns the stock model's cache."""

import copy

import pytest
import torch
from flops import Work
from models import CACHE, build, tokens, without_noise
from tiny import tiny
from transformers import DynamicCache

import centrifuge
from centrifuge._hf.wrapper import TRAINING, patch_of
from centrifuge._training.layers import states
from centrifuge._training.strategies import filling_cache


def continuations(count=8, prompt=192, length=16):
    ids = tokens(count, prompt + length)
    ids[:, :prompt] = ids[0, :prompt].clone()
    return ids


def both(stock, ids, bound=1e-4, **inputs):
    """Our work over stock's, after checking the logits, the cache, and one more token from that cache."""
    model, outputs, work = centrifuge.patch(copy.deepcopy(stock.eval()), compact=True), [], []
    model(ids, **inputs)  # which probes
    for each in (model, stock):
        with Work() as counter:
            outputs.append(each(ids, **inputs))
        work.append(counter.total)
    torch.testing.assert_close(*(x.logits for x in outputs), rtol=bound, atol=bound)
    torch.testing.assert_close(*(states.tensors(x[CACHE]) for x in outputs), rtol=bound, atol=bound)
    if not inputs:
        following = (
            each(ids[:, :1], **{CACHE: x[CACHE]}).logits for each, x in zip((model, stock), outputs, strict=True)
        )
        torch.testing.assert_close(*following, rtol=bound, atol=bound)
    return work[0] / work[1]


@pytest.mark.parametrize("family", ["llama", "gemma2", "mixtral", "gpt2"])
@torch.no_grad()
def test_scoring_as_callers_write_it(family):
    assert both(build(family, max_position_embeddings=256, attn_logit_softcapping=None), continuations()) < 0.25


@pytest.mark.parametrize("kind", ["qwen3_5_text", "gemma4_text"])
@torch.no_grad()
def test_a_model_in_parts_is_cut(kind):
    ids = continuations()
    ids[3] = ids[5]
    assert both(without_noise(tiny(kind)), ids, bound=1e-3) < 0.25


@pytest.mark.parametrize("kind", ["deepseek_v3", "gpt_oss"])
@torch.inference_mode()
def test_latent_attention_and_sinks(kind):
    with torch.inference_mode(False):
        stock = without_noise(tiny(kind)).eval()
        model = centrifuge.patch(copy.deepcopy(stock), compact=True)
    found, wanted = (each(continuations()) for each in (model, stock))
    torch.testing.assert_close(found.logits, wanted.logits, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(*(states.tensors(x[CACHE]) for x in (found, wanted)), rtol=1e-3, atol=1e-3)


@torch.no_grad()
def test_padding_keeps_its_stock_values():
    ids = continuations()
    mask = (torch.arange(208) < 208 - torch.arange(8)[:, None]).long()
    assert both(build(), ids, attention_mask=mask, labels=ids) < 0.25


@torch.no_grad()
def test_a_cache_that_the_caller_brings_is_filled():
    stock = build().eval()
    model, caches = centrifuge.patch(copy.deepcopy(stock), compact=True), [DynamicCache(), DynamicCache()]
    for each, cache in zip((model, stock), caches, strict=True):
        assert each(continuations(), **{CACHE: cache})[CACHE] is cache
    torch.testing.assert_close(*map(states.tensors, caches), rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_a_cache_that_would_differ_is_left_to_the_stock_model(monkeypatch):
    monkeypatch.setattr(filling_cache._PackedCache, "update", lambda self, k, v, *_, **__: (k, v))
    assert both(build(), continuations()) == 1


@torch.no_grad()
def test_a_tool_calls_second_turn_reads_each_distinct_token_once():
    """Two groups of eight with one system prompt. Their first turns differ in length, so their left padding does."""
    system, prompts, turns = tokens(1, 96)[0], tokens(2, 24, 2), tokens(16, 30, 3)
    turns[:, 0] = torch.arange(16) + 3
    rows = [torch.cat((system, prompts[i // 8], turns[i, : 15 + i])) for i in range(16)]
    ids, mask = (
        torch.nn.utils.rnn.pad_sequence(x, batch_first=True, padding_side="left")
        for x in (rows, [*map(torch.ones_like, rows)])
    )
    stock, work, found = build(max_position_embeddings=256).eval(), [], []
    model = centrifuge.patch(copy.deepcopy(stock))
    with patch_of(model, TRAINING).reading_prompts_once():
        for each in (model, model, stock):
            with Work() as counter:
                each.generate(ids, attention_mask=mask, max_new_tokens=1)
            work.append(counter.total)
            torch.manual_seed(0)
            found.append(each.generate(ids, attention_mask=mask, max_new_tokens=6, do_sample=True))
    assert torch.equal(*found[1:])
    distinct = (96 + 2 * 24 + sum(range(15, 31))) / ids.numel()
    assert work[1] / work[2] == pytest.approx(distinct, abs=0.05)
