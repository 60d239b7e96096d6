"""Compiles the Triton kernels through their real launchers, with no GPU, and prints what each needs.

Usage: python tests/compile_kernels.py ARCH DTYPE:HEAD_SIZE[:capped] ...
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget


class Driver:
    def __init__(self, arch):
        self.target = GPUTarget("cuda", arch, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return self.target


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    return {
        "kernel": kernel.name,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared": kernel.metadata.shared,
        "wgmma": kernel.asm["ptx"].count("wgmma.mma_async"),
        "mma": kernel.asm["ptx"].count("mma.sync"),
    }


def main(arch, *variants):
    from centrifuge.kernels.filtered import _attention, _rows
    from centrifuge.kernels.head import _logits

    triton.runtime.driver.set_active(Driver(int(arch)))
    compiled, run = [], triton.JITFunction.run
    triton.JITFunction.run = lambda *args, **kwargs: compiled.append(run(*args, **kwargs | {"warmup": True}))
    for variant in variants:
        dtype, dim, *capped = variant.split(":")
        q, k = (torch.zeros(4096, heads, int(dim), dtype=getattr(torch, dtype)) for heads in (32, 4))
        spans, softcap = torch.zeros(4, 4096, dtype=torch.int32), 30.0 if capped else None
        out, lse = _attention.forward(q, k, k, spans, 0.1, softcap)
        _attention.backward(q, q, k, k, out, lse, spans, 0.1, softcap)
        _rows.gather(q[None], torch.arange(100))
        z, targets = q.flatten(1), torch.zeros(4096, dtype=torch.int64)
        _logits.gradient(z, targets, *_logits.statistics(z, targets, 0.5, softcap)[:2], 0.5, softcap)
        while compiled:
            print(json.dumps({"variant": variant, **describe(compiled.pop(0))}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
