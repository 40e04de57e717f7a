"""Reading tool calls from a model's text, in the form in which its chat template writes them."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, NoReturn

from ppfleetx.data.text.spans import shared_length
from ppfleetx.data.text.tokenizer import Tokenizer
from ppfleetx.errors import DataError

Tools = Mapping[str, Mapping[str, Any]]
"""The JSON schema of each function's parameters, by its name."""


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


_TYPE_NAMES: dict[type, str] = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_TYPE_NAMES |= {list: "array", dict: "object"}
_ARGUMENTS = {"probe_key_a": "probe_value_a", "probe_key_b": "probe_value_b"}
_PROBES = [Call("probe_one", _ARGUMENTS), Call("probe_two", _ARGUMENTS)]
_MARKUP = "a<b&\nc"
_TYPES = {"probe_key_a": "string", "probe_key_b": "string", "probe_key_c": "integer"}
_SCHEMA = {"type": "object", "properties": {key: {"type": kind, "description": "?"} for key, kind in _TYPES.items()}}


@dataclass(frozen=True)
class CallFormat:
    """What a template writes around calls. Special tokens are left out, as they are from generated text."""

    body: Literal["object", "json", "tags"]
    """A JSON object with the name and the arguments; or the name, and then JSON or a tag for each argument."""
    opening: str
    separator: str
    closing: str
    marks: tuple[str, ...] = ()
    """After the name; and with tags, before a key, after it, and after a value."""
    cdata: bool = False
    """Whether a value in tags may be wrapped as in XML."""

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> CallFormat | None:
        """Learnt from what the template makes of known calls. None if it has none, or they cannot be read back."""
        one, two = (_written(tokenizer, calls) for calls in (_PROBES[:1], _PROBES))
        if (found := _find_probe(one, "probe_one")) is None:
            return None
        body, start, end, marks = found
        second = _find_probe(two, "probe_two")
        separator = two[end : second[1]] if second else one[end:] + one[:start]
        check = [Call("probe_check", {"probe_key_a": "7", "probe_key_b": _MARKUP, "probe_key_c": 7})]
        text = _written(tokenizer, check)
        learnt = cls(body, one[:start], separator, one[end:], marks, cdata=f"<![CDATA[{_MARKUP}]]>" in text)
        return learnt if learnt.read(text, {"probe_check": _SCHEMA}) == check else None

    def beginnings(self, tools: Tools) -> list[str]:
        """How a call starts, without white space."""
        if self.body == "object":
            return [_compact(self.opening) + '{"']
        return [_compact(self.opening + name + self.marks[0]) + "{" * (self.body == "json") for name in tools]

    def read(self, text: str, tools: Tools) -> list[Call]:
        """The calls that all of `text` consists of, or none."""
        calls: list[Call] = []
        at, before = 0, self.opening
        with contextlib.suppress(ValueError, RecursionError):
            while not (calls and _compact(self.closing).startswith(_compact(text[at:]))):
                call, at = self._read_call(text, _past(before, text, at), tools)
                calls.append(call)
                before = self.separator
            return calls
        return []

    def _read_call(self, text: str, at: int, tools: Tools) -> tuple[Call, int]:
        if self.body == "object":
            fields, at = _json_object(text, at)
            name = fields.get("name")
            arguments: Any = next((fields[key] for key in ("arguments", "parameters", "args") if key in fields), {})
            arguments = _json_object(arguments, 0)[0] if isinstance(arguments, str) else arguments
        else:
            name = max((one for one in tools if text.startswith(one, at)), key=len, default="")
            at += len(name)
            if self.body == "json":
                arguments, at = _json_object(text, _past(self.marks[0], text, at))
            else:
                arguments, at = self._read_tags(text, at, tools.get(name, {}))
        if not (isinstance(name, str) and name in tools and isinstance(arguments, dict)):
            raise ValueError("not a call of one of the tools")
        json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode()  # Raises for 1e999 or half a character.
        return Call(name, arguments), at

    def _read_tags(self, text: str, at: int, parameters: Mapping[str, Any]) -> tuple[dict[str, Any], int]:
        """Values are plain text, so the tool's schema says which are JSON."""
        after_name, before_key, after_key, after_value = self.marks
        inside = r"<!\[CDATA\[(.*?)\]\]>|(.*?)" if self.cdata else "(.*?)"
        pattern = rf"{_loosely(before_key)}(\S+?){re.escape(after_key)}(?:{inside}){re.escape(after_value)}"
        arguments: dict[str, Any] = {}
        end, properties = _past(after_name, text, at), parameters.get("properties")
        while match := re.compile(pattern, re.DOTALL).match(text, end):
            key, value, end = match[1], match[match.lastindex or 2], match.end()
            schema = properties.get(key) if isinstance(properties, dict) else None
            arguments[key] = _typed(value, _types(schema, parameters)) if isinstance(schema, dict) else value
        return arguments, end


class CallReader:
    """Passes a reply's text on as it comes, but for what may turn out to be calls."""

    def __init__(self, form: CallFormat, tools: Tools) -> None:
        self._form, self._tools = form, tools
        self._beginnings = form.beginnings(tools)
        self._held = ""

    def add(self, text: str) -> str:
        text = self._held + text
        cut = len(text[: next(self._starts(text), len(text))].rstrip())
        self._held = text[cut:]
        return text[:cut]

    def finish(self) -> tuple[str, list[Call]]:
        """The text that was held back, and the calls that end it."""
        for start in self._starts(self._held):
            if calls := self._form.read(self._held[start:], self._tools):
                return self._held[:start].rstrip(), calls
        return self._held, []

    def _starts(self, text: str) -> Iterator[int]:
        firsts = {beginning[0] for beginning in self._beginnings}
        for start in (at for at, character in enumerate(text) if character in firsts):
            rest = _compact(text[start:])
            if any(rest.startswith(one) or one.startswith(rest) for one in self._beginnings):
                yield start


def _written(tokenizer: Tokenizer, given: list[Call]) -> str:
    """What the template writes for these calls, where it would write a reply's text."""
    tools = [{"type": "function", "function": {"name": "probe", "description": "?", "parameters": _SCHEMA}}]
    calls = [{"id": "probe0000", "type": "function", "function": call._asdict()} for call in given]
    try:
        template, asked = tokenizer.template({"tools": tools}), {"role": "user", "content": "?"}
        plain, text = (
            template.fit([asked, {"role": "assistant", **reply}], warn=lambda _: None)[1]
            for reply in ({"content": "\U0010fffd"}, {"content": "", "tool_calls": calls})
        )
    except DataError:
        return ""
    text = text[shared_length(plain, text) : len(text) - shared_length(plain[::-1], text[::-1])]
    for token in sorted(tokenizer.special_tokens.values(), key=len, reverse=True):
        text = text.replace(token, "")
    return text


def _find_probe(text: str, name: str) -> tuple[Any, int, int, tuple[str, ...]] | None:
    """The kind of the call's body, its start and end, and its marks."""
    if (at := text.find(name)) < 0:
        return None
    for start in (start for start in range(at) if text[start] == "{"):
        with contextlib.suppress(ValueError):
            fields, end = _json_object(text, start)
            if fields.get("name") == name:
                return "object", start, end, ()
    if match := re.compile(rf"{name}(.*?){_loosely(json.dumps(_ARGUMENTS))}", re.DOTALL).match(text, at):
        return "json", at, len(text[: match.end()].rstrip()), (match[1],)
    tags = r"{}(.+?){}(.+?){}(.+?){}\2{}".format(name, *(part for pair in _ARGUMENTS.items() for part in pair))
    if match := re.compile(tags, re.DOTALL).match(text, at):
        after_value = match[3][: shared_length(match[3], text[match.end() :])].rpartition(">")[0] + ">"
        before_key = match[3][len(after_value) :]
        marks = match[1].removesuffix(before_key), before_key, match[2], after_value
        return "tags", at, match.end() + len(after_value), marks
    return None


def _types(schema: Any, root: Mapping[str, Any]) -> set[str]:
    """The JSON types that a schema names, also through the unions and references that pydantic writes."""
    types: set[str] = set()
    waiting, followed = [schema], set()
    while waiting:
        if not isinstance(one := waiting.pop(), dict):
            continue
        types.update(map(str, _listed(one.get("type"))))
        types.update(_TYPE_NAMES[type(value)] for key in ("enum", "const") for value in _listed(one.get(key)))
        waiting += [part for key in ("anyOf", "oneOf", "allOf") for part in _listed(one.get(key))]
        if isinstance(reference := one.get("$ref"), str) and reference not in followed:
            followed.add(reference)
            target: Any = root
            for key in reference.split("/")[1:]:
                target = target.get(key) if isinstance(target, dict) else None
            waiting.append(target)
    return types | {"integer"} if "number" in types else types


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _typed(text: str, types: set[str]) -> Any:
    """Where a string is allowed, the text stays one unless it reads as another allowed type."""
    try:
        value = _JSON.decode({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text
    return value if "string" not in types or _TYPE_NAMES[type(value)] in types - {"string"} else text


def _compact(text: str) -> str:
    return "".join(text.split())


def _loosely(literal: str) -> str:
    """A pattern for it with any white space."""
    return r"\s*" + "".join(re.escape(character) + r"\s*" for character in _compact(literal))


def _past(literal: str, text: str, at: int) -> int:
    if (match := re.compile(_loosely(literal)).match(text, at)) is None:
        raise ValueError(f"expected {literal}")
    return match.end()


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


_JSON = json.JSONDecoder(parse_constant=_refuse_constant, strict=False)


def _json_object(text: str, at: int) -> tuple[dict[str, Any], int]:
    fields, end = _JSON.raw_decode(text, at)
    if not isinstance(fields, dict):
        raise ValueError("expected an object")
    return fields, end
