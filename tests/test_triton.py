"""What only the Triton kernels need: compilation, skipped tiles and 64-bit offsets."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from backends import ON_GPU, TRITON, device_of, results

from centrifuge.ops import filtered_attention
from centrifuge.reference import _spans

pytest.importorskip("triton")

from centrifuge.kernels.filtered import _attention, _rows

ROOT = Path(__file__).parent.parent
SHARED_MEMORY = {80: 99 * 1024, 90: 227 * 1024}  # sm_86 and sm_89 run the sm_80 tilings in 99 KiB
interpreted = pytest.mark.skipif(ON_GPU, reason="looks inside the interpreter")


def variants(usual, more):
    """For both architectures. `make test` leaves out the second list, as a variant takes about ten seconds."""
    lists = [pytest.param(usual, id="usual"), pytest.param(more, id="more", marks=pytest.mark.exhaustive)]
    return lambda test: pytest.mark.parametrize("arch", [80, 90])(pytest.mark.parametrize("variants", lists)(test))


def compile_kernels(arch, variants, each=6):
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": str(ROOT)}
    command = [sys.executable, ROOT / "tests/compile_kernels.py", str(arch), *variants]
    kernels = [json.loads(line) for line in subprocess.check_output(command, env=environment).splitlines()]
    assert len(kernels) == each * len(variants)
    assert [k for k in kernels if k["shared"] > SHARED_MEMORY[arch]] == []
    return kernels


@variants(["bfloat16:128"], ["bfloat16:64", "bfloat16:64:capped", "float16:64", "float16:128", "bfloat16:128:capped"])
def test_head_sizes_64_and_128_use_tensor_cores_and_do_not_spill(arch, variants):
    for kernel in compile_kernels(arch, variants):
        assert kernel["spilled"] == 0, kernel
        if kernel["kernel"].startswith("attention"):
            assert (kernel["wgmma"] > 0, kernel["mma"] > 0) == (arch == 90, arch == 80), kernel


@variants(["float32:64:capped"], ["float32:64", "bfloat16:32", "float16:80", "bfloat16:256:capped", "float32:256"])
def test_other_variants_compile_and_fit(arch, variants):
    assert {kernel["variant"] for kernel in compile_kernels(arch, variants)} == set(variants)


@variants(["bfloat16:128:quoka:paged", "bfloat16:128:quoka:paper"], ["bfloat16:128:quoka", "float16:64:quoka:paged"])
def test_quoka_uses_tensor_cores_prefetches_and_does_not_spill(arch, variants):
    for kernel in compile_kernels(arch, variants, each=4):
        assert kernel["spilled"] == 0, kernel
        if kernel["kernel"] in ("score_keys", "attend"):
            assert (kernel["wgmma"] > 0, kernel["mma"] > 0) == (arch == 90, arch == 80), kernel
            assert kernel["prefetches"] > 0, kernel


@pytest.mark.exhaustive
@pytest.mark.parametrize("arch", [80, 90])
def test_other_quoka_variants_compile_and_fit(arch):
    variants = ["bfloat16:256:quoka:padded:capped:mqa", "float32:80:quoka:paper:paged:mha"]
    assert {kernel["variant"] for kernel in compile_kernels(arch, variants, each=4)} == set(variants)


@variants(["bfloat16:64:bof4"], ["float16:32:bof4:odd", "float32:256:bof4"])
def test_bof4_compiles_without_spills_and_batches_use_tensor_cores(arch, variants):
    kernels = compile_kernels(arch, variants, each=5)
    assert [kernel for kernel in kernels if kernel["spilled"]] == []
    assert [kernel["mma"] > 0 for kernel in kernels[:5]] == [False, True, True, False, False]


@interpreted
def test_products_are_done_for_visible_tiles_alone(spy):
    from triton.runtime.interpreter import InterpreterBuilder

    seq, dim = 1024, 16
    q, keep = torch.randn(1, 1, seq, dim, requires_grad=True), torch.arange(seq)[None] % 2 == 0
    dots = spy(InterpreterBuilder, "create_dot")

    def products(**options):
        """For each pair of the causal triangle."""
        out = filtered_attention(q, q, q, keep, backend="triton", **options)
        dots.clear()
        out.sum().backward()
        return sum(a.data.size * b.data.shape[1] for _, a, b, *_ in dots) / (seq * seq / 2 * dim)

    # dq: three products on half of the pairs. dk and dv: four on a quarter. Plus the diagonal's tiles.
    assert 2.5 <= products() < 2.7
    assert products(window=64) < 0.7


@interpreted
def test_the_interpreter_refuses_bf16_and_any_refuses_huge_heads():
    keep = torch.ones(1, 2, dtype=torch.bool)
    for q, message in ((torch.ones(1, 1, 2, 16).bfloat16(), "bf16 wrongly"), (torch.ones(1, 1, 2, 512), "over 256")):
        with pytest.raises(RuntimeError, match=message):
            filtered_attention(q, q, q, keep, backend="triton")


@pytest.mark.parametrize("backend", [TRITON])
@pytest.mark.parametrize("programs", [1, 4, 10**6])
def test_every_way_to_share_out_a_gqa_group(backend, programs, monkeypatch, spy):
    monkeypatch.setattr(_attention, "_ENOUGH_PROGRAMS", programs)
    launches, gathers = spy(_attention, "backward"), spy(_rows, "gather")
    with torch.device(device_of(backend)):
        *inputs, dout = (torch.randn(1, heads, 40, 16) for heads in (8, 2, 2, 8))
        keep = torch.arange(40)[None] % 2 == 0
    got, want = (results(filtered_attention, inputs, dout, keep, backend=name) for name in (backend, "reference"))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert (len(launches), len(gathers)) == (1, 9)


@pytest.mark.parametrize("backend", [TRITON])
def test_offsets_past_two_to_the_31_elements(backend):
    """Only the last rows are touched, so on a CPU the rest takes no memory."""
    keys, dim = 2**31 // 64 + 8, 64
    with torch.device(device_of(backend)):
        k = torch.empty(keys, 1, dim, dtype=torch.float16)
        k[:3], k[-4:] = 0, torch.randn(4, 1, dim)
        q, dout = torch.randn(2, 3, 1, dim).half()
        far = torch.tensor([[0], [0], [keys - 4], [keys]], dtype=torch.int32).repeat(1, 3)
        near = torch.tensor([[0], [0], [0], [4]], dtype=torch.int32).repeat(1, 3)
        assert torch.equal(_rows.gather(k[None], torch.arange(keys - 4, keys)), k[-4:])
        by_column = k[:, 0].T[None]  # here a column's offset passes the limit
        assert torch.equal(_rows.gather(by_column[:, :, :: keys - 1], torch.arange(2)), by_column[0, :2, :: keys - 1])
    out, lse = _attention.forward(q, k, k, far[2:], 0.1, None)
    dq = _attention.backward(dout, q, k, k, out, lse, far, 0.1, None)[0]
    want = _spans.forward(q, k[-4:], k[-4:], near[2:], 0.1, None)
    want_dq = _spans.backward(dout, q, k[-4:], k[-4:], *want, near, 0.1, None)[0]
    torch.testing.assert_close((out, lse, dq), (*want, want_dq), rtol=1e-2, atol=3e-3)


@pytest.mark.parametrize("backend", [TRITON])
def test_launches_select_their_tensors_device(backend, spy):
    selected = spy(torch.cuda, "device_of")
    q = torch.randn(1, 1, 8, 16, device=device_of(backend))
    results(filtered_attention, [q, q, q], q, q[:, 0, :, 0] < 9, window=3, backend=backend)
    assert [x.device for (x,) in selected] == [q.device] * 11  # the forward, the backward and nine gathers
