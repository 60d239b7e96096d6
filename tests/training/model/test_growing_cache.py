"""While a trainer samples, a new token is added to the cache in place."""

import copy

import pytest
import torch
from backends import Ops
from models import build, tokens
from tiny import tiny
from transformers.cache_utils import DynamicLayer

import centrifuge
from centrifuge._hf.wrapper import TRAINING, patch_of
from centrifuge._training.model.growing_cache import GrowingLayer


def sample(model, **options):
    torch.manual_seed(0)
    ids = tokens(1, 40).repeat(3, 1)
    options = {"max_new_tokens": 70, "min_new_tokens": 70, "do_sample": True} | options
    return model.generate(ids, return_dict_in_generate=True, output_logits=True, **options)


@pytest.mark.rare(when=lambda family: family != "llama")
@pytest.mark.parametrize("family", ["llama", "gemma2", "deepseek_v3", "lfm2", "gpt2", "bloom"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2, "do_sample": False}])
def test_the_samples_are_the_stock_models(family, options):
    stock = tiny(family).eval()
    model = centrifuge.patch(copy.deepcopy(stock))
    with patch_of(model, TRAINING).reading_prompts_once():
        got = sample(model, **options)
    want = sample(stock, **options)
    assert any(type(layer) is GrowingLayer for layer in got.past_key_values.layers)
    assert torch.equal(got.sequences, want.sequences)
    torch.testing.assert_close(got.logits, want.logits, rtol=1e-4, atol=1e-4)


def test_the_keys_are_not_copied_for_each_token():
    def long_copies(model):
        with Ops() as ops:
            sample(model)
        return sum(x[0][0].dim() == 4 and x[0][0].shape[-2] > 40 for x in ops.calls[torch.ops.aten.cat.default])

    model = centrifuge.patch(build(max_position_embeddings=256)).eval()
    assert long_copies(model) > 100  # outside a trainer
    with patch_of(model, TRAINING).reading_prompts_once():
        assert long_copies(model) == 0


@torch.no_grad()
def test_keys_that_were_handed_out_are_never_overwritten():
    torch.manual_seed(0)
    plain = DynamicLayer()
    plain.update(*torch.randn(2, 2, 3, 5, 8))
    growing = GrowingLayer(plain)
    handed_out = []
    for turn in range(100):
        new = torch.randn(2, 2, 3, 1 + turn % 3, 8)
        handed_out.append((growing.update(*new), plain.update(*new)))
        if turn % 40 == 39:
            plain.crop(-2)
            growing.crop(-2)
    for got, want in handed_out:
        torch.testing.assert_close(got, want, rtol=0, atol=0)
