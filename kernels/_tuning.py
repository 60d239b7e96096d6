"""Tile sizes and crossovers that were measured on a GPU. docs/formats.md describes the file."""

import functools
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch

FORMAT, VERSION = "centrifuge-tuning", 1
VARIABLE = "CENTRIFUGE_TUNING"
SHIPPED = Path(__file__).parent / "tuned"
_TILE = "(16|32|64|128|256)"
_FORMS = {  # of each setting's name, and of its value in JSON
    rf"(attention\.(forward|dq|dkdv)|quoka\.(score|attend))\.({_TILE}|512)": rf"\[{_TILE}, {_TILE}, (4|8|16), [1-6]\]",
    r"bof4\.(8|16|32)\.(few|many)": "4|8|16",
    r"attention\.(varlen|merged)|bof4\.cuda": "true|false",
    r"quoka\.crossover(\.all)?|bof4\.fused_rows|training\.least_work": r"\d+",
}

T = TypeVar("T")


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def shipped_path(name: str) -> Path:
    return SHIPPED / f"{re.sub('[^a-z0-9]+', '-', name.lower())}.json"


def read(path: Path) -> tuple[str, dict[str, Any]]:
    """The device that a table was measured on, and its settings."""
    try:
        data = json.loads(path.read_bytes())
        if (data["format"], data["version"]) != (FORMAT, VERSION):
            raise ValueError(f"it is {data['format']} version {data['version']}, and this release reads {VERSION}")
        for name, value in data["settings"].items():
            if not any(
                re.fullmatch(key, name) and re.fullmatch(form, json.dumps(value)) for key, form in _FORMS.items()
            ):
                raise ValueError(f"there is no setting {name} = {value}")
        return data["device"], data["settings"]
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(
            f"Centrifuge cannot read the tuning table {path} ({error!r}). Write it again with "
            f"`make gpu-check STAGES=tune`, or unset {VARIABLE}."
        ) from None


@functools.cache
def table(device: torch.device) -> dict[str, Any]:
    return _table(device_name(device), device.type == "cuda")


@functools.cache
def _table(name: str, is_gpu: bool) -> dict[str, Any]:
    path = Path(os.environ.get(VARIABLE) or shipped_path(name))
    if not os.environ.get(VARIABLE) and not path.exists():
        return {}
    measured_on, settings = read(path)
    if measured_on != name and is_gpu:
        raise ValueError(f"{path} was measured on {measured_on}, and this GPU is {name}; tune it, or unset {VARIABLE}.")
    return settings if measured_on == name else {}


def setting(device: torch.device, name: str, default: T) -> T:
    """A default that is a named tuple takes a list of as many numbers."""
    if (value := table(device).get(name)) is None:
        return default
    return type(default)(*value) if isinstance(default, tuple) else value


@contextmanager
def trying(device: torch.device, settings: dict[str, Any]) -> Iterator[None]:
    current = table(device)
    before = dict(current)
    current.update(settings)
    try:
        yield
    finally:
        current.clear()
        current.update(before)
