"""Each BOF4 kernel against the reference."""

import ctypes
import functools
import mmap
import os
import random
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from backends import KERNELS, ON_GPU, TRITON, device_of, relative_error
from bof4_tensors import at_the_edge, matrix

from centrifuge._bof4 import launching, products, quantizer, reference, storage
from centrifuge._bof4 import on_cuda as bof4_on_cuda
from centrifuge._bof4.methods import method_of
from centrifuge._bof4.options import Recipe
from centrifuge._bof4.reference import Packed
from centrifuge._runtime import native

TOLERANCE = {torch.float32: 2e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}
CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
seeds = pytest.mark.parametrize("seeds", [range(4, 12), pytest.param(range(25), marks=pytest.mark.exhaustive)])
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc") and not os.environ.get("CI"), reason="needs nvcc")
on_cpu, on_cuda = (functools.partial(launching.fused_linear, backend=name) for name in ("cpu", "cuda"))


def check_product(product, packed, columns, count, dtype):
    x, bias = (torch.randn(shape).to(packed.codes.device, dtype) for shape in ((count, columns), len(packed.codes)))
    want = x.double() @ reference.dequantize(packed, columns, torch.float64).T
    for got, extra in ((product(x, packed, bias), bias), (product(x, packed, None), 0))[: 2 - count % 2]:
        assert got.dtype == dtype
        size = x.double().norm() * reference.dequantize(packed, columns, torch.float64).norm() / columns**0.5
        assert (got - (want + extra)).norm() <= TOLERANCE[dtype] * (size + (want + extra).norm()), (count, dtype)


def check_quantizing(backend, weight, **options):
    method, importance = (
        method_of(Recipe(**options), weight.dtype),
        torch.rand(weight.shape[1], device=weight.device) + 0.1,
    )
    got, want = (quantizer._blocks(weight, importance, method, name) for name in (backend, "reference"))
    assert torch.equal(got[2], want[2])
    differ = (got[0] != want[0]).any(-1) | (got[1] != want[1]).any(-1)
    assert differ.sum() <= (1 + differ.numel() // 50 if method.factors else 0)  # near ties between scales


def random_case(seed, most=600):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    block = draw.choice([32, 64, 128, 256])
    columns = draw.choice([1, block - 1, block, block + 1, draw.randrange(2, most), draw.randrange(2, most)])
    options = {"block_size": block, "variant": draw.choice(["bof4-s", "bof4", "nf4"])}
    options |= draw.choice([{}, {"metric": "mae"}, {"search": False}, {"outlier_quantile": None}])
    return draw.choice([1, 15, 16, 17, 37]), columns, options


def check_instruction_set(isa, seeds, monkeypatch):
    monkeypatch.setattr(native, "best_isa", lambda dtype=None: isa if dtype == torch.bfloat16 else min(isa, 2))
    for seed in seeds:
        rows, columns, options = random_case(seed, 9000 if seed < 6 else 600)
        packed = matrix(rows, columns, **options)
        for dtype in TOLERANCE:
            check_quantizing("cpu", (torch.randn(rows, columns) ** 3).to(dtype), **options)
            got, want = (products.dequantize(packed.tensors(), columns, dtype, name) for name in ("cpu", "reference"))
            assert torch.equal(got, want)
            for count in (1, 2 + seed % 7, 9 + seed):
                check_product(on_cpu, packed, columns, count, dtype)
    for count in (3, 15):  # x is too wide for L1, so the sums are carried from one stretch to the next
        check_product(on_cpu, matrix(17, 3000), 3000, count, torch.bfloat16)
    packed = matrix(17, 203, column_scales=False)  # AVX512-BF16 rounds once only in its tiles with scaled tables
    weights = on_cpu(torch.eye(203, dtype=torch.bfloat16), packed, None).T
    want = reference.dequantize(packed, 203, torch.bfloat16)
    torch.testing.assert_close(weights, want, atol=0, rtol=2**-7 * (isa == 1))  # AVX2's levels have 14 bits


@pytest.mark.parametrize("isa", range(4), ids=native.ISAS)
@seeds
def test_each_instruction_set_that_this_cpu_has(isa, seeds, monkeypatch, threads, poisoned_empty):
    if isa > native.best_isa(torch.bfloat16):
        pytest.skip("this CPU lacks it")
    threads(2 if isa % 2 else 1)
    check_instruction_set(isa, seeds, monkeypatch)


@seeds
def test_the_instruction_sets_that_it_lacks_in_emulation(seeds, monkeypatch, tmp_path):
    if (best := native.best_isa(torch.bfloat16)) not in (1, 2):
        pytest.skip("for CPUs with AVX2 and no AVX512-BF16")
    compiler = [*(os.environ.get("CXX") or "c++").split(), "-DCENTRIFUGE_EMULATE"]
    monkeypatch.setenv("CENTRIFUGE_CACHE", str(tmp_path))
    flags = (*native._FLAGS, "-O1")
    library = ctypes.CDLL(str(native.compile_library(compiler, flags, "bof4/*.cpp")))
    monkeypatch.setattr(native, "library", lambda: library)
    for isa in range(best + 1, 4):
        check_instruction_set(isa, seeds, monkeypatch)


@pytest.mark.parametrize("backend", [TRITON])
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.rare(when=lambda seed: seed not in (0, 2))
def test_triton(backend, seed, poisoned_empty):
    rows, columns, options = random_case(seed, 300) if seed else (5, 1100, {})
    packed, dtypes = matrix(rows, columns, device_of(backend), **options), list(TOLERANCE)
    check_quantizing(backend, (torch.randn(rows, columns) ** 3).to(device_of(backend), dtypes[seed % 3]), **options)
    for dtype in dtypes if ON_GPU else [dtypes[1 - seed % 2]]:
        got, want = (products.dequantize(packed.tensors(), columns, dtype, name) for name in (backend, "reference"))
        assert torch.equal(got, want)
        for count in (1, (3, 17, 33)[seed % 3]):
            check_product(functools.partial(launching.fused_linear, backend=backend), packed, columns, count, dtype)


def run_ptx(text, operands):
    """The few instructions that the kernel's look-up has, as PTX's manual defines them, for one thread."""
    held = {f"${i}": x for i, x in enumerate(operands, 8)}
    for op, target, sources in re.findall(r"(\w+\.[\w.]+) ({[^}]*}|\w+), ([^;]*);", text):
        a, *rest = (held[x] if x in held else int(x, 0) for x in sources.split(", "))
        match op.split(".")[0], rest:
            case "mov", [] if "{" in target:
                held |= dict(zip(target.strip("{}").split(", "), (a & 0xFFFF, a >> 16), strict=True))
            case "mov", []:
                held[target] = a
            case "and", [b]:
                held[target] = a & b
            case "shr", [b]:
                held[target] = a >> b
            case "lop3", [b, c, table]:
                bits = ((a >> i & 1) << 2 | (b >> i & 1) << 1 | c >> i & 1 for i in range(32))
                held[target] = sum((table >> at & 1) << i for i, at in enumerate(bits))
            case "prmt", [b, selector]:
                assert not selector & 0x8888, "that would copy a byte's sign"
                held[target] = sum(((b << 32 | a) >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i for i in range(4))
            case "fma", [b, c]:
                dtype = torch.bfloat16 if "bf16" in op else torch.float16
                x, y, z = torch.tensor([[a], [b], [c]], dtype=torch.uint32).view(dtype).double()
                held[target] = (x * y + z).to(dtype).view(torch.uint32).item()
            case _:
                raise AssertionError(op)
    return [held[f"${i}"] for i in range(8)]


@pytest.mark.parametrize(("dtype", "name"), [(torch.bfloat16, "bf16"), (torch.float16, "f16")])
def test_the_ptx_that_the_interpreter_cannot_run(dtype, name):
    pytest.importorskip("triton")
    from centrifuge.kernels.bof4._codes import LOOK_UP

    levels = torch.tensor(method_of(Recipe()).levels).to(dtype)
    table = levels.view(torch.uint8).view(16, 2).T.contiguous().view(torch.uint32).flatten().tolist()
    for codes, scale in zip(torch.randint(16, (40, 8)), torch.randn(40).to(dtype), strict=True):
        word, twice = int((codes << 4 * torch.arange(8)).sum()), scale.repeat(2).view(torch.uint32).item()
        got = run_ptx(LOOK_UP.replace("TYPE", name), [word, twice, *table])
        assert got == (levels[codes] * scale).view(torch.uint16).tolist()


def check_decode_kernel(product, device):
    for seed in range(16):
        rows, columns, options = random_case(seed, 1500)
        for dtype in (torch.bfloat16, torch.float16):
            check_product(product, matrix(rows, columns, device, **options), columns, seed + 1, dtype)


@needs_nvcc
def test_the_cuda_kernels_threads_on_the_host(tmp_path, monkeypatch, poisoned_empty):
    source, target = Path(__file__).with_name("bof4_on_host.cu"), tmp_path / "host.so"
    flags = "-O1", "-std=c++17", "-shared", "-Xcompiler=-fPIC", "-arch=sm_80", f"-I{native.SOURCES / 'bof4'}"
    subprocess.run(["nvcc", *flags, source, "-o", target], check=True)

    library = ctypes.CDLL(str(target))
    monkeypatch.setattr(bof4_on_cuda.Product, "launch", lambda _, problem, x: library.decode_on_host(problem))
    check_decode_kernel(on_cuda, "cpu")


@needs_nvcc
@pytest.mark.parametrize("capability", [(8, 0), (9, 0)])
@pytest.mark.rare(when=lambda capability: capability != (9, 0))
def test_the_cuda_kernel_compiles_without_spills(capability, tmp_path, monkeypatch):
    triton = pytest.importorskip("triton")
    monkeypatch.setenv("CENTRIFUGE_CACHE", str(tmp_path))
    path = bof4_on_cuda.build(capability)
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)
    assert f"sm_{capability[0]}0" in usage
    assert usage.count("STACK:0 ") == usage.count("STACK:") == 8
    assert ctypes.CDLL(str(path)).centrifuge_bof4_decode


@pytest.mark.gpu
def test_the_cuda_kernel():
    check_decode_kernel(on_cuda, "cuda")


@pytest.mark.parametrize("backend", KERNELS)
def test_wild_outlier_indices_touch_nothing_outside(backend):
    packed, x = matrix(3, 64, device_of(backend)), torch.randn(2, 64, device=device_of(backend))
    packed.outlier_columns[::2], packed.outlier_columns[1::2] = 2**31 - 1, -(2**31)
    packed.outlier_starts[0], packed.outlier_starts[3] = -(2**31), 2**31 - 1
    none = packed._replace(outlier_starts=0 * packed.outlier_starts, outlier_columns=0 * packed.outlier_columns)
    want = reference.dequantize(none, 64, torch.float32)
    assert torch.equal(products.dequantize(packed.tensors(), 64, torch.float32, backend), want)
    assert relative_error(launching.fused_linear(x, packed, None, backend), x @ want.T) < 1e-5


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (17, 32), (18, 96), (33, 200)])
def test_the_cpu_kernels_read_nothing_past_the_end(rows, columns):
    packed = Packed(*map(at_the_edge, matrix(rows, columns, block_size=32).tensors()))
    check_quantizing("cpu", at_the_edge(torch.randn(rows, columns)), block_size=32)
    for dtype in TOLERANCE:
        check_product(lambda x, *rest: on_cpu(at_the_edge(x), *rest), packed, columns, 3, dtype)
        assert products.dequantize(packed.tensors(), columns, dtype, "cpu").isfinite().all()


@pytest.mark.parametrize("backend", ["cpu", pytest.param("triton", marks=pytest.mark.gpu), CUDA])
def test_codes_past_two_to_the_31_bytes(backend):
    """Untouched pages of a mapping are zeros that take no memory."""
    rows, columns, device = 2**18 + 16, 2**14, "cpu" if backend == "cpu" else "cuda"
    last, shapes = matrix(16, columns, device, block_size=256), storage.shapes(rows, columns, 256, 1)
    codes, scales = (
        torch.frombuffer(mmap.mmap(-1, torch.Size(shape).numel(), mmap.MAP_PRIVATE), dtype=torch.uint8)
        .view(shape)
        .to(device)
        for shape in shapes[:2]
    )
    codes[-16:], scales[-16:] = last.codes, last.scales
    starts = torch.nn.functional.pad(last.outlier_starts, (rows - 16, 0))
    x = torch.randn(1, columns, device=device).bfloat16()
    got = launching.fused_linear(x, last._replace(codes=codes, scales=scales, outlier_starts=starts), None, backend)
    assert not got[:, :-16].any()
    assert relative_error(got[:, -16:], x.float() @ reference.dequantize(last, columns, torch.float32).T) < 1e-2
