"""`quoka_decode_attention`, and the index of keys that it reads."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from centrifuge._quoka import reference
from centrifuge._quoka.checks import DecodeVariant
from centrifuge._quoka.launching import index_keys, launch
from centrifuge._quoka.op import check_inputs, wants_gradient
from centrifuge._quoka.options import BUDGET, INDEXED, decode_rule
from centrifuge._quoka.planning import Plan, plan_step, row_words
from centrifuge._quoka.reference import Softmax
from centrifuge._runtime import backends
from centrifuge._runtime.inputs import autocast_inputs, check_mask, check_options
from centrifuge._runtime.library import define, is_unobserved


class QuokaIndex:
    """A two-bit copy of one layer's cached keys, in 3/32 of the bytes of its 16-bit keys and values.

    `quoka_decode_attention` adds the keys that came since its last call. After any other change of the cache, such
    as a crop, a reordering or another prompt, call `reset`.
    """

    def __init__(self) -> None:
        self._rows: Any = None  # int32 [batch, kv_heads, pages, words]
        self._pages: Any = None  # int32 [batch]: how many are up to date

    def reset(self) -> None:
        """The next call reads all keys again. The memory stays where it is, as a CUDA graph needs."""
        if self._pages is not None:
            self._pages.zero_()

    @property
    def nbytes(self) -> int:
        return 0 if self._rows is None else self._rows.nbytes + self._pages.nbytes

    def _fit(self, k: Tensor) -> None:
        """A cache that has grown will grow again, so it gets an eighth to spare."""
        (batch, heads, keys, dim), rows = k.shape, self._rows
        pages, words = max(keys // INDEXED, 1), row_words(dim)
        if rows is None or (*rows.shape[:2], rows.shape[3], rows.device) != (batch, heads, words, k.device):
            with torch.inference_mode(False):
                self._rows = torch.zeros(batch, heads, pages, words, dtype=torch.int32, device=k.device)
                self._pages = torch.zeros(batch, dtype=torch.int32, device=k.device)
        elif rows.shape[2] < pages:
            with torch.inference_mode(False):
                self._rows = F.pad(rows, (0, 0, 0, pages * 9 // 8 - rows.shape[2]))


def _decode(q: Tensor, k: Tensor, v: Tensor, rows: Tensor, pages: Tensor, chunks: Tensor, *others: Any) -> Tensor:
    table, sink_logits, budget, scale, softcap, backend = others
    rule = decode_rule(budget)
    softmax = Softmax(scale, softcap, sink_logits)
    backend = backends.choose(backend, q.device, DecodeVariant.like(q, k, v, budget, softmax, padded=table is not None))
    out = q.new_zeros(*q.shape[:3], v.shape[3])
    if backend == "reference" or not out.numel():
        with torch.autocast(q.device.type, enabled=False):
            for i, past, count, *_ in chunks.tolist():
                seen = slice(None) if table is None else table[i, : past + 1]
                if count:
                    out[i] = reference.decode(q[i], k[i, :, seen], v[i, :, seen], rule, softmax)
        return out
    plan, whole = Plan(rule, chunks, k.shape[2], min(k.shape[2], budget - 1), table, 0, rows), chunks[:, 1] // INDEXED
    index_keys(backend, k, rows, torch.stack((pages, whole), 1), plan)
    pages.copy_(whole)
    launch(backend, q, k, v, out, plan, softmax)
    return out


_DECODE = define(
    "_quoka_decode",
    "(Tensor q, Tensor k, Tensor v, Tensor(a!) rows, Tensor(b!) pages, Tensor chunks, Tensor? table, "
    "Tensor? sink_logits, int budget, float scale, float? softcap, str backend) -> Tensor",
    _decode,
    lambda q, k, v, *_: q.new_empty(*q.shape[:3], v.shape[3]),
)


def attend(
    q: Tensor, k: Tensor, v: Tensor, index: QuokaIndex, plan: Any, budget: int, softmax: Softmax, backend: str
) -> Tensor:
    index._fit(k)
    options = softmax.sink_logits, budget, softmax.scale, softmax.softcap, backend
    return (_decode if is_unobserved(q) else _DECODE)(q, k, v, index._rows, index._pages, *plan, *options)


def quoka_decode_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    index: QuokaIndex,
    budget: int = BUDGET,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    key_mask: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Attention of one new token to the `budget` keys of each KV head that suit it best, out of the whole cache.

    This is lossy, and for inference alone. A sequence within the budget is exact. Nothing waits for the device.

    Args:
        q: [batch, heads, 1, dim].
        k, v: [batch, kv_heads, seq, dim], whose last real row is the new token's.
        index: a `QuokaIndex` of this cache's own, which the call brings up to date.
        budget: at least 64. It includes the first 4 keys, the new one and the 32 before it.
        key_mask: [batch, seq] bool, False for padding and for a static cache's empty rows.

    The other arguments are those of `quoka_attention`.
    """
    q, k, v = autocast_inputs(q, k, v)

    def describe() -> str:
        return f"q {list(q.shape)}, k {list(k.shape)}, v {list(v.shape)}"

    if not q.dim() == k.dim() == v.dim() == 4 or q.shape[2] != 1 or q.shape[0] != k.shape[0] or not k.shape[2]:
        raise ValueError(f"q must be [batch, heads, 1, dim], and k and v must have its row; got {describe()}")
    check_inputs(q, k, v, describe)
    check_options(scale, None, softcap)
    if not torch.compiler.is_compiling():
        decode_rule(budget)
    if not isinstance(index, QuokaIndex):
        raise TypeError(f"index must be a centrifuge.ops.QuokaIndex; got {type(index).__name__}")
    if wants_gradient(q, k, v):
        raise RuntimeError("QuoKA attention has no gradient; call it under torch.no_grad() or torch.inference_mode().")
    if key_mask is not None:
        key_mask = check_mask("key_mask", key_mask, (k.shape[0], k.shape[2])).to(q.device)
    softmax = Softmax(q.shape[3] ** -0.5 if scale is None else scale, softcap)
    return attend(q, k, v, index, plan_step(len(q), k.shape[2], key_mask, budget, q.device), budget, softmax, backend)
