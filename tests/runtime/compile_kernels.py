"""Compiles the Triton kernels through their real launchers, with no GPU, and prints what each is made of.

Usage: python tests/runtime/compile_kernels.py ARCH [NAME ...].
A name may be a prefix, such as `train`; the default is all.
"""

import json
import sys
from functools import partial
from pathlib import Path

import torch
import triton

sys.path.insert(1, str(Path(__file__).parents[2] / "benchmarks"))

from centrifuge._quoka import planning
from centrifuge._quoka.launching import launch
from centrifuge._quoka.options import make_rule
from centrifuge._quoka.reference import Softmax
from centrifuge.cli._bench.gpu import variants
from centrifuge.cli._shared.cases import TINYLLAMA
from gpu import assembly


def training(dim, dtype, softcap=None, precision="ieee"):
    torch.backends.cuda.matmul.fp32_precision = precision
    for forward in (True, False):
        variants.attention((32, 8, dim), forward, dtype, softcap)
    variants.head(TINYLLAMA | {"vocab_size": 32000 if dim in (64, 128) else 50257}, dtype, softcap)
    torch.backends.cuda.matmul.fp32_precision = "ieee"


def padded_prefill(dtype, heads, dim, rule):
    q, k = (torch.empty(1, count, 4096, dim, dtype=dtype, device="meta") for count in heads)
    chosen, real = make_rule(0.5, rule=rule), q[:, 0, :, 0].bool()
    plan = planning.plan_batch(chosen, q, 4096, real, 0, "triton")
    launch("triton", q, k, k, q, plan, Softmax(0.1, 30.0, q[0, :, 0, 0].float()))


def bof4(dtype, columns, block):
    for count in (1, 16, 40):
        variants.product((4096, columns), count, False, dtype, block)
    variants.codes((4096, columns), dtype, block)


VARIANTS = variants.of_the_benchmarks() | {
    "wide: attention": partial(variants.attention, (32, 8, 128)),
    "wide: paged": partial(variants.prefill, (32, 8, 128), "pooled", paged=True),
    "wide: paged, all queries": partial(variants.prefill, (32, 8, 128), "all", paged=True),
    "wide: paged decoding": partial(variants.decode, (32, 8, 128), page=32),
    "tf32": partial(variants.attention, (32, 4, 64), dtype=torch.float32),
    "fast: bf16, 128, capped": partial(training, 128, torch.bfloat16, 30.0),
    "fast: bf16, 64, capped": partial(training, 64, torch.bfloat16, 30.0),
    "fast: fp16, 128": partial(training, 128, torch.float16),
    "fast: BOF4, fp16": partial(bof4, torch.float16, 4096, 128),
    "other: fp32, capped": partial(training, 64, torch.float32, 30.0),
    "other: fp32, 256": partial(training, 256, torch.float32),
    "other: TF32, 128": partial(training, 128, torch.float32, precision="tf32"),
    "other: bf16, 32": partial(training, 32, torch.bfloat16),
    "other: fp16, 80": partial(training, 80, torch.float16),
    "other: bf16, 256, capped": partial(training, 256, torch.bfloat16, 30.0),
    "other: bf16, 512": partial(training, 512, torch.bfloat16),
    "other: QuoKA, 512": partial(padded_prefill, torch.bfloat16, (8, 2), 512, "all"),
    "other: QuoKA, pooled, 512": partial(padded_prefill, torch.bfloat16, (8, 2), 512, "pooled"),
    "other: QuoKA, decoding, 512": partial(variants.decode, (8, 2, 512)),
    "other: QuoKA, MQA": partial(padded_prefill, torch.bfloat16, (28, 1), 256, "pooled"),
    "other: QuoKA, all queries": partial(padded_prefill, torch.bfloat16, (28, 1), 256, "all"),
    "other: QuoKA, all queries in fp32": partial(padded_prefill, torch.float32, (8, 8), 80, "all"),
    "other: QuoKA, MHA": partial(padded_prefill, torch.float32, (8, 8), 80, "paper"),
    "other: BOF4, odd": partial(bof4, torch.float16, 1001, 32),
    "other: BOF4, fp32": partial(bof4, torch.float32, 4096, 256),
}


def main(arch, *prefixes):
    triton.runtime.driver.set_active(assembly.AbsentGPU(int(arch)))
    for name, run in VARIANTS.items():
        if name.startswith(prefixes or ""):
            torch.backends.cuda.matmul.fp32_precision = "tf32" if name == "tf32" else "ieee"
            with assembly.compiling_only() as kernels:
                run()
            for kernel in kernels:
                print(json.dumps({"variant": name, "triton": triton.__version__, **assembly.describe(kernel)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
