"""Quantized models, and how to compare them."""

import copy

import torch
from models import tokens
from transformers import AutoModelForCausalLM

from centrifuge._bof4.hf import replacing
from centrifuge._bof4.hf.experts import stacks_of
from centrifuge.nn import BOF4Linear

load = AutoModelForCausalLM.from_pretrained


def quantized_names(model):
    return {name for name, module in model.named_modules() if isinstance(module, BOF4Linear)}


def dense_twin(model, stock):
    """`stock` with the dequantized weights of `model`."""
    twin = copy.deepcopy(stock)
    for name in quantized_names(model):
        replacing.matrix(twin.get_submodule(name)).detach().copy_(model.get_submodule(name).dequantize())
    for name, module in model.named_modules():
        for own in stacks_of(module):
            twin.get_submodule(name).get_parameter(own).detach().copy_(module.dequantize(own))
    return twin


@torch.no_grad()
def logits(model, ids=None):
    return model.eval()(tokens(2, 12) if ids is None else ids).logits


def assert_same(a, b):
    torch.testing.assert_close(a.state_dict(), b.state_dict(), rtol=0, atol=0)
