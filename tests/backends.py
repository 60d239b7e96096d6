"""The back ends under test. Triton runs on a GPU where there is one, and else in its interpreter."""

import importlib.util
from collections import defaultdict

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

ON_GPU = torch.cuda.is_available()
needs_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton")
TRITON = pytest.param("triton", marks=[needs_triton, *([pytest.mark.gpu] if ON_GPU else [])])
KERNELS = ["cpu", TRITON]
ALL = ["reference", *KERNELS]


class Ops(TorchDispatchMode):
    """`calls` has the arguments of each call, by op."""

    def __init__(self):
        super().__init__()
        self.calls = defaultdict(list)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls[func].append(args)
        return func(*args, **(kwargs or {}))


def device_of(backend):
    return "cuda" if backend == "triton" and ON_GPU else "cpu"


def relative_error(got, want):
    return ((got.double() - want.double()).norm() / want.double().norm().clamp(min=1e-3)).item()


def results(op, inputs, dout, *args, **options):
    """The output, then the gradient of each input."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = op(*leaves, *args, **options)
    return out.detach(), *torch.autograd.grad(out, leaves, dout.to(out.dtype))
