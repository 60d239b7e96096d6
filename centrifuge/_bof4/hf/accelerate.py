"""BOF4 checkpoints in accelerate's `load_checkpoint_and_dispatch` and `load_checkpoint_in_model`.

A model of plain PyTorch needs no transformers, so all that does is imported only for a load.
"""

import json
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from accelerate import big_modeling
from accelerate.utils import modeling
from torch import nn

from centrifuge._runtime.swapping import all_swapped, redirect

_is_loading: ContextVar[bool] = ContextVar("centrifuge_accelerate", default=False)


def _bof4_files(checkpoint: Any) -> list[str]:
    """The checkpoint's files, or none if it is not BOF4.

    accelerate takes a file of tensors, an index, or a folder with either.
    """
    from centrifuge._bof4.hf.checkpoint import open_file

    path = Path(checkpoint)
    path = (*path.glob("pytorch_model.bin"), *path.glob("model.safetensors"), *path.glob("*.index.json"), path)[0]
    if path.is_file() and path.suffix == ".json":
        index = json.loads(path.read_bytes())
        files = sorted({path.parent / name for name in index.get("weight_map", index).values()})
    else:
        files = [path]
    if not all(file.is_file() and (file.suffix == ".safetensors" or zipfile.is_zipfile(file)) for file in files):
        return []
    for file in files:
        with open_file(file) as tensors:
            if any(str(name).endswith("outlier_starts") for name in tensors.keys()):  # noqa: SIM118 - it is no dict
                return [*map(str, files)]
    return []


@contextmanager
def _expecting(model: Any, files: list[str]) -> Iterator[None]:
    from centrifuge._bof4.hf import expecting, replacing
    from centrifuge._bof4.hf.config import BOF4Config
    from centrifuge._bof4.hf.loading import BOF4Quantizer

    config = getattr(getattr(model, "config", None), "quantization_config", None) or BOF4Config()
    config = BOF4Config.from_dict(config) if isinstance(config, dict) else config
    headers, read = expecting.expect_stored(model, files, config), modeling.load_state_dict

    def without_headers(*args: Any, **kwargs: Any) -> dict[str, Any]:
        return {name: x for name, x in read(*args, **kwargs).items() if name not in headers}

    def filling(layer: Any) -> tuple[dict[str, Any], str, Any]:
        """Gives a layer PyTorch's plain loader.

        With no device map, accelerate calls `load_state_dict`, whose checks the files have passed.
        """
        return vars(layer), "_load_from_state_dict", nn.Module._load_from_state_dict.__get__(layer)

    layers, token = [m for m in model.modules() if isinstance(m, replacing.QUANTIZED)], _is_loading.set(True)
    for p in (p for layer in layers for p in layer.parameters(recurse=False)):
        p.__class__ = nn.Parameter  # accelerate cannot offload an empty one of another class
    try:
        with all_swapped([(vars(modeling), "load_state_dict", without_headers), *map(filling, layers)]):
            yield
    finally:
        _is_loading.reset(token)
    for layer in layers:
        expecting.finish(layer)
    if hasattr(model, "base_model_prefix"):
        BOF4Quantizer(config, pre_quantized=True).adopt(model)


def _load(stock: Callable[..., Any], model: Any, checkpoint: Any, *args: Any, **kwargs: Any) -> Any:
    if _is_loading.get() or not (files := _bof4_files(checkpoint)):
        return stock(model, checkpoint, *args, **kwargs)
    with _expecting(model, files):
        return stock(model, checkpoint, *args, **kwargs)


redirect(big_modeling.load_checkpoint_and_dispatch, _load)
redirect(modeling.load_checkpoint_in_model, _load)
