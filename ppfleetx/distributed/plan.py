"""The declaration of how a model may be split, and finding the layers that it names."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from paddle import nn

from ppfleetx import paddle_private as private
from ppfleetx.errors import ModuleError, nearest


@dataclass(frozen=True)
class Plan:
    """Names sublayers of `module.model` by structural name, where `*` stands for one part: `layers.*.mlp.up`."""

    column: Sequence[str] = ()
    """Linear layers split by output feature. Their output stays split."""

    row: Sequence[str] = ()
    """Linear layers split by input feature. They take a split input, and their output is whole."""

    vocabulary: Sequence[str] = ()
    """Embeddings and output heads split by token. The degree need not divide the vocabulary."""

    sections: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """For a column layer that joins several projections, such as q, k and v: their widths. Each is split alone."""

    divisible: Mapping[str, int] = field(default_factory=dict)
    """Counts that `mp_degree` must divide, such as attention heads, by the name that an error should give."""

    partial: Sequence[str] = ()
    """Layers with whole weights that run between a column and a row layer, such as a norm of each attention head."""

    sequence: Sequence[str] = ()
    """Consecutive blocks, each taking and returning [batch, length, width], that `sequence_parallel` may split."""

    stages: Sequence[str] = ()
    """The units of a pipeline, in the order in which they run. Each passes one tensor to the next."""

    head: Sequence[str] = ()
    """Layers that `loss_from_output` calls. They live on the last pipeline stage."""

    experts: Sequence[str] = ()
    """`Experts` layers. `ep_degree` spreads their experts over the ranks, and `mp_degree` splits each expert."""

    unsharded: Sequence[str] = ()
    """Layers whose weights, gradients and optimizer state no sharding stage splits."""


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


def find_blocks(module: Any) -> list[nn.Layer]:
    """The units of the plan's pipeline, or else the members of the outermost lists of layers."""
    if not isinstance(module.model, nn.Layer):
        return members_of_lists(module)
    if (plan := module.parallel_plan()) is not None and plan.stages:
        return list(find_layers(module.model, plan.stages, "stages").values())
    return members_of_lists(module.model)


def members_of_lists(layer: nn.Layer) -> list[nn.Layer]:
    """Of the outermost lists of layers, the members with weights."""
    if isinstance(layer, nn.LayerList | nn.Sequential):
        members = [
            block
            for child in layer.children()
            for block in (members_of_lists(child) if isinstance(child, nn.LayerList) else [child])
        ]
    else:
        members = [block for child in layer.children() for block in members_of_lists(child)]
    return list({id(block): block for block in members if block.parameters()}.values())


def named_layers(layer: nn.Layer, prefix: str = "") -> Iterator[tuple[str, nn.Layer]]:
    """Every sublayer under each of its names. Paddle's own listing gives a shared layer only its first."""
    for key, child in private.own_sublayers.of(layer).items():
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
