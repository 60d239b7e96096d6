"""Products with a BOF4 matrix: dispatch, and the ops that autograd and `torch.compile` see."""

import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Parameter
from torch.overrides import handle_torch_function, has_torch_function, has_torch_function_unary

from centrifuge._bof4 import on_cpu, on_cuda, reference, shards
from centrifuge._bof4.reference import Packed
from centrifuge._bof4.storage import check_layout
from centrifuge._runtime import backends, native, private
from centrifuge._runtime.inputs import without_autocast
from centrifuge._runtime.library import define, is_unobserved
from centrifuge.kernels import _tuning

# The most rows of x for each fused kernel. More go through the dense GEMM. The CPU's are measured without AMX; AMX's
# and Triton's are estimated, until a GPU has a tuning table. `centrifuge bench --suite bof4` times both ways around it.
_HAS = torch.cpu.get_capabilities().get
FUSED_ROWS = {"cpu": 16 if _HAS("amx_bf16") else 32 if _HAS("avx512_bf16") else 64, "triton": 64, "cuda": 16}
INT8 = "int8"  # as a back end: the CPU's, with inputs of 8 bits wherever its kernel is fused
FUSED_ROWS[INT8] = 64
_CPU_SLICE = 2**23  # bytes that are dequantized at a time, so that the GEMM finds them in cache
_MOST_CHECKED, _BYTES = 2**14, operator.attrgetter("nbytes")

Product = Callable[[Tensor, Sequence[Tensor], Tensor | None], Tensor]  # of x, the matrix's tensors and the bias
_checked: dict[Hashable, Product] = {}


def declines(backend: str, device: torch.device, dtype: torch.dtype) -> str | None:
    if backend == "cuda":
        return on_cuda.declines(device, dtype)
    return backends.declines(backend, device, dtype, head_size=0)


def choose(backend: str, device: torch.device, dtype: torch.dtype) -> str:
    if backend == INT8:
        if backends.declines("cpu", device, dtype, 0) or not native.best_isa():
            raise NotImplementedError('compute_dtype="int8" is for x86 CPUs with AVX2; leave it out here')
        return backend
    backends.check_name(backend)
    wanted = backend
    if backend == "auto":
        wanted = "cuda" if on_cuda.is_preferred(device, dtype) else backends.native_to(device)
    return backends.settle(backend, wanted, declines(wanted, device, dtype))


def _slices(
    packed: Packed, columns: int, dtype: torch.dtype, backend: str, whole: bool
) -> Iterator[tuple[slice, Tensor]]:
    """Some rows of the matrix at a time, in one buffer."""
    rows, backend = len(packed.codes), "cpu" if backend == INT8 else backend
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
    dtype = on_cpu.gemm_dtype(x.dtype) if backend in ("cpu", INT8) else x.dtype
    wide, y = x.to(dtype), None
    if backend in ("cpu", INT8) and packed.column_scales is not None and packed.groups == 1:  # x is the smaller
        wide, packed = (wide * packed.column_scales.view(torch.bfloat16)[0, :, 0]).to(dtype), Packed(*packed[:-1])
    for rows, weight in _slices(packed, x.shape[-1], dtype, backend, whole=False):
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


def _key(x: Tensor, tensors: Sequence[Tensor], bias: Tensor | None, backend: str) -> Hashable:
    """Tensors at the same addresses and of the same sizes have the layout that was checked, whoever owns them."""
    own = None if bias is None else (bias.data_ptr(), bias.shape, bias.dtype)
    return x.shape, x.dtype, x.device, backend, own, *map(Tensor.data_ptr, tensors), *map(_BYTES, tensors)


def multiply(x: Tensor, tensors: list[Tensor], bias: Tensor | None, backend: str) -> Tensor:
    contiguous_bias = None if bias is None else bias.contiguous()
    if checked := _checked.get(key := _key(x, tensors, contiguous_bias, backend)):
        return checked(x.contiguous(), tensors, contiguous_bias)
    packed, columns, device = Packed(*tensors), x.shape[-1], x.device
    check_layout(packed, columns, device)
    if bias is not None and (bias.shape != packed.codes.shape[:1] or bias.device != device or bias.dtype != x.dtype):
        raise ValueError(f"bias must be [{len(packed.codes)}] on {device}; got {list(bias.shape)} on {bias.device}")
    backend, count = choose(backend, device, x.dtype), x.numel() // columns
    if backend == "cuda" and (count > FUSED_ROWS["cuda"] or packed.groups > 1):
        backend = choose("triton", device, x.dtype)
    if backend in ("cpu", INT8) and packed.groups > 1:
        parts = [shards.part(packed, i, packed.groups).tensors() for i in range(packed.groups)]
        biases = [None] * len(parts) if bias is None else bias.chunk(len(parts))
        return torch.cat([multiply(x, *each, backend) for each in zip(parts, biases, strict=True)], -1)
    if not 0 < count <= fused_rows(backend, device):
        with without_autocast(device):
            return dense_linear(x, packed, bias, backend)
    if len(_checked) >= _MOST_CHECKED:
        _checked.clear()
    checked = _checked[key] = product(packed, columns, x.dtype, backend)
    return checked(x.contiguous(), tensors, contiguous_bias)


def input_gradient(dy: Tensor, tensors: list[Tensor], columns: int, backend: str) -> Tensor:
    packed = Packed(*tensors)
    check_layout(packed, columns, dy.device)
    backend = choose(backend, dy.device, dy.dtype)
    dtype = on_cpu.gemm_dtype(dy.dtype) if backend in ("cpu", INT8) else dy.dtype
    flat, dx = dy.reshape(-1, dy.shape[-1]), None
    with without_autocast(dy.device):
        # A sum over slices in 16 bits would round many times.
        for rows, weight in _slices(packed, columns, dtype, backend, whole=dtype != torch.float32):
            dx = flat[:, rows].to(dtype) @ weight if dx is None else dx.addmm_(flat[:, rows].to(dtype), weight)
    assert dx is not None
    return dx.to(dy.dtype).view(*dy.shape[:-1], columns)


def _dequantize(tensors: list[Tensor], columns: int, dtype: torch.dtype, backend: str) -> Tensor:
    packed, device = Packed(*tensors), tensors[0].device
    check_layout(packed, columns, device)
    return next(_slices(packed, columns, dtype, choose(backend, device, dtype), whole=True))[1]


_LINEAR = define(
    "_bof4_linear",
    "(Tensor x, Tensor[] packed, Tensor? bias, str backend) -> Tensor",
    multiply,
    lambda x, packed, bias, backend: x.new_empty(*x.shape[:-1], packed[0].shape[0]),
)
_INPUT_GRADIENT = define(
    "_bof4_input_gradient",
    "(Tensor dy, Tensor[] packed, int columns, str backend) -> Tensor",
    input_gradient,
    lambda dy, packed, columns, backend: dy.new_empty(*dy.shape[:-1], columns),
)
dequantize = define(
    "_bof4_dequantize",
    "(Tensor[] packed, int columns, ScalarType dtype, str backend) -> Tensor",
    _dequantize,
    lambda packed, columns, dtype, backend: packed[0].new_empty(packed[0].shape[0], columns, dtype=dtype),
)


class Linear(torch.autograd.Function):
    """Saves no activation, and no dense weight. `known` is a list with the output in it, if that is known."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, backend: str, known: list[Tensor], *packed: Tensor) -> Tensor:
        ctx.save_for_backward(*packed)
        ctx.columns, ctx.backend = x.shape[-1], backend
        return known[0].detach() if known else _LINEAR(x, list(packed), bias, backend)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        dx, dbias, packed = None, None, list(ctx.saved_tensors)
        if ctx.needs_input_grad[0] and torch.is_grad_enabled():  # for a second derivative
            dx = dy @ dequantize(packed, ctx.columns, dy.dtype, ctx.backend)
        elif ctx.needs_input_grad[0]:
            dx = _INPUT_GRADIENT(dy, packed, ctx.columns, ctx.backend)
        if ctx.needs_input_grad[1]:
            dbias = dy.reshape(-1, dy.shape[-1]).sum(0)
        return dx, dbias, None, None, *(None for _ in packed)


def again(x: Tensor, tensors: Sequence[Tensor], bias: Tensor | None, backend: str) -> Tensor | None:
    """`linear`, if it has launched a fused kernel for just such a call before, and nothing else need see this one."""
    if has_torch_function_unary(x) or not is_unobserved(x) or private.any_autocast() or not x.is_contiguous():
        return None
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return None
    plain = issubclass(type(tensors[0]), Parameter) and (bias is None or type(bias) is Parameter)
    checked = _checked.get(_key(x, tensors, bias, backend)) if plain else None
    return None if checked is None else checked(x, tensors, bias)


def operands(packed: Packed) -> list[Tensor]:
    """The tensors for an op, as `make_fx` takes no subclass of Parameter.

    Until then they keep the ids that a tape knows.
    """
    if torch.compiler.is_compiling() or Parameter not in type(packed.codes).__mro__[1:] or not private.is_traced():
        return packed.tensors()
    with private.outside_dispatch_modes():
        return [x.data for x in packed.tensors()]


def linear(x: Tensor, packed: Packed, bias: Tensor | None, backend: str) -> Tensor:
    """x W^T + bias, in the dtype of x, which the bias shares. A filtered backward's tape sees this as one GEMM."""
    if not torch.compiler.is_compiling() and has_torch_function((x,)):
        return handle_torch_function(linear, (x,), x, packed, bias, backend)
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return Linear.apply(x, bias, backend, [], *operands(packed))
    return (multiply if is_unobserved(x) else _LINEAR)(x, operands(packed), bias, backend)
