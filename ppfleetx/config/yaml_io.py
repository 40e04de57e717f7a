"""YAML text to plain values and back, with the line of every key and limits on what a file may ask for."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import yaml

from ppfleetx.config.attrdict import plain
from ppfleetx.errors import ConfigError

# What an unquoted YAML value means.
#
# YAML 1.1, which PyYAML follows, reads `1e-4` as text, `010` as 8 and `1:30` as 90. These rules give what was meant.

_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}")
_HEXADECIMAL = re.compile(r"[-+]?0x[0-9a-fA-F]+")
_FLOAT = re.compile(rf"[-+]?(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][-+]?[0-9]+)?")
_LONGEST_NUMBER = 400
_WORDS: dict[str, Any] = {
    spelling: value
    for words, value in [
        (("", "~", "null"), None),
        (("true", "yes", "on"), True),
        (("false", "no", "off"), False),
        ((".inf", "+.inf"), float("inf")),
        (("-.inf",), float("-inf")),
        ((".nan",), float("nan")),
    ]
    for word in words
    for spelling in (word, word.title(), word.upper())
} | {"None": None, ".NaN": float("nan")}


def read_number(text: str) -> int | float | None:
    if len(text) > _LONGEST_NUMBER:
        return None
    if _INTEGER.fullmatch(text):
        return int(text)
    if _HEXADECIMAL.fullmatch(text):
        return int(text, 16)
    return float(text) if _FLOAT.fullmatch(text) else None


def read_scalar(text: str) -> Any:
    if text in _WORDS:
        return _WORDS[text]
    if text.startswith("(") and text.endswith(")") and "," in text:  # PaddleFleetX reads Python's tuples.
        numbers = [read_number(item.strip()) for item in text[1:-1].rstrip().removesuffix(",").split(",")]
        return text if None in numbers else numbers
    number = read_number(text)
    return text if number is None else number


MAX_DEPTH = 32
MAX_VALUES = 100_000
"""Counted after aliases are expanded."""

KeyPath = tuple[Any, ...]
_STANDARD_TAG = "tag:yaml.org,2002:"
_MERGE_KEY = object()
_BACKSLASH = "within double quotes a backslash starts an escape. Use single quotes."
# From web pages and Chinese keyboards: they look like the space and the colon.
_ODD_CHARACTER = re.compile("[\xa0\u200b\u3000\uff1a]")


@dataclass
class Parsed:
    value: Any
    lines: dict[KeyPath, int] = field(default_factory=dict)
    """The line of each key and list item within the value."""


def parse_yaml(text: str, source: str, *, name_lines: bool = True) -> Parsed:
    """Read one document. Messages begin with `source`."""
    reader = _Reader(text, source, name_lines)
    try:
        return reader.document()
    except yaml.MarkedYAMLError as error:
        reader.explain(error)
    except ConfigError:
        raise
    except (ValueError, OverflowError):  # PyYAML passes any \U escape to `chr`.
        line = text.count("\n", 0, max(text.find("\\U"), 0)) + 1
        reader.fail(line, _BACKSLASH)
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        reader.fail(line, f"the control character {text[error.position]!r} is not allowed. Remove it.")


class _Reader:
    """Builds values from PyYAML's events, so that a limit is met before the memory is spent."""

    def __init__(self, text: str, source: str, name_lines: bool) -> None:
        self.text = text
        self.source = source
        self.name_lines = name_lines
        self.events: Iterator[Any] = yaml.parse(text, Loader=yaml.SafeLoader)
        self.anchors: dict[str, Parsed] = {}
        self.values_read = 0

    def document(self) -> Parsed:
        next(self.events)
        if isinstance(next(self.events), yaml.StreamEndEvent):
            return Parsed(None)
        parsed = self._node(next(self.events), 0)
        next(self.events)
        while isinstance(event := next(self.events), yaml.DocumentStartEvent):
            if self._node(next(self.events), 0).value is not None:
                self.fail(_line(event), "`---` starts a second document. A config is one document: remove that line.")
            next(self.events)
        return parsed

    def fail(self, line: int, problem: str) -> NoReturn:
        place = f"{self.source}, line {line}" if self.name_lines else self.source
        raise ConfigError(f"{place}: {problem}") from None

    def explain(self, error: yaml.MarkedYAMLError) -> NoReturn:
        problem = error.problem or "unreadable"
        unfinished = error.context in ("while scanning a quoted scalar", "while scanning a simple key")
        mark = error.context_mark if unfinished else error.problem_mark
        line = mark.line + 1 if mark else 1
        if "'\\t'" in problem:
            self.fail(line, "YAML does not allow a tab here. Use spaces.")
        near = self.text.split("\n")[max(line - 2, 0) : line]
        for number, text in enumerate(near, start=line - len(near) + 1):
            if odd := _ODD_CHARACTER.search(text):
                self.fail(number, _mend_character(odd[0]))
        if near and near[-1].startswith("```"):
            self.fail(line, "``` belongs to Markdown. Remove it.")
        if "escape" in problem:
            self.fail(line, _BACKSLASH)
        if "flow" in (error.context or "") and error.context_mark and error.context != "while parsing a flow node":
            self.fail(error.context_mark.line + 1, f"a bracket is not closed, or a comma is missing ({problem}).")
        if error.context == "while scanning a quoted scalar":
            self.fail(line, "a quote is not closed.")
        hint = "Check the indentation, and that each key is followed by a colon and a space."
        self.fail(line, f"not valid YAML: {problem}. {hint if self.name_lines else 'Put text in quotes.'}")

    def _node(self, event: Any, depth: int) -> Parsed:
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event, depth)
        self._count(event, 1, depth)
        tag = (event.tag or "").removeprefix(_STANDARD_TAG)
        if tag not in ("", "str", "int", "float", "bool", "null", "map", "seq"):
            self.fail(_line(event), f"the tag {tag} is not allowed: a config holds plain values only.")
        if isinstance(event, yaml.MappingStartEvent):
            parsed = self._mapping(depth)
        elif isinstance(event, yaml.SequenceStartEvent):
            parsed = self._sequence(depth)
        else:
            is_text = tag == "str" or (not tag and event.style is not None)
            value = event.value if is_text else read_scalar(event.value)
            parsed = Parsed(float(value) if tag == "float" and type(value) is int else value)
        if event.anchor:
            self.anchors[event.anchor] = parsed
        return parsed

    def _alias(self, event: Any, depth: int) -> Parsed:
        if event.anchor not in self.anchors:
            self.fail(_line(event), f"*{event.anchor} names no finished anchor above it. Put text in quotes.")
        anchored = self.anchors[event.anchor]
        self._count(event, 1 + len(anchored.lines), depth + max(map(len, anchored.lines), default=0))
        return Parsed(plain(anchored.value), anchored.lines)

    def _count(self, event: Any, values: int, depth: int) -> None:
        self.values_read += values
        if self.values_read > MAX_VALUES:
            self.fail(_line(event), f"a config may hold {MAX_VALUES:,} values, with its aliases expanded.")
        if depth > MAX_DEPTH:
            self.fail(_line(event), f"a config may be nested {MAX_DEPTH} deep.")

    def _sequence(self, depth: int) -> Parsed:
        parsed = Parsed([])
        while not isinstance(event := next(self.events), yaml.SequenceEndEvent):
            item = self._node(event, depth + 1)
            _note_lines(parsed, len(parsed.value), _line(event), item)
            parsed.value.append(item.value)
        return parsed

    def _mapping(self, depth: int) -> Parsed:
        parsed = Parsed({})
        merged: list[tuple[int, Any]] = []
        while not isinstance(event := next(self.events), yaml.MappingEndEvent):
            key = self._key(event)
            item = self._node(next(self.events), depth + 1)
            if key is _MERGE_KEY:
                merged += [(_line(event), one) for one in (item.value if type(item.value) is list else [item.value])]
            elif key in parsed.value:
                earlier = f" (first on line {parsed.lines[key,]})" if self.name_lines else ""
                self.fail(_line(event), f"{key} is set twice{earlier}. Keep one.")
            else:
                parsed.value[key] = item.value
                _note_lines(parsed, key, _line(event), item)
        for line, mapping in merged:
            if not isinstance(mapping, dict):
                self.fail(line, "`<<` merges a mapping, or a list of mappings.")
            for key in [key for key in mapping if key not in parsed.value]:
                parsed.value[key] = mapping[key]
                parsed.lines.update(dict.fromkeys(key_paths(mapping[key], (key,)), line))
        return parsed

    def _key(self, event: Any) -> Any:
        if not isinstance(event, yaml.ScalarEvent):
            self.fail(_line(event), "a key must be a word. Put text that begins with a bracket in quotes.")
        text: str = event.value
        if event.style is not None:
            return text
        if text == "<<":
            return _MERGE_KEY
        if odd := _ODD_CHARACTER.search(text):
            self.fail(_line(event), _mend_character(odd[0]))
        return int(text) if re.fullmatch(r"-?(0|[1-9][0-9]{0,17})", text) else text


def key_paths(value: Any, path: KeyPath = ()) -> Iterator[KeyPath]:
    """`path`, and the path of everything within the value there."""
    yield path
    if isinstance(value, Mapping | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from key_paths(item, (*path, key))


def _note_lines(parent: Parsed, key: Any, line: int, child: Parsed) -> None:
    parent.lines[key,] = line
    parent.lines.update({(key, *path): inner for path, inner in child.lines.items()})


def _mend_character(character: str) -> str:
    return f"YAML gives no meaning to the {unicodedata.name(character).lower()} here. Use plain spaces and colons."


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


class _Writer(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def text(self, value: str) -> yaml.Node:
        # PyYAML quotes what it would misread itself, which is not all that `read_scalar` would.
        needs_escapes = not value.isprintable() or _ODD_CHARACTER.search(value)
        style = '"' if needs_escapes else None if isinstance(read_scalar(value), str) else "'"
        return self.represent_scalar(f"{_STANDARD_TAG}str", value, style)

    def items(self, value: list[Any]) -> yaml.Node:
        on_one_line = not any(isinstance(item, dict | list) for item in value)
        return self.represent_sequence(f"{_STANDARD_TAG}seq", value, flow_style=on_one_line)

    def python_object(self, value: Any) -> yaml.Node:
        if hasattr(value, "__qualname__"):
            return self.text(f"{value.__module__}:{value.__qualname__}")
        return self.text(os.fsdecode(value) if isinstance(value, os.PathLike) else repr(value))


_Writer.add_representer(str, _Writer.text)
_Writer.add_representer(list, _Writer.items)
_Writer.add_representer(None, _Writer.python_object)  # type: ignore[arg-type]


def format_yaml(value: Any) -> str:
    """Text from which `parse_yaml` gives the value back."""
    return yaml.dump(plain(value), Dumper=_Writer, sort_keys=False, allow_unicode=True, width=120)
