"""Ops with a dense forward and a backward on the kept rows alone."""

from centrifuge.ops._attention import filtered_attention
from centrifuge.ops._linear import filtered_linear

__all__ = ["filtered_attention", "filtered_linear"]
