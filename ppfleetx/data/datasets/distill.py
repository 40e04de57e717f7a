"""Rows as a student reads them, and as its teacher does."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ppfleetx.data.datasets.collate import pure
from ppfleetx.data.datasets.prompts import Prompt, encode_prompt, prompt_form
from ppfleetx.data.formats.jsonl import PathLike, as_paths, check_text, read_rows
from ppfleetx.data.text.encoding import IGNORED, RowEncoder, check_messages
from ppfleetx.data.text.tokenizer import Tokenizer
from ppfleetx.errors import DataError, nearest

_PRIVILEGED = ("teacher_prompt", "teacher_input_ids", "teacher_labels")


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
        path: PathLike | Sequence[PathLike],
        chat: bool = False,
        packing: bool = False,
        tokenizer: Tokenizer | PathLike | None = None,
    ) -> None:
        self.tokenizer = tokenizer if isinstance(tokenizer, Tokenizer | None) else Tokenizer.load_if_present(tokenizer)
        self.packing, self._chat = packing, chat
        self._encoder = RowEncoder(self._needed_tokenizer)
        files = as_paths(path)
        self.examples = [self._example(row, f"{file}, line {line}") for file in files for line, row in read_rows(file)]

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

    def _example(self, row: dict[str, Any], place: str) -> Example:
        try:
            student = self._read(row, row, place)
            privileged = _teachers_row(row)
            if privileged is None:
                return Example(student, student)
            try:
                teacher = self._read(privileged, row, place)
            except DataError as error:
                raise DataError(f"on the teacher's side, {error}") from None
            _check_aligned(student, teacher)
        except DataError as error:
            raise DataError(f"{place}: {error}") from None
        return Example(student, teacher)

    def _read(self, side: dict[str, Any], row: Mapping[str, Any], place: str) -> EncodedRow:
        if prompt_form(side) == "prompt" and self._chat:
            turns = [("user", "prompt")] + [("assistant", "response")] * (side.get("response") is not None)
            messages = [{"role": role, "content": check_text(side[key], key)} for role, key in turns]
            side = {"messages": messages, "tools": row.get("tools")}
        if "messages" in side:
            messages = check_messages(side["messages"])
            answered = messages[-1]["role"] == "assistant"
            asked = {**side, "messages": messages[:-1] if answered else messages}
        else:
            answered = side.get("response" if "prompt" in side else "labels") is not None
            asked = side
        response = None
        if answered:
            ((ids, labels),) = self._encoder.finish([self._encoder.check(side)])
            assert labels is not None
            response = labels != IGNORED
            response[0] = False  # Nothing predicts the first token.
            if "input_ids" in side:
                asked = {"input_ids": ids[: response.argmax() or max(len(ids) - 1, 1)].tolist()}
        token_ids, chat = encode_prompt(asked, self.tokenizer)
        prompt = Prompt(token_ids, row, place, chat)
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
