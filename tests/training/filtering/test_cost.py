"""Rows are really skipped: counted FLOPs, saved bytes and waits for the device."""

import gc
import inspect
import weakref

import pytest
import torch
from flops import backward_flops
from models import build, checkpointed, pair, step_error, tokens

import centrifuge
from centrifuge._training.filtering import audit
from centrifuge._training.ops import spans_cpu


@pytest.mark.parametrize("kept", [12, 36, 72])
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("gpt2", {}),
        ("gemma2", {}),
        ("qwen2_moe", {}),
        ("mixtral", {"experts_implementation": "eager"}),
        ("mixtral", {"experts_implementation": "grouped_mm"}),
    ],
)
@pytest.mark.rare(when=lambda kept: kept != 36)
def test_every_backward_gemm_covers_exactly_the_kept_rows(family, options, kept, spy):
    model, stock = pair(family, **options)
    keep = (torch.randperm(72) < kept).view(3, 24)
    dense = backward_flops(stock(tokens()).logits.square().sum())
    loss = centrifuge.backward_filter(model(tokens()).logits[keep].square().sum(), keep)
    attention = spy(spans_cpu, "backward")
    assert backward_flops(loss) * 72 == dense * kept
    assert [len(call[0]) for call in attention] == [kept, kept]


@pytest.mark.parametrize(("fused", "head_gemms"), [(False, 2), (True, 3)])
def test_with_labels_the_head_covers_the_kept_labelled_rows(fused, head_gemms):
    model, stock = pair(patch={"fused_head": fused})
    ids = tokens()
    labels = ids.masked_fill(torch.arange(24) < 10, -100)
    dense, head = backward_flops(stock(ids, labels=labels).loss) // 72, 4 * stock.lm_head.weight.numel()
    filtered = backward_flops(model(ids, labels=labels).loss)
    step = centrifuge.last_step(model)
    assert filtered == (dense - head) * step.rows["computed"] + head // 2 * head_gemms * (step.weight != 0).sum()


def saved_bytes(model):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.detach()) or saved[-1], lambda x: x):
        model(tokens(), labels=tokens())
    weights = {p.data_ptr() for p in model.parameters()}
    storages = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in saved}
    return sum(size for pointer, size in storages.items() if pointer not in weights)


def test_the_tape_is_smaller_than_stock_activations_and_visible_to_hooks():
    model, stock = pair(num_hidden_layers=6)
    full = saved_bytes(model)
    assert 0.4 * saved_bytes(stock) < full < 0.8 * saved_bytes(stock)


def test_checkpointing_saves_the_input_keys_and_values_alone():
    sizes = []
    for layers in (1, 2):
        model = centrifuge.patch(build(num_hidden_layers=layers), 0.5)
        checkpointed(model)
        sizes.append(saved_bytes(model))
    assert sizes[1] - sizes[0] == 4 * 72 * (64 + 32 + 32)


def test_checkpointing_recomputes_the_kept_rows_alone_and_not_the_last_gemm():
    model, stock = pair()
    keep = (torch.arange(72) % 3 == 0).view(3, 24)
    for each in (model, stock):
        checkpointed(each)
    dense = backward_flops(stock(tokens()).logits.square().sum())
    assert 3 * backward_flops(model(tokens(), keep=keep).logits[keep].square().sum()) == dense


def test_checkpoint_options_are_not_ignored(spy):
    model = centrifuge.patch(build(), 0.5)
    if "offload" in inspect.signature(getattr(model, "activation_checkpointing_enable", model.eval)).parameters:
        offloads = spy(torch.autograd.graph, "save_on_cpu")
        model.activation_checkpointing_enable(offload=True)
        assert step_error(model, build(), tokens(), input_ids=tokens()) < 1e-4
        assert len(offloads) == 2
    checkpointed(model, context_fn=torch.utils.checkpoint.noop_context_fn)
    with pytest.warns(UserWarning, match="does not call your checkpoint function"):
        model(tokens())


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_rows_known_ahead_save_less_and_recompute_nothing(family):
    late, ahead = (centrifuge.patch(build(family, num_hidden_layers=4), 0.75, rule) for rule in ("sample", "random"))
    assert saved_bytes(ahead) < 0.5 * saved_bytes(late)
    keep = (torch.arange(72) % 4 == 0).view(3, 24)
    loss = centrifuge.backward_filter(late(tokens()).logits[keep].sum(), keep)
    assert backward_flops(ahead(tokens(), keep=keep).logits[keep].sum()) == backward_flops(loss)


def with_lora(model):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=2, target_modules="all-linear"))


def test_lora_adds_its_narrow_results_alone_to_the_tape():
    def per_layer(wrap):
        two, three = (saved_bytes(centrifuge.patch(wrap(build(num_hidden_layers=n)), 0.5)) for n in (2, 3))
        return three - two

    # Rank 2 on seven projections. With an adapter after it, the last projection's result is needed,
    # and that of v_proj is no longer the very tensor that attention saves.
    assert per_layer(with_lora) - per_layer(lambda model: model) == 4 * 72 * (7 * 2 + 64 + 32)


def test_frozen_weights_cost_no_weight_gradient():
    stock, keep = with_lora(build()), tokens() % 2 == 0
    again = sum(2 * p.numel() for name, p in stock.named_parameters() if "lora_B" in name)
    dense = backward_flops(stock(tokens()).logits.square().sum())
    assert dense < 0.6 * backward_flops(build()(tokens()).logits.square().sum())
    loss = centrifuge.backward_filter(centrifuge.patch(stock, 0.5)(tokens()).logits[keep].square().sum(), keep)
    assert backward_flops(loss) * 72 == (dense + 72 * again) * keep.sum()


@pytest.mark.parametrize("backward", [False, True])
def test_a_step_frees_its_activations_without_the_garbage_collector(backward):
    model, seen = centrifuge.patch(build(), 0.5), []
    for module in (model.model.layers[0].mlp.up_proj, model.lm_head):
        module.register_forward_hook(lambda _, args, out: seen.append(weakref.ref(out.untyped_storage())))
    model(tokens(), labels=tokens()).loss.backward()
    seen.clear()
    gc.disable()
    try:
        loss = model(tokens(), labels=tokens()).loss
        assert all(ref() is not None for ref in seen)
        if backward:
            loss.backward()
        else:
            del loss
        assert [ref() for ref in seen] == [None] * len(seen)
    finally:
        gc.enable()


@pytest.mark.parametrize("layers", [1, 5])
def test_the_backward_looks_at_its_gradient_once_whatever_the_depth(layers, spy):
    loss = centrifuge.patch(build(num_hidden_layers=layers), 0.5)(tokens(), labels=tokens()).loss
    looks = spy(audit, "row_peaks")
    loss.backward()
    assert len(looks) == 1
