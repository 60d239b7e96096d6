"""Exact savings: the stock loss and gradient, from fewer rows."""

import contextlib
import copy
import random

import pytest
import torch
import torch.nn.functional as F
from backends import ALL, device_of, relative_error
from models import (
    FAMILIES,
    USUAL,
    build,
    checkpointed,
    gradient_error,
    grouped,
    oracle_forward,
    pair,
    step_error,
    token_losses,
    tokens,
)

import centrifuge
from centrifuge._training.ops.head import CrossEntropy
from centrifuge._training.packing import copies

NO_NOISE = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "hidden_dropout": 0.0, "router_jitter_noise": 0.0}
POSITION = torch.arange(48)


def exact(family="llama", drop=0, options=None, **overrides):
    return pair(family, {"drop": drop} | (options or {}), **NO_NOISE | overrides)


def rows_seen(model):
    """A list that gets the shape of the first layer's input at each call, the probe's too."""
    seen, norm = [], next(m for m in model._centrifuge_patch.layers[0].modules if "Norm" in type(m).__name__)
    forward = norm.forward
    norm.forward = lambda x: seen.append(x.shape[:2]) or forward(x)
    return seen


def stock_error(model, stock, **inputs):
    losses = []
    for each in (model, stock):
        each.zero_grad()
        torch.manual_seed(5)
        real = inputs.get("attention_mask", torch.ones(1, 1, dtype=torch.bool))
        out = each(**inputs) if each is model else oracle_forward(stock, real.new_ones(1, 1).bool(), **inputs)
        losses.append(out.loss.item())
        out.loss.backward()
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    return gradient_error(model, stock)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_has_the_stock_loss_and_gradient(family):
    model, stock = exact(family)
    assert stock_error(model, stock, **grouped()) < 1e-4
    rows = centrifuge.last_step(model).rows
    assert rows == {"padding": 11, "shared": 106, "cached": 0, "no_gradient": 0, "dropped": 0, "computed": 75}


@pytest.mark.parametrize("backend", ALL)
def test_back_ends(backend):
    shape = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    model, stock = (m.to(device_of(backend)) for m in exact(options={"backend": backend}, **shape))
    assert stock_error(model, stock, **{name: x.to(model.device) for name, x in grouped().items()}) < 1e-4
    assert centrifuge.last_step(model).rows["shared"] == 106


def random_batch(pick):
    """Documents that branch off each other, laid out with padding anywhere, or packed."""
    documents = [[pick.randrange(3, 97) for _ in range(pick.randint(33, 45))]]
    for _ in range(pick.randint(3, 7)):
        parent = pick.choice(documents)
        start = parent[: pick.choice([0, 20, 32, len(parent), pick.randint(0, len(parent))])]
        documents.append(start + [pick.randrange(3, 97) for _ in range(pick.randint(1, 12))])
    pick.shuffle(documents)
    if pick.random() < 0.3:
        ids, positions = (
            torch.tensor([x for d in documents for x in f(d)])[None] for f in (list, lambda d: range(len(d)))
        )
        inputs, real = {"input_ids": ids, "position_ids": positions}, positions > 0
    else:
        seq, holes = max(map(len, documents)) + 6, pick.random() < 0.3
        ids, real = (
            torch.zeros(len(documents), seq, dtype=torch.long),
            torch.zeros(len(documents), seq, dtype=torch.bool),
        )
        for row, document in enumerate(documents):
            left = pick.choice([0, 0, 3, 6])
            places = sorted(pick.sample(range(seq), len(document))) if holes else range(left, left + len(document))
            ids[row, places], real[row, places] = torch.tensor(document), True
        inputs = {"input_ids": ids, "attention_mask": real}
        inputs |= {"position_ids": (real.cumsum(1) - 1).clamp(min=0)} if pick.random() < 0.7 else {}
    return inputs | {"labels": ids.masked_fill(~real | (torch.rand(ids.shape) < pick.random() * 0.8), -100)}


@pytest.mark.filterwarnings("ignore:Centrifuge .*(mask shows the copies|Pass position_ids)")
@pytest.mark.parametrize("seeds", [(*range(7), 24), pytest.param(range(8, 80), marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("family", ["llama", "gemma2", "mixtral"])
def test_random_trees(family, seeds):
    shared, (model, stock) = 0, exact(family, max_position_embeddings=512)
    for seed in seeds:
        torch.manual_seed(seed)
        inputs = random_batch(random.Random(seed))
        assert stock_error(centrifuge.patch(model, 0), stock, **inputs) < 1e-4, seed
        shared += centrifuge.last_step(model).rows["shared"] > 0
        select = ["sample", "random", "loss", lambda losses: torch.rand(losses.shape)][seed % 4]
        assert step_error(centrifuge.patch(model, 0.4, select), stock, **inputs) < 1e-4, seed
    assert shared > len(seeds) / 3


def test_fifty_steps_end_at_the_same_weights():
    models, start = exact(), build()
    for model in models:
        optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
        for seed in range(50):
            inputs = grouped()
            inputs["input_ids"] = (inputs["input_ids"] + seed) % 94 + 3
            model(**inputs, use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    ours, theirs, before = (torch.nn.utils.parameters_to_vector(m.parameters()) for m in (*models, start))
    assert relative_error(ours - before, theirs - before) < 1e-4


@pytest.mark.parametrize("miss", ["other positions", "another start", "other embeddings", "equal embeddings", "short"])
def test_near_misses_are_no_copies(miss):
    (model, stock), ids = exact(), tokens(1, 48).clamp(min=5).repeat(2, 1)
    inputs = {"input_ids": ids, "labels": ids}
    if miss == "other positions":
        inputs["position_ids"] = torch.stack((POSITION, POSITION * 2))
        inputs["attention_mask"] = torch.ones_like(ids)
    elif miss == "other embeddings":
        noise = torch.zeros(2, 48, 64).index_fill_(0, torch.tensor(1), 1e-3)
        for each in (model, stock):
            each.model.embed_tokens.register_forward_hook(lambda _, __, x: x + noise)
    else:
        ids[:, 31 if miss == "short" else 0] = torch.tensor([3, 4])
        for each in (model, stock) if miss == "equal embeddings" else ():
            each.model.embed_tokens.weight.data[4] = each.model.embed_tokens.weight.data[3]
    named = {"other positions": "differ in position_ids", "other embeddings": "have different embeddings"}.get(miss)
    with pytest.warns(UserWarning, match=named) if named else contextlib.nullcontext():
        assert stock_error(model, stock, **inputs) < 1e-4
    assert centrifuge.last_step(model).rows["shared"] == 0


def test_a_collision_of_the_hash_shares_nothing(monkeypatch):
    monkeypatch.setattr(copies, "_mixed", torch.ones_like)
    model, stock = exact()
    assert stock_error(model, stock, **grouped()) < 1e-4
    assert centrifuge.last_step(model).rows["shared"] == 0


def test_every_gemm_shrinks_and_the_head_sees_a_shared_row_once(spy):
    from torch.utils.flop_counter import FlopCounterMode

    flops, heads = [], spy(CrossEntropy, "of_head")
    for compact in (False, None):
        model = exact(options={"compact": compact})[0]
        model(**grouped()).loss.backward()
        with FlopCounterMode(display=False) as counter:
            model(**grouped()).loss.backward()
        flops.append(counter.get_flop_counts()["Global"][torch.ops.aten.mm])
    assert flops[1] < 0.42 * flops[0]
    assert (len(heads[0][1]), len(heads[-1][1])) == (177, 75)  # a row before a fork has several labels


@pytest.mark.parametrize("way", ["keep", "backward_filter"])
@pytest.mark.parametrize("family", USUAL)
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.rare(when=lambda family, checkpointing: checkpointing and family != "llama")
def test_copies_that_are_kept_differently(family, way, checkpointing):
    """`keep=` makes them no copies, at any drop. `backward_filter` comes too late for that, and keeps them all."""
    (model, stock), inputs = exact(family, 0.5 * (way != "keep")), grouped()
    if checkpointing:
        checkpointed(model)
    keep = (torch.rand(4, 48) < 0.6) & inputs["attention_mask"]
    keep[1, :34] = keep[2, :34] = keep[0, :34]
    if way == "keep":
        assert step_error(model, stock, keep=keep, **inputs) < 1e-4
        assert torch.equal(centrifuge.last_step(model).keep, keep)
    else:
        labels = inputs.pop("labels")
        with pytest.warns(UserWarning, match="keeps all copies"):
            centrifuge.backward_filter(token_losses(model(**inputs).logits, labels)[keep].sum(), keep).backward()
        widened = centrifuge.last_step(model).keep
        assert torch.equal(widened[:, :34], keep[:, :34].any(0).expand(4, -1))
        token_losses(oracle_forward(stock, widened, **inputs).logits, labels)[keep].sum().backward()
        assert gradient_error(model, stock) < 1e-4
    assert centrifuge.last_step(model).rows["shared"] == (68 if way == "keep" else 106)


@pytest.mark.parametrize("select", ["sample", "random", "loss", "entropy"])
def test_a_rule_keeps_all_copies_or_none(select):
    model, stock = exact(drop=0.5, options={"select": select})
    assert step_error(model, stock, **grouped()) < 1e-4
    step = centrifuge.last_step(model)
    assert (step.keep[:, :34] == step.keep[0, :34]).all()
    assert 30 < step.rows["computed"] < 42


def test_the_replay_skips_a_sequence_of_zero_advantage_until_a_second_loss_reaches_it():
    (model, stock), inputs = exact(drop=centrifuge.DropSchedule(0, 0, steps=2)), grouped()
    labels, real = inputs.pop("labels"), inputs["attention_mask"]
    for second, computed in ((0, 34 + 13 + 13), (1, 34 + 13 + 13)):
        for each in (model, stock):
            each.zero_grad()
            out = each(**inputs, output_hidden_states=True, use_cache=False)
            loss = (token_losses(out.logits, labels).sum(1) * torch.tensor([1.0, 0, -2, 0])).sum()
            (loss + out.hidden_states[1][real].square().sum() if second else loss).backward()
        assert gradient_error(model, stock) < 1e-4
        assert centrifuge.last_step(model).rows["computed"] == computed


def test_a_balancing_loss_counts_each_copy():
    model, stock = exact("mixtral", router_aux_loss_coef=3.0)
    assert stock_error(model, stock, **grouped(), output_router_logits=True) < 1e-4
    assert centrifuge.last_step(model).rows["shared"] == 106


@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
def test_with_nothing_to_save_dropout_and_jitter_draw_the_stock_numbers(family):
    (model, stock), inputs = pair(family, {"drop": 0}), grouped()
    inputs["input_ids"][:, 0] = torch.arange(3, 7)
    assert stock_error(model, stock, input_ids=inputs["input_ids"], labels=inputs["labels"]) < 1e-4


def test_a_shared_row_has_one_draw_of_dropout():
    (model, stock), inputs, logits = exact("phi3", resid_pdrop=0.3), grouped(), []
    for each in (model, stock):
        torch.manual_seed(1)
        logits.append(each(**inputs, use_cache=False).logits)
    assert not torch.equal(logits[1][1, :34], logits[1][0, :34])
    assert step_error(model, stock, **inputs) < 1e-4
    assert torch.equal(logits[0][1, :34], logits[0][0, :34])


def test_padding_is_skipped_only_where_nothing_reads_it():
    (model, stock), inputs = exact(), grouped()
    labels = inputs.pop("labels")
    torch.testing.assert_close(model(**inputs).logits, stock(**inputs).logits, atol=1e-4, rtol=0)
    labels[3, 43] = 5
    assert stock_error(model, stock, **inputs, labels=labels) < 1e-4
    assert centrifuge.last_step(model).rows["padding"] == 10

    logits = centrifuge.patch(model, 0, compact=True)(**inputs).logits
    assert not logits[~inputs["attention_mask"]].any()
    with pytest.raises(RuntimeError, match=r"11 tokens of padding.*compact=False"):
        logits.sum().backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_compact_true_acts_in_eval_mode(family, mode):
    (model, stock), inputs = (m.eval() for m in exact(family, options={"compact": True})), grouped()
    real, seen = inputs["attention_mask"], rows_seen(model)
    del inputs["labels"]
    with mode():
        want = stock(**inputs).logits
        torch.testing.assert_close(model(**inputs).logits, want, atol=1e-4, rtol=0)  # with a cache, no row is skipped
        got = model(**inputs, use_cache=False).logits
        torch.testing.assert_close(got[real], want[real], atol=1e-4, rtol=0)
    assert seen[-1] == (1, 75)
    assert not got[~real].any()
    if mode is torch.enable_grad:
        for logits in (got, want):
            logits[real].square().sum().backward()
        assert gradient_error(model, stock) < 1e-4


def test_a_frozen_layer_that_mixes_tokens_gets_every_row():
    (model, stock), inputs = (m.eval() for m in exact(options={"compact": True})), grouped()
    for each in (model, stock):
        each.model.layers[1].mlp.register_forward_hook(lambda _, __, x: x + x.roll(1, 1))
    with torch.no_grad(), pytest.warns(UserWarning, match="Centrifuge computes every token") as caught:
        losses = [each(**inputs, use_cache=False).loss.item() for each in (model, model, stock)]
    assert losses == pytest.approx([losses[2]] * 3, rel=1e-5)
    assert len(caught) == 1


def test_copies_that_part_between_layers():
    (model, stock), shift = exact(), torch.randn(4, 1, 64)
    for each in (model, stock):
        each.model.layers[1].register_forward_pre_hook(lambda _, args: (args[0] + shift, *args[1:]))
    with pytest.warns(UserWarning, match="a hook changes a layer"):
        assert stock_error(model, stock, **grouped()) < 1e-4


def test_inputs_that_need_their_own_gradients_are_not_shared():
    (model, stock), inputs, found = exact(), grouped(), []
    embedded = stock.model.embed_tokens(inputs.pop("input_ids")).detach().requires_grad_()
    with pytest.warns(UserWarning, match="every copy of a shared prefix"):
        found += [torch.autograd.grad(m(inputs_embeds=embedded, **inputs).loss, embedded)[0] for m in (model, stock)]
    assert relative_error(*found) < 1e-4
    assert centrifuge.last_step(model).rows["padding"] == 11


@pytest.mark.parametrize("layers", [None, [1]], ids=["all", "the first is frozen"])
def test_qlora_with_checkpointing(layers):
    peft = pytest.importorskip("peft")
    adapter = peft.LoraConfig(r=4, init_lora_weights=False, layers_to_transform=layers)
    stock = peft.get_peft_model(centrifuge.quantize(build()), adapter).train()
    model = centrifuge.patch(copy.deepcopy(stock), 0)
    if not layers:
        checkpointed(model)
    for _ in range(2):
        assert stock_error(model, stock, **grouped()) < 1e-4
    assert centrifuge.last_step(model).rows["shared"] == 106


def test_a_four_dimensional_mask_with_as_many_computed_rows_as_columns():
    (model, stock), ids = exact(), tokens(2, 48)
    real = torch.tensor([[30], [18]]) > POSITION
    mask = torch.where(real[:, None, None] & (POSITION[:, None] >= POSITION), 0, -1e9)
    assert stock_error(model, stock, input_ids=ids, attention_mask=mask, labels=ids.masked_fill(~real, -100)) < 1e-4
    assert centrifuge.last_step(model).rows["padding"] == 48


def test_your_own_model():
    from plain_model import Block, Net

    stock, ids = Net((48, 8)), grouped()["input_ids"]
    for block in stock.blocks:
        block.mlp[-1].p = 0
    model = centrifuge.patch(copy.deepcopy(stock), 0, layers=Block)
    for each in (model, stock):
        F.cross_entropy(each(ids).flatten(0, 1), ids.roll(-1, 1).flatten()).backward()
    assert gradient_error(model, stock) < 1e-4
    assert centrifuge.last_step(model).rows["shared"] == 106


def test_compact_false_computes_every_row():
    model, stock = exact(options={"compact": False})
    seen = rows_seen(model)
    assert stock_error(model, stock, **grouped()) < 1e-4
    assert (seen[-1], centrifuge.last_step(model).rows["computed"]) == ((1, 192), 192)
    with pytest.raises(TypeError, match="compact must be"):
        centrifuge.patch(model, 0.5, compact="yes")
