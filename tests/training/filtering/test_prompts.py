"""Which rows of a prompt are kept, and `check_gradient`."""

import copy

import pytest
import torch
from backends import ALL, device_of
from models import build, grouped, oracle_forward, pair, step_error, token_losses, tokens

import centrifuge
from centrifuge._training.checking import GradientCheck
from centrifuge._training.filtering.received import Received
from centrifuge._training.filtering.rules import RuleInputs, choose
from centrifuge._training.ops.passes import Attention

POSITION = torch.arange(24).expand(3, -1)
BATCH = {"input_ids": tokens(), "labels": tokens().masked_fill(POSITION < 12, -100)}


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize(("family", "shares"), [("llama", True), ("gemma2", False)])
@pytest.mark.rare(when=lambda backend, family: backend == "triton" and family != "llama")
def test_what_rows_receive_is_their_attention(backend, family, shares, monkeypatch):
    model, stock = pair(family, {"backend": backend}, attn_implementation="eager")
    inputs, seen, own = grouped() if shares else BATCH, [], Received.__call__
    inputs = inputs | {"labels": inputs["labels"].masked_fill(torch.arange(inputs["labels"].shape[1]) < 12, -100)}
    monkeypatch.setattr(Received, "__call__", lambda self, w: seen.extend([w.cpu(), own(self, w)]) or seen[-1])
    model.to(device_of(backend))(**{name: x.to(model.device) for name, x in inputs.items()})
    first, want = centrifuge.last_step(model)._step.layout.packing.first.cpu(), 0
    for weights in stock(**inputs, output_attentions=True).attentions:
        sums = (weights * seen[0][:, None, :, None] / seen[0].max()).sum(2).unflatten(1, (2, -1)).sum(2).mT
        if shares:
            sums = torch.zeros_like(sums).flatten(0, 1).index_add(0, first.flatten(), sums.flatten(0, 1))[first]
        want = want + sums.sqrt().mean(-1)
    torch.testing.assert_close(seen[1].cpu(), want**2, rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("select", ["sample", "loss"])
def test_the_row_that_is_attended_to_is_always_kept(select):
    evidence, real = RuleInputs(torch.rand(3, 24), POSITION >= 12), POSITION < 24
    keep, probability = choose(select, 0.5, evidence, real, lambda _: 1 + 20.0 * (POSITION == 5))
    assert (probability[:, 5] == 1).all()
    assert keep.sum() == 36
    assert 0 < probability[:, :5].min() <= probability[:, :5].max() < 0.5


def test_only_prompts_cost_a_look_at_eight_layers_at_most(spy):
    (model, stock), calls = pair(num_hidden_layers=10), spy(Attention, "received")
    assert step_error(model, stock, tokens(), input_ids=tokens()) < 1e-4
    assert not calls
    assert step_error(model, stock, **BATCH) < 1e-4
    assert len(calls) == 5
    assert centrifuge.last_step(model).keep.sum() == 36
    assert not centrifuge.last_step(model)._step.choice._received._layers


def test_a_long_sequences_queries_are_sampled(spy):
    (model, stock), ids, calls = pair(max_position_embeddings=2048), tokens(1, 1101), spy(Attention, "received")
    assert step_error(model, stock, ids.masked_fill(torch.arange(1101) < 500, -100), input_ids=ids) < 1e-4
    assert [len(call[2]) for call in calls] == [551] * 2


@pytest.mark.parametrize("select", ["sample", "random"])
@pytest.mark.parametrize("prompt", [0, 12])
def test_the_gradient_at_the_logits_is_unbiased(select, prompt):
    model, stock = pair(patch={"select": select, "fused_head": False}, num_hidden_layers=1)
    batch, draws, total = BATCH | {"labels": tokens().masked_fill(prompt > POSITION, -100)}, 200, 0

    def at_the_logits(model):
        out = model(**batch)
        return torch.autograd.grad(out.loss, out.logits)[0]

    want = at_the_logits(stock)
    for _ in range(draws):
        total = total + (one := at_the_logits(model))
    error, noise = ((x - want).norm() / want.norm() for x in (total / draws, one))
    assert noise > 0.3
    assert error < 2.5 * noise / draws**0.5


def flat(model):
    return torch.cat([p.grad.flatten() for p in model.parameters()])


def test_the_checks_figures_are_the_oracles():
    model, stock, keep = build(), build(), POSITION % 3 > 0
    found = centrifuge.check_gradient(model, BATCH | {"keep": keep})
    stock(**BATCH).loss.backward()
    exact = flat(stock)
    stock.zero_grad()
    losses = token_losses(oracle_forward(stock, keep, input_ids=tokens()).logits, BATCH["labels"])
    losses[keep & (losses > 0)].mean().backward()
    assert found.cosine == pytest.approx(torch.cosine_similarity(flat(stock), exact, 0).item(), abs=1e-4)
    assert found.norm == pytest.approx((flat(stock).norm() / exact.norm()).item(), abs=1e-4)
    assert min(found.exact_seconds, found.filtered_seconds) > 0
    assert "forward" not in vars(model.model)
    assert all(p.grad is None for p in model.parameters())


def test_the_check_leaves_everything_as_it_was():
    model = centrifuge.patch(build("phi3"), 0.25, "loss")
    model(**BATCH).loss.backward()
    before = copy.deepcopy(model.eval().state_dict()), flat(model), torch.get_rng_state()
    keep = centrifuge.last_step(model).keep
    with torch.no_grad():
        assert centrifuge.check_gradient(model, BATCH).drop == 0.25
    assert centrifuge.check_gradient(model, BATCH, 0, "sample").cosine == pytest.approx(1)  # under dropout
    with pytest.raises(ZeroDivisionError):
        centrifuge.check_gradient(model, BATCH, loss=lambda model, batch: model(**batch).loss.backward() or 1 / 0)
    torch.testing.assert_close((model.state_dict(), flat(model), torch.get_rng_state()), before, rtol=0, atol=0)
    assert not any(module.training for module in model.modules())
    assert torch.equal(centrifuge.last_step(model).keep, keep)
    model.train()(tokens(), labels=tokens())
    assert (centrifuge.last_step(model).weight != 0).sum() == 52


def test_the_verdict():
    assert "is likely to pay" in str(GradientCheck(0.5, 0.95, 1, 1.0, 0.7))
    assert not any(GradientCheck(0.5, cosine, 1, 1.0, 0.7).pays for cosine in (0.85, -0.95))


@pytest.mark.parametrize(
    ("batch", "options", "error", "cause"),
    [
        ({"input_ids": tokens()}, {}, ValueError, "with labels"),
        (BATCH | {"labels": tokens() * 0 - 100}, {}, ValueError, "try another"),
        (BATCH, {"drop": 1}, ValueError, "below 1"),
        (BATCH, {"drop": centrifuge.DropSchedule(0, 0.5)}, TypeError, "one share"),
    ],
)
def test_bad_checks(batch, options, error, cause):
    with pytest.raises(error, match=cause):
        centrifuge.check_gradient(model := build(), batch, **options)
    assert "forward" not in vars(model.model)
