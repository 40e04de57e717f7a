"""Reading tables as rows: CSV and TSV as spreadsheets save them, and Parquet and Arrow."""

from __future__ import annotations

import csv
import functools
import itertools
import json
import mmap
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ppfleetx import log
from ppfleetx.data.formats.jsonl import describe
from ppfleetx.data.formats.sources import data_suffix
from ppfleetx.errors import DataError
from ppfleetx.fileio import MAX_LINE_CHARACTERS, Advance, read_lines

_DELIMITERS = ",;\t|"
_ONE_COLUMN = "\x1f"
"""Splits nothing: with one column, a spreadsheet that would write semicolons leaves commas unquoted."""
_LINES_BEFORE_HEADER = 20
_ROWS_AT_ONCE = 256


@functools.lru_cache(maxsize=1024)
def fold(name: str) -> str:
    """A column's name without the differences of `Input IDs ` from `input_ids`."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def read_delimited(
    path: str,
    wanted: Iterable[str],
    header: Sequence[str] | None = None,
    quoted: bool | None = None,
    advance: Advance | None = None,
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each row with the line on which it begins. Cells stay text. The header is the line that has `wanted` names."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    lines = itertools.dropwhile(lambda line: not line[1].strip(), read_lines(path, advance))
    seen = list(itertools.islice(lines, _LINES_BEFORE_HEADER))
    head = [(number, line) for number, line in seen if line.strip()]
    if not head:
        return
    is_tsv = data_suffix(path) != ".csv"
    first, delimiter = _find_header(path, head, {fold(name) for name in wanted}, header, is_tsv)
    if quoted is None:
        quoted = delimiter != "\t" or not Path(path).expanduser().is_file() or _is_quoted(path, first)
    table = seen[first - seen[0][0] :]
    # In a file that was typed as `prompt, response`, the space belongs to the comma.
    is_spaced = (
        not header and delimiter != "\t" and 0 < table[0][1].count(delimiter) == table[0][1].count(f"{delimiter} ")
    )
    records = _records(path, itertools.chain(table, lines), delimiter, quoted, is_spaced)
    names = list(header or [name.strip() for name in next(records, (0, []))[1]])
    for name, count in Counter(filter(None, names)).most_common(1):
        if count > 1:
            raise DataError(f"{path}, line {first}: the column {describe(name)} is there twice. Rename one.")
    for number, cells in records:
        if any(cell.strip() for cell in cells[len(names) :]) or (not quoted and len(cells) < len(names)):
            raise DataError(
                f"{path}, line {number}: the row has {len(cells)} cells, but there are {len(names)} columns. "
                f"Put double quotes around a cell that holds {delimiter!r} or a line break."
            )
        yield number, {name: cell for name, cell in zip(names, cells, strict=False) if name}


def _find_header(
    path: str, head: list[tuple[int, str]], wanted: set[str], given: Sequence[str] | None, is_tsv: bool
) -> tuple[int, str]:
    """The line on which the table begins, and its delimiter."""
    delimiters = "\t" + _DELIMITERS if is_tsv else _DELIMITERS
    if (stated := re.fullmatch(r'"?sep=(.)"?\s*', head[0][1])) and len(head) > 1:  # Excel's own first line.
        delimiters, head = stated[1], head[1:]

    def cells(line: str, delimiter: str) -> list[str]:
        return next(csv.reader([line], delimiter=delimiter))

    if given:
        number, line = head[0]
        if [fold(cell) for cell in re.split(f"[{_DELIMITERS}]", line)] == [fold(name) for name in given]:
            raise DataError(f"{path} names its columns itself, on line {number}. Remove the dataset's `header`.")
        fitting = (one for one in delimiters if len(cells(line, one)) == len(given))
        return number, "\t" if is_tsv else _ONE_COLUMN if len(given) == 1 else next(fitting, delimiters[0])

    def rank(line: str, delimiter: str) -> tuple[int, int]:
        names = cells(line, delimiter)
        return len(wanted.intersection(map(fold, names))), len(names)

    lines = [(number, line, max(delimiters, key=lambda one: rank(line, one))) for number, line in head]
    at = next((at for at, (_, line, delimiter) in enumerate(lines) if rank(line, delimiter)[0]), 0)
    widths = [sum(bool(cell.strip()) for cell in cells(line, lines[at][2])) for _, line, _ in lines[: at + 1]]
    if any(width >= max(widths[-1], 2) for width in widths[:-1]):
        at = 0  # These are rows, not a title, and the name was a cell's text.
    elif any(widths[:-1]):
        log.notice(f"{path}: the header is on line {lines[at][0]}. The lines above it are left out, as a title.")
    number, line, delimiter = lines[at]
    return number, delimiter if len(cells(line, delimiter)) > 1 or is_tsv else _ONE_COLUMN


def _is_quoted(path: str, first: int) -> bool:
    """Spreadsheets quote a TSV's cells as a CSV's. In corpora such as GLUE, a quote is a character like any other."""

    def widths(quoted: bool) -> Iterator[int]:
        lines = itertools.islice(read_lines(path), first - 1, None)
        return (len(cells) for _, cells in _records(path, lines, "\t", quoted))

    as_plain: Counter[int] = Counter()
    for width in widths(False):
        as_plain[width] += 1
        if len(as_plain) > 1:
            return True
    try:
        if Counter(widths(True)) == as_plain:
            return True
    except DataError:
        return False
    # Every line is a whole row, and yet the quotes would also join lines into whole rows.
    quoted = as_plain.keys() == {1} or any('""' in line for _, line in read_lines(path))
    log.notice(
        f"{path} can be read in two ways. Its double quotes are taken {'to enclose cells' if quoted else 'as text'}. "
        f"If that is wrong, set the dataset's `quoted: {str(not quoted).lower()}`."
    )
    return quoted


def _records(
    path: str, lines: Iterator[tuple[int, str]], delimiter: str, quoted: bool, is_spaced: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """Those that are not empty."""
    numbers: list[int] = []

    def texts() -> Iterator[str]:
        for number, line in lines:
            numbers.append(number)
            yield line + "\n"

    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    try:
        for cells in csv.reader(texts(), delimiter=delimiter, quoting=quoting, skipinitialspace=is_spaced, strict=True):
            if any(cell.strip() for cell in cells):
                yield numbers[0], cells
            numbers.clear()
    except csv.Error as error:
        raise DataError(
            f"{path}, line {numbers[0]}: a quoted cell does not end as it should ({error}). Double each quote within "
            "a cell, or set the dataset's `quoted: false` if quotes are ordinary characters in this file."
        ) from None


def read_arrow(path: str, advance: Advance | None = None) -> Iterator[dict[str, Any]]:
    """A Parquet file, or an Arrow file or stream."""
    import pyarrow  # Slow to import, and text files are read without it.

    file = Path(path).expanduser()
    try:
        for batch in _parquet_batches(file) if data_suffix(path) == ".parquet" else _arrow_batches(file):
            yield from _rows_of(batch)
        if advance:
            advance(file.stat().st_size)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or str(error).strip().splitlines()[0]
        raise DataError(
            f"{path} cannot be read as {file.suffix[1:].capitalize()}: {reason.rstrip('.')}. "
            "If it is damaged, or is a Git LFS pointer, fetch it again."
        ) from None


def read_frame(source: Any) -> Iterator[dict[str, Any]]:
    """A `datasets` object, or a table of pyarrow, pandas or Polars."""
    import pyarrow

    if hasattr(source, "with_format"):
        batches = source.with_format("arrow").iter(_ROWS_AT_ONCE)
    else:
        batches = pyarrow.RecordBatchReader.from_stream(source)
    for batch in batches:
        for start in range(0, batch.num_rows, _ROWS_AT_ONCE):
            yield from _rows_of(batch.slice(start, _ROWS_AT_ONCE))


def _parquet_batches(file: Path) -> Iterator[Any]:
    from pyarrow import parquet

    # Without a buffer, a whole row group is read at once, and it may be the whole file.
    with parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False) as table:
        yield from table.iter_batches(_ROWS_AT_ONCE, use_threads=False)


def _arrow_batches(file: Path) -> Iterator[Any]:
    import pyarrow

    with file.open("rb") as opened:
        mapped = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
    if mapped[:6] == b"ARROW1":
        reader = pyarrow.ipc.open_file(pyarrow.py_buffer(mapped))
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = pyarrow.ipc.open_stream(pyarrow.py_buffer(mapped))
    for batch in batches:
        for start in range(0, batch.num_rows, _ROWS_AT_ONCE):
            yield batch.slice(start, _ROWS_AT_ONCE)
            mapped.madvise(mmap.MADV_DONTNEED)  # One batch may be the whole file.


def _rows_of(batch: Any) -> Iterator[dict[str, Any]]:
    nested = [field for field in batch.schema if field.type.num_fields or _is_json(field.type)]
    for row in batch.to_pylist():
        for field in nested:
            row[field.name] = _as_written(row[field.name], field.type)
        yield row


def _as_written(value: Any, kind: Any) -> Any:
    """Arrow gives each object in a column the keys of all the others, as nulls. They would reach a chat's text."""
    if value is None:
        return None
    if _is_json(kind):
        return json.loads(value)
    if isinstance(value, dict):
        return {key: _as_written(item, kind.field(key).type) for key, item in value.items() if item is not None}
    if hasattr(kind, "item_type"):  # A map, which comes as pairs.
        return {key: _as_written(item, kind.item_type) for key, item in value}
    if isinstance(value, list) and (inner := getattr(kind, "value_type", None)) is not None:
        return [_as_written(item, inner) for item in value] if inner.num_fields or _is_json(inner) else value
    return value


def _is_json(kind: Any) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"
