"""Some rotary embeddings change with the batch's length."""

from collections.abc import Iterator
from typing import Any, NamedTuple


class RotaryLimit(NamedTuple):
    """The length at which a model's rotary table changes."""

    length: int
    is_remembered: bool  # the table stays as the longest batch so far has made it


def rotary_limits(config: Any) -> Iterator[RotaryLimit]:
    rope = getattr(config, "rope_parameters", None) or {}
    for kind in (rope, *rope.values()):
        name = kind.get("rope_type", "") if isinstance(kind, dict) else ""
        if "dynamic" in name:
            yield RotaryLimit(config.max_position_embeddings, True)
        elif name == "longrope":
            yield RotaryLimit(kind.get("original_max_position_embeddings", config.max_position_embeddings), False)
