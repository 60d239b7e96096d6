"""Calibration from the checkpoint on disk, with one block of layers dense at a time."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from centrifuge._bof4.hf import calibrate, offloading, replacing
from centrifuge._bof4.hf.config import BOF4Config
from centrifuge._runtime.private import parameters_of

# Takes every tensor that `from_pretrained` reads, converted as for its model, which then gets none.
reader: ContextVar[Callable[[dict[str, Any]], dict[str, Any]] | None] = ContextVar("centrifuge_reader", default=None)


def check(files: list[str] | None) -> None:
    if not files or not all(Path(file).name.split("-")[0].removesuffix(".safetensors") == "model" for file in files):
        raise NotImplementedError(
            "from_pretrained calibrates from model.safetensors or its shards. For another kind of checkpoint, load the "
            "dense model, and call centrifuge.quantize(model, calibration=...)."
        )


class _Weights:
    """`from_pretrained` once more, as a coroutine that hands over the tensors in its own order."""

    def __init__(self, model: Any, config: BOF4Config, folder: Path, wanted: set[str]) -> None:
        from greenlet import getcurrent, greenlet

        driver, self.early = getcurrent(), dict[str, Tensor]()
        dense = copy.deepcopy(model.config)
        del dense.quantization_config

        def take(tensors: dict[str, Any]) -> dict[str, Any]:
            for key in wanted & tensors.keys():
                self.early[key] = tensors[key][0] if isinstance(tensors[key], list) else tensors[key]
            tensors.clear()
            driver.switch()
            return tensors

        def read() -> None:
            reader.set(take)
            type(model).from_pretrained(folder, config=dense, dtype=model.dtype, quantization_config=config)

        self.reading = greenlet(read)

    def pop(self, key: str) -> Tensor:
        while key not in self.early:
            with torch.no_grad():
                self.reading.switch()
        return self.early.pop(key)

    def close(self) -> None:
        with torch.no_grad():
            self.reading.throw()


def calibrate_from_disk(model: Any, names: list[str], config: BOF4Config, batches: list[Tensor], files: Any) -> None:
    """The layers of these names hold weights that take no memory."""
    layers = {name: model.get_submodule(name) for name in names}
    keys = {f"{name}.{own}": m.get_parameter(own) for name, m in layers.items() for own in replacing.weights_of(m)}
    if any(map(offloading.store_of, layers.values())):
        raise NotImplementedError("BOF4 cannot calibrate layers that are offloaded; load the model on the CPU instead.")
    if absent := [key for key, x in keys.items() if any(x.stride())]:
        raise ValueError(f"the checkpoint has no weights for {absent[0]}; name a whole model")
    weights, unreached = _Weights(model, dataclasses.replace(config), Path(files[0]).parent, set(keys)), []

    def load(name: str) -> None:
        for own in replacing.weights_of(layers[name]):
            parameters_of(layers[name])[own] = nn.Parameter(weights.pop(f"{name}.{own}").to(keys[f"{name}.{own}"]))

    with contextlib.closing(weights), contextlib.closing(calibrate.moments(model, layers, batches, load)) as work:
        for name, moments in tqdm(work, "Calibrating", len(layers), unit="layer", disable=None):
            module = layers[name]
            unreached += calibrate.unreached(name, module, moments)
            replacing.swap(model, {module: replacing.quantized(module, name, config, "auto", moments)})
            parameters_of(module).update({own: keys[f"{name}.{own}"] for own in replacing.weights_of(module)})
    calibrate.warn_of(unreached)
