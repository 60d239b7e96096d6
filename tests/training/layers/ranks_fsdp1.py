"""The cases of `ranks.py` that train whole steps under FSDP1."""

import contextlib
import copy
import functools
import io
import sys
import warnings
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from micro_batches import accumulate, completions, own_loss
from models import build, checkpointed, grouped
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import lambda_auto_wrap_policy
from trainers import assert_same_update, trainer_of, turns, update_of
from transformers.modeling_layers import GradientCheckpointingLayer

import centrifuge
from centrifuge._training.prefixes import cache

FOLDER = Path(sys.argv[1])


def fsdp1_around(model, wraps_adapters=False, **options):
    """verl's policy: each layer, and with LoRA each linear that trains."""

    def is_wrapped(module):
        is_adapter = wraps_adapters and type(module) is torch.nn.Linear and module.weight.requires_grad
        return is_adapter or isinstance(module, GradientCheckpointingLayer)

    policy = functools.partial(lambda_auto_wrap_policy, lambda_fn=is_wrapped)
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"), **options)


def assert_stock_update_under_fsdp1(wrapped, stock, waiting=nullcontext):
    """Returns the last step's micro-batches' rows."""
    for step in range(3):
        batches = [grouped(), *completions(prompt=40 * (not dist.get_rank()), seed=step)]
        accumulate(stock, batches)
        rows = []
        for turn, batch in enumerate(centrifuge.whole_step(batches, wrapped)):
            with waiting() if turn < len(batches) - 1 else nullcontext():
                own_loss(wrapped, batch).backward()
            rows.append(centrifuge.last_step(wrapped).rows)
        for p in stock.parameters():
            if p.requires_grad:
                dist.all_reduce(p.grad.div_(2))
        for each in (wrapped, stock):
            torch.optim.SGD(each.parameters(), 0.02).step()
            each.zero_grad()
    with FullyShardedDataParallel.summon_full_params(wrapped):
        torch.testing.assert_close(list(wrapped.parameters()), list(stock.parameters()), rtol=1e-4, atol=1e-5)
    return rows


def whole_step_fsdp1():
    """As verl has it by default, and with `no_sync`, as a `Trainer` has."""
    for original, waits in ((False, False), (False, True), (True, True)):
        wrapped = centrifuge.patch(fsdp1_around(checkpointed(build()), use_orig_params=original))
        rows = assert_stock_update_under_fsdp1(wrapped, build(), wrapped.no_sync if waits else nullcontext)
        assert rows[2]["cached"] == 40 * (not dist.get_rank())
    for batch in centrifuge.whole_step(completions(), wrapped):  # rank 1's first prefix, which it only rehearses
        own_loss(wrapped, batch).backward()
    with pytest.raises(RuntimeError, match="gradients were changed"):  # noqa: PT012
        for batch in centrifuge.whole_step(completions(), wrapped):
            own_loss(wrapped, batch).backward()
            wrapped.clip_grad_norm_(0.5)


def lora_fsdp1():
    """verl's default with LoRA: the adapters' weights are freed between their calls."""
    from peft import LoraConfig, get_peft_model

    for checkpointing in (False, True):
        stock = checkpointed(build()) if checkpointing else build()
        stock.enable_input_require_grads()
        stock = get_peft_model(stock, LoraConfig(r=4, target_modules="all-linear"))
        wrapped = centrifuge.patch(fsdp1_around(copy.deepcopy(stock), wraps_adapters=True), compact=True)
        with warnings.catch_warnings(action="ignore"):  # it shares within each micro-batch alone
            rows = assert_stock_update_under_fsdp1(wrapped, stock, wrapped.no_sync)
        assert (rows[0]["padding"], rows[0]["shared"]) == (11, 106)


def verifying_fsdp1():
    """Accelerator picks FSDP on GPUs alone, so the model is wrapped here, in the place of DDP."""

    def train(name, callbacks, original):
        model = fsdp1_around(build(), use_orig_params=original)
        trainer = trainer_of("Trainer", FOLDER / name, model, turns(4), {"callbacks": callbacks}, **options)
        trainer.accelerator.prepare_model = lambda model, **_: model
        with contextlib.redirect_stderr(io.StringIO()) as printed:
            return update_of(trainer), printed.getvalue()

    options = {"ddp_backend": "gloo", "remove_unused_columns": False, "max_grad_norm": 0}
    for original in (False, True):
        wanted, _ = train("stock", [], original)
        found, printed = train("ours", [centrifuge.PatchCallback(verify=True)], original)
        assert_same_update(found, wanted)
        assert dist.get_rank() or ("within rounding" in printed and "shared across micro-batches" in printed)
        with pytest.MonkeyPatch.context() as patches, pytest.raises(RuntimeError, match=r"For model\..*\.weight"):  # noqa: PT012
            patches.setattr(cache._Read, "backward", staticmethod(lambda ctx, gradient: (None, None)))
            train("wrong", [centrifuge.PatchCallback(verify=True)], original)
