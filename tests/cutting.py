"""Steps on models that share prefixes through their own cache."""

import copy

import pytest
import torch
from micro_batches import cached_rows, completions
from models import is_before, without_noise
from tiny import tiny

import centrifuge
from centrifuge._hf.wrapper import TRAINING, patch_of
from centrifuge._training.cuts.calls import CachedCall

AGAIN = (
    "Centrifuge computes a shared prefix again in each micro-batch. The result is right, but takes longer. The cause: "
)
PROMPT = 120
SHARED = [0, PROMPT, PROMPT, 0]  # the rows that four answers take from the cache


def hybrid(kind="lfm2", **overrides):
    if kind in ("lfm2", "nemotron_h") and is_before("5.17"):
        pytest.skip("this type cannot yet go on from its cache with several tokens")
    return without_noise(tiny(kind, **overrides))


def answers(count=4, prompt=PROMPT, length=PROMPT + 20, seed=1):
    return completions(count, prompt, length, seed)


def joined(batches):
    return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}


def step_of(stock, batches=None, **options):
    """The cached rows of each micro-batch, after checking the losses and the gradient."""
    return cached_rows(centrifuge.patch(copy.deepcopy(stock)), stock, batches or answers(), **options)


def warnings_of(model):
    return list(patch_of(model, TRAINING).history.warnings.values())


def watch_calls(monkeypatch):
    """Returns a list that gets the shape of each call that a cut pass makes, and whether it had images."""
    seen, run = [], CachedCall.run

    def watched(self, backbone, kwargs):
        if type(self) is CachedCall:
            seen.append((*kwargs["input_ids"].shape, "pixel_values" in kwargs))
        return run(self, backbone, kwargs)

    monkeypatch.setattr(CachedCall, "run", watched)
    return seen
