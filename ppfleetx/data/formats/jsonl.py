"""Finding the data files under a folder, and reading JSON and JSON Lines."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ppfleetx.errors import DataError
from ppfleetx.fileio import Advance, read_lines, read_text

_SYSTEM_LITTER = ("__MACOSX", "Thumbs.db", "desktop.ini")


def visible_entries(folder: str | os.PathLike[str]) -> list[os.DirEntry[str]]:
    """By name, without hidden ones and those that Windows and macOS add."""
    try:
        entries = [one for one in os.scandir(folder) if not one.name.startswith(".") and one.name not in _SYSTEM_LITTER]
    except OSError as error:
        raise DataError(f"The folder {folder} cannot be read: {error.strerror}.") from None
    for entry in entries:
        if entry.is_symlink() and not os.path.exists(entry):
            raise DataError(f"{entry.path} is a link to nothing. Mend or remove it.")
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
    """Each object with its line number. Blank lines are skipped; a file without rows is an error."""
    found = False
    for number, line in read_lines(path, advance):
        if line and not line.isspace():
            try:
                row = _parse(line.strip(), first=not found)
            except DataError as error:
                raise DataError(f"{path}, line {number}: {error}") from None
            found = True
            yield number, row
    if not found:
        raise DataError(f"{path} is empty: it has no rows.")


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


def _parse(line: str, first: bool) -> dict[str, Any]:
    if first and line.startswith("["):
        raise DataError("this is a JSON array, but JSON Lines has one object a line. Convert it with: jq -c '.[]'")
    if line == "{":
        raise DataError(
            "the object goes on over several lines, but JSON Lines has one a line. Convert it with: jq -c ."
        )
    try:
        row = _DECODER.decode(line)
    except json.JSONDecodeError as error:
        reason = error.msg.removesuffix(" at")
        raise DataError(f"not valid JSON: {reason} at column {error.colno}. Mend or remove the row.") from None
    except RecursionError:
        raise DataError("the row is nested too deeply.") from None
    except ValueError as error:  # A duplicate, or a number with thousands of digits.
        raise DataError(str(error)) from None
    if not isinstance(row, dict):
        raise DataError(f'a row must be an object, such as {{"text": "..."}}, not {describe(row)}.')
    return row
