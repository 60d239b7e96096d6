"""Rows are really skipped: counted FLOPs, saved bytes and waits for the device."""

import gc
import weakref

import pytest
import torch
from models import build, pair, tokens
from torch.utils.flop_counter import FlopCounterMode

import centrifuge
from centrifuge.ops import _cpu
from centrifuge.training import _step

aten = torch.ops.aten


def grouped_flops(a, b, *args, out_shape, **kwargs):
    return 2 * a[0] * a[1] * b[-1]


def backward_flops(loss):
    with FlopCounterMode(display=False, custom_mapping={aten._grouped_mm: grouped_flops}) as counter:
        loss.backward()
    counts = counter.get_flop_counts()["Global"]
    return sum(counts.get(op, 0) for op in (aten.mm, aten.addmm, aten._grouped_mm))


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
def test_every_backward_gemm_covers_exactly_the_kept_rows(family, options, kept, spy):
    model, stock = pair(family, **options)
    keep = (torch.randperm(72) < kept).view(3, 24)
    dense = backward_flops(stock(tokens()).logits.square().sum())
    loss = centrifuge.backward_filter(model(tokens()).logits[keep].square().sum(), keep)
    attention = spy(_cpu, "backward")
    assert backward_flops(loss) * 72 == dense * kept
    assert [len(call[0]) for call in attention] == [kept, kept]


def test_with_labels_the_head_covers_the_kept_labelled_rows():
    model, stock = pair()
    ids = tokens()
    labels = ids.masked_fill(torch.arange(24) < 10, -100)
    dense, head = backward_flops(stock(ids, labels=labels).loss) // 72, 4 * stock.lm_head.weight.numel()
    filtered = backward_flops(model(ids, labels=labels).loss)
    step = centrifuge.last_step(model)
    assert filtered == (dense - head) * step.keep.sum() + head * (step.weight != 0).sum()


def saved_bytes(model):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.detach()) or saved[-1], lambda x: x):
        model(tokens(), labels=tokens())
    weights = {p.data_ptr() for p in model.parameters()}
    storages = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in saved}
    return sum(size for pointer, size in storages.items() if pointer not in weights)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_tape_is_smaller_than_stock_activations_and_visible_to_hooks():
    model, stock = pair(num_hidden_layers=6)
    full = saved_bytes(model)
    assert 0.4 * saved_bytes(stock) < full < 0.8 * saved_bytes(stock)
    model.gradient_checkpointing_enable()
    assert saved_bytes(model) < 0.6 * full


@pytest.mark.parametrize("backward", [False, True])
def test_a_step_frees_its_activations_without_the_garbage_collector(backward):
    model, seen = centrifuge.patch(build()), []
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
def test_the_backward_looks_at_its_gradient_twice_whatever_the_depth(layers, spy):
    loss = centrifuge.patch(build(num_hidden_layers=layers))(tokens(), labels=tokens()).loss
    looks = spy(_step, "_row_peaks")
    loss.backward()
    assert len(looks) == 2
