"""Modules over `centrifuge.ops`, for models written by hand."""

from centrifuge._bof4.linear import BOF4Linear
from centrifuge._quoka.module import QuokaAttention
from centrifuge._training.ops.modules import FilteredAttention, FilteredLinear

__all__ = ["BOF4Linear", "FilteredAttention", "FilteredLinear", "QuokaAttention"]
