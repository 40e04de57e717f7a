"""Finding the data files under a folder, and reading JSON and JSON Lines."""

from __future__ import annotations

import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ppfleetx.errors import DataError
from ppfleetx.fileio import MAX_LINE_CHARACTERS, Advance, read_blocks, read_text, split_lines

_SYSTEM_LITTER = ("__MACOSX", "Thumbs.db", "desktop.ini")
_NOT_LINES = re.compile(r"\s*(\[|\{[ \t]*\n)")
_NOT_SPACE = re.compile(r"[^\s\ufeff]")


def visible_entries(folder: str | os.PathLike[str]) -> list[os.DirEntry[str]]:
    """By name, without hidden ones and those that Windows and macOS add."""
    try:
        entries = [one for one in os.scandir(folder) if not one.name.startswith(".") and one.name not in _SYSTEM_LITTER]
    except OSError as error:
        raise DataError(f"The folder {folder} cannot be read: {error.strerror}.") from None
    for entry in entries:
        if entry.is_symlink() and not os.path.exists(entry):
            raise DataError(f"{entry.path} is a link to nothing. Fix or remove it.")
    return sorted(entries, key=lambda entry: entry.name)


def files_under(folder: Path, _above: tuple[Path, ...] = ()) -> Iterator[str]:
    """Paths relative to `folder`, by name. Links are followed: `rglob` would skip a linked folder without a word."""
    if (real := folder.resolve()) in _above:
        raise DataError(f"{folder} links to a folder that holds it. Remove the link.")
    for entry in visible_entries(folder):
        if entry.is_dir():
            yield from (f"{entry.name}/{name}" for name in files_under(folder / entry.name, (*_above, real)))
        elif entry.is_file():
            yield entry.name


PathLike = str | os.PathLike[str]


def as_paths(path: PathLike | Sequence[PathLike]) -> list[str]:
    """A dataset's `path`, which is one file or a list of them."""
    paths = [os.fspath(one) for one in ([path] if isinstance(path, str | os.PathLike) else path)]
    if not paths:
        raise DataError("The dataset's path is an empty list. Name at least one file.")
    return paths


def read_rows(path: PathLike, advance: Advance | None = None) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object of JSON Lines or of a JSON array, with the line on which it begins. None at all is an error."""
    blocks = read_blocks(path, advance)
    first = next(blocks, "")
    read = _free_form_rows if _NOT_LINES.match(first) else _rows_by_line
    found = False
    for number, row in read(itertools.chain([first], blocks), path):
        if not isinstance(row, dict):
            example = '{"text": "..."}'
            raise DataError(f"{path}, line {number}: a row must be an object, such as {example}, not {describe(row)}.")
        found = True
        yield number, row
    if not found:
        raise DataError(f"{path} is empty: it has no rows.")


def _rows_by_line(blocks: Iterator[str], path: PathLike) -> Iterator[tuple[int, Any]]:
    for number, line in split_lines(blocks, path):
        if (line := line.strip()) == "{":
            raise DataError(
                f"{path}, line {number}: the object goes on over several lines, but JSON Lines has one a line. "
                "Convert it with: jq -c ."
            )
        if line:
            try:
                row = _DECODER.decode(line)
            except (ValueError, RecursionError) as error:
                column = f" at column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
                raise DataError(f"{path}, line {number}: {_reason(error, column)}") from None
            yield number, row


def _free_form_rows(blocks: Iterator[str], path: PathLike) -> Iterator[tuple[int, Any]]:
    """The items of arrays, or indented objects. Only one is in memory, as `json.load` would hold them all."""
    text, at, line, in_array = "", 0, 1, False
    while True:
        start = found.start() if (found := _NOT_SPACE.search(text, at)) else len(text)
        line += text.count("\n", at, start)
        if not found:
            if not (text := next(blocks, "")):
                break
            at = 0
        elif found[0] in (",]" if in_array else "["):
            at, in_array = start + 1, found[0] != "]"
        else:
            try:
                row, at = _DECODER.raw_decode(text, start)
            except (ValueError, RecursionError) as error:
                if isinstance(error, json.JSONDecodeError):
                    if len(text) - start < MAX_LINE_CHARACTERS and (more := next(blocks, "")):
                        text, at = text[start:] + more, 0  # The row may go on in the next block.
                        continue
                    line += text.count("\n", start, error.pos)
                raise DataError(f"{path}, line {line}: {_reason(error)}") from None
            yield line, row
            line += text.count("\n", start, at)
    if in_array:
        raise DataError(f"{path}, line {line}: the array has no closing bracket, so the file may be cut short.")


def read_object(path: Path, failure: type[Exception]) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise failure(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from None
    if not isinstance(content, dict):
        raise failure(f"{path} must hold a JSON object.")
    return content


def check_text(value: Any, field: str) -> str:
    if not isinstance(value, str):
        raise DataError(f'"{field}" must be a string, not {describe(value)}.')
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            half = f"\\u{ord(value[error.start]):04x}"
            raise DataError(f'"{field}" holds {half}, which is half of a character. Remove it.') from None
    return value


def describe(value: Any) -> str:
    text = json.dumps(value, default=str)
    return text if len(text) <= 40 else f"{text[:37]}..."


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        twice = Counter(name for name, _ in pairs).most_common(1)[0][0]
        raise DataError(f"the field {describe(twice)} is written twice. Keep one.")
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_without_duplicates)


def _reason(error: Exception, where: str = "") -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON: {error.msg.removesuffix(' at')}{where}. Fix or remove the row."
    # Else a duplicate, or a number with thousands of digits.
    return "the row is nested too deeply." if isinstance(error, RecursionError) else str(error)
