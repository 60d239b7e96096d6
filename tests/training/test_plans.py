"""A layer's backward runs by a plan, and a plan gives the replay's gradient or is not used."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from backends import KERNELS, TRITON, device_of, relative_error
from models import FAMILIES, USUAL, gradient_error, pair, replaying_all, step_error, tokens
from torch import nn

import centrifuge
from centrifuge._training.filtering import size
from centrifuge._training.filtering.replay import segment
from centrifuge._training.filtering.replay.call import Call
from centrifuge._training.filtering.replay.plan import cache as plan_cache
from centrifuge._training.filtering.replay.plan import on_cpu
from centrifuge._training.filtering.replay.plan.formulas import FORMULAS
from centrifuge._training.filtering.replay.plan.kernel import Kernel


def obstacles(model):
    return {reason for _, reason in centrifuge.last_step(model)._step.audit.layers}


def plans():
    return [checked.plan for entry in plan_cache.known.values() for checked in entry.plans.values()]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.rare(when=lambda family: family not in USUAL)
def test_a_plan_from_one_batch_serves_others_and_replays_nothing(family, spy):
    experts = {"experts_implementation": "grouped_mm"} if "num_experts_per_tok" in FAMILIES[family] else {}
    model, stock = pair(family, {"fused_head": True}, **experts)
    for _ in range(2):  # the first step finds which results a layer overwrites
        model(tokens(2, 30), labels=tokens(2, 30)).loss.backward()
    replays, fused, checked = spy(Call, "gradients"), spy(on_cpu.OnCPU, "__call__"), plans()
    for ids in (tokens(2, 29), tokens(2, 11)):
        assert step_error(model, stock, ids, input_ids=ids) < 1e-4
    assert not replays
    assert len(fused) >= 2 * 2 * 3
    assert plans() == checked


class Layer(nn.Module):
    """`small` runs between its two GEMMs."""

    def __init__(self, small, width):
        super().__init__()
        self.up, self.down, self.small = nn.Linear(16, width), nn.Linear(width, 16), small

    def forward(self, x):
        y = self.small(self.up(x))
        q = self.down(y.to(x.dtype))[:, None]
        return x + F.scaled_dot_product_attention(q, q, q, is_causal=True)[:, 0]


class Net(nn.Module):
    def __init__(self, small, width=32):
        super().__init__()
        self.embed, self.layers = nn.Embedding(97, 16), nn.ModuleList([Layer(small, width)])

    def forward(self, ids):
        return self.layers[0](self.embed(ids))


def exact_error(model, stock, ids=None):
    ids = (tokens(2, 13) if ids is None else ids).to(model.embed.weight.device)
    for each in (model, stock):
        each.zero_grad()
        out = each(ids).float()
        (out * torch.arange(out.numel(), device=out.device).view_as(out).cos()).sum().backward()
    return gradient_error(model, stock)


def twins(small, backend="cpu", width=32, dtype=torch.float32):
    stock = Net(small, width).to(device_of(backend), dtype)
    return centrifuge.patch(copy.deepcopy(stock), replaying_all(), layers=Layer, backend=backend), stock


def rotated(x):
    return x * 0.3 + torch.cat((-x[..., 16:], x[..., :16]), -1)


def by_head(x):
    heads = x.unflatten(-1, (4, 8))
    return (heads * heads.pow(2).mean(-1, keepdim=True).add(0.1).rsqrt()).flatten(2)


SMALL = {
    "activations": lambda x: F.silu(x) + F.gelu(x) - F.gelu(x, approximate="tanh") / 3 + F.relu(x) * x.sigmoid(),
    "arithmetic": lambda x: torch.sub(1 - x, (x * x + 1).sqrt(), alpha=2) / (2 + x.tanh()) + (-x) ** 3,
    "powers": lambda x: sum((x * x + 1) ** p for p in (0.5, -0.5, -1, 2)) / 20,
    "a rotation": rotated,
    "a norm of each head": by_head,
    "casts": lambda x: x.double().float() * x.half().float().detach().round(),
    "other orders": lambda x: x.unflatten(-1, (4, 8)).transpose(-1, -2).flatten(2) * x.flip(-1)[..., :1],
    "in place": lambda x: (x * 2).add_(x).mul_(0.5).relu_() + x.softmax(-1),
}


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("name", SMALL)
@pytest.mark.rare(
    when=lambda name, backend: backend == "triton" and name not in ("activations", "a norm of each head", "a rotation")
)
def test_fused_ops(name, backend, poisoned_empty):
    model, stock = twins(SMALL[name], backend)
    assert exact_error(model, stock) < 1e-4
    assert obstacles(model) == {None}
    (plan,) = plans()
    assert any(isinstance(step, Kernel) for step in plan.steps)
    assert len(plan.steps) < len(plan.program.ops)


def test_those_cases_use_every_formula():
    for small in SMALL.values():
        exact_error(*twins(small))
    used = {getattr(op.func, "overloadpacket", None) for plan in plans() for op in plan.program.ops}
    assert FORMULAS.keys() - used == {torch.ops.aten.native_dropout_backward}  # which only a GPU's dropout has


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("width", [1, 23, 2500])
@pytest.mark.rare(when=lambda backend, width: backend == "triton" and width != 23)
def test_rows_of_any_width_in_16_bits(backend, width, poisoned_empty):
    def norm(x):
        return F.silu(x) * x.float().pow(2).mean(-1, keepdim=True).add(1).rsqrt().half()

    model, stock = twins(norm, backend, width, torch.float16)
    assert exact_error(model, stock) < 1e-2
    assert obstacles(model) == {None}


class Settable:
    power, flip = 2, False

    def __call__(self, x):
        return (x.flip(-1) if Settable.flip else x) ** Settable.power


def test_a_layer_that_changes_gets_another_plan(monkeypatch):
    model, stock = twins(Settable())
    changes = [
        lambda: None,
        lambda: monkeypatch.setattr(Settable, "power", 3),
        lambda: monkeypatch.setattr(Settable, "flip", True),
        lambda: [each.layers[0].up.bias.requires_grad_(False) for each in (model, stock)],
    ]
    for count, change in enumerate(changes, 1):
        change()
        assert max(exact_error(model, stock), exact_error(model, stock, tokens(3, 9))) < 1e-4
        assert len(plans()) == count


def test_a_change_after_the_forward_pass_does_not_reach_its_backward(monkeypatch):
    model, stock = twins(Settable())
    losses = [each(tokens()).square().sum() for each in (model, stock)]
    monkeypatch.setattr(Settable, "power", 3)
    torch.autograd.backward(losses)
    assert gradient_error(model, stock) < 1e-4


def test_a_number_that_never_settles_ends_in_the_replay(monkeypatch):
    monkeypatch.setattr(segment, "_MOST_PLANS", 2)
    model, stock = twins(lambda x: x * scale)
    for scale in (1.5, 2.5, 3.5):  # noqa: B007
        assert exact_error(model, stock) < 1e-4
    assert obstacles(model) == {"its operations keep changing"}


def test_a_size_that_looks_like_the_length_stays_what_it_is():
    model, stock = twins(lambda x: F.pad(x[..., :12], (0, 20)) + x * 12)
    for seq in (12, 14, 20, 12):
        assert exact_error(model, stock, tokens(2, seq)) < 1e-4


def test_layers_whose_numbers_each_look_like_their_length_share_no_plan():
    for number in (12, 14):
        model, stock = twins(lambda x, number=number: (x * number).sin() / 9)
        assert exact_error(model, stock, tokens(2, number)) < 1e-4


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, dy):
        return dy * 2


OUTSIDE = torch.ones(32)


@pytest.mark.parametrize(
    ("small", "reason"),
    [
        (Doubled.apply, "autograd Function"),
        (lambda x: x * OUTSIDE, "not its argument"),
        (lambda x: x * 2 if x.isfinite().all() else x, "__bool__"),
    ],
)
def test_what_a_script_cannot_tell_is_replayed(small, reason, spy):
    (model, stock), replays = twins(small), spy(Call, "gradients")
    assert exact_error(model, stock) < 1e-4
    assert reason in obstacles(model).pop()
    assert len(replays) == 1


def test_a_hook_that_comes_later_still_counts():
    model, stock = twins(torch.sin)
    exact_error(model, stock)
    for each in (model, stock):
        each.layers[0].up.register_forward_hook(lambda _, __, y: y * y)
    assert exact_error(model, stock) < 1e-4
    assert [unit.was_filtered for unit in model._centrifuge_patch.layers.values()] == [True]


@pytest.mark.parametrize("fault", [lambda x: x, lambda x: 1 / 0], ids=["wrong", "broken"])
def test_a_bad_plan_is_thrown_away(fault, monkeypatch):
    monkeypatch.setitem(FORMULAS, torch.ops.aten.silu, fault)
    model, stock = twins(F.silu)
    with pytest.warns(UserWarning, match="threw it away"):
        assert exact_error(model, stock) < 1e-4
    assert exact_error(model, stock) < 1e-4  # and says so once


@pytest.mark.parametrize("backend", [TRITON])
def test_saved_tensors_may_come_back_in_another_layout(backend):
    model, stock = twins(rotated, backend)
    ids = tokens(2, 13).to(device_of(backend))
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: x.detach(), lambda x: x.mT.contiguous().mT if x.dim() > 1 else x
    ):
        model(ids).square().sum().backward()
    stock(ids).square().sum().backward()
    assert relative_error(model.embed.weight.grad, stock.embed.weight.grad) < 1e-4


@pytest.mark.filterwarnings("always:Centrifuge expects no gain")
def test_a_step_too_small_to_gain_says_so_once_with_the_size_from_which_it_would(recwarn, monkeypatch):
    def said(length, drop=0.5):
        model, ids = pair(patch={"drop": drop})[0], tokens(1, length)
        recwarn.clear()
        for _ in range(2):
            model(ids, labels=ids).loss.backward()
        return [str(each.message) for each in recwarn if "no gain" in str(each.message)]

    weights = 64 * (2 * 64 + 2 * 32 + 3 * 96)
    monkeypatch.setattr(size, "_WORK_PER_THREAD", 100 * weights / torch.get_num_threads())
    (message,) = said(40)
    assert "at 40 tokens" in message
    assert 95 <= int(re.search(r"from about (\d+) tokens", message)[1]) <= 110
    assert said(110) == said(40, drop=0) == []


@pytest.mark.parametrize("extra", ["argument", "parameter", "buffer"])
def test_a_tensor_that_the_layer_never_reads_moves_no_other(extra):
    model, stock = pair()
    assert step_error(model, stock, tokens(), input_ids=tokens()) < 1e-4
    unread = torch.nn.Parameter(torch.ones(3), requires_grad=False)
    for each in () if extra == "argument" else (model, stock):
        getattr(each.model.layers[0].post_attention_layernorm, f"register_{extra}")("unread", unread)
    options = {"unread": unread.data} if extra == "argument" else {}
    assert step_error(model, stock, tokens(), input_ids=tokens(), **options) < 1e-4
    assert obstacles(model) == {None}
