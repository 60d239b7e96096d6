import functools
import random

import pytest
import torch
import torch.nn.functional as F
from backends import ALL, KERNELS, ON_GPU, device_of, relative_error, results

from centrifuge._runtime import native
from centrifuge._training.ops import libraries, reference, spans_cpu, spans_reference
from centrifuge.nn import FilteredAttention
from centrifuge.ops import filtered_attention

pytestmark = pytest.mark.usefixtures("poisoned_empty")


def problem(backend="cpu", batch=2, seq=70, dim=32, heads=4, kv_heads=2, dtype=torch.float32, share=0.5):
    with torch.device(device_of(backend)):
        q, k, v, dout = (torch.randn(batch, h, seq, dim).to(dtype) for h in (heads, kv_heads, kv_heads, heads))
        return [q, k, v], dout, torch.rand(batch, seq) < share


def exact(inputs, dout, keep, **options):
    return results(reference.filtered_attention, [x.double() for x in inputs], dout, keep, **options)


def check(backend, inputs, dout, keep, **options):
    got = results(filtered_attention, inputs, dout, keep, backend=backend, **options)
    for name, a, b in zip(("out", "dq", "dk", "dv"), got, exact(inputs, dout, keep, **options), strict=True):
        torch.testing.assert_close(a.double(), b, rtol=1e-4, atol=2e-5, msg=lambda text, name=name: f"{name}: {text}")
    for gradient in got[1:]:
        assert not gradient.transpose(1, 2)[~keep].any()


def masks(name, keep):
    position = torch.arange(keep.shape[1], device=keep.device).expand_as(keep)
    edge = torch.tensor([[9], [40]], device=keep.device)
    options = {
        "causal": {},
        "window": {"window": 17},
        "window of one": {"window": 1},
        "left padding": {"key_mask": position >= edge},
        "right padding": {"key_mask": position < edge},
        "holes": {"key_mask": position % 3 > 0},
        "all padding": {"key_mask": position < 0},
        "documents": {"documents": position // edge},
        "softcap": {"softcap": 1.5, "scale": 0.4},
        "wide softcap": {"softcap": 50.0},
        "negative scale": {"scale": -0.2},
    }
    together = options["window"] | options["holes"] | options["documents"] | options["softcap"]
    return together if name == "together" else options[name]


def test_the_definition_is_sdpa_when_all_is_kept():
    inputs, dout, keep = problem(share=1)
    want = results(F.scaled_dot_product_attention, inputs, dout, is_causal=True, enable_gqa=True)
    for a, b in zip(exact(inputs, dout, keep), want, strict=True):
        assert relative_error(a, b) < 1e-5


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize(
    "mask",
    ["causal", "window", "window of one", "left padding", "right padding", "holes", "all padding", "documents",
     "softcap", "wide softcap", "negative scale", "together"],
)  # fmt: skip
@pytest.mark.rare(when=lambda backend, mask: backend == "triton" and mask not in ("causal", "all padding", "together"))
def test_masks(backend, mask):
    inputs, dout, keep = problem(backend)
    check(backend, inputs, dout, keep, **masks(mask, keep))


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("seq", [0, 1, 2, 31, 33, 47, 49, 63, 64, 65, 129])
@pytest.mark.rare(when=lambda backend, seq: backend == "triton" and seq not in (0, 1, 33, 65))
def test_lengths_around_a_tile(backend, seq):
    inputs, dout, keep = problem(backend, batch=1, seq=seq, share=2)
    check(backend, inputs, dout, keep, key_mask=keep)


@pytest.mark.parametrize("backend", ALL)
def test_any_kept_count_in_any_sequence(backend):
    inputs, dout, keep = problem(backend, batch=5, seq=40)
    keep[0], keep[1], keep[2], keep[3] = False, True, False, False
    keep[2, 0] = keep[3, -1] = True
    check(backend, inputs, dout, keep)
    check(backend, inputs, dout, torch.zeros_like(keep))


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("dim", [32, 64, 80, 128, 256])
@pytest.mark.rare(when=lambda backend, dim: dim not in (32, 80) if backend == "cpu" else dim != 32)
def test_16_bit_error_is_at_most_twice_plain_pytorchs(backend, dtype, dim):
    if backend == "triton" and dtype == torch.bfloat16 and not ON_GPU:
        pytest.skip("the interpreter's bf16 is wrong")
    inputs, dout, keep = problem(backend, batch=1, seq=420, dim=dim, heads=2, kv_heads=1, dtype=dtype)
    got = results(filtered_attention, inputs, dout, keep, backend=backend, window=400)
    plain = results(reference.filtered_attention, inputs, dout, keep, window=400)
    for a, b, want in zip(got, plain, exact(inputs, dout, keep, window=400), strict=True):
        assert a.dtype == dtype
        assert relative_error(a, want) <= 2 * relative_error(b, want)


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.rare(when=lambda backend, seed: backend == "triton" and seed not in (1, 2))
def test_random_problems(backend, seed):
    pick = random.Random(seed)
    kv_heads = pick.choice([1, 3])
    shape = {"seq": pick.randint(1, 150), "dim": pick.choice([5, 24, 96, 200]), "heads": kv_heads * pick.choice([1, 3])}
    inputs, dout, keep = problem(backend, kv_heads=kv_heads, share=pick.random(), **shape)
    documents = (torch.rand(keep.shape, device=keep.device) < 0.02).cumsum(1)
    check(backend, inputs, dout, keep, window=pick.randint(1, 150), documents=documents)


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("options", [{}, {"window": 9}], ids=["library forward", "own forward"])
@pytest.mark.parametrize("layout", ["sliced", "transposed", "expanded"])
@pytest.mark.rare(when=lambda backend, options, layout: backend == "triton" and (layout != "sliced" or not options))
def test_strides(backend, options, layout):
    inputs, dout, keep = problem(backend)
    change = {
        "sliced": lambda x: torch.stack((x, x), -1).repeat_interleave(2, 2)[:, :, ::2, :, 1],
        "transposed": lambda x: x.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0),
        "expanded": lambda x: x[:1, :1].expand_as(x),
    }[layout]
    check(backend, [change(x) for x in inputs], change(dout), keep.T.contiguous().T, **options)


@pytest.mark.parametrize("backend", KERNELS)
def test_large_scores_stay_finite(backend):
    (q, k, v), dout, keep = problem(backend)
    got = results(filtered_attention, [8 * q, 8 * k, v], dout, keep, window=60, backend=backend)
    for a, b in zip(got, exact([8 * q, 8 * k, v], dout, keep, window=60), strict=True):
        assert relative_error(a, b) < 1e-3


@pytest.mark.parametrize("backend", KERNELS)
def test_nan_is_not_hidden(backend):
    (q, k, v), dout, keep = problem(backend, share=2)
    q[0, 0, 5, 0] = torch.nan
    out, dq, *_ = results(filtered_attention, [q, k, v], dout, keep, window=60, backend=backend)
    assert out[0, 0, 5].isnan().all()
    assert dq[0, 0, 5].isnan().all()


@pytest.mark.parametrize("isa", range(3), ids=native.ISAS[:3])
@pytest.mark.parametrize("count", [1, 2, 5])
def test_each_instruction_set_and_thread_count(isa, count, threads, monkeypatch):
    if isa > native.best_isa():
        pytest.skip("this CPU lacks it")
    monkeypatch.setattr(native, "best_isa", lambda: isa)
    threads(count)
    inputs, dout, keep = problem(seq=130, dim=112)
    check("cpu", inputs, dout, keep, **masks("together", keep))


def test_auto_runs_the_native_kernel_after_pytorchs_forward(spy):
    native, library, plain = spy(spans_cpu, "_launch"), spy(libraries, "forward"), spy(spans_reference, "backward")
    check("auto", *problem())
    assert ([call[0] for call in native], len(library), plain) == (["backward"], 1, [])
    check("auto", *problem(), window=5)
    assert ([call[0] for call in native], len(library), plain) == (["backward", "forward", "backward"], 1, [])


@pytest.mark.parametrize("name", ["cuDNN", "PyTorch flash"])
def test_gpu_library_forwards_have_the_layout_we_expect(name):
    q, k = (torch.empty(2, heads, 70, 64, device="meta", dtype=torch.bfloat16) for heads in (4, 2))
    out, lse = libraries.forward(name, q, k, k, 0.1)
    assert (out.shape, lse.shape, lse.dtype) == ((2, 70, 4, 64), (2, 70, 4), torch.float32)


def test_autocast_and_module():
    inputs, dout, keep = problem()
    with torch.autocast("cpu", torch.bfloat16):
        got = results(FilteredAttention(window=9, softcap=3.0, scale=0.2), inputs, dout, keep)
    assert [x.dtype for x in got] == [torch.bfloat16, *[torch.float32] * 3]
    for a, b in zip(got, exact(inputs, dout, keep, window=9, softcap=3.0, scale=0.2), strict=True):
        assert relative_error(a, b) < 2e-2
    dense = results(FilteredAttention(), inputs, dout)
    assert relative_error(dense[2], exact(inputs, dout, torch.ones_like(keep))[2]) < 1e-5


def test_float64_warns_of_the_reference_path():
    inputs, dout, keep = problem(dtype=torch.float64)
    with pytest.warns(UserWarning, match="slow reference path.*float64"):
        got = results(filtered_attention, inputs, dout, keep)
    assert relative_error(got[1], exact(inputs, dout, keep)[1]) < 1e-12


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"keep": torch.ones(2, 69, dtype=torch.bool)}, ValueError, r"keep must have shape \[2, 70\]"),
        ({"keep": torch.ones(2, 70)}, TypeError, "keep must be a bool tensor"),
        ({"key_mask": torch.ones(70, dtype=torch.bool)}, ValueError, "key_mask must have shape"),
        ({"documents": torch.ones(70)}, ValueError, "documents must have shape"),
        ({"q": torch.ones(2, 3, 70, 32)}, ValueError, "multiple of the heads"),
        ({"q": torch.ones(2, 4, 60, 32)}, ValueError, "self-attention"),
        ({"v": torch.ones(2, 2, 70, 32).half()}, TypeError, "one floating dtype"),
        ({"window": 0}, ValueError, "window"),
        ({"softcap": 0.0}, ValueError, "softcap"),
        ({"scale": torch.ones(())}, TypeError, "gets no gradient"),
        ({"dropout_p": 0.1}, TypeError, "dropout_p"),
        ({"backend": "fast"}, ValueError, "backend must be one of"),
        ({"backend": "cuda"}, RuntimeError, "no CUDA C.. kernel"),
        ({"backend": "triton"}, RuntimeError, "not on a GPU|not installed"),
    ],
)
def test_bad_arguments(change, error, message, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    (q, k, v), _, keep = problem()
    with pytest.raises(error, match=message):
        filtered_attention(**{"q": q, "k": k, "v": v, "keep": keep} | change)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("backend", ["reference", "cpu", *["triton"] * ON_GPU])
def test_opcheck(backend, masked):
    device = device_of(backend)
    q, k, v = (torch.randn(2, 9, heads, 16, device=device).transpose(1, 2).requires_grad_() for heads in (4, 2, 2))
    keep, first = torch.rand(2, 9, device=device) < 0.5, torch.arange(9, device=device).expand(2, 9) // 5 * 5
    inputs = (q, k, v, keep, *((first, first > 0, 0.3, 4.0) if masked else [None] * 4), backend)
    torch.library.opcheck(torch.ops.centrifuge._filtered_attention, inputs)
    with torch.no_grad():
        out, lse = torch.ops.centrifuge._filtered_attention(*inputs)
        detached = out, out, lse, q.detach(), k.detach(), v.detach(), *inputs[3:]
    torch.library.opcheck(torch.ops.centrifuge._filtered_attention_gradients, detached)


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)])
def test_one_graph_holds_two_calls_with_their_own_masks(compiler):
    def twice(attend, q, k, v, score):
        return attend(attend(q, k, v, score < 0.3, window=5), k, v, score > 0.2, documents=(score > 2).long())

    compiled = torch.compile(functools.partial(twice, filtered_attention), backend=compiler, fullgraph=True)
    for seq in (12, 17):
        (q, k, v, dout), score = torch.randn(4, 2, 2, seq, 16), torch.rand(2, seq)
        want = results(functools.partial(twice, reference.filtered_attention), (q, k, v), dout, score)
        torch.testing.assert_close(results(compiled, (q, k, v), dout, score), want)
