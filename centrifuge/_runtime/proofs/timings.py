"""Which of several right kernels is fastest on a device. They are timed once, and the times are kept for later runs."""

import statistics
import time
import warnings
from collections.abc import Callable

import torch

from centrifuge._runtime.proofs import store, verdicts
from centrifuge._runtime.proofs.apart import run_apart
from centrifuge._runtime.proofs.trial import Trial
from centrifuge._runtime.proofs.variant import Variant, uses_tf32

_ROUNDS = 5
_MARGIN = 0.97  # a smaller gain over the usual kernel may be noise

Seconds = dict[str, float]  # by back end
_known: dict[tuple[tuple[str, ...], str, torch.device, Variant, bool], Seconds] = {}


def _question(backends: list[str], case: str, device: torch.device, variant: Variant) -> store.Fields:
    return verdicts.question(backends, device, variant) | {"timed_on": case}


def _wait(device: torch.device) -> None:
    """For this stream alone. Another may hold a collective, which waits for a rank that waits for us."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    _wait(device)
    start = time.perf_counter()
    work()
    _wait(device)
    return time.perf_counter() - start


def _measure(backends: list[str], case: str, device: torch.device, variant: Variant) -> Seconds:
    """They take turns, so that other work on the device slows all alike. The first round compiles."""
    works = {name: variant.workload(name, case, Trial(device)) for name in backends}
    rounds = [{name: _seconds(work, device) for name, work in works.items()} for _ in range(1 + _ROUNDS)]
    return {name: statistics.median(each[name] for each in rounds[1:]) for name in backends}


def renew(backends: list[str], case: str, device: torch.device, variant: Variant) -> Seconds:
    """Times them, whatever is known of them. Empty if the device has too little memory free."""
    asked = _question(backends, case, device, variant)
    try:
        seconds = run_apart(lambda: _measure(backends, case, device, variant), device)
    except verdicts.OUT_OF_MEMORY:
        seconds = {}
        warnings.warn(
            f"Centrifuge had too little GPU memory to time its kernels for {variant}, and uses the usual one. "
            "Run `centrifuge doctor` once while the GPU is free, and later runs will use the fastest.",
            stacklevel=2,
        )
    store.save(device, asked, {"seconds": seconds})  # even if empty, so that `doctor` knows what to time
    _known[tuple(backends), case, device, variant, asked["tf32"]] = seconds
    return seconds


def _stored(backends: list[str], case: str, device: torch.device, variant: Variant) -> Seconds | None:
    match store.load(device, _question(backends, case, device, variant)):
        case {"seconds": dict(seconds)} if all(isinstance(seconds.get(name), float) for name in backends):
            return seconds
    return None


def ranked(backends: list[str], seconds: Seconds) -> list[str]:
    """Fastest first. The first of the `backends` is the usual one, and stays first unless another is clearly faster."""
    if not seconds:
        return backends
    return sorted(backends, key=lambda name: seconds[name] * (_MARGIN if name == backends[0] else 1))


def fastest_first(backends: list[str], case: str, device: torch.device, variant: Variant) -> list[str]:
    key = tuple(backends), case, device, variant, uses_tf32(device, variant.dtype)
    if len(backends) > 1 and key not in _known:
        _known[key] = _stored(backends, case, device, variant) or renew(backends, case, device, variant)
    return ranked(backends, _known.get(key, {}))
