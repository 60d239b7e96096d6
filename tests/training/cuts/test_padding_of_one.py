"""Some hybrids of transformers 5.10 mask their padding only in a batch of several sequences."""

import copy

import pytest
import torch
from cutting import answers
from micro_batches import cached_rows
from tiny import tiny
from transformers.models.qwen3_5 import modeling_qwen3_5

import centrifuge
from centrifuge._hf.wrapper import TRAINING, patch_of


@pytest.fixture
def stock(monkeypatch):
    masked = modeling_qwen3_5.apply_mask_to_padding_states
    monkeypatch.setattr(
        modeling_qwen3_5, "apply_mask_to_padding_states", lambda x, mask: masked(x, mask) if len(x) > 1 else x
    )
    return tiny("qwen3_5_text").train()


def padded(count):
    return [batch | {"attention_mask": (torch.arange(140)[None] >= count).long()} for batch in answers()]


def test_left_padding_is_not_cut(stock):
    model = centrifuge.patch(copy.deepcopy(stock))
    with pytest.warns(UserWarning, match="masks left padding only in a batch of several"):
        assert not any(cached_rows(model, stock, padded(3), bound=1e-3))
    together = {name: torch.cat([batch[name] for batch in padded(3)]) for name in padded(3)[0]}
    cached_rows(model, stock, [together], bound=1e-3)


def test_without_it_the_prompt_is_shared(stock):
    assert any(cached_rows(centrifuge.patch(copy.deepcopy(stock)), stock, padded(0), bound=1e-3))


@pytest.mark.parametrize(("padding", "read"), [(3, 2), (0, 1)])
def test_a_group_is_sampled_from_the_stock_logits(stock, padding, read):
    model, sizes = centrifuge.patch(copy.deepcopy(stock.eval())), []
    patch_of(model, TRAINING).reads_prompts_once = True
    model.get_input_embeddings().register_forward_hook(lambda _, args, __: sizes.append(len(args[0])))
    group = {name: padded(padding)[0][name].repeat(4, 1) for name in ("input_ids", "attention_mask")}
    options = {"max_new_tokens": 2, "pad_token_id": 0, "output_logits": True, "return_dict_in_generate": True}
    got, want = (each.generate(**group, **options).logits for each in (model, stock))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)
    assert sizes == [read, 4]
