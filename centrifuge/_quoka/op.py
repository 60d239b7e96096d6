"""`quoka_attention`: validation and dispatch."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right

from centrifuge._quoka import reference
from centrifuge._quoka.checks import PrefillVariant
from centrifuge._quoka.launching import launch
from centrifuge._quoka.options import ALL, BUDGET, CHUNK, MAX_KEYS, Rule, rule_of, split_queries
from centrifuge._quoka.planning import Plan, keeps_all, plan_batch, tuned
from centrifuge._quoka.reference import Softmax
from centrifuge._runtime import backends
from centrifuge._runtime.inputs import autocast_inputs, check_mask, check_options
from centrifuge._runtime.library import define, is_unobserved

_LARGEST_MASK = 2**24  # entries; SDPA may build one where queries follow earlier keys


def check_inputs(q: Tensor, k: Tensor, v: Tensor, describe: Callable[[], str]) -> None:
    """What both layouts need, of tensors that are [outer, heads, rows, dim]."""
    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    if k_shape[:3] != v_shape[:3] or q_shape[3] != k_shape[3] or not q_shape[3] or not v_shape[3]:
        raise ValueError(f"k and v may differ only in dim, and q and k must share a non-zero dim; got {describe()}")
    if not k_shape[1] or not q_shape[1] or q_shape[1] % k_shape[1]:
        raise ValueError(f"the heads of q must be a multiple of the heads of k and v; got {describe()}")
    if not q.dtype == k.dtype == v.dtype or not q.is_floating_point() or q.element_size() < 2:
        raise TypeError(
            f"q, k and v must share one floating dtype of 16 bits or more; got {q.dtype}, {k.dtype} and {v.dtype}"
        )
    if not q.device == k.device == v.device:
        raise ValueError(f"q, k and v must be on one device; got {q.device}, {k.device} and {v.device}")


def wants_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def refuse_gradient(*_: object) -> NoReturn:
    raise RuntimeError(
        "QuoKA attention is for inference and has no gradient. With patch_prefill, call model.train() or "
        "centrifuge.unpatch(model) first; in your own model, train with dense or filtered attention."
    )


class _NoGradient(torch.autograd.Function):
    """Lets a forward pass run outside `no_grad`, and stops a backward pass that would skip attention."""

    @staticmethod
    def forward(ctx: Any, attend: Callable[..., Tensor], *inputs: Any) -> Tensor:
        return attend(*inputs)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> NoReturn:
        refuse_gradient()


@torch.compiler.disable
def _without_gradient(attend: Callable[..., Tensor], *inputs: Any) -> Tensor:
    return _NoGradient.apply(attend, *inputs)


def _output(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    batch, heads, queries = q.shape[:3]
    if q.stride(1) < q.stride(2):  # heads innermost, as a projection leaves them
        return q.new_empty(batch, queries, heads, v.shape[3]).transpose(1, 2)
    return q.new_empty(batch, heads, queries, v.shape[3])


def _dense(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    queries, keys, group = q.shape[2], k.shape[2], q.shape[1] // k.shape[1]
    has_flash = q.element_size() == 2 and q.shape[3] <= backends.LARGEST_FLASH_HEAD
    if group > 1 and q.is_cuda and not has_flash:  # else SDPA would hold all the scores
        k, v, group = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1), 1
    mask = None if queries in (1, keys) else causal_lower_right(queries, keys)
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=queries == keys, scale=scale, enable_gqa=group > 1)


class Prefill:
    """Attention in SDPA's layout for one call's batch. A model's layers share it, and so its plan."""

    def __init__(self, rule: Rule, backend: str, key_mask: Tensor | None, to_come: int) -> None:
        self.rule, self.backend, self.key_mask, self.to_come = rule, backend, key_mask, to_come
        self.plans: dict[tuple[object, ...], Plan] = {}

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, softmax: Softmax, rule: Rule | None = None) -> Tensor:
        """A layer's own `rule` may differ in its probes."""
        inputs = q, k, v, softmax, rule or self.rule
        return _without_gradient(self._attend, *inputs) if wants_gradient(q, k, v) else self._attend(*inputs)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, softmax: Softmax, rule: Rule) -> Tensor:
        batch, _, queries, _ = q.shape
        keys = k.shape[2]
        variant = PrefillVariant.of(q, k, v, rule, softmax, padded=self.key_mask is not None)
        backend = backends.choose(self.backend, q.device, variant)
        out = _output(q, k, v) if self.key_mask is None else _output(q, k, v).zero_()
        if not out.numel():
            return out
        real = None if self.key_mask is None else self.key_mask.to(q.device)
        if backend == "reference":
            with torch.autocast(q.device.type, enabled=False):
                for i in range(batch):
                    rows, seen = (slice(None),) * 2 if real is None else (real[i, keys - queries :], real[i])
                    inputs = q[i, :, rows], k[i, :, seen], v[i, :, seen]
                    out[i, :, rows] = reference.attention(*inputs, rule, softmax, self.to_come)
            return out
        if (shape := (q.device, batch, queries, keys)) not in self.plans:
            self.plans[shape] = plan_batch(self.rule, q, keys, real, self.to_come, backend)
        launch(backend, q, k, v, out, replace(self.plans[shape], rule=rule), softmax)
        return out


def tokens_to_come(prompt_length: int | None, keys: int) -> int:
    if prompt_length is None:
        return 0
    if isinstance(prompt_length, bool) or not isinstance(prompt_length, int) or not 0 < prompt_length <= MAX_KEYS:
        raise ValueError(f"prompt_length must be a count of tokens, from 1 to {MAX_KEYS}; got {prompt_length!r}")
    return prompt_length - keys


def _attention(q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, to_come: int, *options: Any) -> Tensor:
    (scale, softcap, backend, *rule), (new, dim), keys = options, q.shape[2:], k.shape[2]
    chosen = tuned(rule_of(*rule), backend, q.device)
    fits_sdpa = softcap is None and dim == v.shape[3] and (new in (1, keys) or new * keys <= _LARGEST_MASK)
    if key_mask is None and backend == "auto" and new and fits_sdpa and keeps_all(chosen, new, keys, to_come):
        return _dense(q, k, v, scale)
    return Prefill(chosen, backend, key_mask, to_come)(q, k, v, Softmax(dim**-0.5 if scale is None else scale, softcap))


def _laid_out(*inputs: Any) -> Tensor:
    """SDPA chooses its own strides."""
    out, like = _attention(*inputs), _output(*inputs)
    return out if out.stride() == like.stride() else like.copy_(out)


OPTIONS = (
    "float? scale, float? softcap, str backend, "
    "Scalar budget, SymInt chunk, SymInt? queries, SymInt? sinks, SymInt? window, SymInt? dense_tail, str rule, "
    "SymInt[]? head_queries=None"
)
_ATTENTION = define(
    "_quoka_attention",
    f"(Tensor q, Tensor k, Tensor v, Tensor? key_mask, SymInt to_come, {OPTIONS}) -> Tensor",
    _laid_out,
    _output,
)
torch.library.register_autograd(_ATTENTION, refuse_gradient)


def quoka_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    budget: int | float = BUDGET,
    *,
    chunk: int = CHUNK,
    queries: int | Sequence[int] | None = None,
    sinks: int | None = None,
    window: int | None = None,
    dense_tail: int | None = None,
    rule: str = ALL,
    scale: float | None = None,
    softcap: float | None = None,
    key_mask: Tensor | None = None,
    prompt_length: int | None = None,
    backend: str = "auto",
) -> Tensor:
    """Causal attention in which each chunk of queries sees itself and the `budget` earlier keys that suit it best.

    This is lossy, and for inference alone. A single query, and any prompt within the budget, get exact attention.

    Args:
        q: [batch, heads, new, dim], the last rows of the sequence.
        k, v: [batch, kv_heads, seq, dim], where kv_heads divides heads. v may have another dim.
        budget: the earlier keys that a chunk keeps: a count (int), or a share of the prompt (float).
        chunk: how many queries share one choice of keys.
        queries: under "pooled" or "paper", how many probes stand for a chunk's queries, for each head. By default
            16. "pooled" also takes a list, with each head's own.
        sinks: the first keys, always kept, within the budget. By default 4, or a quarter of a smaller budget.
        window: the keys just before the chunk, likewise. By default 128, or half of a smaller budget.
        dense_tail: the prompt's last queries, which see all keys. By default 128.
        rule: "all" scores the keys with every query, and leaves a chunk exact where that is less work. "pooled" is
            faster, and can miss a key that only one query looks for. So can "paper", the published rule, under
            which the last three default to 0.
        scale: multiplies the scores; 1/sqrt(dim) by default.
        softcap: scores become `softcap * tanh(score / softcap)`.
        key_mask: [batch, seq] bool, False for padding. Padded queries give zeros.
        prompt_length: the final `seq` of a prompt that comes in several calls, so that only its end is dense.
        backend: "auto", "cpu", "triton" or "reference".
    """
    q, k, v = autocast_inputs(q, k, v)

    def describe() -> str:
        return f"q {list(q.shape)}, k {list(k.shape)}, v {list(v.shape)}"

    if not q.dim() == k.dim() == v.dim() == 4:
        raise ValueError(f"q, k and v must be [batch, heads, seq, dim]; got {describe()}")
    check_inputs(q, k, v, describe)
    if q.shape[0] != k.shape[0] or not q.shape[2] <= k.shape[2] <= MAX_KEYS:
        raise ValueError(f"q must hold the last rows of k, of which there may be {MAX_KEYS}; got {describe()}")
    check_options(scale, None, softcap)
    if key_mask is not None:
        check_mask("key_mask", key_mask, (k.shape[0], k.shape[2]))
    inputs = q, k, v, key_mask, tokens_to_come(prompt_length, k.shape[2])
    common, each = split_queries(queries, q.shape[1])
    options = scale, softcap, backend, budget, chunk, common, sinks, window, dense_tail, rule, each
    attend = _attention if is_unobserved(q) else _ATTENTION
    return _without_gradient(attend, *inputs, *options) if wants_gradient(q, k, v) else attend(*inputs, *options)
