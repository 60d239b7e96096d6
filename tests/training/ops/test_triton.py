"""What only the Triton kernels need: skipped tiles and 64-bit offsets."""

import pytest
import torch
from backends import ON_GPU, TRITON, device_of, relative_error, results

from centrifuge._training.ops import spans_reference
from centrifuge._training.ops.visibility import Spans
from centrifuge.ops import filtered_attention, shared_attention

pytest.importorskip("triton")

from centrifuge.kernels.training import _attention, _rows

interpreted = pytest.mark.skipif(ON_GPU, reason="looks inside the interpreter")


@interpreted
@pytest.mark.parametrize("seq", [512, pytest.param(1024, marks=pytest.mark.exhaustive)])
def test_products_are_done_for_visible_tiles_alone(spy, seq):
    from triton.runtime.interpreter import InterpreterBuilder

    dim = 16
    q, keep = torch.randn(1, 1, seq, dim, requires_grad=True), torch.arange(seq)[None] % 2 == 0
    dots = spy(InterpreterBuilder, "create_dot")

    def products(**options):
        """For each pair of the causal triangle."""
        out = filtered_attention(q, q, q, keep, backend="triton", **options)
        dots.clear()
        out.sum().backward()
        return sum(a.data.size * b.data.shape[1] for _, a, b, *_ in dots) / (seq * seq / 2 * dim)

    # dq: three products on half of the pairs. dk and dv: four on a quarter. Plus the diagonal's tiles.
    assert 2.5 <= products() < 2.5 + 200 / seq
    assert products(window=64) < 700 / seq


@interpreted
def test_the_interpreter_refuses_bf16_and_any_refuses_huge_heads():
    keep = torch.ones(1, 2, dtype=torch.bool)
    for q, message in ((torch.ones(1, 1, 2, 16).bfloat16(), "bf16 wrongly"), (torch.ones(1, 1, 2, 520), "over 512")):
        with pytest.raises(RuntimeError, match=message):
            filtered_attention(q, q, q, keep, backend="triton")


@pytest.mark.parametrize("backend", [TRITON])
def test_heads_of_512_are_tiled(backend, spy):
    launched = spy(_attention, "backward")
    index = torch.tensor([[*range(40)], [*range(33), *range(40, 47)]], device=device_of(backend))
    dout, *inputs = (torch.randn(47, heads, 512).to(index.device, torch.float16) for heads in (2, 2, 1, 1))
    got = results(shared_attention, inputs, dout, index, backend=backend)
    want = results(shared_attention, [x.double() for x in inputs], dout, index, backend="reference")
    assert max(map(relative_error, got, want)) < 3e-3
    assert len(launched) == 1


@pytest.mark.parametrize("backend", [TRITON])
@pytest.mark.parametrize("programs", [1, 4, 10**6])
@pytest.mark.rare(when=lambda programs: programs == 1)
def test_every_way_to_share_out_a_gqa_group(backend, programs, monkeypatch, spy):
    monkeypatch.setattr(_attention, "_ENOUGH_PROGRAMS", programs)
    launches, gathers = spy(_attention, "backward"), spy(_rows, "gather")
    with torch.device(device_of(backend)):
        *inputs, dout = (torch.randn(1, heads, 40, 16) for heads in (8, 2, 2, 8))
        keep = torch.arange(40)[None] % 2 == 0
    got, want = (results(filtered_attention, inputs, dout, keep, backend=name) for name in (backend, "reference"))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert (len(launches), len(gathers)) == (1, 7)


@pytest.mark.parametrize("backend", [TRITON])
def test_offsets_past_two_to_the_31_elements(backend):
    """Only the last rows are touched, so on a CPU the rest takes no memory."""
    keys, dim = 2**31 // 64 + 8, 64
    with torch.device(device_of(backend)):
        k = torch.empty(keys, 1, dim, dtype=torch.float16)
        k[:3], k[-4:] = 0, torch.randn(4, 1, dim)
        q, dout = torch.randn(2, 3, 1, dim).half()
        far, near = (
            Spans(torch.tensor([[n - 4], [n]]).int().repeat(1, 3), torch.full((n,), 3, dtype=torch.int32))
            for n in (keys, 4)
        )
        kept = torch.arange(3)
        assert torch.equal(_rows.gather(k[None], torch.arange(keys - 4, keys)), k[-4:])
        by_column = k[:, 0].T[None]  # here a column's offset passes the limit
        assert torch.equal(_rows.gather(by_column[:, :, :: keys - 1], torch.arange(2)), by_column[0, :2, :: keys - 1])
    out, lse = _attention.forward(q, k, k, far, 0.1, None)
    dq = _attention.backward(dout, q, k, k, out, lse, far, 0.1, None, kept)[0]
    want = spans_reference.forward(q, k[-4:], k[-4:], near, 0.1, None)
    want_dq = spans_reference.backward(dout, q, k[-4:], k[-4:], *want, near, 0.1, None, kept)[0]
    torch.testing.assert_close((out, lse, dq), (*want, want_dq), rtol=1e-2, atol=3e-3)


@pytest.mark.parametrize("backend", [TRITON])
def test_launches_select_their_tensors_device(backend, spy):
    selected = spy(torch.cuda, "device_of")
    q = torch.randn(1, 1, 8, 16, device=device_of(backend))
    results(filtered_attention, [q, q, q], q, q[:, 0, :, 0] < 9, window=3, backend=backend)
    assert [x.device for (x,) in selected] == [q.device] * 10  # the forward, dq, dk and dv, and seven gathers
