"""Reading text files and rows as documents, in pieces of bounded size, and tokenizing them into a corpus."""

from __future__ import annotations

import functools
import glob
import itertools
import json
import math
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from ppfleetx import log
from ppfleetx.data.formats import sources
from ppfleetx.data.formats.corpus import CorpusWriter
from ppfleetx.data.formats.jsonl import check_text, files_under
from ppfleetx.data.formats.rows import Rows, UnknownForm, blamed_on
from ppfleetx.data.text.tokenizer import Tokenizer
from ppfleetx.errors import DataError, RunError
from ppfleetx.fileio import Advance, read_blocks, read_lines, staged_files

PIECE_CHARACTERS = 2**15
_CONTEXT = 128
_CUTS_TRIED = 16
# Only the start counts, so that a broken first row or an array is reported, and not tokenized as text.
_JSON_START = re.compile(r'\s*(\[\s*\{\s*|\{ *)"')
# Only the ends of short, whole runs: inside a long run, the tokens depend on more text than is compared.
_BREAK = re.compile(r"(?<=\S)\s{1,16}(?=\S)|(?<=\w)[^\w\s](?=\w)")

Piece = tuple[str, bool]
"""Text, and whether it ends its document."""
Encode = Callable[[str], list[int]]


@dataclass
class Documents:
    files: Sequence[Path]
    format: str = "auto"
    json_key: str = "text"
    unit: str = "file"
    """What a document is in a text file: the file, a paragraph or a line."""
    empty: int = 0
    """How many were left out in the last pass because they had no text."""

    def pieces(self, encode: Encode | None = None, advance: Advance | None = None) -> Iterator[Piece]:
        """With `encode`, a long document is cut only where that does not change its tokens."""
        self.empty = 0
        for path in self.files:
            for blocks in self._documents(path, advance):
                pieces = _cut(blocks, encode)
                first = next(pieces)
                if first[1] and not first[0].strip():
                    self.empty += 1
                else:
                    yield first
                    yield from pieces

    def _documents(self, path: Path, advance: Advance | None) -> Iterator[Iterable[str]]:
        if self.format == "jsonl" or (self.format == "auto" and self._has_rows(path)):
            try:
                for place, _, row in Rows(path, [(self.json_key,)], keeps_empty=True).read(advance):
                    with blamed_on(place):
                        text = check_text(row[self.json_key], self.json_key)
                    yield [text]
            except UnknownForm as error:
                raise DataError(
                    f"{error.found}, but no {json.dumps(self.json_key)}. Name one with --json-key."
                ) from None
        elif self.unit == "file":
            yield read_blocks(path, advance)
        elif self.unit == "line":
            yield from ([line] for _, line in read_lines(path, advance) if line.strip())
        else:
            lines = (line for _, line in read_lines(path, advance))
            for has_text, paragraph in itertools.groupby(lines, lambda line: bool(line.strip())):
                if has_text:
                    yield (line if number == 0 else f"\n{line}" for number, line in enumerate(paragraph))

    def _has_rows(self, path: Path) -> bool:
        if sources.data_suffix(path.name) in sources.SUFFIXES:
            return True
        if not path.is_file():
            raise DataError(
                f"{path} can be read only once, so its format cannot be looked up. Add --format text or --format jsonl."
            )
        return bool(_JSON_START.match(next(read_blocks(path), "")))


def find_files(inputs: Sequence[str], output: Path, subset: str | None = None, split: str | None = None) -> list[Path]:
    """The files that the inputs name or hold, apart from hidden ones, a folder's README, and the output."""
    ours = tuple(f"{output.resolve()}_{ending}" for ending in ("ids.npy", "idx.npz", "tokenizer/"))
    files = []
    for name in inputs:
        path = Path(name).expanduser()
        if subset or split or sources.is_hub_name(name):
            found = list(map(Path, sources.find_data_files([name], subset, split, "Train")))
        elif path.is_dir():
            names = list(files_under(path))
            if about := [one for one in names if sources.is_about_the_data(one, path)]:
                log.logger.info("Leaving out %s in %s. Name such a file to include it.", ", ".join(about[:5]), name)
            found = [path / one for one in names if one not in about]
        elif path.exists():
            files.append(path)
            continue
        elif glob.has_magic(name):
            found = list(map(Path, sources.matching_files(name)))
        else:
            raise DataError(f"{name} does not exist.")
        if not (found := [file for file in found if not str(file.resolve()).startswith(ours)]):
            raise DataError(f"The folder {name} holds no files.")
        files += found
    return files


def _cut(blocks: Iterable[str], encode: Encode | None) -> Iterator[Piece]:
    text = ""
    for block in blocks:
        text, start = text + block, 0
        while len(text) - start > 2 * PIECE_CHARACTERS:
            stop, resume = _find_cut(text, start + PIECE_CHARACTERS, encode)
            yield text[start:stop], False
            start = resume
        text = text[start:]
    yield text, True


def _find_cut(text: str, near: int, encode: Encode | None) -> tuple[int, int]:
    """Where one piece stops and the next resumes. They differ if the tokenizer puts a space before every text."""
    cuts = []
    for match in itertools.islice(_BREAK.finditer(text, near, near + PIECE_CHARACTERS // 2), _CUTS_TRIED):
        start, end = match.span()
        cuts += [(start, start), (end, end), *([(start, end)] if match[0] == " " else [])]
    for stop, resume in cuts:
        left, right = stop - _CONTEXT, resume + _CONTEXT
        if not encode or encode(text[left:stop]) + encode(text[resume:right]) == encode(text[left:right]):
            return stop, resume
    return cuts[0] if cuts else (near, near)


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
        with staged_files(prefix.parent, f".{prefix.name}.partial-") as staging:
            with CorpusWriter(Path(staging, prefix.name), tokenizer.vocab_size) as writer:
                _tokenize(documents, tokenizer, writer, threads, advance)
            if not writer.tokens:
                names = f"{documents.files[0]} is" if len(documents.files) == 1 else "All the files are"
                raise DataError(f"{names} empty: there is no text to tokenize.")
            Path(staging, f"{prefix.name}_tokenizer").mkdir()
            for name, content in tokenizer.files().items():
                Path(staging, f"{prefix.name}_tokenizer", name).write_bytes(content)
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
        writer.write((tokenizer.opened(ids) if begins else ids) + (ending if ends and ids[-1:] != ending else []))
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
