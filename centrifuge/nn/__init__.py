"""Modules over `centrifuge.ops`, for models written by hand."""

from centrifuge.nn._filtered import FilteredAttention, FilteredLinear

__all__ = ["FilteredAttention", "FilteredLinear"]
