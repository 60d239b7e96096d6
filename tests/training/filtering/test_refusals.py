"""What cannot be replayed is refused, by name."""

import copy

import pytest
import torch
import torch.nn.functional as F
from models import CACHE, build, gradient_error, mixer_oracle, replaying_all, tokens
from torch import nn
from transformers import DynamicCache

import centrifuge

LAYER = r"model\.layers\.1 \(LlamaDecoderLayer\)"
OUTSIDE = torch.ones(96, requires_grad=True)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def with_activation(function):
    model = build()
    model.model.layers[1].mlp.act_fn = Apply(function)
    return centrifuge.patch(model, 0.5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x + F.pad(x, (0, 0, 1, -1)), "mixes tokens"),
        (lambda x: x + 1e-6 * x.roll(2, 1), "mixes tokens"),
        (lambda x: x - x.mean(0), "mixes tokens"),
        (lambda x: x + x.detach().cumsum(1), "depends on the other tokens"),
        (lambda x: x * torch.arange(x.shape[1]).to(x)[:, None], "positions from its input's length"),
        (lambda x: x * torch.rand(len(x), 1, 1).to(x), "random numbers of shape"),
        (lambda x: F.alpha_dropout(x, 1e-9, True), "random numbers in a way"),
        (lambda x: x * OUTSIDE.to(x), "neither its argument nor its own parameter"),
    ],
)
@pytest.mark.rare(when=lambda dtype: dtype == torch.bfloat16)
def test_a_layer_that_is_not_token_wise(function, reason, dtype):
    model = with_activation(function).to(dtype)
    for _ in range(2):  # trying again must not get past the guard
        with pytest.raises(NotImplementedError, match=f"{LAYER}.*{reason}"):
            model(tokens(), labels=tokens())
    assert model.config._attn_implementation == "sdpa"
    centrifuge.unpatch(model)(tokens(), labels=tokens()).loss.backward()


def test_a_layer_that_takes_only_the_batchs_shape_runs_in_parts():
    model = with_activation(lambda x: x.view(3, 24, 96))
    assert mixer_oracle(model, centrifuge.unpatch(copy.deepcopy(model)), tokens(), input_ids=tokens()) < 1e-4
    assert centrifuge.last_step(model).rows["dropped"] > 30


def test_one_token_is_enough_to_probe_with():
    model = with_activation(lambda x: x.cumsum(1))
    with pytest.raises(NotImplementedError, match=LAYER):
        model(tokens(1, 1))


def test_mixing_that_is_switched_on_later_is_caught_then():
    is_on = [False]
    model = with_activation(lambda x: x + x.roll(1, 1) if is_on[0] else x)
    for _ in range(7):
        model(tokens())
    is_on[0] = True
    with pytest.raises(NotImplementedError, match=LAYER):
        model(tokens())


def causal(change):
    mask = torch.ones(1, 1, 24, 24).tril().bool()
    return change(mask)


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ({"attention_mask": torch.ones(3, 23)}, ValueError, r"attention_mask must have shape \[3, 24\]"),
        ({"attention_mask": causal(lambda m: torch.ones_like(m).tril(2))}, NotImplementedError, "looks ahead"),
        ({"attention_mask": causal(lambda m: m.triu(-2) | (torch.arange(24) == 0))}, NotImplementedError, "has gaps"),
        ({"attention_mask": causal(lambda m: torch.where(m, 0.5, -1e9))}, NotImplementedError, "adds a bias"),
        ({"attention_mask": causal(lambda m: m.repeat(1, 4, 1, 1))}, NotImplementedError, "differs by head"),
        ({CACHE: DynamicCache()}, NotImplementedError, "KV cache"),
        ({"output_attentions": True}, NotImplementedError, "attention weights"),
        ({"labels": tokens()[:, 1:]}, ValueError, r"labels must have shape \[3, 24\]"),
        ({"labels": tokens(), "logits_to_keep": 4}, NotImplementedError, "logits_to_keep"),
    ],
)
def test_inputs_that_are_not_supported(inputs, error, message):
    model = centrifuge.patch(build(), 0.5)
    with pytest.raises(error, match=message):
        model(tokens(), **inputs)
    assert model.config._attn_implementation == "sdpa"


def test_asking_for_a_cache_warns():
    with pytest.warns(UserWarning, match="no KV cache"):
        centrifuge.patch(build(), 0.5)(tokens(), use_cache=True)


@pytest.mark.parametrize("set_first", [False, True])
def test_a_loss_function_that_we_do_not_know(set_first):
    model = build() if set_first else centrifuge.patch(build(), 0.5)
    model.loss_function = lambda logits, **_: logits.sum()
    with pytest.raises(NotImplementedError, match="loss_function"):
        centrifuge.patch(model, 0.5)(tokens(), labels=tokens())


def test_a_loss_on_a_tensor_inside_a_layer():
    model, inner = centrifuge.patch(build(), 0.5), []
    model.model.layers[1].mlp.register_forward_hook(lambda _, args, out: inner.append(out))
    model(tokens())
    with pytest.raises(NotImplementedError, match=r"layers\.1\.mlp.*from a tensor inside its layer"):
        inner[0].sum().backward()


@pytest.mark.parametrize("register", ["register_full_backward_hook", "register_full_backward_pre_hook"])
def test_a_backward_hook_inside_a_layer(register):
    model, shapes = centrifuge.patch(build(), 0.5), []
    getattr(model.model.layers[1], register)(lambda *arguments: shapes.append(arguments[-1][0].shape[:2]))
    model(tokens(), labels=tokens()).loss.backward()
    assert shapes == [tokens().shape]
    getattr(model.model.layers[1].mlp.up_proj, register)(lambda *_: None)
    with pytest.raises(NotImplementedError, match=rf"{LAYER}.*mlp\.up_proj has a module backward hook"):
        model(tokens())


@pytest.mark.parametrize("register", ["register_module_full_backward_hook", "register_module_full_backward_pre_hook"])
def test_a_global_backward_hook(register):
    model = centrifuge.patch(build(), 0.5)
    refused = pytest.raises(NotImplementedError, match="backward hook, its own or a global one")
    with getattr(nn.modules.module, register)(lambda *_: None), refused:
        model(tokens(), labels=tokens())


@pytest.mark.filterwarnings("ignore:For backward hooks to be called", "ignore:Full backward hook is firing")
def test_a_global_backward_hook_reaches_a_head_that_trains_alone():
    def head_gradient(model):
        head = model.requires_grad_(False).lm_head.requires_grad_(True)
        with nn.modules.module.register_module_full_backward_pre_hook(lambda m, g: (2 * g[0],) if m is head else None):
            model(tokens(), labels=tokens()).loss.backward()
        return head.weight.grad

    torch.testing.assert_close(head_gradient(centrifuge.patch(build(), drop=0)), head_gradient(build()))


def test_an_optimizer_step_between_forward_and_backward():
    model = centrifuge.patch(build(), 0.5)
    loss = model(tokens(), labels=tokens()).loss
    with torch.no_grad():
        model.model.layers[1].mlp.up_proj.weight.add_(1)
    with pytest.raises(NotImplementedError, match=f"{LAYER}.*changed in place"):
        loss.backward()


@pytest.mark.parametrize("switch", ["another", "off", "scaled"])
def test_an_adapter_switched_between_forward_and_backward_gets_the_forwards_gradient(switch):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False)
    stock = get_peft_model(build(), config)
    stock.add_adapter("other", config)
    stock.get_input_embeddings().requires_grad_()  # switching an adapter off freezes it
    models = centrifuge.patch(copy.deepcopy(stock), replaying_all()), stock
    for model in models:
        loss = model(tokens(), labels=tokens()).loss
        if switch == "another":
            model.set_adapter("other")
        elif switch == "off":
            model.base_model.disable_adapter_layers()
        else:
            model.base_model.model.model.layers[1].self_attn.q_proj.scale_layer(2)
        loss.backward()
    assert gradient_error(*models) < 1e-4


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_layer_inside_torch_checkpoint(reentrant):
    from torch.utils.checkpoint import checkpoint

    class Checkpointed(nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.layer = layer

        def forward(self, x, **kwargs):
            return checkpoint(lambda x: self.layer(x, **kwargs), x, use_reentrant=reentrant)

    model = build()
    model.model.layers[1] = Checkpointed(model.model.layers[1])
    with pytest.raises(NotImplementedError, match="activation_checkpointing_enable"):
        centrifuge.patch(model, 0.5)(tokens(), labels=tokens()).loss.backward()


def test_second_derivatives():
    model = centrifuge.patch(build(), 0.5)
    for loss in (model(tokens(), labels=tokens()).loss, model(tokens()).logits[:, 3].sum()):
        with pytest.raises(NotImplementedError, match="second derivative"):
            torch.autograd.grad(loss, model.lm_head.weight, create_graph=True)
