"""Finding the assistant's words in a rendered chat."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ppfleetx.data.tokenizer import Tokenizer
from ppfleetx.errors import DataError

Messages = Sequence[Mapping[str, Any]]
# Private-use characters, which neither a template nor a turn begins or ends with.
_STAND_IN = "\U0010fffd\U0010fffc"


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
            changed = render([*messages[:turn], {**message, "content": _STAND_IN}, *messages[turn + 1 :]])
            if _STAND_IN not in changed:
                raise DataError(f"the chat template leaves out the content of message {turn + 1}.")
            start, end = _difference(text, changed)
            spans.append((start, _after_closing_token(tokenizer, text, end)))
    return text, spans


def _difference(text: str, changed: str) -> tuple[int, int]:
    head, _, tail = changed.partition(_STAND_IN)
    start = _shared_length(text, head)
    return start, len(text) - _shared_length(text[start:][::-1], tail[::-1])


def _shared_length(one: str, other: str) -> int:
    differences = (at for at, (left, right) in enumerate(zip(one, other, strict=False)) if left != right)
    return next(differences, min(len(one), len(other)))


def _after_closing_token(tokenizer: Tokenizer, text: str, end: int) -> int:
    rest = text[end:].lstrip()
    closing = max((token for token in tokenizer.added_tokens if rest.startswith(token)), key=len, default="")
    return len(text) - len(rest) + len(closing) if closing else end
