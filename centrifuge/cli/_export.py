"""`centrifuge export`: a plain transformers checkpoint from a BOF4 checkpoint or an adapter."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from tqdm import tqdm
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, logging

from centrifuge._bof4.hf import base, replacing
from centrifuge._runtime import private
from centrifuge.cli._shared import machine, saving, writing
from centrifuge.cli._shared.errors import UsageError
from centrifuge.cli._shared.loading import Source


def _take_layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Takes the layers with 4-bit weights out of the model, and leaves empty modules in their places."""
    for name, child in list(private.children_of(module).items()):
        if isinstance(module, nn.ModuleList) and any(isinstance(m, replacing.QUANTIZED) for m in child.modules()):
            module.register_module(name, nn.Module())
            yield prefix + name, child
        elif child is not None:
            yield from _take_layers(child, f"{prefix}{name}.")


def _plain(name: str, layer: nn.Module, is_adapted: bool, own: torch.dtype, wanted: torch.dtype) -> dict[str, Tensor]:
    """Merges in fp32, so that a weight is rounded once. What the model keeps wider than its `own` dtype stays so."""
    holder = nn.ModuleDict({"layer": layer})
    dense = replacing.dequantize(holder, torch.float32)
    if is_adapted:
        from centrifuge._bof4.hf.merging import merge_within

        merge_within(holder)
    widened = {p for m in dense for p in m.parameters()}
    return {
        name + key.removeprefix("layer"): x.detach().to("cpu", wanted if x in widened or x.dtype == own else x.dtype)
        for key, x in holder.state_dict(keep_vars=True).items()
    }


def _save(model: Any, folder: Path, tensors: dict[str, Tensor] | None, number: int, count: int) -> dict[str, str]:
    """transformers gives the tensors the names and layouts of the original checkpoint."""
    model.save_pretrained(folder / "shard", state_dict=tensors, max_shard_size=2**62)
    name = f"model-{number:05d}-of-{count:05d}.safetensors"
    for file in (folder / "shard").iterdir():
        file.replace(folder / (name if file.name == SAFE_WEIGHTS_NAME else file.name))
    (folder / "shard").rmdir()
    with safe_open(folder / name, "pt") as shard:
        return dict.fromkeys(shard.keys(), name)


def _dtype_to_load(source: Source, wanted: str | None) -> str:
    """A dense base is merged as it loads. So it comes in the dtype that is asked for, where that is the finer one."""
    own = source.config.dtype
    if source.method or wanted is None or own is None:
        return "auto"
    return wanted if torch.finfo(getattr(torch, wanted)).eps < torch.finfo(own).eps else "auto"


@torch.no_grad()
def _write(source: Source, options: argparse.Namespace, folder: Path) -> tuple[int, torch.dtype]:
    device = machine.pick_device(options.device or "cpu")
    model = source.model(False, dtype=_dtype_to_load(source, options.dtype), device_map=device)
    own, layers = model.dtype, list(_take_layers(model))[::-1]
    wanted, count = getattr(torch, options.dtype) if options.dtype else own, len(layers) + 1
    if is_adapted := source.tuned is not None:
        model = source.tuned.merge_and_unload(safe_merge=True)
    elif base.is_bof4(model):
        model.dequantize(own)
    for p in (p for p in model.parameters() if p.dtype == own):
        p.data = p.data.to(wanted)
    for config in (model.config, *(getattr(model.config, name) for name in model.config.sub_configs)):
        vars(config or model.config).update(dtype=wanted)
    logging.disable_progress_bar()  # which would show for each file
    with saving.generation_settings(model, folder):
        files = _save(model, folder, None, count, count)
        for number in tqdm(range(1, count), "Exporting", unit="layer", leave=False, disable=None):
            files |= _save(model, folder, _plain(*layers.pop(), is_adapted, own, wanted), number, count)
    size = sum((folder / name).stat().st_size for name in set(files.values()))
    index = {"metadata": {"total_size": size}, "weight_map": files}
    (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
    return size, wanted


def run(options: argparse.Namespace) -> int:
    writing.check_new(options.out)
    source = Source(options.source, options.base)
    if source.holds_adapter_and_model:
        raise UsageError(f"{source.name} holds a model and an adapter; move the adapter to a folder of its own")
    if source.method not in ("bof4", None):
        raise UsageError(f"{source.base} is quantized by {source.method}, and only BOF4 weights can be exported")
    if not (source.adapter or source.method):
        raise UsageError(f"{source.name} is a plain checkpoint already; name a BOF4 checkpoint or an adapter")
    with writing.new_folder(options.out) as folder, machine.returning_freed_memory():
        saving.save_tokenizer(source, folder)
        try:
            size, dtype = _write(source, options, folder)
        except (SafetensorError, ValueError) as error:
            raise UsageError(f"cannot export {source.name} to {options.out}: {error}") from None
    print(f"Wrote {options.out}: {size / 1e6:,.2f} MB in {str(dtype).removeprefix('torch.')}. It needs no Centrifuge.")
    return 0
