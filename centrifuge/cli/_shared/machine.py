"""Clocks, memory, and a description of the machine."""

import ctypes
import gc
import importlib.metadata
import itertools
import os
import platform
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

import centrifuge
from centrifuge.cli._shared.errors import UsageError

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**62)}  # the same for a new process


def pick_device(name: str | None) -> torch.device:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    known = ["cpu", *(["cuda"] if gpus else []), *(f"cuda:{i}" for i in range(gpus))]
    if name is not None and name not in known:
        raise UsageError(f"there is no device {name!r} here; choose from {', '.join(known)}")
    return torch.device(name or ("cuda" if gpus else "cpu"))


def keep_freed_memory() -> bool:
    """Stops glibc from handing large blocks back, whose page faults would swamp CPU timings."""
    if platform.libc_ver()[0] != "glibc":
        return False
    libc = ctypes.CDLL(None)
    return bool(libc.mallopt(_M_MMAP_MAX, 0) and libc.mallopt(_M_TRIM_THRESHOLD, -1))


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def timed_step(model: nn.Module, ids: Tensor, autocast: bool = False, **inputs: Tensor) -> tuple[float, float]:
    """Seconds for the forward and for the backward."""
    start = now(ids.device)
    with torch.autocast(ids.device.type, torch.bfloat16, enabled=autocast):
        loss = model(input_ids=ids, use_cache=False, **{"labels": ids} | inputs).loss
    middle = now(ids.device)
    loss.backward()
    return middle - start, now(ids.device) - middle


@dataclass
class Peak:
    bytes: int = 0


@contextmanager
def peak_memory(device: torch.device) -> Iterator[Peak]:
    """The most that tensors held at once inside the block, above what they held at its start."""
    peak = Peak()
    gc.collect()  # or older garbage, if freed inside, would lower it
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        yield peak
        peak.bytes = torch.cuda.max_memory_allocated(device) - before
        return
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        yield peak
    events = sorted((e for e in profile.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns())
    peak.bytes = max(itertools.accumulate((e.nbytes() for e in events), initial=0))


@contextmanager
def returning_freed_memory() -> Iterator[None]:
    """Has glibc give freed memory back.

    It would keep the dense weights that lay between 4-bit ones, and the process would grow to the dense size.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", max) if sys.platform == "linux" else max
    mallopt(_M_MMAP_THRESHOLD, 2**20)
    try:
        yield
    finally:
        mallopt(_M_MMAP_THRESHOLD, 2**25)  # where glibc's own rule ends up, as does the next
        mallopt(_M_TRIM_THRESHOLD, 2**26)


def hardware(device: torch.device) -> dict[str, str | int]:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    found: dict[str, str | int] = {
        "device": device.type,
        "cpu": fields.get("model name") or platform.processor() or platform.machine(),
        "cpu_features": " ".join(
            f for f in ("avx2", "avx512f", "avx512_bf16", "amx_bf16") if f in fields.get("flags", "").split()
        ),
        "cores": os.cpu_count() or 1,
        "threads": torch.get_num_threads(),
    }
    if device.type == "cuda":
        found["gpu"] = torch.cuda.get_device_name(device)
    return found


def describe(machine: dict[str, str | int]) -> str:
    return str(
        machine.get("gpu") or f"{machine['cpu']} ({machine['cpu_features'] or 'no AVX2'}), {machine['threads']} threads"
    )


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "centrifuge": centrifuge.__version__, "torch": str(torch.__version__)}
    for name in ("triton", "transformers", "peft", "flash-attn", "liger-kernel", "bitsandbytes"):
        try:
            found[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            found[name] = "absent"
    return found
