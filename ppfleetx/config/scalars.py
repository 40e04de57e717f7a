"""What an unquoted YAML value means.

YAML 1.1, which PyYAML follows, reads `1e-4` as text, `010` as 8 and `1:30` as 90. These rules give what was meant.
"""

from __future__ import annotations

import re
from typing import Any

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
