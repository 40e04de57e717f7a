"""Finding what the assistant wrote in a rendered chat, and what the template left out.

A turn begins where the prompt that asks for it ends, and ends as the chat would if it stopped there. Those shorter
chats are not always the start of the whole one, as templates drop earlier reasoning or move the system prompt. So a
numbered mark is put into each piece of each message, and texts are compared from the last mark that they share.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ppfleetx.data.text.template import REASONING_FIELDS, Messages, Span, Warn, function_of, warn_once, with_function
from ppfleetx.data.text.tokenizer import Tokenizer
from ppfleetx.errors import DataError

# Private-use characters, which neither a template nor a turn begins or ends with.
STAND_IN = "\U0010fffd\U0010fffc"
_MARK = re.compile(r"qZmk(\d+)kmZq")  # Letters, which no filter escapes.
_CLOSING_TAGS_REVERSED = re.compile(r"(\s|>\w+/?<)*")
_UNFINISHED = re.compile(r"(<[^<>\s]*|\[[^\[\]\s]*|\w+)\Z")
_USE_TAGS = "Enclose the assistant's text in {% generation %} and {% endgeneration %} in the template."


def render_with_spans(
    tokenizer: Tokenizer, messages: Messages, warn: Warn = warn_once, /, **variables: Any
) -> tuple[str, list[Span]]:
    """The chat as text, and the ranges of characters that carry loss.

    Those are what `{% generation %}` encloses. Without such tags, each begins after an assistant turn's header and
    includes the token that ends the turn. Turns with the weight 0 have none.
    """
    chat = _Chat(tokenizer, messages, variables, False, warn)
    taught = [turn for turn, one in enumerate(messages) if one["role"] == "assistant" and one.get("weight", 1)]
    chat.check_nothing_is_lost(taught)
    spans = chat.tagged_spans(taught) if chat.template.has_generation_tags else [chat.span(turn) for turn in taught]
    return chat.whole.text, spans


def render_prompt(tokenizer: Tokenizer, messages: Messages, warn: Warn = warn_once, /, **variables: Any) -> str:
    """The text that asks for the assistant's next turn."""
    chat = _Chat(tokenizer, messages, variables, True, warn)
    chat.check_nothing_is_lost([])
    return chat.whole.text


def shared_length(one: str, other: str) -> int:
    """Of the start that both have."""
    if one.startswith(other):
        return len(other)
    return next((at for at, (left, right) in enumerate(zip(one, other, strict=False)) if left != right), len(one))


class _Piece(NamedTuple):
    turn: int
    kind: str
    text: str


class _Rendering(NamedTuple):
    text: str
    marks: dict[int, int]
    """Where each piece's mark first stood."""


def _unmarked(marked: str) -> _Rendering:
    parts = _MARK.split(marked)
    marks: dict[int, int] = {}
    at = 0
    for before, number in zip(parts[::2], parts[1::2], strict=False):
        at += len(before)
        marks.setdefault(int(number), at)
    return _Rendering("".join(parts[::2]), marks)


class _Chat:
    def __init__(
        self, tokenizer: Tokenizer, messages: Messages, variables: Mapping[str, Any], prompt: bool, warn: Warn
    ) -> None:
        self._tokenizer, self._warn = tokenizer, warn
        self.template = tokenizer.template(variables)
        self._messages, text = self.template.fit(messages, prompt, warn)
        self._pieces: list[_Piece] = []
        self._marked = [self._mark_message(turn, message) for turn, message in enumerate(self._messages)]
        self._has_marks, self.whole = True, _Rendering("", {})
        with contextlib.suppress(DataError):
            self.whole = self._render(self._marked, prompt)
        if self.whole.text != text:  # The template looks at what the marks changed.
            self._has_marks, self.whole, self._marked = False, _Rendering(text, {}), list(map(dict, self._messages))

    def _render(self, messages: Messages, prompt: bool = False) -> _Rendering:
        text = self.template.render(messages, prompt)
        return _unmarked(text) if self._has_marks else _Rendering(text, {})

    def _mark_message(self, turn: int, message: Mapping[str, Any]) -> dict[str, Any]:
        def mark(text: str, kind: str) -> str:
            # Before what templates trim or look for at the end. An empty piece must stay empty.
            end = len(text) - _CLOSING_TAGS_REVERSED.match(text[::-1]).end()  # type: ignore[union-attr]
            if not end:
                return text
            self._pieces.append(_Piece(turn, kind, text))
            return f"{text[:end]}qZmk{len(self._pieces) - 1}kmZq{text[end:]}"

        marked = dict(message)
        if isinstance(reasoning := message.get("reasoning_content"), str):
            same = [key for key in REASONING_FIELDS if message.get(key) == reasoning]
            marked |= dict.fromkeys(same, mark(reasoning, "reasoning"))
        if isinstance(content := message.get("content"), str):
            marked["content"] = mark(content, "content")
        elif content:
            marked["content"] = [
                {**part, "text": mark(part["text"], "content")} if "text" in part else part for part in content
            ]
        if calls := message.get("tool_calls"):
            marked["tool_calls"] = [with_function(one, name=mark(function_of(one)["name"], "call")) for one in calls]
        return marked

    def _is_written(self, number: int) -> bool:
        return number in self.whole.marks if self._has_marks else self._pieces[number].text.strip() in self.whole.text

    def _places(self, turn: int) -> list[int]:
        return [at for number, at in self.whole.marks.items() if self._pieces[number].turn == turn]

    def check_nothing_is_lost(self, taught: list[int]) -> None:
        """It is an error if the model would be taught another reply than the row's."""
        kept = {piece.turn for number, piece in enumerate(self._pieces) if self._is_written(number)}
        for number, (turn, kind, text) in enumerate(self._pieces):
            role = self._messages[turn]["role"]
            if self._is_written(number):
                if role == "assistant" and text.strip() not in self.whole.text:
                    self._warn(f"the chat template changes or shortens the {kind} of an assistant's turn")
            elif turn in taught and kind == "call":
                raise DataError(
                    f"the chat template leaves out a tool call of message {turn + 1}. Use a tokenizer whose template "
                    "writes tool calls, or put the call into the message's content as the model is to write it."
                )
            elif turn in taught and kind == "content" and turn not in kept:
                raise DataError(f"the chat template leaves out the content of message {turn + 1}.")
            else:
                what = "a tool call" if kind == "call" else f"the {kind}"
                self._warn(f"the chat template leaves out {what} of a turn with the role {role}")

    def tagged_spans(self, taught: list[int]) -> list[Span]:
        spans = self.template.generated(self._messages, self.whole.text)
        for turn, message in enumerate(self._messages):
            if message["role"] == "assistant" and turn not in taught:
                places = self._places(turn)
                if places:
                    spans = [(start, end) for start, end in spans if not any(start < at <= end for at in places)]
                else:
                    first, last = self.span(turn)
                    spans = [(start, end) for start, end in spans if end <= first or last <= start]
        if not all(any(start < at <= end for start, end in spans) for turn in taught for at in self._places(turn)):
            self._warn("the chat template's {% generation %} tags leave an assistant's text without loss")
        return spans

    def span(self, turn: int) -> Span:
        start = self._start(turn)
        end = self._end(turn, start)
        for number, at in self.whole.marks.items():
            if (start < at <= end) != (self._pieces[number].turn == turn):
                raise self._unclear(turn)
        return start, end

    def _unclear(self, turn: int) -> DataError:
        return DataError(f"it is unclear which part of the chat template's text is message {turn + 1}. {_USE_TAGS}")

    def _follow(self, part: _Rendering, start: int = 0) -> tuple[int, str]:
        """How far the whole chat goes as `part` does after their last common mark, and the rest of `part`."""
        common = [(at, self.whole.marks[number]) for number, at in part.marks.items() if number in self.whole.marks]
        there, here = max(common, default=(0, 0))
        rest = part.text[there:]
        length = shared_length(self.whole.text[here : here + len(rest)], rest)
        if length < len(rest) and (begun := _UNFINISHED.search(rest, max(length - 64, 0), length)):
            length = begun.start()  # `<think>` and `<tool_call>` share no token.
        return max(here + length, start), rest[length:]

    def _start(self, turn: int) -> int:
        earlier, plain = self._marked[:turn], None
        with contextlib.suppress(DataError):  # Some templates refuse a chat without a user's turn.
            if turn and self.template.has_generation_prompt:
                asking = self._render(earlier, prompt=True)
                start, rest = self._follow(asking)
                if not rest:
                    return start
                header = asking.text[shared_length(asking.text, self._render(earlier).text) :]
                if len(rest) < len(header):  # The prompt also opens the reasoning, which this turn has not.
                    return start
            elif turn:
                plain = self._follow(self._render(earlier))
        # The header is what stands before any content in this place.
        replaced = [*earlier, {"role": "assistant", "content": STAND_IN}]
        try:
            changed = self._render([*replaced, *self._marked[turn + 1 :]])
        except DataError:  # Mistral's turns must alternate, and a tool call counts as none where a reply does.
            changed = self._render(replaced)
        if (length := changed.text.find(STAND_IN)) < 0:
            raise self._unclear(turn)
        marks = {number: at for number, at in changed.marks.items() if at <= length}
        start, _ = self._follow(_Rendering(changed.text[:length], marks))
        # After `[/INST]`, the space is the model's to write.
        return plain[0] if plain and not plain[1] and self.whole.text[plain[0] : start].isspace() else start

    def _end(self, turn: int, start: int) -> int:
        text, last = self.whole.text, max([start, *self._places(turn)])
        end, rest = len(text), ""
        if turn + 1 < len(self._marked):
            try:
                end, rest = self._follow(self._render(self._marked[: turn + 1]), last)
            except DataError:
                end, rest = last, STAND_IN
        eos = self._tokenizer.eos_token
        if eos and (at := text.rfind(eos, last, end)) >= 0:
            return at + len(eos)
        stripped = len(text[:end].rstrip())
        if stripped > last and text.endswith(self._tokenizer.turn_marks, last, stripped):
            return stripped
        # The last turn ends otherwise than the others do, or the next turn's header is what ends one.
        following = len(text) - len(text[end:].lstrip())
        if closing := max(
            (one for one in self._tokenizer.turn_marks if text.startswith(one, following)), key=len, default=""
        ):
            return following + len(closing)
        if rest.strip() and not (self._places(turn) and not self._messages[turn].get("tool_calls")):
            raise self._unclear(turn)
        if end == len(text):
            self._warn("the chat template ends the last turn with no token, so that turn does not teach where to stop")
        return end
