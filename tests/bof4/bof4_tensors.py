"""Matrices for the kernels' tests."""

import ctypes
import mmap

import torch

from centrifuge._bof4 import quantizer
from centrifuge._bof4.options import Recipe
from centrifuge._bof4.reference import Packed


def matrix(rows, columns, device="cpu", **options):
    """With about one outlier in fifty weights."""
    packed = quantizer.quantize(torch.randn(rows, columns) ** 3, Recipe(**options), "cpu", "w")
    return Packed(*(x.to(device) for x in packed.tensors()))


def at_the_edge(x):
    """A copy whose last byte is followed by a page that cannot be read."""
    size = -(-x.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + size), mmap.PAGESIZE, 0) == 0
    return memory[size - x.nbytes : size].view(x.dtype).view(x.shape).copy_(x)
