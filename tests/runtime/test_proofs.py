"""Each kernel is checked before its first use. These tests make kernels wrong on purpose."""

import copy
import ctypes
import json
import random
import shutil
import warnings
from dataclasses import replace
from pathlib import Path

import numpy
import pytest
import torch
from backends import Ops, relative_error
from micro_batches import cached_rows, completions
from models import build, gradient_error, grouped, pair, step_error
from prompts import qkv

import centrifuge
from centrifuge._bof4 import on_cpu as bof4_on_cpu
from centrifuge._bof4 import products
from centrifuge._bof4.checks import DequantizeVariant, ExpertsVariant, ProductVariant, QuantizeVariant
from centrifuge._quoka import on_cpu as quoka_on_cpu
from centrifuge._quoka.checks import DecodeVariant, PrefillVariant
from centrifuge._runtime import native
from centrifuge._runtime.proofs import store, verdicts
from centrifuge._training.ops import logits_cpu, spans_cpu, spans_merged
from centrifuge._training.ops.attention_checks import AttentionVariant
from centrifuge._training.ops.head_check import HeadVariant
from centrifuge.nn import BOF4Linear
from centrifuge.ops import quoka_attention

pytestmark = pytest.mark.usefixtures("new_run")
CPU = torch.device("cpu")
VARIANT = AttentionVariant(torch.float32, 4, 2, 16)  # of the tests' Llama


def wrong_values(x):
    x.mul_(1.05)


def just_after(x):
    return x.data_ptr() + x.itemsize * (1 + sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True)))


def writes_past_the_end(x):
    ctypes.memset(just_after(x), 0, x.itemsize)


def writes_before_the_start(x):
    ctypes.memset(x.data_ptr() - x.itemsize, 0, x.itemsize)


def reads_past_the_end(x):
    x.add_(0 * ctypes.c_float.from_address(just_after(x)).value)


def raises(x):
    raise RuntimeError("ptxas failed")


FAULTS = {
    wrong_values: "gave a wrong result",
    writes_past_the_end: "wrote outside its buffers",
    writes_before_the_start: "wrote outside its buffers",
    reads_past_the_end: "gave NaN",
    raises: "raised RuntimeError: ptxas failed",
}
every_fault = pytest.mark.parametrize("fault", FAULTS)
three_faults = pytest.mark.parametrize("fault", [wrong_values, writes_past_the_end, raises])


@pytest.fixture
def spoil(monkeypatch):
    """spoil(owner, name, fault, output) has the fault follow each call. `output(result, *args)` is what it hits."""
    monkeypatch.setattr(products, "_checked", {})

    def change(owner, name, fault, output):
        right = getattr(owner, name)

        def wrong(*args):
            result = right(*args)
            fault(output(result, *args))
            return result

        monkeypatch.setattr(owner, name, wrong)

    return change


def first(result, *_):
    return result[0]


def exact_error(**options):
    model, stock = pair(patch={"drop": 0, **options})
    for each in (model, stock):
        each(**grouped(), use_cache=False).loss.backward()
    assert centrifuge.last_step(model).rows["shared"] > 100
    return gradient_error(model, stock)


@every_fault
@pytest.mark.parametrize("part", ["forward", "backward"])
def test_wrong_attention_gives_way_to_pytorchs_flash_kernel(part, fault, spoil, spy):
    spoil(spans_cpu, part, fault, first)
    merged = spy(spans_merged, "backward")
    with pytest.warns(UserWarning, match=rf"C\+\+ kernel for attention \(float32, heads 4.*{FAULTS[fault]}") as caught:
        assert exact_error() < 1e-5
    assert len(caught) == 1
    assert len(merged) == 2 + 2  # its own check, and the layers


def test_with_no_right_kernel_the_reference_runs(spoil):
    for kernels in (spans_cpu, spans_merged):
        spoil(kernels, "backward", wrong_values, first)
    with pytest.warns(UserWarning, match="failed its check") as caught:
        assert exact_error() < 1e-5
    assert ["PyTorch flash" in str(x.message) for x in caught] == [False, True]


@three_faults
def test_a_filtered_step_and_a_cached_prefix_avoid_it_too(fault, spoil):
    spoil(spans_cpu, "backward", fault, first)
    with pytest.warns(UserWarning, match=FAULTS[fault]):
        assert step_error(*pair(), **grouped()) < 1e-4
    assert cached_rows(*pair(patch={"drop": 0}), completions()) == [0, 40, 40, 0]


@three_faults
def test_a_wrong_head(fault, spoil):
    spoil(logits_cpu, "gradient", fault, lambda _, z, *others: z)
    with pytest.warns(UserWarning, match=f"cross-entropy.*{FAULTS[fault]}"):
        assert exact_error() < 1e-5


def sparse(inputs, backend):
    return quoka_attention(*inputs, 16, chunk=32, dense_tail=0, backend=backend)


@three_faults
def test_a_wrong_quoka_kernel(fault, spoil):
    spoil(quoka_on_cpu, "attention", fault, lambda _, q, k, v, out, *others: out)
    inputs = qkv(200)
    with pytest.warns(UserWarning, match=f"QuoKA prefill.*{FAULTS[fault]}"):
        assert torch.equal(sparse(inputs, "auto"), sparse(inputs, "reference"))
    with pytest.raises(RuntimeError, match=f"backend='cpu' cannot run.*{FAULTS[fault]}"):
        sparse(inputs, "cpu")


@three_faults
@pytest.mark.parametrize(
    ("owner", "name", "output", "rows"),
    [
        (bof4_on_cpu.Product, "__call__", lambda y, *_: y, 2),
        (bof4_on_cpu, "dequantize", lambda _, packed, start, out: out, 600),
    ],
    ids=["product", "dequantizing"],
)
def test_a_wrong_bof4_kernel(owner, name, output, rows, fault, spoil):
    layer = BOF4Linear.from_linear(torch.nn.Linear(100, 24))
    x = torch.randn(rows, 100)
    right = copy.deepcopy(layer)
    right.backend = "reference"
    spoil(owner, name, fault, output)
    with pytest.warns(UserWarning, match=f"BOF4.*{FAULTS[fault]}"):
        assert relative_error(layer(x), right(x)) < 1e-5


def test_a_wrong_quantizer(spoil):
    dense = torch.nn.Linear(100, 24)
    spoil(bof4_on_cpu, "quantize", torch.Tensor.bitwise_not_, lambda _, weight, importance, method, out: out[0])
    with pytest.warns(UserWarning, match="BOF4 quantizing.*wrong result"):
        layer = BOF4Linear.from_linear(dense)
    assert relative_error(layer(torch.eye(100)), dense(torch.eye(100))) < 0.1


@three_faults
def test_a_back_end_that_was_named_raises(fault, spoil):
    spoil(spans_cpu, "backward", fault, first)
    with pytest.raises(RuntimeError, match=f"backend='cpu' cannot run.*{FAULTS[fault]}.*backend='auto'"):
        exact_error(backend="cpu")


def test_a_second_run_checks_nothing(new_run, spy):
    checks = spy(verdicts, "renew")
    exact_error()
    assert [variant.kernel for *_, variant in checks] == ["attention", "cross-entropy"]
    new_run()
    exact_error()
    assert len(checks) == 2


def test_a_second_run_knows_of_the_fault_and_warns_again(new_run, spoil, spy):
    spoil(spans_cpu, "backward", wrong_values, first)
    calls = spy(spans_cpu, "backward")
    for _ in range(2):
        with pytest.warns(UserWarning, match="wrong result"):
            assert exact_error() < 1e-5
        assert len(calls) == 2
        new_run()


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (torch, "__version__", "9.0"),
        (store, "__version__", "9.0"),
        (store, "_triton_version", lambda _: "9.0"),
        (store, "_sources", lambda: "edited"),
        (native, "library_name", lambda: "another compiler's"),
        (torch.cpu, "get_capabilities", lambda: {"cpu_name": "another"}),
    ],
)
def test_a_verdict_holds_for_one_device_and_one_set_of_versions(owner, name, value, new_run, spy, monkeypatch):
    checks = spy(verdicts, "renew")
    verdicts.of("cpu", CPU, VARIANT)
    new_run()
    monkeypatch.setattr(owner, name, value)
    verdicts.of("cpu", CPU, VARIANT)
    assert len(checks) == 2


@pytest.mark.parametrize("damage", [b"", b"\xff{", b"[]", {"version": 2}, {"answer": {"failure": None}}])
def test_a_damaged_verdict_is_made_again(damage, new_run):
    want = verdicts.of("cpu", CPU, VARIANT)
    (path,) = store.folder(CPU).iterdir()
    whole = path.read_bytes()
    path.write_bytes(damage if isinstance(damage, bytes) else json.dumps(json.loads(whole) | damage).encode())
    new_run()
    assert verdicts.of("cpu", CPU, VARIANT) == want
    assert path.read_bytes() == whole


def test_a_cache_that_cannot_be_written_costs_one_warning():
    store.root().touch()
    with pytest.warns(UserWarning, match="cannot write to .* Set CENTRIFUGE_CACHE") as caught:
        assert exact_error() < 1e-5
    assert len(caught) == 1


def test_the_frozen_sample_opens(spy):
    """It has a failure, so that no new check can pass for it."""
    verdicts.of("cpu", CPU, VARIANT)
    (path,) = store.folder(CPU).iterdir()
    shutil.copy(Path(__file__).parents[1] / "samples/verdict-v1.json", path)
    assert verdicts._stored("cpu", CPU, VARIANT).failure == "wrote outside its buffers"
    assert [AttentionVariant.from_fields(x["variant"]) for x in store.questions(CPU)] == [VARIANT]


def test_a_check_disturbs_no_generator_and_no_mode():
    def states():
        return torch.get_rng_state().tolist(), numpy.random.get_state()[1].tolist(), random.getstate()

    before, saved = states(), []
    hooks = torch.autograd.graph.saved_tensors_hooks(saved.append, lambda x: x)
    with Ops() as ops, hooks, torch.autocast("cpu"), torch.inference_mode(), torch.device("meta"):
        verdict = verdicts.of("cpu", CPU, VARIANT)
    assert (verdict.failure, dict(ops.calls), saved) == (None, {}, [])
    assert 0 < verdict.error < 1e-5
    assert states() == before


def test_the_first_step_and_the_second_runs_draw_the_same_dropout(new_run):
    def loss():
        model = centrifuge.patch(build("phi3"))
        return model(**grouped(), use_cache=False).loss.item()

    first_loss = loss()
    new_run()
    assert loss() == first_loss


def test_a_check_inside_compiled_code():
    model, stock = pair(patch={"drop": 0})
    for layer in model.model.layers:
        layer.compile(backend="aot_eager", fullgraph=True)
    for each in (model, stock):
        each(**grouped(), use_cache=False).loss.backward()
    assert gradient_error(model, stock) < 1e-5
    assert ("cpu", CPU, VARIANT, False) in verdicts._known


def test_during_a_graph_capture_only_a_known_kernel_runs(monkeypatch, new_run):
    verdicts.of("cpu", CPU, VARIANT)
    new_run()
    monkeypatch.setattr(verdicts, "is_capturing", lambda _: True)
    assert verdicts.of("cpu", CPU, VARIANT).failure is None
    with pytest.raises(RuntimeError, match="Run the same call once before the capture"):
        verdicts.of("cpu", CPU, replace(VARIANT, capped=True))


def test_a_full_device_does_not_count_against_the_kernel(monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patches:
        patches.setattr(spans_cpu, "backward", full)
        with pytest.raises(torch.OutOfMemoryError):
            verdicts.of("cpu", CPU, VARIANT)
    assert verdicts.of("cpu", CPU, VARIANT).failure is None


def random_variants(pick):
    dtype = pick.choice(native.DTYPES)
    kv_heads = pick.choice((1, 2, 8))
    heads = kv_heads * pick.choice((1, 3, 4)), kv_heads, pick.choice((8, 24, 64, 128, 512))
    capped, sinks, scaled = (pick.random() < 0.5 for _ in range(3))
    yield AttentionVariant(dtype, *heads, capped, sinks)
    yield HeadVariant(dtype, capped)
    sparse = dtype, *heads, pick.choice((heads[2], 8)), pick.choice((16, 2048)), capped, sinks
    layout = pick.choice(({}, {"padded": True}, {"page": 32}))
    rule, probes = pick.choice((("all", (64,)), ("pooled", (8,)), ("paper", (16,))))
    yield PrefillVariant(*sparse, **layout, rule=rule, chunk=64, probes=probes)
    yield DecodeVariant(*sparse, **layout)
    block = pick.choice((32, 64, 256))
    matrix = dtype, pick.choice((1, 31, 64, 1001, 14336)), block, scaled
    yield from (ProductVariant(*matrix, biased=sinks), DequantizeVariant(*matrix), ExpertsVariant(*matrix))
    yield QuantizeVariant(dtype, block, signed=scaled, absolute=capped, search=sinks)


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.rare(when=lambda seed: seed > 1)
def test_right_kernels_raise_no_false_alarm(seed):
    with warnings.catch_warnings(action="error"):
        found = {variant: verdicts.of("cpu", CPU, variant) for variant in random_variants(random.Random(seed))}
    assert {variant: verdict for variant, verdict in found.items() if verdict.failure} == {}
