"""Compiles the Triton kernels through their real launchers, with no GPU, and prints what each needs.

Usage: python tests/compile_kernels.py ARCH DTYPE:HEAD_SIZE[:FLAG...] ...
Flags: capped; quoka, and with it paper, padded or paged, and last of all mha, mqa, least or most;
bof4, for which the size is the block's, and with it odd.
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
        "prefetches": kernel.asm["ptx"].count("cp.async.cg"),
    }


def launch_filtered(dtype, dim, flags):
    from centrifuge.kernels.filtered import _attention, _rows
    from centrifuge.kernels.head import _logits

    q, k = (torch.zeros(4096, heads, dim, dtype=dtype) for heads in (32, 4))
    spans, softcap = torch.zeros(4, 4096, dtype=torch.int32), 30.0 if "capped" in flags else None
    out, lse = _attention.forward(q, k, k, spans, 0.1, softcap)
    _attention.backward(q, q, k, k, out, lse, spans, 0.1, softcap)
    _rows.gather(q[None], torch.arange(100))
    z, targets = q.flatten(1), torch.zeros(4096, dtype=torch.int64)
    _logits.gradient(z, targets, *_logits.statistics(z, targets, 0.5, softcap)[:2], 0.5, softcap)


def launch_quoka(dtype, dim, flags):
    from centrifuge.kernels.quoka import _launch
    from centrifuge.ops import _quoka_plan
    from centrifuge.reference._quoka import Softmax

    heads, options = {"mha": (8, 8), "mqa": (28, 1)}.get(flags[-1], (32, 8)), (1024, 128, 16)
    q, k = (torch.zeros(1, count, 4096, dim, dtype=dtype) for count in heads)
    options = {"least": (1, 1, 1), "most": (0.5, 1024, 128)}.get(flags[-1], options)
    rule = _quoka_plan.make_rule(*options, None, None, None, "paper" if "paper" in flags else "pooled")
    plan = _quoka_plan.plan_batch(rule, q, 4096, torch.ones(1, 4096).bool() if "padded" in flags else None, 0)
    if "paged" in flags:
        starts = torch.tensor([0, 4096])
        plan = _quoka_plan.plan_paged(rule, 4096, starts, starts[1:], None, torch.zeros(1, 256), 16, 4096)
    softmax = Softmax(0.1, 30.0, torch.zeros(heads[0])) if "capped" in flags else Softmax(0.1)
    _launch.attention(q, k, k, q, plan, softmax)


def launch_bof4(dtype, block, flags):
    from centrifuge.kernels.bof4 import _launch
    from centrifuge.ops import _bof4_format
    from centrifuge.ops._bof4_recipe import Recipe
    from centrifuge.reference._bof4 import Packed

    weight = torch.zeros(64, 1001 if "odd" in flags else 4096, dtype=dtype)
    shapes = zip(_bof4_format.shapes(*weight.shape, block, 5), _bof4_format.DTYPES, strict=True)
    packed = Packed(*(torch.zeros(shape, dtype=kind) for shape, kind in shapes))
    for count in (1, 8, 40):
        _launch.linear(weight[:count], packed, weight[0] if "odd" in flags else None)
    _launch.dequantize(packed, weight)
    method = Recipe(block_size=block, metric="mae" if "odd" in flags else "mse").method()
    _launch.quantize(weight, weight[0].float(), method, (packed.codes, packed.scales, weight.bool()))


def main(arch, *variants):
    triton.runtime.driver.set_active(Driver(int(arch)))
    compiled, run = [], triton.JITFunction.run
    triton.JITFunction.run = lambda *args, **kwargs: compiled.append(run(*args, **kwargs | {"warmup": True}))
    for variant in variants:
        dtype, dim, *flags = variant.split(":")
        launch = launch_quoka if "quoka" in flags else launch_bof4 if "bof4" in flags else launch_filtered
        launch(getattr(torch, dtype), int(dim), flags)
        while compiled:
            print(json.dumps({"variant": variant, **describe(compiled.pop(0))}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
