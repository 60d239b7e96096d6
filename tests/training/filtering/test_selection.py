"""Which rows are kept, and what they weigh."""

import pytest
import torch
from models import build, gradient_error, gradients, grouped, oracle_forward, pair, step_error, token_losses, tokens

import centrifuge
from centrifuge._training.filtering.rules import RuleInputs, choose, proportional

POSITION = torch.arange(24).expand(3, -1)


def test_probabilities_are_capped_and_sum_to_the_share():
    got = proportional(torch.tensor([10.0, 1, 0, 2, 1]), torch.tensor(3.0))
    torch.testing.assert_close(got, torch.tensor([1, 0.5, 0, 1, 0.5]))
    assert not proportional(torch.zeros(4), torch.tensor(0.0)).any()


@pytest.mark.parametrize("rule", ["sample", "random"])
@pytest.mark.parametrize("drop", [0.1, 0.5, 0.8])
@pytest.mark.rare(when=lambda drop: drop != 0.8)
def test_rows_are_kept_as_often_as_their_probability_says(rule, drop):
    loss = torch.linspace(0, 4, 30)[None]
    labelled, real = torch.arange(30)[None] < 20, torch.arange(30)[None] < 27
    draws = [choose(rule, 1 - drop, RuleInputs(loss, labelled), real, lambda _: None) for _ in range(1500)]
    keep, probability = torch.cat([keep for keep, _ in draws]), draws[0][1][0]
    torch.testing.assert_close(keep[:, :27].float().mean(0), probability[:27], atol=0.05, rtol=0)
    assert not keep[:, 27:].any()
    assert (keep[:, :20].sum(1) == round(20 * (1 - drop))).all()
    score = 1.1 - torch.exp(-loss[0, :20]) if rule == "sample" else torch.ones(20)
    scale = (probability[:20] / score)[probability[:20] < 1]
    torch.testing.assert_close(scale, scale[:1].expand_as(scale))


@pytest.mark.parametrize("rule", ["sample", "random"])
def test_loss_and_logits_are_stock_and_weights_are_inverse_probabilities(rule):
    model, stock = pair(patch={"select": rule, "drop": 0.25})
    ids, real, first = tokens(), POSITION < 20, 4 * (rule == "random")  # "sample" treats a prompt otherwise
    inputs = {
        "input_ids": ids,
        "attention_mask": real.long(),
        "labels": ids.masked_fill(~real | (first > POSITION), -100),
    }
    got, want, step = model(**inputs), stock(**inputs), centrifuge.last_step(model)
    torch.testing.assert_close((got.loss, got.logits[real]), (want.loss, want.logits[real]))
    torch.testing.assert_close(step.token_loss, token_losses(want.logits, inputs["labels"]))
    labelled = (first - 1 <= POSITION) & (POSITION < 19)
    assert torch.equal(step.weight != 0, step.keep & labelled)
    for rows in (labelled, real & ~labelled):
        assert abs(step.keep[rows].sum() - 0.75 * rows.sum()) < 1
    assert not step.keep[~real].any()
    score = (1.1 - torch.exp(-step.token_loss) if rule == "sample" else 1) * labelled
    kept = step.weight != 0
    torch.testing.assert_close(step.weight[kept], 1 / (0.75 * labelled.sum() ** 2 * score / score.sum())[kept])


def test_a_callable_gives_scores_or_a_mask():
    ids = tokens()
    model, stock = pair(patch={"select": lambda loss: -loss, "drop": 2 / 3})
    assert step_error(model, stock, ids, input_ids=ids) < 1e-4
    step = centrifuge.last_step(model)
    assert torch.equal(
        step.keep[:, :-1], step.token_loss[:, :-1] <= step.token_loss[:, :-1].flatten().kthvalue(23).values
    )
    torch.testing.assert_close(step.weight.unique(), torch.tensor([0, 1 / 23]))

    centrifuge.patch(model, 0.5, select=lambda loss: POSITION % 4 == 0)
    assert step_error(model, stock, ids, input_ids=ids) < 1e-4
    assert torch.equal(centrifuge.last_step(model).weight != 0, POSITION % 4 == 0)


@pytest.mark.parametrize(
    ("select", "error"),
    [(lambda loss: loss[:, 1:] > 1, ValueError), (lambda loss: loss.long(), TypeError), (lambda loss: None, TypeError)],
)
def test_a_callable_with_a_bad_answer(select, error):
    with pytest.raises(error, match="select must return"):
        centrifuge.patch(build(), 0.5, select=select)(tokens(), labels=tokens())


def test_seeds_repeat_and_steps_differ():
    model = centrifuge.patch(build(), 0.5)

    def keep():
        model(tokens(), labels=tokens())
        return centrifuge.last_step(model).keep

    torch.manual_seed(1)
    first, second = keep(), keep()  # the guard runs in the first step alone
    torch.manual_seed(1)
    assert torch.equal(first, keep())
    assert torch.equal(second, keep())
    assert not torch.equal(first, second)


@pytest.mark.parametrize("items", [92, torch.tensor(92)])
def test_micro_batches_scale_as_one_batch(items):
    ids, options = tokens(4), {"select": lambda loss: (torch.arange(24) % 2 == 0).expand_as(loss), "drop": 0}
    whole, split = (centrifuge.patch(build(), **options) for _ in range(2))
    loss = whole(ids, labels=ids, num_items_in_batch=items).loss
    loss.backward()
    parts = [split(row, labels=row, num_items_in_batch=items).loss for row in ids.split(1)]
    for part in parts:
        part.backward()
    torch.testing.assert_close(sum(parts), loss)
    assert gradient_error(split, whole) < 1e-4


def test_shift_labels_and_a_scaled_loss():
    model, stock = pair()
    ids = tokens()
    (1024 * model(ids, labels=ids, shift_labels=ids.roll(-1, 1).index_fill(1, torch.tensor(23), -100)).loss).backward()
    step = centrifuge.last_step(model)
    (1024 * token_losses(oracle_forward(stock, step.keep, input_ids=ids).logits, ids) * step.weight).sum().backward()
    assert gradient_error(model, stock) < 1e-4


@pytest.mark.parametrize("case", ["no labels", "no items", "nothing selected", "nothing kept"])
def test_nothing_to_learn_gives_zero_gradients(case):
    model, ids = centrifuge.patch(build("mixtral"), 0.5), tokens()
    if case == "nothing selected":
        centrifuge.patch(model, 0.5, select=lambda loss: loss < 0)
    labels = ids if case == "nothing selected" else torch.full_like(ids, -100)
    loss = model(ids, labels=labels, **({"num_items_in_batch": 0} if case == "no items" else {})).loss
    if case == "nothing kept":
        centrifuge.backward_filter(loss, POSITION < 0)
    loss.backward()
    assert loss.isfinite()
    assert len(gradients(model)) == len(list(model.parameters()))
    assert not any(g.any() for g in gradients(model).values())


def test_an_overflow_reaches_the_gradients_for_the_scaler_to_see():
    model = centrifuge.patch(build(), 0.5)
    (model(tokens(), labels=tokens()).loss * torch.inf).backward()
    assert not model.model.layers[0].mlp.up_proj.weight.grad.isfinite().all()


def weighted_loss(logits, weight):
    return (token_losses(logits, tokens()) * weight).sum()


@pytest.mark.parametrize("labels", [None, tokens()], ids=["no labels", "labels unused"])
def test_the_patch_follows_a_masked_loss(labels):
    model, stock = pair()
    weight = torch.randn(3, 24) * ((POSITION >= 12) & (POSITION % 3 == 0))
    weighted_loss(model(tokens(), labels=labels).logits, weight).backward()
    keep = centrifuge.last_step(model).keep
    assert torch.equal(keep[:, 12:], weight[:, 12:] != 0)
    assert 10 < keep[:, :12].sum() < 26
    weighted_loss(oracle_forward(stock, keep, input_ids=tokens()).logits, weight).backward()
    assert gradient_error(model, stock) < 1e-4


def test_each_packed_document_has_its_own_prompt():
    model = centrifuge.patch(build(), drop=1e-6)
    logits = model(tokens(), position_ids=POSITION % 12).logits
    trained = torch.tensor([[True, True], [False, True], [False, False]]).repeat_interleave(12, 1)
    weighted_loss(logits, trained & (POSITION % 12 == 5)).backward()
    assert torch.equal(centrifuge.last_step(model).keep, trained & (POSITION % 12 <= 5))


def test_following_at_drop_zero_is_exact():
    model, stock = pair(patch={"drop": 0})
    for each in (model, stock):
        weighted_loss(each(tokens()).logits, POSITION % 3 == 0).backward()
    assert gradient_error(model, stock) < 1e-4


def test_sliced_logits_changed_in_place():
    model, stock = pair()
    model(tokens(), logits_to_keep=5).logits.div_(0.7)[:, ::2].square().sum().backward()
    logits = oracle_forward(stock, centrifuge.last_step(model).keep, input_ids=tokens()).logits
    (logits[:, -5::2] / 0.7).square().sum().backward()
    assert gradient_error(model, stock) < 1e-4


def test_an_unmasked_loss_warns_once():
    model, stock = pair()
    with pytest.warns(UserWarning, match="drops nothing") as caught:  # noqa: PT031
        for each in (model, model, stock, stock):
            weighted_loss(each(tokens()).logits, 1).backward()
    assert len(caught) == 1
    assert gradient_error(model, stock) < 1e-4


@pytest.mark.parametrize("own_loss", [False, True])
def test_backward_filter_keeps_exactly_its_rows(own_loss):
    model, stock = pair()
    keep = torch.rand(3, 24) < 0.5
    keep[1] = False
    labels = tokens().masked_fill(~keep.roll(1, 1) | (POSITION < 8), -100)

    def loss_of(out):
        return token_losses(out.logits, labels).sum() if own_loss else out.loss

    loss = loss_of(model(tokens(), labels=labels))
    assert centrifuge.backward_filter(loss, keep) is loss
    loss.backward()
    loss_of(oracle_forward(stock, keep, input_ids=tokens(), labels=labels)).backward()
    assert torch.equal(centrifuge.last_step(model).keep, keep)
    assert gradient_error(model, stock) < 1e-4


@pytest.mark.parametrize("own_loss", [False, True])
def test_loss_outside_the_filter_raises_before_any_gradient_is_written(own_loss):
    model = centrifuge.patch(build(), 0.5)
    out = model(tokens(), labels=tokens())
    loss = centrifuge.backward_filter(out.logits.sum() if own_loss else out.loss, POSITION < 12)
    with pytest.raises(RuntimeError, match=r"reached 3[36] dropped tokens.*Mask the loss"):
        loss.backward()
    assert not gradients(model)


@pytest.mark.parametrize("place", ["logits", "last hidden state", "inner hidden state"])
def test_a_second_loss_must_stay_on_the_kept_rows(place):
    model, stock = pair()

    def extra(out):
        return {
            "logits": out.logits,
            "last hidden state": out.hidden_states[-1],
            "inner hidden state": out.hidden_states[1],
        }[place].sin()

    out = model(tokens(), labels=tokens(), output_hidden_states=True)
    step = centrifuge.last_step(model)
    with pytest.raises(RuntimeError, match="dropped tokens"):
        (out.loss + extra(out).mean()).backward(retain_graph=True)
    model.zero_grad()
    (out.loss + extra(out)[step.keep].mean()).backward()
    want = oracle_forward(stock, step.keep, input_ids=tokens(), output_hidden_states=True)
    (weighted_loss(want.logits, step.weight) + extra(want)[step.keep].mean()).backward()
    assert gradient_error(model, stock) < 1e-4


def test_backward_filter_refuses_bad_input_and_leaves_the_step():
    model, stock = pair()
    loss = model(tokens(), labels=tokens()).loss
    keep = centrifuge.last_step(model).keep
    with pytest.raises(ValueError, match=r"keep must have shape \[3, 24\].*got \[3, 23\]"):
        centrifuge.backward_filter(loss, keep[:, 1:])
    with pytest.raises(TypeError, match="bool tensor"):
        centrifuge.backward_filter(loss, keep.long())
    with pytest.raises(ValueError, match="no patched forward"):
        centrifuge.backward_filter(stock(tokens(), labels=tokens()).loss, keep)
    assert torch.equal(centrifuge.last_step(model).keep, keep)
    with pytest.raises(ValueError, match="2 forward passes"):
        centrifuge.backward_filter(loss + model(tokens()).logits.sum(), keep)
    loss.backward()


def test_several_forward_passes_before_one_backward():
    model, stock = pair()
    batches, losses, steps = [tokens(), tokens(2, 17, seed=2)], [], []
    for ids in batches:
        losses.append(model(ids, labels=ids).loss)
        steps.append(centrifuge.last_step(model))
    (losses[0] - 2 * losses[1]).backward()
    for ids, step, factor in zip(batches, steps, (1, -2), strict=True):
        (
            factor * token_losses(oracle_forward(stock, step.keep, input_ids=ids).logits, ids) * step.weight
        ).sum().backward()
    assert gradient_error(model, stock) < 1e-4


def test_a_retained_graph_serves_several_losses():
    model, stock = pair("gpt2")
    torch.manual_seed(4)
    out = model(tokens(), labels=tokens())
    step = centrifuge.last_step(model)
    selected = step.weight
    for weight in (selected, POSITION % 2 == 0, POSITION % 5 == 1, selected):
        (out.loss if weight is selected else weighted_loss(out.logits, weight)).backward(retain_graph=True)
        torch.manual_seed(4)
        weighted_loss(oracle_forward(stock, step.keep, input_ids=tokens()).logits, weight).backward()
        assert gradient_error(model, stock) < 1e-4


@pytest.mark.parametrize("drop", [0, 0.5])
@pytest.mark.parametrize("fused_head", [None, False])
@pytest.mark.parametrize("columns", ["the last", "a mask"])
def test_labels_that_are_cut_to_logits_to_keep(drop, fused_head, columns):
    (model, stock), inputs = pair(patch={"drop": drop, "fused_head": fused_head}), grouped()
    labels, chosen = (
        inputs.pop("labels"),
        (torch.arange(48) >= 36) & (torch.arange(48) != 40 + 9 * (columns == "the last")),
    )
    targets = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=-100)
    cut = (
        {"logits_to_keep": 12}
        if columns == "the last"
        else {"logits_to_keep": chosen, "shift_labels": targets[:, chosen]}
    )
    out = model(**inputs, labels=labels[:, chosen], **cut)
    torch.testing.assert_close(out.logits[0], stock(**inputs).logits[0, chosen])
    out.loss.backward()
    step, labelled = centrifuge.last_step(model), (targets != -100) & chosen
    losses = token_losses(oracle_forward(stock, step.keep, **inputs).logits, labels)
    (losses * (step.weight if drop else labelled / labelled.sum())).sum().backward()
    assert out.loss.item() == pytest.approx(losses[labelled].mean().item())
    assert (step.rows["padding"], step.rows["dropped"] > 0) == (11, bool(drop))
    assert gradient_error(model, stock) < 1e-4
