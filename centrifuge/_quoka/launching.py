"""Launches the kernels of a back end that has been chosen."""

from torch import Tensor

from centrifuge._quoka import on_cpu
from centrifuge._quoka.planning import Plan
from centrifuge._quoka.reference import Softmax


def launch(backend: str, q: Tensor, k: Tensor, v: Tensor, out: Tensor, plan: Plan, softmax: Softmax) -> None:
    if backend == "cpu":
        on_cpu.attention(q, k, v, out, plan, softmax)
    else:
        from centrifuge.kernels.quoka import _launch

        _launch.attention(q, k, v, out, plan, softmax)


def index_keys(backend: str, k: Tensor, rows: Tensor, spans: Tensor, plan: Plan) -> None:
    """`spans` [sequences, 2] has the first page to index and the end."""
    if backend == "cpu":
        on_cpu.index_keys(k, rows, spans, plan)
    else:
        from centrifuge.kernels.quoka import _launch

        _launch.index_keys(k, rows, spans, plan)
