"""What was written against the released layout keeps working. That release wrote samples/pickles-v1."""

from pathlib import Path

import pytest
import torch

import centrifuge

SAMPLES = Path(__file__).parent / "samples/pickles-v1"


def load(name):
    return torch.load(SAMPLES / f"{name}.pt", weights_only=False)


@torch.no_grad()
def assert_same_logits(model, ids, want):
    torch.testing.assert_close(model(ids).logits[0, -8:], want, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def stock():
    """The same model with no patch. If it fails, transformers has broken its own pickles."""
    try:
        assert_same_logits(**(sample := load("stock")))
    except (AttributeError, ImportError) as error:
        pytest.skip(f"this transformers cannot run a pickle from 5.27: {error}")
    return sample


def test_a_patched_model_goes_on_with_its_schedule(stock):
    model, ids, want = load("patched").values()
    model(ids, labels=ids, reference_loss=torch.zeros(ids.shape), use_cache=False).loss.backward()
    assert centrifuge.last_step(model).keep.sum() in (24, 25)
    torch.testing.assert_close(model.model.layers[0].self_attn.k_proj.weight.grad, want)
    assert_same_logits(centrifuge.unpatch(model).eval(), ids, stock["want"])


@pytest.mark.parametrize(("name", "undo"), [("prefill", centrifuge.unpatch), ("quantized", None)])
def test_a_model_for_inference(name, undo, stock):
    model, ids, want = load(name).values()
    assert (want - stock["want"]).abs().max() > 0.01
    assert_same_logits(model, ids, want)
    if undo:
        assert_same_logits(undo(model), ids, stock["want"])
    else:
        assert_same_logits(model.dequantize(), ids, want)


@torch.no_grad()
def test_modules_and_a_result():
    modules, x, want, result = load("modules").values()
    assert {type(module).__name__ for module in modules.values()} == set(centrifuge.nn.__all__)
    for name, module in modules.items():
        torch.testing.assert_close(module(*[x] * (3 if name in ("attention", "quoka") else 1)), want[name])
    assert result == centrifuge.degradation_test([1, 1, 1], [0, 0, 1])
