"""The patch of a plain PyTorch model, whose layers call `scaled_dot_product_attention`."""

from typing import Any

from torch import nn

from centrifuge._training.layers.survey import LayerClasses, find_layers
from centrifuge._training.model.state import Patch, take_batch
from centrifuge._training.packing.lazy import materialize
from centrifuge._training.packing.request import Request, shape_of_tokens
from centrifuge._training.settings import Settings


def _check(settings: Settings) -> None:
    if settings.reference is not None:
        raise NotImplementedError("A reference model needs a transformers model; pass reference_loss= to yours.")
    if settings.fused_head:
        raise NotImplementedError("fused_head=True needs a transformers model; leave it out.")


class PlainPatch(Patch):
    def __init__(self, model: nn.Module, settings: Settings, layers: LayerClasses) -> None:
        _check(settings)
        if next(find_layers(model, layers), None) is None:
            raise ValueError(f"{type(model).__name__} has no submodule of {layers}; pass its decoder layers' class.")
        super().__init__(model, backbone=model, decoder=model, config=None, settings=settings, layer_classes=layers)

    def configure(self, settings: Settings) -> None:
        _check(settings)
        super().configure(settings)

    def acts(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if not self.trains:
            take_batch(kwargs)  # the same batches serve for evaluation
        return super().acts(args, kwargs)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any], compiler: Any) -> Any:
        batch = take_batch(kwargs)
        output = self.run_step(batch, Request(args, kwargs, kwargs, shape_of_tokens(args, kwargs)), compiler)
        self.latest.packer = None  # it is for a head of ours
        return materialize(output)
