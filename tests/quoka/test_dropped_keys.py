"""The dropped keys keep their share of the softmax: through a weighted sample, and in a prefill the blocks' means."""

import math

import pytest
import torch
import torch.nn.functional as F
from backends import ALL, KERNELS, TRITON, device_of, relative_error
from prompts import dense, qkv

from centrifuge._quoka import reference
from centrifuge._quoka.options import MOST_WEIGHT, make_rule
from centrifuge.ops import QuokaIndex, quoka_attention, quoka_decode_attention, quoka_paged_attention


def with_a_sink(new, keys, backend):
    """The first key takes about half of the attention, and has no value. The others' values have a mean of 1."""
    q, k, v = qkv(new, keys, heads=2, kv_heads=1, backend=backend)
    q, v = q / 2, v / 2 + 1
    q[..., 0], k[..., 0], k[..., 0, :], v[..., 0, :] = 4, 0, 0, 0
    k[..., 0, 0] = math.log(keys)
    return q, k, v


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("rule", ["all", "pooled"])
def test_a_sink_does_not_take_the_dropped_keys_share(backend, rule):
    inputs, options = with_a_sink(16, 1300, backend), {"budget": 64, "dense_tail": 0, "backend": backend}
    assert relative_error(quoka_attention(*inputs, rule=rule, **options), dense(*inputs)) < 0.15
    assert relative_error(quoka_attention(*inputs, rule="paper", sinks=4, **options), dense(*inputs)) > 0.7


@pytest.mark.parametrize("backend", ALL)
def test_nor_does_it_in_decoding(backend):
    inputs = with_a_sink(1, 1300, backend)
    assert relative_error(quoka_decode_attention(*inputs, QuokaIndex(), 128, backend=backend), dense(*inputs)) < 0.15


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("window", [8, 20], ids=["sampled", "no key to choose"])
def test_each_block_has_the_weight_of_its_keys(backend, window):
    """With even attention, and values that name their block."""
    past = 3 * 256 + 70
    q, k, _ = qkv(2, past + 2, heads=1, kv_heads=1, backend=backend)
    block = (torch.arange(past + 2, device=q.device) // 256).clamp(max=2)
    v = F.one_hot(block, 16).float()[None, None]
    got = quoka_attention(q * 0, k, v, 24, window=window, dense_tail=0, backend=backend)[0, 0, 0, :3]
    assert (got * (past + 1)).tolist() == pytest.approx([256, 256, 256 + 70 + 1], rel=1e-5)


def test_the_sample_is_fair_and_never_drops_a_key_far_above_the_rest():
    rule, scores = make_rule(200, sinks=0, window=0), 1.5 * torch.randn(400, 2000)
    kept, log_weights = reference.sample(scores, 200, rule, 8192)
    for size in (scores.exp(), (scores > 0).float()):
        estimate = (size.gather(1, kept) * log_weights.exp()).sum()
        assert estimate / size.sum() == pytest.approx(1, abs=0.03)
    kept, log_weights = reference.sample(scores, 200, rule, MOST_WEIGHT)
    assert 0 == log_weights.min() < log_weights.max() <= math.log(MOST_WEIGHT) + 1e-6
    far_above = scores > scores.topk(200).values[:, -1:] + math.log(MOST_WEIGHT)
    assert far_above.sum() > 1000
    assert not far_above.scatter(1, kept, False).any()


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_more_means_than_one_step_takes(backend, dtype, poisoned_empty):
    keys = 26000 if backend == "cpu" else 8800
    inputs = qkv(3, keys, heads=2, kv_heads=1, value_dim=20, backend=backend, dtype=dtype)
    got, want = (quoka_attention(*inputs, 150, dense_tail=0, softcap=3.0, backend=x) for x in (backend, "reference"))
    assert relative_error(got, want) < max(1e-5, 2 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("backend", KERNELS)
def test_padding_is_in_no_mean(backend, poisoned_empty):
    q, k, v = qkv(8, 640, heads=1, kv_heads=1, batch=2, backend=backend)
    column = torch.arange(640, device=q.device)
    real = torch.stack((column >= 77, column % 9 != 1))
    k, v = (x.masked_fill(~real[:, None, :, None], torch.nan) for x in (k, v))
    got, want = (quoka_attention(q, k, v, 24, dense_tail=0, key_mask=real, backend=x) for x in (backend, "reference"))
    assert relative_error(got, want) < 1e-5


@pytest.mark.parametrize(("backend", "wave"), [("cpu", None), pytest.param("triton", 2, marks=TRITON.marks)])
def test_each_sequence_of_a_paged_batch_has_its_own_means(backend, wave, monkeypatch, poisoned_empty):
    """Among decodes and empty sequences. In Triton the waves are short, so a slot serves several sequences in turn."""
    if wave:
        monkeypatch.setattr("centrifuge.kernels.quoka._launch._Selection._wave_size", lambda _: (wave, wave))
    with torch.device(device_of(backend)):
        new, keys = torch.tensor([(1, 700), (4, 300), (0, 9), (12, 520), (4, 600)]).T
        starts = F.pad(new.cumsum(0), (1, 0))
        table = torch.randperm(5 * 44).view(5, 44)
        inputs = torch.randn(21, 1, 16), *torch.randn(2, 5 * 44, 16, 1, 16), table, starts, keys
    got, want = (quoka_paged_attention(*inputs, 24, chunk=4, dense_tail=0, backend=x) for x in (backend, "reference"))
    assert relative_error(got, want) < 1e-5
