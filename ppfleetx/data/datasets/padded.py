"""Rows of tokens for a model that takes a padding mask: tokenizing, keeping and padding them."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tokenizers

from ppfleetx import log
from ppfleetx.data.datasets.collate import pure
from ppfleetx.data.formats.jsonl import PathLike, describe
from ppfleetx.data.formats.rows import Row
from ppfleetx.data.text.encoding import IGNORED
from ppfleetx.data.text.tokenizer import Tokenizer
from ppfleetx.errors import ConfigError, DataError

Sample = dict[str, Any]
IDS = ("input_ids",)
_ROWS_AT_ONCE = 1024


@pure
def pad_rows(samples: Sequence[Sample], lengthwise: Mapping[str, int]) -> dict[str, np.ndarray]:
    """Pads the fields in `lengthwise` on the right, each with its value, and stacks the others."""
    batch = {}
    for name in samples[0]:
        parts = [sample[name] for sample in samples]
        if name in lengthwise:
            batch[name] = np.full((len(parts), max(1, *map(len, parts))), lengthwise[name], np.int64)
            for row, part in zip(batch[name], parts, strict=True):
                row[: len(part)] = part
        else:
            batch[name] = np.stack(parts)
    return batch


def load_tokenizer(source: Tokenizer | PathLike | None) -> Tokenizer | None:
    return source if source is None or isinstance(source, Tokenizer) else Tokenizer.load_if_present(source)


class TokenRows:
    """Each row's `input_ids`, `attention_mask` and `token_type_ids`, in flat buffers that workers can share."""

    PADDING: Mapping[str, int] = {"input_ids": 0, "attention_mask": 0, "token_type_ids": 0}

    def __init__(self, tokenizer: Tokenizer | None, max_seq_len: int, with_labels: bool = False) -> None:
        self._tokenizer, self._max_seq_len = tokenizer, max_seq_len
        self._fields = {name: array("i") for name in [*self.PADDING, *["labels"] * with_labels]}
        self._ends = array("q", [0])
        self._largest, self._longest = (-1, ""), (0, "")
        self._cut: list[str] = []
        self._encoder: tokenizers.Tokenizer | None = None

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> Sample:
        start, stop = self._ends[index], self._ends[index + 1]
        return {name: np.array(values[start:stop], np.int64) for name, values in self._fields.items()}

    def adding(self, rows: Iterable[Row], name: str) -> Iterator[Row]:
        """Passes on each row once it is kept. Its form is `IDS`, or names a text or a pair of texts."""
        remaining = iter(rows)
        while some := list(itertools.islice(remaining, _ROWS_AT_ONCE)):
            encodings = iter(self._encode([row for row in some if row.form != IDS]))
            for row in some:
                if row.form == IDS:
                    self._add(row.place, self._given(row), len(row.fields["input_ids"]) > self._max_seq_len)
                else:
                    encoding = next(encodings)
                    fields = {"input_ids": encoding.ids, "token_type_ids": encoding.type_ids}
                    self._add(row.place, fields, bool(encoding.overflowing))
                yield row
        if self._cut:
            log.notice(
                f"{name}: {len(self._cut):,} of {len(self):,} rows are cut to max_seq_len ({self._max_seq_len}). "
                f"The first is {self._cut[0]}."
            )

    def check_fits(self, vocab_size: int, max_positions: int | None) -> None:
        if self._largest[0] >= vocab_size:
            raise DataError(
                f"{self._largest[1]}: token {self._largest[0]} is beyond the model's vocabulary of {vocab_size}. "
                "Use the model's own tokenizer, or raise Model.vocab_size."
            )
        if max_positions is not None and self._longest[0] > max_positions:
            raise DataError(
                f"{self._longest[1]}: the row has {self._longest[0]} tokens, but the model has {max_positions} "
                f"positions. Set max_seq_len to {max_positions} to cut such rows."
            )

    def _encode(self, rows: list[Row]) -> list[Any]:
        if not rows:
            return []
        if self._tokenizer is None:
            raise DataError(
                f"{rows[0].place}: a row of text needs a tokenizer, and there is none. Set Model.tokenizer."
            )
        if self._encoder is None:  # A copy, as the model's tokenizer must never cut a text.
            self._encoder = tokenizers.Tokenizer.from_str(self._tokenizer.backend.to_str())
            self._encoder.enable_truncation(self._max_seq_len, strategy="longest_first")
        texts = [tuple(_text(row, name) for name in row.form) for row in rows]
        if self._encoder.num_special_tokens_to_add(max(map(len, texts)) > 1) + max(map(len, texts)) > self._max_seq_len:
            raise ConfigError(f"max_seq_len is {self._max_seq_len}, which leaves no room for text. Raise it.")
        return self._encoder.encode_batch([text if len(text) > 1 else text[0] for text in texts])

    def _given(self, row: Row) -> dict[str, list[int]]:
        fields = {name: row.fields[name] for name in self._fields if name in row.fields}
        for name, values in fields.items():
            lowest = IGNORED if name == "labels" else 0
            if not isinstance(values, list) or not all(type(one) is int and lowest <= one < 2**31 for one in values):
                raise DataError(f"{row.place}: {name} must be a list of token ids or counts, not {describe(values)}.")
            if len(values) != len(fields["input_ids"]):
                raise DataError(f"{row.place}: {name} and input_ids differ in length. Give one entry for each token.")
        return {name: values[: self._max_seq_len] for name, values in fields.items()}

    def _add(self, place: str, fields: Mapping[str, list[int]], is_cut: bool) -> None:
        length = len(fields["input_ids"])
        if not any(fields.get("attention_mask", [1] * length)):
            raise DataError(f"{place}: the row has no tokens. Remove it.")
        absent = {"attention_mask": 1, "token_type_ids": 0, "labels": IGNORED}
        for name, values in self._fields.items():
            values.extend(fields.get(name) or [absent[name]] * length)
        self._ends.append(self._ends[-1] + length)
        if (largest := max(*fields["input_ids"], *fields.get("labels", ()), 0)) > self._largest[0]:
            self._largest = largest, place
        if length > self._longest[0]:
            self._longest = length, place
        if is_cut:
            self._cut.append(place)


def _text(row: Row, name: str) -> str:
    if not isinstance(value := row.fields[name], str):
        raise DataError(f"{row.place}: {name} must be text, not {describe(value)}.")
    if not value.isascii() and any("\ud800" <= character <= "\udfff" for character in value):
        raise DataError(f"{row.place}: {name} holds half of a surrogate pair, which is no character. Fix the text.")
    return value
