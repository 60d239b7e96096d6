"""Compiles Triton kernels where their launchers would run them, and reads what the compiler made. It needs no GPU."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

_INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\d+\s+)?(\S+)([^;]*);", re.MULTILINE)


class AbsentGPU:
    """As much of a Triton driver as compiling takes."""

    def __init__(self, arch: int) -> None:
        self.target = GPUTarget("cuda", arch, 32)

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return self.target


@contextmanager
def compiling_only() -> Iterator[list[Any]]:
    """Inside, a launch compiles its kernel, adds it to the list, and runs nothing."""
    compiled, run = [], triton.JITFunction.run

    def warm_up(*args: Any, **kwargs: Any) -> None:
        if (kernel := run(*args, **kwargs | {"warmup": True})) not in compiled:
            compiled.append(kernel)

    with mock.patch.object(triton.JITFunction, "run", warm_up):
        yield compiled


def sass(binary: Path) -> dict[str, list[tuple[int, str, str]]]:
    """Each function's instructions, as address, name and operands."""
    tools = Path(triton.knobs.nvidia.nvdisasm.path).parent
    command = [triton.knobs.nvidia.cuobjdump.path, "-sass", binary]
    text = subprocess.run(command, capture_output=True, text=True, check=True, env={"PATH": tools}).stdout
    functions = (part.partition("\n") for part in text.split("Function : ")[1:])
    return {name: [(int(at, 16), *rest) for at, *rest in _INSTRUCTION.findall(body)] for name, _, body in functions}


def loops(code: list[tuple[int, str, str]]) -> list[list[str]]:
    """The instructions' names in each loop that holds no other."""
    jumps = [
        (int(to[0], 16), at) for at, name, rest in code if name[:3] == "BRA" and (to := re.findall(r"0x\w+", rest))
    ]
    spans = [(start, end) for start, end in jumps if start < end]
    inner = [(a, b) for a, b in spans if not any(a <= c and d <= b and (a, b) != (c, d) for c, d in spans)]
    return [[name for at, name, _ in code if start <= at <= end] for start, end in inner]


def describe(kernel: Any) -> dict[str, Any]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        Path(cubin.name).write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
        (code,) = sass(Path(cubin.name)).values()
    names = [name for _, name, _ in code]
    loads = [name for name in names if name.startswith("LDG") and name != "LDGDEPBAR"]
    wgmma = [rest for _, name, rest in code if name.startswith("HGMMA")]
    return {
        "kernel": kernel.name,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared": kernel.metadata.shared,
        "warps": kernel.metadata.num_warps,
        "mma": sum(name.startswith("HMMA") for name in names),
        "wgmma": len(wgmma),
        "tcgen05": sum(name.startswith("UTC") and "MMA" in name for name in names),
        "tensor memory": getattr(kernel.metadata, "tmem_size", 0) or 0,  # in columns
        "wgmma waits": sum("gsb0" in rest for rest in wgmma),  # if each has one, they are serialized
        "wide loads": sum(".128" in name for name in loads),
        "2-byte loads": sum(".U16" in name or ".S16" in name for name in loads),
        "prefetches": sum(name.startswith("LDGSTS") for name in loads),
        "longest loop": max(map(len, loops(code)), default=0),
    }
