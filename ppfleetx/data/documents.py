"""Reading text and JSON Lines files as documents, in pieces of bounded size."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ppfleetx.data.folders import files_under
from ppfleetx.data.rows import check_text, describe, read_rows
from ppfleetx.errors import DataError
from ppfleetx.textfile import Advance, read_blocks, read_lines

PIECE_CHARACTERS = 2**15
_CONTEXT = 128
_CUTS_TRIED = 16
_JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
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
        if self.format == "jsonl" or (self.format == "auto" and self._is_json_lines(path)):
            for line, row in read_rows(path, advance):
                try:
                    if self.json_key not in row:
                        fields = describe(list(row))
                        raise DataError(f'the row has no "{self.json_key}", only {fields}. Name one with --json-key.')
                    yield [check_text(row[self.json_key], self.json_key)]
                except DataError as error:
                    raise DataError(f"{path}, line {line}: {error}") from None
        elif self.unit == "file":
            yield read_blocks(path, advance)
        elif self.unit == "line":
            yield from ([line] for _, line in read_lines(path, advance) if line.strip())
        else:
            lines = (line for _, line in read_lines(path, advance))
            for has_text, paragraph in itertools.groupby(lines, lambda line: bool(line.strip())):
                if has_text:
                    yield (line if number == 0 else f"\n{line}" for number, line in enumerate(paragraph))

    def _is_json_lines(self, path: Path) -> bool:
        if path.name.lower().removesuffix(".gz").endswith(_JSON_SUFFIXES):
            return True
        if not path.is_file():
            raise DataError(
                f"{path} can be read only once, so its format cannot be looked up. Add --format text or --format jsonl."
            )
        return bool(_JSON_START.match(next(read_blocks(path), "")))


def find_files(inputs: Sequence[str], output: Path) -> list[Path]:
    """The named files, and those under the named folders by name, apart from hidden ones and the output."""
    ours = tuple(f"{output.resolve()}_{ending}" for ending in ("ids.npy", "idx.npz", "tokenizer/"))
    files = []
    for name in inputs:
        path = Path(name).expanduser()
        if not path.exists():
            raise DataError(f"{name} does not exist.")
        if not path.is_dir():
            files.append(path)
            continue
        found = [file for file in map(path.joinpath, files_under(path)) if not str(file.resolve()).startswith(ours)]
        if not found:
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
