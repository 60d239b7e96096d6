"""Modules over `centrifuge.ops`, for models written by hand."""

from centrifuge.nn._bof4 import BOF4Linear
from centrifuge.nn._filtered import FilteredAttention, FilteredLinear
from centrifuge.nn._quoka import QuokaAttention

__all__ = ["BOF4Linear", "FilteredAttention", "FilteredLinear", "QuokaAttention"]
