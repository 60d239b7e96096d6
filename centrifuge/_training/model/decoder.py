"""The patch of a decoder with no head, as `AutoModel` gives it and sentence-transformers trains it."""

from typing import Any

from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, PreTrainedModel

from centrifuge._training.model.headless import HeadlessPatch


def is_bare_decoder(model: PreTrainedModel) -> bool:
    """BERT has a causal language model too, but is a decoder only if its config says so."""
    config = model.config
    generates = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    is_decoder = generates and not config.is_encoder_decoder and vars(config).get("is_decoder", True)
    return bool(is_decoder) and model.base_model is model and not model.can_generate()


class DecoderPatch(HeadlessPatch):
    """The model is its own backbone. No labels say which padding a loss reads, so only `compact=True` skips that."""

    def _before(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        return None

    def _after(self, _: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        return None

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any], compiler: Any) -> Any:
        output = super().run(args, kwargs, compiler)
        self.latest.packer = None  # it is for a head
        return output
