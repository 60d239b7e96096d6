"""Turns a program into one Python function, with a line for each launch and no autograd."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from centrifuge._runtime import native
from centrifuge._training.filtering.replay.plan.fuse import fuse
from centrifuge._training.filtering.replay.plan.kernel import Kernel
from centrifuge._training.filtering.replay.plan.on_cpu import OnCPU
from centrifuge._training.filtering.replay.plan.program import Given, Op, PerRow, Program, View, operands, source_of

_QUICKER: dict[Any, Any] = {torch.ops.aten.mm.default: torch.mm, torch.ops.aten.sum.dim_IntList: torch.sum}  # to call


def _laid_out(x: Tensor, stride: tuple[int, ...]) -> Tensor:
    return x.new_empty_strided(x.shape, stride).copy_(x)


def _fused_on(backend: str) -> Callable[[Kernel], Any] | None:
    if backend == "triton":
        from centrifuge._training.filtering.replay.plan.on_triton import OnTriton

        return OnTriton
    return OnCPU if backend == "cpu" and not isinstance(native.load(), str) else None


class Plan:
    """`run(arguments)` gives the program's outputs. Its small ops are fused, except on the reference back end."""

    def __init__(self, program: Program, backend: str) -> None:
        make = _fused_on(backend)
        self.program, self._homes = program, program.homes()
        self.steps: Sequence[Op | Kernel] = program.ops if make is None else fuse(program)
        self._scope: dict[str, Any] = {"laid_out": _laid_out, "empty": torch.empty_strided}
        self._lines = ["n = given[0].count", *(f"b{x.buffer} = given[{x.buffer}]" for x in program.inputs)]
        self._checked: set[int] = set()
        last_use = {buffer: i for i, step in enumerate(self.steps) for buffer in self._buffers(step)}
        for x in program.outputs:
            last_use.pop(x.buffer, None)
        for i, step in enumerate(self.steps):
            lines = self._launch(step, make) if isinstance(step, Kernel) else [self._call(step)]
            self._lines += lines
            self._lines += [f"del b{buffer}" for buffer, last in last_use.items() if last == i]
        # Autograd takes a gradient's memory for `.grad`, so no two may share theirs.
        seen = [*(x.buffer for x in program.inputs), *(x.buffer for x in program.outputs)]
        outputs = [self._source(x) + ".clone()" * (seen.count(x.buffer) > 1) for x in program.outputs]
        self.source = "\n    ".join(["def run(given):", *self._lines, f"return [{', '.join(outputs)}]"])
        exec(compile(self.source, "<centrifuge plan>", "exec"), self._scope)
        self.run: Callable[[Sequence[Any]], list[Tensor]] = self._scope["run"]

    def _buffers(self, step: Op | Kernel) -> list[int]:
        read = step.loads if isinstance(step, Kernel) else [x.buffer for x in operands(step)]
        return [*read, *(x.buffer for x in step.results if x)]

    def _by_address(self, buffer: int) -> str:
        """Addresses hold for the strides that the trace saw. An op or an offloading hook is free to give others."""
        if buffer not in self._checked:
            self._checked.add(buffer)
            stride = self._source(self._homes[buffer].stride)
            self._lines.append(f"if b{buffer}.stride() != {stride}: b{buffer} = laid_out(b{buffer}, {stride})")
        return f"b{buffer}"

    def _source(self, x: Any) -> str:
        if isinstance(x, View):
            if x == self._homes[x.buffer]:
                return f"b{x.buffer}"
            name = self._by_address(x.buffer)
            offset = f", {name}.storage_offset() + {source_of(x.offset)}" if x.offset else ""
            return f"{name}.as_strided({self._source(x.shape)}, {self._source(x.stride)}{offset})"
        if isinstance(x, Given):
            return f"given[{x.place}]"
        if isinstance(x, tuple):
            return f"({''.join(f'{self._source(item)}, ' for item in x)})"
        if isinstance(x, PerRow) or type(x) is int:
            return source_of(x)
        name = f"{getattr(x, '__name__', 'constant').replace('.', '_')}_{len(self._scope)}"
        self._scope[name] = x
        return name

    def _call(self, op: Op) -> str:
        arguments = [*map(self._source, op.args), *(f"{name}={self._source(x)}" for name, x in op.kwargs.items())]
        targets = ", ".join(f"b{x.buffer}" if x else "_" for x in op.results) + "," * op.unpacks
        return f"{targets} = {self._source(_QUICKER.get(op.func, op.func))}({', '.join(arguments)})"

    def _launch(self, kernel: Kernel, make: Any) -> list[str]:
        lines = []
        for x in kernel.results:
            shape, stride, dtype, device = map(self._source, (x.shape, x.stride, x.dtype, x.device))
            lines.append(f"b{x.buffer} = empty({shape}, {stride}, dtype={dtype}, device={device})")
            self._checked.add(x.buffer)
        tensors = [*(f"b{x.buffer}" for x in kernel.results), *map(self._by_address, kernel.loads)]
        tensors += [f"given[{i}].contiguous()" for i in kernel.gathers]
        periods = "".join(f", given[{i}].shape[:2].numel()" for i in kernel.gathers)
        return [*lines, f"{self._source(make(kernel))}(n, given[0].index, ({', '.join(tensors)},){periods})"]
