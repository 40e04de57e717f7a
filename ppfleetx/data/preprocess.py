"""Tokenizing documents into a corpus."""

from __future__ import annotations

import functools
import math
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from ppfleetx import log
from ppfleetx.data.corpus import CorpusWriter
from ppfleetx.data.documents import Documents, Piece
from ppfleetx.data.tokenizer import Tokenizer
from ppfleetx.errors import DataError, RunError
from ppfleetx.textfile import Advance

_TRAINING_BYTES = 64 * 2**20
_GZIP_RATIO = 3
_CHARACTERS_PER_THREAD = 2**18
_CHARACTERS_PER_PIECE = 64
"""What a piece's bookkeeping weighs, so that a batch of tiny documents is bounded too."""


@dataclass(frozen=True)
class Counts:
    documents: int
    tokens: int


def train_tokenizer(documents: Documents, vocab_size: int, advance: Advance | None = None) -> Tokenizer:
    """A BPE from an even sample of about 64 MB, so that memory does not grow with the corpus."""
    for path in documents.files:
        if not path.is_file():
            raise DataError(f"Training a tokenizer reads the text twice, but {path} is not a regular file.")
    size = sum(path.stat().st_size * (_GZIP_RATIO if path.suffix == ".gz" else 1) for path in documents.files)
    stride = math.ceil(size / _TRAINING_BYTES) or 1
    texts = (text for number, (text, _) in enumerate(documents.pieces(advance=advance)) if number % stride == 0)
    tokenizer = Tokenizer.train(texts, vocab_size)
    if tokenizer.vocab_size < vocab_size and tokenizer.vocab_size > 257:
        log.notice(f"The text has enough for only {tokenizer.vocab_size} of the {vocab_size} tokens asked for.")
    return tokenizer


def check_output(prefix: Path) -> None:
    """Fail before the work, not after it."""
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=prefix.parent).close()
    except OSError as error:
        raise DataError(f"--output cannot be written in {prefix.parent}: {error.strerror}.") from None
    for ending, is_folder in (("ids.npy", False), ("idx.npz", False), ("tokenizer", True)):
        if (target := Path(f"{prefix}_{ending}")).exists() and target.is_dir() != is_folder:
            raise DataError(f"{target} is in the way. Move it, or choose another --output.")


def write_corpus(
    documents: Documents, tokenizer: Tokenizer, prefix: Path, threads: int = 1, advance: Advance | None = None
) -> Counts:
    """Write `PREFIX_ids.npy`, `PREFIX_idx.npz` and `PREFIX_tokenizer/`. Older ones are replaced only on success."""
    if tokenizer.eos_id is None:
        log.notice("The tokenizer has no end-of-text token, so nothing marks where a document ends.")
    try:
        with tempfile.TemporaryDirectory(prefix=f".{prefix.name}.partial-", dir=prefix.parent) as staging:
            with CorpusWriter(Path(staging, prefix.name), tokenizer.vocab_size) as writer:
                _tokenize(documents, tokenizer, writer, threads, advance)
            if not writer.tokens:
                names = f"{documents.files[0]} is" if len(documents.files) == 1 else "All the files are"
                raise DataError(f"{names} empty: there is no text to tokenize.")
            Path(staging, f"{prefix.name}_tokenizer").mkdir()
            for name, content in tokenizer.files().items():
                Path(staging, f"{prefix.name}_tokenizer", name).write_bytes(content)
            _publish(Path(staging), prefix.parent)
    except OSError as error:
        raise RunError(f"The corpus could not be written in {prefix.parent}: {error.strerror}.") from error
    if documents.empty:
        log.notice(f"Left out {documents.empty:,} of {documents.empty + writer.documents:,} documents, as empty.")
    return Counts(writer.documents, writer.tokens)


def _tokenize(
    documents: Documents, tokenizer: Tokenizer, writer: CorpusWriter, threads: int, advance: Advance | None
) -> None:
    pieces = documents.pieces(functools.partial(tokenizer.encode, special_tokens=False), advance)
    ending = [] if tokenizer.eos_id is None else [tokenizer.eos_id]
    begins = True
    for ids, ends in _encode(pieces, tokenizer, threads):
        writer.write((tokenizer.opening_ids if begins else []) + ids + (ending if ends and ids[-1:] != ending else []))
        if ends:
            writer.end_document()
        begins = ends


def _encode(pieces: Iterator[Piece], tokenizer: Tokenizer, threads: int) -> Iterator[tuple[list[int], bool]]:
    """The library spreads a batch over its threads, while this one writes the batch before and reads the next."""

    def encode(batch: list[Piece]) -> Iterator[tuple[list[int], bool]]:
        encodings = tokenizer.backend.encode_batch_fast([text for text, _ in batch], add_special_tokens=False)
        return ((encoding.ids, ends) for encoding, (_, ends) in zip(encodings, batch, strict=True))

    with ThreadPoolExecutor(1) as pool:
        running = None
        for batch in _batches(pieces, threads * _CHARACTERS_PER_THREAD):
            before, running = running, pool.submit(encode, batch)
            if before:
                yield from before.result()
        if running:
            yield from running.result()


def _batches(pieces: Iterator[Piece], characters: int) -> Iterator[list[Piece]]:
    batch, held = [], 0
    for piece in pieces:
        batch.append(piece)
        held += len(piece[0]) + _CHARACTERS_PER_PIECE
        if held >= characters:
            yield batch
            batch, held = [], 0
    if batch:
        yield batch


def _publish(staging: Path, folder: Path) -> None:
    files = sorted(path for path in staging.rglob("*") if path.is_file())
    for path in files:
        with open(path, "rb") as file:
            os.fsync(file.fileno())
    for path in files:
        target = folder / path.relative_to(staging)
        target.parent.mkdir(exist_ok=True)
        path.replace(target)
