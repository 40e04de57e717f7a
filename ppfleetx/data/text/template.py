"""Rendering a chat template as transformers does."""

from __future__ import annotations

import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ppfleetx.data.text.images import IMAGE_TOKEN
from ppfleetx.errors import DataError
from ppfleetx.log import notice

Messages = Sequence[Mapping[str, Any]]
Span = tuple[int, int]
Warn = Callable[[str], None]
"""Takes a clause about what happened to a chat, such as "the chat template leaves out the tools"."""

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_OPEN, _CLOSE = "\U0010fffa", "\U0010fffb"  # Private-use characters.
_PRINTED_PART = re.compile(r"""["']type["']: ?["']text["']""")


def warn_once(clause: str) -> None:
    notice(f"{clause[0].upper()}{clause[1:]}.")


class ChatTemplate:
    """A template with its variables: the tokenizer's special tokens, the tools, and any such as `enable_thinking`."""

    def __init__(self, source: str, special_tokens: Mapping[str, str], variables: Mapping[str, Any]) -> None:
        self._source, self._given = source, variables
        self._variables = {"tools": None, "documents": None, **special_tokens, **variables}
        self.has_generation_prompt = "add_generation_prompt" in source
        self.has_generation_tags = _has_generation_tags(source)

    def render(self, messages: Messages, prompt: bool = False, **changes: Any) -> str:
        try:
            template = _compile(self._source)
            return template.render(self._variables | changes, messages=messages, add_generation_prompt=prompt)
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, ArithmeticError, RecursionError) as error:
            raise DataError(f"The chat template failed on these messages: {error}") from error

    def fit(self, messages: Messages, prompt: bool = False, warn: Warn = warn_once) -> tuple[Messages, str]:
        """The messages in a form that this template reads, and their text. Their own form is tried first.

        Templates differ in whether content may be a list of parts, and whether arguments are an object or JSON text.
        """
        given = [_as_transformers_passes(message) for message in messages]
        failure, result = None, None
        for candidate in _forms_of(given):
            try:
                result = candidate, self.render(candidate, prompt)
            except DataError as error:
                failure = failure or error
                continue
            if _reads_parts(*result) and not _quotes_arguments(*result):
                break
        if result is None:
            assert failure is not None
            raise failure
        if any(_arguments_as_text(given)) and not any(_arguments_as_text(result[0])):
            warn("a tool call's arguments are JSON text, which is parsed because the chat template needs an object")
        self._check_variables(*result, prompt, warn)
        return result

    def generated(self, messages: Messages, text: str) -> list[Span]:
        """The ranges of `text` that `{% generation %}` encloses."""
        parts = re.split(f"({_OPEN}|{_CLOSE})", self.render(messages, _shows_generation=True))
        if "".join(parts[::2]) != text:
            raise DataError("the chat template changes text after its {% generation %} tags have marked it.")
        spans, starts, at = [], [], len(parts[0])
        for tag, part in zip(parts[1::2], parts[2::2], strict=True):
            if tag == _OPEN:
                starts.append(at)
            elif starts:
                spans.append((starts.pop(), at))
            at += len(part)
        return spans

    def _check_variables(self, messages: Messages, text: str, prompt: bool, warn: Warn) -> None:
        for name, value in self._given.items():
            if name == "tools" and value:
                with contextlib.suppress(DataError):
                    if self.render(messages, prompt, tools=None) == text:
                        warn("the chat template leaves out the tools, so the model is not shown them")
            elif name != "tools" and value is not None and name not in self._source:
                warn(f"the chat template has no variable {json.dumps(name)}, so that has no effect")


def function_of(call: Mapping[str, Any]) -> Mapping[str, Any]:
    """What holds a tool call's name and arguments."""
    return call["function"] if isinstance(call.get("function"), Mapping) else call


def with_function(call: Mapping[str, Any], **changes: Any) -> dict[str, Any]:
    changed = {**function_of(call), **changes}
    return changed if function_of(call) is call else {**call, "function": changed}


def _as_transformers_passes(message: Mapping[str, Any]) -> dict[str, Any]:
    fields = {key: value for key, value in message.items() if value is not None}
    reasoning = next((fields[key] for key in REASONING_FIELDS if key in fields), None)
    return fields if reasoning is None else {"thinking": reasoning, **fields, "reasoning_content": reasoning}


def _forms_of(messages: list[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    yield messages
    joined = [_with_text_content(message) for message in messages]
    for one in [messages] if joined == messages else [messages, joined]:
        if one is joined:
            yield one
        for convert in (_parsed, _serialized):
            if (other := [_with_arguments(message, convert) for message in one]) != one:
                yield other


def _with_text_content(message: dict[str, Any]) -> dict[str, Any]:
    content = message.get("content", "")
    if isinstance(content, list):
        content = "\n".join(part.get("text", IMAGE_TOKEN) for part in content)
    return message | {"content": content}


def _with_arguments(message: dict[str, Any], convert: Callable[[Any], Any]) -> dict[str, Any]:
    calls = [
        with_function(call, arguments=convert(function["arguments"])) if "arguments" in function else call
        for call in message.get("tool_calls", ())
        for function in [function_of(call)]
    ]
    return message | {"tool_calls": calls} if calls else message


def _parsed(arguments: Any) -> Any:
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        return json.loads(arguments or "{}")
    return arguments


def _serialized(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False, default=str)


def _arguments_as_text(messages: Messages) -> Iterator[str]:
    functions = (function_of(call) for message in messages for call in message.get("tool_calls", ()))
    return (function["arguments"] for function in functions if isinstance(function.get("arguments"), str))


def _quotes_arguments(messages: Messages, text: str) -> bool:
    """Whether JSON text was encoded once more, or was not written at all."""
    return any(one not in text or json.dumps(one, ensure_ascii=False) in text for one in _arguments_as_text(messages))


def _reads_parts(messages: Messages, text: str) -> bool:
    """A template that does not know parts prints the list, or skips it."""
    lists = [message["content"] for message in messages if isinstance(message.get("content"), list)]
    if not lists:
        return True
    return not _PRINTED_PART.search(text) and all(
        part.get("text", IMAGE_TOKEN).strip() in text for parts in lists for part in parts
    )


class _GenerationTag(Extension):
    """Some templates mark the assistant's text with `{% generation %}`."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        call = self.call_method("_enclose", [jinja2.nodes.ContextReference()])
        return jinja2.nodes.CallBlock(call, [], [], body).set_lineno(line)

    def _enclose(self, context: jinja2.runtime.Context, caller: Callable[[], str]) -> str:
        return f"{_OPEN}{caller()}{_CLOSE}" if context.get("_shows_generation") else caller()


@functools.lru_cache(maxsize=8)
def _has_generation_tags(source: str) -> bool:
    return bool(re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", re.sub(r"(?s)\{#.*?#\}", "", source)))


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _now(form: str) -> str:
    notice(
        "The chat template writes the current date, so the same messages give other tokens on another day. "
        "To repeat or resume a run exactly, replace strftime_now(...) in the template with a fixed date."
    )
    return datetime.now().strftime(form)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


@functools.lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=_now)
    return environment.from_string(source)
