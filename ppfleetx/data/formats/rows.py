"""The one reader under every dataset of rows: any source and format, with the user's columns under our names."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

from ppfleetx.data.formats import tables
from ppfleetx.data.formats.jsonl import PathLike, as_paths, describe, read_rows
from ppfleetx.data.formats.sources import ARROW, DELIMITED, data_suffix, find_data_files
from ppfleetx.errors import ConfigError, DataError, nearest, suggestion
from ppfleetx.fileio import Advance, read_blocks

Source = PathLike | Iterable[PathLike] | Iterable[Mapping[str, Any]]
"""Files, folders, globs or hub names; or the rows themselves, as a list, a `datasets` object or a data frame."""
Form = tuple[str, ...]
"""The fields that one kind of row must have."""

_JSON_OBJECT = re.compile(r'\s*\{\s*"')
_CHAT_AS_TEXT = re.compile(r'\[\s*\{\s*"(role|content|from|value)"')
_CHAT_AS_REPR = re.compile(r"\[\{'(role|content|from|value)': ")
_HOLDS_JSON = re.compile(r"messages|conversations?|history|tools|follow_ups|chat_template_kwargs|.*(_ids|_mask|labels)")


class Row(NamedTuple):
    place: str
    """Its file, and its line or number. Begin a message with it."""
    form: Form
    """The first of the dataset's forms that it has."""
    fields: dict[str, Any]
    """All of them. One of ours that is null, or an empty cell outside `form`, is absent. A CSV's cells are text."""


class UnknownForm(DataError):
    found = ""
    """The row's place and its fields, for a command that has other advice than `columns`."""


class Rows:
    """Iterates over a source's rows, a few at a time. A row with none of `forms` is an error.

    `optional` names the dataset's other fields. With `keeps_empty`, a row whose form is all null or empty cells has ""
    in them. The other keyword arguments are the keys of `config.schema.data.RowsKeys`, which a dataset passes on.
    """

    def __init__(
        self,
        path: Source,
        forms: Sequence[Form],
        optional: Sequence[str] = (),
        *,
        columns: Mapping[str, str] | None = None,
        header: Sequence[str] | None = None,
        quoted: bool | None = None,
        subset: str | None = None,
        split: str | None = None,
        held_out: float = 0.0,
        mode: str = "Train",
        keeps_empty: bool = False,
    ) -> None:
        self._keeps_empty = keeps_empty
        self._columns = dict(columns or {})
        self._known = list(dict.fromkeys(itertools.chain(*forms, optional)))
        self._folded = {tables.fold(name): name for name in self._known}
        for name in self._columns:
            if name not in self._known:
                raise ConfigError(
                    f"columns maps a field of ours to one of the file's, and {name} is none of ours. "
                    f"{suggestion(name, self._known)}"
                )
        if not 0 <= held_out < 1:
            raise ConfigError(f"held_out is a share of the rows, from 0 to below 1, not {held_out}.")
        # The form that the user has mapped wins over one that the file has by chance.
        self._forms = sorted(forms, key=lambda form: -len(self._columns.keys() & set(form)))
        self._header, self._quoted, self._held_out, self._training = header, quoted, held_out, mode == "Train"

        self._given: Any = None
        self.files: list[str] = []
        """Empty for rows from Python."""
        if isinstance(path, Iterator):
            path = list(path)
        if _names_files(path):
            paths = as_paths(path)  # type: ignore[arg-type]
            self.files = find_data_files(paths, subset, split, "Train" if held_out else mode)
            self.name = paths[0] if len(paths) == 1 else f"{paths[0]} and {len(paths) - 1} more"
        elif subset or split or isinstance(path, Mapping):
            raise DataError('Give the rows of one split, such as dataset["train"], with no `split` or `subset`.')
        else:
            self._given, self.name = path, "The data"
        if (header or quoted is not None) and not any(map(self._is_delimited, self.files)):
            raise ConfigError(f"header and quoted are for .csv and .tsv files, and {self.name} has none. Remove them.")

    @property
    def settings(self) -> str:
        """All that decides which rows the files give."""
        side = self._held_out and self._training
        return repr((self._forms, self._known, self._columns, self._header, self._quoted, self._held_out, side))

    def __iter__(self) -> Iterator[Row]:
        return self.read()

    def read(self, advance: Advance | None = None) -> Iterator[Row]:
        unseen = set(self._columns.values())
        held = _held_out_numbers(self._held_out)
        next_held, total, kept, found = next(held, -1), 0, 0, []
        for place, fields, is_table in self._read_all(advance):
            if is_held := total == next_held:
                next_held = next(held)
            total += 1
            if unseen:
                found = list(fields)
                unseen -= {name for name in unseen if _spelt(name, fields) is not None}
            if not self._held_out or is_held != self._training:
                kept += 1
                yield self._recognise(place, fields, is_table)
        if not total:
            raise DataError(f"{self.name} is empty: it has no rows.")
        for name in sorted(unseen):
            raise DataError(f'columns names "{name}", which no row of {self.name} has. {suggestion(name, found)}')
        if not kept:
            use = "to train on" if self._training else "to evaluate"
            raise DataError(f"{self.name}: held_out {self._held_out} of {total} rows leaves none {use}. Change it.")

    def _read_all(self, advance: Advance | None) -> Iterator[tuple[str, dict[str, Any], bool]]:
        if self._given is not None:
            yield from ((f"row {number}", row, False) for number, row in enumerate(_given_rows(self._given), 1))
        for file in self.files:
            suffix, empty = data_suffix(file), True
            is_table = self._is_delimited(file) and not _holds_json(file)
            if is_table:
                wanted = [*self._known, *self._columns.values()]
                rows = tables.read_delimited(file, wanted, self._header, self._quoted, advance)
            else:
                rows = enumerate(tables.read_arrow(file, advance), 1) if suffix in ARROW else read_rows(file, advance)
            for number, row in rows:
                empty = False
                yield f"{file}, {'row' if suffix in ARROW else 'line'} {number}", row, is_table
            if empty:
                raise DataError(f"{file} is empty: it has no rows.")

    def _is_delimited(self, file: str) -> bool:
        """Corpora such as MRPC name their tables .txt. `quoted` says that such a file is one."""
        return data_suffix(file) in DELIMITED or (data_suffix(file) == ".txt" and self._quoted is not None)

    def _recognise(self, place: str, given: dict[str, Any], is_table: bool) -> Row:
        fields = self._renamed(given, fold=False)
        if is_table or self._form_of(fields) is None:
            fields = self._renamed(given, fold=True)
        # A spreadsheet cannot tell an empty text from none. It is text only if the row would have no form without.
        blank = {name: fields.pop(name) for name in self._known if is_table and fields.get(name) == ""}
        form = self._form_of(fields) or self._form_of(fields | blank, needs_one_of=fields)
        if form is None and self._keeps_empty:
            form = self._form_of(fields | blank | given)
        if form is None:
            raise self._unknown_form(place, given, fields)
        for name in self._known:
            if isinstance(value := fields.get(name), str):
                if is_table and _CHAT_AS_REPR.match(value):
                    raise DataError(
                        f'{place}: "{name}" holds messages as Python prints them, which is what to_csv writes. '
                        "Save the rows with to_json or to_parquet, or put JSON into that column."
                    )
                if _HOLDS_JSON.fullmatch(name):
                    fields[name] = _from_json_text(value)
                elif is_table and _CHAT_AS_TEXT.match(value) and _is_chat(parsed := _from_json_text(value)):
                    fields[name] = parsed
        return Row(place, form, fields | {name: "" for name in form if name not in fields})

    def _renamed(self, given: dict[str, Any], fold: bool) -> dict[str, Any]:
        fields = dict(given)
        for spelt in given if fold else ():
            name = self._folded.get(tables.fold(str(spelt)))
            if name is not None and name not in fields:
                fields[name] = fields.pop(spelt)
        if not self._columns and None not in fields.values():
            return fields
        for theirs in self._columns.values():
            if (ours := _spelt(theirs, self._known)) is not None:
                fields.pop(ours, None)
        fields |= {ours: given.get(_spelt(theirs, given) or theirs) for ours, theirs in self._columns.items()}
        return {name: value for name, value in fields.items() if value is not None or name not in self._known}

    def _form_of(self, fields: Mapping[str, Any], needs_one_of: Mapping[str, Any] | None = None) -> Form | None:
        forms = (form for form in self._forms if all(name in fields for name in form))
        return next((form for form in forms if needs_one_of is None or needs_one_of.keys() & set(form)), None)

    def _unknown_form(self, place: str, given: Mapping[str, Any], fields: Mapping[str, Any]) -> UnknownForm:
        filled = [str(name) for name, value in given.items() if value is not None and value != ""]
        found = ", ".join(json.dumps(name, ensure_ascii=False) for name in filled[:20])
        needed = " or ".join("{" + ", ".join(map(json.dumps, form)) + "}" for form in self._forms)
        spare = [name for name in filled if name not in self._known and name not in self._columns.values()]
        texts = [name for name in spare if isinstance(given.get(name), str) and not re.search(r"(?i)(\b|_)id$", name)]

        def guess(form: Form) -> tuple[tuple[int, ...], dict[str, str]]:
            """The form that is nearest has the most fields that are there or misspelt, then the most texts."""
            missing = [name for name in form if name not in fields]
            near = {name: match for name in missing if (match := nearest(name, spare, cutoff=0.75))}
            others = [name for name in texts if name not in near.values()]
            unmatched = [name for name in missing if name not in near]
            are_texts = not any(map(_HOLDS_JSON.fullmatch, form))
            rank = (len(form) - len(unmatched), are_texts, -abs(len(others) - len(unmatched)))
            return rank, near | dict(zip(unmatched, itertools.chain(others, itertools.repeat("FIELD")), strict=False))

        columns = self._columns | max(map(guess, self._forms), key=lambda guessed: guessed[0])[1]
        line = ", ".join(f"{ours}: {_as_yaml(theirs)}" for ours, theirs in columns.items())
        start = f"{place}: the row has {f'the fields {found}' if found else 'no values'}"
        if empty := [name for name in self._known if given.get(self._columns.get(name, name), 0) in (None, "")]:
            start += f" and an empty {json.dumps(empty[0])}"
        error = UnknownForm(
            f"{start}, but needs {needed}. "
            f"Fix it, or say which of its fields is which in the dataset's section, such as `columns: {{{line}}}`."
        )
        error.found = start
        return error


@contextlib.contextmanager
def blamed_on(place: str) -> Iterator[None]:
    """Puts a row's place before the message of a `DataError`."""
    try:
        yield
    except DataError as error:
        raise DataError(f"{place}: {error}") from None


def _names_files(path: Any) -> bool:
    if isinstance(path, list | tuple):
        return all(isinstance(one, str | os.PathLike) for one in path)
    return isinstance(path, str | os.PathLike)


def _given_rows(source: Any) -> Iterator[dict[str, Any]]:
    if hasattr(source, "with_format") or hasattr(source, "__arrow_c_stream__"):
        yield from tables.read_frame(source)
        return
    for number, row in enumerate(source, 1):
        if not isinstance(row, Mapping):
            raise DataError(f"row {number}: a row must be a dict, not {describe(row)}.")
        yield {name: value.tolist() if hasattr(value, "tolist") else value for name, value in row.items()}


def _holds_json(file: str) -> bool:
    return Path(file).expanduser().is_file() and bool(_JSON_OBJECT.match(next(read_blocks(file), "")))


def _spelt(name: str, names: Iterable[Any]) -> str | None:
    """`name` as it is written among `names`."""
    if name in names:
        return name
    folded = tables.fold(name)
    return next((other for other in names if isinstance(other, str) and tables.fold(other) == folded), None)


def _from_json_text(text: str) -> Any:
    """Text that is no JSON list or object stays as it is, for the field's own check to name."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), list | dict):
            return value
    return text


def _is_chat(value: Any) -> bool:
    if not isinstance(value, list) or not all(isinstance(turn, dict) for turn in value):
        return False
    return any(turn.keys() >= {"role", "content"} or turn.keys() >= {"from", "value"} for turn in value)


def _as_yaml(name: str) -> str:
    return name if name.isidentifier() else json.dumps(name, ensure_ascii=False)


def _held_out_numbers(share: float) -> Iterator[int]:
    """One row at random from each run of 1 / `share`. Sorted data is covered evenly, and new rows move no old one."""
    if not share:
        return
    step = 1 / Fraction(str(share))
    for run in itertools.count():
        start, stop = math.ceil(run * step), math.ceil((run + 1) * step)
        yield start + int.from_bytes(hashlib.sha256(b"%d" % run).digest()[:8], "little") % (stop - start)
