"""A layer's backward is its own code on the kept rows, with the costly results handed back from a tape."""

import copy
import gc
import re
import weakref

import pytest
import torch
import torch.nn.functional as F
from backends import TRITON, device_of, relative_error
from models import build, gradient_error, pair, replaying_all, step_error, tokens
from torch import nn

import centrifuge
from centrifuge._training.filtering import size
from centrifuge._training.filtering.replay import segment
from centrifuge._training.filtering.replay.tape import Tape


@pytest.mark.parametrize(("family", "sees_all"), [("llama", False), ("phi3", True), ("mixtral", True)])
def test_only_a_layer_that_draws_or_routes_pays_for_having_its_other_ops_seen(family, sees_all, spy):
    model, stock = pair(family, {"fused_head": True})
    seen = spy(Tape, "__torch_function__")
    assert step_error(model, stock, tokens(), input_ids=tokens()) < 1e-4
    assert bool(seen) == sees_all


def test_dropout_that_is_turned_on_later_is_recorded():
    model, stock = pair("phi3", resid_pdrop=0.0)
    assert step_error(model, stock, tokens(), input_ids=tokens()) < 1e-4
    for each in (model, stock):
        each.model.layers[1].resid_mlp_dropout.p = 0.3
    assert step_error(model, stock, tokens(), input_ids=tokens()) < 1e-4


def test_noise_that_no_probe_has_seen_raises():
    model = centrifuge.patch(build(), 0.5)
    share = [0.0]
    model.model.layers[1].mlp.act_fn.forward = lambda x: F.dropout(x, share[0])
    model(tokens(), labels=tokens()).loss.backward()
    share[0] = 0.5
    with pytest.raises(NotImplementedError, match=r"layers\.1 .*begun to draw random numbers"):
        model(tokens(), labels=tokens()).loss.backward()
    centrifuge.patch(model, 0.5)(tokens(), labels=tokens()).loss.backward()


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


class DoubledInPlace(torch.autograd.Function):
    """As a Triton kernel does, it leaves its input's version as it was."""

    @staticmethod
    def forward(ctx, x):
        return x.data.mul_(2)

    @staticmethod
    def backward(ctx, dy):
        return dy * 2


SMALL = {
    "other orders": lambda x: x.unflatten(-1, (4, 8)).transpose(-1, -2).flatten(2) * x.flip(-1)[..., :1],
    "in place": lambda x: x.mul_(0.5).relu_().softmax(-1),
    "in place, unseen": lambda x: DoubledInPlace.apply(x).sin(),
    "by its values": lambda x: x * 2 if x.isfinite().all() else x,
    "a size that looks like the length": lambda x: F.pad(x[..., :13], (0, 19)) + x * 13,
}


@pytest.mark.parametrize("name", SMALL)
def test_any_code_between_the_linears(name):
    model, stock = twins(SMALL[name])
    for seq in (13, 13, 9):
        assert exact_error(model, stock, tokens(2, seq)) < 1e-4


def test_a_kernel_that_begins_to_overwrite_a_result_later():
    small = [torch.sin]
    model, stock = twins(lambda x: small[0](x))
    for small[0] in (torch.sin, torch.sin, *[SMALL["in place, unseen"]] * 3):
        assert exact_error(model, stock) < 1e-4


def test_a_hook_that_comes_later_still_counts():
    model, stock = twins(torch.sin)
    exact_error(model, stock)
    for each in (model, stock):
        each.layers[0].up.register_forward_hook(lambda _, __, y: y * y)
    assert exact_error(model, stock) < 1e-4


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


def adapted_pair(**options):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, **options)
    stock = peft.get_peft_model(build(), config)
    return centrifuge.patch(copy.deepcopy(stock), 0.5), stock


@pytest.mark.parametrize("make", [pair, adapted_pair])
def test_a_usual_layer_builds_its_graph_only_once(make, spy):
    model, stock = make()
    graphs = spy(segment, "read_graph")
    for _ in range(3):
        assert step_error(model, stock, tokens(), input_ids=tokens()) < 1e-4
    assert len([replay for *_, replay in graphs if replay.scope.watched]) == 2


def test_a_layer_builds_its_graph_again_when_other_parameters_train():
    model, stock = pair()
    for learns in (False, False, True, True, False):
        for each in (model, stock):
            each.model.layers[1].mlp.requires_grad_(learns)
        assert step_error(model, stock, tokens(), input_ids=tokens()) < 1e-4


def test_a_call_with_no_graph_leaves_no_weight_in_autocasts_cache():
    """The third pass builds a graph again, as a setting has changed. A cached cast would cut it off from its weight."""
    model, stock = pair()
    with torch.autocast("cpu", torch.bfloat16):
        model(tokens(), labels=tokens()).loss.backward()
    with torch.autocast("cpu", torch.bfloat16):
        model(tokens(), labels=tokens())
        for each in (model, stock):
            each.model.layers[0].self_attn.scaling /= 2
        assert step_error(model, stock, tokens(), input_ids=tokens()) < 5e-2


def test_unknown_code_builds_its_graph_in_each_call():
    class Shifted(torch.nn.Module):
        shift = None

        def forward(self, x):
            return x if self.shift is None else x + self.shift

    model, _ = pair()
    shifted = model.model.layers[1].mlp.act_fn = Shifted()
    for _ in range(2):
        model(tokens(), labels=tokens()).loss.backward()
    shifted.shift = torch.zeros((), requires_grad=True)
    with pytest.raises(NotImplementedError, match="neither its argument nor its own parameter"):
        model(tokens(), labels=tokens())


def test_a_model_that_has_trained_is_freed():
    model, _ = pair()
    for _ in range(2):
        model(tokens(), labels=tokens()).loss.backward()
    weight = weakref.ref(model.model.layers[0].mlp.up_proj.weight)
    del model
    gc.collect()
    assert weight() is None
