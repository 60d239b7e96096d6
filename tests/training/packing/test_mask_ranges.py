"""transformers' mask functions are read without their entries, and with the same result."""

import random

import pytest
import torch
from models import gradient_error, pair, tokens
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import masking_utils as hf

from centrifuge._training.packing import mask_ranges, masks

BATCH, SEQ = 2, 23


def random_function(pick, depth):
    def table(most):
        values = torch.randint(-1, most, (BATCH, SEQ))
        return pick.choice((values, values.sort().values, (values == 0).cumsum(1), values * 2**40))

    if depth:
        return pick.choice((hf.and_masks, hf.or_masks))(*(random_function(pick, depth - 1) for _ in range(2)))
    of_keys, of_queries = table(6), table(6)
    relation = pick.choice((torch.eq, torch.le, torch.lt, torch.ge, torch.gt))
    return pick.choice(
        (
            hf.causal_mask_function,
            hf.sliding_window_overlay(pick.randrange(1, 9)),
            hf.chunked_overlay(5, torch.tensor([0, 3])),
            hf.packed_sequence_mask_function(of_keys),
            hf.padding_mask_function(of_keys > 0),
            lambda b, h, q, k: of_queries[b, q] > 1,
            lambda b, h, q, k: relation(of_keys[b, k], of_queries[b, q]),
            lambda b, h, q, k: relation(of_queries[b, q], of_keys[b, k]),
        )
    )


def entries(function):
    indices = torch.arange(BATCH).view(-1, 1, 1, 1), torch.zeros(1, 1, 1, 1), torch.arange(SEQ).view(1, 1, -1, 1)
    return function(*indices, torch.arange(SEQ).view(1, 1, 1, -1)).expand(BATCH, 1, SEQ, SEQ)[:, 0]


def test_a_range_holds_all_keys_that_are_seen_and_an_exact_one_no_others():
    pick, key, exact = random.Random(0), torch.arange(SEQ), []
    for _ in range(400):
        function = random_function(pick, pick.randrange(3))
        start, stop, is_exact = mask_ranges.of_function(function, BATCH, SEQ, key.device)
        inside, seen = (start[..., None] <= key) & (key < stop[..., None]), entries(function)
        assert not (seen & ~inside).any()
        assert torch.equal(seen[is_exact], inside[is_exact])
        exact.append(bool(is_exact.all()))
    assert 100 < sum(exact) < 300


@pytest.mark.parametrize(
    "function",
    [
        lambda b, h, q, k: (q - k) >= 0,
        lambda b, h, q, k: ~(k > q),
        lambda b, h, q, k: (k > q).logical_not(),
        lambda b, h, q, k: torch.logical_and(k <= q, q >= 0),
        lambda b, h, q, k: k.float() <= q,
        lambda b, h, q, k: torch.ones(SEQ, SEQ, dtype=torch.bool).tril()[q, k],
        lambda b, h, q, k: (k <= q) * (q >= 0),
        lambda b, h, q, k: (k > q) == False,  # noqa: E712
    ],
)
def test_any_other_function_is_read_by_its_entries(function):
    assert mask_ranges.of_function(function, BATCH, SEQ, torch.device("cpu")) is None
    window = hf.and_masks(function, hf.sliding_window_overlay(4))
    first, last = masks.bounds_of_function(BATCH, SEQ, SEQ, window, None, device="cpu")
    assert (first.tolist(), last) == ([[max(0, i - 3) for i in range(SEQ)]] * BATCH, None)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_packed_row_is_read_without_its_entries(family, spy):
    dense, ranges = spy(masks, "_from_entries"), spy(mask_ranges, "of_function")
    ids, positions = tokens(1, 40), torch.cat([torch.arange(n) for n in (13, 1, 26)])[None]
    model, stock = pair(family, {"drop": 0}, attn_implementation="eager")  # which applies a cap in every release
    for each in (model, stock):
        each(input_ids=ids, position_ids=positions, labels=ids, use_cache=False).loss.backward()
    assert gradient_error(model, stock) < 1e-4
    assert (bool(ranges), dense) == (True, [])


class Elements(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        self.count += out.numel() if isinstance(out, torch.Tensor) else 0
        return out


def test_the_work_is_linear():
    def work(seq):
        documents = hf.packed_sequence_mask_function(torch.arange(seq)[None] // 3000)
        function = hf.and_masks(hf.sliding_window_causal_mask_function(1024), documents)
        with Elements() as elements:
            first, _ = masks.bounds_of_function(1, seq, seq, function, None, device="cpu")
        assert first[0, [2999, 3000, 3500]].tolist() == [1976, 3000, 3000]
        return elements.count

    assert work(2**15) <= 8 * work(2**12)
