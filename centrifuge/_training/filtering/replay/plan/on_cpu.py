"""A fused kernel as instructions for csrc/training/fused.cpp, which needs no compiler for each."""

import ctypes
from array import array
from collections.abc import Sequence

import numpy
import torch
from torch import Tensor

from centrifuge._runtime import native
from centrifuge._training.filtering.replay.plan.kernel import Access, Kernel, Node

_CODES = "load store constant within add sub mul div sqrt rsqrt exp erf at_most select round sum".split()  # noqa: SIM905
_DTYPES = *native.DTYPES, torch.bool


class _Instruction(ctypes.Structure):
    _fields_ = (
        ("code", ctypes.c_int64),
        ("registers", ctypes.c_int64 * 2 * 4),
        *((name, ctypes.c_int64) for name in ("dtype", "size", "pointer", "period", "row_stride")),
        ("table", ctypes.c_void_p),
        ("constant", ctypes.c_double),
    )


_Fused = native.structure("width registers count", pointers="list")


def _runs(access: Access) -> tuple[int, numpy.ndarray]:
    """The most columns that always lie side by side, and where each such run starts."""
    inner, outer = access.inner.values, access.outer.values
    breaks = numpy.flatnonzero((numpy.diff(inner) != 1) | (numpy.diff(outer) != 0)) + 1
    size = int(numpy.gcd.reduce([len(inner), *breaks]))
    return size, numpy.stack((inner[::size], outer[::size]), 1)


def _varies(node: Node, width: int, varying: set[int]) -> bool:
    """Whether its value depends on the column."""
    if node.op == "load":
        return bool(numpy.ptp(node.detail.inner.values) or numpy.ptp(node.detail.outer.values))
    if node.op == "sum":
        return bool(node.detail < width)
    return node.op == "within" or not varying.isdisjoint(node.operands)


class OnCPU:
    def __init__(self, kernel: Kernel) -> None:
        self._tables: list[numpy.ndarray] = []
        last_use = {operand: number for number, node in kernel.nodes.items() for operand in node.operands}
        held: dict[int, int] = {}  # each node's register
        varying, instructions, most = set[int](), [], 0
        for number, node in kernel.nodes.items():
            held[number] = min(set(range(len(held) + 1)) - set(held.values()))
            most = max(most, held[number] + 1)
            varying |= {number} if _varies(node, kernel.width, varying) else set()
            registers = tuple((held[each], -(each in varying)) for each in (number, *node.operands))
            instructions.append(_Instruction(_CODES.index(node.op), registers, **self._details(node, kernel)))
            held = {each: register for each, register in held.items() if last_use.get(each, each) > number}
        self._list = (_Instruction * len(instructions))(*instructions)
        self._kernel = ctypes.byref(_Fused(kernel.width, most, len(instructions), ctypes.addressof(self._list)))

    def _table(self, values: numpy.ndarray) -> int:
        self._tables.append(numpy.ascontiguousarray(values, numpy.int64))
        return self._tables[-1].ctypes.data

    def _details(self, node: Node, kernel: Kernel) -> dict[str, float]:
        match node.op, node.detail:
            case "load" | "store", access:
                first = {
                    "result": 0,
                    "stored": len(kernel.results),
                }
                first["gathered"] = first["stored"] + len(kernel.loads)
                (size, starts), pointer = _runs(access), first[access.kind] + access.number
                period = pointer + len(kernel.gathers) if access.kind == "gathered" else -1
                where = {"pointer": pointer, "period": period, "row_stride": access.row_stride}
                return where | {"dtype": _DTYPES.index(access.dtype), "size": size, "table": self._table(starts)}
            case "constant", value:
                return {"constant": value}
            case "within", (index, start, stop):
                return {"table": self._table((index.values >= start) & (index.values < stop))}
            case "round", dtype:
                return {"dtype": _DTYPES.index(dtype)}
            case "sum", size:
                return {"size": size}
        return {}

    def __call__(self, n: int, index: Tensor, tensors: Sequence[Tensor], *periods: int) -> None:
        launch = array("q", [n, index.data_ptr(), *map(Tensor.data_ptr, tensors), *periods]).tobytes()
        if native.library().centrifuge_fused_rows(self._kernel, launch, native.best_isa(), torch.get_num_threads()):
            raise MemoryError("no memory is left for a fused kernel's registers")
