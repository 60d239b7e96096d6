"""Probes for each head, and how a model uses the heads that get many."""

import copy
import functools
import json

import pytest
import torch
from backends import KERNELS, device_of, relative_error
from models import as_mask, attending, build, eager, tokens
from prompts import qkv

import centrifuge
from centrifuge._quoka import on_cpu
from centrifuge.ops import quoka_attention, quoka_paged_attention

OPTIONS = {"budget": 24, "chunk": 32, "dense_tail": 4}
POOLED = OPTIONS | {"rule": "pooled"}


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("queries", [[32, 4, 4, 4, 4, 4], [3, 3, 3, 17, 1, 128]])
@pytest.mark.rare(when=lambda backend, queries: backend == "triton" and queries[0] == 3)
def test_the_kernels_dense_and_paged(backend, queries, poisoned_empty):
    q, k, v = (torch.randn(1, count, 112, 16, device=device_of(backend)) for count in (6, 2, 2))
    want = quoka_attention(q, k, v, queries=queries, backend="reference", **POOLED)
    assert relative_error(quoka_attention(q, k, v, queries=queries, backend=backend, **POOLED), want) < 1e-5
    assert relative_error(quoka_attention(q, k, v, queries=4, backend="reference", **POOLED), want) > 1e-2
    caches = (x[0].transpose(0, 1).unflatten(0, (7, 16)) for x in (k, v))
    layout = (torch.tensor(x, device=q.device) for x in ([range(7)], [0, 112], [112]))
    got = quoka_paged_attention(q[0].transpose(0, 1), *caches, *layout, queries=queries, backend=backend, **POOLED)
    assert relative_error(got.transpose(0, 1), want[0]) < 1e-5


def test_a_head_with_all_its_queries_finds_what_one_of_them_seeks():
    q, k = torch.randn(1, 2, 640, 64), torch.randn(1, 1, 640, 64)
    k[0, 0, 100] = q[0, 1, 600] = 0.9 * torch.nn.functional.normalize(q[0, 1, 600], dim=0) * 8
    v = (torch.arange(640) == 100).float().view(1, 1, -1, 1)
    outs = [quoka_attention(q, k, v, 16, dense_tail=0, rule="pooled", queries=[1, n]) for n in (1, 128)]
    assert [out[0, 1, 600, 0] > 0.5 for out in outs] == [False, True]


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("queries", [[300, 8], [200, 200], [200, 300]])
@pytest.mark.rare(when=lambda backend, queries: backend == "triton" and queries[1] != 200)
def test_more_probes_than_one_tile_holds(backend, queries, poisoned_empty):
    q, k, v = qkv(300, 500, heads=2, kv_heads=1, backend=backend)
    options = POOLED | {"chunk": 300, "queries": queries}
    assert relative_error(*(quoka_attention(q, k, v, **options, backend=x) for x in (backend, "reference"))) < 1e-5


def test_a_far_looking_head_has_all_the_queries_of_a_long_chunk(spy):
    model = centrifuge.patch_prefill(build(max_position_embeddings=512).eval(), 16, 200, heads=[[0, 1]])
    calls = spy(on_cpu, "attention")
    model(tokens(1, 400))
    assert calls[0][4].rule.head_queries == (8, 200, 8, 8)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"queries": [4] * 3}, "each of the 2"),
        ({"queries": [4, 0]}, "from 1"),
        ({"queries": [4, 8], "rule": "paper"}, "one number"),
    ],
)
def test_bad_probes(options, cause):
    with pytest.raises(ValueError, match=cause):
        quoka_attention(*[torch.randn(1, 2, 9, 8)] * 3, **POOLED | options)


def test_the_choice_is_the_same_each_time_and_can_be_saved(spy):
    stock, ids, calls = (
        build("gemma2", num_attention_heads=32, head_dim=16).eval(),
        tokens(1, 128),
        spy(on_cpu, "attention"),
    )
    state = torch.get_rng_state()
    found = json.loads(json.dumps(centrifuge.find_heads(stock.train())))
    assert torch.equal(state, torch.get_rng_state())
    assert (stock.training, [layer for layer, _ in found]) == (True, [1, 1])  # the first has a sliding window
    models = [centrifuge.patch_prefill(copy.deepcopy(stock).eval(), **OPTIONS, heads=x) for x in (None, found)]
    assert torch.equal(*(model(ids).logits for model in models))
    assert calls[0][4].rule.head_queries == tuple(32 if [1, head] in found else 8 for head in range(32))
    assert centrifuge.find_heads(models[0]) == found


def test_a_model_follows_the_reference():
    stock, ids = build().eval(), tokens(2, 128)

    def attention(module, q, k, v, mask, **options):
        each = [8, 8, 32 if module.layer_idx == 0 else 8, 8]
        sparse = functools.partial(quoka_attention, queries=each, backend="reference", **POOLED)
        return eager(module, q, k, v, as_mask(sparse, q, k, None), **options)

    with torch.no_grad(), attending(stock, attention):
        want = stock(ids).logits
    assert relative_error(centrifuge.patch_prefill(stock, heads=[[0, 2]], **OPTIONS)(ids).logits, want) < 1e-5


@pytest.mark.parametrize(
    "options", [{"heads": [[2, 0]]}, {"heads": [0, 1]}, {"heads": 3}, {"heads": [], "rule": "pooled"}]
)
def test_bad_heads_leave_the_model_as_it_was(options):
    with pytest.raises(ValueError, match="heads"):
        centrifuge.patch_prefill(model := build(), **options)
    assert "forward" not in vars(model.model)


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("negative", [70, 150])
@torch.no_grad()
def test_a_negative_prompt_is_judged_by_its_own_length(use_cache, negative):
    model, other, seen = centrifuge.patch_prefill(build().eval(), **OPTIONS), tokens(1, negative, seed=2), []
    want = model(other).logits[:, -1]
    model.register_forward_hook(lambda _, args, out: seen.append(out.logits[:, -1]))
    model.generate(tokens(1, 100), guidance_scale=2.0, negative_prompt_ids=other, max_new_tokens=1, use_cache=use_cache)
    torch.testing.assert_close(seen[1], want)
