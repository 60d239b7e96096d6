"""Data files as records. The suffix gives the format."""

import ast
import bz2
import contextlib
import csv
import gzip
import io
import itertools
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from centrifuge.cli._shared.errors import UsageError

LIMIT = 2**26  # bytes that are held at once: of a record, a text or a JSON file
FORMATS = "text, JSON Lines, a JSON array, CSV, TSV or Parquet"
_BAD_BYTE = re.compile("[\0\udc80-\udcff]")
_NESTED = {"tools": list, "chat_template_kwargs": dict}
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})(\.0)?", re.ASCII)

Records = Iterator[tuple[str, Any]]  # each after its place, for messages


def _zstd(path: Path) -> Any:
    import pyarrow

    return pyarrow.input_stream(path, "zstd")


_OPENERS: dict[str, Callable[[Path], Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": _zstd}


def too_long(what: object, way: str = "pass a part of it") -> UsageError:
    return UsageError(f"{what} is over {LIMIT >> 20} MiB, and would be held whole; {way}")


def _checked(path: Path, text: str, line: int = 1) -> str:
    if bad := _BAD_BYTE.search(text):
        line += text.count("\n", 0, bad.start())
        fault = "has NUL bytes, so it is binary or UTF-16," if bad[0] == "\0" else "is not UTF-8"
        raise UsageError(f"{path} {fault} in line {line}; save it as UTF-8, or give it the suffix of its format")
    return text


def _decoded(file: IO[bytes]) -> IO[str]:
    return io.TextIOWrapper(file, "utf-8-sig", "surrogateescape")  # so that a bad byte's line is known


def _whole(path: Path, file: IO[bytes], way: str) -> str:
    if len(content := file.read(LIMIT + 1)) > LIMIT:
        raise too_long(path, way)
    return _checked(path, _decoded(io.BytesIO(content)).read())


def _lines(path: Path, file: IO[bytes]) -> Iterator[str]:
    with _decoded(file) as text:
        for number, line in enumerate(iter(lambda: text.readline(LIMIT + 2), ""), 1):
            if len(_checked(path, line, number)) > LIMIT // 4 and len(line.encode()) - line.endswith("\n") > LIMIT:
                raise too_long(f"{path}, line {number}", "split it")
            yield line


def _text(path: Path, file: IO[bytes]) -> Records:
    yield str(path), _whole(path, file, "pass a part of it, or JSON Lines").strip()


def _spread(place: str, value: Any) -> Records:
    """An array's items are records, unless they are the messages of one chat."""
    if isinstance(value, list) and not all(isinstance(x, dict) and "role" in x for x in value):
        yield from ((f"{place}, record {number}", x) for number, x in enumerate(value, 1))
    else:
        yield place, value


def _json_lines(path: Path, file: IO[bytes]) -> Records:
    for number, line in enumerate(_lines(path, file), 1):
        try:
            yield from () if line.isspace() else _spread(f"{path}, line {number}", json.loads(line))
        except json.JSONDecodeError as error:
            way = "JSON Lines has one record on each line, and an array needs the suffix .json"
            raise UsageError(f"{path}, line {number}: not JSON ({error.msg}); {way}") from None


def _json(path: Path, file: IO[bytes]) -> Records:
    """An array, or one value after another, as the datasets library saves them under this suffix."""
    text, decode = _whole(path, file, "save it as JSON Lines, with the suffix .jsonl"), json.JSONDecoder().raw_decode
    line, start, end, following = 1, 0, 0, re.compile(r"\S").search
    while first := following(text, end):
        line, start = line + text.count("\n", start, first.start()), first.start()
        try:
            value, end = decode(text, start)
        except json.JSONDecodeError as error:
            raise UsageError(f"{path}, line {error.lineno}: not JSON ({error.msg})") from None
        yield from _spread(str(path) if isinstance(value, list) else f"{path}, line {line}", value)


def _is_nested(name: str, value: Any) -> bool:
    """Any other cell that looks like a list may be a text about one."""
    kinds = {*map(type, value)} if isinstance(value, list) else set()
    is_chat = kinds == {dict} and all("role" in x or "from" in x for x in value)
    return is_chat or type(value) is _NESTED.get(name) or (name.lower() == "answer" and kinds == {str})


def _cell(name: str, text: str, has_tokens: bool) -> Any:
    """What a table's writer made text of. pandas writes lists as Python does, and 4 as 4.0 beside a gap."""
    if _NUMBER.fullmatch(text):
        return int(float(text))
    for parse in (json.loads, _literal) if text.startswith(("[", "{")) else ():
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            value = parse(text)
            return value if has_tokens or _is_nested(name, value) else text
    return text or None


def _literal(text: str) -> Any:
    """Python's parser takes hundreds of bytes for each item, so it gets no long text but a chat."""
    return ast.literal_eval(text) if len(text) < 2**20 or text.startswith("[{'") else text


def _table(path: Path, file: IO[bytes]) -> Records:
    """The header tells the separator. A table of one column has none."""
    lines, skipped = _lines(path, file), 0
    while (header := next(lines, None)) is not None and not header.strip(" \t\n,;"):
        skipped += 1
    separator = max("\x1f\t,;", key=(header or "").count)
    csv.field_size_limit(LIMIT)
    dialect: Any = {"delimiter": separator, "skipinitialspace": f"{separator} " in (header or ""), "strict": True}
    rows = csv.reader(itertools.chain([header] if header else [], lines), **dialect)
    line = skipped + 1
    try:
        names = [name.strip() for name in next(rows, [])]
        if repeated := [name for name in names if name and names.count(name) > 1]:
            raise UsageError(f"{path} has two columns named {repeated[0]}; rename one")
        line = skipped + rows.line_num + 1
        for row in rows:
            if any(x and not name for name, x in itertools.zip_longest(names[1:], row[1:])):  # the first is an index
                raise UsageError(
                    f"{path}, line {line} has a cell in a column with no name. Line {skipped + 1} must name the "
                    "columns, with no title above it, and a cell that holds the separator needs quotes"
                )
            if any(map(str.strip, row)):
                cells = itertools.zip_longest(names, row, fillvalue="")
                yield f"{path}, line {line}", {name: _cell(name, x, "input_ids" in names) for name, x in cells if name}
            line = skipped + rows.line_num + 1
    except csv.Error as error:
        raise UsageError(f"{path}, line {line}: {error}; a cell in quotes must double those within it") from None


def _parquet(path: Path, file: IO[bytes]) -> Records:
    import pyarrow
    from pyarrow import parquet

    try:
        table, numbers = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False), itertools.count(1)
        for group in range(table.num_row_groups):
            stored = table.metadata.row_group(group)
            if (size := stored.total_byte_size // max(stored.num_rows, 1)) > LIMIT + 2**10:
                raise too_long(f"a record of {path}", "split it")
            for batch in table.iter_batches(max(1, min(64, 2**22 // (size + 1))), [group], use_threads=False):
                for i in range(len(batch)):
                    place, row = f"{path}, record {next(numbers)}", batch.slice(i, 1)
                    if batch.nbytes > LIMIT and row.nbytes > LIMIT + 2**10:
                        raise too_long(place, "split it")
                    yield place, row.to_pylist(maps_as_pydicts="strict")[0]
    except pyarrow.ArrowException as error:
        raise UsageError(f"{path} is damaged, or is no Parquet file: {error}") from None


_READERS = {".json": _json, ".csv": _table, ".tsv": _table, ".parquet": _parquet}
_READERS |= dict.fromkeys((".jsonl", ".ndjson", ".jl", ".jsonlines"), _json_lines)
_OTHERS = ".xlsx", ".xls", ".ods", ".zip", ".tar", ".arrow", ".pdf", ".docx"


def _suffixes(path: Path) -> tuple[str, str]:
    """The suffixes of the format, and of the compression. Editors and browsers add .txt."""
    compression = path.suffix.lower() if path.suffix.lower() in _OPENERS else ""
    return Path(path.name.lower().removesuffix(compression).removesuffix(".txt")).suffix, compression


def is_text(path: Path) -> bool:
    return _suffixes(path)[0] not in _READERS


def is_table(path: Path) -> bool:
    return _READERS.get(_suffixes(path)[0]) is _table


def records(path: Path) -> Records:
    """A text file is one record."""
    suffix, compression = _suffixes(path)
    if suffix in _OTHERS:
        raise UsageError(f"{path} is a {suffix} file; save it as {FORMATS}")
    with _OPENERS[compression](path) if compression else path.open("rb") as file:
        try:
            yield from _READERS.get(suffix, _text)(path, file)
        except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
            raise UsageError(f"cannot read {path}: {error}") from None
        except RecursionError:
            raise UsageError(f"{path} has a record that is nested too deeply") from None
