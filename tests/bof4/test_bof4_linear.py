"""`BOF4Linear` stands in for `nn.Linear`."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from backends import ALL, device_of, relative_error
from torch import nn

from centrifuge._bof4 import launching, on_cpu, products
from centrifuge._bof4.options import Recipe
from centrifuge.nn import BOF4Linear


def layer(columns=100, rows=24, backend="auto", dtype=torch.float32, bias=True, **options):
    dense = nn.Linear(columns, rows, bias, dtype=dtype)
    dense.weight.detach().normal_().pow_(3).mul_(0.05)
    made = BOF4Linear.from_linear(dense, Recipe(**options)).to(device_of(backend))
    made.backend = backend
    return made


def same(a, b):
    torch.testing.assert_close(a.state_dict(), b.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("shape", [(), (0,), (2, 3), (2, 0, 3), (70,)])
def test_values_and_gradients_for_any_shape_and_strides(backend, shape):
    ours = layer(backend=backend, rows=8)
    x = torch.randn(*shape, 200, device=device_of(backend))[..., ::2].requires_grad_()
    dy = torch.randn(8, device=x.device).expand(*shape, 8)
    got, want = (
        (y, *torch.autograd.grad(y, (x, ours.bias), dy)) for y in (ours(x), F.linear(x, ours.dequantize(), ours.bias))
    )
    torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_few_rows_are_fused_and_many_go_through_slices(dtype, spy, monkeypatch):
    monkeypatch.setattr(launching, "_CPU_SLICE", 1)
    fused, slices, ours = spy(on_cpu.Product, "__call__"), spy(on_cpu, "dequantize"), layer(70, 1100)
    weight, most = ours.dequantize().double(), launching.FUSED_ROWS["cpu"]
    for count, calls in ((most, (1, 0)), (most + 1, (0, 3))):
        del fused[:], slices[:]
        x = torch.randn(count, 70).to(dtype).requires_grad_()
        y = ours(x)
        assert (y.dtype, len(fused), len(slices)) == (dtype, *calls)
        assert relative_error(y, x.double() @ weight.T + ours.bias) < 4 * torch.finfo(dtype).eps
        assert relative_error(torch.autograd.grad(y, x, y)[0], y.double() @ weight) < 8 * torch.finfo(dtype).eps


def test_the_backward_holds_no_activation_and_has_a_second_derivative():
    ours, x, saved = layer(), torch.randn(5, 100, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        ours(x)
    assert not any(t.is_floating_point() for t in saved)
    ours.backend = "reference"
    assert torch.autograd.gradgradcheck(ours.double(), x[:1].double())


def test_fp32_input_is_computed_in_fp32_and_autocast_is_followed():
    ours, x = layer(dtype=torch.bfloat16), torch.randn(3, 100)
    assert ours.dequantize().dtype == ours.weight.dtype == torch.bfloat16
    assert relative_error(ours(x), F.linear(x, copy.deepcopy(ours).float().dequantize(), ours.bias.float())) < 1e-6
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(ours(x), ours(x.bfloat16()))
        assert ours(x.repeat(30, 1)).dtype == torch.bfloat16


def test_casts_leave_the_stored_tensors_alone():
    ours = layer(bias=False)
    cast = copy.deepcopy(ours).half().to(torch.bfloat16)
    same(cast, ours)
    assert torch.equal(cast.dequantize(), ours.dequantize().bfloat16())
    with pytest.raises(TypeError, match=r"\.to\(dtype\)"):
        cast.type(torch.float16)
    same(cast, ours)


def test_copies_and_state_dicts():
    ours, file, x = layer(), io.BytesIO(), torch.randn(2, 100)
    torch.save(ours.state_dict(), file)
    fresh, lazy = BOF4Linear(100, 24, config=Recipe("nf4", block_size=32)), BOF4Linear(100, 24, device="meta")
    assert lazy(x.to("meta")).shape == (2, 24)
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    lazy.load_state_dict(ours.state_dict(), assign=True)
    for other in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)), fresh, lazy):
        same(other, ours)
        assert torch.equal(other(x), ours(x))
    assert len(ours.load_state_dict({"bias": torch.zeros(24)}, strict=False).missing_keys) == 8
    with pytest.raises(RuntimeError, match="size mismatch for weight"):
        nn.Linear(100, 24).load_state_dict(ours.state_dict(), strict=False)
    with pytest.raises(ValueError, match="weight is not quantized"):
        ours.load_state_dict(nn.Linear(100, 24).state_dict(), strict=False)


def test_the_weight_reads_and_writes_as_a_dense_one():
    ours, x = layer(), torch.randn(3, 100, requires_grad=True)
    dense = ours.dequantize()
    assert isinstance(ours, nn.Linear)
    assert ours.weight.tolist() == dense.tolist()
    assert torch.equal(ours.weight.T[5:9], dense.T[5:9])
    assert torch.equal(pickle.loads(pickle.dumps(ours.weight)), dense)
    torch.testing.assert_close(torch.autograd.grad(F.linear(x, ours.weight).sum(), x)[0], dense.sum(0).expand(3, -1))
    for write in ("w.weight.data += 1", "w.weight.data = d + 1", "w.weight = d + 1", "w.weight.detach().copy_(d + 1)"):
        other = copy.deepcopy(ours)
        with pytest.warns(UserWarning, match=r"error of about 0\.0\d+ times the change"):
            exec(write, {"w": other, "d": dense})
        assert relative_error(other.dequantize(), dense + 1) < 0.1
    before = copy.deepcopy(ours)
    for write, message in {
        "w.weight.data[:, 0] = 0": "read-only",
        "w.weight.requires_grad = True": "cannot be trained",
        "w.weight.data /= 0": "NaN or infinite",
        "w.weight = d.T": r"must be \[24, 100\]",
    }.items():
        with pytest.raises((NotImplementedError, ValueError), match=message):
            exec(write, {"w": ours, "d": dense})
    same(ours, before)
    ours.reset_parameters()
    assert 0.09 < ours.weight.abs().max() < 0.12


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)])
def test_compile_with_a_full_graph(compiler, spy):
    model, fused = nn.Sequential(layer(), nn.GELU(), layer(24, 8, bias=False)), spy(on_cpu.Product, "__call__")
    compiled = torch.compile(lambda x: model(x.to(model[0].weight.dtype)), fullgraph=True, backend=compiler)
    for count in (3, 5, 70) if compiler == "aot_eager" else (3,):
        x = torch.randn(count, 100, requires_grad=True)
        got, want = ((y, *torch.autograd.grad(y.sum(), (x, model[0].bias))) for y in (compiled(x), model(x)))
        torch.testing.assert_close(got, want)
    assert len(fused) == (8 if compiler == "aot_eager" else 4)


@pytest.mark.filterwarnings("ignore")
def test_tracers_see_the_op():
    from torch.fx.experimental.proxy_tensor import make_fx

    ours, (x, other) = layer(bias=False), torch.randn(2, 3, 100)
    for traced in (make_fx(ours)(x), torch.export.export(ours, (x,)).module()):
        assert torch.equal(traced(other), ours(other))


def test_opcheck():
    ours = layer()
    packed = [x.data for x in ours._packed.tensors()]
    torch.library.opcheck(products._LINEAR, (torch.randn(2, 3, 100), packed, ours.bias.detach(), "auto"))
    torch.library.opcheck(products._INPUT_GRADIENT, (torch.randn(2, 3, 24), packed, 100, "auto"))
    torch.library.opcheck(products.dequantize, (packed, 100, torch.float16, "auto"))


def test_bad_calls_never_reach_a_kernel(spy):
    ours, fused = layer(), spy(on_cpu.Product, "__call__")
    for x in (torch.randn(2, 99), torch.ones(2, 100).long()):
        with pytest.raises(ValueError, match=r"floats \[\.\.\., 100\]"):
            ours(x)
    with pytest.raises(TypeError, match=r"dense nn\.Linear"):
        BOF4Linear.from_linear(ours)
    with pytest.raises(RuntimeError, match=r"backend='cuda' cannot run.*not on a GPU"):
        layer(backend="cuda")(torch.randn(1, 100))
    ours.scales.data = ours.scales[:-1]
    with pytest.raises(ValueError, match="scales must be torch\\.uint8"):
        ours(torch.randn(1, 100))
    assert not fused


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "cuda"])
@pytest.mark.parametrize("count", [1, 16, 40, 300])
@torch.no_grad()
def test_in_a_cuda_graph_and_compiled(backend, count):
    ours, x = layer(4096, 1000, backend, torch.bfloat16).cuda(), torch.randn(count, 4096).bfloat16().cuda()
    ours(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # which captures on a side stream
        y = ours(x)
    x.normal_()
    graph.replay()
    assert relative_error(y, F.linear(x.float(), ours.dequantize().float(), ours.bias.float())) < 1e-2
    torch.compiler.reset()
    assert torch.equal(torch.compile(ours, fullgraph=True)(x), y)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "cuda"])
def test_a_device_that_is_not_the_current_one(backend):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    ours, x = layer(backend=backend, dtype=torch.float16).to("cuda:1"), torch.randn(2, 100).half().to("cuda:1")
    assert relative_error(ours(x), F.linear(x, ours.dequantize(), ours.bias)) < 1e-2
