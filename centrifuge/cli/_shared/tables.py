"""The records of a CSV or TSV file."""

import csv
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from centrifuge.cli._shared import cells
from centrifuge.cli._shared.errors import UsageError, note_once

SEARCHED = 50  # lines with text, among which the header is looked for
_SEPARATORS = "\x1f\t,;"  # the first is in no text, and stands for a table of one column
_EXCELS_HINT = re.compile(r'"?sep=(.)"?[,;\t]*\n?', re.IGNORECASE)

IsHeader = Callable[[list[str]], bool]


class _Line(NamedTuple):
    """One that may be the header. It tells the separator."""

    number: int
    text: str
    separator: str

    def reader(self, lines: Iterator[str], strict: bool = True) -> Any:
        is_spaced = f"{self.separator} " in self.text
        return csv.reader(lines, delimiter=self.separator, skipinitialspace=is_spaced, strict=strict)

    @property
    def names(self) -> list[str]:
        """Its cells that have text."""
        return [name.strip() for name in next(self.reader(iter([self.text]), strict=False)) if name.strip()]


def _note_records_above(path: Path, header: _Line, above: list[_Line]) -> None:
    """A title seldom fills as many columns as the table has."""
    if any(line.separator == header.separator and len(line.names) >= max(len(header.names), 2) for line in above):
        message = f"{path}: line {header.number} names the columns, and the lines above it are not read."
        note_once((path, "header"), f"{message} If they are records, name their columns with --fields.")


def _find_header(path: Path, lines: Iterator[str], is_header: IsHeader) -> tuple[_Line | None, list[str]]:
    """The first line that `is_header`, or else the first with text; and the lines that were read, from it on."""
    read, tried, hint = list[str](), list[_Line](), None
    for text in lines:
        read.append(text)
        if not tried and (match := _EXCELS_HINT.fullmatch(text)):
            hint = match[1]
        elif text.strip(" \t\n,;"):
            line = _Line(len(read), text, hint or max(_SEPARATORS, key=text.count))
            if is_header(line.names):
                _note_records_above(path, line, tried)
                return line, [text]
            tried.append(line)
            if len(tried) == SEARCHED:
                break
    return (tried[0], read[tried[0].number - 1 :]) if tried else (None, [])


def _check_joined_lines(path: Path, first: int, lines: list[str], width: int) -> None:
    """Many a TSV file quotes nothing. Two quotation marks in its texts then look like one cell of several lines."""
    rows = [line.rstrip("\n").split("\t") for line in lines if line.strip()]
    if len(rows) < 2 or any('""' in line for line in lines):  # only a writer that quotes doubles them
        return
    if not all(len(row) == width and row[0] for row in rows):
        return
    found = (
        f"{path}, line {first}: a cell starts with a quotation mark that closes in line {first + len(lines) - 1}, "
        "and each of these lines could be a record of its own"
    )
    if width > 1:
        raise UsageError(f"{found}. Save the file as JSON Lines, or with a writer that quotes, such as pandas")
    note_once((path, "quotes"), f"{found}. They are read as one, here and below. If that is wrong, use JSON Lines.")


def records(path: Path, lines: Iterator[str], is_header: IsHeader, is_tsv: bool) -> Iterator[tuple[str, Any]]:
    """Each after its place, for messages."""
    header, read = _find_header(path, lines, is_header)
    if header is None:
        return
    of_row: list[str] = []  # the lines of the row last read

    def remembered() -> Iterator[str]:
        for text in itertools.chain(read, lines):
            of_row.append(text)
            yield text

    rows, line = header.reader(remembered()), header.number
    try:
        names = [name.strip() for name in next(rows)]
        if repeated := [name for name in names if name and names.count(name) > 1]:
            raise UsageError(f"{path} has two columns named {repeated[0]}; rename one")
        has_tabs = header.separator == "\t" or (is_tsv and len(names) == 1)
        while True:
            line += len(of_row)
            of_row.clear()
            if (row := next(rows, None)) is None:
                return
            if has_tabs:
                _check_joined_lines(path, line, of_row, len(names))
            if any(x and not name for name, x in itertools.zip_longest(names[1:], row[1:])):  # the first is an index
                raise UsageError(
                    f"{path}, line {line} has a cell in a column that line {header.number} gives no name. A cell that "
                    "holds the separator needs quotes. If another line names the columns, pass them as --fields"
                )
            if any(map(str.strip, row)):
                named = (each for each in itertools.zip_longest(names, row, fillvalue="") if each[0])
                yield f"{path}, line {line}", {name: cells.value_of(name, x, "input_ids" in names) for name, x in named}
    except csv.Error as error:
        raise UsageError(f"{path}, line {line}: {error}; a cell in quotes must double those within it") from None
