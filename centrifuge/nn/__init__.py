"""Modules over `centrifuge.ops`, for models written by hand."""

from centrifuge.nn._filtered import FilteredAttention, FilteredLinear
from centrifuge.nn._quoka import QuokaAttention

__all__ = ["FilteredAttention", "FilteredLinear", "QuokaAttention"]
