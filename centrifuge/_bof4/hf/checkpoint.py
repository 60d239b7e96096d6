"""Checks a BOF4 checkpoint's files before transformers loads them."""

import json
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from centrifuge._bof4 import storage
from centrifuge._bof4.reference import Packed

_LONGEST_HEADER = 10**8  # safetensors' own limit


def _why_unreadable(path: Path, error: Exception) -> ValueError:
    """safetensors does not say which tensor a short file has lost."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        text, room = file.read(min(length, _LONGEST_HEADER)), path.stat().st_size - 8 - length
    try:
        ends = sorted(
            (entry["data_offsets"][1], name) for name, entry in json.loads(text).items() if name != "__metadata__"
        )
        lost = [name for end, name in ends if end > room]
        return storage.damaged(lost[0], f"is cut off, with {len(lost) - 1} later tensors, as {path} is truncated")
    except (ValueError, LookupError, TypeError, AttributeError):
        return storage.damaged(str(path), f"is truncated, or is no safetensors file ({error})")


class _TorchFile:
    """What `torch.save` has written, behind the methods of a safetensors file. It is mapped, and not read whole."""

    def __init__(self, path: Path) -> None:
        self._tensors = torch.load(path, "cpu", weights_only=True, mmap=True)

    def keys(self) -> list[str]:
        return list(self._tensors)

    def get_tensor(self, name: str) -> Any:
        return self._tensors[name]


def open_file(path: Path) -> AbstractContextManager[Any]:
    return safe_open(path, "pt") if path.suffix == ".safetensors" else nullcontext(_TorchFile(path))


def _dimensions(file: Any, name: str) -> int:
    return file.get_tensor(name).dim() if isinstance(file, _TorchFile) else len(file.get_slice(name).get_shape())


class Checkpoint(ExitStack):
    def __init__(self, files: Sequence[str] | None) -> None:
        super().__init__()
        if not files:
            raise NotImplementedError(
                "from_pretrained reads BOF4 weights from files, as save_pretrained writes them. For a "
                "state_dict, build the model, and call centrifuge.quantize(model) and model.load_state_dict(...)."
            )
        self.files: dict[str, Any] = {}
        for path in map(Path, files):
            try:
                file = self.enter_context(open_file(path))
            except SafetensorError as error:
                self.close()
                raise _why_unreadable(path, error) from None
            self.files |= dict.fromkeys(file.keys(), file)

    def holds(self, prefix: str) -> bool:
        """Whether any tensor of this weight is one of BOF4's."""
        header = storage.key_of(prefix, storage.HEADER)
        has_header = header in self.files and _dimensions(self.files[header], header) == 1
        return has_header or any(prefix + name in self.files for name in Packed._fields)

    def read(self, prefix: str, shape: Sequence[int], bias: str | None) -> Packed:
        """`shape` is a matrix's or a stack's."""
        if bias and bias not in self.files:
            raise storage.damaged(bias, "is missing")
        keys = [key for name in storage.NAMES if (key := storage.key_of(prefix, name)) in self.files]
        tensors = {key: self.files[key].get_tensor(key) for key in keys}
        return storage.read(tensors, prefix, math.prod(shape[:-1]), shape[-1], *shape[:-2])
