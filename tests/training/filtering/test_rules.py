"""The ranking rules, masks that come with the batch, and schedules."""

import pytest
import torch
from models import FAMILIES, USUAL, build, gradient_error, oracle_forward, pair, step_error, token_losses, tokens

import centrifuge
from centrifuge import DropSchedule

POSITION = torch.arange(24).expand(3, -1)
KEEP = torch.rand(3, 24, generator=torch.Generator().manual_seed(3)) < 0.4


@pytest.mark.parametrize("rule", ["loss", "entropy", "excess_loss", "reference_loss"])
@pytest.mark.parametrize("fused", [False, True])
def test_ranking_rules_keep_the_batchs_highest(rule, fused):
    teacher, real = build("phi3", resid_pdrop=0.5), (torch.tensor([[0], [2], [4]]) <= POSITION).long()
    labels, inputs = tokens().masked_fill(POSITION < 8, -100), {"input_ids": tokens(), "attention_mask": real}
    teachers = token_losses(teacher.eval()(**inputs).logits, labels).detach()
    options = {"select": "excess_loss" if "_" in rule else rule, "drop": 0.75, "fused_head": fused}
    model, stock = pair(patch=options | ({"reference": teacher.train()} if rule == "excess_loss" else {}))
    logits = stock(**inputs).logits
    score = torch.special.entr(logits.softmax(-1)).sum(-1) if rule == "entropy" else token_losses(logits, labels)
    score = (score - teachers * ("_" in rule)).masked_fill((POSITION < 7) | (POSITION == 23), -99)
    extra = {"reference_loss": teachers} if rule == "reference_loss" else {}
    assert step_error(model, stock, labels, **inputs, **extra) < 1e-4
    torch.testing.assert_close(centrifuge.last_step(model).weight, (score >= score.flatten().topk(12).values[-1]) / 12)
    assert teacher.training == (rule == "excess_loss")
    assert all(p.grad is None for p in teacher.parameters())
    assert model.state_dict().keys() == stock.state_dict().keys()


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ({}, ValueError, "reference=model.*reference_loss"),
        ({"reference_loss": torch.zeros(3, 23)}, ValueError, r"reference_loss must be .* \[3, 24\]"),
        ({"reference_loss": [[0.0] * 24] * 3}, ValueError, "got list"),
        ({"keep": KEEP[:2]}, ValueError, r"keep must have shape \[3, 24\]"),
        ({"keep": KEEP.long()}, TypeError, "bool tensor"),
    ],
)
def test_bad_batches(inputs, error, message):
    with pytest.raises(error, match=message):
        centrifuge.patch(build(), 0.5, select="excess_loss")(tokens(), labels=tokens(), **inputs)


def test_bad_references():
    model = build()
    with pytest.raises(ValueError, match="another model"):
        centrifuge.patch(model, 0.5, select="excess_loss", reference=model)
    with pytest.raises(TypeError, match="loaded model"):
        centrifuge.patch(model, 0.5, select="excess_loss", reference="gpt2")
    with pytest.raises(ValueError, match=r"reference\.to"):
        centrifuge.patch(model, 0.5, select="excess_loss", reference=build().to("meta"))(tokens(), labels=tokens())


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("known", ["keep", "random"])
@pytest.mark.rare(when=lambda family: family not in USUAL)
def test_rows_known_ahead(family, known):
    model, stock = pair(family, {"select": "random" if known == "random" else "loss"})
    real, extra = torch.tensor([[0], [2], [4]]) <= POSITION, {"keep": KEEP} if known == "keep" else {}
    labels = tokens().masked_fill(POSITION < 8, -100)
    assert step_error(model, stock, labels, input_ids=tokens(), attention_mask=real.long(), **extra) < 1e-4
    step = centrifuge.last_step(model)
    assert torch.equal(step.keep, KEEP) if extra else step.keep.sum() == step.keep[real].sum() == 33
    assert step.weight.sum() == pytest.approx(1)


def test_random_rows_differ_between_steps_and_repeat_with_the_seed():
    model, keeps = centrifuge.patch(build(), 0.5, select="random"), []
    for step in range(3):
        if step != 1:
            torch.manual_seed(1)
        model(tokens(), labels=tokens())
        keeps.append(centrifuge.last_step(model).keep)
    assert [torch.equal(keeps[0], keep) for keep in keeps[1:]] == [False, True]


def test_keep_without_labels_is_backward_filter():
    model, stock = pair()
    losses = token_losses(model(tokens(), keep=KEEP).logits, tokens())
    with pytest.raises(RuntimeError, match="dropped tokens"):
        losses.sum().backward(retain_graph=True)
    for _ in range(2):
        losses[KEEP].sum().backward(retain_graph=True)
    (2 * token_losses(oracle_forward(stock, KEEP, input_ids=tokens()).logits, tokens())[KEEP].sum()).backward()
    assert gradient_error(model, stock) < 1e-4


@pytest.mark.parametrize("family", ["phi3", "mixtral"])
def test_other_rows_than_those_saved_are_computed_again(family):
    model, stock = pair(family, {"select": "random"})
    torch.manual_seed(1)
    loss = token_losses(model(tokens(), labels=tokens()).logits, tokens())[KEEP].sum()
    with pytest.warns(UserWarning, match="computing activations again"):
        centrifuge.backward_filter(loss, KEEP).backward()
    torch.manual_seed(1)
    token_losses(oracle_forward(stock, KEEP, input_ids=tokens()).logits, tokens())[KEEP].sum().backward()
    assert gradient_error(model, stock) < 1e-4


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("extra", [{}, {"keep": KEEP}])
def test_prompt_tuning(patch_first, extra):
    from peft import PromptTuningConfig, get_peft_model

    def adapt(model):
        return get_peft_model(model, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=8))

    model, stock = (
        adapt(centrifuge.patch(build(), 0.5)) if patch_first else centrifuge.patch(adapt(build()), 0.5),
        adapt(build()),
    )
    model(tokens(), labels=tokens(), **extra).loss.backward()
    step = centrifuge.last_step(model)
    assert step.keep[:, :8].all()
    assert torch.equal(step.keep[:, 8:], KEEP) if extra else step.keep[:, 8:].sum() < 42
    logits = oracle_forward(stock, step.keep, input_ids=tokens()).logits
    (token_losses(logits, torch.nn.functional.pad(tokens(), (8, 0), value=-100)) * step.weight).sum().backward()
    assert gradient_error(model, stock) < 1e-4


def test_a_schedule_counts_training_passes_and_then_holds():
    model, kept = centrifuge.patch(build(), DropSchedule(0.75, 0.25, 0.5, steps=5, done=1)), []
    for _ in range(5):
        model.train()(tokens(4, 25), labels=tokens(4, 25))
        kept.append(int((centrifuge.last_step(model).weight != 0).sum()))
        model.eval()(tokens())
    assert kept == [48, 72, 60, 48, 48]


def test_bad_schedules():
    for shares, options in (((0.5,), {}), ((0.5, 1), {}), ((0.5, 0), {"steps": 0}), ((0.5, 0), {"done": 3})):
        with pytest.raises(ValueError, match=r"at least|whole number"):
            DropSchedule(*shares, **options)
    with pytest.raises(ValueError, match="needs steps="):
        centrifuge.patch(build(), DropSchedule(0.5, 0))(tokens())
