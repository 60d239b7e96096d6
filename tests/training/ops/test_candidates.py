"""The fastest right kernel for attention wins, on a pretended GPU and by a pretended clock."""

import functools

import pytest
import torch
from backends import ON_GPU, relative_error, results
from pretend_gpu import pretending
from torch.nn.attention import flex_attention

from centrifuge._runtime.proofs import timings, verdicts
from centrifuge._runtime.proofs.trial import Trial
from centrifuge._training.ops import attention_checks, candidates, reference, spans_flex, spans_merged, spans_reference
from centrifuge._training.ops.attention_checks import FLASH_4, FLEX, MERGED, TREE, AttentionVariant
from centrifuge.cli._doctor import kernels as doctor
from centrifuge.ops import shared_attention

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(ON_GPU, reason="test_gpu.py runs on a real one")
CPU = torch.device("cpu")
INDEX = torch.tensor([[0, 1, 2, 3, 4, 5], [0, 1, 2, 6, 7, -1], [0, 1, 2, 3, 8, 9], [10, 11, 12, -1, -1, -1]])


class Library:
    """Stands in for a kernel. It takes so many `seconds`, and multiplies its dq by `factor`."""

    def __init__(self, race, name, seconds):
        self.race, self.name, self.seconds, self.factor = race, name, seconds, 1
        self.forward = spans_reference.forward

    def backward(self, *arguments):
        dq, dk, dv = spans_reference.backward(*arguments)
        self.race.now += self.seconds
        self.race.latest = self.name
        return dq * self.factor, dk, dv


class Race:
    def __init__(self, **seconds):
        self.now, self.latest = 0.0, None
        names = {"ours": "triton", "merged": MERGED, "flex": FLEX, "flash": FLASH_4}
        self.kernels = {names[name]: Library(self, names[name], x) for name, x in seconds.items()}

    def winner(self, backend="auto"):
        dout, *inputs = (torch.randn(13, heads, 16).half() for heads in (2, 2, 1, 1))
        got = results(shared_attention, inputs, dout, INDEX.clone(), backend=backend)
        want = results(reference.shared_attention, [x.double() for x in inputs], dout, INDEX)
        assert max(map(relative_error, got, want)) < 3e-3
        return self.latest


@pytest.fixture
def race(monkeypatch, new_run):
    race = Race(ours=4, merged=3, flex=2, flash=1)

    def kernels_of(name, has_sinks=False):
        return race.kernels.get(name, spans_reference)

    for module in (attention_checks, candidates):
        monkeypatch.setattr(module, "kernels_of", kernels_of)
    monkeypatch.setattr(attention_checks, "_TIMED", dict.fromkeys(attention_checks._TIMED, ((8, 2, 3),)))
    monkeypatch.setattr(candidates, "_LEAST_TIMED", 10)
    monkeypatch.setattr(spans_flex, "flash_version", lambda: "4.0")
    monkeypatch.setattr(timings, "time", type("Clock", (), {"perf_counter": lambda: race.now}))
    with pretending(monkeypatch):
        yield race


@pytest.mark.parametrize("fastest", ["triton", MERGED, FLEX, FLASH_4])
def test_the_fastest_wins_and_a_second_run_times_nothing(fastest, race, new_run, spy):
    race.kernels[fastest].seconds = 0.5
    timed = spy(timings, "renew")
    assert race.winner() == fastest
    new_run()
    assert race.winner() == fastest
    assert [call[:2] for call in timed] == [(["triton", MERGED, FLEX, FLASH_4], TREE)]


def test_a_gain_within_the_noise_changes_nothing(race):
    race.kernels["triton"].seconds = 1.02
    assert race.winner() == "triton"


def test_a_wrong_kernel_cannot_win(race):
    race.kernels[FLASH_4].factor = 1.1
    with pytest.warns(UserWarning, match="the FlashAttention-4 kernel for attention .* wrong result"):
        assert race.winner() == FLEX


def test_a_library_that_fails_after_its_check_gives_way(race):
    assert race.winner() == FLASH_4
    race.kernels[FLASH_4].factor = None
    with pytest.warns(UserWarning, match="FlashAttention-4 .* raised TypeError"):
        assert race.winner() == "triton"
    assert race.winner() == FLEX


def test_timing_chooses_nothing_with_deterministic_algorithms_on(race, request):
    assert race.winner() == FLASH_4
    request.getfixturevalue("poisoned_empty")
    assert race.winner() == "triton"


def test_nor_for_a_named_back_end_or_few_rows(race, monkeypatch, spy):
    timed = spy(timings, "renew")
    assert race.winner("triton") == "triton"
    monkeypatch.setattr(candidates, "_LEAST_TIMED", 14)
    assert race.winner() == "triton"
    assert not timed


def test_a_gpu_that_is_too_full_for_timing_keeps_the_usual_kernel(race, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(AttentionVariant, "workload", full)
    with pytest.warns(UserWarning, match="too little GPU memory to time"):
        assert race.winner() == "triton"


def test_doctor_times_them_again(race, new_run):
    assert race.winner() == FLASH_4
    race.kernels[MERGED].seconds = 0.5
    (line,) = doctor.renew_timings(CPU)
    assert "on a tree: PyTorch flash 500.00 ms, FlashAttention-4 1000.00 ms" in line
    new_run()
    assert race.winner() == MERGED


def test_a_library_is_asked_only_for_what_it_takes(race, monkeypatch):
    def libraries(dtype=torch.bfloat16, dim=64, **options):
        return candidates.libraries_for(CPU, AttentionVariant(dtype, 2, 1, dim, **options))

    assert libraries(sinks=True) == [MERGED, FLEX, FLASH_4]
    assert libraries(capped=True) == [FLEX, FLASH_4]
    assert libraries(torch.float32) == libraries(dim=512) == []
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (12, 0))
    assert libraries() == [MERGED, FLEX]


def test_the_timed_tree_is_one_that_the_flash_kernels_take():
    spans = attention_checks.spans_of(attention_checks._TIMED[TREE], Trial(CPU))
    assert max(depth for *_, depth in spans_merged.nodes(spans)) == 1


# FlexAttention itself.


@pytest.mark.parametrize("queries_in_a_tile", [128, 256])
def test_the_block_mask_is_the_one_that_pytorch_would_make(queries_in_a_tile):
    spans = attention_checks.spans_of([(520, 300, 130), (75,)], Trial(CPU))
    spans = spans.of_queries(torch.arange(100, 1025))
    ours = spans_flex.block_mask(spans, queries_in_a_tile)
    theirs = flex_attention.create_block_mask(ours.mask_mod, 1, 1, 925, 1025, "cpu", (queries_in_a_tile, 128))

    def tiles(counts, indices):
        return [row[:count] for count, row in zip(counts[0, 0].tolist(), indices[0, 0].tolist(), strict=True)]

    for names in (("kv_num_blocks", "kv_indices"), ("full_q_num_blocks", "full_q_indices")):
        got, want = (tiles(*(getattr(mask, name) for name in names)) for mask in (ours, theirs))
        assert got == want
        assert any(want)


@pytest.fixture
def flex_on_a_cpu(monkeypatch, new_run):
    """Traced as on a GPU, and then run by PyTorch's plain version, which has a backward."""
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    compiled = torch.compile(spans_flex._attend, fullgraph=True, dynamic=True, backend="aot_eager")
    monkeypatch.setattr(spans_flex, "compiled", lambda: compiled)
    yield
    torch.compiler.reset()


@pytest.mark.parametrize("options", [{"capped": True, "sinks": True}, {}], ids=["capped with sinks", "plain"])
@pytest.mark.rare(when=lambda options: not options)
def test_flex_attention_passes_its_check(options, flex_on_a_cpu):
    verdict = verdicts.of(FLEX, CPU, AttentionVariant(torch.float16, 2, 1, 16, **options))
    assert verdict.failure is None


def test_flash_attention_4_is_asked_for_through_flex_attention(monkeypatch):
    def attend(asked, q, k, v, mask, scale, softcap, kernel):
        asked.append((kernel, mask.BLOCK_SIZE))
        return q, q[..., 0]

    spans, x, asked = attention_checks.spans_of([(9,)], Trial(CPU)), torch.zeros(9, 1, 16), []
    monkeypatch.setattr(spans_flex, "compiled", lambda: functools.partial(attend, asked))
    for major in (9, 10):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _, major=major: (major, 0))
        attention_checks.kernels_of(FLASH_4).forward(x, x, x, spans, 1.0, None)
    assert asked == [("FLASH", (128, 128)), ("FLASH", (256, 128))]
