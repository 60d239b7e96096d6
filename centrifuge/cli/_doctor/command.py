"""`centrifuge doctor`: checks each kernel on this machine again, and keeps the new verdicts."""

import argparse
from collections.abc import Iterable, Iterator

import torch

from centrifuge._bof4 import products
from centrifuge._runtime import native
from centrifuge._runtime.proofs import store
from centrifuge.cli._doctor import kernels, steps
from centrifuge.cli._doctor.check import HEADING, Check
from centrifuge.cli._shared import machine


def checks(device: torch.device) -> Iterator[Check]:
    """Those that are the same on any machine of a kind."""
    yield from (kernels.check(kernel, device) for kernel in kernels.usual(device))
    yield from steps.checks(device)


def _failures(title: str, listed: Iterable[Check]) -> int:
    print(f"\n{title}\n{HEADING}", flush=True)
    return sum(not check.run() for check in listed)


def _print_back_ends(device: torch.device) -> None:
    for backend in ("cpu", "triton", "cuda"):
        if reason := products.declines(backend, device, torch.float16):
            print(f"The {backend} back end is not used here: {reason}.")
        elif backend == "cpu":
            print(f"The C++ kernels use {native.ISAS[native.best_isa(torch.bfloat16)]}.")


def run(options: argparse.Namespace) -> int:
    device = machine.pick_device(options.device)
    print(machine.describe(machine.hardware(device)))
    print(", ".join(f"{name} {version}" for name, version in machine.versions().items()))
    usual = list(kernels.usual(device))
    used = [kernel for kernel in dict.fromkeys(kernels.stored(device)) if kernel not in usual]
    failures = _failures("Each kernel, against plain PyTorch:", (kernels.check(x, device) for x in usual))
    if used:
        failures += _failures("Other variants, which earlier runs used:", (kernels.check(x, device) for x in used))
    failures += _failures("Training steps, against the stock model:", steps.checks(device))
    print()
    for line in kernels.renew_timings(device):
        print(f"Timed {line}.", flush=True)
    _print_back_ends(device)
    print(f"The verdicts are kept in {store.folder(device)}.")
    if failures:
        print(f"{failures} checks failed. Centrifuge uses no kernel that failed. Please report this output.")
    else:
        print("All checks passed.")
    return 1 if failures else 0
