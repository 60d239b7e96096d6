"""Checks a BOF4 checkpoint's files before transformers loads them."""

import json
import math
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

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


class Checkpoint(ExitStack):
    def __init__(self, files: Sequence[str] | None) -> None:
        super().__init__()
        if not files or not all(str(file).endswith(".safetensors") for file in files):
            raise NotImplementedError(
                "from_pretrained reads BOF4 weights from safetensors files, as save_pretrained writes them. For a "
                "state_dict, build the model, and call centrifuge.quantize(model) and model.load_state_dict(...)."
            )
        self.files: dict[str, Any] = {}
        for path in map(Path, files):
            try:
                file = self.enter_context(safe_open(path, "pt"))
            except SafetensorError as error:
                self.close()
                raise _why_unreadable(path, error) from None
            self.files |= dict.fromkeys(file.keys(), file)

    def holds(self, prefix: str) -> bool:
        """Whether any tensor of this weight is one of BOF4's."""
        header = storage.key_of(prefix, storage.HEADER)
        has_header = header in self.files and len(self.files[header].get_slice(header).get_shape()) == 1
        return has_header or any(prefix + name in self.files for name in Packed._fields)

    def read(self, prefix: str, shape: Sequence[int], bias: str | None) -> Packed:
        """`shape` is a matrix's or a stack's."""
        if bias and bias not in self.files:
            raise storage.damaged(bias, "is missing")
        keys = [key for name in storage.NAMES if (key := storage.key_of(prefix, name)) in self.files]
        tensors = {key: self.files[key].get_tensor(key) for key in keys}
        return storage.read(tensors, prefix, math.prod(shape[:-1]), shape[-1], *shape[:-2])
