"""Texts, or pairs of texts, each with a class or a score."""

from __future__ import annotations

import contextlib
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ppfleetx import log
from ppfleetx.data.datasets.collate import pure
from ppfleetx.data.datasets.padded import IDS, Sample, TokenRows, load_tokenizer, pad_rows
from ppfleetx.data.formats.jsonl import PathLike, describe
from ppfleetx.data.formats.rows import Row, Rows, Source
from ppfleetx.data.text.tokenizer import Tokenizer
from ppfleetx.errors import ConfigError, DataError, suggestion
from ppfleetx.fileio import read_lines

_FORMS = (
    ("text", "text_pair"),
    *(("text_a", "text_b"), ("sentence1", "sentence2"), ("premise", "hypothesis")),
    *(("question1", "question2"), ("question", "sentence"), ("#1 String", "#2 String")),
    *(("text",), ("text_a",), ("sentence",), IDS),
)
_LABELS = ("label", "labels", "gold_label", "is_duplicate", "Quality", "score")
_NO_CONSENSUS = "-"
_TRUTH = {"false": 0.0, "true": 1.0}
"""Unless a class has that name."""
_MODEL_INPUT = re.compile(r"(?i)(text|sentence|question)[ _-]?([12ab]|pair)|premise|hypothesis|input_ids")

Label = str | float | tuple[Any, ...]


class TextClassificationDataset:
    """Rows of `{"text", "label"}`, `{"text", "text_pair", "label"}` or `{"input_ids", "label"}`, or GLUE's columns.

    A label is a class's number or name, a score, or a list. The module calls `number_labels` to say which it needs.
    """

    classes: Sequence[str] | None = None

    def __init__(
        self,
        path: Source,
        max_seq_len: int = 512,
        tokenizer: Tokenizer | PathLike | None = None,
        mode: str = "Train",
        **reading: Any,
    ) -> None:
        self.tokenizer = load_tokenizer(tokenizer)
        self._rows = TokenRows(self.tokenizer, max_seq_len)
        rows = Rows(path, _FORMS, [*_LABELS, *TokenRows.PADDING], mode=mode, **reading)
        self._distinct: dict[Label | None, tuple[int, str]] = {}
        """Each label's number here, and the first row that has it."""
        kept = self._rows.adding(_noticing_gaps(_agreed(rows, rows.name), rows.name), rows.name)
        which, field = [], None
        for row in kept:  # One field for all rows, or a blank label would give way to a column such as `score`.
            field = field or next((name for name in _LABELS if name in row.fields), None)
            which.append(self._distinct.setdefault(_label_of(row, field), (len(self._distinct), row.place))[0])
            if field and any(name in row.fields for name in _LABELS[: _LABELS.index(field)]):
                raise DataError(f"{row.place}: the rows above have no label, only {field}. Give each row its label.")
        self._which = np.array(which, np.int64)
        # Published test sets have -1 in place of every label.
        self._is_labelled = not (mode == "Test" and self._distinct.keys() <= {None, -1.0})
        if self._is_labelled and None in self._distinct:
            raise DataError(
                f"{self._distinct[None][1]}: the row has no label. Give it one, or if the column has another name, "
                "set the dataset's `columns: {label: NAME}`."
            )
        self._values: np.ndarray | None = None
        with contextlib.suppress(DataError):  # Until a module says more, for a script that reads it by itself.
            self.number_labels(self.classes or [], 2**31, "single_label_classification")

    def __len__(self) -> int:
        return len(self._rows)

    @pure
    def __getitem__(self, index: int) -> Sample:
        index = range(len(self))[index]
        return self._rows[index] | ({} if self._values is None else {"labels": self._values[self._which[index]]})

    @pure
    def collate_fn(self, samples: Sequence[Sample]) -> dict[str, np.ndarray]:
        return pad_rows(samples, TokenRows.PADDING)

    def check_fits(self, vocab_size: int, max_positions: int | None) -> None:
        self._rows.check_fits(vocab_size, max_positions)

    def number_labels(self, names: Sequence[str], outputs: int, problem_type: str) -> None:
        """Turn the labels into what a model with these classes and so many outputs is trained on."""
        if not self._is_labelled:
            return
        numbers = {_as_label(name): index for index, name in enumerate(names)}
        values = []
        for label, (_, place) in self._distinct.items():
            try:
                values.append(_numbered(label, numbers, outputs, problem_type))
            except DataError as error:
                raise DataError(f"{place}: {error}") from None
        self._values = np.array(values, np.int64 if problem_type.startswith("single") else np.float32)


def _agreed(rows: Iterable[Row], name: str) -> Iterator[Row]:
    """MNLI and SNLI mark the rows on whose label their annotators disagreed."""
    skipped = 0
    for row in rows:
        if row.fields.get("gold_label") == _NO_CONSENSUS:
            skipped += 1
        else:
            yield row
    if skipped:
        log.notice(f"{name}: {skipped:,} rows have the gold_label {_NO_CONSENSUS}, and are left out.")


def _noticing_gaps(rows: Iterable[Row], name: str) -> Iterator[Row]:
    """A model that sees half of each pair still trains, and only its score would show it."""
    counts: Counter[str] = Counter()
    first: dict[str, str] = {}
    for row in rows:
        gaps = [f'an empty "{field}"' for field in row.form if row.fields[field] == ""]
        if len(row.form) == 1 and row.form != IDS:
            unread = (field for field, value in row.fields.items() if value and field not in row.form)
            gaps += [
                f'"{field}", which is not read beside "{row.form[0]}" unless `columns` names it'
                for field in unread
                if _MODEL_INPUT.fullmatch(str(field))
            ]
        for gap in gaps:
            counts[gap] += 1
            first.setdefault(gap, row.place)
        yield row
    for gap, count in counts.items():
        log.notice(f"{name}: {count:,} rows have {gap}. The first is {first[gap]}.")


def _label_of(row: Row, field: str | None) -> Label | None:
    value = row.fields.get(field) if field else None
    parts = value if isinstance(value, list) else [] if value is None else [value]
    if not all(isinstance(part, str) or (isinstance(part, int | float) and math.isfinite(part)) for part in parts):
        raise DataError(f"{row.place}: a label is a number, a name or a list of those, not {describe(value)}.")
    return None if value is None else tuple(map(_as_label, value)) if isinstance(value, list) else _as_label(value)


def _as_label(value: Any) -> str | float:
    """A table's cells are text, so the text of a number is that number. Names are compared without their case."""
    with contextlib.suppress(ValueError):
        if not isinstance(value, bool) and math.isfinite(number := float(value)):
            return number
    return str(value).strip().casefold()


def _numbered(label: Any, numbers: dict[str | float, int], outputs: int, problem_type: str) -> Any:
    given = label if isinstance(label, tuple) else (label,)
    parts: tuple[Any, ...] = tuple(part if part in numbers else _TRUTH.get(part, part) for part in given)
    if problem_type.startswith("single") and len(parts) == 1:
        return _class_of(parts[0], numbers, outputs)
    if problem_type.startswith("multi") and all(isinstance(part, str) for part in parts):
        present = {_class_of(part, numbers, outputs) for part in parts}
        return [index in present for index in range(outputs)]
    is_vector = len(parts) == outputs and all(isinstance(part, float) for part in parts)
    if is_vector and (
        problem_type == "regression" or (problem_type.startswith("multi") and 0 <= min(parts) <= max(parts) <= 1)
    ):
        return parts
    wanted = {
        "regression": "a number" if outputs == 1 else f"a list of {outputs} numbers",
        "multi_label_classification": f"a list of names, or of {outputs} numbers from 0 to 1",
    }.get(problem_type, "one class")
    raise DataError(
        f"the label is {describe(list(parts) if isinstance(label, tuple) else label)}, but {problem_type} takes "
        f"{wanted}. Check Model.num_classes and Model.problem_type."
    )


def _class_of(label: str | float, numbers: dict[str | float, int], count: int) -> int:
    # Where a class is named by a number, as in 1, 2 and "3+", a label is always a name.
    if isinstance(label, str) or any(isinstance(name, float) for name in numbers):
        if label not in numbers:
            hint = suggestion(label, map(str, numbers)) if numbers else "List the classes' names as Model.classes."
            raise DataError(f"the model has no class {describe(label)}. {hint}")
        return numbers[label]
    if not (label.is_integer() and 0 <= label < count):
        raise DataError(
            f"the label is {label:g}, but the model's classes are 0 to {count - 1}. Fix it, or set "
            "Model.num_classes, which is 1 for regression."
        )
    return int(label)


class _Task(NamedTuple):
    classes: Sequence[str] | None = None
    files: dict[str, str] = {}  # noqa: RUF012
    """By split, where the corpus's own release has it."""


_ENTAILS = ("entailment", "not_entailment")
_TASKS = {
    "CoLA": _Task(
        files={"train": "raw/in_domain_train.tsv", "dev": "raw/in_domain_dev.tsv", "test": "raw/out_of_domain_dev.tsv"}
    ),
    "MRPC": _Task(files={split: f"msr_paraphrase_{split}.txt" for split in ("train", "test")}),
    "MNLI": _Task(
        ("entailment", "neutral", "contradiction"),
        {split: f"multinli_1.0_{split}.txt" for split in ("train", "dev_matched", "dev_mismatched")},
    ),
    "QNLI": _Task(_ENTAILS),
    "RTE": _Task(_ENTAILS),
    **dict.fromkeys(["SST2", "QQP", "STSB", "WNLI"], _Task()),
}


class GlueDataset(TextClassificationDataset):
    """One split of a GLUE task, in the folder of GLUE's release or of the corpus's own."""

    def __init__(
        self,
        task: str,
        root: PathLike,
        split: str | None = None,
        max_seq_len: int = 128,
        tokenizer: Tokenizer | PathLike | None = None,
        mode: str = "Train",
    ) -> None:
        if task not in _TASKS:
            raise ConfigError(f"GLUE has no task {task}. {suggestion(task, _TASKS)}")
        self.classes = _TASKS[task].classes
        split = split or {"Train": "train", "Eval": "dev", "Test": "test"}[mode] + "_matched" * (
            task == "MNLI" and mode != "Train"
        )
        # GLUE's folder of MRPC has both releases. The corpus's own training file includes the rows of dev.tsv, and
        # only its own test file has labels.
        names = [f"{split}.tsv", *filter(None, [_TASKS[task].files.get(split)])][:: -1 if split == "test" else 1]
        file = next((path for name in names if (path := Path(root).expanduser() / name).is_file()), None)
        if file is None:
            raise DataError(
                f"{root} holds no {' or '.join(names)}. Nothing is downloaded: unpack {task} there, or set the "
                "dataset's root."
            )
        has_header = task != "CoLA" or next(read_lines(file), (0, ""))[1].startswith("index\t")
        header = None if has_header else ["source", "label", "judgement", "sentence"]
        super().__init__(file, max_seq_len, tokenizer, mode, header=header, quoted=False)
