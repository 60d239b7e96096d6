"""Cases of `ranks.py` in which the two ranks cut their micro-batches differently."""

import copy
import warnings
from contextlib import contextmanager, nullcontext

import torch
import torch.distributed as dist
from cutting import PROMPT, answers, hybrid, joined
from images import about_images, vision_model
from micro_batches import accumulate, own_loss
from models import checkpointed, gradients, tokens
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from transformers.modeling_layers import GradientCheckpointingLayer

import centrifuge


@contextmanager
def _no_sync(wrapped):
    if isinstance(wrapped, DistributedDataParallel):
        with wrapped.no_sync():
            yield
        return
    wrapped.set_requires_gradient_sync(False)
    yield
    wrapped.set_requires_gradient_sync(True)


def _step(model, wrapped, stock, batches, syncs=True):
    """Returns each micro-batch's cached rows, after checking the mean of the ranks' gradients."""
    rows = []
    for each in (model, stock):
        each.zero_grad()
    accumulate(stock, batches)
    for batch in centrifuge.whole_step(batches, model):
        with nullcontext() if syncs or batch is batches[-1] else _no_sync(wrapped), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Centrifuge")
            own_loss(wrapped, batch).backward()
        rows.append(centrifuge.last_step(model).rows["cached"])
    wanted = list(gradients(stock).values())
    for gradient in wanted:
        dist.all_reduce(gradient.div_(2))
    found = [x.full_tensor() if isinstance(x, DTensor) else x for x in gradients(model).values()]
    floor = 1e-3 * max(x.norm() for x in wanted)
    assert max((a - b).norm() / max(b.norm(), floor) for a, b in zip(found, wanted, strict=True)) < 1e-3
    return rows


def _text_steps():
    """For each step and each rank: the micro-batches, and the rows that they take from the cache."""
    apart = [{"input_ids": x, "labels": x} for x in tokens(4, 50)[:, None]]
    unreadable = [batch | {"weights": torch.ones(3)} for batch in answers()]
    pairs = [*answers(2, 230, 240), *answers(2, 230, 240, seed=2)]
    yield (answers(), [0, PROMPT, PROMPT, 0]), (apart, [0] * 4)
    yield (pairs, [0] * 4), ([joined(answers(8)), *answers(3, seed=3)], [0, 0, PROMPT, 0])
    yield (unreadable, [0] * 4), (answers(), [0, PROMPT, PROMPT, 0])


def _image_steps(describe):
    yield (
        (about_images(describe, [(0, 4)] * 4, 1), [0, PROMPT, PROMPT, 0]),
        (about_images(describe, [(i, 4) for i in range(4)], 1), [0] * 4),
    )
    yield (
        (about_images(describe, [(0, 4)] * 3 + [(1, 4)], 1), [0, PROMPT, 0, 0]),
        (about_images(describe, [(0, 4)] * 2 + [(1, 4)] * 6, 2), [0, 0, PROMPT, 0]),
    )


def _ddp(stock, steps, **options):
    model = centrifuge.patch(copy.deepcopy(stock))
    wrapped = DistributedDataParallel(model, **options)
    for step in steps:
        batches, rows = step[dist.get_rank()]
        for syncs in (True, False):
            assert _step(model, wrapped, stock, batches, syncs) == rows


def _fsdp2(stock, steps):
    model, mesh = centrifuge.patch(copy.deepcopy(stock)), dist.init_device_mesh("cpu", (2,))
    for module in (*(x for x in model.modules() if isinstance(x, GradientCheckpointingLayer)), model):
        fully_shard(module, mesh=mesh)
    for step in steps:
        batches, rows = step[dist.get_rank()]
        for syncs in (True, False):
            assert _step(model, model, stock, batches, syncs) == rows


def cuts_ddp():
    _ddp(checkpointed(hybrid("qwen3_5_text")), _text_steps(), gradient_as_bucket_view=True)


def cuts_fsdp2():
    from qlora import adapted

    _fsdp2(checkpointed(hybrid("gemma4_text")), _text_steps())
    _fsdp2(adapted(hybrid("qwen3_5_text")), _text_steps())


def images_ddp():
    stock, describe = vision_model("idefics3")
    for finds_unused in (False, True):
        _ddp(stock, _image_steps(describe), find_unused_parameters=finds_unused)


def images_fsdp2():
    stock, describe = vision_model("idefics3")
    _fsdp2(checkpointed(stock), _image_steps(describe))
