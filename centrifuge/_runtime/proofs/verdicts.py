"""Whether a kernel is right on a device. Each is checked once, and the verdict is kept for later runs.

A check makes no collective call, takes no lock, and waits for the caller's stream alone. So it holds up no other rank.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from centrifuge._runtime import native
from centrifuge._runtime.proofs import store
from centrifuge._runtime.proofs.apart import run_apart
from centrifuge._runtime.proofs.trial import StrayWrite, Trial
from centrifuge._runtime.proofs.variant import Variant, uses_tf32

OUT_OF_MEMORY = torch.OutOfMemoryError, MemoryError
_LONGEST_REASON = 300


class Verdict(NamedTuple):
    failure: str | None  # what the kernel did wrong, to follow "it"
    error: float | None = None  # relative, against the reference


_known: dict[tuple[str, torch.device, Variant, bool], Verdict] = {}


def question(backends: list[str], device: torch.device, variant: Variant) -> store.Fields:
    """What a stored answer is about."""
    builds = {name: native.library_name() if name == "cpu" else variant.build(name, device) for name in backends}
    tf32 = uses_tf32(device, variant.dtype)
    return {"kernel": variant.kernel, "variant": variant.fields(), "tf32": tf32, "backends": builds}


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _what_it_raised(error: Exception) -> str:
    text = " ".join(str(error).split())
    if len(text) > _LONGEST_REASON:  # a compiler says the cause last
        text = f"{text[: _LONGEST_REASON // 2]} ... {text[-_LONGEST_REASON // 2 :]}"
    return f"raised {type(error).__name__}: {text}"


def judge(measure_error: Callable[[], float], tolerance: float) -> Verdict:
    try:
        error = measure_error()
    except OUT_OF_MEMORY:  # which says nothing of the kernel
        raise
    except StrayWrite:
        return Verdict("wrote outside its buffers")
    except Exception as failure:
        return Verdict(_what_it_raised(failure))
    if math.isnan(error):
        return Verdict("gave NaN, as from a read outside its buffers")
    if error > tolerance:
        return Verdict(f"gave a wrong result, off by {error:.0e}")
    return Verdict(None, error)


def _raise_if_spoiled(backend: str, device: torch.device, variant: Variant) -> None:
    """After an illegal access, CUDA refuses all further work of this process."""
    try:
        torch.cuda.current_stream(device).synchronize()
    except RuntimeError as error:
        raise RuntimeError(
            f"Centrifuge's check of its {backend} kernel for {variant} ended in a CUDA error, from which a process "
            "cannot recover. Start the program again: that kernel will be left out."
        ) from error


def renew(backend: str, device: torch.device, variant: Variant) -> Verdict:
    """Checks the kernel, whatever is known of it."""
    if is_capturing(device):
        raise RuntimeError(
            f"Centrifuge must check its kernel for {variant} on this GPU, and cannot do so while a CUDA graph is "
            "captured. Run the same call once before the capture, as a warm-up."
        )
    if device.type == "cuda":  # an error of the caller's earlier work must not count against the kernel
        torch.cuda.current_stream(device).synchronize()
    asked = question([backend], device, variant)
    tolerance = variant.tolerance(backend, device)
    verdict = run_apart(lambda: judge(lambda: variant.error(backend, Trial(device)), tolerance), device)
    store.save(device, asked, verdict._asdict())
    _known[backend, device, variant, asked["tf32"]] = verdict
    if verdict.failure and device.type == "cuda":
        _raise_if_spoiled(backend, device, variant)
    return verdict


def _stored(backend: str, device: torch.device, variant: Variant) -> Verdict | None:
    match store.load(device, question([backend], device, variant)):
        case {"failure": str(failure)}:
            return Verdict(failure)
        case {"failure": None, "error": float(error)}:
            return Verdict(None, error)
    return None


def of(backend: str, device: torch.device, variant: Variant) -> Verdict:
    key = backend, device, variant, uses_tf32(device, variant.dtype)
    verdict = _known.get(key)
    if verdict is None:
        verdict = _known[key] = _stored(backend, device, variant) or renew(backend, device, variant)
    return verdict


def distrust(backend: str, device: torch.device, variant: Variant, error: Exception) -> None:
    """Rules out, for this run, a kernel that passed its check and has since raised."""
    _known[backend, device, variant, uses_tf32(device, variant.dtype)] = Verdict(_what_it_raised(error))
