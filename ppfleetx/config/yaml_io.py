"""YAML text to plain values and back, with the line of every key and limits on what a file may ask for."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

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
_TAGS = ("", "str", "int", "float", "bool", "null", "map", "seq")
_BACKSLASH = "within double quotes a backslash starts an escape. Use single quotes."
# From web pages and Chinese keyboards: they look like the space and the colon.
_ODD_CHARACTER = re.compile("[\xa0\u200b\u3000\uff1a]")


@dataclass
class Parsed:
    value: Any
    lines: dict[KeyPath, int]
    """The line of each key and list item within the value."""


def parse_yaml(text: str, source: str, *, name_lines: bool = True) -> Parsed:
    """Read one document. Messages begin with `source`."""
    try:
        return _Loader(text, name_lines).parse_document()
    except _Mistake as error:
        line, problem = error.args
    except yaml.MarkedYAMLError as error:
        line, problem = _explain(error, text, name_lines)
    except (ValueError, OverflowError):  # PyYAML passes any \U escape to `chr`.
        line, problem = text.count("\n", 0, max(text.find("\\U"), 0)) + 1, _BACKSLASH
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        problem = f"the control character {text[error.position]!r} is not allowed. Remove it."
    raise ConfigError(f"{source}, line {line}: {problem}" if name_lines else f"{source}: {problem}")


class _Mistake(Exception):
    """A line, and what is wrong on it."""


class _Loader(yaml.SafeLoader):
    """Checks each node as it is composed, so that a limit is met before the memory is spent."""

    DEFAULT_SCALAR_TAG = ""  # type: ignore[misc]

    def __init__(self, text: str, name_lines: bool) -> None:
        super().__init__(text)
        self.yaml_implicit_resolvers = {}  # `read_scalar` decides.
        self._name_lines, self._depth, self._values = name_lines, 0, 0

    def parse_document(self) -> Parsed:
        if not self.check_node():
            return Parsed(None, {})
        root = self.get_node()
        while self.check_node():
            line = _line(self.peek_event())
            if self.construct_document(self.get_node()) is not None:
                raise _Mistake(line, "`---` starts a second document. A config is one document: remove that line.")
        return Parsed(plain(self.construct_document(root)), dict(_lines(root)))  # `plain` copies each alias.

    def compose_node(self, parent: Any, index: Any) -> Any:
        event, aliased = self.peek_event(), []
        if isinstance(parent, yaml.MappingNode) and index is None:
            return _key_node(self.get_event())
        if not isinstance(event, yaml.AliasEvent):
            self.anchors.pop(event.anchor, None)  # YAML lets a name be used again, and PyYAML does not.
        elif (anchored := self.anchors.get(str(event.anchor))) and anchored.end_mark:
            aliased = [len(path) for path, _ in _lines(anchored)]
        else:
            raise _Mistake(_line(event), f"*{event.anchor} names no finished anchor above it. Put text in quotes.")
        if (tag := (getattr(event, "tag", None) or "").removeprefix(_STANDARD_TAG)) not in _TAGS:
            raise _Mistake(_line(event), f"the tag {tag} is not allowed: a config holds plain values only.")
        self._values += 1 + len(aliased)
        if self._values > MAX_VALUES:
            raise _Mistake(_line(event), f"a config may hold {MAX_VALUES:,} values, with its aliases expanded.")
        if self._depth + max(aliased, default=0) > MAX_DEPTH:
            raise _Mistake(_line(event), f"a config may be nested {MAX_DEPTH} deep.")
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Merges here, as PyYAML's releases differ in which value wins, and some drop a second `<<`."""
        node = super().compose_mapping_node(anchor)
        pairs: dict[Any, tuple[yaml.Node, yaml.Node]] = {}
        for key, item in sorted(node.value, key=lambda pair: pair[0].tag == "merge"):
            if key.tag == "merge":
                for other in item.value if item.id == "sequence" else [item]:
                    if other.id != "mapping":
                        raise _Mistake(_line(key), "`<<` merges a mapping, or a list of mappings.")
                    pairs |= {name: pair for pair in other.value if (name := _scalar(pair[0])) not in pairs}
                continue
            first, value = pairs.setdefault(_scalar(key), (key, item))
            values = [repr(_scalar(one)) for one in (item, value) if isinstance(one, yaml.ScalarNode)]
            is_repeated = len(values) == 2 and values[0] == values[1]
            if first is not key and not is_repeated:
                earlier = f" (first on line {_line(first)})" if self._name_lines else ""
                raise _Mistake(_line(key), f"{key.value} is set twice{earlier}. Keep one.")
        node.value = list(pairs.values())
        return node

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        return _scalar(node) if node.id == "scalar" else super().construct_object(node, deep)


def _key_node(event: Any) -> yaml.ScalarNode:
    """A key is text, even `on` or `1e3`, unless it is `<<` or a plain integer."""
    if not isinstance(event, yaml.ScalarEvent):
        raise _Mistake(_line(event), "a key must be a word. Put text that begins with a bracket in quotes.")
    unquoted = "" if event.style else event.value
    if odd := _ODD_CHARACTER.search(unquoted):
        raise _Mistake(_line(event), _odd_character(odd[0]))
    tag = "merge" if unquoted == "<<" else "int" if re.fullmatch(r"-?(0|[1-9][0-9]{0,17})", unquoted) else "str"
    return yaml.ScalarNode(tag, event.value, event.start_mark)  # type: ignore[arg-type]


def _scalar(node: yaml.ScalarNode) -> Any:
    tag = node.tag.removeprefix(_STANDARD_TAG)
    value = node.value if tag == "str" or (not tag and node.style) else read_scalar(node.value)
    return float(value) if tag == "float" and type(value) is int else value


def _lines(node: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, int]]:
    if isinstance(node, yaml.MappingNode):
        children = [(_scalar(key), key, item) for key, item in node.value]
    else:
        children = [(index, item, item) for index, item in enumerate(node.value if node.id == "sequence" else ())]
    for key, start, item in children:
        yield (*path, key), _line(start)
        yield from _lines(item, (*path, key))


def _explain(error: yaml.MarkedYAMLError, text: str, name_lines: bool) -> tuple[int, str]:
    problem = error.problem or "unreadable"
    unfinished = error.context in ("while scanning a quoted scalar", "while scanning a simple key")
    mark = error.context_mark if unfinished else error.problem_mark
    line = mark.line + 1 if mark else 1
    if "'\\t'" in problem:
        return line, "YAML does not allow a tab here. Use spaces."
    near = text.split("\n")[max(line - 2, 0) : line]
    for number, written in enumerate(near, start=line - len(near) + 1):
        if odd := _ODD_CHARACTER.search(written):
            return number, _odd_character(odd[0])
    if near and near[-1].startswith("```"):
        return line, "``` belongs to Markdown. Remove it."
    if "escape" in problem:
        return line, _BACKSLASH
    if "flow" in (error.context or "") and error.context_mark and error.context != "while parsing a flow node":
        return error.context_mark.line + 1, f"a bracket is not closed, or a comma is missing ({problem})."
    if error.context == "while scanning a quoted scalar":
        return line, "a quote is not closed."
    hint = "Check the indentation, and that each key is followed by a colon and a space."
    return line, f"not valid YAML: {problem}. {hint if name_lines else 'Put text in quotes.'}"


def key_paths(value: Any, path: KeyPath = ()) -> Iterator[KeyPath]:
    """`path`, and the path of everything within the value there."""
    yield path
    if isinstance(value, Mapping | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from key_paths(item, (*path, key))


def _odd_character(character: str) -> str:
    return f"YAML gives no meaning to the {unicodedata.name(character).lower()} here. Use plain spaces and colons."


def _line(node: Any) -> int:
    return int(node.start_mark.line) + 1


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
