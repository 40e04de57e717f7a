"""A dataset's rows, checked and tokenized once into a file that any row can be read from.

The file holds each row's ids, any attachment, and its labels where they differ; then each row's start,
stop and length; then a JSON summary; then the summary's length.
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
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO

import numpy as np
from filelock import FileLock

from ppfleetx import log
from ppfleetx.data.formats.corpus import MappedArray
from ppfleetx.data.formats.rows import Rows, blamed_on
from ppfleetx.data.text.encoding import IGNORED, Draft, Encoded, RowEncoder, RowWarnings
from ppfleetx.errors import ConfigError, DataError
from ppfleetx.fileio import atomic_write

CACHED_FROM_BYTES = 4 * 2**20
_DEFAULT_CACHE_GB = 20
_FORMAT = 2
_ROWS_AT_ONCE = 512
_CHARACTERS_AT_ONCE = 2**19


@dataclass
class Summary:
    source: str = ""
    """Changes whenever one of the files does."""
    rows: int = 0
    words: int = 0
    """The int32 values before the index."""
    cut_rows: int = 0
    cut_tokens: int = 0
    first_cut_row: str = ""
    rows_without_target: int = 0
    first_row_without_target: str = ""
    longest: int = 0
    longest_row: str = ""
    largest_id: int = -1
    largest_id_row: str = ""
    warnings: RowWarnings = field(default_factory=RowWarnings)

    def check_fits(self, vocab_size: int, max_positions: int | None) -> None:
        if self.largest_id >= vocab_size:
            raise DataError(
                f"{self.largest_id_row}: token {self.largest_id} is beyond the model's "
                f"vocabulary of {vocab_size}. Use the model's own tokenizer, or raise Model.vocab_size."
            )
        if max_positions is not None and self.longest > max_positions:
            raise DataError(
                f"{self.longest_row}: the row has {self.longest} tokens, but the model has "
                f"{max_positions} positions. Set max_seq_len to {max_positions} to cut such rows, "
                "or raise Model.max_position_embeddings."
            )


class RowStore:
    def __init__(self, file: IO[bytes]) -> None:
        file.seek(-8, os.SEEK_END)
        (size,) = struct.unpack("<I4x", file.read(8))
        file.seek(-8 - size, os.SEEK_END)
        saved = json.loads(file.read(size))
        self.summary = Summary(**saved | {"warnings": RowWarnings(**saved.get("warnings", {}))})
        self._words = MappedArray(file, "<i4", 0, self.summary.words)
        self._index = MappedArray(file, "<i8", 4 * self.summary.words, 3 * self.summary.rows)

    def __getitem__(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        """Ids and unshifted labels."""
        start, stop, length = self._index[3 * row : 3 * row + 3]
        words = self._words[start:stop]
        return words[:length], words[-length:]

    def attachment(self, row: int) -> bytes:
        """With up to three zeros after it."""
        start, stop, length = self._index[3 * row : 3 * row + 3]
        return self._words[start + length : stop - length].tobytes() if stop - start > 2 * length else b""


def open_store(rows: Rows, max_seq_len: int, encoder: RowEncoder, tokenizer_mark: str) -> RowStore:
    """The store of large files is kept in the cache, so that other ranks, and a resumed run, start at once."""
    files = [Path(file).expanduser() for file in rows.files]
    if files and all(map(Path.is_file, files)):
        stamps = [(status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in map(Path.stat, files)]
        if sum(size for size, _, _ in stamps) >= CACHED_FROM_BYTES:
            real = [str(file.resolve()) for file in files]
            name = _digest(_FORMAT, real, rows.settings, encoder.settings, max_seq_len, tokenizer_mark)
            try:
                return _open_cached(cache_folder() / f"{name}.rows", _digest(stamps), rows, max_seq_len, encoder)
            except OSError as error:
                log.notice(
                    f"{rows.name} will be tokenized at every start, as {cache_folder()} cannot be written "
                    f"({error.strerror}). Set PPFLEETX_CACHE to another folder."
                )
    try:
        with tempfile.TemporaryFile() as file:
            _write(file, "", rows, max_seq_len, encoder)
            return RowStore(file)
    except OSError as error:
        raise DataError(
            f"{rows.name}: its tokens cannot be written to {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR."
        ) from None


def _digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:32]


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ppfleetx")
    return Path(os.environ.get("PPFLEETX_CACHE") or default).expanduser() / "rows"


def _cache_limit() -> float:
    text = os.environ.get("PPFLEETX_CACHE_GB") or str(_DEFAULT_CACHE_GB)
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise ConfigError(f"The environment variable PPFLEETX_CACHE_GB must be a number of gigabytes, not {text!r}.")


def _open_cached(target: Path, stamp: str, rows: Rows, max_seq_len: int, encoder: RowEncoder) -> RowStore:
    limit = _cache_limit()
    target.parent.mkdir(0o700, parents=True, exist_ok=True)
    with FileLock(target.with_suffix(".lock"), preserve_lock_file=True):
        # Missing, damaged or out of date: each is mended by writing it again.
        with contextlib.suppress(OSError, ValueError, TypeError), open(target, "rb") as file:
            if (store := RowStore(file)).summary.source == stamp:
                with contextlib.suppress(OSError):
                    target.touch()
                return store
        log.logger.info("Tokenizing %s once, into %s", rows.name, target)
        for left_by_a_kill in target.parent.glob(f".{target.name}.*"):
            shutil.rmtree(left_by_a_kill, ignore_errors=True)
        with atomic_write(target) as draft:
            _write(draft, stamp, rows, max_seq_len, encoder)
            store = RowStore(draft)
        _evict(target, limit)
        return store


def _evict(newest: Path, limit: float) -> None:
    """Removes the entries that were opened longest ago. A run that has one open keeps reading it."""
    entries = []
    for path in newest.parent.glob("*.rows"):
        with contextlib.suppress(FileNotFoundError):  # Another run is at the same work.
            entries.append(((status := path.stat()).st_mtime_ns, status.st_size, path))
    total = sum(size for _, size, _ in entries)
    for _, size, path in sorted(entries):
        if total > limit and path != newest:
            path.unlink(missing_ok=True)
            total -= size
    for draft in newest.parent.glob(".*.rows.*"):
        # If nobody holds its lock, its writer was killed.
        with (
            contextlib.suppress(OSError),
            FileLock(draft.with_name(f"{draft.name.split('.')[1]}.lock"), 0, preserve_lock_file=True),
        ):
            shutil.rmtree(draft)


def _write(file: IO[bytes], stamp: str, rows: Rows, max_seq_len: int, encoder: RowEncoder) -> None:
    summary = Summary(stamp)
    with tempfile.TemporaryFile() as index:
        for (place, draft), (ids, labels) in _encoded_rows(rows, encoder, summary.warnings):
            if not len(ids):
                raise DataError(f"{place}: the row has no tokens. Remove it.")
            _count(summary, place, ids, ids if labels is None else labels, max_seq_len)
            parts = [part[:max_seq_len] for part in (ids, labels) if part is not None]
            if draft.attachment is not None:  # Such a row has labels.
                with blamed_on(place):
                    content = draft.attachment(ids, max_seq_len)
                parts.insert(1, np.frombuffer(content + bytes(-len(content) % 4), "<i4"))
            start, summary.words = summary.words, summary.words + sum(map(len, parts))
            file.writelines(part.astype("<i4").tobytes() for part in parts)
            index.write(struct.pack("<3q", start, summary.words, len(parts[0])))
        index.seek(0)
        shutil.copyfileobj(index, file)
    text = json.dumps(asdict(summary)).encode()
    file.write(text + struct.pack("<I4x", len(text)))
    file.flush()


def _count(summary: Summary, place: str, ids: np.ndarray, labels: np.ndarray, max_seq_len: int) -> None:
    summary.rows += 1
    if len(ids) > max_seq_len:
        summary.cut_rows += 1
        summary.cut_tokens += len(ids) - max_seq_len
        summary.first_cut_row = summary.first_cut_row or place
    if (length := min(len(ids), max_seq_len)) > summary.longest:
        summary.longest, summary.longest_row = length, place
    largest_label = int(labels[1:length].max(initial=IGNORED))
    if largest_label == IGNORED:
        summary.rows_without_target += 1
        summary.first_row_without_target = summary.first_row_without_target or place
    if (largest := max(int(ids[:length].max()), largest_label)) > summary.largest_id:
        summary.largest_id, summary.largest_id_row = largest, place


def _encoded_rows(
    rows: Rows, encoder: RowEncoder, warnings: RowWarnings
) -> Iterator[tuple[tuple[str, Draft], Encoded]]:
    places: list[tuple[str, Draft]] = []
    drafts: list[Draft] = []
    characters = 0
    for row in rows:
        with blamed_on(row.place):
            drafts.append(encoder.check_row(row, warnings.about(row.place)))
        places += [(row.place, drafts[-1])] * encoder.sequences_per_row
        characters += sum(map(len, drafts[-1].texts))
        if len(drafts) == _ROWS_AT_ONCE or characters > _CHARACTERS_AT_ONCE:
            yield from zip(places, encoder.finish(drafts), strict=True)
            places, drafts, characters = [], [], 0
    yield from zip(places, encoder.finish(drafts), strict=True)
