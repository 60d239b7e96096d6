"""CPU tensors that claim to be on a GPU, with Triton's interpreter and plain attention behind them."""

import functools
import itertools
from contextlib import contextmanager

import torch
from torch.nn.attention import SDPBackend

from centrifuge._runtime import backends, private
from centrifuge._training.ops import libraries


def _causal(q, k, v, scale, is_causal=True):
    """Of [..., heads, rows, dim]."""
    k, v = (x.float().repeat_interleave(q.shape[-3] // k.shape[-3], -3) for x in (k, v))
    scores = (
        q.float() @ k.mT * scale + (torch.full((q.shape[-2],) * 2, -torch.inf).triu(1) if is_causal else 0)
    ).float()
    return scores.softmax(-1) @ v, scores.logsumexp(-1)


def _runs(given):
    sides = [given[f"cum_seq_{x}"] for x in "qk"]
    assert [(x.dtype, x.diff().max()) for x in sides] == [(torch.int32, given[f"max_{x}"]) for x in "qk"]
    return zip(*(itertools.starmap(slice, itertools.pairwise(x.tolist())) for x in sides), strict=True)


def _backward(calls, *args, **kwargs):
    """As the real kernel, it takes the output and its log-sum-exp on trust."""
    names = (x.name for x in torch.ops.aten._flash_attention_backward.default._schema.arguments)
    given = dict(zip(names, args, strict=False)) | kwargs
    dout, q, k, v, out, lse = (given[x].float() for x in ("grad_out", "query", "key", "value", "out", "logsumexp"))
    assert (lse.shape, given["logsumexp"].is_contiguous()) == ((q.shape[1], len(q)), True)
    group, seen = q.shape[1] // k.shape[1], torch.zeros(len(q), len(k), dtype=torch.bool)
    for queries, keys in _runs(given):
        seen[queries, keys] = True
    seen = seen.tril() if given["is_causal"] else seen
    dout, q, out, k, v = (x.transpose(0, 1) for x in (dout, q, out, *(y.repeat_interleave(group, 1) for y in (k, v))))
    weights = (q @ k.mT * given["scale"] - lse[..., None]).exp().where(seen, 0)
    dscores = weights * (dout @ v.mT - (dout * out).sum(2, keepdim=True)) * given["scale"]
    found = dscores @ k, *(x.unflatten(0, (-1, group)).sum(1) for x in (dscores.mT @ q, weights.mT @ dout))
    calls.append("_flash_attention_backward")
    return tuple(x.transpose(0, 1).to(given["query"].dtype) for x in found)


def _emulated(op, calls):
    """The arguments are read by the op's schema, and the results are laid out as PyTorch's meta kernel has them."""

    def kernel(*args, **kwargs):
        given = dict(zip((x.name for x in op._schema.arguments), args, strict=False)) | kwargs
        assert given.get("compute_log_sumexp", True)
        assert not given["dropout_p"]
        on_meta = [x.to("meta") if isinstance(x, torch.Tensor) else x for x in args]
        results = [
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype) if isinstance(x, torch.Tensor) else x
            for x in op(*on_meta, **kwargs)
        ]
        out, lse = results[:2]
        if given.get("cum_seq_q") is None:
            found = _causal(*args[:3], given["scale"], given["is_causal"])
            out.copy_(found[0]), lse.copy_(found[1].view_as(lse))
        else:
            for queries, keys in _runs(given):
                inputs = args[0][queries], args[1][keys], args[2][keys]
                found = _causal(*(x.transpose(0, 1) for x in inputs), given["scale"], given["is_causal"])
                out[queries], lse[:, queries] = found[0].transpose(0, 1), found[1]
        calls.append(op.__name__.removesuffix(".default"))
        return tuple(results)

    return kernel


@contextmanager
def pretending(monkeypatch, choice=SDPBackend.FLASH_ATTENTION):
    """Yields the names of the libraries' attention kernels that are called. `choice` is SDPA's."""
    for owner, name, value in (
        (torch.Tensor, "is_cuda", property(lambda _: True)),
        (torch.Tensor, "is_cpu", property(lambda _: False)),
        (backends, "native_to", lambda _: "triton"),
        (libraries, "_flash_attn", lambda: None),
        (private, "sdpa_choice", lambda *_, **__: choice.value),
        (torch.backends.cuda, "is_flash_attention_available", lambda: True),
        (torch.cuda, "get_device_capability", lambda _: (9, 0)),
        (torch.cuda, "is_current_stream_capturing", lambda: False),
        (torch.cuda, "get_rng_state", lambda _: torch.get_rng_state()),
        (torch.cuda, "set_rng_state", lambda state, _: torch.set_rng_state(state)),
    ):
        monkeypatch.setattr(owner, name, value)
    calls = []
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in (
            "_scaled_dot_product_cudnn_attention",
            "_scaled_dot_product_flash_attention",
            "_flash_attention_forward",
        ):
            library.impl(name, _emulated(getattr(torch.ops.aten, name).default, calls), "CPU")
        library.impl("_flash_attention_backward", functools.partial(_backward, calls), "CPU")
        yield calls
