"""The probe is a pass of its own, which leaves no trace. The real pass then runs once."""

import copy

import pytest
import torch
from models import build, gradient_error, grouped, tokens
from tiny import tiny
from transformers.models.llama import modeling_llama
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

import centrifuge
from centrifuge._hf.wrapper import TRAINING, patch_of
from centrifuge._training.probe import schedule
from centrifuge._training.strategies.driver import Driver


def assert_stock_step(model, stock, **inputs):
    for each in (model, stock):
        each.zero_grad()
        each(**inputs, use_cache=False).loss.backward()
    assert gradient_error(model, stock) < 1e-4


def test_when_a_model_is_probed(spy):
    model = centrifuge.patch(build(num_hidden_layers=1))
    probes = spy(schedule, "probe")
    ids = tokens(2, 16)
    probed_at = []
    for number in range(1, 66):
        before = len(probes)
        model(ids)
        if len(probes) > before:
            probed_at.append(number)
    assert probed_at == [1, 8, 64]
    model(tokens(2, 30))
    assert len(probes) == 3  # the first had that many rows
    model(tokens(2, 40))
    assert len(probes) == 4


@pytest.mark.parametrize("kind", ["llama", "lfm2", "gpt2 with attention dropout"])
def test_the_first_pass_runs_once_and_hooks_see_no_other(kind, spy):
    """The last two run in parts. Only the probe can tell that of the last."""
    model = tiny(kind) if kind == "lfm2" else build("llama") if kind == "llama" else build("gpt2", attn_pdrop=0.1)
    decoder = model.get_decoder()
    layers = decoder.h if hasattr(decoder, "h") else decoder.layers
    seen = []
    for module in (model.get_input_embeddings(), *layers):
        module.register_forward_hook(lambda module, *_: seen.append(module))
    passes = spy(Driver, "run")
    with pytest.warns(UserWarning, match="Centrifuge (computes|does not share)"):  # of the hook on the embedding
        centrifuge.patch(model)(**grouped())
    assert seen == [model.get_input_embeddings(), *layers]
    assert len(passes) == 1


def test_it_draws_no_random_number_and_leaves_no_gradient():
    stock = build("gpt2")
    model = centrifuge.patch(copy.deepcopy(stock))
    states = []
    for each in (model, stock):
        torch.manual_seed(0)
        each(tokens(1), use_cache=False)
        states.append(torch.get_rng_state())
    assert torch.equal(*states)
    assert all(p.grad is None for p in model.parameters())


class TakesABias(LlamaDecoderLayer):
    def forward(self, hidden, *args, bias=None, **kwargs):
        return super().forward(hidden if bias is None else hidden + bias, *args, **kwargs)


@pytest.mark.filterwarnings("ignore:Centrifuge computes every copy")
def test_a_layer_that_gets_an_argument_which_the_probe_has_not_seen_gets_every_row():
    """The schedule does not tell a bias for each sequence from one for each token."""
    stock = build()
    for layer in stock.model.layers:
        layer.__class__ = TakesABias
    model = centrifuge.patch(copy.deepcopy(stock))
    assert_stock_step(model, stock, **grouped(), bias=torch.zeros(4, 48, 64))
    assert centrifuge.last_step(model).rows["shared"] == 106
    with pytest.warns(UserWarning, match="other arguments or masks than it was probed with"):
        assert_stock_step(model, stock, **grouped(), bias=torch.linspace(0, 0.1, 4)[:, None, None])
    assert centrifuge.last_step(model).rows["computed"] == 4 * 48


def test_a_change_that_nothing_shows_raises_once_and_is_then_probed(monkeypatch):
    stock = build()
    model = centrifuge.patch(copy.deepcopy(stock))
    assert_stock_step(model, stock, **grouped())
    rotate = modeling_llama.apply_rotary_pos_emb

    def with_twice_the_keys(*args):
        q, k = rotate(*args)
        return q, k.repeat(1, 1, 2, 1)

    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", with_twice_the_keys)
    with pytest.raises(NotImplementedError, match="has changed since Centrifuge probed it"):
        model(**grouped())
    monkeypatch.undo()
    assert not patch_of(model, TRAINING).runner.prober.all_facts()
    assert_stock_step(model, stock, **grouped())
    assert centrifuge.last_step(model).rows["shared"] == 106
