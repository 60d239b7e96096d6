"""The `bof4` quantization method, as vLLM's registry knows it."""

from __future__ import annotations

from typing import Any

import torch
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from centrifuge._bof4 import storage


class BOF4Quantization(QuantizationConfig):
    """Each stored layer describes itself, so this holds no options. vLLM builds it bare for a dense checkpoint."""

    def __init__(self, stored: bool = False) -> None:
        super().__init__()
        self.stored = stored

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> BOF4Quantization:
        storage.check_version(config.get("format_version", storage.VERSION), "quantization_config")
        return cls(stored=True)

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

        from centrifuge._bof4.vllm.linear import WAY_OUT, BOF4LinearMethod

        if isinstance(layer, RoutedExperts):
            raise NotImplementedError(f"bof4 has no method for the fused layers of a mixture of experts. {WAY_OUT}")
        return BOF4LinearMethod(quantizes=not self.stored) if isinstance(layer, LinearBase) else None
