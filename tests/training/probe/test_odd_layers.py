"""A layer is packed only if a row's result depends on no other row, and it keeps no record of them."""

import copy
import inspect
import io
import warnings

import pytest
import torch
import torch.nn.functional as F
import transformers
from backends import relative_error
from meddling import CAPACITIES, ODD_LAYERS, RECORDS, Experts, first_come, with_odd_layer
from micro_batches import cached_rows, completions, own_loss
from models import build, gradient_error, grouped, mixer_oracle, skip_unless_causal, tokens, without_noise
from tiny import tiny
from torch import nn
from trainers import logged, trainer_of

import centrifuge
from centrifuge._training.trainers import record

pytestmark = pytest.mark.filterwarnings("ignore:Centrifuge (cannot skip|computes|does not share)")
MODELS = {"llama": build, "hybrid": lambda: without_noise(tiny("lfm2"))}


def twins(stock, drop=0):
    return centrifuge.patch(copy.deepcopy(stock), drop), stock


def assert_stock_step(model, stock, batch, loss=own_loss):
    losses = []
    for each in (model, stock):
        each.zero_grad()
        losses.append(loss(each, batch))
        losses[-1].backward()
    torch.testing.assert_close(*losses, rtol=1e-5, atol=0)
    assert gradient_error(model, stock) < 1e-4


def one_prompt(count=8):
    return {name: torch.cat([x[name] for x in completions(count, 64, 72)]) for name in ("input_ids", "labels")}


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("name", ODD_LAYERS)
def test_the_gradient_is_stocks_from_the_first_step(name, kind):
    for batch in (one_prompt(), grouped()):
        assert_stock_step(*twins(with_odd_layer(MODELS[kind](), ODD_LAYERS[name])), batch)


@pytest.mark.parametrize("name", ODD_LAYERS)
def test_across_micro_batches(name):
    cached = cached_rows(*twins(with_odd_layer(build(), ODD_LAYERS[name])), completions(4, 64, 72))
    assert any(cached) == (name == "a fixed capacity")  # which one sequence does not fill


def test_a_capacity_that_only_a_later_larger_batch_fills():
    model, stock = twins(with_odd_layer(build(), lambda _: Experts(first_come(lambda _: 260))))
    assert_stock_step(model, stock, one_prompt(2))
    assert centrifuge.last_step(model).rows["shared"] == 64
    with pytest.warns(UserWarning, match=r"layers\.1 .*capacity.*without Centrifuge"):
        assert_stock_step(model, stock, {name: x.repeat(10, 1) for name, x in one_prompt(2).items()})


def test_experts_with_no_capacity_are_packed():
    model, stock = twins(with_odd_layer(build(), lambda _: Experts()))
    assert_stock_step(model, stock, grouped())
    assert centrifuge.last_step(model).rows["computed"] == 75


@pytest.mark.parametrize("kind", MODELS)
def test_filtering_refuses_a_capacity(kind):
    model, _ = twins(with_odd_layer(MODELS[kind](), lambda _: Experts(CAPACITIES["a roomy capacity"])), 0.5)
    with pytest.raises(NotImplementedError, match="Centrifuge cannot"):
        own_loss(model, grouped())


@pytest.mark.parametrize("drop", [0, 0.5])
@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("place", RECORDS)
@pytest.mark.filterwarnings("ignore:Centrifuge leaves")
def test_a_record_of_the_rows_counts_the_padding_as_stock_does(place, kind, drop):
    models = twins(with_odd_layer(MODELS[kind](), lambda _: Experts(record=place)), drop)
    for model in (*models, *models):
        own_loss(model, grouped()).backward()
    found, wanted = (next(x for x in model.modules() if isinstance(x, Experts)).recorded() for model in models)
    assert wanted.any()
    assert found.tolist() == wanted.tolist()


DELTAS = {
    "[batch, hidden]": ((4, 64), lambda x, p: x + p[:, None]),
    "the first of more samples": ((9, 64), lambda x, p: x + p[: len(x), None]),
    "one number a sample": ((4,), lambda x, p: x * (1 + p[:, None, None])),
    "flat": ((4 * 64,), lambda x, p: x + p.view(4, 1, 64)),
    "an embedding of the sample": ((4, 64), lambda x, p: x + F.embedding(torch.arange(4)[:, None].expand(4, 48), p)),
    "a projection of the sample": ((4, 64), lambda x, p: x + torch.eye(4)[:, None].repeat(1, 48, 1) @ p),
    "a vector times the sample": ((64,), lambda x, p: x + torch.arange(4.0)[:, None, None].expand(4, 48, 1) * p),
    "shared: a vector": ((64,), lambda x, p: x * (1 + p) + p),
    "shared: a table of positions": ((99, 64), lambda x, p: x + p[: x.shape[1]]),
    "shared: a projection": ((64, 64), lambda x, p: x + F.layer_norm(x, (64,)) @ p),
}


class Shifted(nn.Module):
    def __init__(self, embedding, shape, add):
        super().__init__()
        self.embedding, self.delta, self.add = embedding, nn.Parameter(torch.zeros(shape)), add

    def forward(self, ids):
        return self.add(self.embedding(ids), self.delta)


@pytest.mark.parametrize("name", DELTAS)
def test_a_zero_parameter_beside_the_embeddings(name):
    stock = build()
    stock.model.embed_tokens = Shifted(stock.model.embed_tokens, *DELTAS[name])
    model, stock = twins(stock)
    assert_stock_step(model, stock, grouped())
    assert centrifuge.last_step(model).rows["shared"] == (106 if name.startswith("shared") else 0)


@pytest.mark.parametrize("layer", [0, 1, 2])
@pytest.mark.parametrize("way", ["autograd.grad", "with the weights", "inputs", "retain_grad"])
def test_asking_for_a_shared_hidden_states_gradient_names_the_cause(way, layer):
    def gradient(model):
        out = model(**grouped(), output_hidden_states=True, use_cache=False)
        hidden = out.hidden_states[layer]
        loss = out.loss + hidden[:, :30].square().mean()
        if way == "retain_grad":
            hidden.retain_grad()
            loss.backward()
        elif way == "inputs":
            loss.backward(inputs=[hidden])
        else:
            return torch.autograd.grad(loss, [hidden, *model.parameters()] if "weights" in way else hidden)[0]
        return hidden.grad

    model, stock = twins(build())
    with pytest.raises(NotImplementedError, match=r"Centrifuge computed the copies.*compact=False"):
        gradient(model)
    assert relative_error(gradient(centrifuge.patch(model, compact=False)), gradient(stock)) < 1e-4


def test_a_shared_hidden_state_is_otherwise_a_plain_tensor():
    hidden = centrifuge.patch(build())(**grouped(), output_hidden_states=True).hidden_states[1]
    torch.save(hidden, file := io.BytesIO())
    assert type(torch.load(io.BytesIO(file.getvalue()))) is type(hidden * 2) is torch.Tensor


class Float8Linear(nn.Linear):
    """As torchao's: one scale for the whole input."""

    def forward(self, x):
        scale = 448 / x.detach().abs().amax()
        rounded = (x.detach() * scale).to(torch.float8_e4m3fn).to(x.dtype) / scale
        return super().forward(x + (rounded - x.detach()))


@pytest.mark.parametrize("name", ["Float8Linear", "Rounding"])
def test_fp8_keeps_its_savings_and_is_not_called_exact(name, tmp_path, capsys):
    model, kind = build(), type(name, (Float8Linear,), {})  # found by its name, or by what it computes
    for module in model.model.modules():
        if type(module) is nn.Linear:
            module.__class__ = kind
    trainer = trainer_of("Trainer", tmp_path, model, parts={"callbacks": [centrifuge.PatchCallback(verify=True)]})
    with pytest.warns(UserWarning, match="rounding differs from the stock model's in fp8"):
        trainer.train()
    printed = capsys.readouterr().err
    assert "because fp8 rounds differently" in printed
    assert "The gradient was the stock model's but for fp8's rounding" in printed
    assert record.read(tmp_path)["exact"] is False
    assert logged(trainer, "rows/cached") == [pytest.approx(0.3)] * 2


def gives_its_layers_a_cache(stock):
    """As DeepSeek-V4 does in transformers 5.10."""
    given = {}
    with stock.model.layers[0].register_forward_pre_hook(lambda _, __, kwargs: given.update(kwargs), with_kwargs=True):
        stock(input_ids=tokens(1), use_cache=False)
    return given.get("past_key_values") is not None


def test_a_model_that_gives_its_layers_a_cache_of_its_own():
    """A trial of a layer would leave its keys there, for the real call to attend to."""

    def with_cache(model):
        forward = model.model.forward
        name = "cache" if "cache" in inspect.signature(forward).parameters else "past_key_values"
        model.model.forward = lambda **kwargs: forward(**kwargs | {name: transformers.DynamicCache()})
        return model

    stock, model = with_cache(build()), centrifuge.patch(with_cache(build()))
    with pytest.warns(UserWarning, match="a KV cache of its own"):
        model(**grouped()).loss.backward()
    stock(**grouped()).loss.backward()
    assert gradient_error(model, stock) < 1e-5


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("kind", ["deepseek_v32", "deepseek_v4", "glm_moe_dsa", "qwen4_text", "hy_v4", "axk2"])
@pytest.mark.rare(when=lambda kind: kind not in ("deepseek_v32", "deepseek_v4"))
def test_filtering_beside_an_indexer_at_any_batch_size(kind, size):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip("this release of transformers lacks the model")
    model, stock = twins(without_noise(tiny(kind)), 0.5)
    if kind == "deepseek_v4" and gives_its_layers_a_cache(stock):
        with pytest.raises(NotImplementedError, match="a KV cache of its own"):
            model(input_ids=tokens(size))
        return
    if kind == "glm_moe_dsa":
        skip_unless_causal(stock)
    with warnings.catch_warnings(action="ignore"):
        assert mixer_oracle(model, stock, tokens(size), input_ids=tokens(size)) < 1e-3
    assert centrifuge.last_step(model).rows["dropped"] > 8 * size
