"""A tokenized corpus on disk, in PaddleFleetX's format or Megatron's.

`PREFIX_ids.npy` holds all tokens, and `lens` in `PREFIX_idx.npz` each document's length. The older `PREFIX_ids.npz`
holds both, and Megatron has `PREFIX.bin` and `PREFIX.idx`. None is ever read into memory whole.
"""

from __future__ import annotations

import contextlib
import mmap
import shutil
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, ClassVar

import numpy as np
from numpy.lib import format as npy
from numpy.typing import DTypeLike

from ppfleetx import log
from ppfleetx.data.text.tokenizer import Tokenizer
from ppfleetx.errors import DataError

# Reading slices of a large array on disk, with memory that stays flat.

_READS_BETWEEN_RELEASES = 128


class MappedArray:
    """A one-dimensional array at `offset` in a file. The file may be closed, or deleted, afterwards."""

    def __init__(self, file: IO[bytes], dtype: DTypeLike, offset: int, length: int) -> None:
        self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._values = np.frombuffer(self._map, dtype, length, offset)
        self._reads = 0

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, part: slice) -> np.ndarray:
        values = self._values[part].copy()
        self._reads += 1
        # Touched pages would otherwise count as this process's memory. They stay in the system's cache.
        if self._reads % _READS_BETWEEN_RELEASES == 0 or values.nbytes > 2**20:
            self._map.madvise(mmap.MADV_DONTNEED)
        return values


_ENDINGS = ("_ids.npy", "_ids.npz", "_idx.npz")
_MEGATRON_ENDINGS = (".bin", ".idx")
_AGAIN, _AGAIN_IN_MEGATRON = "run `ppfleetx preprocess` again", "make both files again"
_CHUNK = 2**20


class Corpus:
    def __init__(self, folder_or_prefix: str) -> None:
        self.prefix = _find_prefix(folder_or_prefix)
        self.path, self._index = Path(f"{self.prefix}_ids.npy"), Path(f"{self.prefix}_idx.npz")
        if not self.path.is_file() and Path(f"{self.prefix}_ids.npz").is_file():
            self.path = self._index = Path(f"{self.prefix}_ids.npz")
        with _reading(self.path):
            self.tokens = _map_member(self.path) if self.path == self._index else _map_file(self.path)
        with _reading(self._index), zipfile.ZipFile(self._index) as archive, archive.open("lens.npy") as member:
            self.documents = _read_header(member)[1]

    def token_offsets(self, documents: Sequence[int]) -> list[int]:
        """Where each of these documents starts. Also checks that the index belongs to the tokens."""
        offsets, total = [0] * len(documents), 0
        with _reading(self._index), zipfile.ZipFile(self._index) as archive, archive.open("lens.npy") as member:
            dtype, _ = _read_header(member)
            for first in range(0, self.documents, _CHUNK):
                lengths = np.frombuffer(member.read(_CHUNK * dtype.itemsize), dtype)
                if lengths.min() < 0:
                    raise ValueError("a document has a negative length")
                total += int(lengths.sum(dtype=np.int64))
                for which, document in enumerate(documents):
                    offsets[which] += int(lengths[: max(document - first, 0)].sum(dtype=np.int64))
        if total != len(self.tokens):
            raise DataError(
                f"{self._index} counts {total:,} tokens, but {self.path} has {len(self.tokens):,}. "
                "They do not belong together; run `ppfleetx preprocess` again."
            )
        return offsets

    def sentences_and_documents(self) -> tuple[np.ndarray, np.ndarray]:
        """Where each starts, and where the last ends. Only an ERNIE corpus has several sentences in a document."""
        self.token_offsets([])
        with _reading(self._index), np.load(self._index) as index:
            sentences = np.append(0, np.cumsum(index["lens"], dtype=np.int64))
            firsts = index["docs"] if "docs" in index else np.arange(len(sentences))
            if firsts.dtype.kind not in "iu" or (np.diff(firsts, prepend=0, append=self.documents) < 0).any():
                raise ValueError("its `docs` do not count its sentences")
        return sentences, sentences[firsts]


class MegatronCorpus(Corpus):
    """The index has a header, each sequence's length and first byte, and each document's first sequence."""

    _HEADER = struct.Struct("<9sQBQQ")
    _TYPES: ClassVar = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}

    def __init__(self, prefix: str) -> None:
        self.prefix, self.path, self._index = prefix, Path(f"{prefix}.bin"), Path(f"{prefix}.idx")
        with _reading(self._index, _AGAIN_IN_MEGATRON), open(self._index, "rb") as file:
            header = file.read(self._HEADER.size).ljust(self._HEADER.size)
            magic, version, code, count, borders = self._HEADER.unpack(header)
            if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in self._TYPES or not (count and borders):
                raise ValueError("it is not Megatron's memory-mapped index of tokens")
            dtype, at = np.dtype(self._TYPES[code]), self._HEADER.size
            lengths, self._bytes = MappedArray(file, "<i4", at, count), MappedArray(file, "<i8", at + 4 * count, count)
            self._firsts = MappedArray(file, "<i8", at + 12 * count, borders)
        self.documents, self._token_bytes = borders - 1, dtype.itemsize
        tokens = int(self._bytes[-1:][0]) // dtype.itemsize + int(lengths[-1:][0])
        with _reading(self.path, _AGAIN_IN_MEGATRON), open(self.path, "rb") as file:
            if (size := file.seek(0, 2)) != tokens * dtype.itemsize:
                raise ValueError(f"it has {size:,} bytes, and {self._index.name} counts {tokens * dtype.itemsize:,}")
            self.tokens = MappedArray(file, dtype, 0, tokens)

    def token_offsets(self, documents: Sequence[int]) -> list[int]:
        sequences = [int(self._firsts[document : document + 1][0]) for document in documents]
        starts = [self._bytes[sequence : sequence + 1] for sequence in sequences]
        return [int(start[0]) // self._token_bytes if len(start) else len(self.tokens) for start in starts]


def open_corpus(folder_or_prefix: str) -> Corpus:
    prefix = _find_prefix(folder_or_prefix)
    is_ours = any(Path(prefix + ending).is_file() for ending in _ENDINGS)
    return Corpus(prefix) if is_ours else MegatronCorpus(prefix)


class CorpusWriter:
    """Writes both files as the tokens come."""

    def __init__(self, prefix: Path, vocab_size: int) -> None:
        self._prefix = prefix
        self._dtype = np.dtype("<u2" if vocab_size < 65535 else "<i4")
        self._files = contextlib.ExitStack()
        self._ids = self._files.enter_context(open(f"{prefix}_ids.npy", "wb"))  # noqa: SIM115
        self._lengths = self._files.enter_context(tempfile.TemporaryFile(dir=prefix.parent))  # noqa: SIM115
        self.tokens = self.documents = self._ended = 0
        _write_header(self._ids, self._dtype, 0)

    def __enter__(self) -> CorpusWriter:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        with self._files:
            if failure is None:
                self._finish()

    def write(self, ids: Sequence[int]) -> None:
        if self.tokens + len(ids) - self._ended >= 2**31:  # Lengths are int32.
            self.end_document()
        self._ids.write(np.array(ids, self._dtype).tobytes())
        self.tokens += len(ids)

    def end_document(self) -> None:
        self._lengths.write(struct.pack("<i", self.tokens - self._ended))
        self._ended = self.tokens
        self.documents += 1

    def _finish(self) -> None:
        self._ids.seek(0)
        _write_header(self._ids, self._dtype, self.tokens)  # NumPy pads a header so that its length stays the same.
        self._lengths.seek(0)
        with zipfile.ZipFile(f"{self._prefix}_idx.npz", "w") as archive:
            with archive.open(zipfile.ZipInfo("lens.npy"), "w", force_zip64=True) as member:
                _write_header(member, np.dtype("<i4"), self.documents)
                shutil.copyfileobj(self._lengths, member)
            with archive.open(zipfile.ZipInfo("docs.npy"), "w", force_zip64=True) as member:
                _write_header(member, np.dtype("<i8"), self.documents + 1)
                for first in range(0, self.documents + 1, _CHUNK):
                    member.write(np.arange(first, min(first + _CHUNK, self.documents + 1), dtype="<i8").tobytes())


def corpus_tokenizer(input_dir: str | Sequence[str]) -> Tokenizer | None:
    """The tokenizer that `preprocess` left beside a corpus, or beside any of a blend's."""
    prefixes = map(_find_prefix, [input_dir] if isinstance(input_dir, str) else input_dir)
    found = [(prefix, tokenizer) for prefix in prefixes if (tokenizer := Tokenizer.find(f"{prefix}_tokenizer"))]
    for prefix, tokenizer in found[1:]:
        if not tokenizer.agrees_with(found[0][1]):
            raise DataError(
                f"{found[0][0]} and {prefix} were made with different tokenizers, so they cannot be blended. "
                f"Preprocess the second with --tokenizer {found[0][0]}_tokenizer"
            )
    return max((tokenizer for _, tokenizer in found), key=lambda tokenizer: tokenizer.vocab_size, default=None)


def _find_prefix(source: str) -> str:
    path = Path(source).expanduser()
    endings = (*_ENDINGS, *_MEGATRON_ENDINGS)
    name = next((str(path).removesuffix(ending) for ending in endings if path.name.endswith(ending)), str(path))
    for prefix in (name, str(path)):
        if any(Path(prefix + ending).is_file() for ending in endings):
            return prefix
    found = sorted({str(file)[: -len("_ids.npy")] for file in path.glob("*_ids.np[yz]") if file.name[0] != "."})
    found = found or sorted(str(file.with_suffix("")) for file in path.glob("*.idx") if file.name[0] != ".")
    if not found:
        state = "holds no PREFIX_ids.npy" if path.is_dir() else "is neither a folder nor the prefix of a PREFIX_ids.npy"
        raise DataError(
            f"input_dir {source} {state}. Make one with: ppfleetx preprocess TEXT --output PREFIX --tokenizer TOKENIZER"
        )
    if len(found) > 1:
        log.notice(
            f"{source} holds {len(found)} corpora, and only the first, {Path(found[0]).name}, is used. "
            "To blend them, list their prefixes as input_dir."
        )
    return found[0]


@contextlib.contextmanager
def _reading(path: Path, again: str = _AGAIN) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise DataError(f"{path} is missing. Copy it too, or {again}.") from None
    except (OSError, ValueError, KeyError, EOFError, OverflowError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(f"{path} cannot be read as a corpus: {error}. {again[0].upper()}{again[1:]}.") from None


def _map_file(path: Path) -> MappedArray:
    with open(path, "rb") as file:
        return _map_here(file)


def _map_member(path: Path) -> MappedArray:
    with zipfile.ZipFile(path) as archive:
        entry = archive.getinfo("ids.npy")
        if entry.compress_type == zipfile.ZIP_STORED:
            with open(path, "rb") as file:
                file.seek(entry.header_offset + 26)  # The lengths of the name and extra field that precede the data.
                file.seek(sum(struct.unpack("<2H", file.read(4))), 1)
                return _map_here(file)
        with archive.open(entry) as member, tempfile.TemporaryFile() as unpacked:
            shutil.copyfileobj(member, unpacked)
            unpacked.seek(0)
            return _map_here(unpacked)


def _map_here(file: IO[bytes]) -> MappedArray:
    dtype, length = _read_header(file)
    start = file.tell()
    if file.seek(0, 2) < start + length * dtype.itemsize:
        raise ValueError("the file is cut short")
    return MappedArray(file, dtype, start, length)


def _read_header(file: IO[bytes]) -> tuple[np.dtype, int]:
    read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read(file)
    if len(shape) != 1 or dtype.kind not in "iu":
        raise ValueError(f"it must hold one row of integers, but has shape {shape} of {dtype}")
    return dtype, shape[0]


def _write_header(file: IO[bytes], dtype: np.dtype, length: int) -> None:
    npy.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": (length,)})
