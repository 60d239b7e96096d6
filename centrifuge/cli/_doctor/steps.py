"""The checks of whole training steps, against the stock model."""

import copy
import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack

import torch
from torch import nn
from transformers import logging

import centrifuge
from centrifuge._runtime import backends, native
from centrifuge._runtime.proofs import verdicts
from centrifuge._runtime.proofs.variant import TOLERANCE
from centrifuge._runtime.proofs.verdicts import Verdict
from centrifuge._runtime.swapping import swapped
from centrifuge._training.cuts import costs
from centrifuge.cli._doctor.check import Check
from centrifuge.cli._shared.cases import Case, llama, tokens

_HEAD = 64
_MODEL = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 2, "num_key_value_heads": 1}
_HYBRID = {
    "model_type": "qwen3_5_text",
    "layer_types": ["linear_attention", "full_attention"],
    "num_hidden_layers": 2,
    "vocab_size": 128,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
}


def _gradient_error(*models: nn.Module) -> float:
    got, want = (torch.cat([p.grad.flatten() for p in each.parameters() if p.grad is not None]) for each in models)
    return float((got - want).norm() / want.norm())


def _step_error(device: torch.device, dtype: torch.dtype, backend: str, replays: bool) -> float:
    """The error of the gradient with a shared prompt and nothing dropped, against the stock model's in float64."""
    case, drop = Case(device, dtype, 2, 40, 1, ()), centrifuge.DropSchedule(0, 0, steps=1) if replays else 0
    model = llama(case, _MODEL | {"num_hidden_layers": 1, "vocab_size": 128})
    stock, ids = copy.deepcopy(model).double(), tokens(case, model)
    ids[1, :32], ids[1, 32] = ids[0, :32], (ids[0, 32] + 1) % 128
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Centrifuge")
        for each in (stock, centrifuge.patch(model, drop, backend=backend)):
            each(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    if (centrifuge.last_step(model).rows or {})["shared"] != 32:
        raise RuntimeError("the prompt was not shared")
    return _gradient_error(model, stock)


def _whole_step_error(device: torch.device, dtype: torch.dtype, backend: str) -> float:
    """The error of the gradient of three micro-batches with one prompt."""
    case = Case(device, dtype, 3, 40, 1, ())
    model = llama(case, _MODEL | {"num_hidden_layers": 1, "vocab_size": 128})
    stock, ids, cached = copy.deepcopy(model).double(), tokens(case, model), 0
    ids[:, :32], ids[:, 32] = ids[0, :32].clone(), torch.arange(3)
    for batch in centrifuge.whole_step(ids.split(1), centrifuge.patch(model, backend=backend)):
        for each in (stock, model):
            each(input_ids=batch, labels=batch, use_cache=False).loss.backward()
        cached += (centrifuge.last_step(model).rows or {})["cached"]
    if cached != 32:
        raise RuntimeError("the prompt was not cached")
    return _gradient_error(model, stock)


def _cut_error(device: torch.device, dtype: torch.dtype) -> float:
    """The same on a hybrid, against the stock model with the same kernels. It is cut, however little that pays."""
    case = Case(device, dtype, 3, 48, 2, ())
    model = llama(case, _MODEL | _HYBRID)
    stock = copy.deepcopy(model)
    ids = tokens(case, model)
    ids[:, :40] = ids[0, :40].clone()
    ids[:, 40] = torch.arange(3)
    cached = 0
    with ExitStack() as stack, warnings.catch_warnings():
        stack.enter_context(swapped(vars(costs), "call_cost", lambda *_: 0))
        stack.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()  # or transformers would say, amid the table, which kernels it lacks
        warnings.filterwarnings("error", "Centrifuge")
        for batch in centrifuge.whole_step(ids.split(1), centrifuge.patch(model)):
            for each in (stock, model):
                each(input_ids=batch, labels=batch, use_cache=False).loss.backward()
            cached += (centrifuge.last_step(model).rows or {})["cached"]
    if cached != 40:
        raise RuntimeError("the prompt was not cached")
    return _gradient_error(model, stock)


def _check(name: str, dtype: torch.dtype, backend: str, details: str, error: Callable[[], float]) -> Check:
    def verdict() -> Verdict:
        torch.manual_seed(0)
        return verdicts.judge(error, TOLERANCE[dtype])

    return Check(name, dtype, backend, details, verdict)


def checks(device: torch.device) -> Iterator[Check]:
    for dtype in native.DTYPES:
        backend = backends.native_to(device)
        if backends.declines(backend, device, dtype, _HEAD):
            backend = "reference"
        step = functools.partial(_step_error, device, dtype, backend)
        whole_step = functools.partial(_whole_step_error, device, dtype, backend)
        yield _check("patch", dtype, backend, "a step with a shared prompt", functools.partial(step, False))
        yield _check("whole_step", dtype, backend, "three micro-batches with one prompt", whole_step)
        yield _check("patch, filtered", dtype, backend, "a backward on the kept tokens", functools.partial(step, True))
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    details = "with the kernels that transformers picks"
    yield _check("whole_step, hybrid", dtype, "its own", details, functools.partial(_cut_error, device, dtype))
