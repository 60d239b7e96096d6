"""Attention on packed rows. Its layout travels in the place of the mask, where checkpoints and compiled code see it."""

import copy
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from centrifuge._hf.interface import stock_attention, stock_mask_for, stock_name, unknown_tensors
from centrifuge._hf.masks import Attending
from centrifuge._runtime import backends, private
from centrifuge._runtime.inputs import autocast_inputs
from centrifuge._training.filtering.replay import tape
from centrifuge._training.ops.attention import check_inputs
from centrifuge._training.ops.passes import Attention
from centrifuge._training.ops.tree import tree_attention
from centrifuge._training.ops.visibility import Spans
from centrifuge._training.packing.arguments import NeedsParts, NotRowWise, Unsupported
from centrifuge._training.packing.rows import Packing
from centrifuge._training.prefixes.attention import CachedAttention
from centrifuge._training.prefixes.split import Split


class OwnAttention(Exception):
    """Why the model's attention cannot be ours."""


def check_causal(module: Any, mask: object, options: dict[str, Any]) -> None:
    """SDPA reads `is_causal` only where it gets no mask, and flash attention always."""
    causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    if not causal and (
        mask is None or stock_mask_for(mask) is None or (module and "flash" in stock_name(module.config))
    ):
        raise Unsupported("Centrifuge needs causal attention, and this model's has is_causal=False.")


class TreeMask(Attending):
    """`passed` names the caller's own keywords, which reach attention unread. With `records`, a tape is running."""

    def __init__(self, original: object, spans: Spans, backend: str, passed: frozenset[str], records: bool) -> None:
        self.original, self.spans, self.backend, self.passed, self.records = original, spans, backend, passed, records
        self._elsewhere: dict[Any, TreeMask] = {}

    def to(self, device: Any, **_: Any) -> "TreeMask":
        """The mask on another device, for accelerate, which moves a layer's arguments."""
        if device not in self._elsewhere:
            moved = self._elsewhere[device] = copy.copy(self)
            moved.spans, moved._elsewhere = self.spans.to(device), {}
        return self._elsewhere[device]

    def _for_tape(self, *options: Any) -> Attention:
        return Attention(*options)

    def _all_keys(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and values that the queries attend to, each [rows, kv_heads, dim]."""
        return k, v

    def _compute(self, q: Tensor, k: Tensor, v: Tensor, sinks: Any, scale: float, softcap: float | None) -> Tensor:
        """Attention, from SDPA's layout to [batch, seq, heads, dim]."""

        def describe() -> Attention:
            return self._for_tape(
                self.spans, scale, softcap, backends.choose(self.backend, q.device, q.dtype, q.shape[3])
            )

        if self.records and (out := tape.attend(q, k, v, sinks, describe)) is not None:
            return out
        shape, (q, k, v) = q.shape[:3:2], (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
        k, v = self._all_keys(k, v)
        return tree_attention(q, k, v, self.spans, scale, softcap, sinks, self.backend).unflatten(0, shape)

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> tuple[Tensor, None]:
        check_causal(module, self.original, options)
        if options.get("dropout"):
            raise NeedsParts
        if reason := unknown_tensors(options, self.passed):
            raise OwnAttention(reason)
        if key.dim() == 4 and key.shape[2] != query.shape[2]:
            raise NotRowWise("its attention takes keys from another sequence, as cross-attention does")
        width, scale = value.shape[-1], options.get("scaling")
        padded = F.pad(value, (0, query.shape[-1] - width)) if width < query.shape[-1] else value  # latent attention
        q, k, v = autocast_inputs(query, key, padded)
        check_inputs(q, k, v)
        scale = q.shape[-1] ** -0.5 if scale is None else float(scale)
        out = self._compute(q, k, v, options.get("s_aux"), scale, options.get("softcap") or None)
        return out if padded is value else out[..., :width].contiguous(), None


class BatchMask(TreeMask):
    """The mask for a layer that runs on the batch. What our kernels cannot do is left to the stock ones."""

    packing: Packing

    def _compute(self, q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Tensor:
        if not self.packing.saves:
            return super()._compute(q, k, v, *options)
        q, k, v = (self.packing.take(x.transpose(1, 2)).transpose(1, 2) for x in (q, k, v))
        return self.packing.expand(super()._compute(q, k, v, *options))

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> tuple[Tensor, Any]:
        if options.get("dropout") or not query.shape[:3:2] == key.shape[:3:2] == self.packing.shape:
            return stock_attention(module, query, key, value, stock_mask_for(self.original), **options)
        return super().attend(module, query, key, value, **options)


class FillingMask(TreeMask):
    """The mask for the rows that are new to a prefix cache, whose keys and values it writes there."""

    split: Split
    layer: int
    calls: list[None]

    def _all_keys(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        self.calls.append(None)
        slots = self.split.index(k.device).all_slots
        return self.split.write(("k", self.layer), k)[slots], self.split.write(("v", self.layer), v)[slots]


class CachedMask(TreeMask):
    """The mask for a pass's own rows beside cached ones.

    If the layer `learns`, the cached keys and values get gradient.
    """

    def __init__(self, *options: Any, split: Split, layer: int, learns: bool) -> None:
        super().__init__(*options)
        self.split, self.names = split, (("k", layer), ("v", layer))
        self.merges = [] if self.records else [split.merge(name, learns) for name in self.names]
        for x in (x for merge in self.merges for x in merge if x is not None):
            private.vary_length(x)

    def _for_tape(self, *options: Any) -> Attention:
        return CachedAttention(*options, split=self.split, names=self.names)  # type: ignore[misc]

    def _all_keys(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self.merges or [self.split.merge(name, False) for name in self.names]
        return keys(k), values(v)


class ProbeMask(TreeMask):
    """The probe's mask, whose attention treats each row alone and notes what it was given.

    It saves what no other attention would.
    """

    seen: list[Tensor]

    def _compute(self, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
        self.seen += (x.transpose(1, 2).clone() for x in (q, k, v))
        return (q * (k + v).mean((1, 3), keepdim=True).cos()).transpose(1, 2).contiguous()


class InPlaceOfSDPA(TorchFunctionMode):
    """Calls `attend` in the place of SDPA, for a plain model, as transformers calls an attention."""

    def __init__(self, attend: Any) -> None:
        super().__init__()
        self.attend = attend

    def _sdpa(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        if query.dim() != 4:
            raise Unsupported(f"Centrifuge needs [batch, heads, seq, dim] in attention; got {list(query.shape)}.")
        if attn_mask is not None and is_causal:
            raise Unsupported("Centrifuge takes attn_mask or is_causal in attention; merge them into one mask.")
        options = {"dropout": dropout_p, "is_causal": is_causal, "scaling": scale}
        return self.attend(None, query, key, value, attn_mask, **options)[0].transpose(1, 2)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._sdpa if func is F.scaled_dot_product_attention else func)(*args, **(kwargs or {}))


class PackedSDPA(InPlaceOfSDPA):
    """SDPA takes only a tensor as its mask. So a packed layer gets an empty one, and the layout comes from here."""

    def __init__(self, mask: TreeMask | None, refuse: Callable[[object], NoReturn]) -> None:
        TorchFunctionMode.__init__(self)
        self.mask, self.refuse = mask, refuse

    def attend(self, module: None, q: Tensor, k: Tensor, v: Tensor, given: Tensor | None, **options: Any) -> Any:
        if (
            self.mask is None
            or (given is None) != (self.mask.original is None)
            or (given is not None and given.numel())
        ):
            self.refuse(given)
        return self.mask.attend(module, q, k, v, **options)


def placeholder(mask: Tensor) -> Tensor:
    return torch.empty((0,) * mask.dim(), dtype=mask.dtype, device=mask.device)
