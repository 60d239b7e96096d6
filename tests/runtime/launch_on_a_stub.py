"""Launches through Triton's real launcher, into the stub of CUDA's driver that the argument names."""

import ctypes
import struct
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaDriver

from centrifuge.kernels.training import _logits, _rows

stub = ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
sizes, noted = (ctypes.c_int * 16).in_dll(stub, "sizes"), (ctypes.c_int64 * 24).in_dll(stub, "noted")
driver, slow, run = CudaDriver(), [], triton.JITFunction.run
driver.get_current_device, driver.get_current_stream = lambda: 0, lambda device: 77
driver.get_current_target = lambda: GPUTarget("cuda", 90, 32)
triton.runtime.driver.set_active(driver)
triton.JITFunction.run = lambda *args, **kwargs: slow.append(args[0]) or run(*args, **kwargs)
torch.Tensor.get_device = lambda _: 0

z, targets, lse = torch.zeros(6, 64), torch.zeros(7, dtype=torch.int64), torch.zeros(6)
sizes[:7] = 8, 8, 8, 8, 4, 4, 4
launches = []
for rows, first, scale in ((6, 0, 0.5), (6, 0, 0.5), (1, 0, 2.0), (6, 1, 0.5)):
    _logits.gradient(z[:rows], targets[first:], lse, lse, scale, None)
    pointers = [x.data_ptr() for x in (z, targets[first:], lse, lse)]
    assert noted[:7] == [rows, 1, 1, 32 * _logits._WARPS, 1, 1, 77]
    assert noted[8:15] == [*pointers, 8, *struct.unpack("i", struct.pack("f", scale)), 0]
    launches.append(len(slow))
assert launches == [1, 1, 1, 2], "only the first launch, and one that is not aligned, take Triton's own way"

sizes[:9] = [8] * 9
for seq in (1, 16, 2**33):  # none of which may be a variant of its own
    out = _rows.gather(z[None, :1].expand(1, seq, 64), targets)
    assert noted[8:13] == [z.data_ptr(), targets.data_ptr(), out.data_ptr(), 7, seq]
assert len(slow) == 3

sizes[:9] = 8, 8, 8, 8, 4, 4, 4, 0, 0
for count, dtype in enumerate((torch.float16, torch.bfloat16), 4):  # one launcher, and a binary for each dtype
    for _ in range(2):
        _logits.gradient(z.to(dtype), targets, lse, lse, 0.5, None)
    assert len(slow) == count
