"""At `drop=0` the model's own layers run on the packed rows under plain autograd, so what stock allows works."""

import contextlib
import copy
import cProfile
import random
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from backends import Ops, relative_error
from micro_batches import accumulate, completions
from models import build, checkpointed, facts_of, gradient_error, gradients, grouped, step_error, tokens, without_noise
from tiny import tiny
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper, offload_wrapper
from torch.utils.checkpoint import checkpoint

import centrifuge
from centrifuge._training.filtering.replay.segment import Segment
from centrifuge._training.ops.head import CrossEntropy
from centrifuge._training.packing.rows import Expand
from centrifuge._training.probe import schedule

costs_time = pytest.mark.filterwarnings("ignore:Centrifuge computes")


def twins(family="llama", drop=0, stock=None, **overrides):
    stock = without_noise(stock or build(family, **overrides))
    return centrifuge.patch(copy.deepcopy(stock), drop), stock


def error(models, loss=lambda model: model(**grouped(), use_cache=False).loss):
    losses = []
    for model in models:
        model.zero_grad()
        losses.append(loss(model))
        losses[-1].backward()
    torch.testing.assert_close(*losses, rtol=1e-5, atol=0)
    return gradient_error(*models)


def saved(model):
    rows = centrifuge.last_step(model).rows
    return rows["padding"], rows["shared"]


def test_nothing_is_recorded_and_the_batch_is_not_made_again(spy):
    models = twins()
    assert error(models) < 1e-4
    segments, expansions = spy(Segment, "run"), spy(Expand, "forward")
    with Ops() as ops:
        models[0](**grouped()).loss.backward()
    assert (segments, expansions) == ([], [])
    assert [len(args[0]) for args in ops.calls[torch.ops.centrifuge._tree_attention.default]] == [75, 75]
    assert all(75 in (*a.shape, *b.shape) for a, b in ops.calls[torch.ops.aten.mm.default])


def test_an_exact_step_runs_no_code_of_filtering():
    def folders_of_a_step(drop):
        model = centrifuge.patch(checkpointed(build()), drop)
        with cProfile.Profile() as calls:
            accumulate(model, centrifuge.whole_step(completions(2, 64, 72), model))
        files = {call.code.co_filename for call in calls.getstats() if not isinstance(call.code, str)}
        return {Path(file).parent.name for file in files if "_training" in file}

    assert {"strategies", "prefixes", "filtering", "replay"} <= folders_of_a_step(0.5)
    assert {"strategies", "prefixes", "filtering", "replay"} & folders_of_a_step(0) == {"strategies", "prefixes"}


def test_with_nothing_to_save_attention_is_the_stock_kernel():
    model, _ = twins()
    with Ops() as ops:
        model(tokens(), labels=tokens()).loss.backward()
    calls = ops.calls[torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default]
    assert [args[0].shape[:3] for args in calls] == [(3, 4, 24)] * 2


@pytest.mark.parametrize(("case", "passes"), [("", 1), ("checkpointing", 2), ("fused_head", 2), ("vocabulary", 2)])
def test_the_logits_are_computed_once_where_they_are_small_beside_the_activations(case, passes, spy):
    models, tiles = twins(vocab_size=600 if case == "vocabulary" else 97), spy(CrossEntropy, "_tiles")
    centrifuge.patch(
        checkpointed(models[0]) if case == "checkpointing" else models[0], fused_head=case == "fused_head" or None
    )

    def twice(model):
        (loss := model(**grouped(), use_cache=False).loss).backward(retain_graph=True)
        assert len(tiles) == passes or model is models[1]
        return loss

    assert error(models, twice) < 1e-4


def scale_channels(_, __, y):
    return y * torch.linspace(0.5, 2, y.shape[-1])


def edit_positions(_, __, y):
    return y.index_fill(1, torch.tensor([5, 40]), 0.3)


def mix_rows(_, __, y):
    return y + y.mean(1, keepdim=True) / 4


def look(_, __, y):
    assert y.shape[:2] == (4, 48)


@costs_time
@pytest.mark.parametrize("checkpointing", [False, True])
def test_hooks_that_come_and_go(checkpointing):
    """Some go between the forward and the backward."""
    models, pick = twins(), random.Random(0)
    places = [f"model.{x}" for x in ("layers.0.mlp", "layers.1.mlp.up_proj", "layers.0", "layers.1", "norm")]
    for model in models if checkpointing else ():
        checkpointed(model)
    for _ in range(14):
        chosen = [(pick.choice(places), pick.choice([scale_channels, edit_positions, mix_rows, look]))]
        chosen, goes_early = chosen * (pick.random() < 0.8), not checkpointing and pick.random() < 0.5

        def loss(model, chosen=chosen, goes_early=goes_early):
            with contextlib.ExitStack() as early:
                for place, hook in chosen:
                    (early if goes_early else late).enter_context(
                        model.get_submodule(place).register_forward_hook(hook)
                    )
                return model(**grouped(), use_cache=False).loss

        with contextlib.ExitStack() as late:
            assert error(models, loss) < 1e-4, chosen
        assert chosen or saved(models[0]) == (11, 106)


def test_a_hook_on_a_layer_sees_the_batch_and_rows_stay_shared():
    models, seen = twins(), []
    for model in models:
        model.model.layers[0].register_forward_hook(lambda _, __, y: seen.append(y))
    assert error(models) < 1e-4
    torch.testing.assert_close(*seen, atol=1e-4, rtol=0)
    assert saved(models[0]) == (0, 106)


@costs_time
@pytest.mark.parametrize("hook", [scale_channels, edit_positions])
def test_under_filtering_a_hook_gives_the_documented_gradient(hook):
    model, stock = twins(drop=0.5)
    for _ in range(2):
        step_error(model, stock, **grouped())
    stock.model.layers[1].mlp.register_forward_hook(hook)
    handle = model.model.layers[1].mlp.register_forward_hook(hook)
    model.register_forward_hook(lambda *_: handle.remove())
    assert step_error(model, stock, **grouped()) < 1e-4


def test_under_filtering_a_hook_that_comes_before_a_replay_is_refused():
    model, _ = twins(drop=0.5)
    loss = model(tokens(1, 12), labels=tokens(1, 12)).loss
    model.model.layers[1].mlp.register_forward_hook(scale_channels)
    with pytest.raises(NotImplementedError, match="If a hook"):
        loss.backward()


@costs_time
@pytest.mark.parametrize("place", ["model.layers.1", "model.layers.0.mlp.up_proj", "retain_grad"])
def test_backward_hooks_see_the_stock_gradients(place):
    models, seen = twins(), []
    for model in models:
        if place == "retain_grad":
            model.model.layers[0].register_forward_hook(lambda _, __, y: y.retain_grad() or seen.append(y))
        else:
            model.get_submodule(place).register_full_backward_hook(lambda _, __, dy: seen.append(dy[0]))
    assert error(models) < 1e-4
    assert relative_error(*(x.grad if place == "retain_grad" else x for x in seen)) < 1e-4


def test_the_gradient_of_a_hidden_state_with_copies_is_refused_and_else_is_stock():
    (model, stock), found = twins(), []
    out = model(**grouped(), output_hidden_states=True)
    out.hidden_states[1].retain_grad()
    with pytest.raises(NotImplementedError, match="compact=False"):
        out.loss.backward()
    for each in (model, stock):
        out = each(tokens(), labels=tokens(), output_hidden_states=True)
        found += torch.autograd.grad(out.loss, out.hidden_states[1])
    assert relative_error(*found) < 1e-4


@pytest.mark.parametrize("drop", [0, 0.5])
@pytest.mark.parametrize("way", ["hook", "forward", "parameter", "between layers"])
def test_a_zero_delta_for_each_sample_gets_its_own_gradient(way, drop):
    models, deltas = twins(drop=drop), []
    for model in models:
        deltas.append(delta := torch.zeros(4, 48, 64, requires_grad=True))
        deltas[-1] = delta = nn.Parameter(delta) if way == "parameter" else delta
        embed = model.model.embed_tokens
        if way == "hook":
            embed.register_forward_hook(lambda _, __, y, delta=delta: y + delta)
        elif way == "between layers":
            model.model.layers[1] = Around(model.model.layers[1], lambda f, x, delta=delta: f(x + delta))
        else:
            embed.forward = lambda ids, delta=delta, forward=embed.forward: forward(ids) + delta
    with pytest.warns(UserWarning, match="each copy"):
        assert step_error(*models, **grouped()) < 1e-4
    assert relative_error(*(delta.grad for delta in deltas)) < 1e-4


def test_a_loss_on_all_router_logits_of_a_padded_batch():
    def loss(model):
        out = model(**grouped(), output_router_logits=True, use_cache=False)
        return out.loss + sum(x.logsumexp(-1).square().mean() for x in out.router_logits)

    assert error(models := twins("mixtral"), loss) < 1e-4
    assert saved(models[0]) == (0, 106)


@pytest.mark.filterwarnings("ignore:Centrifuge drops nothing")
@pytest.mark.parametrize("drop", [0, 0.5])
def test_the_balancing_loss_alone_leaves_the_same_weights_without_gradient(drop):
    models = twins("mixtral", drop)
    for model in models:
        model(**grouped(), output_router_logits=True, use_cache=False).aux_loss.backward()
    assert gradients(models[0]).keys() == gradients(models[1]).keys()
    assert drop or gradient_error(*models) < 1e-4


def test_attention_that_stops_being_causal():
    models, inputs = twins(), {"input_ids": grouped()["input_ids"], "labels": grouped()["input_ids"]}
    assert error(models) < 1e-4
    for layer in (layer for model in models for layer in model.model.layers):
        layer.self_attn.is_causal = False
    with pytest.warns(UserWarning, match="is_causal=False.*without Centrifuge"):
        assert error(models, lambda model: model(**inputs).loss) < 1e-4
    with pytest.raises(NotImplementedError, match="is_causal=False"):
        centrifuge.patch(models[0], 0.5)(**inputs)


@pytest.mark.parametrize("drop", [0, 0.5])
def test_a_merged_adapter_and_a_head_that_trains_alone(drop):
    peft = pytest.importorskip("peft")
    stock = peft.get_peft_model(build(), peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    models = twins(drop=drop, stock=stock)
    for model in models:
        model.merge_adapter()
        model.get_output_embeddings().requires_grad_(True)
    assert step_error(*models, **grouped()) < 1e-4


def test_the_keywords_of_a_flattening_collator_do_not_stop_sharing():
    from transformers import DataCollatorWithFlattening

    collator = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    batch = collator([{"input_ids": row} for row in grouped()["input_ids"].tolist()])
    assert error(models := twins(), lambda model: model(**batch, use_cache=False).loss) < 1e-4
    assert saved(models[0]) == (0, 106)


def test_an_input_that_turns_sharing_off_is_named_once():
    model, _ = twins()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            model(**grouped(), sample_ids=torch.arange(4)[:, None].expand(4, 48))
    assert ["differ in sample_ids" in str(each.message) for each in caught] == [True]


class Around(nn.Module):
    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, x, **kwargs):
        return self.call(lambda x: self.layer(x, **kwargs), x)


def in_place(f, x):
    x[:, 40:] += 0.5
    return f(x)


WRAPPERS = {
    "checkpoint": lambda layer: Around(layer, lambda f, x: checkpoint(f, x, use_reentrant=False)),
    "reentrant": lambda layer: Around(layer, lambda f, x: checkpoint(f, x, use_reentrant=True)),
    "checkpoint_wrapper": checkpoint_wrapper,
    "offload_wrapper": lambda layer: offload_wrapper(checkpoint_wrapper(layer)),
    "code that indexes the batch": lambda layer: Around(layer, lambda f, x: f(x * torch.linspace(1, 2, 48)[:, None])),
    "code that writes to it": lambda layer: Around(
        layer, lambda f, x: in_place(f, x) if layer.self_attn.layer_idx else f(x)
    ),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_wrappers_around_the_layers_with_two_passes_alive(name):
    models, other = twins(), {name: x.flip(0) for name, x in grouped().items()}
    for layers in (model.model.layers for model in models):
        layers[0], layers[1] = map(WRAPPERS[name], layers)
    assert error(models, lambda m: m(**other, use_cache=False).loss + 2 * m(**grouped(), use_cache=False).loss) < 1e-4
    assert saved(models[0]) == (11, 106)
    assert models[0].config._attn_implementation == "sdpa"


@pytest.mark.parametrize("family", ["llama", "gemma2", "mixtral"])
@pytest.mark.rare(when=lambda family: family != "gemma2")
def test_second_derivatives(family):
    def loss(model):
        first = torch.autograd.grad(model(**grouped()).loss, [*model.parameters()], create_graph=True)
        return sum(g.square().sum() for g in first)

    experts = {"experts_implementation": "eager"} if family == "mixtral" else {}
    assert error(models := twins(family, attn_implementation="eager", **experts), loss) < 1e-3
    assert saved(models[0]) == (11, 106)


@pytest.mark.parametrize(
    "inputs",
    [{"output_attentions": True}, {"attention_mask": torch.ones(1, 1, 48, 48).tril(2).log()}],
    ids=["attention weights", "a mask that looks ahead"],
)
def test_what_cannot_be_packed_is_left_to_the_stock_model(inputs):
    with pytest.warns(UserWarning, match="this pass runs without Centrifuge"):
        assert error(twins(attn_implementation="eager"), lambda model: model(**grouped() | inputs).loss) < 1e-4


def test_a_loss_function_of_ones_own():
    models = twins()
    for model in models:
        model.loss_function = lambda logits, labels, **_: logits[labels >= 0].square().mean()
    assert error(models) < 1e-4
    assert saved(centrifuge.patch(models[0])) == (11, 106)


class Applied(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        return self.function(self, x)


def counted(module, x):
    module.count += x.shape[:2].numel()
    return x


@pytest.mark.filterwarnings("ignore:Centrifuge (cannot skip|computes|does not share)")
@pytest.mark.parametrize(
    ("function", "savings"),
    [
        (lambda _, x: x + 1e-6 * F.pad(x, (0, 0, 1, -1)), (11, 106)),
        (lambda _, x: x * (1 + torch.arange(x.shape[1])[:, None] / 50), (11, 106)),
        (counted, (0, 0)),
        (lambda _, x: x - x.mean(0), (0, 0)),
        (lambda _, x: x + x.roll(-1, 1), (0, 0)),
    ],
    ids=["a weak convolution", "positions from its length", "a counter", "other sequences", "later rows"],
)
def test_a_layer_that_fails_the_probe_sees_the_batch(function, savings):
    stock = build()
    stock.model.layers[1].mlp.act_fn = Applied(function)
    models = twins(stock=stock)
    for _ in range(2):
        assert error(models) < 1e-4
        assert saved(models[0]) == savings
    assert len({model.model.layers[1].mlp.act_fn.count.item() for model in models}) == 1


def test_a_module_that_is_swapped_in_later_is_probed_at_once():
    models = twins()
    for _ in range(2):
        error(models)
    for model in models:
        model.model.layers[1].mlp.act_fn = Applied(lambda _, x: x.cumsum(1) / 9)
    assert error(models) < 1e-4


def test_positions_that_only_a_long_input_has(spy):
    stock, checks = build(), spy(schedule, "probe")
    stock.model.layers[1].mlp.act_fn = Applied(lambda _, x: x * (1 + (torch.arange(x.shape[1]) > 70))[:, None])
    models = twins(stock=stock)
    assert error(models, lambda model: model(tokens(2, 20), labels=tokens(2, 20)).loss) < 1e-4
    assert not facts_of(models[0]).layers_in_parts
    assert error(models) < 1e-4
    assert [unit.path for unit in facts_of(models[0]).layers_in_parts] == ["model.layers.1"]
    assert [call[-1] for call in checks] == [64, 192]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_hybrid_under_checkpointing(reentrant):
    models = twins(stock=tiny("lfm2"))
    checkpointed(models[0], reentrant)
    assert error(models) < 1e-4
    assert saved(models[0]) == (11, 106)


def test_a_list_to_which_the_layers_add_their_own_losses():
    class Adding(Block):
        def forward(self, x, table):
            table.append(self.mlp(x).square().mean())
            return super().forward(x, table)

    stock, ids = Net(False, None), grouped()["input_ids"]
    stock.blocks = nn.ModuleList(Adding(False, None) for _ in range(2))

    def loss(model):
        model.table = []
        return model(ids) + sum(model.table[-2:]) * len(model.table)

    model = centrifuge.patch(copy.deepcopy(stock), layers=Adding)
    assert error((model, stock), loss) < 1e-4
    assert saved(model) == (0, 106)
    with pytest.raises(NotImplementedError, match="writes to a list or a dict"):
        loss(centrifuge.patch(model, 0.5))


class Block(nn.Module):
    """As torchtitan's, it is given the whole rotary table."""

    def __init__(self, cuts, inner_checkpoint):
        super().__init__()
        self.qkv, self.mlp = nn.Linear(32, 96), nn.Sequential(nn.Linear(32, 48), nn.GELU(), nn.Linear(48, 32))
        self.cuts, self.inner_checkpoint = cuts, inner_checkpoint

    def attend(self, x, table):
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        turn = table[: x.shape[1]].cos() if self.cuts else 1
        return F.scaled_dot_product_attention(q * turn, k * turn, v, is_causal=True).transpose(1, 2).flatten(2)

    def forward(self, x, table):
        inner = self.inner_checkpoint
        x = x + (self.attend(x, table) if inner is None else checkpoint(self.attend, x, table, use_reentrant=inner))
        return x + self.mlp(x)


class Net(nn.Module):
    def __init__(self, *options):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(97, 32), nn.ModuleList(Block(*options) for _ in range(2))
        self.head, self.table = nn.Linear(32, 97), torch.randn(512, 8)

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x, self.table)
        return F.cross_entropy(self.head(x).flatten(0, 1), ids.roll(-1, 1).flatten())


@pytest.mark.parametrize(("cuts", "inner_checkpoint"), [(True, None), (False, False), (False, True), (False, None)])
def test_your_own_block(cuts, inner_checkpoint):
    stock = Net(cuts, inner_checkpoint)
    model, ids = centrifuge.patch(copy.deepcopy(stock), layers=Block), grouped()["input_ids"]
    assert error((model, stock), lambda each: each(ids)) < 1e-4
    with Ops() as ops:
        model(ids)
    assert {len(args[1]) for args in ops.calls[torch.ops.aten.addmm.default]} == {86}
