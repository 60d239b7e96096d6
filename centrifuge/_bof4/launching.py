"""Launches the kernels of a back end that has been chosen: products, dequantizing, and quantizing blocks."""

from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from centrifuge._bof4 import on_cpu, on_cuda, reference
from centrifuge._bof4.reference import Method, Packed
from centrifuge.kernels import _tuning

# The most rows of x for each fused kernel. More go through the dense GEMM. The CPU's are measured without AMX; AMX's
# and Triton's are estimated, until a GPU has a tuning table. `centrifuge bench --suite bof4` times both ways around it.
_HAS = torch.cpu.get_capabilities().get
FUSED_ROWS = {"cpu": 16 if _HAS("amx_bf16") else 32 if _HAS("avx512_bf16") else 64, "triton": 64, "cuda": 16}
INT8 = "int8"  # as a back end: the CPU's, with inputs of 8 bits wherever its kernel is fused
FUSED_ROWS[INT8] = 64
_CPU_SLICE = 2**23  # bytes that are dequantized at a time, so that the GEMM finds them in cache

Product = Callable[[Tensor, Sequence[Tensor], Tensor | None], Tensor]  # of x, the matrix's tensors and the bias


def slices(
    packed: Packed, columns: int, dtype: torch.dtype, backend: str, whole: bool
) -> Iterator[tuple[slice, Tensor]]:
    """Some rows of the matrix at a time, in one buffer."""
    rows = len(packed.codes)
    if backend == "reference":
        yield slice(rows), reference.dequantize(packed, columns, dtype)
        return
    step = rows if whole or backend != "cpu" else max(512, _CPU_SLICE // dtype.itemsize // columns // 64 * 64)
    buffer = packed.codes.new_empty(min(step, rows), columns, dtype=dtype)
    for first in range(0, rows, step):
        part = buffer[: rows - first]
        if backend == "cpu":
            on_cpu.dequantize(packed, first, part)
        else:
            from centrifuge.kernels.bof4 import _launch

            _launch.dequantize(packed, part)
        yield slice(first, first + step), part


def dense_linear(x: Tensor, packed: Packed, bias: Tensor | None, backend: str) -> Tensor:
    dtype = on_cpu.gemm_dtype(x.dtype) if backend == "cpu" else x.dtype
    wide, y = x.to(dtype), None
    if backend == "cpu" and packed.column_scales is not None and packed.groups == 1:  # x is the smaller
        wide, packed = (wide * packed.column_scales.view(torch.bfloat16)[0, :, 0]).to(dtype), Packed(*packed[:-1])
    for rows, weight in slices(packed, x.shape[-1], dtype, backend, whole=False):
        part = F.linear(wide, weight, None if bias is None else bias[rows].to(dtype))
        if len(weight) == len(packed.codes):
            return part.to(x.dtype).contiguous()
        y = x.new_empty(*x.shape[:-1], len(packed.codes)) if y is None else y
        y[..., rows] = part
    assert y is not None
    return y


def fused_rows(backend: str, device: torch.device) -> int:
    most = FUSED_ROWS.get(backend, 0)
    return _tuning.setting(device, "bof4.fused_rows", most) if backend == "triton" else most


def product(packed: Packed, columns: int, dtype: torch.dtype, backend: str) -> Product:
    if backend == "triton":
        from centrifuge.kernels.bof4 import _launch

        return _launch.Product(packed, columns, dtype)
    if backend == "cuda":
        return on_cuda.Product(packed, columns, dtype)
    return on_cpu.Product(packed, columns, dtype, backend == INT8)


def fused_linear(x: Tensor, packed: Packed, bias: Tensor | None, backend: str) -> Tensor:
    return product(packed, x.shape[-1], x.dtype, backend)(
        x.contiguous(), packed.tensors(), None if bias is None else bias.contiguous()
    )


def blocks(weight: Tensor, importance: Tensor, method: Method, backend: str) -> tuple[Tensor, Tensor, Tensor]:
    """As `reference.quantize`."""
    if backend == "reference":
        pieces = [reference.quantize(x, importance, method) for x in weight.split(1 + 2**22 // weight.shape[1])]
        codes, scales, outliers = map(torch.cat, zip(*pieces, strict=True))
        return codes, scales, outliers
    weight, shape = weight.contiguous(), (len(weight), -(-weight.shape[1] // method.block))
    codes, scales = (weight.new_empty(*shape, n, dtype=torch.uint8) for n in (method.block // 2, 2))
    out = codes, scales, torch.zeros_like(weight, dtype=torch.bool)
    if backend == "cpu":
        on_cpu.quantize(weight, importance, method, out)
    else:
        from centrifuge.kernels.bof4 import _launch

        _launch.quantize(weight, importance, method, out)
    return out
