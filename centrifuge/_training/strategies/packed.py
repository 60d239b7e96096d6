"""The usual strategy: every layer, and the final norm, runs whole on the packed rows."""

from centrifuge._training.layers.unit import Unit
from centrifuge._training.strategies import batch_calls, packed_calls
from centrifuge._training.strategies.context import Call
from centrifuge._training.strategies.strategy import Prepared, Strategy


class Packed(Strategy):
    def takes(self, unit: Unit) -> bool:
        return unit in self.context.layers or unit in self.context.facts.packable

    def prepare(self, call: Call) -> Prepared | None:
        context = self.context
        if call.unit not in context.layers:
            return packed_calls.prepare_final_norm(context, call)
        return packed_calls.prepare(context, call) or batch_calls.prepare_unforeseen(context, call)
