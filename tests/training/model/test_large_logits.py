"""Logits that a caller's own loss reads take no more memory than stock's."""

import pytest
import torch
from backends import relative_error
from models import gradient_error, grouped, pair

from centrifuge._training.packing import logits
from centrifuge.cli._shared.machine import peak_memory

LARGE = {"vocab_size": 24001, "hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}


def inputs():
    return {name: x for name, x in grouped().items() if name != "labels"} | {"use_cache": False}


@pytest.mark.parametrize("case", ["plain", "bias", "autocast", "frozen", "second derivative"])
def test_the_logits_and_the_gradient_are_stocks(case, spy):
    model, stock = pair(patch={"drop": 0, "compact": True}, attn_implementation="eager", **LARGE)
    calls, real, found = spy(logits, "expanded_linear"), grouped()["attention_mask"], []
    for each in (model, stock):
        torch.manual_seed(0)
        each.lm_head.bias = torch.nn.Parameter(torch.randn(24001)) if case == "bias" else None
        each.lm_head.weight.requires_grad_(case != "frozen")
        with torch.autocast("cpu", enabled=case == "autocast"):
            found.append(each(**inputs()).logits[real])
        loss = (found[-1].float().logsumexp(1) * torch.rand(len(found[-1]))).sum()
        if case == "second derivative":
            loss = torch.autograd.grad(loss, each.model.norm.weight, create_graph=True)[0].square().sum()
        loss.backward()
    bound = 5e-2 if case == "autocast" else 1e-4
    assert (len(calls), found[0].dtype) == (1, found[1].dtype)
    assert max(relative_error(*found), gradient_error(model, stock)) < bound


def test_gradient_on_padding_still_raises():
    model, _ = pair(patch={"drop": 0, "compact": True}, **LARGE)
    with pytest.raises(RuntimeError, match="Gradient reached 11 tokens of padding"):
        model(**inputs()).logits.sum().backward()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_peak(dtype):
    """The loss turns the logits into their gradient in place, as verl's does."""
    model = pair(patch={"drop": 0, "compact": True}, **LARGE)[0].to(dtype)
    for _ in range(2):
        with peak_memory(torch.device("cpu")) as peak:
            found = model(**inputs()).logits
            found.backward(found.detach())
    assert peak.bytes < 1.25 * found.nbytes
