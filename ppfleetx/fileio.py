"""Text files as people save them: with a byte-order mark, in UTF-16, with any line ending, or gzipped."""

from __future__ import annotations

import codecs
import gzip
import io
import os
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

from ppfleetx.errors import DataError

MAX_LINE_CHARACTERS = 16 * 2**20
_BLOCK_BYTES = 2**18
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)
_OTHER_FORMATS = (
    (0, b"PK\x03\x04", "a zip archive"),
    (0, b"\xfd7zXZ\x00", "compressed with xz"),
    (0, b"\x28\xb5\x2f\xfd", "compressed with zstd"),
    (3, b"91AY&SY", "compressed with bzip2"),
    (0, b"PAR1\x15", "a Parquet file"),
    # Its headers and padding are valid UTF-8, and would become training text.
    (257, b"ustar\x00", "a tar archive"),
    (257, b"ustar  \x00", "a tar archive"),
)

Advance = Callable[[int], None]
"""Called with the number of further bytes read from the disk."""


def read_text(path: str | os.PathLike[str], limit: int | None = None) -> str:
    """The whole file, with `\\n` line endings. A file of more than `limit` characters is refused."""
    blocks, length = [], 0
    for block in read_blocks(path):
        length += len(block)
        if limit is not None and length > limit:
            raise DataError(f"{path} is longer than the limit of {limit:,} characters. Is it the right file?")
        blocks.append(block)
    return "".join(blocks)


def read_lines(path: str | os.PathLike[str], advance: Advance | None = None) -> Iterator[tuple[int, str]]:
    """Each line's number, from 1, and its text without the line ending. Blank lines are included."""
    number, unfinished = 0, ""
    for block in read_blocks(path, advance):
        lines = block.split("\n")
        lines[0] = unfinished + lines[0]
        if len(lines[0]) > MAX_LINE_CHARACTERS:
            raise DataError(
                f"{path}, line {number + 1}: the line is longer than the limit of {MAX_LINE_CHARACTERS:,} characters. "
                "Write one row a line."
            )
        unfinished = lines.pop()
        for line in lines:
            number += 1
            # Files joined with `cat` keep their marks.
            yield number, line.removeprefix("\ufeff")
    if unfinished:
        yield number + 1, unfinished.removeprefix("\ufeff")


def read_blocks(path: str | os.PathLike[str], advance: Advance | None = None) -> Iterator[str]:
    """The text in pieces of bounded size, with `\\n` line endings."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    blocks = _byte_blocks(path, advance)
    encoding, block = _detect_encoding(path, next(blocks, b""))
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    while True:
        try:
            text = newlines.decode(decoder.decode(block, final=not block), final=not block)
        except UnicodeDecodeError as error:
            line += newlines.decode(error.object[: error.start].decode(encoding), final=True).count("\n")
            raise DataError(
                f"{path}, line {line}: byte 0x{error.object[error.start]:02x} is not valid {encoding.upper()}. "
                "Save the file as UTF-8."
            ) from None
        line += text.count("\n")
        if text:
            yield text
        if not block:
            return
        block = next(blocks, b"")


def _byte_blocks(path: str | os.PathLike[str], advance: Advance | None) -> Iterator[bytes]:
    try:
        with open(Path(path).expanduser(), "rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            reported = 0
            while block := stream.read(_BLOCK_BYTES):
                if advance and file.seekable():
                    advance(file.tell() - reported)
                    reported = file.tell()
                yield block
    except FileNotFoundError:
        where = "" if Path(path).expanduser().is_absolute() else f" The path is relative to {Path.cwd()}."
        raise DataError(f"{path} does not exist.{where}") from None
    except IsADirectoryError:
        raise DataError(f"{path} is a folder. Name a file in it.") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise DataError(f"{path} is a damaged or incomplete gzip file ({error}). Copy it again.") from None
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror or error}.") from None


def _detect_encoding(path: str | os.PathLike[str], start: bytes) -> tuple[str, bytes]:
    """The encoding, and the first block without its mark."""
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding, start[len(mark) :]
    for offset, signature, kind in _OTHER_FORMATS:
        if start.startswith(signature, offset):
            raise DataError(f"{path} is {kind}, not text. Unpack or convert it; only gzip is read directly.")
    # Without a mark, UTF-16 shows by the zero half of each ASCII character.
    head = start[:512]
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 8 and min(even, odd) < max(even, odd) / 4:
        return ("utf-16-be" if even > odd else "utf-16-le"), start
    return "utf-8", start
