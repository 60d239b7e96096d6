"""Keeps verdicts in the user's cache. docs/formats.md describes the files.

Each has a file of its own, which appears by an atomic rename. So ranks that write at once need no lock, and lose none.
"""

import contextlib
import functools
import hashlib
import importlib.util
import json
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from centrifuge._runtime import native
from centrifuge._version import __version__
from centrifuge.kernels import _tuning

FORMAT, VERSION = "centrifuge-verdict", 1

Fields = dict[str, Any]


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


@functools.cache
def _sources() -> str:
    """A checkout's kernels change between two releases."""
    kernels = Path(_tuning.__file__).parent
    paths = [*kernels.rglob("*.py"), *native.SOURCES.rglob("*.h"), *native.SOURCES.rglob("*.c*")]
    return _digest([path.read_text(encoding="utf-8") for path in sorted(paths)])


def _triton_version(device: torch.device) -> str | None:
    if device.type != "cuda" or not importlib.util.find_spec("triton"):
        return None
    return str(importlib.import_module("triton").__version__)


def _machine(device: torch.device) -> Fields:
    """What a verdict holds for. If any of it changes, the kernels are checked again."""
    cpu = dict(torch.cpu.get_capabilities())
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else cpu.get("cpu_name") or "cpu",
        "instructions": None if device.type == "cuda" else _digest([name for name in sorted(cpu) if cpu[name] is True]),
        "torch": str(torch.__version__),
        "triton": _triton_version(device),
        "centrifuge": __version__,
        "sources": _sources(),
        "tuning": _digest(_tuning.table(device)),
    }


def root() -> Path:
    return native.cache_dir() / "verdicts"


def folder(device: torch.device) -> Path:
    return root() / _digest(_machine(device))


def read(path: Path) -> Fields | None:
    """None for a file that is absent, damaged or of another version. Its check is then made again."""
    try:
        record = json.loads(path.read_bytes())
        is_known = (record["format"], record["version"]) == (FORMAT, VERSION)
        return record if is_known and isinstance(record["question"], dict) and "answer" in record else None
    except (OSError, ValueError, LookupError, TypeError):
        return None


def load(device: torch.device, question: Fields) -> Any:
    """The stored answer, or None."""
    record = read(folder(device) / f"{_digest(question)}.json")
    return record and record["answer"]


def questions(device: torch.device) -> Iterator[Fields]:
    """All that have an answer for this device."""
    for path in sorted(folder(device).glob("*.json")):
        if record := read(path):
            yield record["question"]


def remove(device: torch.device, question: Fields) -> None:
    with contextlib.suppress(OSError):
        (folder(device) / f"{_digest(question)}.json").unlink()


@functools.cache
def _warn_of_cache(place: Path, reason: str | None) -> None:
    warnings.warn(
        f"Centrifuge cannot write to {place} ({reason}), so it will check its kernels again in each run. "
        "Set CENTRIFUGE_CACHE to a folder that you can write to.",
        stacklevel=2,
    )


def save(device: torch.device, question: Fields, answer: Fields) -> None:
    record = {"format": FORMAT, "version": VERSION, "machine": _machine(device), "question": question, "answer": answer}
    path = folder(device) / f"{_digest(question)}.json"
    partial = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(json.dumps(record, indent=1), encoding="utf-8")
        partial.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        _warn_of_cache(root(), error.strerror)
