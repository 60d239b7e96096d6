"""A model whose cache would give another result or gradient is found out, and keeps the stock one."""

import copy

import pytest
import torch
import torch.nn.functional as F
from cutting import AGAIN, SHARED, answers, hybrid, step_of
from micro_batches import accumulate
from models import is_before
from transformers import Cache

import centrifuge
from centrifuge._training.cuts import proof

if is_before("5.27"):
    pytest.skip("the faults are planted in the methods of a newer cache", allow_module_level=True)


class _NoGradient(torch.autograd.Function):
    """As a kernel that returns zeros for its initial state."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return torch.zeros_like(gradient)


def _on_writing(name, change):
    stock = getattr(Cache, name)

    def write(self, x, *args, **kwargs):
        return stock(self, change(x), *args, **kwargs)

    return name, write


def _on_reading(name, change):
    stock = getattr(Cache, name)

    def read(self, *args, **kwargs):
        x = stock(self, *args, **kwargs)
        return None if x is None else change(x)

    return name, read


def _afterwards(name, change):
    """Changes what the cache holds, and not what it returns."""
    stock = getattr(Cache, name)

    def write(self, *args, **kwargs):
        result = stock(self, *args, **kwargs)
        for layer in self.layers:
            change(layer)
        return result

    return name, write


def _detach_keys(layer):
    if getattr(layer, "keys", None) is not None:
        layer.keys = layer.keys.detach()


def _detach_window(layer):
    if getattr(layer, "conv_states", {}).get(0) is not None:
        layer.conv_states[0] = layer.conv_states[0].detach()


FAULTS = {
    "a state is detached": _on_writing("update_recurrent_state", torch.detach),
    "a kernel drops the final state's gradient": _on_writing("update_recurrent_state", _NoGradient.apply),
    "a state is read detached": _on_reading("get_recurrent_state", torch.detach),
    "a kernel drops the initial state's gradient": _on_reading("get_recurrent_state", _NoGradient.apply),
    "a state is ignored": _on_reading("get_recurrent_state", torch.zeros_like),
    "a convolution's window is detached": _afterwards("update_conv_state", _detach_window),
    "the keys are detached": _afterwards("update", _detach_keys),
}


def cached_in_bf16(stock):
    model = centrifuge.patch(copy.deepcopy(stock).bfloat16())
    return [step.rows["cached"] for step in accumulate(model, centrifuge.whole_step(answers(), model))[1]]


@pytest.mark.parametrize("kind", ["qwen3_5_moe_text", "nemotron_h", "gemma4_text", "deepseek_v32"])
@pytest.mark.rare(when=lambda kind: kind != "qwen3_5_moe_text")
def test_a_healthy_model_passes_in_bf16(kind):
    assert cached_in_bf16(hybrid(kind)) == SHARED


@pytest.mark.parametrize("fault", FAULTS)
def test_the_wiring_shows_a_fault_with_no_number_compared(fault, monkeypatch):
    monkeypatch.setattr(Cache, *FAULTS[fault])
    monkeypatch.setattr(proof._Prover, "compare", lambda *_: None)
    with pytest.warns(UserWarning, match=f"{AGAIN}no gradient flows"):
        assert not any(cached_in_bf16(hybrid("qwen3_5_text")))


def test_a_state_that_passes_no_gradient_on_to_the_one_before(monkeypatch):
    """Two segments would not show that."""
    from transformers.models.qwen3_5 import modeling_qwen3_5

    stock = modeling_qwen3_5.torch_chunk_gated_delta_rule

    def kernel(*args, initial_state=None, **kwargs):
        detached = None if initial_state is None else initial_state.detach()
        return stock(*args, initial_state=initial_state, **kwargs)[0], stock(*args, initial_state=detached, **kwargs)[1]

    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", kernel)
    with pytest.warns(UserWarning, match=f"{AGAIN}no gradient flows to layers.0.recurrent_states"):
        assert not any(step_of(hybrid("qwen3_5_text")))


class ShiftsTokens(torch.nn.Module):
    """Mixes in the token before, past the cache, through a gate that starts shut."""

    def __init__(self, mlp):
        super().__init__()
        self.mlp, self.gate = mlp, torch.nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return self.mlp(x) + 10 * self.gate * F.pad(x, (0, 0, 1, -1))


@pytest.mark.filterwarnings("ignore:Centrifuge computes every token in one module")
@pytest.mark.parametrize("narrow", [False, True])
def test_mixing_that_the_cache_does_not_hold(narrow):
    stock = hybrid()
    stock.model.layers[2].feed_forward = ShiftsTokens(stock.model.layers[2].feed_forward)
    with pytest.warns(UserWarning, match=rf"{AGAIN}the output of model.layers.2 .* differs"):
        assert not any(cached_in_bf16(stock) if narrow else step_of(stock))


@pytest.mark.parametrize(
    ("kind", "reason"), [("jamba", "no gradient flows to"), ("minimax", "the output of .* differs")]
)
def test_a_type_that_cannot_go_on_from_its_cache(kind, reason):
    with pytest.warns(UserWarning, match=AGAIN + reason):
        assert not any(step_of(hybrid(kind)))


def test_a_model_that_counts_positions_from_its_mask():
    batches = [batch | {"attention_mask": (torch.arange(140) >= 5)[None].long()} for batch in answers()]
    assert step_of(hybrid("deepseek_v4"), batches) == SHARED


def test_the_trial_runs_once_and_leaves_no_trace(spy):
    model, trials = centrifuge.patch(hybrid("qwen3_5_text")), spy(proof, "prove")
    weights, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    for _ in range(3):
        accumulate(model, centrifuge.whole_step(answers(), model))
    assert len(trials) == 1
    assert torch.equal(generator, torch.get_rng_state())
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
