"""Which part of a whole tensor one rank holds.

Initialising, loading, saving and comparing weights all go through these records, so none of them knows the layout.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Box:
    """A rectangular region of a tensor."""

    offset: Shape
    shape: Shape

    @staticmethod
    def whole(shape: Shape) -> Box:
        return Box((0,) * len(shape), tuple(shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def index(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + length) for start, length in zip(self.offset, self.shape, strict=True))

    def cut(self, array: np.ndarray) -> np.ndarray:
        """A view of this region of `array`, also for an array of no dimensions."""
        index: Any = (*self.index(), ...)
        return array[index]

    def overlap(self, other: Box) -> Box | None:
        starts = tuple(map(max, self.offset, other.offset))
        ends = (min(mine.stop, theirs.stop) for mine, theirs in zip(self.index(), other.index(), strict=True))
        shape = tuple(end - start for start, end in zip(starts, ends, strict=True))
        return Box(starts, shape) if all(length > 0 for length in shape) else None

    def within(self, outer: Box) -> Box:
        """The same region, counted from the corner of `outer`."""
        return Box(tuple(mine - theirs for mine, theirs in zip(self.offset, outer.offset, strict=True)), self.shape)

    def along(self, axis: int, start: int, length: int) -> Box:
        """The same region, but for one axis."""
        return Box(
            (*self.offset[:axis], start, *self.offset[axis + 1 :]),
            (*self.shape[:axis], length, *self.shape[axis + 1 :]),
        )


@dataclass(frozen=True)
class Slicing:
    """How a rank's array is cut from the whole tensor. The default is all of it.

    Tensor parallelism joins `ranges` of `axis`, then appends `padding` rows that belong to no tensor. Expert
    parallelism keeps the range `leading` of the first axis, which is not `axis`. Sharding then flattens that array and
    keeps the elements `flat`, a range that may reach past its end.
    """

    global_shape: Shape
    axis: int | None = None
    ranges: tuple[tuple[int, int], ...] = ()
    padding: int = 0
    flat: tuple[int, int] | None = None
    leading: tuple[int, int] | None = None

    @property
    def local_shape(self) -> Shape:
        return self._unflattened_shape if self.flat is None else (self.flat[1] - self.flat[0],)

    def flattened(self, start: int, stop: int) -> Slicing:
        return replace(self, flat=(start, stop))

    def views(self, array: np.ndarray) -> Iterator[tuple[Box, np.ndarray]]:
        """Each region of the whole tensor that `array` holds, with the view that holds it. A tensor will do too."""
        if tuple(array.shape) != self.local_shape:
            raise ValueError(f"an array of shape {array.shape} does not fit {self}")
        for held, held_array in self._held(array):
            for local, whole in self._sections():
                if (shared := held.overlap(local)) is not None:
                    inside = shared.within(local)
                    offset = tuple(a + b for a, b in zip(whole.offset, inside.offset, strict=True))
                    yield Box(offset, shared.shape), shared.within(held).cut(held_array)

    def read(self, source: TensorSource, name: str, dtype: np.dtype) -> np.ndarray:
        """This rank's array of the tensor `name`, reading nothing else. Padding is zero."""
        array = np.zeros(self.local_shape, dtype)
        for box, view in self.views(array):
            view[...] = source.read(name, box)
        return array

    @property
    def _kept(self) -> Box:
        """The region of the whole tensor that `ranges` are taken from."""
        whole = Box.whole(self.global_shape)
        return whole if self.leading is None else whole.along(0, self.leading[0], self.leading[1] - self.leading[0])

    @property
    def _unflattened_shape(self) -> Shape:
        if self.axis is None:
            return self.global_shape if self.leading is None else self._kept.shape
        length = sum(stop - start for start, stop in self.ranges) + self.padding
        return self._kept.along(self.axis, 0, length).shape

    def _sections(self) -> Iterator[tuple[Box, Box]]:
        """Pairs of a region of the unflattened array and its place in the whole tensor."""
        kept = self._kept
        local = Box.whole(kept.shape)
        if self.axis is None:
            yield local, kept
            return
        position = 0
        for start, stop in self.ranges:
            yield local.along(self.axis, position, stop - start), kept.along(self.axis, start, stop - start)
            position += stop - start

    def _held(self, array: np.ndarray) -> Iterator[tuple[Box, np.ndarray]]:
        """Regions of the unflattened array that `array` holds."""
        shape = self._unflattened_shape
        if self.flat is None:
            yield Box.whole(shape), array
            return
        position = 0
        for box in _boxes_of_flat_range(shape, self.flat[0], min(self.flat[1], math.prod(shape))):
            yield box, array[position : position + box.size].reshape(box.shape)
            position += box.size


def _boxes_of_flat_range(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """Cover a range of a flattened tensor, in order: a part of a row, whole rows, and a part of a row."""
    if not shape:
        if start < stop:
            yield Box((), ())
        return
    row_size = math.prod(shape[1:])
    while start < stop:
        row, into_row = divmod(start, row_size)
        whole_rows = 0 if into_row else (stop - start) // row_size
        if whole_rows:
            yield Box.whole(shape).along(0, row, whole_rows)
            start += whole_rows * row_size
        else:
            end = min(row_size, into_row + stop - start)
            for box in _boxes_of_flat_range(shape[1:], into_row, end):
                yield Box((row, *box.offset), (1, *box.shape))
            start += end - into_row


class LocalTensor(NamedTuple):
    """A rank's part of a tensor, in host memory."""

    array: np.ndarray
    slicing: Slicing
    live: bool = True
    """Whether training may change the array. If not, it is a copy already."""


class TensorSource(Protocol):
    """Whole tensors by structural name, read a region at a time: a checkpoint, or published weights."""

    def shapes(self) -> Mapping[str, Shape]: ...

    def read(self, name: str, box: Box) -> np.ndarray:
        """The region's values. Half precision comes back as float32."""


class ArraySource:
    """A `TensorSource` over arrays in memory."""

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._arrays = arrays

    def shapes(self) -> Mapping[str, Shape]:
        return {name: array.shape for name, array in self._arrays.items()}

    def read(self, name: str, box: Box) -> np.ndarray:
        return box.cut(self._arrays[name])
