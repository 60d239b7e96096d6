"""What `centrifuge bench` measures of the host: a model so narrow that only overhead counts."""

import cProfile
import dataclasses
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

import centrifuge
from centrifuge._runtime import private
from centrifuge._runtime.private import TorchDispatchMode
from centrifuge.cli._bench.compact_suite import with_prompts
from centrifuge.cli._shared.cases import FILTERED, STOCK, Candidate, Case, Skip, llama, tokens, twin
from centrifuge.cli._shared.machine import now, timed_step
from centrifuge.nn import BOF4Linear

NARROW = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_hidden_layers": 16,
    "vocab_size": 1024,
}
LAUNCHES, CALL = "launches in a layer's backward", "call"
EXACT, SHARED = "exact, two sequences with one prompt", "stock SDPA, two sequences with one prompt"
BOF4, DENSE = "BOF4Linear", "nn.Linear"
_STEPS, _CALLS = 5, 1000  # in a round
_NO_WORK = ("empty", "new_empty", private.UNSAFE_VIEW.__name__, "promote_types")
_OUR_LAUNCHES = {("native.py", "library"), ("_launcher.py", "__call__")}  # each is called once for each launch


class _Ops(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not (func.is_view or func.__name__.startswith(_NO_WORK))
        return func(*args, **(kwargs or {}))


def _launches(model: nn.Module, ids: Tensor) -> int:
    """The launches of a backward pass: our kernels, and PyTorch's ops that do any work, although some launch more than
    once.
    """
    loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    with torch.autograd.set_multithreading_enabled(False), _Ops() as ops, cProfile.Profile() as calls:
        loss.backward()
    codes = ((call.code, call.callcount) for call in calls.getstats())
    named = ((code.co_filename.rpartition("/")[2], code.co_name, n) for code, n in codes if not isinstance(code, str))
    return ops.count + sum(n for file, name, n in named if (file, name) in _OUR_LAUNCHES)


def launches_in_a_layer(case: Case, drop: float | None) -> int:
    """What one more layer adds. `drop` is None for the stock model."""
    models = (llama(dataclasses.replace(case, layers=layers), NARROW) for layers in (1, 2))
    one, two = (_launches(m if drop is None else centrifuge.patch(m, drop), tokens(case, m)) for m in models)
    return two - one


def _steps(name: str, stock: nn.Module, ids: Tensor, case: Case, drop: float | None, *others: Candidate) -> Candidate:
    model, launches = stock if drop is None else centrifuge.patch(twin(stock), drop), list[int]()

    def run() -> dict[str, float]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Centrifuge expects no gain")
            launches[:] = launches or [launches_in_a_layer(case, drop)]
            seconds = 0.0
            for _ in range(_STEPS):
                seconds += sum(timed_step(model, ids))
                model.zero_grad()
        return {"step": seconds / _STEPS, LAUNCHES: launches[0]}

    return Candidate(name, run, drop, others)


@torch.no_grad()
def _calls(layer: nn.Module, x: Tensor) -> dict[str, float]:
    start = now(x.device)
    for _ in range(_CALLS):
        layer(x)
    return {CALL: (now(x.device) - start) / _CALLS}


def host(case: Case, _: Skip) -> Iterator[Candidate]:
    stock = llama(case, NARROW)
    ids = tokens(case, stock)
    yield (baseline := _steps(STOCK, stock, ids, case, None))
    for drop in case.drops:
        yield _steps(FILTERED, stock, ids, case, drop, baseline)
    pair = with_prompts(tokens(dataclasses.replace(case, batch=2), stock), case.tokens * 3 // 4, 2)
    yield (baseline := _steps(SHARED, stock, pair, case, None))
    yield _steps(EXACT, stock, pair, case, 0.0, baseline)
    dense = nn.Linear(64, 32, device=case.device, dtype=case.dtype)
    x = torch.randn(1, 64, device=case.device, dtype=case.dtype)
    yield (baseline := Candidate(DENSE, functools.partial(_calls, dense, x)))
    yield Candidate(BOF4, functools.partial(_calls, BOF4Linear.from_linear(dense), x), None, (baseline,))
