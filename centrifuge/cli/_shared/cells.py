"""The values in a table's cells, which its writer has made text of."""

import ast
import json
import re
from typing import Any

_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})(\.0)?", re.ASCII)
_LISTS = "messages", "conversations", "tools", "functions", "history", "input_ids"  # columns that hold nothing else
_OBJECTS = ("chat_template_kwargs",)
_ANSWERS = "answer", "completion"  # which may list several
_LONGEST_LITERAL = 2**20  # Python's parser takes hundreds of bytes for each item, so it gets no long text but a chat

_ITEM = r"""(?:'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+"|[-+]?\d[\d.e+-]*+|\.\.\.)"""
_WITHOUT_COMMAS = re.compile(rf"\[\s*+{_ITEM}(?:\s++{_ITEM})++\s*+\]")  # as NumPy prints an array
_OF_OBJECTS = re.compile(r"""\[\s*\{\s*['"]""")
_OF_STRINGS = re.compile(r"""\[\s*['"]""")
_BY_NUMPY = re.compile(r"\}\s+\{|\barray\(\[")

_NUMPY = "its items have no commas between them or stand in array(...), as when Dataset.to_csv saves a list"


class Unreadable(str):
    """The text of a cell that looks like a list, and is none. It is refused only if its column is read."""

    __slots__ = ("cause",)
    cause: str

    @classmethod
    def of(cls, text: str, cause: str) -> "Unreadable":
        cell = cls(text)
        cell.cause = cause
        return cell


def _is_chat(value: Any) -> bool:
    if not (isinstance(value, list) and value):
        return False
    return all(isinstance(x, dict) and ("role" in x or "from" in x) for x in value)


def _is_meant_as_data(column: str, value: Any) -> bool:
    """Any other cell that holds a list or an object may be a text about one."""
    if isinstance(value, dict):
        return column in _OBJECTS or (column == "input" and _is_chat(value.get("messages")))
    if not isinstance(value, list):
        return False
    lists_answers = column in _ANSWERS and bool(value) and all(isinstance(x, str) for x in value)
    return column in _LISTS or lists_answers or _is_chat(value)


def _looks_like_a_list(column: str, text: str) -> bool:
    if column in _LISTS or column in _OBJECTS:
        return True
    return bool(_OF_OBJECTS.match(text) or (column in _ANSWERS and _OF_STRINGS.match(text)))


def _parsed(text: str) -> Any:
    """JSON, or Python as pandas writes it. Raises a SyntaxError for anything else."""
    try:
        return json.loads(text)
    except ValueError:
        pass
    if len(text) > _LONGEST_LITERAL and not text.startswith("[{'"):
        raise SyntaxError("it is too long for anything but JSON")
    try:
        return ast.literal_eval(text)
    except (ValueError, TypeError):
        raise SyntaxError("it has a name or a call in it") from None


def value_of(column: str, text: str, has_tokens: bool) -> Any:
    """In a table that `has_tokens`, every list is data."""
    if _NUMBER.fullmatch(text):
        return int(float(text))  # pandas writes 4 as 4.0 in a column with a gap
    column, bare = column.lower(), text.strip()
    if not bare.startswith(("[", "{")):
        return text or None
    if _WITHOUT_COMMAS.fullmatch(bare):  # Python would join such strings into one
        return Unreadable.of(text, _NUMPY)
    try:
        value = _parsed(bare)
    except SyntaxError as error:
        if not _looks_like_a_list(column, bare):
            return text
        cause = _NUMPY if _BY_NUMPY.search(bare) else f"it is neither JSON nor Python ({error.msg}), and may be cut off"
        return Unreadable.of(text, cause)
    return value if has_tokens or _is_meant_as_data(column, value) else text
