"""With labels, the logits are never formed unless something asks for them."""

import copy
import pickle

import pytest
import torch
from models import FAMILIES, USUAL, build, gradient_error, pair, step_error, token_losses, tokens
from transformers.modeling_outputs import CausalLMOutputWithPast

import centrifuge
from centrifuge._training.ops.head import CrossEntropy
from centrifuge.cli._shared.machine import peak_memory


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.rare(when=lambda family: family not in USUAL and family != "granite")
def test_every_family_is_fused_and_gives_stock_logits_when_asked(family):
    model, stock = pair(family, {"fused_head": True}, attn_implementation="eager")
    outputs = []
    for each in (model, stock):
        torch.manual_seed(1)
        outputs.append(each(tokens(), labels=tokens()))
    got, want = outputs
    assert isinstance(got, type(want))
    assert type(got.logits) is torch.Tensor
    torch.testing.assert_close((got.loss, got.logits), (want.loss, want.logits), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ["gemma2", "granite"])
def test_whole_logits_give_the_same_gradient(family, spy):
    fused = spy(CrossEntropy, "of_head")
    assert step_error(*pair(family, {"fused_head": False}), tokens(), input_ids=tokens()) < 1e-4
    assert not fused


def test_a_step_holds_far_less_than_tokens_times_vocabulary():
    model, ids = centrifuge.patch(build(vocab_size=2**16, hidden_size=16), 0.5), tokens(4, 256)
    with peak_memory(torch.device("cpu")) as peak:
        model(ids, labels=ids).loss.backward()
    assert peak.bytes < 0.2 * (4 * 1024 * 2**16)


def test_the_head_runs_on_labelled_rows_alone(spy):
    forward, backward = spy(CrossEntropy, "of_head"), spy(CrossEntropy, "head_gradients")
    labels = tokens().masked_fill(torch.arange(24) < 14, -100)
    centrifuge.patch(build(), 0.5, select="loss")(tokens(), labels=labels).loss.backward()
    assert (len(forward[0][1]), len(backward[0][1])) == (30, 15)


def test_every_way_to_ask():
    model, stock = pair()
    want = stock(tokens()).logits.detach()
    ways = [
        lambda out: out["logits"],
        lambda out: out[1],
        lambda out: out[:2][1],
        lambda out: out.to_tuple()[1],
        lambda out: dict(out.items())["logits"][:],
        lambda out: torch.clone(dict(out.items())["logits"]),
        lambda out: pickle.loads(pickle.dumps(out)).logits,
        lambda out: torch.no_grad()(lambda: out.logits)(),
    ]
    for ask in ways:
        out = model(tokens(), labels=tokens())
        out.loss.backward()
        torch.testing.assert_close(ask(out), want, rtol=1e-4, atol=1e-5)
    assert type(pickle.loads(pickle.dumps(out))) is CausalLMOutputWithPast
    torch.testing.assert_close(model(tokens(), labels=tokens(), return_dict=False)[1], want, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("change", ["optimizer", "fused optimizer", "data"])
def test_logits_of_weights_that_have_since_changed_are_refused(change):
    model = centrifuge.patch(build(), 0.5)
    early, late = (model(tokens(), labels=tokens()) for _ in range(2))
    logits = early.logits
    late.loss.backward()
    if change == "data":
        model.lm_head.weight.data -= model.lm_head.weight.grad
    else:
        torch.optim.AdamW(model.parameters(), fused=change != "optimizer").step()
    assert late[0] is late.loss
    assert early.logits is logits
    with pytest.raises(RuntimeError, match="before the backward, or patch with fused_head=False"):
        late.logits.sum()


@pytest.mark.parametrize("alter", [lambda x: x + torch.arange(97) / 50, lambda x: x.mul_(2), lambda x: x.tanh().tanh()])
def test_a_model_that_does_more_to_its_logits(alter):
    class Altered(type(build())):
        def forward(self, input_ids, labels=None, **kwargs):
            logits = alter(self.lm_head(self.model(input_ids, **kwargs).last_hidden_state))
            loss = None if labels is None else self.loss_function(logits, labels, 97)
            return CausalLMOutputWithPast(loss=loss, logits=logits)

    stock = build()
    stock.__class__ = Altered
    Altered._can_set_attn_implementation = lambda _: True
    model = centrifuge.patch(copy.deepcopy(stock), 0.5)
    assert step_error(model, stock, tokens(), input_ids=tokens()) < 1e-4
    with pytest.raises(NotImplementedError, match="only scales or soft-caps"):
        centrifuge.patch(model, 0.5, fused_head=True)(tokens(), labels=tokens())


def test_hooks_on_the_head_still_fire():
    model, stock = pair()
    for each in (model, stock):
        each.lm_head.register_forward_hook(lambda _, args, out: out.flip(-1))
    assert step_error(model, stock, tokens(), input_ids=tokens()) < 1e-4
    torch.testing.assert_close(centrifuge.last_step(model).token_loss, token_losses(stock(tokens()).logits, tokens()))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("label", [97, -1])
def test_a_label_outside_the_vocabulary(fused, label):
    with pytest.raises(IndexError, match="3 labels are neither -100 nor in the vocabulary of 97"):
        centrifuge.patch(build(), 0.5, fused_head=fused)(
            tokens(), labels=tokens().index_fill(1, torch.tensor(5), label)
        )


def test_a_frozen_head_gets_no_weight_gradient_and_a_bias_gets_its_own():
    model, stock = pair(patch={"fused_head": True, "drop": 0})
    for each in (model, stock):
        each.lm_head.weight.requires_grad_(False)
        each.lm_head.bias = torch.nn.Parameter(torch.linspace(-1, 1, 97))
        each(tokens(), labels=tokens()).loss.backward()
    assert gradient_error(model, stock) < 1e-4
