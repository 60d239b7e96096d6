"""Checks that a replay of some rows gives what the layer gave."""

import functools
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor, nn

from centrifuge._runtime.private import has_backward_hooks, have_hooks
from centrifuge._runtime.sharding import local
from centrifuge._training.filtering.replay.call import Call
from centrifuge._training.filtering.replay.player import Player
from centrifuge._training.filtering.replay.tape import Func, Gemm, Record, ReplayError
from centrifuge._training.ops.rows import Rows
from centrifuge._training.packing import probe
from centrifuge._training.packing.arguments import output_rows
from centrifuge._training.packing.trials import random_state

_PROBE_ROWS = 32

Pairs = list[tuple[Tensor, Tensor]]


class _Checker(Player):
    """A replay that also computes each recorded result for real, and pairs the two.

    The replay goes on from the record, so rounding does not pile up, and each result is judged
    at its own size: in the layer's output, the residual stream would hide a small branch.
    """

    def __init__(self, pairs: Pairs, rows: Rows, parameters: dict[int, int], records: dict[Hashable, Record]) -> None:
        super().__init__(rows, parameters, records)
        self.pairs = pairs

    def gemm(self, key: Hashable, gemm: Gemm, compute: Func) -> Tensor:
        out = super().gemm(key, gemm, compute)
        with torch.no_grad():
            self.pairs.append((compute(), out.clone()))
        return out

    def attention(self, key: Hashable, qkv: list[Tensor], sinks: Tensor | None, describe: Func) -> Tensor:
        *recorded, out, _ = (self.rows.gather(x) for x in self.take(key).tensors)
        self.pairs.extend(zip((x[0].transpose(0, 1) for x in qkv), recorded, strict=True))
        return out[None]


def some_rows(shape: tuple[int, ...], count: int, device: torch.device, backend: str) -> Rows:
    """Scattered over the batch, and drawn without PyTorch's own generator."""
    tokens = shape[0] * shape[1]
    order = torch.randperm(tokens, generator=torch.Generator().manual_seed(tokens), device="cpu")
    return Rows((order < count).view(shape).to(device), backend, count)


def _differs(pairs: Pairs, bound: float) -> bool:
    pairs = [(local(got), local(want)) for got, want in pairs]
    if any(got.numel() != want.numel() for got, want in pairs):
        return True
    floats = ((got.detach().float().flatten(), want.detach().float().flatten()) for got, want in pairs)
    return bool(torch.stack([(got - want).norm() > bound * want.norm() for got, want in floats]).any())


def refuse_backward_hooks(modules: list[nn.Module]) -> None:
    """Refuses backward hooks inside a layer, which would fire in the replay and in `check`.

    Those on the layer itself fire outside both.
    """
    for name, module in modules[0].named_modules() if have_hooks(modules[1:]) else ():
        if name and has_backward_hooks(module):
            raise ReplayError(
                f"its {name} has a module backward hook, its own or a global one, which would see the kept rows alone, "
                "and no weight gradient yet. Hook the layer or a parameter instead. If transformers' tensor "
                "parallelism set the hook, upgrade transformers"
            )


def check(
    call: Call, inputs: Sequence[Tensor], outputs: Sequence[Tensor], records: dict[Hashable, Record], backend: str
) -> None:
    """Replays a few scattered rows, and raises `ReplayError` unless they match the dense pass."""
    device, tokens = outputs[0].device, call.shape[0] * call.shape[1]
    rows = some_rows(call.shape, min(_PROBE_ROWS, max(1, 2 * tokens // 3)), device, backend)
    probes = call.leaves(inputs, [x.requires_grad for x in inputs])
    pairs: Pairs = []
    with (
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x),  # hides it from outer hooks
    ):
        before = random_state(device)
        try:
            replayed, _ = call.replay(probes, records, rows, functools.partial(_Checker, pairs))
        except torch.OutOfMemoryError:
            raise
        except probe.FAULTS as error:
            raise ReplayError(f"it fails when given only some of its rows ({error})") from error
        if not all(map(torch.equal, before, random_state(device))):
            raise ReplayError("it draws random numbers in a way that cannot be recorded; use F.dropout")
        pairs.extend(zip(replayed, (rows.gather(output_rows(y.detach(), call.shape)) for y in outputs), strict=True))
        if _differs(pairs, probe.tolerance([x for _, x in pairs], device, 1e-4)):
            raise ReplayError(f"some rows alone give other results: {probe.MIXES}")
