"""Turning rows of the four forms into token ids and labels, and finding the assistant's words in a chat."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppfleetx.data.formats.jsonl import check_text, describe
from ppfleetx.data.text.tokenizer import Tokenizer
from ppfleetx.errors import DataError, nearest

Messages = Sequence[Mapping[str, Any]]
# Private-use characters, which neither a template nor a turn begins or ends with.
STAND_IN = "\U0010fffd\U0010fffc"


def render_with_spans(tokenizer: Tokenizer, messages: Messages, **variables: Any) -> tuple[str, list[tuple[int, int]]]:
    """The chat as text, and the range of characters that the model would generate in each assistant turn.

    A range begins after the turn's header and includes the token that ends the turn.
    """

    def render(part: Messages, prompt: bool = False) -> str:
        return tokenizer.render_chat(part, prompt, **variables)

    text, spans = render(messages), []
    prompts = "add_generation_prompt" in (tokenizer.chat_template or "")
    for turn, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        before, through = (render(messages[:turn], True), render(messages[: turn + 1])) if turn else ("", "")
        if prompts and turn and text.startswith(through) and through.startswith(before):
            closed = through.rstrip().endswith(tokenizer.added_tokens)
            spans.append((len(before), len(through.rstrip() if closed else through)))
        else:
            # The template writes a turn differently once others follow it, or has no generation prompt.
            changed = render([*messages[:turn], {**message, "content": STAND_IN}, *messages[turn + 1 :]])
            if STAND_IN not in changed:
                raise DataError(f"the chat template leaves out the content of message {turn + 1}.")
            start, end = _difference(text, changed)
            spans.append((start, _after_closing_token(tokenizer, text, end)))
    return text, spans


def _difference(text: str, changed: str) -> tuple[int, int]:
    head, _, tail = changed.partition(STAND_IN)
    start = _shared_length(text, head)
    return start, len(text) - _shared_length(text[start:][::-1], tail[::-1])


def _shared_length(one: str, other: str) -> int:
    differences = (at for at, (left, right) in enumerate(zip(one, other, strict=False)) if left != right)
    return next(differences, min(len(one), len(other)))


def _after_closing_token(tokenizer: Tokenizer, text: str, end: int) -> int:
    rest = text[end:].lstrip()
    closing = max((token for token in tokenizer.added_tokens if rest.startswith(token)), key=len, default="")
    return len(text) - len(rest) + len(closing) if closing else end


IGNORED = -100
_FORMS = '{"text"}, {"prompt", "response"}, {"messages"} or {"input_ids", "labels"}'
_FIELDS = ("text", "prompt", "response", "messages", "input_ids", "labels")
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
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


class RowEncoder:
    def __init__(self, get_tokenizer: Callable[[], Tokenizer]) -> None:
        """`get_tokenizer` is not called for rows of ids."""
        self._get_tokenizer = get_tokenizer

    def check(self, row: dict[str, Any]) -> Draft:
        """Raises a `DataError` that lacks only the file and the line."""
        if "input_ids" in row:
            encoded = _read_ids(row)
            return Draft((), lambda: encoded)
        if "messages" in row:
            return self._chat(row)
        if "prompt" in row and "response" in row:
            texts = [check_text(row["prompt"], "prompt"), check_text(row["response"], "response")]
            self._get_tokenizer()
            return Draft(texts, self._finish_response)
        if "text" in row:
            text = check_text(row["text"], "text")
            self._get_tokenizer()
            return Draft([text], self._finish_text)
        hints = (f' Did you mean "{near}"?' for name in row if (near := nearest(name, _FIELDS)) not in (None, name))
        raise DataError(f"the row has the fields {describe(list(row))}, but needs {_FORMS}.{next(hints, '')}")

    def finish(self, drafts: Sequence[Draft]) -> Iterator[Encoded]:
        encodings: Iterator[Any] = iter(())
        if texts := [text for draft in drafts for text in draft.texts]:
            backend = self._get_tokenizer().backend
            encode = backend.encode_batch if any(draft.needs_offsets for draft in drafts) else backend.encode_batch_fast
            encodings = iter(encode(texts, add_special_tokens=False))
        for draft in drafts:
            yield draft.finish(*(next(encodings) for _ in draft.texts))

    def _finish_text(self, text: Any) -> Encoded:
        return np.array(self._get_tokenizer().opening_ids + self._ended(text.ids), np.int32), None

    def _finish_response(self, prompt: Any, response: Any) -> Encoded:
        # The prompt is tokenized alone, as it will be when the model is asked.
        given = self._get_tokenizer().opening_ids + prompt.ids
        ids = np.array(given + self._ended(response.ids), np.int32)
        return ids, np.where(np.arange(len(ids)) < len(given), IGNORED, ids)

    def _ended(self, ids: list[int]) -> list[int]:
        eos_id = self._get_tokenizer().eos_id
        return ids if eos_id is None or ids[-1:] == [eos_id] else [*ids, eos_id]

    def _chat(self, row: dict[str, Any]) -> Draft:
        messages = check_messages(row["messages"])
        text, spans = render_with_spans(self._get_tokenizer(), messages, tools=row.get("tools"))

        def finish(encoding: Any) -> Encoded:
            ids = np.array(encoding.ids, np.int32)
            starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
            generated = np.zeros(len(ids), bool)
            for start, end in spans:
                generated |= (ends > start) & ((starts < end) | (ends <= end))
            return ids, np.where(generated, ids, IGNORED)

        return Draft([check_text(text, "messages")], finish, needs_offsets=True)


def check_messages(messages: Any) -> list[dict[str, Any]]:
    if not isinstance(messages, list) or not messages:
        raise DataError(f'"messages" must be a list of {{"role", "content"}}, not {describe(messages)}.')
    checked = []
    for number, message in enumerate(messages, 1):
        if not isinstance(message, dict) or "role" not in message or not message.keys() & {"content", "tool_calls"}:
            raise DataError(f'message {number} needs "role" and "content", but is {describe(message)}.')
        if message["role"] not in _ROLES:
            raise DataError(f"message {number} has the role {describe(message['role'])}. Use {', '.join(_ROLES)}.")
        content = message.get("content")
        checked.append(message | {"content": "" if message.get("tool_calls") and content is None else content})
        check_text(checked[-1]["content"], "content")
    return checked


def _read_ids(row: dict[str, Any]) -> Encoded:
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
