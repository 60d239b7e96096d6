"""Ops with a backward on the kept rows alone, for training, and sparse attention, for prefill."""

from centrifuge._quoka.op import quoka_attention
from centrifuge._quoka.paged import quoka_paged_attention
from centrifuge._training.ops.attention import filtered_attention
from centrifuge._training.ops.linear import filtered_linear

__all__ = ["filtered_attention", "filtered_linear", "quoka_attention", "quoka_paged_attention"]
__path__: list[str] = []  # released pickles name modules below this one; see `_legacy`
