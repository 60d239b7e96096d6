"""Which kind of patch a model takes."""

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from centrifuge._runtime import private
from centrifuge._runtime.private import takes_our_attention
from centrifuge._training.layers.survey import LayerClasses
from centrifuge._training.model.causal_lm import CausalLMPatch
from centrifuge._training.model.classifier import ClassifierPatch, is_classifier
from centrifuge._training.model.decoder import DecoderPatch, is_bare_decoder
from centrifuge._training.model.plain import PlainPatch
from centrifuge._training.model.state import Patch
from centrifuge._training.settings import Settings


def new_patch(model: nn.Module, settings: Settings, layers: LayerClasses | None) -> Patch:
    """Makes a patch on the model itself, inside any wrapper such as PEFT's, DDP or `torch.compile`."""
    inner = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
    if inner is not None and (layers in (None, GradientCheckpointingLayer) or takes_our_attention(inner)):
        if is_bare_decoder(inner):
            return DecoderPatch(inner, settings, layers)
        return (ClassifierPatch if is_classifier(inner) else CausalLMPatch)(inner, settings, layers)
    if layers is None:
        raise TypeError(
            f"Expected a transformers causal language model; got {type(model).__name__}. For your own model, "
            "name its layers' class, as in patch(model, layers=Block), or use centrifuge.nn and centrifuge.ops."
        )
    while isinstance(model, DistributedDataParallel) or private.is_compiled_wrapper(model):
        model = next(model.children())
    return PlainPatch(inner or model, settings, layers)
