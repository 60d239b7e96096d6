"""Micro-batches with shared prefixes, and a step over them."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from models import gradient_error, tokens
from transformers.modeling_layers import GradientCheckpointingLayer

import centrifuge
from centrifuge._hf.wrapper import TRAINING, patch_of
from centrifuge._training.prefixes import shortcut

HAS_SHORTCUT = "__call__" not in vars(GradientCheckpointingLayer)


@contextmanager
def shortcuts():
    """Lists the layers that take a flush's first forward from the cache."""
    layers, run_known = [], shortcut.run_known

    def noting(known, run, packed):
        layers.append(packed.call.unit.module)
        return run_known(known, run, packed)

    with mock.patch.object(shortcut, "run_known", noting):
        yield layers


def completions(count=4, prompt=40, length=48, seed=1):
    """One sequence in each micro-batch, with labels after the prompt."""
    ids = tokens(count, length, seed)
    ids[:, :prompt], ids[:, prompt] = ids[0, :prompt].clone(), torch.arange(count) + 3
    return [{"input_ids": x, "labels": x.masked_fill(torch.arange(length) < prompt, -100)} for x in ids[:, None]]


def own_loss(model, batch):
    return model(**batch, use_cache=False).loss


def accumulate(model, batches, loss=own_loss):
    """The losses, and for a patched model each micro-batch's step."""
    losses, steps = [], []
    for batch in batches:
        (value := loss(model, batch)).backward()
        losses.append(value.item())
        steps += [centrifuge.last_step(model)] if patch_of(model, TRAINING) else []
    return losses, steps


def cached_rows(model, stock, batches, loss=own_loss, bound=1e-4):
    """Of each micro-batch, after checking the losses and the gradient."""
    for each in (model, stock):
        each.zero_grad()
    wanted, _ = accumulate(stock, batches, loss)
    found, steps = accumulate(model, centrifuge.whole_step(batches, model), loss)
    assert found == pytest.approx(wanted, rel=bound, abs=1e-6)
    assert gradient_error(model, stock) < bound
    return [step.rows["cached"] for step in steps]
