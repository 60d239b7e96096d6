"""What the patches of a classifier and of a bare decoder have in common: the model has no language model's head."""

from transformers import PreTrainedModel

from centrifuge._training.layers.survey import LayerClasses
from centrifuge._training.model.caching import CachingPatch
from centrifuge._training.settings import Settings


def _check(settings: Settings) -> None:
    if settings.reference is not None or settings.fused_head:
        raise NotImplementedError("reference and fused_head=True need a language model's head; leave them out.")


class HeadlessPatch(CachingPatch):
    """Refuses the settings that need such a head."""

    def __init__(self, model: PreTrainedModel, settings: Settings, layers: LayerClasses | None) -> None:
        _check(settings)
        super().__init__(model, settings, layers)

    def configure(self, settings: Settings) -> None:
        _check(settings)
        super().configure(settings)
