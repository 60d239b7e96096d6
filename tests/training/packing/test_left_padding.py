"""Left padding parts no equal prompts, in a model that depends on distances alone."""

import copy

import pytest
import torch
import torch.nn.functional as F
from micro_batches import cached_rows, completions, own_loss
from models import build, facts_of, gradient_error, is_before, without_noise
from tiny import tiny

import centrifuge


def padded(count=4):
    """Answers to one prompt of 40 tokens, behind 0, 3, 6 and 9 tokens of padding."""
    batches = []
    for i, batch in enumerate(completions(count, length=57)):
        real = {name: x[:, : 57 - 3 * i] for name, x in batch.items()}
        real["attention_mask"] = torch.ones_like(real["input_ids"])
        batches.append({name: F.pad(x, (3 * i, 0), value=-100 * (name == "labels")) for name, x in real.items()})
    return batches


def shared_rows(stock):
    batch = {name: torch.cat([x[name] for x in padded()]) for name in padded()[0]}
    model = centrifuge.patch(copy.deepcopy(stock))
    for each in (model, stock):
        own_loss(each, batch).backward()
    assert gradient_error(model, stock) < 1e-4
    return centrifuge.last_step(model).rows["shared"]


@pytest.mark.parametrize("family", ["llama", "gemma2", "mixtral"])
def test_within_a_micro_batch_and_across_the_step(family):
    stock = without_noise(build(family, attn_logit_softcapping=None))  # which older SDPA leaves out
    assert shared_rows(stock) == 3 * 40
    assert cached_rows(centrifuge.patch(copy.deepcopy(stock)), stock, padded()) == [0, 40, 40, 0]


@pytest.mark.filterwarnings("ignore:Centrifuge (computes|does not share)")
def test_a_hook_that_reads_the_positions_gets_the_stock_ones():
    def hook(_, __, kwargs, output):
        return output * (1 + kwargs["position_ids"][..., None] / 50)

    stock = build()
    stock.model.layers[0].register_forward_hook(hook, with_kwargs=True)
    assert shared_rows(stock) == 0


def test_in_bf16():
    model = centrifuge.patch(build().bfloat16())
    own_loss(model, padded()[1])
    assert facts_of(model).shiftable_length > 0


def test_a_model_with_absolute_positions_says_what_to_do():
    stock = without_noise(build("gpt2"))
    with pytest.warns(UserWarning, match="left padding puts equal prompts at different positions. Pass position_ids"):
        assert shared_rows(stock) == 0
    with pytest.warns(UserWarning, match="left padding puts equal prompts.*Pass position_ids"):
        assert not any(cached_rows(centrifuge.patch(copy.deepcopy(stock)), stock, padded()))


@pytest.mark.filterwarnings("ignore:Centrifuge (computes|does not share)")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_queries_that_are_scaled_by_their_position(dtype):
    """Beside its rotary embedding, Ministral 3 does that from some length on."""
    rope = tiny("ministral3").config.rope_parameters | {"original_max_position_embeddings": 200}
    model = centrifuge.patch(tiny("ministral3", rope_parameters=rope).to(dtype))
    own_loss(model, padded()[1])
    assert facts_of(model).shiftable_length == 0


@pytest.mark.filterwarnings("ignore:Centrifuge (computes|does not share)")
def test_a_rotary_table_that_depends_on_the_longest_position():
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    assert shared_rows(build(rope_parameters=rope, max_position_embeddings=50)) == 0
    assert shared_rows(build(rope_parameters=rope, max_position_embeddings=64)) == 3 * 40


@pytest.mark.skipif(is_before("5.17"), reason="its mask is not made through the interface")
def test_layers_that_share_keys_and_values():
    assert shared_rows(without_noise(tiny("gemma3n_text"))) == 3 * 40
