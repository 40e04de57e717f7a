"""Checking a chat, and reading one from the forms of OpenAI, TRL, ShareGPT and Alpaca."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from ppfleetx.data.formats.jsonl import check_text, describe
from ppfleetx.data.text.template import function_of
from ppfleetx.errors import DataError

CHAT_FIELDS = ("tools", "chat_template_kwargs", "system", "input", "history")
"""What a row may have beside the fields of its form."""
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_SPEAKERS = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant", "observation": "tool"}
_SOURCES = ("image", "bytes", "path", "url", "image_url", "source")
_OURS_TO_SET = ("messages", "add_generation_prompt")


def check_messages(
    messages: Any, field: str = "messages", any_role: bool = False, images: bool = False
) -> list[dict[str, Any]]:
    """As templates read them: with `role`, and without nulls. With `images`, such a part has its `source` or None."""
    if not isinstance(messages, list) or not messages:
        raise DataError(f'"{field}" must be a list of {{"role", "content"}}, not {describe(messages)}.')
    checked = [_check_message(message, number, images) for number, message in enumerate(messages, 1)]
    for number, message in enumerate(checked, 1):
        if message["role"] not in _ROLES and not any_role:  # In training, a misspelt assistant would get no loss.
            raise DataError(f"message {number} has the role {describe(message['role'])}. Use {', '.join(_ROLES)}.")
    return checked


def _check_message(given: Any, number: int, images: bool) -> dict[str, Any]:
    message = _without_nulls(given) if isinstance(given, dict) else {}
    if "role" not in message and message.keys() >= {"from", "value"}:
        message = _from_sharegpt(message, number)
    if "function_call" in message and "tool_calls" not in message:  # OpenAI's earlier form.
        message["tool_calls"] = [{"type": "function", "function": message.pop("function_call")}]
    if "role" not in message or not ("content" in message or message.get("tool_calls")):
        raise DataError(f'message {number} needs "role" and "content", but is {describe(given)}.')
    if isinstance(content := message.get("content", ""), list):
        message["content"] = [_check_part(part, number, images) for part in content]
    else:
        check_text(content, "content")
    if "tool_calls" in message:
        message["tool_calls"] = [_without_nulls(call) for call in _objects(message["tool_calls"], "tool_calls")]
        for call in message["tool_calls"]:
            check_text(function_of(call).get("name"), "name")
        if not message["tool_calls"]:  # Templates that ask whether the key is there would lose the content.
            del message["tool_calls"]
    if message.get("weight", 1) not in (0, 1):
        raise DataError(f"message {number} has the weight {describe(message['weight'])}. Use 0 for no loss, or 1.")
    return message


def _check_part(part: Any, number: int, images: bool) -> dict[str, Any]:
    if isinstance(part, dict) and part.get("type") in ("image", "image_url"):
        if not images:
            raise DataError(
                f"message {number} has an image, but may hold only parts of the type text. JsonlDataset, PromptDataset "
                "and `generate` read images, for a model with a vision tower and an image processor, such as SmolVLM."
            )
        return {"type": "image", "source": next((part[key] for key in _SOURCES if part.get(key) is not None), None)}
    if not isinstance(part, dict) or part.get("type", "text") != "text":
        raise DataError(f"message {number} has the part {describe(part)}, but may hold only parts of the type text.")
    return {"type": "text", "text": check_text(part.get("text"), "text")}


def _from_sharegpt(message: dict[str, Any], number: int) -> dict[str, Any]:
    speaker, value = check_text(message.pop("from"), "from").lower(), message.pop("value")
    if speaker != "function_call":
        return {"role": _SPEAKERS.get(speaker, speaker), "content": value, **message}
    calls = _from_json(value)
    functions = _objects([calls] if isinstance(calls, dict) else calls, f"value of message {number}")
    return {"role": "assistant", "tool_calls": [{"type": "function", "function": one} for one in functions], **message}


def chat_of(row: Mapping[str, Any], form: tuple[str, ...], images: bool = False) -> list[dict[str, Any]]:
    """The checked chat in a row of this form. A prompt's own assistant turns get the weight 0."""
    first, *answer = form
    if first == "messages":
        return check_messages(row[first], images=images)
    if first == "prompt":
        given = _turns(row, first, "user", images)
        messages = [{**turn, "weight": 0} if turn["role"] == "assistant" else turn for turn in given]
        messages += [turn for name in answer for turn in _turns(row, name, "assistant", images)]
    elif first == "instruction":
        history = row.get("history") or []
        if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise DataError(f'"history" must be a list of [instruction, output] pairs, not {describe(history)}.')
        texts = [*(text for pair in history for text in pair), instruction_of(row), *(row[name] for name in answer)]
        messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    else:
        messages = row[first]
    messages = check_messages(messages, first, images=images)
    if row.get("system") and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": check_text(row["system"], "system")})
    return messages


def instruction_of(row: Mapping[str, Any]) -> str:
    """An Alpaca row's instruction, with its input on the next line."""
    return "\n".join(filter(None, (check_text(row.get(name, ""), name) for name in ("instruction", "input"))))


def _turns(row: Mapping[str, Any], field: str, role: str, images: bool) -> list[dict[str, Any]]:
    if isinstance(row[field], list):
        return check_messages(row[field], field, images=images)
    return [{"role": role, "content": check_text(row[field], field)}]


def template_variables(row: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """A row's `tools` and `chat_template_kwargs`, over the dataset's."""
    own = _from_json(row.get("chat_template_kwargs") or {})
    if not isinstance(own, dict):
        raise DataError(f'"chat_template_kwargs" must be an object, not {describe(own)}.')
    variables = {**(defaults or {}), **_without_nulls(own)}
    for name in _OURS_TO_SET:
        if name in variables:
            raise DataError(f'chat_template_kwargs cannot set "{name}". Remove it.')
    if (tools := row.get("tools", variables.get("tools"))) not in (None, ""):
        variables["tools"] = _objects(tools, "tools")
    return variables


def _objects(value: Any, field: str) -> list[dict[str, Any]]:
    """Arrow datasets keep what has no fixed schema as JSON text: the whole list, or each item."""
    items = _from_json(value)
    items = [_from_json(item) for item in items] if isinstance(items, list) else [None]
    if not all(isinstance(item, dict) for item in items):
        raise DataError(f'"{field}" must be a list of objects, or its JSON text, not {describe(value)}.')
    return items


def _from_json(value: Any) -> Any:
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}
