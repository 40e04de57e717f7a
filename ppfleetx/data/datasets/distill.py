"""Rows as a student reads them, and as its teacher does."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ppfleetx.data.datasets.collate import pure
from ppfleetx.data.datasets.prompts import PROMPT_FIELDS, PROMPT_FORMS, Prompt, encode_prompt, fields_to_read
from ppfleetx.data.formats.jsonl import PathLike, check_text
from ppfleetx.data.formats.rows import Row, Rows, Source, blamed_on
from ppfleetx.data.text.chat import chat_of, instruction_of, template_variables
from ppfleetx.data.text.encoding import IGNORED, RowEncoder, RowWarnings
from ppfleetx.data.text.image_chats import refuse_images
from ppfleetx.data.text.template import Warn
from ppfleetx.data.text.tokenizer import Tokenizer
from ppfleetx.errors import DataError, nearest

_PRIVILEGED = ("teacher_prompt", "teacher_input_ids", "teacher_labels")
_ANSWERS = {"prompt": ("response", "completion"), "instruction": ("output",)}
_FIELDS = ("response", "completion", "output", "labels", *PROMPT_FIELDS, *_PRIVILEGED)


class EncodedRow(NamedTuple):
    """One side's tokens for a row."""

    prompt: Prompt
    """What the student continues, if the row is sampled."""
    token_ids: np.ndarray
    """The row as it is written."""
    response: np.ndarray | None
    """For each of those, whether it is of the response. None if the row is only a prompt."""


class Example(NamedTuple):
    student: EncodedRow
    teacher: EncodedRow
    """The same object, unless the teacher has a prompt of its own."""


@dataclass(frozen=True)
class Examples:
    rows: Sequence[Example]
    packing: bool


class DistillDataset:
    """Rows of `{"prompt", "response"}`, `{"messages"}` or `{"input_ids", "labels"}`, held in memory.

    The response may be missing. `teacher_prompt`, or `teacher_input_ids` with `teacher_labels`, is the teacher's side.
    """

    def __init__(
        self,
        path: Source,
        chat: bool = False,
        packing: bool = False,
        tokenizer: Tokenizer | PathLike | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **reading: Any,
    ) -> None:
        self.tokenizer = tokenizer if isinstance(tokenizer, Tokenizer | None) else Tokenizer.load_if_present(tokenizer)
        self.packing, self._chat, self._variables = packing, chat, chat_template_kwargs
        self._encoder = RowEncoder(self._needed_tokenizer, chat_template_kwargs=chat_template_kwargs)
        self.examples, warnings = [], RowWarnings()
        for row in Rows(path, PROMPT_FORMS, _FIELDS, **reading):
            with blamed_on(row.place):
                warn = warnings.about(row.place)
                refuse_images(row.fields, self.tokenizer, "DistillDataset")
                fields = fields_to_read(row.fields, row.form, chat, reading.get("columns"), warn)
                self.examples.append(self._example(self._in_our_form(fields, row.form[0]), row, warn))
        warnings.report(len(self))

    def __len__(self) -> int:
        return len(self.examples)

    @pure
    def __getitem__(self, index: int) -> Example:
        return self.examples[index]

    @pure
    def collate_fn(self, batch: Sequence[Example]) -> Examples:
        return Examples(list(batch), self.packing)

    def check_fits(self, vocab_size: int, max_positions: int | None, side: str = "student") -> None:
        for example in self.examples:
            prompt, ids, _ = getattr(example, side)
            if (largest := max(int(ids.max()), *prompt.token_ids)) >= vocab_size:
                raise DataError(
                    f"{prompt.place}: token {largest} is beyond the {side}'s vocabulary of {vocab_size}. "
                    "Use the model's own tokenizer."
                )
            needed = max(len(ids), len(prompt.token_ids) + 1)
            if max_positions is not None and needed > max_positions:
                raise DataError(
                    f"{prompt.place}: the row needs {needed} positions, but the {side} has {max_positions}. Shorten it."
                )

    def _example(self, side: dict[str, Any], row: Row, warn: Warn) -> Example:
        student = self._read(side, row, warn)
        privileged = _teachers_row(side)
        if privileged is None:
            return Example(student, student)
        try:
            teacher = self._read(privileged, row, warn)
        except DataError as error:
            raise DataError(f"on the teacher's side, {error}") from None
        _check_aligned(student, teacher)
        return Example(student, teacher)

    def _in_our_form(self, fields: dict[str, Any], name: str) -> dict[str, Any]:
        """With just one of `input_ids`, `messages`, and `prompt` as plain text."""
        side = {key: value for key, value in fields.items() if key == name or (key,) not in PROMPT_FORMS}
        if name == "input_ids":
            return side
        answer = [key for key in _ANSWERS.get(name, ()) if key in fields][:1]
        is_text = not self._chat and not any(isinstance(fields[key], list) for key in (name, *answer))
        if name == "instruction":
            is_text &= not (self._needed_tokenizer().chat_template or fields.get("system") or fields.get("history"))
        if not is_text or name not in _ANSWERS:
            del side[name]
            return side | {"messages": chat_of(fields, (name, *answer))}
        prompt = fields["prompt"] if name == "prompt" else instruction_of(fields) + "\n"
        return side | {"prompt": prompt, "response": fields[answer[0]] if answer else None}

    def _read(self, side: dict[str, Any], row: Row, warn: Warn) -> EncodedRow:
        if "messages" in side:
            messages = side["messages"]
            answered = messages[-1]["role"] == "assistant"
            asked = {**side, "messages": messages[:-1] if answered else messages}
        else:
            answered = side.get("response" if "prompt" in side else "labels") is not None
            asked = side
        response = None
        if answered:
            ((ids, labels),) = self._encoder.finish([self._encoder.check(side, warn=warn)])
            assert labels is not None
            response = labels != IGNORED
            response[0] = False  # Nothing predicts the first token.
            if "input_ids" in side:
                asked = {"input_ids": ids[: response.argmax() or max(len(ids) - 1, 1)].tolist()}
        token_ids, chat = encode_prompt(asked, self.tokenizer, variables=self._variables, warn=warn)
        variables = template_variables(row.fields, self._variables) if chat else {}
        prompt = Prompt(token_ids, row.fields, row.place, chat, variables)
        return EncodedRow(prompt, ids if answered else np.array(prompt.token_ids, np.int32), response)

    def _needed_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise DataError("a row of text needs a tokenizer. Set Model.tokenizer.")
        return self.tokenizer


def _teachers_row(row: dict[str, Any]) -> dict[str, Any] | None:
    for name in row:
        if name not in _PRIVILEGED and (near := nearest(name, _PRIVILEGED, cutoff=0.85)):
            raise DataError(f'the row has "{name}", which the teacher would not see. Did you mean "{near}"?')
    given = {name for name in _PRIVILEGED if row.get(name) is not None}
    if not given:
        return None
    if "input_ids" in row:
        if "teacher_prompt" in given or "teacher_input_ids" not in given:
            raise DataError('a row of "input_ids" gives the teacher "teacher_input_ids", with "teacher_labels".')
        return {"input_ids": row["teacher_input_ids"], "labels": row.get("teacher_labels")}
    if given != {"teacher_prompt"}:
        raise DataError('a row of text gives the teacher a "teacher_prompt", and no ids.')
    text = check_text(row["teacher_prompt"], "teacher_prompt")
    if "prompt" in row:
        return {**row, "prompt": text}
    messages = list(row["messages"])
    asking = [turn for turn, message in enumerate(messages) if message["role"] == "user"]
    if not asking:
        raise DataError('"teacher_prompt" replaces the last turn of the user, and this chat has none.')
    messages[asking[-1]] = {**messages[asking[-1]], "content": text}
    return {**row, "messages": messages}


def _check_aligned(*sides: EncodedRow) -> None:
    """The nth token of one response is compared with the nth of the other, wherever each stands."""
    ours, theirs = (side.token_ids[:0] if side.response is None else side.token_ids[side.response] for side in sides)
    if len(ours) != len(theirs):
        raise DataError(
            f"the response has {len(ours)} tokens for the student and {len(theirs)} for the teacher. "
            "Mark the same response on both sides."
        )
    if (different := np.flatnonzero(ours != theirs)).size:
        at = different[0]
        raise DataError(
            f"token {at + 1} of the response is {ours[at]} for the student and {theirs[at]} for the teacher. "
            "Give both the same response."
        )
