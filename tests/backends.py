"""The back ends under test. Triton runs on a GPU where there is one, and else in its interpreter."""

import importlib.util

import pytest
import torch

ON_GPU = torch.cuda.is_available()
needs_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton")
TRITON = pytest.param("triton", marks=[needs_triton, *([pytest.mark.gpu] if ON_GPU else [])])
KERNELS = ["cpu", TRITON]
ALL = ["reference", *KERNELS]


def device_of(backend):
    return "cuda" if backend == "triton" and ON_GPU else "cpu"


def relative_error(got, want):
    return ((got.double() - want.double()).norm() / want.double().norm().clamp(min=1e-3)).item()


def results(op, inputs, dout, *args, **options):
    """The output, then the gradient of each input."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = op(*leaves, *args, **options)
    return out.detach(), *torch.autograd.grad(out, leaves, dout.to(out.dtype))
