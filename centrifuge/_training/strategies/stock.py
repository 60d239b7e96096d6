"""The strategy for a pass that cannot be packed: the model runs as it is."""

from typing import Any

from centrifuge._training.layers.unit import Code, Unit
from centrifuge._training.packing.request import Request
from centrifuge._training.strategies.strategy import Strategy


class Stock(Strategy):
    def forward(self, backbone: Code, request: Request) -> Any:
        return backbone(*request.args, **request.stock_kwargs)

    def takes(self, unit: Unit) -> bool:
        return False
