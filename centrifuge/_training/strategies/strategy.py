"""What every strategy does, and the base of what wraps one."""

from typing import Any

from centrifuge._training.layers.unit import Code, Unit
from centrifuge._training.packing.request import Request
from centrifuge._training.strategies import batch_calls, packed_calls
from centrifuge._training.strategies.batch_calls import BatchCall
from centrifuge._training.strategies.context import Call, Context
from centrifuge._training.strategies.packed_calls import PackedCall

Prepared = PackedCall | BatchCall


class Strategy:
    """Runs one pass. The driver calls `forward` once.

    For each call of a module that the strategy `takes`, the driver then calls `prepare`, `run` and `finish`.
    """

    def __init__(self, context: Context) -> None:
        self.context = context

    def forward(self, backbone: Code, request: Request) -> Any:
        """Calls the backbone's own code, and returns its output."""
        with self.context.our_attention():
            return backbone(*request.args, **request.kwargs)

    def takes(self, unit: Unit) -> bool:
        """Whether this module's calls go through the three methods below. Any other runs as it is."""
        raise NotImplementedError

    def prepare(self, call: Call) -> Prepared | None:
        """Picks the rows on which this call runs. None lets it run as it is."""
        raise NotImplementedError

    def run(self, prepared: Prepared) -> Any:
        """Runs the module's code, and returns its result on the rows that were picked."""
        if isinstance(prepared, PackedCall):
            return packed_calls.run(self.context, prepared)
        return batch_calls.run(self.context, prepared)

    def finish(self, prepared: Prepared, result: Any) -> Any:
        """The result in the shape that the model expects."""
        if isinstance(prepared, PackedCall):
            return packed_calls.finish(self.context, prepared, result)
        return batch_calls.finish(self.context, prepared, result)


class Wrapping(Strategy):
    """Adds to another strategy, which does not know of it. Whatever a subclass leaves alone goes to that one."""

    def __init__(self, inner: Strategy) -> None:
        super().__init__(inner.context)
        self.inner = inner

    def forward(self, backbone: Code, request: Request) -> Any:
        return self.inner.forward(backbone, request)

    def takes(self, unit: Unit) -> bool:
        return self.inner.takes(unit)

    def prepare(self, call: Call) -> Prepared | None:
        return self.inner.prepare(call)

    def run(self, prepared: Prepared) -> Any:
        return self.inner.run(prepared)

    def finish(self, prepared: Prepared, result: Any) -> Any:
        return self.inner.finish(prepared, result)
