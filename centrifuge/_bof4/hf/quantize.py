"""`quantize`, for a model that is already in memory."""

import contextlib
import dataclasses
from typing import Any

from torch import nn
from tqdm import tqdm
from transformers import PreTrainedModel

from centrifuge._bof4.hf import calibrate, replacing
from centrifuge._bof4.hf.config import BOF4Config
from centrifuge._bof4.hf.loading import BOF4Quantizer
from centrifuge._bof4.quantizer import check_weight
from centrifuge._hf.wrapper import Model
from centrifuge._runtime import backends


def quantize(
    model: Model,
    config: BOF4Config | None = None,
    *,
    calibration: calibrate.Calibration | None = None,
    tokenizer: Any = None,
    backend: str = "auto",
    progress: bool = False,
) -> Model:
    """Replaces the model's linear layers and fused experts with 4-bit ones. Works in place, and returns the model.

    The head and tied weights stay as they are. If it fails, the model is unchanged.

    Args:
        model: a transformers model, or any module that contains `nn.Linear` layers.
        config: the method's options, by default `BOF4Config()`.
        calibration: text, token ids, or a list of either, on which the layers' outputs are kept close.
            For a model of your own, tensors that it takes as its first argument.
        tokenizer: needed if `calibration` holds text.
        backend: "auto", "cpu", "triton", "cuda" or "reference", for quantizing and for the new layers.
        progress: whether to show a progress bar.
    """
    config = BOF4Config() if config is None else config
    if not isinstance(config, BOF4Config):
        raise TypeError(f"config must be a centrifuge.BOF4Config; got {type(config).__name__}")
    if config.base is not None:
        raise ValueError("A config from from_adapter is for from_pretrained(quantization_config=...).")
    if config.calibration is not None:
        if calibration is not None:
            raise ValueError("calibration is given twice, here and in the config; leave one out")
        calibration, tokenizer = config.calibration, config.tokenizer
    config = dataclasses.replace(config, calibration=None, tokenizer=None)
    if not isinstance(model, nn.Module) or isinstance(model, nn.Linear) or replacing.is_plain(model):
        raise TypeError(f"Expected a model; got {type(model).__name__}. For one layer, use BOF4Linear.from_linear.")
    if any(isinstance(m, replacing.QUANTIZED) or getattr(m, "is_quantized", False) for m in model.modules()):
        raise ValueError("This model is already quantized. Load the original one, and quantize that.")
    if tokenizer is not None and calibration is None:
        raise ValueError("tokenizer is for calibration alone; pass calibration=... too, or leave it out")
    backends.check_name(backend)
    layers = replacing.choose(model, config.skip, config.vision)
    for name, layer in layers.items():
        for own in replacing.weights_of(layer):
            check_weight(layer.get_parameter(own), f"{name}.{own}")

    work: Any = dict.fromkeys(layers).items()
    if calibration is not None:
        work = calibrate.moments(model, layers, calibrate.batches_of(calibration, tokenizer, model))
    replacements: dict[nn.Module, nn.Module] = {}
    unreached = []
    with contextlib.closing(work) if calibration is not None else contextlib.nullcontext():
        for name, moments in tqdm(work, "Quantizing", len(layers), unit="layer", disable=not progress):
            replacements[layers[name]] = replacing.quantized(layers[name], name, config, backend, moments)
            unreached += [] if calibration is None else calibrate.unreached(name, layers[name], moments)
    calibrate.warn_of(unreached)
    replacing.swap(model, replacements)
    for head in replacing.own_heads(model):
        head.register_load_state_dict_pre_hook(replacing.read_quantized_head)
    if outer := [m for m in model.modules() if isinstance(m, PreTrainedModel)]:
        BOF4Quantizer(config, pre_quantized=False).adopt(outer[0], is_repeatable=calibration is None)
    return model
