"""Packed documents begin where the attention that the model was loaded with lets them begin."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from models import build, gradient_error, is_before, tokens
from transformers import modeling_flash_attention_utils as flash

import centrifuge

POSITION = torch.arange(40)
POSITIONS = {
    "a jump": POSITION + 30 * (POSITION > 17),
    "restarts": POSITION % 15,
    "restarts from 2": POSITION % 15 + 2,
    "a jump and a restart": torch.cat((POSITION[:25] + 9 * (POSITION[:25] > 9), POSITION[:15])),
}


def _whole(q, k, v, softmax_scale=None, causal=False, dropout_p=0.0):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=softmax_scale, enable_gqa=True).transpose(
        1, 2
    )


def _by_runs(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale=None, causal=False):
    runs = itertools.starmap(slice, itertools.pairwise(cu_seqlens_q.tolist()))
    return torch.cat([_whole(*(x[None, run] for x in (q, k, v)), softmax_scale, causal)[0] for run in runs])


@pytest.fixture
def flash_model(monkeypatch):
    """transformers' own code for flash attention, around kernels in plain PyTorch."""
    kernels = _whole, _by_runs, None, flash._pad_input, flash._unpad_input
    monkeypatch.setattr(flash, "_lazy_imports", lambda *_, **__: kernels)
    for name in [name for name in vars(flash) if name.endswith(("_fn", "_implementation")) and name[0] == "_"]:
        monkeypatch.setattr(flash, name, None)  # what it has loaded, which no later test may see
    monkeypatch.setattr("transformers.integrations.flash_attention.get_target_dtype", lambda *_: None)
    model = build()
    model.config._attn_implementation_internal = "flash_attention_2"
    return model


def assert_stock(stock, drop=0, **inputs):
    model, outputs = centrifuge.patch(copy.deepcopy(stock), drop), []
    for each in (model, stock):
        outputs.append(each(**inputs, labels=inputs["input_ids"]))
        outputs[-1].loss.backward()
    torch.testing.assert_close(outputs[0].logits, outputs[1].logits, atol=1e-4, rtol=0)
    assert drop or gradient_error(model, stock) < 1e-4


@pytest.mark.parametrize("positions", POSITIONS)
@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("mask", [None, "ones"])
@pytest.mark.parametrize("drop", [0, 0.5])
def test_under_flash_attention(flash_model, positions, batch, mask, drop):
    if positions == "restarts from 2" and is_before("5.17"):
        pytest.skip("the stock model raises")
    inputs = {"input_ids": tokens(batch, 40), "position_ids": POSITIONS[positions].expand(batch, -1)}
    assert_stock(flash_model, drop, **inputs, attention_mask=mask and torch.ones(batch, 40), use_cache=False)


@pytest.mark.parametrize("padded", [False, True])
def test_flash_attention_prefers_padding_to_boundaries_and_those_to_positions(flash_model, padded):
    edges = torch.tensor([0, 22, 40], dtype=torch.int32)
    inputs = {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges, "max_length_q": 22, "max_length_k": 22}
    inputs |= {"attention_mask": (3 * padded <= POSITION)[None].long(), "position_ids": POSITIONS["restarts"][None]}
    assert_stock(flash_model, input_ids=tokens(1, 40), **inputs)


@pytest.mark.parametrize("positions", POSITIONS)
def test_under_sdpa(positions):
    assert_stock(build(), input_ids=tokens(2, 40), position_ids=POSITIONS[positions][None], use_cache=False)


def test_a_jump_starts_no_document_in_a_model_that_would_make_a_cache():
    assert_stock(build(), input_ids=tokens(2, 40), position_ids=POSITIONS["a jump"][None])
