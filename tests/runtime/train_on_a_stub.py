"""Runs `doctor` and training steps through the cached launches. Usage: train_on_a_stub.py STUB CASE...

The interpreter alone never takes those launches, and the stub of CUDA's driver alone computes nothing. So each launch
goes to both: a kernel with the same parameters and no body is compiled and launched, and the real one is interpreted.
"""

import ast
import contextlib
import copy
import ctypes
import functools
import sys
import warnings
from collections import Counter
from pathlib import Path

import conftest
import pytest
import torch
import triton
from models import FAMILIES, build, grouped, step_error, tokens, without_noise
from pretend_gpu import pretending
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaDriver
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction, mangle_type

import centrifuge
from centrifuge._runtime.proofs import store, verdicts
from centrifuge.cli._doctor import command
from centrifuge.kernels._launcher import Launcher

ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
driver = CudaDriver()
driver.get_current_device, driver.get_current_stream = lambda: 0, lambda device: 0
driver.get_current_target = lambda: GPUTarget("cuda", 90, 32)
triton.runtime.driver.set_active(driver)
torch.Tensor.get_device, torch.cuda.device_of = lambda _: 0, contextlib.nullcontext
conftest.pytest_configure()
warnings.filterwarnings("error", "Centrifuge")
warnings.filterwarnings("ignore", "Centrifuge expects no gain")
interpret, launch, given, cached = InterpretedFunction.run, Launcher.__call__, [], Counter()


@functools.cache
def without_body(kernel):
    twin = JITFunction(kernel.fn, **kernel.kwargs)
    tree = twin.parse()
    tree.body[0].body = [ast.Pass()]
    twin._unsafe_update_src(ast.unparse(tree))
    return twin


class Binary:
    def __init__(self, kernel, compiled):
        self.kernel, self.compiled = kernel, compiled

    def __getitem__(self, grid):
        return functools.partial(self.launch, grid)

    def launch(self, grid, *args, stream):
        """A wrong pointer ends the process, so that nothing can catch it."""
        (tensors,), own = given, list(self.compiled.src.signature.values())
        if (dtypes := list(map(mangle_type, tensors))) != own[: len(tensors)]:
            sys.exit(f"{self.kernel.__name__} was compiled for {own[: len(tensors)]}, and is launched on {dtypes}")
        assert list(args[: len(tensors)]) == [x.data_ptr() for x in tensors]
        self.compiled[grid](*args, stream=stream)
        cached[self.kernel.__name__] += 1
        interpret(self.kernel, *tensors, *args[len(tensors) :], grid=grid, warmup=False)


def run(kernel, *args, grid, warmup, **options):
    compiled = without_body(kernel).run(*args, grid=grid, warmup=False, **options) if given else None
    interpret(kernel, *args, grid=grid, warmup=warmup, **options)
    return Binary(kernel, compiled)


def noting(launcher, programs, tensors, *numbers):
    given.append(tensors)
    try:
        launch(launcher, programs, tensors, *numbers)
    finally:
        given.pop()


InterpretedFunction.run, Launcher.__call__ = run, noting


def doctor():
    checks = [check for check in command.checks(torch.device("cpu")) if check.backend == "triton"]
    assert {check.dtype for check in checks} >= {torch.float32, torch.float16}  # the interpreter has no bf16
    assert all([check.run() for check in checks])


def lora():
    """With 16 heads and a rank of 16, two of a layer's gathers differ in their dtypes alone."""
    from peft import LoraConfig, get_peft_model

    base = build("qwen3", num_hidden_layers=1, num_attention_heads=16, head_dim=16)
    stock = get_peft_model(base, LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False))
    with torch.autocast("cpu", torch.float16):
        assert step_error(centrifuge.patch(copy.deepcopy(stock), 0.5), stock, tokens(1), input_ids=tokens(1)) < 2e-2


def step(family):
    """Exact and filtered. One is under autocast, by turns, so that kernels meet other dtypes than their first."""
    heads = {name: 2 for name in ("num_attention_heads", *FAMILIES[family]) if name.endswith("_heads")}
    stock, inputs = without_noise(build(family, **heads)), {name: x[:2] for name, x in grouped().items()}
    model = copy.deepcopy(stock)
    odd = bool(list(FAMILIES).index(family) % 2)
    for drop, autocast in ((0, not odd), (0.5, odd)):
        with torch.autocast("cpu", torch.float16, enabled=autocast):
            assert step_error(centrifuge.patch(model, drop), stock, **inputs) < (5e-2 if autocast else 1e-4)


with pytest.MonkeyPatch.context() as patches, pretending(patches):
    patches.setattr(verdicts, "_stored", lambda *_: verdicts.Verdict(None, 0.0))  # `doctor` checks all the same
    patches.setattr(store, "root", lambda: Path(sys.argv[1]).parent)
    for case in sys.argv[2:]:
        before = cached.total()
        step(case) if case in FAMILIES else {"doctor": doctor, "lora": lora}[case]()
        assert cached.total() > before, f"{case} took no cached launch"
print(*sorted(cached))
