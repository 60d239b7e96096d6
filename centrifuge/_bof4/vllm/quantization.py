"""The `bof4` quantization method, as vLLM's registry knows it."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Sequence
from typing import Any

import torch
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from centrifuge._bof4 import storage

# What `BOF4Config()` leaves dense: routers, and the encoders of images and sound with their projections.
_KEPT_DENSE = re.compile(r"\.(gate|router)$|vis(ion|ual)|audio|speech|projector|connector")


class BOF4Quantization(QuantizationConfig):
    """Each stored layer describes itself, so this needs few options. vLLM builds it bare for a dense checkpoint."""

    def __init__(self, stored: bool = False, dense: Sequence[str] = ()) -> None:
        super().__init__()
        self.stored, self.dense = stored, dense  # the second names the modules whose experts are not quantized

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> BOF4Quantization:
        storage.check_version(config.get("format_version", storage.VERSION), "quantization_config")
        if config.get("compute_dtype"):
            raise NotImplementedError("vLLM computes in its --dtype; take compute_dtype out of config.json.")
        return cls(True, ["*"] if config.get("format_version") == 1 else config.get("skip", ()))

    def get_name(self) -> str:
        return "bof4"

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        """Embeddings, heads and attention get vLLM's unquantized methods."""
        from vllm.model_executor.layers.fused_moe import RoutedExperts
        from vllm.model_executor.layers.linear import LinearBase

        from centrifuge._bof4.vllm.linear import BOF4LinearMethod

        if isinstance(layer, RoutedExperts):
            from centrifuge._bof4.vllm.experts import BOF4ExpertsMethod

            names = prefix, re.sub(r"\w+\.(\d+)\.\w+\.experts.*", r"layers.\1.mlp.experts", prefix)
            is_dense = any(fnmatch.fnmatchcase(f".{name}.", f"*.{x}.*") for x in self.dense for name in names)
            return None if is_dense else BOF4ExpertsMethod(layer.moe_config, not self.stored)
        quantizes = not (self.stored or _KEPT_DENSE.search(prefix))
        return BOF4LinearMethod(quantizes) if isinstance(layer, LinearBase) else None
