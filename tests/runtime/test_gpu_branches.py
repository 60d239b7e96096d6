"""The Python code that only a GPU reaches, on a pretended one."""

import functools

import pytest
import torch
from backends import ON_GPU, Ops, relative_error, results
from models import pair, step_error, tokens
from pretend_gpu import pretending
from prompts import OPTIONS, batch, dense, qkv
from torch.nn.attention import SDPBackend

from centrifuge._quoka import op
from centrifuge._training.ops import libraries, reference
from centrifuge._training.ops.head import CrossEntropy
from centrifuge._training.ops.tree import tree_attention
from centrifuge._training.ops.visibility import Visibility
from centrifuge.cli._doctor import command as doctor
from centrifuge.kernels import _tuning
from centrifuge.nn import BOF4Linear
from centrifuge.ops import filtered_attention, quoka_attention, quoka_paged_attention, shared_attention

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(ON_GPU, reason="test_gpu.py runs on a real one")
CPU = torch.device("cpu")


@pytest.fixture
def gpu(monkeypatch):
    with pretending(monkeypatch) as calls:
        yield calls


def attention_error(batch=2, seq=20, kv_heads=1, **masks):
    *inputs, dout = (torch.randn(batch, heads, seq, 16).half() for heads in (2, kv_heads, kv_heads, 2))
    keep = torch.rand(batch, seq) < 0.5
    got = results(filtered_attention, inputs, dout, keep, **masks)
    want = results(reference.filtered_attention, [x.double() for x in inputs], dout, keep, **masks)
    return max(map(relative_error, got, want))


@pytest.mark.parametrize(
    ("choice", "called"),
    [
        (SDPBackend.CUDNN_ATTENTION, ["_scaled_dot_product_cudnn_attention"]),
        (SDPBackend.FLASH_ATTENTION, ["_scaled_dot_product_flash_attention"]),
        (SDPBackend.EFFICIENT_ATTENTION, ["_flash_attention_forward"]),
    ],
    ids=["cuDNN", "flash", "by lengths"],
)
def test_each_forward_feeds_the_triton_backward(choice, called, monkeypatch):
    with pretending(monkeypatch, choice) as calls:
        assert attention_error() < 3e-3
    assert calls == called


POSITION = torch.arange(20).expand(2, -1)


@pytest.mark.parametrize(
    ("masks", "by_runs"),
    [
        ({"documents": POSITION // 8}, True),
        ({"key_mask": POSITION != 9}, False),
        ({"window": 5}, False),
        ({"documents": POSITION // 8, "softcap": 2.0}, False),
    ],
    ids=["packed", "a hole", "a window", "capped"],
)
def test_documents_keep_the_librarys_forward(masks, by_runs, gpu, poisoned_empty):
    assert attention_error(**masks) < 3e-3
    assert gpu == ["_flash_attention_forward"] * by_runs


def test_long_runs_go_to_flash_even_where_sdpa_prefers_cudnn(monkeypatch):
    with pretending(monkeypatch, SDPBackend.CUDNN_ATTENTION) as calls:
        assert attention_error(1, 140, 2, documents=(torch.arange(140)[None] > 4).long()) < 3e-3
    assert calls == ["_flash_attention_forward"]


@pytest.mark.parametrize("fault", ["ImportError('undefined symbol')", "OSError('libcudart.so.12')", "RuntimeError()"])
def test_a_flash_attn_that_fails_to_import_counts_as_absent(fault, monkeypatch, tmp_path):
    (tmp_path / "flash_attn.py").write_text(f"raise {fault}")
    monkeypatch.syspath_prepend(tmp_path)
    uncached = libraries._flash_attn.__wrapped__
    with pretending(monkeypatch) as calls:
        monkeypatch.setattr(libraries, "_flash_attn", uncached)
        assert attention_error() < 3e-3
    assert calls == ["_scaled_dot_product_flash_attention"]


def test_a_tuning_table_can_turn_the_runs_off(gpu):
    with _tuning.trying(CPU, {"attention.varlen": False}):
        assert attention_error(documents=POSITION // 8) < 3e-3
    assert not gpu


@pytest.mark.parametrize("merged", [False, True])
def test_a_tree_goes_to_the_flash_kernel_once_for_each_depth_if_the_table_says_so(merged, gpu, poisoned_empty):
    index = torch.tensor([[0, 1, 2, 3, 4, 5], [0, 1, 2, 6, 7, -1], [0, 1, 2, 3, 8, 9], [10, 11, 12, -1, -1, -1]])
    dout, *inputs = (torch.randn(13, heads, 16).half() for heads in (2, 2, 1, 1))
    with _tuning.trying(CPU, {"attention.merged": merged}):
        got = results(shared_attention, inputs, dout, index)
    want = results(reference.shared_attention, [x.double() for x in inputs], dout, index)
    assert max(map(relative_error, got, want)) < 3e-3
    assert gpu == [f"_flash_attention_{x}" for x in ("forward", "backward") for _ in range(3 * merged)]


@pytest.mark.parametrize(("dim", "kv_heads"), [(256, 1), (512, 2)])
def test_sdpa_gets_no_groups_of_heads_that_only_its_math_kernel_takes(dim, kv_heads, gpu, spy):
    q, k, v = (torch.randn(1, heads, 9, dim).half() for heads in (2, 1, 1))
    want, calls = dense(q, k, v).transpose(1, 2), spy(torch.nn.functional, "scaled_dot_product_attention")
    assert relative_error(tree_attention(q, k, v, Visibility().spans(1, 9, CPU), dim**-0.5), want) < 3e-3
    assert [keys.shape[1] for _, keys, _ in calls] == [kv_heads]


def test_a_step_with_dropout_and_an_odd_vocabulary(gpu, monkeypatch):
    """The oracle draws as a GPU does too."""
    model, stock = pair("phi3", {"fused_head": True}, num_hidden_layers=1, num_attention_heads=2)
    for module in stock.modules():
        if isinstance(module, torch.nn.Dropout):
            monkeypatch.setattr(module, "forward", lambda x, p=module.p: torch.native_dropout(x, p, True)[0])
    with Ops() as ops:
        assert step_error(model, stock, tokens(1), input_ids=tokens(1)) < 1e-4
    assert len(ops.calls[torch.ops.aten.native_dropout.default]) == 2 * 2
    tiles = CrossEntropy("triton")._tiles(torch.zeros(1, 64), model.lm_head.weight, None)
    assert [(part.start, part.stop) for part, *_ in tiles] == [(0, 96), (96, 97)]


@pytest.fixture
def variants(monkeypatch):
    """What Triton would compile, by its own rules, for the launches that the interpreter runs."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend
    from triton.runtime import interpreter, jit

    found, run = set(), interpreter.InterpretedFunction.run

    @functools.cache
    def binder(kernel):
        real = jit.JITFunction(kernel.fn, **kernel.kwargs)
        return jit.create_function_from_signature(real.signature, real.params, make_backend(GPUTarget("cuda", 90, 32)))

    def noted(kernel, *args, grid, warmup, **kwargs):
        found.add((kernel.fn.__name__, kernel, str(binder(kernel)(*args, **kwargs)[1:])))
        return run(kernel, *args, grid=grid, warmup=warmup, **kwargs)

    monkeypatch.setattr(interpreter.InterpretedFunction, "run", noted)
    return found


@pytest.mark.parametrize("more", [(), pytest.param((32, 17, 11, 10, 24, 12, 19, 14), marks=pytest.mark.exhaustive)])
def test_steps_of_new_lengths_compile_nothing(gpu, variants, more):
    shape = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}
    model = pair(patch={"fused_head": True}, **shape)[0].half()
    for step, seq in enumerate((21, 16, 13, *more)):
        ids = tokens(2, seq)
        real = torch.arange(seq) < torch.tensor([[seq], [seq - 1 - step % 4]])
        model(ids, attention_mask=real, labels=ids.masked_fill(~real, -100)).loss.backward()
        if not step:
            first = set(variants)
    assert {name for name, *_ in first} >= {"attention_dq", "gather_rows", "logits_gradient"}
    assert variants - first == set()


def test_prompts_and_batches_of_new_lengths_compile_nothing(gpu, variants):
    layer = BOF4Linear(64, 16, dtype=torch.float16)
    for step, (seq, count) in enumerate(((70, 3), (64, 1), (97, 8), (49, 2), (128, 1))):
        quoka_attention(*qkv(seq, heads=1, kv_heads=1), 16, chunk=32, dense_tail=0, backend="triton")
        layer(torch.randn(count, 64).half())
        if not step:
            first = set(variants)
    assert {name for name, *_ in first} >= {"list_chunks", "score_keys", "attend", "multiply"}
    assert variants - first == set()


def test_auto_follows_the_crossover_of_the_table(gpu, spy):
    launched, inputs = spy(op, "launch"), qkv(80, heads=2, kv_heads=1)
    assert relative_error(quoka_attention(*inputs, 16, chunk=32, dense_tail=0), dense(*inputs)) < 1e-5
    assert not launched
    with _tuning.trying(CPU, {"quoka.crossover.all": 79}):
        got = quoka_attention(*inputs, 16, chunk=32, dense_tail=0)
    assert relative_error(got, quoka_attention(*inputs, 16, chunk=32, dense_tail=0, backend="reference")) < 1e-5
    assert [call[0] for call in launched] == ["triton"]


def test_bad_pages_are_refused_on_the_device(gpu, monkeypatch):
    monkeypatch.setattr("centrifuge._quoka.paged.is_unobserved", lambda _: True)  # or `Ops` would see one op
    q, k, v, table, *rest = batch()[0]
    with Ops() as ops, pytest.raises(RuntimeError, match="block_table must name blocks"):
        quoka_paged_attention(q, k, v, table + 10**6, *rest, **OPTIONS)
    assert torch.ops.aten._assert_async.msg in ops.calls
    assert torch.ops.aten._local_scalar_dense.default not in ops.calls


def test_doctor_checks_the_gpus_paths(gpu, new_run):
    checks = {(x.name, x.backend): x for x in doctor.checks(CPU) if x.dtype == torch.float16}
    attention = {backend for name, backend in checks if name == "attention"}
    assert attention == {"triton", "PyTorch flash"}
    assert checks["attention", "PyTorch flash"].run()
    assert checks["causal attention", "PyTorch flash"].run()
    assert set(gpu) == {"_flash_attention_forward", "_flash_attention_backward", "_scaled_dot_product_flash_attention"}
