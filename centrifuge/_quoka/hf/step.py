"""One step of sparse decoding in a transformers model, and the indexes that its cache's layers hold."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.cache_utils import QuantizedLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

from centrifuge._hf.interface import NAME, eager_attention, stock_attention, stock_mask_for, unknown_tensors
from centrifuge._hf.masks import HIDDEN, DeferredMask
from centrifuge._quoka import decoding
from centrifuge._quoka.hf.call import checked, is_local, softmax_of
from centrifuge._quoka.planning import plan_step
from centrifuge._runtime import private

_INDEX, KEYWORD = "_centrifuge_index", "centrifuge_step"


def unsupported(cause: str) -> NotImplementedError:
    return NotImplementedError(f"Centrifuge cannot decode this call sparsely, as {cause}. Leave out decode_budget.")


class _Index(decoding.QuokaIndex):
    """A cache layer's index. It stays valid while the layer's keys are the tensor that the last step left.

    A crop or a reordering makes another tensor, and any call with several tokens resets it. A copy starts anew.
    """

    fixed: Tensor | None = None  # a static layer's, which `torch.compile` can compare
    growing: Any = None

    def note(self, layer: Any) -> None:
        if layer.is_compileable:
            self.fixed = layer.keys
        else:
            self.growing = weakref.ref(layer.keys)

    def check(self, layer: Any) -> None:
        if layer.keys is not (self.fixed if layer.is_compileable else self.growing and self.growing()):
            self.reset()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Index, ()


def _layers(cache: Any) -> list[Any]:
    return [x for x in cache.layers if isinstance(getattr(x, "keys", None), Tensor) and x.keys.dim() == 4]


def check(cache: Any) -> None:
    """Refuses a cache that sparse decoding cannot read, before the prompt is."""
    if any(isinstance(layer, QuantizedLayer) for layer in cache.layers) or getattr(cache, "offloading", False):
        raise unsupported("a quantized or offloaded cache does not hold the keys that attention reads")


def restart(cache: Any) -> None:
    """Resets the indexes after a call with several tokens.

    A static layer gets its memory now, as the steps may be compiled.
    """
    for layer in _layers(cache):
        if not getattr(layer, "is_sliding", False):
            index = vars(layer).setdefault(_INDEX, _Index())
            index.reset()
            index.note(layer)
            if layer.is_compileable and not torch.compiler.is_compiling():
                index._fit(layer.keys)
                private.mark_static(index._rows)
                private.mark_static(index._pages)


def longest(cache: Any) -> int:
    """The most keys that the next token can meet. Reading a static cache's length would wait for the device."""
    return max([0, *[layer.keys.shape[2] + (not layer.is_compileable) for layer in _layers(cache)]])


class Step:
    """The attention function of one call with one new token."""

    def __init__(self, cache: Any, budget: int, backend: str, given: set[str]) -> None:
        self.layers, self.budget, self.backend, self.given = _layers(cache), budget, backend, given
        self.plans: list[tuple[object, Any]] = []  # by mask
        for layer in self.layers:
            if hasattr(layer, _INDEX):
                getattr(layer, _INDEX).check(layer)

    def _key_mask(self, mask: object, k: Tensor) -> Tensor | None:
        if isinstance(mask, DeferredMask):
            mask = sdpa_mask(**mask.arguments | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})
        if mask is None:
            return None
        if not isinstance(mask, Tensor) or mask.shape[1:] != (1, 1, k.shape[2]):
            raise unsupported("its mask is not one row for each sequence")
        if mask.dtype != torch.bool:
            private.assert_async(((mask == 0) | (mask <= HIDDEN)).all(), "sparse decoding takes no bias in its mask")
        return (mask if mask.dtype == torch.bool else mask == 0)[:, 0, 0].expand(len(k), -1).to(k.device)

    def _plan(self, mask: object, k: Tensor) -> Any:
        for known, plan in self.plans:
            if known is mask and plan[0].device == k.device:
                return plan
        self.plans.append((mask, plan_step(len(k), k.shape[2], self._key_mask(mask, k), self.budget, k.device)))
        return self.plans[-1][1]

    def sparse(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: object, options: dict[str, Any]) -> Any:
        """Sparse attention for one layer, or None for a layer that stays dense."""
        if not getattr(module, "is_causal", True) or is_local(module, mask, options, k.shape[2]):
            return None
        if reason := unknown_tensors(options, self.given):
            raise unsupported(reason)
        if not (owners := [layer for layer in self.layers if layer.keys is k]):
            raise unsupported(f"{type(module).__name__} attends to other keys than those that its cache holds")
        if not hasattr(owners[0], _INDEX):
            setattr(owners[0], _INDEX, _Index())
        index, plan = getattr(owners[0], _INDEX), self._plan(mask, k)
        index.note(owners[0])
        q, k, v = (x.detach() for x in checked(module, q, k, v))
        out = decoding.attend(q, k, v, index, plan, self.budget, softmax_of(q, options), self.backend)
        return out.transpose(1, 2).contiguous(), None

    def __call__(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: object, **options: Any) -> Any:
        found = self.sparse(module, q, k, v, mask, options)
        return found or stock_attention(module, q, k, v, stock_mask_for(mask), **options)


def _traced(stock: Any, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: object, **options: Any) -> Any:
    """`torch.compile` reads no context variable, so here the step comes among the model's keywords."""
    return options.pop(KEYWORD).sparse(module, q, k, v, mask, options) or stock(module, q, k, v, mask, **options)


TRACED = {name: f"{NAME}_{name}" for name in ("sdpa", "eager")}  # by the model's own attention
for _name, _stock, _mask in (("sdpa", sdpa_attention_forward, sdpa_mask), ("eager", eager_attention, eager_mask)):
    AttentionInterface.register(TRACED[_name], functools.partial(_traced, _stock))
    AttentionMaskInterface.register(TRACED[_name], _mask)
