"""CPU tensors that claim to be on a GPU, with Triton's interpreter and plain attention behind them."""

import itertools
from contextlib import contextmanager

import torch
from torch.nn.attention import SDPBackend

from centrifuge._runtime import backends, private
from centrifuge._training.ops import libraries


def _causal(q, k, v, scale):
    """Of [..., heads, rows, dim]."""
    k, v = (x.float().repeat_interleave(q.shape[-3] // k.shape[-3], -3) for x in (k, v))
    scores = (q.float() @ k.mT * scale + torch.full((q.shape[-2],) * 2, -torch.inf).triu(1)).float()
    return scores.softmax(-1) @ v, scores.logsumexp(-1)


def _emulated(op, calls):
    """The arguments are read by the op's schema, and the results are laid out as PyTorch's meta kernel has them."""

    def kernel(*args, **kwargs):
        given = dict(zip((x.name for x in op._schema.arguments), args, strict=False)) | kwargs
        assert given["is_causal"]
        assert given.get("compute_log_sumexp", True)
        assert not given["dropout_p"]
        on_meta = [x.to("meta") if isinstance(x, torch.Tensor) else x for x in args]
        results = [
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype) if isinstance(x, torch.Tensor) else x
            for x in op(*on_meta, **kwargs)
        ]
        out, lse = results[:2]
        if (boundaries := given.get("cum_seq_q")) is None:
            found = _causal(*args[:3], given["scale"])
            out.copy_(found[0]), lse.copy_(found[1].view_as(lse))
        else:
            assert boundaries.dtype == torch.int32
            assert boundaries.diff().max() == given["max_q"] == given["max_k"]
            for run in itertools.starmap(slice, itertools.pairwise(boundaries.tolist())):
                found = _causal(*(x[run].transpose(0, 1) for x in args[:3]), given["scale"])
                out[run], lse[:, run] = found[0].transpose(0, 1), found[1]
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
        yield calls
