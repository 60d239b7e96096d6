"""One forward call of a sparse prefill: which layers it replaces, and what their masks say."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function, sdpa_mask

from centrifuge._hf.interface import stock_attention, stock_mask_for, unknown_tensors
from centrifuge._hf.masks import ENTRIES_AT_ONCE, HIDDEN, DeferredMask
from centrifuge._quoka.heads import Heads, queries_of
from centrifuge._quoka.op import Prefill, check_inputs
from centrifuge._quoka.options import Rule
from centrifuge._quoka.paged import PagedPrefill, check_contents
from centrifuge._quoka.planning import keeps_all
from centrifuge._quoka.reference import Softmax
from centrifuge._runtime.inputs import autocast_inputs

_OTHER_MASK = (
    "its mask is more than a causal one with padding (it has packed sequences, tokens that look ahead, a bias or a "
    "BlockMask)"
)
OLD_BATCHING = "its continuous batching works as it did before transformers 5.27 (upgrade that, or use generate)"


def unsupported(cause: str) -> NotImplementedError:
    return NotImplementedError(
        f"Centrifuge cannot prefill this call sparsely, as {cause}. Call centrifuge.unpatch(model) to run it densely."
    )


def is_local(module: Any, mask: object, options: dict[str, Any], keys: int) -> bool:
    """Whether the layer has a sliding window or chunks. A window as long as the model's context is none."""
    config = module.config
    kinds, index = getattr(config, "layer_types", None), getattr(module, "layer_idx", None)
    if kinds and index is not None and index < len(kinds):
        if kinds[index] in ("sliding_attention", "chunked_attention"):
            return True
        window = options.get("sliding_window")
    else:
        window = options.get("sliding_window", getattr(config, "sliding_window", None))
    if isinstance(mask, DeferredMask):
        window = window or mask.arguments.get("local_size")
    return bool(window and window < max(keys, getattr(config, "max_position_embeddings", 0)))


def checked(module: Any, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = autocast_inputs(q, k, v)
    check_inputs(q, k, v, lambda: f"{[list(x.shape) for x in (q, k, v)]} from {type(module).__name__}")
    return q, k, v


def softmax_of(q: Tensor, options: dict[str, Any]) -> Softmax:
    scale, sinks = options.get("scaling"), options.get("s_aux")
    return Softmax(
        q.shape[-1] ** -0.5 if scale is None else float(scale),
        options.get("softcap") or None,
        None if sinks is None else sinks.detach().to(q.device, torch.float32).reshape(q.shape[1]).contiguous(),
    )


class Numbering:
    """A layer's number: its own, or else its place among the calls."""

    calls = -1

    def __call__(self, module: Any) -> int:
        self.calls += 1
        return self.calls if getattr(module, "layer_idx", None) is None else int(module.layer_idx)


class Call:
    """The attention function of one call, in which `new` tokens bring the sequence to `keys`."""

    def __init__(self, rule: Rule, backend: str, new: int, keys: int, to_come: int, given: set[str]) -> None:
        self.rule, self.backend, self.new, self.keys, self.to_come = rule, backend, new, keys, to_come
        self.given, self.full_layers = given, 0
        self.heads: Heads = []
        self.numbering, self.own_rule = Numbering(), rule  # of the layer that is running
        # By the id of a mask, which is held too, so that the id stays its own.
        self.prefills: dict[int, tuple[object, Prefill]] = {}

    def _verify(self, rows_of: Callable[[int, int], Tensor], real: Tensor) -> None:
        """Checks that each real query sees the real keys up to itself and no others.

        Checks a band of rows at a time.
        """
        band, past, faults = max(1, ENTRIES_AT_ONCE // real.numel()), self.keys - self.new, []
        key = torch.arange(real.shape[1], device=real.device)
        for start in range(past, self.keys, band):
            stop = min(start + band, self.keys)
            expected = (key <= key[start:stop, None]) & real[:, None]
            faults.append(((rows_of(start - past, stop - past) != expected) & real[:, start:stop, None]).any())
        if torch.stack(faults).any():
            raise unsupported(_OTHER_MASK)

    def _check_function(self, arguments: dict[str, Any], batch: int) -> None:
        def rows_of(start: int, stop: int) -> Tensor:
            band = {"q_length": stop - start, "q_offset": self.keys - self.new + start, "kv_length": self.keys}
            plain = {"attention_mask": None, "allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
            return sdpa_mask(**arguments | band | plain)[:, 0]

        if arguments["mask_function"] is not causal_mask_function:
            self._verify(rows_of, torch.ones(batch, self.keys, dtype=torch.bool, device=arguments["device"]))

    def _read_tensor(self, mask: Tensor) -> Tensor:
        """The real keys of a mask that the caller, or `generate` for a static cache, has built."""
        if mask.dim() != 4 or mask.shape[1:3] != (1, self.new) or mask.shape[3] < self.keys:
            raise unsupported(_OTHER_MASK)

        def rows_of(start: int, stop: int) -> Tensor:
            rows = mask[:, 0, start:stop]
            if rows.dtype != torch.bool and not ((rows == 0) | (rows <= HIDDEN)).all():
                raise unsupported(_OTHER_MASK)
            return rows if rows.dtype == torch.bool else rows == 0

        real, past = rows_of(self.new - 1, self.new)[:, 0].clone(), self.keys - self.new
        own = mask[:, 0, :, past : self.keys].diagonal(dim1=1, dim2=2)
        real[:, past : self.keys] |= own if own.dtype == torch.bool else own == 0
        real[:, :past] |= rows_of(0, 1)[:, 0, :past]
        self._verify(rows_of, real)
        return real

    def _key_mask(self, mask: object, batch: int) -> Tensor | None:
        """[batch, keys], or None if all keys are real."""
        if isinstance(mask, DeferredMask):
            self._check_function(mask.arguments, batch)
            mask = mask.arguments["attention_mask"]
        if mask is None:
            return None
        if not isinstance(mask, Tensor):
            raise unsupported(_OTHER_MASK)
        real = mask.bool() if mask.dim() == 2 else self._read_tensor(mask)
        if len(real) not in (1, batch) or real.shape[1] < self.keys:
            raise ValueError(f"attention_mask must be {[batch, self.keys]}, the cache included; got {list(mask.shape)}")
        real = real[:, : self.keys].expand(batch, -1)
        return None if real.all() else real

    def _stock(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: object, options: dict[str, Any]) -> Any:
        return stock_attention(module, q, k, v, stock_mask_for(mask), **options)

    def _is_causal(self, module: Any, stated: bool | None) -> bool:
        return getattr(module, "is_causal", True) if stated is None else stated

    @torch.compiler.disable
    def __call__(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: object, **options: Any) -> Any:
        layer = self.numbering(module)
        if not self._is_causal(module, options.get("is_causal")) or is_local(module, mask, options, self.keys):
            return self._stock(module, q, k, v, mask, options)
        self.full_layers += 1
        if reason := unknown_tensors(options, self.given):
            raise unsupported(reason)
        if options.get("dropout"):
            raise unsupported(f"{type(module).__name__} applies attention dropout, as in training mode")
        self.own_rule = self.rule.with_queries(queries_of(self.heads, self.rule, layer, range(q.shape[1])))
        return self._full(module, q, k, v, mask, options)

    def _full(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: object, options: dict[str, Any]) -> Any:
        if options.get("cu_seq_lens_q") is not None:
            raise unsupported("its sequences are packed into one row")
        if q.shape[2] < self.new <= k.shape[2]:  # the model computes only the rows whose logits are asked for
            return self._stock(module, q, k, v, mask, options)
        if q.shape[2] != self.new or k.shape[2] < self.keys:
            raise unsupported(f"its cache reports {self.keys} tokens, and attention got {k.shape[2]}")
        if id(mask) not in self.prefills:
            self.prefills[id(mask)] = mask, Prefill(self.rule, self.backend, self._key_mask(mask, len(q)), self.to_come)
        prefill = self.prefills[id(mask)][1]
        if prefill.key_mask is None and keeps_all(self.rule, self.new, self.keys, self.to_come):
            return self._stock(module, q, k, v, mask, options)
        q, k, v = checked(module, q, k[:, :, : self.keys], v[:, :, : self.keys])  # a static cache is longer
        return prefill(q, k, v, softmax_of(q, options), self.own_rule).transpose(1, 2).contiguous(), None


class BatchedCall(Call):
    """A step of transformers' continuous batching, where `new` and `keys` are those of the longest request.

    The requests lie end to end in one row, as do their keys: a paged cache with one page for each. A step does not
    say how much of a prompt is still to come, so each piece of a prompt ends in a dense tail.
    """

    paged: PagedPrefill | None = None

    def _is_causal(self, module: Any, stated: bool | None) -> bool:
        return super()._is_causal(module, None)  # a step states False wherever its mask does the job

    def _full(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: object, options: dict[str, Any]) -> Any:
        if options.get("cache") is not None or not isinstance(options.get("cu_seq_lens_k"), Tensor):
            raise unsupported(OLD_BATCHING)
        q, k, v = (x[0].transpose(0, 1) for x in checked(module, q, k, v))
        k, v = k[:, None], v[:, None]
        if self.paged is None:
            starts, key_starts = options["cu_seq_lens_q"].long(), options["cu_seq_lens_k"].long()
            keys, first = key_starts.diff(), key_starts[:-1]
            check_contents(len(q), starts, keys, torch.stack((first, first + keys - 1), 1), k, self.keys)
            self.paged = PagedPrefill(self.rule, first[:, None], starts, keys, None, self.keys, end_to_end=True)
        out = q.new_zeros(*q.shape[:2], v.shape[3])
        self.paged.rule = self.own_rule
        self.paged(q, k, v, out, softmax_of(q, options), self.backend)
        return out[None], None
