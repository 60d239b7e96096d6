"""Checks that a layer treats each token alone, outside attention, and so can be replayed."""

import functools
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor, nn

from centrifuge._runtime.private import has_backward_hooks
from centrifuge._runtime.sharding import local
from centrifuge._training.ops.rows import Rows
from centrifuge._training.replay.call import Call, output_rows
from centrifuge._training.replay.gates import rows_first
from centrifuge._training.replay.player import Player
from centrifuge._training.replay.tape import Func, Gemm, Record, ReplayError
from centrifuge._training.selection.layout import Layout

_PROBE_ROWS = 32
_MIXES = "it mixes tokens outside attention, as a convolution or a recurrence does"

Pairs = list[tuple[Tensor, Tensor]]


class _Checker(Player):
    """Also computes each recorded result for real, and pairs the two.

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
        replayed = [x[0].transpose(0, 1) for x in qkv]
        self.pairs.extend(zip(replayed, recorded, strict=True))
        # The recorded value, with a gradient that stays in its own row.
        link = sum(x.mean(1, keepdim=True) for x in replayed)
        assert isinstance(link, Tensor)
        return (out + (link - link.detach()))[None]


def _random_state(device: torch.device) -> list[Tensor]:
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]


def random_rewinder(device: torch.device, needed: bool) -> Callable[[], None]:
    """What sets the generators back to where they are now, for a call that is made again."""
    state = _random_state(device) if needed else []

    def rewind() -> None:
        for x, put in zip(state, (torch.set_rng_state, lambda x: torch.cuda.set_rng_state(x, device)), strict=False):
            put(x)

    return rewind


def some_rows(shape: tuple[int, ...], count: int, device: torch.device, backend: str) -> Rows:
    """Scattered over the batch, and drawn without PyTorch's own generator."""
    tokens = shape[0] * shape[1]
    order = torch.randperm(tokens, generator=torch.Generator().manual_seed(tokens), device="cpu")
    return Rows((order < count).view(shape).to(device), backend, count)


def tolerance(call: Call, results: Sequence[Tensor], device: torch.device) -> float:
    _, autocast_dtype, autocast = call.autocast
    dtypes = {x.dtype for x in results if x.is_floating_point()} | {autocast_dtype if autocast else torch.float32}
    floor = 1e-4 if device.type == "cpu" else 4e-3  # a GPU may use TF32 at one size and not at another
    return max(floor, *(4 * torch.finfo(dtype).eps for dtype in dtypes))


def _differs(pairs: Pairs, bound: float) -> bool:
    pairs = [(local(got), local(want)) for got, want in pairs]
    if any(got.numel() != want.numel() for got, want in pairs):
        return True
    floats = ((got.detach().float().flatten(), want.detach().float().flatten()) for got, want in pairs)
    return bool(torch.stack([(got - want).norm() > bound * want.norm() for got, want in floats]).any())


def _leaks(outputs: list[Tensor], sources: list[Tensor], generator: torch.Generator) -> bool:
    """Whether gradient on some rows reaches others. This is exact, however weak the mixing."""
    outputs = [local(y) for y in outputs if y.requires_grad]
    sources = [x for x in sources if x.requires_grad]
    count = len(sources[0])
    quiet = (torch.randperm(count, generator=generator, device="cpu") < count // 2).to(sources[0].device)
    seeds = [torch.randn(y.shape, generator=generator, device="cpu").to(y).view(count, -1) for y in outputs]
    seeds = [seed.masked_fill(quiet[:, None], 0).view_as(y) for seed, y in zip(seeds, outputs, strict=True)]
    gradients = torch.autograd.grad(outputs, sources, seeds, materialize_grads=True)
    return any(bool((local(gradient)[quiet].abs() > 0).any()) for gradient in gradients)


def refuse_backward_hooks(layer: nn.Module) -> None:
    """Those inside a layer would fire in the replay and in `check`. Those on the layer itself fire outside both."""
    for name, module in layer.named_modules():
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
    per_token = [x.is_floating_point() and axis == 1 for x, axis in zip(inputs, call.axes, strict=True)]
    probes = call.leaves(inputs, [i == per_token.index(True) for i in range(len(inputs))])
    pairs: Pairs = []
    with (
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x),  # hides it from outer hooks
    ):
        before = _random_state(device)
        try:
            replayed, sources = call.replay(probes, records, rows, functools.partial(_Checker, pairs))
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError, IndexError, KeyError, TypeError, AttributeError) as error:
            raise ReplayError(f"it fails when given only some of its rows ({error})") from error
        if not all(map(torch.equal, before, _random_state(device))):
            raise ReplayError("it draws random numbers in a way that cannot be recorded; use F.dropout")
        pairs.extend(zip(replayed, (rows.gather(output_rows(y.detach(), call.shape)) for y in outputs), strict=True))
        if _differs(pairs, tolerance(call, [x for _, x in pairs], device)):
            raise ReplayError(
                f"some rows alone give other results: {_MIXES}, or takes positions from its input's length"
            )
        if _leaks(replayed, sources, torch.Generator().manual_seed(0)):
            raise ReplayError(_MIXES)


@torch.no_grad()
def check_causal(layer: Callable[[Tensor], Tensor], hidden: Tensor, axis: int, layout: Layout) -> None:
    """For a layer that mixes tokens by its own means: half of the first sequence must depend on no other row."""
    x, mask = rows_first(hidden, axis), layout.visibility.key_mask
    real = x.new_ones(x.shape[1], dtype=torch.bool) if mask is None else mask[0].to(x.device)
    early = real.cumsum(0) <= real.sum() // 2
    changed, results = x.flip(-1), []
    changed[0, early] = x[0, early]
    for each in (x.clone(), changed):
        with torch.random.fork_rng([x.device] if x.is_cuda else []):
            out = layer(each.movedim((0, 1), (axis, axis + 1)))
        results.append(output_rows(rows_first(out, axis), layout.shape)[0, early & real].float())
    kind, (want, got), given = x.device.type, results, x[0, early & real]
    eps = max(torch.finfo(torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype).eps, 1e-6)
    branch = want - given if want.shape == given.shape else want  # the residual stream would hide it
    if (got - want).norm() > max(4 * eps, 1e-4) * branch.norm() + eps * want.norm():
        raise ReplayError(
            "it lets a token see later ones, or other sequences, outside transformers' AttentionInterface"
        )
