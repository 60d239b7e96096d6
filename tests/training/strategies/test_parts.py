"""Layers that run in parts: hybrids, shared keys and values, and attention that stays the model's own."""

import copy
import pickle

import pytest
import torch
from flops import backward_flops
from models import (
    build,
    checkpointed,
    gradient_error,
    grouped,
    mixer_oracle,
    skip_unless_causal,
    sparse_oracle,
    tokens,
    without_noise,
)
from tiny import tiny
from torch import nn

import centrifuge
from centrifuge._quoka import on_cpu

HYBRIDS = "qwen3_5_text", "qwen3_next", "lfm2", "nemotron_h"
SHARING = "gemma4_text", "gemma3n_text"
SPARSE = {"budget": 16, "chunk": 8, "queries": 8, "dense_tail": 4}  # the heads are sought, and change nothing
rare = pytest.mark.rare(when=lambda kind: kind not in ("qwen3_5_text", "gemma3n_text"))


def pair(kind, drop=0.5, **options):
    stock = without_noise(tiny(kind))
    return centrifuge.patch(copy.deepcopy(stock), drop, **options), stock


@pytest.mark.parametrize("kind", HYBRIDS + SHARING)
def test_filtered_against_the_oracle(kind):
    model, stock = pair(kind)
    if kind == "nemotron_h":
        skip_unless_causal(stock)
    for _ in range(2):  # the second step has no probe
        assert mixer_oracle(model, stock, **grouped()) < 1e-3
    assert centrifuge.last_step(model).rows["dropped"] > 20


@rare
@pytest.mark.parametrize("kind", HYBRIDS + SHARING)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_exact_with_lora(kind, checkpointing):
    peft = pytest.importorskip("peft")
    targets = "all-linear" if kind != "nemotron_h" else ["in_proj", "q_proj", "up_proj"]
    stock = peft.get_peft_model(
        without_noise(tiny(kind)), peft.LoraConfig(target_modules=targets, init_lora_weights=False)
    )
    model = centrifuge.patch(copy.deepcopy(stock), 0)
    if checkpointing:
        checkpointed(model)
    for each in (model, stock):
        each(**grouped(), use_cache=False).loss.backward()
    assert gradient_error(model, stock) < 1e-3
    rows = centrifuge.last_step(model).rows
    assert (rows["padding"], rows["shared"]) == (11, 106)


@pytest.mark.parametrize("kind", ["lfm2", "qwen3_5_text"])
def test_backward_gemms_cover_the_kept_rows(kind):
    (model, stock), keep = pair(kind), (torch.randperm(72) < 36).view(3, 24)
    dense = backward_flops(stock(tokens(), use_cache=False).logits.square().sum())
    assert backward_flops(centrifuge.backward_filter(model(tokens()).logits[keep].square().sum(), keep)) * 2 == dense


@rare
@pytest.mark.parametrize("kind", HYBRIDS + SHARING)
@torch.no_grad()
def test_sparse_prefill_and_generation(kind, spy):
    stock, ids, calls = tiny(kind).eval(), tokens(2, 61), spy(on_cpu, "attention")
    model = centrifuge.patch_prefill(copy.deepcopy(stock), **SPARSE)
    out = model.generate(ids, max_new_tokens=2, do_sample=False, output_logits=True, return_dict_in_generate=True)
    assert calls
    torch.testing.assert_close(out.logits[0], sparse_oracle(stock, ids, **SPARSE)[:, -1], rtol=1e-3, atol=1e-3)


def test_a_hybrid_that_has_trained_is_pickled_whole():
    model, stock = pair("lfm2")
    assert mixer_oracle(model, stock, **grouped()) < 1e-3
    assert mixer_oracle(pickle.loads(pickle.dumps(model)), stock, **grouped()) < 1e-3


def test_a_mixer_that_looks_ahead_is_refused():
    model = tiny("lfm2")
    conv = next(module for module in model.modules() if isinstance(module, nn.Conv1d))
    mixer = next(module for module in model.modules() if conv in module.children())
    forward = mixer.out_proj.forward
    mixer.out_proj.forward = lambda x: forward(x.flip(1))
    with pytest.raises(NotImplementedError, match=r"layers\.0 \(Lfm2DecoderLayer\).*later"):
        centrifuge.patch(model, 0.5)(**grouped())


@pytest.mark.parametrize(("family", "setting"), [("gpt2", "attn_pdrop"), ("llama", "attention_dropout")])
def test_attention_dropout(family, setting):
    stock = build(family, **{setting: 0.2}, attn_implementation="eager")
    model = centrifuge.patch(copy.deepcopy(stock), 0.5)
    with pytest.warns(UserWarning, match="leaves attention on all tokens"):
        assert mixer_oracle(model, stock, tokens(), input_ids=tokens()) < 1e-4
    assert centrifuge.last_step(model).rows["dropped"] > 20


def test_attention_that_cannot_be_ours_stays_the_models_own():
    schedule = centrifuge.DropSchedule(0.5, 0.5, steps=9)
    model, stock = pair("doge", schedule)
    with pytest.warns(UserWarning, match="linear layers and MLPs of DogeForCausalLM.*attention mask itself"):
        assert mixer_oracle(model, stock, **grouped()) < 1e-3
    assert schedule.done == 1
    assert not any("forward" in vars(module) for module in centrifuge.unpatch(model).modules())
