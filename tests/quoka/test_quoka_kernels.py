"""What only one kind of QuoKA kernel has: instruction sets, threads, waves, tiles and memory."""

import ctypes
import dataclasses
import os
import random
import shutil

import pytest
import torch
from backends import TRITON, device_of, needs_triton, relative_error
from prompts import RULES, SMALL, dense, qkv, under

from centrifuge._quoka import planning, reference
from centrifuge._quoka.options import make_rule
from centrifuge._runtime import native
from centrifuge.cli._shared.machine import peak_memory
from centrifuge.ops import quoka_attention

PROBES = "all_probes", "paper_probes", "pooled_probes"
AFTER_PROBES = "score_keys", "choose_keys", "average_blocks", "weigh_means", "attend"


def check_instruction_set(isa, monkeypatch):
    monkeypatch.setattr(native, "best_isa", lambda _: isa)
    cases = ("paper", 450, 4, 64), ("pooled", 450, 6, 33), ("pooled", 1, 2, 16), ("all", 450, 6, 64)
    for dtype in [torch.bfloat16] if isa == 3 else [torch.float32, torch.float16, torch.bfloat16]:
        for rule, new, heads, dim in cases:
            q, k, v = qkv(new, 701, heads, 2, dim, dtype=dtype)
            inputs = q, k.mT.contiguous().mT if dim == 33 else k, v
            options = {"budget": 101, "chunk": 25 if dim == 33 else 300, "dense_tail": 9, "rule": rule}
            got, want = (quoka_attention(*inputs, **options, backend=name) for name in ("cpu", "reference"))
            assert relative_error(got, want) < max(1e-5, torch.finfo(dtype).eps), (dtype, rule)


@pytest.mark.parametrize("isa", range(4))
def test_each_instruction_set_that_this_cpu_has(isa, monkeypatch):
    if isa > native.best_isa(torch.bfloat16):
        pytest.skip("this CPU lacks it")
    check_instruction_set(isa, monkeypatch)


def test_the_avx512_code_in_emulation(monkeypatch, tmp_path):
    if native.best_isa() != 1:
        pytest.skip("for CPUs with AVX2 and no AVX-512")
    sources = shutil.copytree(native.SOURCES, tmp_path / "cpu", ignore=shutil.ignore_patterns("training", "bof4"))
    monkeypatch.setattr(native, "SOURCES", sources)
    monkeypatch.setenv("CXX", f"{os.environ.get('CXX') or 'c++'} -DCENTRIFUGE_EMULATE")
    monkeypatch.setenv("CENTRIFUGE_CACHE", str(tmp_path))
    library = ctypes.CDLL(str(native.build()))
    monkeypatch.setattr(native, "library", lambda: library)
    for isa in (2, 3):
        check_instruction_set(isa, monkeypatch)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_passes_through_and_means_round_to_even(dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    values = values[(values.abs() >= 1e-30) | ~values.isfinite()]  # fp32's denormals are flushed
    zeros = torch.zeros(1, 1, 2, 1, dtype=dtype)
    for v in values.split(16384):
        v = torch.stack((v, v.roll(1)))
        v[1, ~v[1].isfinite() | (v[1].float().abs() > 1e37)] = 0
        got = quoka_attention(zeros, zeros, v[None, None], backend="cpu")[0, 0]
        want = torch.stack((v[0], v.float().mean(0).to(dtype)))
        fine = want.float().abs().nan_to_num(0, 0, 0).amax(0) < 1e37
        torch.testing.assert_close(got[:, fine], want[:, fine], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("rule", RULES)
def test_threads_change_nothing(rule, threads):
    inputs, outs = qkv(500), []
    for count in (1, 3, 8):  # which also makes four, two and one chunks share a pass over the keys
        threads(count + count // 3 * 2)
        outs.append(quoka_attention(*inputs, **under(rule, SMALL)))
    assert torch.equal(outs[0], outs[1])
    assert torch.equal(outs[0], outs[2])


@pytest.fixture
def launches(monkeypatch):
    """The names of the Triton kernels launched. They run unless `dry` is appended first."""
    from centrifuge.kernels.quoka import _launch

    names = []

    class Watched:
        def __init__(self, name):
            self.name, self.kernel = name, getattr(_launch, name)

        def __getitem__(self, grid):
            names.append(self.name)
            return (lambda *_, **__: None) if names[0] == "dry" else self.kernel[grid]

    for name in (*PROBES, *AFTER_PROBES):
        monkeypatch.setattr(_launch, name, Watched(name))
    return names


@pytest.mark.parametrize("backend", [TRITON])
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.rare(when=lambda rule: rule == "paper")
def test_waves_and_spans(backend, rule, launches, monkeypatch, spy):
    monkeypatch.setattr("centrifuge.kernels.quoka._launch.WAVE_BYTES", 9000 if rule == "paper" else 14000)
    monkeypatch.setattr("centrifuge.kernels.quoka._launch._SPAN", 64)
    inputs, selected = qkv(60, 200, heads=2, kv_heads=1, batch=2, backend=backend), spy(torch.cuda, "device_of")
    got, want = (quoka_attention(*inputs, **under(rule, SMALL), backend=name) for name in (backend, "reference"))
    assert relative_error(got, want) < 1e-5
    others = ("score_keys", "choose_keys", "attend") if rule == "paper" else AFTER_PROBES
    assert launches == [f"{rule}_probes", *others] * (5 if rule == "all" else 4)
    assert {x.device for (x,) in selected} == {got.device}


@pytest.mark.parametrize("backend", [TRITON])
@pytest.mark.parametrize("wanted", [1, 40, 64, 65, 500])
@pytest.mark.parametrize("levels", [1, 3, 2**31 - 1])
@pytest.mark.rare(when=lambda wanted, levels: (levels, wanted) not in ((1, 65), (3, 40), (2**31 - 1, 64)))
def test_top_k_is_a_stable_sort(backend, wanted, levels):
    """With the floor and without, and with more ties than its list can hold."""
    from centrifuge.kernels.quoka._choose import choose_keys

    rule, keep = make_rule(wanted + 5, 16, 4, 2, 3, 0, "pooled"), wanted + 5
    with torch.device(device_of(backend)):
        ranks = torch.randint(-levels, levels, (2, 1000), dtype=torch.int32)
        ranks[1] = ranks[1].sort().values
        ranks[0, 500:502] = torch.tensor([2**31 - 1, -(2**31) + 1])
        chunks, spare, chosen = (torch.zeros(shape, dtype=torch.int32) for shape in ((1, 5), (2, 256), (2, keep)))
        chunks[0] = torch.tensor([0, 1005, 16, keep, 0])
    constants = {"KV_HEADS": 2, "SETS": 128, "MOST_WEIGHT": 1, "ADDS_DRAWS": False}
    choose_keys[(2,)](chunks, ranks, spare, chosen, None, 1000, keep, 0, 2, 3, **constants)
    assert torch.equal(chosen.long(), reference.choose(torch.nn.functional.pad(ranks, (2, 3)), keep, rule))


@pytest.mark.parametrize("backend", [TRITON])
def test_the_control_scores_nothing_and_a_short_prompt_chooses_nothing(backend, launches):
    inputs = qkv(60, heads=1, kv_heads=1, backend=backend)
    got, want = (quoka_attention(*inputs, **SMALL, window=20, backend=name) for name in (backend, "reference"))
    assert relative_error(got, want) < 1e-5
    assert relative_error(quoka_attention(*inputs, backend=backend), dense(*inputs)) < 1e-5
    assert launches == ["choose_keys", "average_blocks", "weigh_means", "attend", "attend"]


@pytest.mark.parametrize("backend", [TRITON])
def test_one_launch_makes_the_table_of_chunks(backend):
    pick, device = random.Random(0).choice, torch.device(device_of(backend))
    for _ in range(40):
        rule = make_rule(pick([8, 30, 0.3]), pick([1, 4, 16]), None, 1, 2, pick([0, 7]), pick(RULES))
        rule = dataclasses.replace(rule, exact_up_to=pick([0, 0, 50]))
        new = torch.randint(0, 60, (3,))
        lengths = torch.stack((new, new + torch.randint(0, 30, (3,)), torch.randint(-3, 9, (3,)), -new))
        lengths = pick([lengths.to(device), (3, *lengths[:3, 0].tolist())])
        got, want = (planning._chunks(rule, 186 // rule.chunk + 6, lengths, device, x) for x in (backend, "cpu"))
        assert torch.equal(got, want)


@needs_triton
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(("tokens", "budget", "most"), [(2**15, 1024, 1), (2**17, 1024, 10), (2**17, 0.25, 14)])
def test_triton_needs_few_launches_little_memory_and_no_values_on_the_host(rule, tokens, budget, most, launches, spy):
    """Tensors on the meta device have no values to read."""
    from centrifuge.kernels.quoka import _launch

    launches.append("dry")
    q, k = (torch.empty(1, heads, tokens, 128, dtype=torch.float16, device="meta") for heads in (32, 8))
    chosen = make_rule(budget, rule=rule)
    plan = planning.plan_batch(
        chosen, q, tokens, torch.empty(1, tokens, dtype=torch.bool, device="meta"), 0, "reference"
    )
    waves = spy(_launch._Selection, "choose")
    _launch.attention(q, k, k, q, plan, reference.Softmax(0.1))
    held = [*vars(waves[0][0]).values(), *waves[0][0].means]
    held = [x for x in held if isinstance(x, torch.Tensor) and x is not q and x is not k]
    assert len(held) == (5 if rule == "paper" else 10)
    assert sum(x.nbytes for x in held) <= 2**29
    assert len(waves) <= (2 * most if rule == "all" else most)  # whose probes take more room
    assert len(launches) - 1 <= 6 * len(waves)


@pytest.mark.parametrize("rule", ["all", "pooled"])
def test_the_cpu_needs_little_memory_at_128k_tokens(rule):
    q, k = torch.zeros(1, 32, 4, 128).bfloat16(), torch.zeros(1, 8, 1, 128).bfloat16().expand(-1, -1, 2**17, -1)
    with peak_memory(q.device) as peak:
        quoka_attention(q, k, k, dense_tail=0, rule=rule)
    means = 2 * k.nbytes / 256
    assert 2**20 < (peak.bytes - means) / torch.get_num_threads() < 5.5 * 2**20
