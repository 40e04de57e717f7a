"""Listing the data files under a folder."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from ppfleetx.errors import DataError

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
