"""Data files as records. The suffix gives the format."""

import bz2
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

from centrifuge.cli._shared import tables
from centrifuge.cli._shared.errors import UsageError

LIMIT = 2**26  # bytes that are held at once: of a record, a text or a JSON file
FORMATS = "text, JSON Lines, a JSON array, CSV, TSV or Parquet"
_BAD_BYTE = re.compile("[\0\udc80-\udcff]")

Records = Iterator[tuple[str, Any]]  # each after its place, for messages


def _zstd(path: Path) -> Any:
    import pyarrow

    return pyarrow.input_stream(path, "zstd")


_OPENERS: dict[str, Callable[[Path], Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": _zstd}


def too_long(what: object, way: str = "pass a part of it") -> UsageError:
    return UsageError(f"{what} is over {LIMIT >> 20} MiB, and would be held whole; {way}")


def _checked(path: Path, text: str, line: int = 1) -> str:
    is_plain = text.isascii() and "\0" not in text  # which is far quicker to tell
    if not is_plain and (bad := _BAD_BYTE.search(text)):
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


def _is_a_message(item: dict[str, Any]) -> bool:
    return "role" in item or {"from", "value"} <= item.keys()


def _spread(place: str, value: Any) -> Records:
    """An array's items are records, unless they are the messages of one chat."""
    if isinstance(value, list) and not all(isinstance(x, dict) and _is_a_message(x) for x in value):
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


def _table(path: Path, file: IO[bytes], is_header: tables.IsHeader) -> Records:
    csv.field_size_limit(LIMIT)
    return tables.records(path, _lines(path, file), is_header, is_tsv=_suffixes(path)[0] == ".tsv")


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


_TABLES = ".csv", ".tsv"
_READERS = {".json": _json, ".parquet": _parquet}
_READERS |= dict.fromkeys((".jsonl", ".ndjson", ".jl", ".jsonlines"), _json_lines)
_OTHERS = ".xlsx", ".xls", ".ods", ".zip", ".tar", ".arrow", ".pdf", ".docx"


def _suffixes(path: Path) -> tuple[str, str]:
    """The suffixes of the format, and of the compression. Editors and browsers add .txt."""
    compression = path.suffix.lower() if path.suffix.lower() in _OPENERS else ""
    return Path(path.name.lower().removesuffix(compression).removesuffix(".txt")).suffix, compression


def is_text(path: Path) -> bool:
    return _suffixes(path)[0] not in (*_READERS, *_TABLES)


def is_table(path: Path) -> bool:
    return _suffixes(path)[0] in _TABLES


def records(path: Path, is_header: tables.IsHeader = bool) -> Records:
    """A text file is one record. `is_header` tells whether a line of a table names its columns."""
    suffix, compression = _suffixes(path)
    if suffix in _OTHERS:
        raise UsageError(f"{path} is a {suffix} file; save it as {FORMATS}")
    with _OPENERS[compression](path) if compression else path.open("rb") as file:
        try:
            yield from _table(path, file, is_header) if is_table(path) else _READERS.get(suffix, _text)(path, file)
        except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
            raise UsageError(f"cannot read {path}: {error}") from None
        except RecursionError:
            raise UsageError(f"{path} has a record that is nested too deeply") from None
