"""The default rule finds what one query looks for, and selects only where that is less work than dense attention."""

import pytest
import torch
import torch.nn.functional as F
from backends import ALL, KERNELS, device_of, relative_error
from prompts import dense, qkv

from centrifuge._quoka import op, paged, reference
from centrifuge.nn import QuokaAttention
from centrifuge.ops import quoka_attention, quoka_paged_attention

LENGTH, ASKER, NEEDLE, BUDGET, PAGE = 1024, 600, 100, 32, 16


def haystack(seed, backend):
    """Only the needle has a value. The query that seeks it is less unusual than its neighbours, as in a real text."""
    torch.manual_seed(seed)
    q, k = torch.randn(1, 2, LENGTH, 64), torch.randn(1, 1, LENGTH, 64)
    direction = F.normalize(torch.randn(64), dim=0)
    q[0, 1, ASKER], k[0, 0, NEEDLE] = 5 * direction, 16 * direction
    q -= (q @ direction * (torch.arange(LENGTH) != ASKER))[..., None] * direction
    v = F.pad((torch.arange(LENGTH) == NEEDLE).float().view(1, 1, -1, 1), (0, 63))
    return [x.to(device_of(backend)) for x in (q, k, v)]


def by_op(q, k, v, **options):
    return quoka_attention(q, k, v, BUDGET, **options)


def by_module(q, k, v, **options):
    return QuokaAttention(BUDGET, **options)(q, k, v)


def by_pages(q, k, v, **options):
    caches = (x[0].transpose(0, 1).unflatten(0, (-1, PAGE)) for x in (k, v))
    layout = (torch.tensor(x, device=q.device) for x in ([range(LENGTH // PAGE)], [0, LENGTH], [LENGTH]))
    return quoka_paged_attention(q[0].transpose(0, 1), *caches, *layout, BUDGET, **options).transpose(0, 1)[None]


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("way", [by_op, by_module, by_pages])
@pytest.mark.parametrize(("seed", "chunk"), [(0, 128), (1, 128), (2, 512)])
@pytest.mark.rare(when=lambda backend, way, seed: backend == "triton" and (way is not by_pages or seed))
def test_the_default_finds_a_needle_that_pooling_loses(backend, way, seed, chunk, spy):
    inputs, launched = haystack(seed, backend), spy(paged if way is by_pages else op, "launch")
    default, pooled = (
        way(*inputs, chunk=chunk, backend=backend, **x)[0, 1, ASKER, 0] for x in ({}, {"rule": "pooled"})
    )
    assert dense(*inputs)[0, 1, ASKER, 0] > 0.9
    assert default > 0.9
    assert pooled < 0.01  # its block's mean alone
    ran, *_, plan, _ = launched[0]
    assert (ran, plan.rule.queries) == (backend, chunk)
    assert [0, 512, min(chunk, 384), BUDGET, 0] in plan.chunks.tolist()  # the asker's chunk kept few of its keys


@pytest.mark.parametrize("backend", ALL)
def test_a_long_chunk_samples_its_keys_by_the_most_weight_that_any_query_gives_them(backend):
    """By the definition, with none of the product's code."""
    q, k, _ = qkv(200, 328, heads=3, kv_heads=1, backend=backend)
    one_hot = torch.eye(328, device=q.device)[None, None, :, :128]
    options = {"chunk": 200, "sinks": 0, "window": 0, "dense_tail": 0, "backend": backend}
    kept = quoka_attention(q, k, one_hot, 20, **options)[0, 0, 0].nonzero()[:, 0]
    weights = (q[0].double() @ k[0, 0, :128].double().T / 4).softmax(-1).amax((0, 1))
    uniform = [(-distance * 2531 % 4096 + 0.5) / 4096 for distance in range(128, 0, -1)]
    priorities = weights / weights.new_tensor(uniform).clamp(min=1 / 8)
    assert kept.tolist() == sorted(priorities.topk(20).indices.tolist())


def test_a_call_is_dense_until_selecting_is_less_work(spy):
    """The last chunk before the dense tail follows twice the budget, and then one chunk more."""
    launched, sdpa, plain = spy(op, "launch"), spy(op, "_dense"), spy(reference, "attention")
    short, long = qkv(2048 + 128 + 128), qkv(2048 + 129 + 128)
    assert relative_error(quoka_attention(*short), dense(*short)) < 1e-6
    assert (len(sdpa), len(launched)) == (1, 0)
    errors = (quoka_attention(*long) - dense(*long)).abs().amax((0, 1, 3))
    assert (len(sdpa), len(launched), len(plain)) == (1, 1, 0)
    assert (errors > 1e-4).nonzero()[:, 0].tolist() == [2176]
    quoka_attention(*short, rule="pooled")
    assert (len(sdpa), len(launched)) == (1, 2)


@pytest.mark.parametrize("backend", KERNELS)
def test_each_sequence_of_a_batch_has_its_own_crossover(backend, spy):
    (q, k, v), launched = qkv(96, batch=2, backend=backend), spy(op, "launch")
    real = torch.arange(96, device=q.device) >= torch.tensor([[0], [32]], device=q.device)
    got = quoka_attention(q, k, v, 24, chunk=16, dense_tail=0, key_mask=real, backend=backend)
    assert relative_error(got[1:, :, 32:], dense(*(x[1:, :, 32:] for x in (q, k, v)))) < 1e-5
    chunks = launched[0][5].chunks.tolist()
    assert [(row, past) for row, past, _, keep, _ in chunks if keep < past] == [(0, 64), (0, 80)]
