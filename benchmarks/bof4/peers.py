"""Other libraries' 4-bit weights, each by its own quantizer. They put the rounded weights into a dense model."""

import importlib.util
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from centrifuge.cli._bench.harness import llama_cpp

GROUP = 64
Rounded = Callable[[str, Tensor], Tensor]


def _hqq(_: Any) -> Rounded:
    from hqq.core.quantize import Quantizer

    def rounded(_: str, weight: Tensor) -> Tensor:
        codes, meta = Quantizer.quantize(weight, 4, group_size=GROUP, axis=1, device=str(weight.device), bitpack=False)
        return Quantizer.dequantize(codes, meta | {"compute_dtype": torch.float32})

    return rounded


def _torchao(_: Any) -> Rounded:
    from torchao.quantization import utils

    def rounded(_: str, weight: Tensor) -> Tensor:
        codes, scales = utils.groupwise_affine_quantize_tensor(weight.bfloat16(), 4, GROUP)
        return utils.groupwise_affine_dequantize_tensor(codes, scales, 4, GROUP)

    return rounded


def _llama_cpp(model: Any) -> Rounded:
    import gguf

    with tempfile.TemporaryDirectory() as folder:
        stored = gguf.GGUFReader(llama_cpp.quantized(model, Path(folder), "--pure")).tensors
        found = {x.name: torch.tensor(gguf.dequantize(x.data, x.tensor_type)) for x in stored}
    names = llama_cpp.tensor_names(model.config.num_hidden_layers)
    return lambda name, _: found[f"{names.get_name(name)}.weight"]


# Each has 4.5 bits: two 16-bit numbers for 64 weights, or one for 32.
BITS, PEERS = 4.5, {"HQQ": _hqq, "torchao int4": _torchao, "llama.cpp IQ4_NL": _llama_cpp}


def missing(peer: str) -> str | None:
    package = peer.split()[0].lower()
    if package == "llama.cpp":
        return llama_cpp.missing()
    return None if importlib.util.find_spec(package) else f"it needs the {package} package"


def apply(peer: str, model: Any) -> float:
    """To the layers that BOF4 quantizes. Returns the squared error over the squared weights."""
    rounded, error, size = PEERS[peer](model), 0.0, 0.0
    for name, layer in model.model.named_modules(prefix="model"):
        if isinstance(layer, nn.Linear):
            weight = rounded(name, layer.weight.data).to(layer.weight)
            error, size = (
                error + float((weight - layer.weight).square().sum()),
                size + float(layer.weight.square().sum()),
            )
            layer.weight.data = weight
    return error / size
