"""The search for the heads that look far back, at each distance."""

import pytest
import torch
from models import build, tokens
from transformers import LlamaConfig

import centrifuge
from centrifuge._quoka import heads, on_cpu
from centrifuge._quoka.reference import Softmax


def distances(prompt):
    return prompt.positions[prompt.source :: prompt.copy].tolist()


def test_the_distances_end_with_the_context():
    assert distances(heads.make_prompt(5000, 8192)) == [512, 1024, 2048, 4096, 6018, 8024]
    assert distances(heads.make_prompt(5000, None)) == [512]
    assert len(heads.make_prompt(5000, 2**20).ids) < 3000


@pytest.mark.parametrize("context", [2, 16, 17, 64, 514, 680, 700, 900, 1024, 4200, 131072])
def test_the_prompt_fits_any_context(context):
    prompt = heads.make_prompt(5000, context)
    assert len(prompt.ids) == len(prompt.positions) <= context
    assert (prompt.positions.diff() > 0).all()
    assert context - 168 <= prompt.positions[-1] < context
    for copy in prompt.ids[prompt.source :].split(prompt.copy):
        assert torch.equal(copy, prompt.ids[: prompt.copy])


def test_yarn_lengthens_the_context():
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 1024}
    assert heads.context_of(LlamaConfig(max_position_embeddings=1024, rope_parameters=rope)) == 4096
    assert heads.context_of(LlamaConfig(max_position_embeddings=1024)) == 1024


def test_a_head_that_copies_has_the_longest_reach():
    prompt = heads.make_prompt(5000, 2048)
    code, near = torch.randn(5000, 64)[prompt.ids], torch.randn(len(prompt.ids), 64)
    q, k = torch.stack((near, code, near * 0)), torch.stack((near, code.roll(1, 0), near))
    reach = heads.attend(prompt, q, k, k, prompt.visible(None).tril(), Softmax(1.0))[1]
    assert reach.shape == (3, 4)
    assert reach[1].min() > 0.8 > 0.01 > reach[[0, 2]].max()
    assert heads.choose({0: reach[[0, 2]], 5: reach}) == [[5, 1]]


def test_the_best_at_the_shortest_distance_stay_beside_the_best_at_any():
    reach = torch.full((16, 3), 0.01)
    reach[2, 0], reach[7, 2] = 0.3, 0.9
    assert heads.choose({4: reach}) == [[4, 2], [4, 7]]


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])
@torch.no_grad()
def test_one_pass_is_a_pass_for_each_distance(family, monkeypatch):
    """Against the stock model's own weights. The last two have a layer whose window ends far before the source."""
    model, found = build(family, max_position_embeddings=2048, attn_implementation="eager").eval(), {}
    monkeypatch.setattr(heads, "choose", lambda reach: found.update(reach) or [[1, 0]])
    centrifuge.find_heads(model)
    prompt = heads.make_prompt(model.config.vocab_size, heads.context_of(model.config))
    ids = prompt.ids[None, :672]
    for i, distance in enumerate(distances(prompt)):
        positions = torch.cat((torch.arange(512), distance + torch.arange(160)))
        gap = positions[:, None] - positions
        masks = {"full_attention": gap >= 0}
        if family != "llama":
            masks["sliding_attention"] = (gap >= 0) & (gap < model.config.sliding_window)
        masks = {name: torch.where(x, 0, -1e30)[None, None] for name, x in masks.items()}
        mask = masks["full_attention"] if family == "llama" else masks
        weights = model(ids, position_ids=positions[None], attention_mask=mask, output_attentions=True).attentions[1][0]
        want = weights.tril(-256)[:, -128:, 4:].amax(-1).mean(-1)
        torch.testing.assert_close(found[1][:, i], want, rtol=1e-3, atol=1e-6)


@torch.no_grad()
def test_a_head_that_looks_back_only_from_far_away_is_found():
    """In RoPE's slowest channels, head 3 of layer 1 has a query that turns towards its keys as they recede."""
    model = build(max_position_embeddings=8192, attention_bias=True, rope_theta=1e4).eval()
    attention, dim = model.model.layers[1].self_attn, model.config.head_dim
    for projection in (attention.q_proj, attention.k_proj):
        projection.weight.zero_(), projection.bias.zero_()
    slowest, rate = dim // 2 - 1, float(model.model.rotary_emb.inv_freq[-1])
    angle = torch.tensor(-4096 * rate)
    attention.q_proj.bias[3 * dim + slowest], attention.q_proj.bias[4 * dim - 1] = 3e3 * angle.cos(), 3e3 * angle.sin()
    attention.k_proj.bias[slowest::dim] = 3e3
    assert [1, 3] in centrifuge.find_heads(model)
    model.config.max_position_embeddings = 680
    assert [1, 3] not in centrifuge.find_heads(model)


def test_a_search_in_which_no_head_copies_says_so():
    with pytest.warns(UserWarning, match="no head that copies from far back.*rule='all'"):
        assert len(centrifuge.find_heads(build(max_position_embeddings=1024, initializer_range=0.02))) == 1


@torch.no_grad()
def test_after_a_blind_search_every_query_probes(spy):
    model, calls = build(max_position_embeddings=1024).eval(), spy(on_cpu, "attention")
    forward = model.model.forward
    # Without a mask, each jump in the positions starts a new document.
    model.model.forward = lambda **kwargs: forward(**kwargs | {"attention_mask": None})
    centrifuge.patch_prefill(model, 24, 32, dense_tail=4)
    with pytest.warns(UserWarning, match="could not tell which heads"):
        model(tokens(1, 128))
    assert [(call[4].rule.queries, call[4].rule.head_queries) for call in calls] == [(32, ())] * 2


def test_a_model_with_no_full_layer_says_so():
    with pytest.warns(UserWarning, match="no full-attention layer"):
        assert centrifuge.find_heads(build("mistral")) == []
