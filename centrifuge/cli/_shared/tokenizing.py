"""The tokens of a long text, a piece at a time. A tokenizer takes over a hundred bytes for each byte that it holds."""

import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

_PIECE, _CONTEXT, _TRIES = 2**16, 256, 16
_WORD_END = re.compile(r"(?<=\S)\s")


def _ids(tokenizer: Any, text: str) -> list[int]:
    return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))


def _cut(tokenizer: Any, text: str, near: int) -> tuple[int, int, int]:
    """A place where two tokens meet, where the context before it begins, and how many tokens that context has."""
    ends = [match.start() for match in _WORD_END.finditer(text, near, near + _CONTEXT)][:_TRIES]
    for cut in (*ends, *range(near, near + _TRIES)):
        before = _ids(tokenizer, text[cut - _CONTEXT : cut])
        if _ids(tokenizer, text[cut - _CONTEXT : cut + _CONTEXT])[: len(before)] == before:
            return cut, cut - _CONTEXT, len(before)
    return near, near, 0


def pieces(tokenizer: Any, text: str) -> Iterator[list[int]]:
    """The text's tokens, with no special tokens added.

    Each piece is read after the end of the one before, as it is in the whole.
    """
    start = known = 0
    while len(text) - start > 2 * _PIECE:
        cut, context, count = _cut(tokenizer, text, start + _PIECE)
        yield _ids(tokenizer, text[start:cut])[known:]
        start, known = context, count
    yield _ids(tokenizer, text[start:])[known:]


def first(tokenizer: Any, text: str, count: int | None) -> Iterator[int]:
    """Up to `count` tokens."""
    return islice(chain.from_iterable(pieces(tokenizer, text)), count)


def around(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The special tokens that the tokenizer puts before and after a text."""
    whole, own = list(tokenizer.encode("a")), _ids(tokenizer, "a")
    start = next((i for i in range(len(whole)) if whole[i : i + len(own)] == own), 0)
    return whole[:start], whole[start + len(own) :]
