"""`ops.quoka_paged_attention` gives each sequence what `quoka_attention` gives it alone."""

import pytest
import torch
from backends import ALL, KERNELS, device_of, relative_error
from prompts import OPTIONS, batch, under

from centrifuge.ops import quoka_attention, quoka_paged_attention


def alone(sequences, prompts=None, **options):
    outs = [
        quoka_attention(*(x.transpose(0, 1)[None] for x in inputs), **options, prompt_length=n, backend="reference")
        for inputs, n in zip(sequences, prompts or [None] * len(sequences), strict=True)
    ]
    return torch.cat(outs, 2)[0].transpose(0, 1)


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize(("rule", "page"), [("pooled", 16), ("paper", 7), ("paper", 1), ("all", 7)])
@pytest.mark.rare(when=lambda backend, page: backend == "triton" and page != 7)
def test_prefill_and_decode_rows_mixed(backend, rule, page, poisoned_empty):
    arguments, sequences = batch(page=page, device=device_of(backend))
    got = quoka_paged_attention(*arguments, **under(rule, OPTIONS), backend=backend)
    assert relative_error(got.cpu(), alone(sequences, **under(rule, OPTIONS))) < 1e-5


@pytest.mark.parametrize("backend", ALL)
def test_prompt_lengths_a_share_and_a_padded_output(backend):
    (q, *rest), sequences = batch(device=device_of(backend))
    options, prompts = OPTIONS | {"budget": 0.25, "softcap": 2.0, "scale": 0.4}, [150, 70, 9, 122, 1, 57, 5]
    q = torch.cat((q, q[:6]))
    out = torch.full((4, 96, 32), 7.0, device=q.device).transpose(0, 1)[..., ::2]
    given = {"prompt_lens": torch.tensor(prompts, device=q.device), "max_seq_len": 120, "out": out}
    assert quoka_paged_attention(q, *rest, **options, **given, backend=backend) is out
    assert relative_error(out[:90].cpu(), alone(sequences, prompts, **options)) < 1e-5
    assert (out[90:] == 7).all()


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("order", [(0, 1, 2, 3, 4), (0, 3, 1, 2, 4), (1, 0, 3, 4, 2)])
def test_any_cache_layout(backend, order):
    (q, k, v, table, *rest), sequences = batch([(20, 70), (1, 30)], device=device_of(backend))
    stored = torch.stack((k, v), 1).permute(order).contiguous()
    k, v = stored.permute(torch.tensor(order).argsort().tolist()).unbind(1)
    got = quoka_paged_attention(q, k, v, table.long().T.contiguous().T, *rest, **OPTIONS, backend=backend)
    assert relative_error(got.cpu(), alone(sequences, **OPTIONS)) < 1e-5


def test_no_tokens():
    arguments, _ = batch([(0, 5)])
    assert quoka_paged_attention(*arguments).shape == (0, 4, 16)


@pytest.mark.parametrize(
    ("index", "change", "options", "message"),
    [
        (3, lambda table: table + 100, {}, "blocks from 0 to 62"),
        (3, lambda table: table.flip(1), {}, "blocks from 0 to 62"),
        (3, lambda table: table[:, :2], {}, "fit block_table"),
        (3, lambda table: table.float(), {}, "int32 or int64"),
        (4, lambda starts: starts + 1, {}, "within the 90 rows"),
        (4, lambda starts: starts.flip(0), {}, "must not fall"),
        (4, lambda starts: starts[1:], {}, r"query_starts must be \[8\]"),
        (5, lambda keys: keys // 2, {}, "cover its queries"),
        (5, lambda keys: keys, {"max_seq_len": 119}, "max_seq_len"),
        (0, lambda q: q[None], {}, r"\[tokens, heads, dim\]"),
        (0, lambda q: q.requires_grad_(), {}, "no gradient"),
        (0, lambda q: q, {"out": torch.empty(90, 4, 8)}, "out must be"),
        (1, lambda k: k.to(torch.float8_e4m3fn), {}, "one floating dtype"),
    ],
)
def test_bad_input_is_refused_before_a_kernel_reads_it(index, change, options, message):
    arguments, _ = batch()
    arguments[index] = change(arguments[index])
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        quoka_paged_attention(*arguments, **options)


def test_opcheck_and_one_graph():
    arguments, sequences = batch()
    q, k, v, *indices = (x.nan_to_num() for x in arguments)
    options = None, None, "cpu", 20, 16, 4, None, 3, 4, "pooled"
    inputs = q, k, v, torch.zeros_like(q), *indices, None, 120, *options
    torch.library.opcheck(torch.ops.centrifuge._quoka_paged_attention, inputs)
    got = torch.compile(quoka_paged_attention, backend="aot_eager", fullgraph=True)(*arguments, **OPTIONS)
    assert relative_error(got, alone(sequences, **OPTIONS)) < 1e-5
