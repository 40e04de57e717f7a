"""Turning rows into token ids and labels."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ppfleetx import log
from ppfleetx.data.formats.jsonl import check_text, describe
from ppfleetx.data.formats.rows import Row
from ppfleetx.data.text.chat import CHAT_FIELDS, chat_of, instruction_of, template_variables
from ppfleetx.data.text.chat import check_messages as check_messages
from ppfleetx.data.text.spans import STAND_IN as STAND_IN
from ppfleetx.data.text.spans import render_with_spans as render_with_spans
from ppfleetx.data.text.template import Span, Warn, warn_once
from ppfleetx.data.text.tokenizer import Tokenizer
from ppfleetx.errors import DataError, nearest

IGNORED = -100
FORMS = (
    ("input_ids",),
    ("messages",),
    ("prompt", "response"),
    ("text",),
    ("prompt", "completion"),
    ("conversations",),
    ("instruction", "output"),
)
"""Of the forms that a row has, the first counts."""
OTHER_FIELDS = ("labels", "attention_mask", "completion_mask", "assistant_masks", *CHAT_FIELDS)
_LARGEST_ID = 2**31 - 1

Encoded = tuple[np.ndarray, np.ndarray | None]
"""Ids, and unshifted labels unless they equal the ids."""


@dataclass
class Draft:
    """A checked row. Its texts are tokenized later, many rows at a time."""

    texts: Sequence[str]
    finish: Callable[..., Encoded]
    """Takes one encoding for each of `texts`."""
    needs_offsets: bool = False
    attachment: Callable[[np.ndarray, int], bytes] | None = None
    """From the ids and the most that are kept, to what is stored beside them."""


@dataclass
class RowWarnings:
    """Counts what was said of a dataset's rows, so that each thing is logged once, with the first row."""

    counts: dict[str, int] = field(default_factory=dict)
    first: dict[str, str] = field(default_factory=dict)

    def about(self, place: str) -> Warn:
        said = set()

        def warn(clause: str) -> None:
            if clause not in said:
                said.add(clause)
                self.counts[clause] = self.counts.get(clause, 0) + 1
                self.first.setdefault(clause, place)

        return warn

    def report(self, rows: int) -> None:
        for clause, count in self.counts.items():
            log.notice(f"In {count:,} of {rows:,} rows, {clause}. The first is {self.first[clause]}.")


class RowEncoder:
    sequences_per_row = 1
    """How many `finish` gives for each draft."""

    def __init__(
        self,
        get_tokenizer: Callable[[], Tokenizer],
        chat: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        """`get_tokenizer` is not called for rows of ids. With `chat`, a prompt and its response are turns."""
        self._get_tokenizer, self._as_chat, self._variables = get_tokenizer, chat, chat_template_kwargs
        self.settings = json.dumps([chat, chat_template_kwargs], default=repr)

    def check_row(self, row: Row, warn: Warn) -> Draft:
        if row.fields.get("images") or row.fields.get("image"):
            warn("the images are not read, as the tokenizer comes with no image processor")
        return self.check(row.fields, row.form, warn)

    def check(self, row: dict[str, Any], form: tuple[str, ...] | None = None, warn: Warn = warn_once) -> Draft:
        """Raises a `DataError` that lacks only the row's place."""
        form = form or next((form for form in FORMS if all(name in row for name in form)), None)
        if form is None:
            raise DataError(f"the row has the fields {describe(list(row))}, but needs text, a chat or ids.")
        if form == ("input_ids",):
            encoded = _read_ids(row, warn)
            return Draft((), lambda: encoded)
        if form == ("text",):
            text = check_text(row["text"], "text")
            self._get_tokenizer()
            return Draft([text], self._finish_text)
        warn_of_history(row, form, warn)
        if len(form) == 1 or self._as_chat or any(isinstance(row[name], list) for name in form):
            return self._chat(row, form, warn)
        prompt, response = (check_text(row[name], name) for name in form)
        if form[0] == "instruction":
            if self._get_tokenizer().chat_template or row.get("system") or row.get("history"):
                return self._chat(row, form, warn)
            prompt = instruction_of(row) + "\n"
        if self._variables:
            warn("chat_template_kwargs has no effect, as a prompt and a response are plain text without `chat: true`")
        for name in filter(row.get, ("system", "tools")):
            warn(f'"{name}" is not read, as a prompt and a response are plain text without `chat: true`')
        if not response:
            warn("the response is empty, so the model is taught to say nothing")
        # The prompt is tokenized alone, as it will be when the model is asked.
        if (tokenizer := self._get_tokenizer()).adds_space:
            return Draft([prompt], lambda given: self._answered(given.ids, tokenizer.encode_after(prompt, response)))
        return Draft([prompt, response], lambda given, answer: self._answered(given.ids, answer.ids))

    def finish(self, drafts: Sequence[Draft]) -> Iterator[Encoded]:
        encodings: Iterator[Any] = iter(())
        if texts := [text for draft in drafts for text in draft.texts]:
            backend = self._get_tokenizer().backend
            encode = backend.encode_batch if any(draft.needs_offsets for draft in drafts) else backend.encode_batch_fast
            encodings = iter(encode(texts, add_special_tokens=False))
        for draft in drafts:
            yield draft.finish(*(next(encodings) for _ in draft.texts))

    def _finish_text(self, text: Any) -> Encoded:
        return np.array(self._get_tokenizer().opened(self._ended(text.ids)), np.int32), None

    def _answered(self, prompt: list[int], response: list[int]) -> Encoded:
        given = self._get_tokenizer().opened(prompt)
        ids = np.array(given + self._ended(response), np.int32)
        return ids, np.where(np.arange(len(ids)) < len(given), IGNORED, ids)

    def _ended(self, ids: list[int]) -> list[int]:
        eos_id = self._get_tokenizer().eos_id
        return ids if eos_id is None or ids[-1:] == [eos_id] else [*ids, eos_id]

    def _chat(self, row: dict[str, Any], form: tuple[str, ...], warn: Warn) -> Draft:
        messages, variables = chat_of(row, form), template_variables(row, self._variables)
        if row.get("system") and messages[0]["role"] != "system":
            warn('"system" is not read beside "messages": make it the first message')
        return self._with_loss_on(*render_with_spans(self._get_tokenizer(), messages, warn, **variables))

    def _with_loss_on(self, text: str, spans: Sequence[Span]) -> Draft:
        def finish(encoding: Any) -> Encoded:
            ids = np.array(encoding.ids, np.int32)
            starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
            generated = np.zeros(len(ids), bool)
            for start, end in spans:
                generated |= (ends > start) & ((starts < end) | (ends <= end)) & (start < end)
            return ids, np.where(generated, ids, IGNORED)

        return Draft([check_text(text, "messages")], finish, needs_offsets=True)


def warn_of_history(row: Mapping[str, Any], form: tuple[str, ...], warn: Warn) -> None:
    """ChatGLM's rows have one beside a `prompt`."""
    if form[0] == "prompt" and row.get("history"):
        warn('"history" is not read beside "prompt": in `columns`, call the prompt instruction and a response output')


def _read_ids(row: dict[str, Any], warn: Warn) -> Encoded:
    ids = integers(row["input_ids"], "input_ids")
    if ids.min() < 0:
        raise DataError(f'"input_ids" holds {ids.min()}, but a token id cannot be negative.')
    labels = None
    if row.get("labels") is not None:
        labels = integers(row["labels"], "labels")
        if len(labels) != len(ids):
            raise DataError(f'"labels" has {len(labels)} entries and "input_ids" {len(ids)}. They must be as long.')
        if (wrong := labels[(labels < 0) & (labels != IGNORED)]).size:
            raise DataError(f'"labels" holds {wrong[0]}. A label is a token id, or {IGNORED} to leave it out.')
    elif misspelt := nearest("labels", (name for name in row if isinstance(row[name], list)), cutoff=0.65):
        raise DataError(f'the row has "{misspelt}" but no "labels". Rename the field.')
    elif unread := row.keys() & {"completion_mask", "assistant_masks"}:
        warn(f'"{min(unread)}" is not read, so every token carries loss: give "labels", with {IGNORED} where it is 0')
    real = unpadded(row, len(ids))
    return ids[real], None if labels is None else labels[real]


def unpadded(row: Mapping[str, Any], length: int) -> np.ndarray | slice:
    """Selects the `input_ids` that the row's `attention_mask` does not mark as padding."""
    if row.get("attention_mask") is None:
        return slice(None)
    real = integers(row["attention_mask"], "attention_mask") != 0
    if len(real) != length or not real.any():
        raise DataError('"attention_mask" must be as long as "input_ids", and not all 0.')
    return real


def integers(values: Any, field: str) -> np.ndarray:
    if not isinstance(values, list) or not values:
        raise DataError(f'"{field}" must be a list of integers that is not empty, not {describe(values)}.')
    if set(map(type, values)) != {int}:
        values = [_integer(value, field) for value in values]
    if max(values) > _LARGEST_ID or min(values) < -_LARGEST_ID:
        raise DataError(f'"{field}" holds {describe(max(values, key=abs))}, which is no token id.')
    return np.array(values, np.int32)


def _integer(value: Any, field: str) -> int:
    """Spreadsheets and data frames write 7 as 7.0 or "7"."""
    whole = isinstance(value, float) and value.is_integer()
    quoted = isinstance(value, str) and len(value) < 16 and value.strip().removeprefix("-").isdecimal()
    if type(value) is int or whole or quoted:
        return int(value)
    raise DataError(f'"{field}" must hold only integers, but has {describe(value)}.')
