"""`filtered_attention`: validation, and the ops that autograd and `torch.compile` see."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from centrifuge._runtime import backends
from centrifuge._runtime.inputs import autocast_inputs, check_mask, check_options
from centrifuge._runtime.library import define, is_unobserved
from centrifuge._training.ops.passes import Attention, Saved
from centrifuge._training.ops.rows import Rows, refuse_second_derivative, rows_in_backward
from centrifuge._training.ops.visibility import Visibility, document_starts


def _attention(q: Tensor, first: Tensor | None, key_mask: Tensor | None, *options: Any) -> Attention:
    scale, softcap, backend = options
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    spans = Visibility(first, key_mask).spans(q.shape[0], q.shape[2], q.device)
    return Attention(spans, scale, softcap, backend)


def _outputs(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    shape = q.transpose(1, 2).shape
    return q.new_empty(shape), q.new_empty(shape[:3], dtype=torch.promote_types(q.dtype, torch.float32))


def _forward(q: Tensor, k: Tensor, v: Tensor, keep: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    if not q.numel():
        return _outputs(q)
    *_, out, lse = _attention(q, *options).forward(q, k, v)
    return out.contiguous(), lse.contiguous()


def _gradients(dout: Tensor, out: Tensor, lse: Tensor, *inputs: Any, rows_of: Any = Rows) -> tuple[Tensor, ...]:
    q, k, v, keep, *options = inputs
    saved = Saved(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), out, lse)
    if not dout.numel():
        return tuple(x.new_zeros(x.shape) for x in saved[:3])
    attention = _attention(q, *options)
    rows = rows_of(keep, attention.backend)
    return tuple(map(rows.scatter, attention.backward(saved.on(rows), rows, rows.gather(dout))))


# Their results are [batch, seq, heads, ...].
_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor keep, Tensor? first, Tensor? key_mask, "
    "float? scale, float? softcap, str backend"
)
_FORWARD = define("_filtered_attention", f"({_INPUTS}) -> (Tensor, Tensor)", _forward, _outputs)
_GRADIENTS = define(
    "_filtered_attention_gradients",
    f"(Tensor dout, Tensor out, Tensor lse, {_INPUTS}) -> (Tensor, Tensor, Tensor)",
    _gradients,
    lambda dout, out, lse, *inputs: tuple(_outputs(x)[0] for x in inputs[:3]),
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:6])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.options = inputs[6:]


def _backward(ctx: Any, dout: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    """Compiled code may put another mask into the same tensor, so only eager calls share their rows."""
    refuse_second_derivative()
    if dout is None:
        return (None,) * 9
    inputs = dout, *ctx.saved_tensors, *ctx.options
    found = _gradients(*inputs, rows_of=rows_in_backward) if is_unobserved(dout) else _GRADIENTS(*inputs)
    return *(x.transpose(1, 2) for x in found), *(None,) * 6


torch.library.register_autograd(_FORWARD, _backward, setup_context=_save)


def _wrong_shape(q: torch.Size, k: torch.Size, v: torch.Size) -> str | None:
    """The rule that these shapes break, if any."""
    if len(q) != 4 or len(k) != 4 or k != v:
        return "q, k and v must be [batch, heads, seq, dim], with k and v alike"
    batch, heads, seq, dim = q
    kv_heads = k[1]
    if k != (batch, kv_heads, seq, dim) or not dim:
        return "q, k and v must share their batch, seq and a non-zero dim (self-attention)"
    if not kv_heads or heads % kv_heads:
        return "the heads of q must be a multiple of the heads of k and v"
    return None


def check_inputs(q: Tensor, k: Tensor, v: Tensor) -> None:
    if rule := _wrong_shape(q.shape, k.shape, v.shape):
        raise ValueError(f"{rule}; got q {list(q.shape)}, k {list(k.shape)}, v {list(v.shape)}")
    if not q.is_floating_point() or not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"q, k and v must share one floating dtype; got {q.dtype}, {k.dtype} and {v.dtype}")
    if not q.device == k.device == v.device:
        raise ValueError(f"q, k and v must be on one device; got {q.device}, {k.device} and {v.device}")


def visibility_of(keep: Tensor, window: int | None, key_mask: Tensor | None, documents: Tensor | None) -> Visibility:
    first = None
    batch, seq = keep.shape
    if key_mask is not None:
        key_mask = check_mask("key_mask", key_mask, keep.shape).to(keep.device, copy=True)
    if documents is not None:
        if documents.shape != keep.shape:
            raise ValueError(f"documents must have shape {[batch, seq]}; got {list(documents.shape)}")
        if keep.numel():
            first = document_starts(F.pad(documents[:, 1:] != documents[:, :-1], (1, 0)).to(keep.device))
    if window is not None and window < seq:
        start = (torch.arange(seq, device=keep.device) - window + 1).clamp(min=0).expand(batch, seq)
        first = start if first is None else torch.maximum(first, start)
    return Visibility(first, key_mask)


def filtered_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keep: Tensor,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    key_mask: Tensor | None = None,
    documents: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Causal attention with a dense forward and a backward on the kept rows alone.

    A kept query gets its exact gradient, over all the keys that it saw. A kept key and value get
    gradient from the kept queries. Dropped rows get none, and pass none on.

    Args:
        q: [batch, heads, seq, dim].
        k, v: [batch, kv_heads, seq, dim], where kv_heads divides heads.
        keep: [batch, seq] bool.
        scale: multiplies the scores; 1/sqrt(dim) by default.
        window: a row sees this many keys, its own included.
        softcap: scores become `softcap * tanh(score / softcap)`.
        key_mask: [batch, seq] bool, False for padding. A row that sees no key gives zeros.
        documents: [batch, seq] ids. Each run of one id is a document, which sees only itself.
        backend: "auto", "cpu", "triton" or "reference".
    """
    q, k, v = autocast_inputs(q, k, v)
    check_inputs(q, k, v)
    check_options(scale, window, softcap)
    keep = check_mask("keep", keep, (q.shape[0], q.shape[2])).to(q.device)
    backends.check_name(backend)
    seen = visibility_of(keep, window, key_mask, documents)
    return _FORWARD(q, k, v, keep, seen.first, seen.key_mask, scale, softcap, backend)[0].transpose(1, 2)
