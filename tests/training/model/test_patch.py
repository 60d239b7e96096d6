"""A patched model is the stock model in all but its training backward."""

import copy
import inspect
import io
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from models import build, gradient_error, gradients, grouped, pair, step_error, tokens
from torch.nn.utils import parameters_to_vector
from transformers import AutoModelForCausalLM, AutoModelForQuestionAnswering

import centrifuge


def footprint(model):
    return [(name, sorted(vars(m)), len(m._forward_hooks)) for name, m in model.named_modules()], dict(
        vars(model.config)
    )


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        *(({"drop": drop}, ValueError, "at least 0 and below 1") for drop in (-0.1, 1, 50, float("nan"))),
        *(({"drop": drop}, TypeError, "drop must be a number") for drop in ("0.5", None, True)),
        ({"select": "best"}, ValueError, "select must be"),
        ({"backend": "gpu"}, ValueError, "backend must be"),
        ({"drop": 0.5, "reference": torch.nn.Identity()}, ValueError, "reference model"),
        ({"reference": torch.nn.Identity()}, ValueError, "needs select='excess_loss' and a share.*drop=0.5"),
        ({"select": "excess_loss", "reference": torch.nn.Identity()}, ValueError, "Add the share to skip.*drop=0.5"),
        *(({"select": rule}, ValueError, "Add the share to skip.*drop=0.5") for rule in ("sample", "random", "loss")),
    ],
)
def test_a_failed_patch_leaves_the_model_as_it_was(options, error, message):
    model = build()
    before = footprint(model)
    with pytest.raises(error, match=message):
        centrifuge.patch(model, **options)
    assert footprint(model) == before
    centrifuge.patch(model, drop=0.75)
    with pytest.raises(error, match=message):
        centrifuge.patch(model, **options)
    model(tokens(), labels=tokens())
    assert 17 <= centrifuge.last_step(model).keep.sum() <= 19


def test_the_bare_line_gives_the_stock_update():
    stock, changes = build(), []
    for model in (centrifuge.patch(copy.deepcopy(stock)), copy.deepcopy(stock)):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            model(**grouped()).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        changes.append(parameters_to_vector(model.parameters()) - parameters_to_vector(stock.parameters()))
    assert (changes[0] - changes[1]).norm() < 1e-4 * changes[1].norm()


def test_a_callable_needs_a_drop_only_for_its_scores():
    model, stock = centrifuge.patch(build(), select=lambda loss: tokens() % 2 == 0), build()
    assert step_error(model, stock, tokens(), input_ids=tokens()) < 1e-4
    assert torch.equal(centrifuge.last_step(model).weight[:, :-1] != 0, tokens()[:, :-1] % 2 == 0)
    with pytest.raises(ValueError, match=r"select returned scores.*drop=0\.5"):
        centrifuge.patch(model, select=lambda loss: loss)(tokens(), labels=tokens())


def test_only_causal_language_models_are_patched():
    with pytest.raises(TypeError, match=r"got Linear.*centrifuge\.nn"):
        centrifuge.patch(torch.nn.Linear(2, 2), 0.5)
    with pytest.raises(TypeError, match="LlamaForQuestionAnswering is not a causal language model"):
        centrifuge.patch(AutoModelForQuestionAnswering.from_config(build().config), 0.5)


def test_a_model_whose_get_decoder_is_its_head():
    model, stock = pair("modernbert-decoder", {"drop": 0}, intermediate_size=96, cls_token_id=1, sep_token_id=2)
    for each in (model, stock):
        each(tokens(), labels=tokens()).loss.backward()
    assert centrifuge.last_step(model).keep.all()
    assert gradient_error(model, stock) < 1e-4


def test_unpatch_undoes_any_number_of_patches():
    model, stock = build(), build()
    before = footprint(model)
    assert centrifuge.patch(centrifuge.patch(model, 0.5), drop=0.3) is model
    model(tokens(), labels=tokens()).loss.backward()
    assert centrifuge.unpatch(centrifuge.unpatch(model)) is model
    assert footprint(model) == before
    model.zero_grad()
    for each in (model, stock):
        each(tokens(), labels=tokens()).loss.backward()
    assert gradient_error(model, stock) == 0


def test_unpatch_under_a_later_wrapper():
    from accelerate.hooks import ModelHook, add_hook_to_module

    model, stock = pair()
    for module in (model.model, model.model.layers[0], model.lm_head):
        add_hook_to_module(module, ModelHook())
    assert step_error(model, stock, tokens(), input_ids=tokens()) < 1e-4
    centrifuge.unpatch(model)
    for each in (model, stock):
        each.zero_grad()
        each(tokens(), labels=tokens()).loss.backward()
    assert gradient_error(model, stock) == 0


def test_last_step_says_what_is_missing():
    with pytest.raises(ValueError, match="not patched"):
        centrifuge.last_step(build())
    model = centrifuge.patch(build(), 0.5)
    with pytest.raises(RuntimeError, match="no training step"):
        centrifuge.last_step(model)
    model(tokens())
    step = centrifuge.last_step(model)
    assert (step.keep, step.token_loss, step.weight) == (None, None, None)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("mode", ["eval", "no_grad"])
@pytest.mark.filterwarnings("ignore:Centrifuge saves nothing in eval")
def test_evaluation_and_generation_are_bit_for_bit_stock(attention, mode):
    model, stock = pair("mistral", attn_implementation=attention)
    model(tokens(), labels=tokens())
    mask, outputs = (torch.arange(24) >= torch.tensor([[0], [3], [5]])).long(), []
    for each in (model, stock):
        with torch.set_grad_enabled(mode == "eval"):
            out = each.train(mode != "eval")(tokens(), attention_mask=mask, labels=tokens())
        if mode == "eval":
            out.loss.backward()
        text = each.generate(tokens(), attention_mask=mask, max_new_tokens=4, do_sample=False)
        outputs.append((list(out), (out.loss, out.logits, text, gradients(each))))
    assert outputs[0][0] == outputs[1][0]
    torch.testing.assert_close(outputs[0][1], outputs[1][1], rtol=0, atol=0)


def test_training_in_eval_mode_warns():
    loss = centrifuge.patch(build(), 0.5).eval()(tokens(), labels=tokens()).loss
    with pytest.warns(UserWarning, match=r"call model\.train"):
        loss.backward()


def test_checkpoints_and_signatures_are_stock(tmp_path):
    model, stock = pair("qwen2")
    model(tokens(), labels=tokens()).loss.backward()
    for name, each in (("patched", model), ("stock", stock)):
        each.save_pretrained(tmp_path / name)
    for file in (tmp_path / "stock").iterdir():
        assert file.read_bytes() == (tmp_path / "patched" / file.name).read_bytes()
    assert inspect.signature(model.model.forward) == inspect.signature(stock.model.forward)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_trains_its_own_weights(clone):
    original, stock = pair("phi3")
    original(tokens(), labels=tokens())
    model = clone(original)
    assert step_error(model, stock, tokens(), input_ids=tokens()) < 1e-4
    assert not gradients(original)
    centrifuge.unpatch(model)
    assert footprint(model)[0] == footprint(stock)[0]
    assert step_error(original, stock, tokens(), input_ids=tokens()) < 1e-4


def test_a_pickle_trains_in_a_new_process():
    file = io.BytesIO()
    torch.save(centrifuge.patch(build(), 0.5), file)
    script = (
        "import io, sys, torch; m = torch.load(io.BytesIO(sys.stdin.buffer.read()), weights_only=False); "
        "x = torch.arange(21)[None]; m(x, labels=x).loss.backward(); "
        "print(int(m.model.embed_tokens.weight.grad.any(1).sum()))"
    )
    assert int(subprocess.check_output([sys.executable, "-c", script], input=file.getvalue())) in (9, 10)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_model_that_shares_the_config_stays_stock_even_during_our_forward(attention):
    model = build("mistral", attn_implementation=attention)
    other = AutoModelForCausalLM.from_config(model.config, attn_implementation=attention)
    assert other.config is model.config
    want, got = other(tokens()).logits, []
    with ThreadPoolExecutor(1) as pool:
        model.model.norm.register_forward_hook(lambda *_: got.append(pool.submit(other, tokens()).result().logits))
        centrifuge.patch(model, 0.5)(tokens(), labels=tokens())
    assert torch.equal(got[0], want)
    assert torch.equal(other(tokens()).logits, want)


def test_an_interrupted_forward_leaves_nothing_behind():
    model, stock = pair()

    def interrupt(*_):
        raise KeyboardInterrupt

    model.model.layers[1].mlp.forward = interrupt
    before = footprint(model)
    with pytest.raises(KeyboardInterrupt):
        model(tokens(), labels=tokens())
    assert footprint(model) == before
    del model.model.layers[1].mlp.forward
    assert step_error(model, stock, tokens(), input_ids=tokens()) < 1e-4


def test_parameter_hooks_fire_once_and_unused_parameters_get_no_gradient():
    model, calls = centrifuge.patch(build(), 0.5), []
    layer = model.model.layers[0]
    layer.spare = torch.nn.Parameter(torch.ones(3))
    layer.mlp.up_proj.weight.register_hook(lambda _: calls.append("gradient"))
    layer.mlp.up_proj.weight.register_post_accumulate_grad_hook(lambda _: calls.append("accumulated"))
    model(tokens(), labels=tokens()).loss.backward()
    assert calls == ["gradient", "accumulated"]
    assert layer.spare.grad is None


def test_the_replay_uses_the_forwards_mode_and_no_random_numbers():
    model, twin = (centrifuge.patch(build("mixtral"), 0.5) for _ in range(2))
    for each in (model, twin):
        torch.manual_seed(1)
        loss = each(tokens(), labels=tokens()).loss
        each.train(each is twin)
        state = torch.get_rng_state()
        loss.backward()
        assert torch.equal(state, torch.get_rng_state())
    assert gradient_error(model, twin) == 0


def test_a_head_replaced_after_the_patch():
    model, stock = pair()
    for each in (model, stock):
        torch.manual_seed(0)
        each.set_output_embeddings(torch.nn.Linear(64, 97))
    assert step_error(model, stock, tokens(), input_ids=tokens()) < 1e-4
    assert hasattr(model(tokens()).logits.grad_fn, "centrifuge_step")


def test_filtered_training_learns():
    model, ids = centrifuge.patch(build(), 0.5), tokens()
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-2), []
    for _ in range(30):
        losses.append(model(ids, labels=ids, return_dict=False)[0])
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < 0.1 * losses[0]


def test_the_public_names_and_a_light_import():
    script = "import sys, centrifuge; print(centrifuge.__all__, 'torch' in sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    names = "BOF4Config DropSchedule PatchCallback PrefixSampler backward_filter check_gradient degradation_test"
    names += " find_heads last_step nn ops patch patch_prefill quantize unpatch whole_step"
    assert printed.strip() == f"{names.split()} False"
