"""Bytes on disk: writing them durably, and telling later whether they are still the same."""

from __future__ import annotations

import contextlib
import os
import stat
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from ppfleetx.errors import CheckpointError

BLOCK_BYTES = 4 * 2**20
"""Each block of a file has a checksum of its own, so that a rank can check a slice without reading the rest."""


class Damaged(CheckpointError):
    """A file is missing or does not hold what was written. Reading it again will not help."""


@contextlib.contextmanager
def reading(path: Path) -> Iterator[BinaryIO]:
    """Open a file. A refusal or a failing device is not `Damaged`: the checkpoint may be whole."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise Damaged(f"{path} is not a file.")
        with path.open("rb") as file:
            yield file
    except (FileNotFoundError, NotADirectoryError):
        raise Damaged(f"{path} is missing.") from None
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}. Check its permissions and its disk.") from error


def write_durably(path: Path, chunks: Iterable[bytes | memoryview]) -> tuple[int, list[int]]:
    """Write a new file through to the disk. Returns its size and the CRC-32 of each block."""
    size = 0
    checksums: list[int] = []
    # Unbuffered, so that a data worker forked meanwhile has nothing of ours to flush.
    with path.open("xb", buffering=0) as file:
        for chunk in chunks:
            rest = memoryview(chunk)
            while rest:
                written = file.write(rest[: BLOCK_BYTES - size % BLOCK_BYTES])
                if size // BLOCK_BYTES == len(checksums):
                    checksums.append(0)
                checksums[-1] = zlib.crc32(rest[:written], checksums[-1])
                rest, size = rest[written:], size + written
        os.fsync(file.fileno())
    return size, checksums


class CheckedFile:
    """A file with its recorded size and checksums. Each block is checked at most once."""

    def __init__(self, path: Path, size: int, checksums: Sequence[int], block_bytes: int) -> None:
        self.path = path
        self.size = size
        self._block_bytes = block_bytes
        self._unchecked = dict(enumerate(checksums))

    def check_size(self) -> None:
        with reading(self.path) as file:
            size = os.fstat(file.fileno()).st_size
        if size != self.size:
            raise Damaged(f"{self.path} has {size} bytes, but {self.size} were written.")

    def check(self, start: int, stop: int) -> None:
        """Check the blocks that hold these bytes."""
        touched = range(start // self._block_bytes, -(-stop // self._block_bytes))
        blocks = [block for block in touched if block in self._unchecked]
        if not blocks:
            return
        with reading(self.path) as file:
            for block in blocks:
                offset = file.seek(block * self._block_bytes)
                if zlib.crc32(file.read(self._block_bytes)) != self._unchecked[block]:
                    raise Damaged(f"{self.path} is damaged: the block from byte {offset} fails its checksum.")
                del self._unchecked[block]

    def trust(self) -> None:
        """Other ranks have checked the rest."""
        self._unchecked.clear()
