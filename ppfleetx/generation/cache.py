"""The keys and values of earlier tokens, in buffers that are allocated ahead and written in place."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import paddle

from ppfleetx import device


class Cache:
    """For each layer, keys and values of shape [slots, capacity, kv_heads, head_dim].

    Every row ends at the same column, so a step writes one slice and attends to one view. What lies before a row's
    own first column is finite, and hidden from attention by `starts`.
    """

    def __init__(self, slots: int, capacity: int) -> None:
        self.slots = slots
        self.capacity = capacity
        self.end = 0
        # Shapes and dtype are taken from the first keys seen, so they follow the precision and tensor parallelism.
        self._layers: dict[int, tuple[paddle.Tensor, ...]] = {}
        self._rows = self._first = self._written = 0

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

    def insert(self, row: int, packed: Cache, spans: Sequence[range]) -> None:
        """Fill the rows from `row` on with ranges of columns of `packed`, a cache of one row."""
        longest = max(map(len, spans))
        columns = [np.maximum(np.arange(span.stop - longest, span.stop), span.start) for span in spans]
        index = device.to_tensor(np.concatenate(columns))
        for layer, sources in packed._layers.items():
            buffers = self._layers.get(layer) or self._allocate(layer, sources[0].shape[2:], sources[0].dtype)
            for source, buffer in zip(sources, buffers, strict=True):
                block = paddle.gather(source[0], index).reshape([len(spans), longest, *source.shape[2:]])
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
