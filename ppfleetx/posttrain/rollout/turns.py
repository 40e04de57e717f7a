"""Schedulers: what answers the model between its turns."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ppfleetx.config import load_named
from ppfleetx.data.reader import blame
from ppfleetx.data.rows import describe
from ppfleetx.data.tokenizer import Tokenizer
from ppfleetx.errors import ConfigError, DataError
from ppfleetx.posttrain.rollout.record import Rollout

Scheduler = Callable[[Rollout], str | None]
"""From a rollout so far to the reply, or to None if it is over."""

# Private-use characters, which no template changes.
_LAST_TURN = "\U0010fffd\U0010fffc"


def follow_ups(rollout: Rollout) -> str | None:
    """Reply with the row's `follow_ups`, one after the other."""
    replies = rollout.row.get("follow_ups")
    if replies is None:
        return None
    if not isinstance(replies, list) or not all(isinstance(reply, str) for reply in replies):
        raise DataError(f'{rollout.prompt.place}: "follow_ups" must be a list of strings, not {describe(replies)}.')
    return replies[len(rollout.replies)] if len(rollout.replies) < len(replies) else None


def instantiate(kind: Any, key: str, *arguments: Any) -> Any:
    """A failure in the user's constructor is one message."""
    try:
        return kind(*arguments)
    except Exception as error:
        raise blame(f"{key} cannot be built", error) from error


def load_function(name: object, builtins: dict[str, Scheduler], key: str) -> Callable[[Rollout], object]:
    """A function, or an instance of a class that takes no arguments."""
    found = load_named(name, builtins, key)
    function = instantiate(found, key) if isinstance(found, type) else found
    if not callable(function):
        raise ConfigError(f"{key}: {name} must be a function of a Rollout, or a class with __call__.")
    return function


def load_scheduler(name: object) -> Callable[[Rollout], object]:
    return load_function(name, {"follow_ups": follow_ups}, "Model.rollout.scheduler")


def reply_ids(rollout: Rollout, reply: str, tokenizer: Tokenizer | None) -> list[int]:
    """The tokens between the model's last and its next. In a chat, they close its turn and hold the user's."""
    if tokenizer is None:
        raise DataError("A scheduler's reply needs a tokenizer. Set Model.tokenizer.")
    if rollout.prompt.messages is None:
        return tokenizer.encode(reply, special_tokens=False)
    turns = [{"role": "assistant", "content": _LAST_TURN}, {"role": "user", "content": reply}]
    _, found, rest = tokenizer.render_chat([*rollout.prompt.messages, *turns], True).partition(_LAST_TURN)
    if not found:
        raise DataError("The chat template leaves out the assistant's turns, so it cannot hold several.")
    ids = tokenizer.encode(rest, special_tokens=False)
    has_closed_its_turn = not rollout.truncated and ids[:1] == rollout.token_ids[-1:]
    return ids[1:] if has_closed_its_turn else ids
