"""What an adapter's folder records of its 4-bit base. docs/formats.md describes the files."""

import dataclasses
import json
import math
import os
import re
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import align_module_device
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.utils import GENERATION_CONFIG_NAME, cached_file, has_file

from centrifuge._bof4 import storage, stored
from centrifuge._bof4.hf import replacing
from centrifuge._bof4.hf.checkpoint import Checkpoint
from centrifuge._bof4.reference import Packed
from centrifuge._runtime.sharding import is_sharded

FORMAT, VERSION = "centrifuge-bof4-base", 1
RECORD, WEIGHTS = "bof4_base.json", "bof4_base.safetensors"
_BLOCKS = 32  # that are sampled from each weight
_MOST_OFF = 0.02  # the share of them that another machine's float sums may round the other way
_WRAPPERS = re.compile(r"\.(base_layer|_orig_mod|_\w+_wrapped_module)(?=\.|$)")

Samples = dict[str, str]


class OtherBase(ValueError):
    """The weights at hand are not those that the adapter was trained on."""


def _weights(model: nn.Module) -> Iterator[tuple[str, Any, str]]:
    """The name in the bare model, the module, and its own name for the weight."""
    for name, module in model.named_modules():
        for own in replacing.weights_of(module) if isinstance(module, replacing.QUANTIZED) else ():
            yield f"{_WRAPPERS.sub('', name)}.{own}", module, own


def _sample(packed: Packed) -> str:
    codes, scales = packed.codes.flatten(0, 1), packed.scales.flatten(0, 1)
    blocks = torch.tensor([int(i * (math.sqrt(5) - 1) / 2 % 1 * len(codes)) for i in range(_BLOCKS)], device="cpu")
    picked = torch.cat((codes[blocks], scales[blocks]), 1).cpu().long()
    return bytes(((picked * torch.arange(1, picked.shape[1] + 1, device="cpu")).sum(1) % 251).tolist()).hex()


def _is_sharded(model: nn.Module) -> bool:
    return any(is_sharded(stored.even_sharded(m, replacing.prefix_of(own)).codes) for _, m, own in _weights(model))


def samples(model: Any) -> Samples:
    """A checksum for each of a few blocks of each weight. Of a sharded model, those from before it was sharded."""
    if _is_sharded(model):
        return dict(model.hf_quantizer.samples)
    found = {}
    for name, module, own in _weights(model):
        with align_module_device(module):
            found[name] = _sample(stored.held(module, replacing.prefix_of(own)))
    return found


def is_bof4(model: Any) -> bool:
    return hasattr(getattr(model, "hf_quantizer", None), "stored_base")


@dataclasses.dataclass(frozen=True)
class Base:
    """`source` is "checkpoint" for a base that was loaded in 4 bits, "config" for one that quantizing again gives, and
    "weights" for one that is in the file `weights`. `dtype` is that of the weights as they were quantized."""

    source: str
    quantization_config: dict[str, Any]
    dtype: str
    samples: Samples
    weights: str | None = None

    @classmethod
    def of(cls, adapter: str | os.PathLike[str], revision: str | None = None) -> "Base | None":
        """The record of a folder or a hub name."""
        if not has_file(adapter, RECORD, revision=revision):
            return None
        try:
            record = json.loads(Path(str(cached_file(adapter, RECORD, revision=revision))).read_bytes())
            if (record.pop("format"), version := record.pop("version")) != (FORMAT, VERSION):
                raise NotImplementedError(f"{adapter} has version {version} of {RECORD}; upgrade Centrifuge")
            base = cls(**record)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"{RECORD} in {adapter} is damaged ({error!r}); copy it again") from None
        is_there = base.source == "weights" and has_file(adapter, WEIGHTS, revision=revision)
        return dataclasses.replace(base, weights=cached_file(adapter, WEIGHTS, revision=revision) if is_there else None)

    def packed(self, name: str, own: str, shape: torch.Size) -> Packed:
        if self.weights is None:
            raise OtherBase(f"its base was calibrated, and its folder has no {WEIGHTS}")
        with Checkpoint([self.weights]) as file:
            if not file.holds(prefix := f"{name}.{replacing.prefix_of(own)}"):
                raise OtherBase(f"{WEIGHTS} has nothing for {name}")
            return file.read(prefix, shape, None)

    def check(self, model: nn.Module) -> float:
        """Returns the share of the sampled blocks that differ, if that is no more than rounding explains."""
        if not (found := samples(model)):
            raise OtherBase("it was trained on 4-bit weights, and these are dense")
        for name in sorted(found.keys() ^ self.samples.keys()):
            raise OtherBase(f"{name} {'had' if name in self.samples else 'did not have'} 4 bits in training")
        off = {
            name: sum(a != b for a, b in zip(bytes.fromhex(x), bytes.fromhex(self.samples[name]), strict=True))
            for name, x in found.items()
        }
        share = sum(off.values()) / _BLOCKS / len(off)
        if share > _MOST_OFF or max(off.values()) > _BLOCKS // 2:
            raise OtherBase(f"its 4-bit weights were others, as at {max(off, key=off.__getitem__)}")
        return share


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        yield Path(folder, path.name)
        Path(folder, path.name).replace(path)


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    found = {}
    for name, module, own in _weights(model):
        prefix, (*experts, _, columns) = replacing.prefix_of(own), replacing.shape_of(module, own)
        with align_module_device(module):
            packed = stored.held(module, prefix)
            found[name] = storage.header(packed, columns, *experts)
            found |= {name.removesuffix(own) + prefix + field: x.data.cpu() for field, x in packed.named().items()}
    return found


def _keep_weights(model: Any, path: Path, now: Samples) -> None:
    """The checkpoints of a run share one copy on the disk."""
    earlier, then = model.hf_quantizer.stored_base or (("",), None)
    with _replacing(path) as partial:
        with suppress(OSError):
            if then == now and _identity(earlier[0]) == earlier:
                os.link(os.path.realpath(earlier[0]), partial)
        if not partial.exists():
            save_file(_tensors(model), partial)
    model.hf_quantizer.stored_base = _identity(str(path.resolve())), now


def _identity(path: str) -> tuple[str, int, int]:
    status = Path(path).stat()
    return path, status.st_ino, status.st_mtime_ns


def record(model: Any, folder: Path) -> None:
    """Beside an adapter that has just been saved from this transformers model."""
    if (is_bof4(model) or (folder / RECORD).exists()) and getattr(model, "generation_config", None) is not None:
        with _replacing(folder / GENERATION_CONFIG_NAME) as partial:  # PEFT does not save it
            model.generation_config.to_json_file(partial)
    if not is_bof4(model):
        (folder / RECORD).unlink(missing_ok=True)
        return
    quantizer, now = model.hf_quantizer, samples(model)
    source = "checkpoint" if quantizer.pre_quantized else "config" if quantizer.is_repeatable else "weights"
    if source == "weights" and _is_sharded(model):
        warnings.warn(
            "This adapter's calibrated 4-bit base is sharded, so it cannot be saved with it. To have that base again, "
            "save it before you add the adapter, or train on a checkpoint from `centrifuge quantize`.",
            stacklevel=3,
        )
    elif source == "weights":
        _keep_weights(model, folder / WEIGHTS, now)
    dtype = str(quantizer.source_dtype or model.dtype).removeprefix("torch.")
    fields = {"source": source, "quantization_config": quantizer.quantization_config.to_dict(), "dtype": dtype}
    with _replacing(folder / RECORD) as partial:
        partial.write_text(
            json.dumps({"format": FORMAT, "version": VERSION, **fields, "samples": now}, indent=1) + "\n"
        )


def warn_if_other(model: nn.Module, adapter: Any) -> None:
    """Warns if an adapter that has just been loaded into this transformers model was trained on other 4-bit weights."""
    if isinstance(adapter, str | os.PathLike) and Path(adapter).is_dir() and (base := Base.of(adapter)):
        try:
            base.check(model)
        except OtherBase as reason:
            warnings.warn(
                f"The adapter {adapter} is not on the base that it was trained on: {reason}. Load that base with "
                "quantization_config=centrifuge.BOF4Config.from_adapter(...), or use `centrifuge export`.",
                stacklevel=3,
            )
