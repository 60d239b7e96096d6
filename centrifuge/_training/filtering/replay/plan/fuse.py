"""Chooses which of a program's small ops share a kernel.

An op that works within each row is not run by itself. Its result is computed inside the kernel of whatever needs it,
and only what a GEMM, attention or the caller takes is written to memory.
"""

from centrifuge._training.filtering.replay.plan.kernel import Kernel, Unfusable, is_fusable, width
from centrifuge._training.filtering.replay.plan.program import Op, Program, operands

_MOST_RESULTS = 4  # of one kernel, for its registers' sake


def _schedule(program: Program, lazy: dict[int, Op]) -> list[Op | Kernel]:
    """`lazy` has the op behind each buffer that is computed where it is needed."""
    homes, steps = program.homes(), list[Op | Kernel]()
    eager = [op for op in program.ops if not any(x and x.buffer in lazy for x in op.results)]
    wanted = list(dict.fromkeys(x.buffer for x in operands((eager, program.outputs)) if x.buffer in lazy))
    lazy, stored = dict(lazy), {x.buffer for x in program.inputs}

    def sources(buffer: int) -> set[int]:
        found, pending = set(), [buffer]
        while pending:
            if (each := pending.pop()) not in found:
                found.add(each)
                pending += [x.buffer for x in operands(lazy.get(each))]
        return found

    def store(buffer: int) -> None:
        """Stores the buffer, and with it other results that read the same values and can be had by now."""
        if buffer not in lazy:
            return
        group, read = [buffer], sources(buffer)
        for other in wanted:
            if other in lazy and other != buffer and width(homes[other]) == width(homes[buffer]):
                needs = sources(other)
                if needs & read and needs <= stored | lazy.keys() and len(group) < _MOST_RESULTS:
                    group.append(other)
        steps.append(Kernel([homes[each] for each in group], lazy, homes))
        for each in group:
            del lazy[each]
            stored.add(each)

    for op in eager:
        for x in operands(op):
            store(x.buffer)
        steps.append(op)
        stored.update(x.buffer for x in op.results if x)
    for x in program.outputs:
        store(x.buffer)
    return steps


def fuse(program: Program) -> list[Op | Kernel]:
    lazy = {op.results[0].buffer: op for op in program.ops if op.results[0] and is_fusable(op)}
    while True:
        try:
            return _schedule(program, lazy)
        except Unfusable as op:
            del lazy[op.buffer]
