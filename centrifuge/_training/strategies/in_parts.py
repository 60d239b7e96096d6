"""The strategy for a model in which some layers must see the batch, as a convolution or a recurrence must.

Such a layer's own code runs on `[batch, seq]`, and the modules inside it on the packed rows. Other layers run whole.
"""

from centrifuge._training.layers.unit import Unit
from centrifuge._training.strategies import batch_calls, packed_calls
from centrifuge._training.strategies.context import Call
from centrifuge._training.strategies.strategy import Prepared, Strategy


class InParts(Strategy):
    def takes(self, unit: Unit) -> bool:
        return unit in self.context.layers or unit in self.context.facts.packable

    def prepare(self, call: Call) -> Prepared | None:
        context = self.context
        unit = call.unit
        if unit in context.survey.structure.final_norms:
            return packed_calls.prepare_final_norm(context, call)
        if unit not in context.layers:
            return packed_calls.prepare_part(context, call)
        if unit in context.facts.layers and unit not in context.facts.packable:
            return batch_calls.prepare(context, call)
        return packed_calls.prepare(context, call) or batch_calls.prepare_unforeseen(context, call)
