"""The kernels for stacks of experts, for joined matrices and for 8-bit inputs, against the reference."""

import pytest
import torch
from backends import ALL, KERNELS, ON_GPU, device_of, relative_error
from bof4_tensors import at_the_edge, matrix

from centrifuge._bof4 import grouped, on_cpu, products, reference, shards
from centrifuge._bof4.reference import Packed
from centrifuge._runtime import native

TOLERANCE = {torch.float32: 3e-6, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def stack(experts, rows, columns, device="cpu", **options):
    packed = shards.stack([matrix(rows, columns, device, **options) for _ in range(experts)])
    return packed, reference.dequantize(packed, columns, torch.float64).unflatten(0, (experts, -1))


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize(
    ("shares", "rows", "columns", "options"),
    [
        ((1, 0, 9, 2, 0), 17, 70, {}),
        ((0, 67, 3), 65, 129, {"block_size": 32}),
        ((1,), 1, 1, {}),
        ((2, 70), 16, 300, {"search": False, "block_size": 128}),
        ((0, 0), 3, 64, {}),
    ],
)
@pytest.mark.rare(when=lambda backend, rows: backend != "cpu" and rows < 17)
def test_products_and_input_gradients(backend, shares, rows, columns, options, poisoned_empty):
    """The last two rows belong to no expert."""
    device, dtypes = device_of(backend), list(TOLERANCE)
    packed, dense = stack(len(shares), rows, columns, device, **options)
    ends = torch.tensor(shares, device=device).cumsum(0).int()
    for dtype in dtypes if backend != "triton" or ON_GPU else [dtypes[rows % 5 % 2]]:
        x = torch.randn(columns, sum(shares) + 2).to(device, dtype).T.requires_grad_()
        dy = torch.randn(rows, len(x)).to(device, dtype).T
        y = grouped.linear(x, packed, ends, backend)
        assert relative_error(y, reference.grouped(x.double(), dense, ends)) < TOLERANCE[dtype]
        (dx,) = torch.autograd.grad(y, x, dy)
        assert relative_error(dx, reference.grouped(dy.double(), dense.mT, ends)) < TOLERANCE[dtype]


def test_few_rows_are_one_call_that_reads_nothing_outside(spy):
    packed, dense = stack(4, 18, 96, block_size=32)
    x, calls = at_the_edge(torch.randn(3, 96).bfloat16()), spy(on_cpu, "grouped")
    y = grouped.linear(x, Packed(*map(at_the_edge, packed.tensors())), torch.tensor([-5, 1, 1, 99]).int(), "cpu")
    assert relative_error(y, reference.grouped(x.double(), dense, torch.tensor([0, 1, 1, 3]))) < 1e-2
    assert len(calls) == 1


def test_the_op():
    packed, ends = stack(2, 16, 64)[0], torch.tensor([1, 3]).int()
    torch.library.opcheck(grouped._PRODUCT, (torch.randn(3, 64), packed.tensors(), ends, 64, False, "cpu"))
    with pytest.raises(ValueError, match="does not fit 4 experts"):
        grouped.linear(torch.randn(3, 64), packed, ends.repeat(2), "cpu")


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("count", [2, 70])
def test_joined_matrices_keep_their_own_column_scales(backend, count):
    parts = [matrix(rows, 70, device_of(backend)) for rows in (32, 16, 16)]
    want = torch.cat([reference.dequantize(part, 70, torch.float64) for part in parts])
    x, bias = (torch.randn(shape, device=device_of(backend)) for shape in ((count, 70), 64))
    assert relative_error(products.linear(x, shards.stack(parts), bias, backend), x.double() @ want.T + bias) < 3e-6
    assert not shards.can_stack([parts[0], matrix(8, 70, device_of(backend))])


@pytest.mark.skipif(not native.best_isa(), reason="needs AVX2")
@pytest.mark.parametrize("block", [32, 64, 256])
@pytest.mark.parametrize("count", [1, 11])
def test_8_bit_inputs(block, count):
    packed, x = matrix(37, 1000, block_size=block), torch.randn(count, 1000) ** 3
    want = x.double() @ reference.dequantize(packed, 1000, torch.float64).T
    assert 1e-3 < relative_error(products.linear(x, packed, None, "int8"), want) < 2e-2


@pytest.mark.parametrize("backend", ["cpu", "int8"][: 1 + bool(native.best_isa())])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, 0.0, 1e-38, 1e30])
def test_integers_pass_on_what_is_not_finite_and_take_any_size(backend, value):
    packed, x = matrix(16, 64), torch.zeros(2, 64).bfloat16()
    x[0, 5] = value
    y, want = products.linear(x, packed, None, backend), x.double() @ reference.dequantize(packed, 64, torch.float64).T
    assert not y[1].any()
    assert not y[0].isfinite().any() if not x.isfinite().all() else relative_error(y, want) < 4e-2


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 200])
def test_nothing_waits_for_the_device(tokens):
    packed, dense = stack(8, 64, 128, "cuda")
    x, ids = torch.randn(2 * tokens, 128, device="cuda").bfloat16(), torch.randint(8, (tokens, 2), device="cuda")
    grouped.linear(x, packed, grouped.deal(ids, 8)[2], "auto")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = grouped.linear(x, packed, grouped.deal(ids, 8)[2], "auto")
    ids.random_(8)
    graph.replay()
    assert relative_error(y, reference.grouped(x.double(), dense, grouped.deal(ids, 8)[2])) < 1e-2
