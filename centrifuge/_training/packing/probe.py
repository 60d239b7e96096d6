"""Checks that a module treats each row alone outside attention, and so may run on packed rows."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from centrifuge._runtime.private import buffers_of
from centrifuge._runtime.sharding import local
from centrifuge._training.packing.arguments import NeedsParts, NotRowWise, Unsupported, output_rows, rows_first
from centrifuge._training.packing.layout import Layout

FAULTS = RuntimeError, ValueError, LookupError, TypeError, AttributeError, AssertionError
FILLS = {Tensor.uniform_, Tensor.normal_, Tensor.bernoulli_, Tensor.exponential_}
DRAWS = {torch.rand, torch.randn, torch.rand_like, torch.randn_like, torch.bernoulli, Tensor.bernoulli, *FILLS}
MIXES = "it mixes tokens outside attention, as a convolution or a recurrence does"
SHORT = 64  # rows
_SMALL, _RECHECK_FACTOR = (3, 7), 8

# Runs the module on the packed rows at an index [2, batch, seq], whose second half is for tables with no batch axis.
# Returns its input, and its results by token.
Trial = Callable[[Tensor], tuple[Tensor, list[Tensor]]]


class Schedule:
    """A check is due on calls 1, 8, 64..., as a branch may start at zero; and on new traits and lengths."""

    def __init__(self) -> None:
        self.longest, self.checked = 0, set[Hashable]()
        self._calls, self._next = 0, 1

    def is_due(self, traits: Hashable, length: int, is_a_call: bool = True) -> bool:
        self._calls += is_a_call
        return length > self.longest or traits not in self.checked or self._calls >= self._next

    def passed(self, traits: Hashable, length: int) -> None:
        self.longest = max(self.longest, length)
        self.checked.add(traits)
        while self._next <= self._calls:
            self._next *= _RECHECK_FACTOR


def random_state(device: torch.device) -> list[Tensor]:
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]


def random_rewinder(device: torch.device, needed: bool = True) -> Callable[[], None]:
    """What sets the generators back to where they are now."""
    state = random_state(device) if needed else []

    def rewind() -> None:
        for x, put in zip(state, (torch.set_rng_state, lambda x: torch.cuda.set_rng_state(x, device)), strict=False):
            put(x)

    return rewind


@contextmanager
def trying(modules: list[nn.Module], device: torch.device) -> Iterator[list[Tensor]]:
    """Hides a trial call from the pass. The list gets what the call stored on its modules, which is undone."""
    before = [(table, dict(table)) for module in modules for table in (vars(module), buffers_of(module))]
    rewind, kind, changed = random_rewinder(device), device.type, list[Tensor]()
    counters = [(x, x.clone()) for module in modules for x in module.buffers(False) if x.dim() < 2 and not x.is_meta]
    try:
        with (
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x),
            torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), cache_enabled=False),
            torch.compiler.set_stance("force_eager"),
        ):
            yield changed
    finally:
        rewind()
        for x, old in counters:
            if not torch.equal(local(x), local(old)):
                changed.append(x.clone())
                x.data.copy_(old)
        for table, entries in before:
            changed += (x.detach() for name, x in table.items() if isinstance(x, Tensor) and x is not entries.get(name))
            table.update(entries)
            for name in table.keys() - entries.keys():
                del table[name]


class _WithoutNoise(TorchFunctionMode):
    """Noise is harmless if each row has its own, or all share one number."""

    def __init__(self, shape: torch.Size) -> None:
        super().__init__()
        self.shape = shape

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.dropout:
            return args[0]
        if getattr(func, "__name__", "").startswith(("all_to_all", "reduce_scatter")):
            raise Unsupported("Centrifuge cannot pack rows that sequence and expert parallelism deal out across ranks.")
        out = func(*args, **(kwargs or {}))
        if func in DRAWS:
            if out.numel() > 1 and out.shape[:2] != self.shape and len(out) != self.shape.numel():
                raise NotRowWise(f"it draws random numbers of shape {list(out.shape)}, not a row for each token")
            out.detach().fill_(1)
        return out


def tolerance(results: Sequence[Tensor], device: torch.device, floor: float) -> float:
    kind = device.type
    dtypes = {x.dtype for x in results if x.is_floating_point()}
    dtypes.add(torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32)
    floor = floor if kind == "cpu" else 4e-3  # a GPU may use TF32 at one size and not at another
    return max(floor, *(4 * torch.finfo(dtype).eps for dtype in dtypes))


def leaks(outputs: list[Tensor], sources: list[Tensor], count: int) -> bool:
    """Whether gradient on some of `count` rows reaches others. This is exact, however weak the mixing."""
    outputs, generator = [local(y) for y in outputs if y.requires_grad], torch.Generator().manual_seed(0)
    if not outputs or not (sources := [x for x in sources if x.requires_grad]):
        return False
    quiet = torch.randperm(count, generator=generator, device="cpu") < count // 2
    seeds = [torch.randn(y.shape, generator=generator, device="cpu").view(count, -1) for y in outputs]
    seeds = [seed.masked_fill(quiet[:, None], 0).to(y).view(y.shape) for seed, y in zip(seeds, outputs, strict=True)]
    gradients = map(local, torch.autograd.grad(outputs, sources, seeds, materialize_grads=True))
    return any(bool((x.reshape(count, -1)[quiet.to(x.device)].abs() > 0).any()) for x in gradients)


def _with_tables(index: Tensor) -> Tensor:
    return torch.stack((index, index[:1].expand_as(index)))


def _is_order_invariant(run: Trial, length: int, seed: int) -> bool:
    """Whether a row's results are the same in another order.

    Both calls have as many rows, so their GEMMs round alike, and a router's near tie falls the same way.
    """
    generator = torch.Generator().manual_seed(seed)
    rows, order = (torch.randperm(length, generator=generator, device="cpu") for _ in range(2))
    index = _with_tables(rows.view(2, -1))
    (x, wanted), (_, found) = run(index), run(index.flatten(1)[:, None, order])
    bound, faults = tolerance(wanted, x.device, 2e-5), []
    for want, got in zip(wanted, found, strict=True):
        want, got = (local(y).reshape(length, -1).float() for y in (want, got))
        want = want[order.to(want.device)]
        faults.append(((got - want).norm(dim=1) > bound * want.norm(dim=1)).any().to(x.device))
    return not torch.stack(faults).any()


def check(trial: Trial, modules: list[nn.Module], device: torch.device, length: int, with_gradient: bool) -> None:
    """Raises unless `length` rows give the same results in another order and shape, and pass no gradient across."""
    stores = []

    def run(index: Tensor) -> tuple[Tensor, list[Tensor]]:
        with trying(modules, device) as stored, _WithoutNoise(index.shape[1:]):
            x, results = trial(index)
        stores.append(stored)
        return x, [output_rows(y, tuple(index.shape[1:])) for y in results]

    try:
        with torch.set_grad_enabled(with_gradient):
            x, results = run(_with_tables(torch.arange(_SMALL[0] * _SMALL[1], device="cpu").view(_SMALL)))
            with trying(modules, device):
                if leaks(results, [x], _SMALL[0] * _SMALL[1]):
                    raise NotRowWise(MIXES)
        with torch.no_grad():
            if not any(_is_order_invariant(run, length, seed) for seed in range(2)):
                raise NotRowWise(f"other rows give other results: {MIXES}, or takes positions from its input's length")
    except (torch.OutOfMemoryError, Unsupported):
        raise
    except FAULTS as error:
        raise NotRowWise(f"it fails when given only some of its rows ({error})") from error
    if any(a.shape != b.shape or not torch.equal(a, b) for a, b in zip(*stores[:2], strict=False)):
        raise NeedsParts  # it keeps a record of its rows, such as the experts' loads


@torch.no_grad()
def check_causal(layer: Callable[[Tensor], Tensor], hidden: Tensor, axis: int, layout: Layout) -> None:
    """Checks causality for a layer that mixes tokens by its own means: half of the first sequence must depend on no
    other row.
    """
    x, mask = rows_first(hidden, axis), layout.visibility.key_mask
    real = x.new_ones(x.shape[1], dtype=torch.bool) if mask is None else mask[0].to(x.device)
    early = real.cumsum(0) <= real.sum() // 2
    changed, results = x.flip(-1), []
    changed[0, early] = x[0, early]
    for each in (x.clone(), changed):
        out = layer(each.movedim((0, 1), (axis, axis + 1)))
        results.append(output_rows(rows_first(out, axis), layout.shape)[0, early & real].float())
    kind, (want, got), given = x.device.type, results, x[0, early & real]
    eps = max(torch.finfo(torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype).eps, 1e-6)
    branch = want - given if want.shape == given.shape else want  # the residual stream would hide it
    if (got - want).norm() > max(4 * eps, 1e-4) * branch.norm() + eps * want.norm():
        raise NotRowWise("it lets a token see later ones, or other sequences, outside transformers' AttentionInterface")
