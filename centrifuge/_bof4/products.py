"""Products with a BOF4 matrix: dispatch, and the ops that autograd and `torch.compile` see."""

import operator
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.overrides import handle_torch_function, has_torch_function, has_torch_function_unary

from centrifuge._bof4 import on_cpu, on_cuda, shards
from centrifuge._bof4.checks import DequantizeVariant, ProductVariant
from centrifuge._bof4.launching import FUSED_ROWS, INT8, Product, dense_linear, fused_rows, product, slices
from centrifuge._bof4.reference import Packed
from centrifuge._bof4.storage import check_layout
from centrifuge._runtime import backends, native, private
from centrifuge._runtime.inputs import without_autocast
from centrifuge._runtime.library import define, is_unobserved
from centrifuge._runtime.proofs import verdicts
from centrifuge._runtime.proofs.variant import Variant

_MOST_CHECKED, _BYTES = 2**14, operator.attrgetter("nbytes")

_checked: dict[Hashable, Product] = {}


def declines(backend: str, device: torch.device, dtype: torch.dtype) -> str | None:
    if backend == "cuda":
        return on_cuda.declines(device, dtype)
    return backends.declines(backend, device, dtype, head_size=0)


def check_int8(device: torch.device, dtype: torch.dtype) -> None:
    if backends.declines("cpu", device, dtype, 0) or not native.best_isa():
        raise NotImplementedError('compute_dtype="int8" is for x86 CPUs with AVX2; leave it out here')


def choose(backend: str, device: torch.device, variant: Variant) -> str:
    """As `backends.choose`, with two more back ends: `INT8`, and the CUDA kernel, which takes plain products alone."""
    if backend == INT8:
        check_int8(device, variant.dtype)
        if failure := verdicts.of(INT8, device, variant).failure:
            raise RuntimeError(f'Leave out compute_dtype="int8", as {backends.fault(INT8, variant, failure)}.')
        return backend
    if not isinstance(variant, ProductVariant):
        return backends.choose("triton" if backend == "cuda" else backend, device, variant)
    if backend == "cuda":
        backends.check_runs(backend, on_cuda.declines(device, variant.dtype))
        backends.check_named(backend, device, variant)
        return backend
    if backend == "auto" and on_cuda.is_preferred(device, variant.dtype) and backends.is_right("cuda", device, variant):
        return "cuda"
    return backends.choose(backend, device, variant)


def _for_dequantizing(backend: str, packed: Packed, columns: int, dtype: torch.dtype) -> str:
    if backend == INT8:
        check_int8(packed.codes.device, dtype)
    own = "cpu" if backend == INT8 else backend
    return choose(own, packed.codes.device, DequantizeVariant.of(packed, columns, dtype))


def _for_fusing(backend: str, x: Tensor, packed: Packed, bias: Tensor | None) -> str | None:
    """The back end whose fused kernel takes this product. None if it has too many rows for one, or none is right."""
    device = x.device
    count = x.numel() // x.shape[-1]
    fits_cuda = count <= FUSED_ROWS["cuda"] and packed.groups == 1
    if backend == "cuda" and not fits_cuda:
        backends.check_runs(backend, on_cuda.declines(device, x.dtype))
        backend = "triton"
    wanted = backends.native_to(device) if backend == "auto" else backend
    if not 0 < count <= fused_rows(wanted, device):
        return None
    variant = ProductVariant.of(packed, x.shape[-1], x.dtype, biased=bias is not None)
    if backend == "auto" and not fits_cuda:
        chosen = backends.choose(backend, device, variant)
    else:
        chosen = choose(backend, device, variant)
    return None if chosen == "reference" else chosen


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
    if packed.groups > 1 and x.is_cpu and backend in ("auto", "cpu", INT8):  # its kernel has one set of column scales
        parts = [shards.part(packed, i, packed.groups).tensors() for i in range(packed.groups)]
        biases = [None] * len(parts) if bias is None else bias.chunk(len(parts))
        return torch.cat([multiply(x, *each, backend) for each in zip(parts, biases, strict=True)], -1)
    fused = _for_fusing(backend, x, packed, bias)
    if fused is None:
        with without_autocast(device):
            return dense_linear(x, packed, bias, _for_dequantizing(backend, packed, columns, x.dtype))
    if len(_checked) >= _MOST_CHECKED:
        _checked.clear()
    checked = _checked[key] = product(packed, columns, x.dtype, fused)
    return checked(x.contiguous(), tensors, contiguous_bias)


def input_gradient(dy: Tensor, tensors: list[Tensor], columns: int, backend: str) -> Tensor:
    packed = Packed(*tensors)
    check_layout(packed, columns, dy.device)
    backend = _for_dequantizing(backend, packed, columns, dy.dtype)
    dtype = on_cpu.gemm_dtype(dy.dtype) if backend == "cpu" else dy.dtype
    flat, dx = dy.reshape(-1, dy.shape[-1]), None
    with without_autocast(dy.device):
        # A sum over slices in 16 bits would round many times.
        for rows, weight in slices(packed, columns, dtype, backend, whole=dtype != torch.float32):
            dx = flat[:, rows].to(dtype) @ weight if dx is None else dx.addmm_(flat[:, rows].to(dtype), weight)
    assert dx is not None
    return dx.to(dy.dtype).view(*dy.shape[:-1], columns)


def _dequantize(tensors: list[Tensor], columns: int, dtype: torch.dtype, backend: str) -> Tensor:
    packed, device = Packed(*tensors), tensors[0].device
    check_layout(packed, columns, device)
    backend = _for_dequantizing(backend, packed, columns, dtype)
    return next(slices(packed, columns, dtype, backend, whole=True))[1]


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
