"""Ops with a backward on the kept rows alone, for training, and sparse attention, for prefill."""

from centrifuge.ops._attention import filtered_attention
from centrifuge.ops._linear import filtered_linear
from centrifuge.ops._quoka import quoka_attention
from centrifuge.ops._quoka_paged import quoka_paged_attention

__all__ = ["filtered_attention", "filtered_linear", "quoka_attention", "quoka_paged_attention"]
