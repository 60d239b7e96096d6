"""Ops that compute only the rows that matter, for training, and sparse attention, for prefill."""

from centrifuge._quoka.decoding import QuokaIndex, quoka_decode_attention
from centrifuge._quoka.op import quoka_attention
from centrifuge._quoka.paged import quoka_paged_attention
from centrifuge._training.ops.attention import filtered_attention
from centrifuge._training.ops.linear import filtered_linear
from centrifuge._training.packing.shared import shared_attention

__all__ = [
    "QuokaIndex",
    "filtered_attention",
    "filtered_linear",
    "quoka_attention",
    "quoka_decode_attention",
    "quoka_paged_attention",
    "shared_attention",
]
