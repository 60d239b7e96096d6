"""Runs what several ranks would, on a group of one. On a GPU that is NCCL, with its streams and its rules."""

import copy
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import centrifuge
from centrifuge._runtime.sharding import local
from centrifuge._training.prefixes import ranks
from centrifuge.cli._bench import peers
from centrifuge.cli._shared.cases import Case, llama, tokens

_SHAPE = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 2, "num_key_value_heads": 1}
_SHAPE |= {"num_hidden_layers": 2, "vocab_size": 128}
_PROMPT = 32


@contextmanager
def _group_of_one(device: torch.device) -> Iterator[None]:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


def _exchange(device: torch.device) -> None:
    parcel = [{"input_ids": torch.arange(1000)[None], "count": 3}]
    torch.testing.assert_close(ranks.exchange([parcel], device), [parcel])
    batches = [{"input_ids": torch.arange(64, device=device)[None]}] * 2
    if ranks.balanced(batches, device, may_move=True) is not batches:
        raise AssertionError("micro-batches moved, though there is no other rank")


def _whole_step_under_fsdp2(device: torch.device, **options: Any) -> None:
    case = Case(device, torch.float32, 3, _PROMPT + 8, 2, ())
    stock = peers.with_checkpointing(llama(case, _SHAPE))
    model = centrifuge.patch(copy.deepcopy(stock), **options)
    mesh = dist.init_device_mesh(device.type, (1,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    ids = tokens(case, stock)
    ids[:, :_PROMPT] = ids[0, :_PROMPT].clone()
    ids[:, _PROMPT] = torch.arange(len(ids))
    cached = []
    for batch in centrifuge.whole_step(ids.split(1), model):
        for each in (stock, model):
            each(input_ids=batch, labels=batch, use_cache=False).loss.backward()
        cached.append((centrifuge.last_step(model).rows or {})["cached"])
    torch.testing.assert_close(cached, [0, _PROMPT, 0])
    got, want = ([local(p.grad) for p in each.parameters()] for each in (model, stock))
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-5)


def _sequence_parallel(device: torch.device) -> None:
    _whole_step_under_fsdp2(device, sequence_parallel=dist.group.WORLD)


CASES: dict[str, Callable[[torch.device], None]] = {
    "the ranks' exchange of micro-batches": _exchange,
    "a cached prefix under FSDP2": _whole_step_under_fsdp2,
    "sequence parallelism": _sequence_parallel,
}


def run(name: str, device: torch.device) -> None:
    with _group_of_one(device):
        CASES[name](device)
        print(f"{name} works on {dist.get_backend()}")
