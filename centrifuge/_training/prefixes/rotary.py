"""Some rotary embeddings change with the batch's length, and a prefix's keys with them."""

from typing import Any

from centrifuge._training.packing.rotary import rotary_limits
from centrifuge._training.prefixes.tokens import Tokens

_APART = 2**30  # added to positions, so that they equal none of a short batch


def _set_apart_if_long(batch: Tokens, limit: int) -> Tokens:
    if limit <= batch.last_position() < _APART:
        return batch._replace(positions=batch.positions + _APART)
    return batch


def by_rotary_table(batches: list[dict[str, Tokens]], config: Any) -> list[dict[str, Tokens]]:
    """Lets a long batch share only with long ones. Where it may leave its table to later ones, none of those shares."""
    for limit in rotary_limits(config):
        is_long = [any(x.last_position() + 1 >= limit.length for x in batch.values()) for batch in batches]
        if limit.is_remembered and any(is_long):
            first_long = is_long.index(True)
            batches = [batch if turn < first_long else {} for turn, batch in enumerate(batches)]
        batches = [{name: _set_apart_if_long(x, limit.length) for name, x in batch.items()} for batch in batches]
    return batches
