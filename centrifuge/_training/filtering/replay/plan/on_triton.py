"""A fused kernel as Triton source. It waits for memory, so a program takes a tile of rows and columns and no loop."""

import functools
import linecache
from collections.abc import Sequence
from hashlib import sha256
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from centrifuge._training.filtering.replay.plan.kernel import Access, Index, Kernel, Node
from centrifuge.kernels._launcher import Launcher, ceil_div, power_of_2

_TILE, _COLUMNS = 2048, 1024  # elements: 16 bytes of each tensor for each of 256 threads
_VECTOR = 8
_SOURCES = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "sqrt": "tl.sqrt({})",
    "rsqrt": "tl.rsqrt({})",
    "exp": "tl.exp({})",
    "erf": "tl.erf({})",
    "at_most": "{} <= {}",
    "select": "tl.where({}, {}, {})",
}


def _hinted(index: Index) -> str:
    """Says which columns lie side by side. Triton cannot see it through a rotation, and would load them one by one."""
    if len(index.values) % _VECTOR or index.formula == "column":
        return index.formula
    runs = index.values.reshape(-1, _VECTOR)
    whole = (runs == runs[:, :1] // _VECTOR * _VECTOR + range(_VECTOR)).all()
    return (
        f"tl.max_contiguous(tl.multiple_of({index.formula}, [1, {_VECTOR}]), [1, {_VECTOR}])"
        if whole
        else index.formula
    )


def _pointers(access: Access) -> str:
    row = f"(token % period{access.number}).to(tl.int64)" if access.kind == "gathered" else "row"
    parts = [f"{row} * {access.row_stride}"] if access.row_stride else []
    parts += [f"{access.outer.name}.to(tl.int64) * n"] if access.outer.values.any() else []
    return f"{access.kind}{access.number} + ({' + '.join([*parts, access.inner.name])})"


def _source_of(node: Node, width: int) -> str:
    operands = [f"x{number}" for number in node.operands]
    match node.op, node.detail:
        case "constant", value:
            return f"tl.full([], {value}, tl.float32)"
        case "load", access:
            return f"tl.load({_pointers(access)}, mask=inside, other=0).to(tl.float32)"
        case "store", access:
            return f"tl.store({_pointers(access)}, {operands[0]}, mask=real & inside)"
        case "within", (Index() as index, start, stop):
            return f"({index.name} >= {start}) & ({index.name} < {stop})"
        case "round", dtype:
            return f"{operands[0]}.to({str(dtype).replace('torch', 'tl')}).to(tl.float32)"
        case "sum", size:
            terms = f"tl.where(inside, {operands[0]}, tl.zeros([ROWS, COLUMNS], tl.float32))"
            if size == width:
                return f"tl.sum({terms}, 1, keep_dims=True)"
            runs = f"[ROWS, COLUMNS // {size}, {size}]"
            sums = f"tl.sum(tl.reshape({terms}, {runs}), 2, keep_dims=True)"
            return f"tl.reshape(tl.broadcast_to({sums}, {runs}), [ROWS, COLUMNS])"
    return _SOURCES[node.op].format(*operands)


@functools.cache
def _launcher(source: str, warps: int) -> Launcher:
    name = f"centrifuge-fused-{sha256(source.encode()).hexdigest()[:16]}.py"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name  # Triton reads it back
    scope: dict[str, Any] = {"triton": triton, "tl": tl, "__name__": __name__}
    exec(compile(source, name, "exec"), scope)
    return Launcher(scope["fused_rows"], num_warps=warps)


class OnTriton:
    def __init__(self, kernel: Kernel) -> None:
        widest_sum = max((node.detail for node in kernel.nodes.values() if node.op == "sum"), default=1)
        columns = min(power_of_2(kernel.width), power_of_2(widest_sum, _COLUMNS))
        self._rows, self._across = max(1, _TILE // max(columns, 16)), ceil_div(kernel.width, columns)
        counts = {"result": len(kernel.results), "stored": len(kernel.loads), "gathered": len(kernel.gathers)}
        pointers = [f"{kind}{i}" for kind, count in counts.items() for i in range(count)]
        numbers = ["n", *(f"period{i}" for i in range(len(kernel.gathers)))]
        lines = [
            f"@triton.jit(do_not_specialize={numbers})\ndef fused_rows({', '.join([*pointers, 'index', *numbers])}):",
            f"ROWS: tl.constexpr = {self._rows}",
            f"COLUMNS: tl.constexpr = {columns}",
            f"wanted = (tl.program_id(0) // {self._across}).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]",
            f"column = tl.program_id(0) % {self._across} * COLUMNS + tl.arange(0, COLUMNS)[None, :]",
            f"row, real, inside = tl.minimum(wanted, n - 1), wanted < n, column < {kernel.width}",
            *(["token = tl.load(index + row).to(tl.int32)"] if kernel.gathers else []),
            *(f"{index.name} = {_hinted(index)}" for index in kernel.indices),
        ]
        for number, node in sorted(kernel.nodes.items(), key=lambda item: item[1].op == "store"):  # loads go first
            lines.append(f"x{number} = " * (node.op != "store") + _source_of(node, kernel.width))
        self.source = "\n    ".join(lines) + "\n"
        self._launch = _launcher(self.source, min(32, max(4, self._rows * columns // 256)))

    def __call__(self, n: int, index: Tensor, tensors: Sequence[Tensor], *periods: int) -> None:
        self._launch(ceil_div(n, self._rows) * self._across, (*tensors, index), n, *periods)
