"""The one call that generation makes to a model, whether that is live or exported, and the cache that it fills."""

from __future__ import annotations

import itertools
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import nn

from ppfleetx import device, ops
from ppfleetx import paddle_private as private
from ppfleetx.data.text.images import Picture
from ppfleetx.errors import ModuleError
from ppfleetx.ops import bounds, precision
from ppfleetx.ops.cpu.decoder import PackedModel


class Cache:
    """The keys and values of earlier tokens, in buffers that are allocated ahead and written in place.

    Each layer's have the shape [slots, capacity, kv_heads, head_dim]. Every row ends at the same column, so a step
    writes one slice and attends to one view. What lies before a row's own first column is finite, and hidden from
    attention by `starts`.
    """

    def __init__(self, slots: int, capacity: int) -> None:
        self.slots = slots
        self.capacity = capacity
        self.end = 0
        # Shapes and dtype are taken from the first keys seen, so they follow the precision and tensor parallelism.
        self._layers: dict[int, tuple[paddle.Tensor, ...]] = {}
        self._rows = self._first = self._written = 0

    @property
    def nbytes(self) -> int:
        buffers = [buffer for pair in self._layers.values() for buffer in pair]
        return sum(math.prod(buffer.shape) * buffer.element_size() for buffer in buffers)

    def begin_step(self, rows: int, first: int, count: int) -> None:
        """The next forward pass adds `count` columns to the first `rows` rows, and sees the columns from `first`."""
        self._rows, self._first, self._written = rows, first, self.end
        self.end += count

    def extend(self, layer: int, keys: paddle.Tensor, values: paddle.Tensor) -> tuple[paddle.Tensor, paddle.Tensor]:
        key_buffer, value_buffer = self._layers.get(layer) or self._allocate(layer, keys.shape[2:], keys.dtype)
        key_buffer[: self._rows, self._written : self.end] = keys
        value_buffer[: self._rows, self._written : self.end] = values
        return key_buffer[: self._rows, self._first : self.end], value_buffer[: self._rows, self._first : self.end]

    def views(self, layer: int, kv_heads: int, head_dim: int, dtype: paddle.dtype) -> list[paddle.Tensor]:
        """The views that `extend` returns, for a kernel that writes this step's columns itself."""
        buffers = self._layers.get(layer) or self._allocate(layer, [kv_heads, head_dim], dtype)
        return [buffer[: self._rows, self._first : self.end] for buffer in buffers]

    def past(self, layer: int) -> list[paddle.Tensor]:
        """The keys and values that this step sees, without its own. Empty if there are none."""
        if self._first == self._written:
            return []
        return [buffer[: self._rows, self._first : self._written] for buffer in self._layers[layer]]

    def resized(self, slots: int, capacity: int, end: int, *, rows: int, length: int) -> Cache:
        """A cache whose first `rows` rows end at `end`, with the last `length` columns of these. This one is spent."""
        resized = Cache(slots, capacity)
        resized.end = end
        while rows and self._layers:  # Layer by layer, so that both are never whole at once.
            layer, buffers = self._layers.popitem()
            for old, new in zip(buffers, resized._allocate(layer, buffers[0].shape[2:], buffers[0].dtype), strict=True):
                new[:rows, end - length : end] = old[:rows, self.end - length : self.end]
        return resized

    def insert(self, row: int, other: Cache, spans: Sequence[range]) -> None:
        """Fill the rows from `row` on with ranges of the columns of `other`, which are counted through its rows."""
        longest = max(map(len, spans))
        columns = [np.maximum(np.arange(span.stop - longest, span.stop), span.start) for span in spans]
        index = device.to_tensor(np.concatenate(columns))
        for layer, sources in other._layers.items():
            buffers = self._layers.get(layer) or self._allocate(layer, sources[0].shape[2:], sources[0].dtype)
            for source, buffer in zip(sources, buffers, strict=True):
                block = paddle.gather(source.flatten(0, 1), index).reshape([len(spans), longest, *source.shape[2:]])
                buffer[row : row + len(spans), self.end - longest : self.end] = block

    def move(self, source: int, target: int, length: int) -> None:
        """Copy the last `length` columns of one row over another's."""
        for buffers in self._layers.values():
            for buffer in buffers:
                buffer[target, self.end - length : self.end] = buffer[source, self.end - length : self.end]

    def _allocate(self, layer: int, heads: Sequence[int], dtype: paddle.dtype) -> tuple[paddle.Tensor, ...]:
        shape = [self.slots, self.capacity, *heads]
        self._layers[layer] = (paddle.zeros(shape, dtype), paddle.zeros(shape, dtype))
        return self._layers[layer]


class StepInputs(NamedTuple):
    input_ids: paddle.Tensor
    position_ids: paddle.Tensor
    starts: paddle.Tensor
    wanted: paddle.Tensor


class Decoder(ABC):
    vocab_size: int
    max_positions: int
    eos_ids: tuple[int, ...]
    reads_images = False
    """Whether it has `EagerDecoder.image_features`, and its `logits` takes them."""

    @abstractmethod
    def logits(self, step: StepInputs, cache: Cache) -> paddle.Tensor:
        """Add [rows, length] tokens to `cache`. Returns float32 logits for `wanted`, indices into the flat tokens."""

    def packed(self) -> PackedModel | None:
        """What runs in place of `logits`, with the weights of this moment."""
        return None

    def version(self) -> Hashable:
        """It changes with the weights."""
        return None


class EagerDecoder(Decoder):
    def __init__(self, model: Any, dtype: str) -> None:
        if not is_language_model(model):
            raise ModuleError(f"{type(model).__name__} cannot generate text: that needs a family's language model.")
        ops.check_precision(dtype)
        self._model = model
        self._weights = model.parameters()
        self._dtype: Any = dtype
        self.vocab_size = model.spec.vocab_size
        self.max_positions = model.spec.max_positions
        self.eos_ids = tuple(model.spec.eos_ids)
        self.reads_images = getattr(model, "vision", None) is not None

    def logits(self, step: StepInputs, cache: Cache, **images: Any) -> paddle.Tensor:
        with self._running():
            return wanted_logits(self._model, step, cache, **images)

    def version(self) -> Hashable:
        return precision.weights_version, sum(weight.inplace_version for weight in self._weights)

    def image_features(self, pictures: Sequence[Picture]) -> paddle.Tensor:
        """One picture at a time, which bounds the activations."""
        with self._running():
            return paddle.concat([self._model.vision(device.to_tensor(one.pixels())) for one in pictures])

    @contextmanager
    def _running(self) -> Iterator[None]:
        # Walking the layers for every token is worth avoiding.
        mode = evaluating(self._model) if self._model.training else nullcontext()
        # The generator has checked the ids on the host.
        with mode, paddle.no_grad(), ops.autocast(self._dtype), bounds.deferred(None):
            yield


class LiveDecoder(EagerDecoder):
    """For a model whose weights, layers and hooks may change."""

    def __init__(self, model: Any, dtype: str) -> None:
        super().__init__(model, dtype)
        self._tables: list[Iterable[Any]] = []  # live views of each layer's sublayers and weights
        self._parts: list[Any] = []
        self._adapters: list[Any] = []
        self._replacements = 0

    def version(self) -> Hashable:
        if self._has_other_parts():
            self._survey()
        return super().version(), self._replacements, tuple(layer.enabled for layer in self._adapters)

    def _has_other_parts(self) -> bool:
        parts = list(itertools.chain.from_iterable(self._tables))
        return len(parts) != len(self._parts) or not all(map(operator.is_, parts, self._parts))

    def _survey(self) -> None:
        """It takes milliseconds, which is too long for every step."""
        layers, kinds = self._model.sublayers(include_self=True), (private.own_sublayers, private.own_parameters)
        self._tables = [dict.values(kind.of(layer)) for layer in layers for kind in kinds]
        self._replacements += self._has_other_parts()
        self._parts = list(itertools.chain.from_iterable(self._tables))
        self._weights = self._model.parameters()
        self._adapters = [layer for layer in layers if isinstance(getattr(layer, "enabled", 0), bool)]

    def packed(self) -> PackedModel | None:
        self._survey()  # Sharding replaces the tables themselves.
        return self._model.packed(self._dtype) if hasattr(self._model, "packed") else None


class PackedDecoder(EagerDecoder):
    """For weights that exist only in `packed`. Of `model`, only a vision tower has any."""

    def __init__(self, model: Any, dtype: str, packed: PackedModel) -> None:
        super().__init__(model, dtype)
        self._packed = packed

    def packed(self) -> PackedModel:
        return self._packed

    def version(self) -> Hashable:
        return None


def is_language_model(model: Any) -> bool:
    return all(hasattr(model, name) for name in ("spec", "hidden_states", "head"))


def wanted_logits(model: Any, step: StepInputs, cache: Any, **images: Any) -> paddle.Tensor:
    hidden = model.hidden_states(step.input_ids, step.position_ids, starts=step.starts, cache=cache, **images)
    return model.head(paddle.gather(hidden.flatten(0, 1), step.wanted))


@contextmanager
def evaluating(model: nn.Layer) -> Iterator[None]:
    """Turn dropout off for a while, in a model that may be in training."""
    training = [layer for layer in model.sublayers(include_self=True) if layer.training]
    for layer in training:
        layer.training = False
    try:
        yield
    finally:
        for layer in training:
            layer.training = True
