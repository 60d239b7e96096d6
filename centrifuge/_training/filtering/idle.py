"""Rows that can get no gradient, as those of a group with no advantage, need no backward.

A filtered step that drops nothing finds them, and has the stock gradient. It takes more of the host's time than an
exact one, and refuses more. So it is used only where enough rows are idle, and nothing is in its way.
"""

from centrifuge._training.layers import checkpoints, parallelism
from centrifuge._training.layers.survey import Survey
from centrifuge._training.packing.inputs import first_not_by_token
from centrifuge._training.packing.request import Request
from centrifuge._training.probe.facts import Facts
from centrifuge._training.provenance import first_unknown, first_with_unknown_hook
from centrifuge._training.settings import Settings


def obstacle(facts: Facts, survey: Survey, request: Request, settings: Settings) -> str | None:
    structure = survey.structure
    modules = structure.modules
    if parallelism.gathers_at_each_call(modules) or parallelism.is_flattened_model(modules[0]):
        return "ZeRO-3 and FSDP1 need a layer's own backward. Use FSDP2"
    if facts.refusal is not None or facts.filter_error is not None or not facts.layers_form_a_chain:
        return "some layers need the whole batch, as a hybrid's do"
    if request.shape is None or first_not_by_token(request, request.shape[1]) is not None:
        return "the batch has images"
    if survey.compiled:
        return "the layers are compiled"
    if survey.hooked or first_unknown(modules) is not None or first_with_unknown_hook(modules) is not None:
        return "the model has hooks or code of its own"
    if facts.uses_fp8 or any(each.behaviour.communicates for each in facts.packable.values()):
        return "the layers use fp8 or tensor parallelism"
    if settings.check_recomputation or not checkpoints.are_pytorchs(unit.module for unit in structure.layers):
        return "the layers' checkpoints are checked, or are not PyTorch's"
    return None
