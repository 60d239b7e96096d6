"""`ops.quoka_attention`: the rules, and each back end against the reference."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from backends import ALL, KERNELS, ON_GPU, device_of, relative_error
from prompts import RULES, SMALL, dense, qkv, under

import centrifuge
from centrifuge._quoka import on_cpu, op, reference
from centrifuge._quoka.options import make_rule
from centrifuge._quoka.planning import keeps_all, plan_batch, tuned
from centrifuge.ops import quoka_attention


def seen(q, k, **options):
    """[heads, queries, keys] bool. With one-hot values, the output is the attention weights."""
    one_hot = torch.eye(k.shape[2], dtype=k.dtype, device=k.device).expand(*k.shape[:2], -1, -1)
    return quoka_attention(q, k, one_hot, **options)[0].cpu() > 0


def published_rule(q, k, v, budget, chunk, queries):
    """Head by head and step by step, sharing no code with the product."""
    out, group = torch.empty_like(q), q.shape[1] // k.shape[1]
    for head in range(k.shape[1]):
        heads = slice(head * group, (head + 1) * group)
        for start in range(0, q.shape[2], chunk):
            picked = []
            for x in q[0, heads, start : start + chunk]:
                if len(x) > queries:
                    x = x[F.cosine_similarity(x, x.mean(0)[None]).topk(queries, largest=False).indices]
                picked.append(x / x.norm(dim=-1, keepdim=True))
            earlier = k[0, head, :start] / k[0, head, :start].norm(dim=-1, keepdim=True)
            best = (sum(picked) / group @ earlier.T).amax(0).topk(min(budget, start)).indices.tolist()
            for i in range(start, min(start + chunk, q.shape[2])):
                keys = [*best, *range(start, i + 1)]
                weights = (q[0, heads, i] @ k[0, head, keys].T * q.shape[3] ** -0.5).softmax(-1)
                out[0, heads, i] = weights @ v[0, head, keys]
    return out


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("length", [67, 75])  # the last chunk has fewer queries than are picked, or more
def test_the_papers_rule_is_the_published_one(backend, length):
    inputs = qkv(length, backend=backend)
    got = quoka_attention(*inputs, 24, chunk=16, queries=4, rule="paper", backend=backend)
    assert relative_error(got, published_rule(*(x.double() for x in inputs), 24, 16, 4)) < 1e-5
    assert relative_error(got, dense(*inputs)) > 0.1


def test_a_pooled_probe_by_hand():
    q = torch.tensor([[4.0, 1], [1, 1], [-1, 3], [0, -1]])  # the mean is (1, 1); squared distances 9, 0, 8, 5
    want = torch.tensor([[4.0, 1], [1 + (8 * -2 + 5 * -1) / 89**0.5, 1 + (8 * 2 + 5 * -2) / 89**0.5]])
    torch.testing.assert_close(reference.pooled_probes(q[None, None], 2)[0], want)


@pytest.mark.parametrize("backend", ALL)
def test_the_pooled_rule_finds_the_key_of_each_odd_query(backend):
    q, k, _ = qkv(64, 200, heads=2, kv_heads=1, dim=64, backend=backend)
    wanted = list(range(20, 120, 13))
    for i, key in enumerate(wanted):
        q[0, i % 2, 8 * i + 3] = 2 * k[0, 0, key]
    kept = seen(q, k, budget=24, chunk=64, queries=8, rule="pooled", dense_tail=0, backend=backend).any(0).any(0)
    assert kept[wanted].all()
    assert kept[:136].sum() == 24


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("seed", range(18))
@pytest.mark.rare(when=lambda backend, seed: backend == "triton" and seed > 5)
def test_kernels_match_the_reference(backend, seed, poisoned_empty):
    pick = random.Random(seed).choice
    new, kv_heads, dim = pick([2, 37, 64]), pick([1, 2]), pick([8, 33, 64])
    shape = {"heads": kv_heads * pick([1, 3, 4]), "kv_heads": kv_heads, "dim": dim, "value_dim": pick([dim, 20])}
    inputs = qkv(new, new + pick([0, 45, 300]), batch=pick([1, 1, 2]), backend=backend, **shape)
    options = {
        "budget": pick([9, 20, 0.2]),
        "chunk": pick([13, 16, 32]),
        "queries": pick([1, 5, 16]),
        "sinks": pick([None, 0, 3]),
        "window": pick([0, 5]),
        "dense_tail": pick([0, 1]),
        "scale": pick([None, 0.3, -0.2]),
        "softcap": pick([None, None, 2.0]),
    }
    options = under(RULES[seed % 3], options)
    want = quoka_attention(*(x.double() for x in inputs), **options, backend="reference")
    assert relative_error(quoka_attention(*inputs, **options, backend=backend), want) < 1e-5


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.rare(when=lambda backend, rule: backend == "triton" and rule == "paper")
def test_16_bits_at_the_default_sizes(backend, rule, dtype):
    if backend == "triton" and dtype == torch.bfloat16 and not ON_GPU:
        pytest.skip("the interpreter computes bf16 wrongly")
    inputs = qkv(150, 600, heads=4, kv_heads=1, dim=128, backend=backend, dtype=dtype)
    got, want = (quoka_attention(*inputs, 200, rule=rule, dense_tail=8, backend=b) for b in (backend, "reference"))
    assert got.dtype == dtype
    assert relative_error(got, want) < 2 * torch.finfo(dtype).eps


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("rule", RULES)
def test_ties_go_to_the_earlier_key_and_never_against_one_that_must_stay(backend, rule):
    q, k, _ = qkv(8, 208, heads=2, kv_heads=1, backend=backend)
    k[:] = 0
    k[..., 0], q[..., 0] = -1, 1  # all keys tie,
    k[0, 0, 150, 0] = 12  # but for one
    tied = range(2, 197)
    if rule != "paper":  # where those with the largest draw tie
        tied = [key for key in tied if (key - 200) * 2531 % 4096 < 4096 / 8]
    got = seen(q, k, budget=12, sinks=2, window=3, dense_tail=0, rule=rule, backend=backend)
    assert got[0, 0].nonzero()[:, 0].tolist() == [0, 1, *tied[:6], 150, 197, 198, 199, 200]


@pytest.mark.parametrize("backend", ALL)
def test_ties_go_to_the_earlier_query(backend):
    q = torch.tensor([[4.0, 0, 0], [1, 2, 0], [1, -2, 0], [4, 0, 0]], device=device_of(backend))[None, None]
    k = torch.tensor([[0.0, -1, 0], [0, 1, 0], *[[0, 0, 1]] * 4], device=q.device)[None, None]
    assert seen(q, k, budget=1, queries=1, rule="paper", backend=backend)[0, 0, :2].tolist() == [False, True]


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("fault", [0.0, float("nan"), float("inf")])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.rare(when=lambda backend, rule, fault: backend == "triton" and (rule != "pooled" or not math.isnan(fault)))
def test_a_head_of_zeros_or_nan_harms_no_other(backend, rule, fault):
    q, k, v = qkv(32, 300, heads=2, backend=backend)
    want = quoka_attention(q, k, v, **under(rule, SMALL), backend="reference")
    q[:, 0], k[:, 0, ::2] = fault, fault
    got = quoka_attention(q, k, v, **under(rule, SMALL), backend=backend)
    assert relative_error(got[:, 1], want[:, 1]) < 1e-5
    assert got[:, 0].isfinite().all() if fault == 0 else got[:, 0].isnan().all()


@pytest.mark.parametrize("backend", ALL)
def test_what_stays_exact(backend):
    for new, keys, options in (
        (40, 40, SMALL | {"budget": 40}),
        (40, 90, SMALL | {"budget": 1.0}),
        (1, 90, SMALL | {"rule": "paper", "dense_tail": 0}),
        (5, 90, SMALL),
        (9, 90, SMALL | {"dense_tail": 0, "prompt_length": 81}),
    ):
        inputs = qkv(new, keys, backend=backend)
        assert relative_error(quoka_attention(*inputs, **options, backend=backend), dense(*inputs)) < 1e-5


def test_what_each_query_sees():
    q, k, _ = qkv(100)
    counts = seen(q, k, **SMALL)[0].sum(-1).tolist()
    assert counts == [*range(1, 33), *(24 + i % 16 + 1 for i in range(32, 95)), *range(96, 101)]
    assert torch.equal(seen(q, k, **SMALL | {"budget": 0.3}, window=8), seen(q, k, **SMALL | {"budget": 30}, window=8))
    control = seen(q, k, **SMALL, sinks=4, window=20)[0, 64]
    assert control.nonzero()[:, 0].tolist() == [*range(4), *range(44, 65)]


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize(("rule", "budget"), [("pooled", 24), ("pooled", 0.3), ("all", 0.3)])
def test_a_prompt_in_pieces_is_the_prompt_at_once(backend, rule, budget):
    q, k, v = qkv(99, heads=2, kv_heads=1, backend=backend)
    options = under(rule, SMALL | {"budget": budget, "window": 4})
    pieces = [
        quoka_attention(q[:, :, a:b], k[:, :, :b], v[:, :, :b], **options, prompt_length=99, backend=backend)
        for a, b in ((0, 48), (48, 96), (96, 99))
    ]
    assert relative_error(torch.cat(pieces, 2), quoka_attention(q, k, v, **options, backend="reference")) < 1e-5


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize(("rule", "budget"), [("pooled", 24), ("paper", 0.3), ("all", 24)])
@pytest.mark.rare(when=lambda backend, rule: backend == "triton" and rule == "pooled")
def test_a_row_depends_on_neither_its_padding_nor_its_batch(backend, rule, budget, poisoned_empty):
    q, k, v = qkv(50, 90, heads=2, kv_heads=1, batch=5, backend=backend)
    column = torch.arange(90, device=q.device)
    real = torch.stack((column >= 7, column >= 45, column < 83, column % 9 > 1, column < 0))
    q, k, v = (x.masked_fill(~real[:, None, -x.shape[2] :, None], float("nan")) for x in (q, k, v))
    options = under(rule, SMALL | {"budget": budget})
    got = quoka_attention(q, k, v, **options, key_mask=real, backend=backend)
    for i, row in enumerate(real):
        alone = (x[i : i + 1, :, row[-x.shape[2] :]] for x in (q, k, v))
        assert relative_error(got[i, :, row[40:]], quoka_attention(*alone, **options, backend="reference")[0]) < 1e-5
        assert not got[i, :, ~row[40:]].any()


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("rule", RULES)
def test_any_strides(backend, rule):
    q, k, v = qkv(40, 70, backend=backend)
    v = v[:, :1].expand_as(v)
    want = quoka_attention(q, k, v, **under(rule, SMALL), backend="reference")
    q, k = q.transpose(1, 2).contiguous().transpose(1, 2), k.mT.contiguous().mT
    got = quoka_attention(q, k, v, **under(rule, SMALL), backend=backend)
    assert relative_error(got, want) < 1e-5
    assert got.transpose(1, 2).is_contiguous()


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("rule", RULES)
def test_offsets_past_two_to_the_31_elements(backend, rule):
    """Few rows are touched, so on a CPU the rest takes no memory."""
    small = qkv(60, heads=1, kv_heads=1, backend=backend, dtype=torch.float16)
    spread = torch.empty(60, 2**31 // 56 // 16 * 16, dtype=torch.float16, device=small[0].device)
    spread[:, :48] = torch.cat(small, -1)[0, 0]
    far = spread[None, None, :, :48].split(16, -1)
    assert torch.equal(*(quoka_attention(*x, **under(rule, SMALL), backend=backend) for x in (far, small)))


def test_auto_runs_the_kernel_when_keys_are_left_out_and_else_sdpa(spy):
    kernel, plain, sdpa = spy(on_cpu, "attention"), spy(reference, "attention"), spy(op, "_dense")
    for new, keys in ((37, 37), (1, 500), (5, 500)):
        inputs = qkv(new, keys)
        assert relative_error(quoka_attention(*inputs, **SMALL), dense(*inputs)) < 1e-6
    assert (len(kernel), len(sdpa)) == (0, 3)
    quoka_attention(*qkv(38), **SMALL)
    assert (len(kernel), len(sdpa), len(plain)) == (1, 3, 0)


def test_the_host_and_the_plan_agree_on_what_is_exact():
    pick, answers = random.Random(0).choice, set()
    for _ in range(300):
        rule = make_rule(pick([8, 30, 0.3]), pick([4, 16]), None, 1, 2, pick([0, 7]), pick(RULES))
        rule = tuned(rule, "auto", torch.device(pick(["cpu", "cpu", "meta"])))
        new, to_come = pick(range(1, 60)), pick([0, 0, 5, -3, 6100, 9200])
        keys = new + pick([0, 3, 20])
        real = pick([None, torch.rand(1, keys) < 0.8])
        plan = plan_batch(rule, torch.empty(1, 1, new, 1), keys, real, to_come, "cpu")
        _, past, count, keep, _ = plan.chunks.T
        claimed, exact = keeps_all(rule, new, keys, to_come, real is not None), bool((keep == past).all())
        assert claimed == exact or (exact and real is not None)
        assert count.sum() == (new if real is None else real[:, -new:].sum())
        assert (keep[keep < past] <= plan.most_kept).all()
        answers.add(claimed)
    assert answers == {True, False}


def test_empty_inputs():
    for inputs in (qkv(0, 5), qkv(50, batch=0), qkv(5, batch=0)):
        assert quoka_attention(*inputs, **SMALL).shape == inputs[0].shape


@pytest.mark.parametrize("length", [10, 70])
def test_a_backward_pass_is_refused(length):
    q, k, v = qkv(length)
    for attend in (quoka_attention, torch.compile(quoka_attention, backend="aot_eager")):
        out = attend(q, k, v.requires_grad_(), **SMALL)
        with pytest.raises(RuntimeError, match="no gradient"):
            (out + v.sum()).sum().backward()


@pytest.mark.parametrize(
    ("budget", "padded", "backend"), [(1000, False, "auto"), (24, False, "cpu"), (0.4, True, "cpu")]
)
def test_opcheck(budget, padded, backend):
    q, k, v = qkv()
    q, real = (q.transpose(1, 2).contiguous().transpose(1, 2), torch.arange(70)[None] > 2) if padded else (q, None)
    inputs = q, k, v, real, 0, None, None, backend, budget, 16, 4, None, None, 5, "pooled"
    torch.library.opcheck(torch.ops.centrifuge._quoka_attention, inputs)


def test_an_exported_program_keeps_its_rule(tmp_path):
    inputs = tuple(qkv(200))
    modules = [centrifuge.nn.QuokaAttention(16, chunk=32, **x) for x in ({}, {"rule": "pooled"})]
    for module in modules:
        torch.export.save(torch.export.export(module, inputs), tmp_path / "attention.pt2")
        assert torch.equal(torch.export.load(tmp_path / "attention.pt2").module()(*inputs), module(*inputs))
    assert not torch.equal(*(module(*inputs) for module in modules))


def test_the_module_under_autocast_and_compile():
    inputs, options = qkv(), SMALL | {"rule": "paper", "sinks": 1, "window": 2, "scale": 0.5, "softcap": 3.0}
    module, real = centrifuge.nn.QuokaAttention(**options), torch.arange(70)[None] > 2
    with torch.autocast("cpu"):
        got = torch.compile(module, backend="aot_eager", fullgraph=True)(*inputs, key_mask=real, prompt_length=99)
    assert torch.equal(
        got, quoka_attention(*(x.bfloat16() for x in inputs), **options, key_mask=real, prompt_length=99)
    )
    assert "budget=24" in repr(module)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": 0}, "budget must be"),
        ({"budget": 1024.0}, "share above 0"),
        ({"budget": float("nan")}, "share above 0"),
        ({"budget": True}, "budget must be"),
        ({"budget": 100, "window": 128}, "raise the budget"),
        ({"chunk": 2048}, "chunk must be an integer from 1 to 1024"),
        ({"queries": 0, "rule": "pooled"}, "queries must be"),
        ({"queries": 16}, "name a rule with fewer probes"),
        ({"queries": [16] * 4}, "name a rule with fewer probes"),
        ({"dense_tail": -1}, "dense_tail must be"),
        ({"rule": "best"}, "pooled, paper"),
        ({"softcap": 0}, "softcap must be"),
        ({"backend": "fast"}, "backend must be"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        quoka_attention(*qkv(8), **options)
    with pytest.raises(ValueError, match=message):
        centrifuge.nn.QuokaAttention(**options)


def test_bad_inputs():
    q, k, v = qkv(8)
    for inputs, options, message in (
        ((q[0], k[0], v[0]), {}, r"\[batch, heads, seq, dim\]"),
        ((q, k[:, :, :4], v[:, :, :4]), {}, "last rows"),
        ((q, k, v[:, :, :4]), {}, "only in dim"),
        ((q[:, :3], k, v), {}, "multiple"),
        ((q, k.half(), v), {}, "one floating dtype"),
        ((q, k, v), {"key_mask": torch.ones(1, 9, dtype=torch.bool)}, "key_mask"),
        ((q, k, v), {"prompt_length": 2.5}, "prompt_length"),
        ((q, k, v), {"backend": "cuda"}, "no CUDA C"),
    ):
        with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
            quoka_attention(*inputs, **options)
