"""What in a model, or in the way that it is called, keeps every batch from being cut."""

from centrifuge._runtime.private import modules_of
from centrifuge._training.choose import Wishes
from centrifuge._training.cuts import calls
from centrifuge._training.layers import checkpoints, parallelism
from centrifuge._training.layers.noise import noise_settings
from centrifuge._training.layers.survey import Structure, Survey
from centrifuge._training.layers.unit import first_with_running_statistics
from centrifuge._training.packing import hooks
from centrifuge._training.packing.arguments import tensors_in
from centrifuge._training.packing.request import Request
from centrifuge._training.prefixes import media
from centrifuge._training.probe.facts import Facts
from centrifuge._training.provenance import first_unknown
from centrifuge._training.settings import Settings


def in_the_call(request: Request, settings: Settings, wishes: Wishes) -> str | None:
    ids = tensors_in((request.args[:1], request.kwargs.get("input_ids")))
    if not ids or ids[0].dim() != 2 or ids[0].is_floating_point():
        return "the model is given embeddings, and no input_ids. Pass input_ids"
    if wishes.filters:
        return "a filtered backward cannot go through the model's own cache. Leave drop at 0 for a hybrid or for images"
    if settings.check_recomputation:
        return "check_recomputation needs one call of each layer. Turn it off to share"
    if request.returns_hidden_states:
        return "output_hidden_states needs every layer's output for the whole batch. Leave it out"
    if request.kwargs.get("return_dict") is False:
        return "the model is called with return_dict=False. Leave that out"
    if media.among(request.kwargs) and not request.has_frozen_encoder and parallelism.is_under_deepspeed():
        return "DeepSpeed needs the tower's gradient in each micro-batch. Freeze the vision tower, or use FSDP2"
    return None


def _in_the_checkpoints(structure: Structure) -> str | None:
    if all(map(checkpoints.is_pytorchs, calls.checkpoint_functions(structure).values())):
        return None
    return "the layers' checkpoint function is not PyTorch's. Use transformers' own activation checkpointing"


def _outside_the_layers(structure: Structure) -> str | None:
    """The probe has not tried this code on other rows, so it must be a library's."""
    in_layers = {module for unit in structure.layers for module in modules_of(unit.chain[0])}
    outside = [module for module in structure.modules if module not in in_layers]
    if (module := first_unknown(outside)) is not None:
        return f"{type(module).__name__}.forward may depend on the other sequences"
    if (module := first_with_running_statistics(outside)) is not None:
        return f"a {type(module).__name__} keeps running statistics"
    if structure.decoder.training and noise_settings([structure.decoder, *structure.outside]):
        return "dropout or noise changes the embeddings. Turn off the embeddings' dropout and NEFTune"
    return None


def in_the_padding(request: Request, facts: Facts) -> str | None:
    """A cut changes how many sequences a call has."""
    if not facts.masks_only_in_a_batch:
        return None
    if any(not bool(mask[..., 0].all()) for mask in tensors_in(request.kwargs.get("attention_mask"))):
        return "this model masks left padding only in a batch of several. Pad on the right, or upgrade transformers"
    return None


def in_the_model(facts: Facts, survey: Survey) -> str | None:
    structure = survey.structure
    if facts.refusal is not None:
        return "this pass runs without Centrifuge"
    if (module := hooks.hooked_among(structure.modules[1:])) is not None:
        return f"a hook on a {type(module).__name__} must see the batch. Remove the hook while you train"
    if parallelism.gathers_at_each_call(structure.modules) or parallelism.is_flattened_model(structure.modules[0]):
        return "ZeRO-3 and FSDP1 need one call of the model in each pass. Use FSDP2 or ZeRO-2"
    if facts.keeper_of_records is not None:
        return f"{facts.keeper_of_records} keeps a record of its calls"
    if any(each.behaviour.communicates for each in facts.packable.values()):
        return "tensor parallelism splits the model's cache. Use FSDP2 in its place"
    return _in_the_checkpoints(structure) or _outside_the_layers(structure)
