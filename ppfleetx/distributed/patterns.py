"""Finding the layers that a plan names."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from paddle import nn

from ppfleetx.config.suggest import nearest
from ppfleetx.errors import ModuleError


def find_layers(model: Any, patterns: Iterable[str], field: str) -> dict[str, nn.Layer]:
    """The layers by name, pattern by pattern in the model's order. `field` is the plan's, for messages."""
    if not isinstance(model, nn.Layer):
        raise ModuleError(f"A plan names sublayers of module.model, which is a {type(model).__name__}, not a layer.")
    if isinstance(patterns, str):
        raise ModuleError(f"Plan.{field} is a list of names. Write {field}=[{patterns!r}].")
    layers = dict(named_layers(model))
    found: dict[str, nn.Layer] = {}
    for pattern in patterns:
        matches = {name: layer for name, layer in layers.items() if _matches(pattern, name)}
        if not matches:
            raise ModuleError(
                f"Plan.{field} names {pattern!r}, but the model has no such layer. {_hint(pattern, layers)}"
            )
        found |= matches
    return found


def named_layers(layer: nn.Layer, prefix: str = "") -> Iterator[tuple[str, nn.Layer]]:
    """Every sublayer under each of its names. Paddle's own listing gives a shared layer only its first."""
    for key, child in layer._sub_layers.items():
        if child is not None:
            yield prefix + key, child
            yield from named_layers(child, f"{prefix}{key}.")


def is_within(name: str, outer: str) -> bool:
    return name == outer or name.startswith(outer + ".")


def _matches(pattern: str, name: str) -> bool:
    wanted, parts = pattern.split("."), name.split(".")
    return len(wanted) == len(parts) and all(want in ("*", part) for want, part in zip(wanted, parts, strict=True))


def _hint(pattern: str, names: Iterable[str]) -> str:
    known = dict.fromkeys(".".join("*" if part.isdigit() else part for part in name.split(".")) for name in names)
    if match := nearest(pattern, known):
        return f"Did you mean {match!r}?"
    return f"Names are counted from module.model, as in {', '.join(map(repr, list(known)[:5]))}."
