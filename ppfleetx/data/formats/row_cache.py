"""A JSON Lines file, checked and tokenized once into a file that any row can be read from.

The file holds each row's ids, and its labels where they differ; then each row's start, stop and length; then
a JSON summary; then the summary's length.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import struct
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO

import numpy as np
from filelock import FileLock

from ppfleetx import log
from ppfleetx.data.formats.corpus import MappedArray
from ppfleetx.data.formats.jsonl import read_rows
from ppfleetx.data.text.encoding import IGNORED, Draft, Encoded, RowEncoder
from ppfleetx.errors import DataError
from ppfleetx.fileio import atomic_write

CACHED_FROM_BYTES = 4 * 2**20
_FORMAT = 1
_ROWS_AT_ONCE = 512
_CHARACTERS_AT_ONCE = 2**19


@dataclass
class Summary:
    source: str = ""
    """Changes whenever the JSON Lines file does."""
    rows: int = 0
    words: int = 0
    """The int32 values before the index."""
    cut_rows: int = 0
    cut_tokens: int = 0
    first_cut_line: int = 0
    rows_without_target: int = 0
    first_line_without_target: int = 0
    longest: int = 0
    longest_line: int = 0
    largest_id: int = -1
    largest_id_line: int = 0


class RowStore:
    def __init__(self, file: IO[bytes]) -> None:
        file.seek(-8, os.SEEK_END)
        (size,) = struct.unpack("<I4x", file.read(8))
        file.seek(-8 - size, os.SEEK_END)
        self.summary = Summary(**json.loads(file.read(size)))
        self._words = MappedArray(file, "<i4", 0, self.summary.words)
        self._index = MappedArray(file, "<i8", 4 * self.summary.words, 3 * self.summary.rows)

    def __getitem__(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        """Ids and unshifted labels."""
        start, stop, length = self._index[3 * row : 3 * row + 3]
        words = self._words[start:stop]
        return words[:length], words[-length:]


def open_store(path: str, max_seq_len: int, encoder: RowEncoder, tokenizer_mark: str) -> RowStore:
    """A large file's store is kept in the cache, so that other ranks, and a resumed run, start at once."""
    source = Path(path).expanduser()
    if source.is_file() and (status := source.stat()).st_size >= CACHED_FROM_BYTES:
        stamp = repr((status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        name = hashlib.sha256(repr((_FORMAT, str(source.resolve()), max_seq_len, tokenizer_mark)).encode()).hexdigest()
        try:
            return _open_cached(cache_folder() / f"{name[:32]}.rows", stamp, path, max_seq_len, encoder)
        except OSError as error:
            log.notice(
                f"{path} will be tokenized at every start, as {cache_folder()} cannot be written ({error.strerror}). "
                "Set PPFLEETX_CACHE to another folder."
            )
    try:
        with tempfile.TemporaryFile() as file:
            _write(file, "", path, max_seq_len, encoder)
            return RowStore(file)
    except OSError as error:
        raise DataError(
            f"The tokens of {path} cannot be written to {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR."
        ) from None


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ppfleetx")
    return Path(os.environ.get("PPFLEETX_CACHE") or default).expanduser() / "rows"


def _open_cached(target: Path, stamp: str, path: str, max_seq_len: int, encoder: RowEncoder) -> RowStore:
    target.parent.mkdir(0o700, parents=True, exist_ok=True)
    with FileLock(target.with_suffix(".lock"), preserve_lock_file=True):
        # Missing, damaged or out of date: each is mended by writing it again.
        with contextlib.suppress(OSError, ValueError, TypeError), open(target, "rb") as file:
            if (store := RowStore(file)).summary.source == stamp:
                return store
        log.logger.info("Tokenizing %s once, into %s", path, target)
        for left_by_a_kill in target.parent.glob(f".{target.name}.*"):
            shutil.rmtree(left_by_a_kill, ignore_errors=True)
        with atomic_write(target) as draft:
            _write(draft, stamp, path, max_seq_len, encoder)
            return RowStore(draft)


def _write(file: IO[bytes], stamp: str, path: str, max_seq_len: int, encoder: RowEncoder) -> None:
    summary = Summary(stamp)
    with tempfile.TemporaryFile() as index:
        for line, (ids, labels) in _encoded_rows(path, encoder):
            if not len(ids):
                raise DataError(f"{path}, line {line}: the row has no tokens. Remove it.")
            _count(summary, line, ids, ids if labels is None else labels, max_seq_len)
            parts = [part[:max_seq_len] for part in (ids, labels) if part is not None]
            start, summary.words = summary.words, summary.words + sum(map(len, parts))
            file.writelines(part.astype("<i4").tobytes() for part in parts)
            index.write(struct.pack("<3q", start, summary.words, len(parts[0])))
        index.seek(0)
        shutil.copyfileobj(index, file)
    text = json.dumps(asdict(summary)).encode()
    file.write(text + struct.pack("<I4x", len(text)))
    file.flush()


def _count(summary: Summary, line: int, ids: np.ndarray, labels: np.ndarray, max_seq_len: int) -> None:
    summary.rows += 1
    if len(ids) > max_seq_len:
        summary.cut_rows += 1
        summary.cut_tokens += len(ids) - max_seq_len
        summary.first_cut_line = summary.first_cut_line or line
    if (length := min(len(ids), max_seq_len)) > summary.longest:
        summary.longest, summary.longest_line = length, line
    largest_label = int(labels[1:length].max(initial=IGNORED))
    if largest_label == IGNORED:
        summary.rows_without_target += 1
        summary.first_line_without_target = summary.first_line_without_target or line
    if (largest := max(int(ids[:length].max()), largest_label)) > summary.largest_id:
        summary.largest_id, summary.largest_id_line = largest, line


def _encoded_rows(path: str, encoder: RowEncoder) -> Iterator[tuple[int, Encoded]]:
    drafts: dict[int, Draft] = {}
    characters = 0
    for line, row in read_rows(path):
        try:
            drafts[line] = encoder.check(row)
        except DataError as error:
            raise DataError(f"{path}, line {line}: {error}") from None
        characters += sum(map(len, drafts[line].texts))
        if len(drafts) == _ROWS_AT_ONCE or characters > _CHARACTERS_AT_ONCE:
            yield from zip(drafts, encoder.finish(list(drafts.values())), strict=True)
            drafts, characters = {}, 0
    yield from zip(drafts, encoder.finish(list(drafts.values())), strict=True)
