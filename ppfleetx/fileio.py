"""Reading text as people save it (UTF-8, 16 or 32, any line ending, gzipped), and writing files whole or not at all."""

from __future__ import annotations

import codecs
import contextlib
import errno
import gzip
import io
import json
import os
import re
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from ppfleetx.errors import ConfigError, DataError
from ppfleetx.log import without_credentials

MAX_LINE_CHARACTERS = 16 * 2**20
_BLOCK_CHARACTERS = 2**18
_URL = re.compile(r"(\w+::)*[a-zA-Z][a-zA-Z0-9+.-]+:/")
_SAVE_AS_TEXT = "Save the file as UTF-8 text, or unpack it if it is compressed with xz, zstd or bzip2."
# An undecodable byte becomes a lone surrogate, so that its line is known. `surrogateescape` does so only in UTF-8.
codecs.register_error("ppfleetx.mark", lambda error: (chr(0xDC00 + error.object[error.start]), error.end))  # type: ignore

Advance = Callable[[int], None]
"""Called with the number of further bytes read from the disk."""


def is_url(value: object) -> bool:
    """Also with one slash, as `Path` leaves it. `./s3:/bucket` is a path."""
    return isinstance(value, str | os.PathLike) and bool(_URL.match(str(value)))


def require_path(value: object, name: str, writing: bool = False) -> None:
    """Refuse a URL, which would be read or written as a local folder named `s3:`."""
    for one in value if isinstance(value, list | tuple) else [value]:
        if not is_url(one):
            continue
        fix = "Download it first, as with `aws s3 sync`, `gcloud storage cp` or `curl`, and name the local copy."
        if name.endswith("save_load.output_dir"):
            fix = "Name a local folder, and set Engine.save_load.mirror to the URL to keep the checkpoints there."
        elif str(one).startswith("file:"):
            fix = "Leave out file://."
        elif writing:
            fix = "Name a local path, and upload the result."
        elif re.match(r"hf:|https?://(www\.)?(huggingface\.co|hf\.co)/", str(one)):
            fix = "For a model or dataset on the hub, give its name, such as OWNER/NAME."
        elif name.endswith("save_load.ckpt_dir"):
            fix += " To continue or evaluate a mirrored run, set Engine.save_load.mirror to its URL instead."
        shown = without_credentials(re.sub(":/+", "://", str(one), count=1) if isinstance(one, Path) else str(one))
        raise ConfigError(f"{name} takes a local path, and {shown} is a URL. {fix}")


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
    return split_lines(read_blocks(path, advance), path)


def split_lines(blocks: Iterable[str], path: str | os.PathLike[str]) -> Iterator[tuple[int, str]]:
    number, unfinished = 0, ""
    for block in blocks:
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
    try:
        with open(Path(path).expanduser(), "rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            head = stream.peek(tarfile.BLOCKSIZE)[: tarfile.BLOCKSIZE]
            encoding = json.detect_encoding(head)
            _refuse_binary(path, head, encoding)
            with io.TextIOWrapper(stream, encoding, "ppfleetx.mark") as text:
                line, reported = 1, 0
                while block := text.read(_BLOCK_CHARACTERS):
                    _refuse_undecodable(path, block, line, encoding)
                    line += block.count("\n")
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


def _refuse_binary(path: str | os.PathLike[str], head: bytes, encoding: str) -> None:
    """These can be valid UTF-8, and would become training text."""
    with contextlib.suppress(tarfile.HeaderError):
        tarfile.TarInfo.frombuf(head, "utf-8", "replace")
        raise DataError(f"{path} is a tar archive, not text. Unpack it; only gzip is read directly.")
    if (file := Path(path).expanduser()).is_file() and zipfile.is_zipfile(file):
        raise DataError(f"{path} is a zip archive, not text. Unpack it; only gzip is read directly.")
    if encoding == "utf-8" and head.count(0) > len(head) / 8:
        raise DataError(f"{path} is binary, or is UTF-16 without a byte-order mark. {_SAVE_AS_TEXT}")


def _refuse_undecodable(path: str | os.PathLike[str], block: str, line: int, encoding: str) -> None:
    try:
        block.encode()
    except UnicodeEncodeError as error:
        line += block.count("\n", 0, error.start)
        raise DataError(
            f"{path}, line {line}: byte 0x{ord(block[error.start]) - 0xDC00:02x} is not valid "
            f"{encoding.removesuffix('-sig').upper()}. {_SAVE_AS_TEXT}"
        ) from None


def sync(path: Path) -> None:
    """Make a file's bytes, or the names in a folder, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems cannot sync a folder, as they change it synchronously.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def staged_files(folder: Path, prefix: str, last: str = "") -> Iterator[Path]:
    """A temporary folder whose files move into `folder` if the block ends well. The one named `last` moves last."""
    # Within an existing folder, which may be a mount point.
    with tempfile.TemporaryDirectory(prefix=prefix, dir=folder if folder.exists() else folder.parent) as staging:
        yield Path(staging)
        files = sorted(filter(Path.is_file, Path(staging).rglob("*")), key=lambda file: (file.name == last, file))
        for file in files:
            sync(file)
        for file in files:
            target = folder / file.relative_to(staging)
            target.parent.mkdir(parents=True, exist_ok=True)
            file.replace(target)


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """The file that was there stays until the new one is whole."""
    with staged_files(path.parent, f".{path.name}.") as staging, (staging / path.name).open("w+b") as file:
        yield file


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make the folder, and wait for other processes to leave it. The lock is on the folder, so no file is left."""
    import filelock  # Slow to import, and a config is read without it.

    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some network file systems cannot lock a folder.
            filelock.lock_descriptor(descriptor)
        yield
    finally:
        os.close(descriptor)
