"""LoRA: frozen weights, each with a trained correction of low rank that is merged into it afterwards."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import paddle
from paddle import nn

from ppfleetx import device, ops
from ppfleetx import paddle_private as private
from ppfleetx.checkpoint import Checkpoint
from ppfleetx.config.schema.model import LoraKeys
from ppfleetx.distributed.plan import Plan
from ppfleetx.distributed.slices import ArraySource, Box, TensorSource
from ppfleetx.models.hf.weight_names import Weights
from ppfleetx.ops.layers import Linear
from ppfleetx.ops.reference import ACTIVATIONS

_PARTS = ("base.weight", "base.bias", "lora_a.weight", "lora_b.weight")


class LoraLinear(nn.Layer):
    """Three plain layers, so that a plan can split them."""

    def __init__(self, base: Linear, settings: LoraKeys) -> None:
        super().__init__()
        inputs, outputs = base.weight.shape
        self.activation, base.activation = base.activation, None
        self.base = base
        bound = 1 / math.sqrt(inputs)
        self.lora_a = Linear(inputs, settings.rank, bias=False, weight_attr=nn.initializer.Uniform(-bound, bound))
        self.lora_b = Linear(settings.rank, outputs, bias=False, weight_attr=nn.initializer.Constant(0.0))
        self.scale = _scale(settings)

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        total = ops.add(self.base(x), self.lora_b(ops.to_float32(self.lora_a(x)) * self.scale))
        return ACTIVATIONS[self.activation](total)


def add_adapters(model: Any, settings: LoraKeys) -> None:
    for parameter in model.parameters():
        parameter.stop_gradient = True
    for block in model.layers:
        for target in dict.fromkeys(settings.targets):
            owner, name = target.split(".")
            setattr(getattr(block, owner), name, LoraLinear(getattr(getattr(block, owner), name), settings))


def adapted_plan(plan: Plan, settings: LoraKeys) -> Plan:
    """The factor on the split side of a layer is split with it. The other is whole on every rank."""
    adapted = {f"layers.*.{target}" for target in settings.targets}

    def parts(pattern: str, factor: str) -> list[str]:
        return [f"{pattern}.base", f"{pattern}.{factor}"] if pattern in adapted else [pattern]

    return dataclasses.replace(
        plan,
        column=[part for pattern in plan.column for part in parts(pattern, "lora_b")],
        row=[part for pattern in plan.row for part in parts(pattern, "lora_a")],
        sections={part: widths for pattern, widths in plan.sections.items() for part in parts(pattern, "lora_b")},
    )


def under_adapters(source: TensorSource, model: nn.Layer) -> Weights:
    """A plain model's weights, by the names that they have in `model`."""
    adapted = {name for name, layer in model.named_sublayers() if isinstance(layer, LoraLinear)}
    weights = Weights()
    for name in source.shapes():
        layer, _, kind = name.rpartition(".")
        weights.take(f"{layer}.base.{kind}" if layer in adapted else name, source, name)
    weights.left_out = {f"{layer}.{part}" for layer in adapted for part in _PARTS[2:]}
    return weights


def merged(checkpoint: Checkpoint) -> TensorSource:
    """The weights of the plain model that computes the same."""
    source, settings = checkpoint.weights(), (checkpoint.architecture or {}).get("lora")
    if settings is None:
        return source
    weights, scale = Weights(), _scale(LoraKeys.model_validate(settings))
    for name, shape in source.shapes().items():
        layer, part = _split(name)
        if part is None:
            weights.take(name, source)
        elif part == "base.bias":
            weights.take(f"{layer}.bias", source, name)
        elif part == "base.weight":
            weights.define(f"{layer}.weight", shape, functools.partial(_merge, source, layer, scale))
    return weights


def merge_each(weights: Iterator[tuple[str, np.ndarray]], settings: LoraKeys) -> Iterator[tuple[str, np.ndarray]]:
    """`merged`, for weights that arrive one at a time."""
    waiting: dict[str, dict[str, np.ndarray]] = {}
    for name, values in weights:
        layer, part = _split(name)
        if part in (None, "base.bias"):
            yield (name if part is None else f"{layer}.bias"), values
            continue
        waiting.setdefault(layer, {})[name] = values
        if len(waiting[layer]) == len(_PARTS) - 1:
            yield f"{layer}.weight", _merge_whole(waiting.pop(layer), layer, _scale(settings))


@contextlib.contextmanager
def merged_in_place(model: nn.Layer) -> Iterator[None]:
    """For the length of the block, each adapted layer is a plain one with the merged weight."""
    with contextlib.ExitStack() as stack:
        for owner in model.sublayers():
            for name, layer in list(owner.named_children()):
                if isinstance(layer, LoraLinear):
                    stack.callback(setattr, owner, name, layer)
                    setattr(owner, name, _plain(layer))
        yield


def _plain(layer: LoraLinear) -> Linear:
    arrays = {f".{name}": device.host_array(tensor) for name, tensor in layer.state_dict().items()}
    with paddle.LazyGuard():
        inputs, outputs = layer.base.weight.shape
        plain = Linear(inputs, outputs, bias=False, activation=layer.activation)
    private.set_values(plain.weight, _merge_whole(arrays, "", layer.scale))
    plain.bias, plain.training = layer.base.bias, layer.training
    return plain


def _scale(settings: LoraKeys) -> float:
    return (settings.alpha or settings.rank) / settings.rank


def _split(name: str) -> tuple[str, str | None]:
    part = next((part for part in _PARTS if name.endswith(f".{part}")), None)
    return (name, None) if part is None else (name.removesuffix(f".{part}"), part)


def _merge_whole(arrays: Mapping[str, np.ndarray], layer: str, scale: float) -> np.ndarray:
    return _merge(ArraySource(arrays), layer, scale, Box.whole(arrays[f"{layer}.base.weight"].shape))


def _merge(source: TensorSource, layer: str, scale: float, box: Box) -> np.ndarray:
    rank = source.shapes()[f"{layer}.lora_a.weight"][1]
    first = source.read(f"{layer}.lora_a.weight", box.along(1, 0, rank))
    second = source.read(f"{layer}.lora_b.weight", box.along(0, 0, rank))
    return source.read(f"{layer}.base.weight", box) + (first * scale) @ second
