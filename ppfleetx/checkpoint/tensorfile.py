"""Safetensors files, read a region at a time and written as a stream.

The safetensors library maps a whole file, which counts as resident memory, and has no bfloat16 for NumPy. Its writer
offers no way to checksum what it writes. The files are the same.
"""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from ppfleetx.checkpoint.files import Damaged, reading
from ppfleetx.distributed.slices import Box, Shape
from ppfleetx.errors import CheckpointError

_NUMPY_TYPES = {
    **{"F64": "<f8", "F32": "<f4", "F16": "<f2", "C64": "<c8", "BOOL": "?"},
    **{f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)},
}
_NAMES = {np.dtype(code): name for name, code in _NUMPY_TYPES.items()}
STORED_TYPES: dict[str, np.dtype] = {name: dtype for dtype, name in _NAMES.items()} | {"BF16": np.dtype("<u2")}

MAX_HEADER_BYTES = 100_000_000
_CHUNK_BYTES = 4 * 2**20
# Skipping the unwanted part of a shorter row costs more than reading it.
_LONG_ROW_BYTES = 64 * 2**10


def dtype_name(dtype: np.dtype) -> str | None:
    """The name that safetensors gives a type, if it has one."""
    return _NAMES.get(dtype.newbyteorder("<"))


def read_type(name: str) -> np.dtype:
    return np.dtype(np.float32) if name in ("F16", "BF16") else STORED_TYPES[name]


def all_finite(array: np.ndarray) -> bool:
    """By its extremes, which a NaN becomes too, so that no array of its size is made."""
    if array.dtype.kind == "c":
        return all_finite(array.real) and all_finite(array.imag)
    return array.dtype.kind != "f" or bool(np.isfinite([array.min(initial=0), array.max(initial=0)]).all())


def check_region(name: str, box: Box, shape: Shape) -> None:
    fits = len(box.offset) == len(box.shape) == len(shape) and all(
        0 <= part.start <= part.stop <= length for part, length in zip(box.index(), shape, strict=True)
    )
    if not fits:
        raise CheckpointError(f"{name} has the shape {list(shape)}, which does not hold {box}.")


class Stored(NamedTuple):
    dtype: str
    shape: Shape
    start: int
    stop: int


class TensorFile:
    """A `TensorSource` over one file. `check(start, stop)` is called before any bytes are used."""

    def __init__(self, path: str | os.PathLike[str], check: Callable[[int, int], None] | None = None) -> None:
        self.path = Path(path)
        self._check = check or (lambda start, stop: None)
        with reading(self.path) as file:
            self._identity = _identity(file)
            self.tensors = self._read_header(file)

    def shapes(self) -> Mapping[str, Shape]:
        return {name: stored.shape for name, stored in self.tensors.items()}

    def read(self, name: str, box: Box) -> np.ndarray:
        """The region's values. Half precision comes back as float32."""
        array = np.empty(box.shape, read_type(self._find(name, box).dtype))
        self.read_into(array, name, box)
        return array

    def read_into(self, array: np.ndarray, name: str, box: Box) -> None:
        stored = self._find(name, box)
        if box.size == 0:
            return
        with reading(self.path) as file:
            if _identity(file) != self._identity:
                raise CheckpointError(f"{self.path} was replaced while it was being read. Run the command again.")
            if stored.shape:
                self._read_rows(file, array, stored.dtype, stored.start, stored.shape, box)
            else:
                self._read_rows(file, array[None], stored.dtype, stored.start, (1,), Box.whole((1,)))

    def is_finite(self, name: str, start: int, stop: int) -> bool:
        """Whether those of the tensor's elements that begin within these bytes of the file are finite."""
        stored = self.tensors[name]
        size = STORED_TYPES[stored.dtype].itemsize
        count = (stored.stop - stored.start) // size
        first, end = (min(max(-((stored.start - byte) // size), 0), count) for byte in (start, stop))
        with reading(self.path) as file:
            for offset in range(first, end, step := _CHUNK_BYTES // size):
                array = np.empty(min(step, end - offset), read_type(stored.dtype))
                self._read_rows(file, array, stored.dtype, stored.start, (count,), Box((offset,), array.shape))
                if not all_finite(array):
                    return False
        return True

    def _find(self, name: str, box: Box) -> Stored:
        stored = self.tensors.get(name)
        if stored is None:
            raise CheckpointError(f"{self.path} has no tensor named {name}.")
        if stored.dtype not in STORED_TYPES:
            raise CheckpointError(f"{self.path}: cannot read {name} of type {stored.dtype}. Use unquantised weights.")
        check_region(f"{self.path}: {name}", box, stored.shape)
        return stored

    def _read_rows(self, file: BinaryIO, array: np.ndarray, dtype: str, start: int, shape: Shape, box: Box) -> None:
        stored_type = STORED_TYPES[dtype]
        row_bytes = math.prod(shape[1:]) * stored_type.itemsize
        start += box.offset[0] * row_bytes
        in_row = Box(box.offset[1:], box.shape[1:])
        whole_rows = in_row.shape == shape[1:]
        if whole_rows and array.dtype == stored_type and array.flags.c_contiguous:
            self._fill(file, array, start)
        elif row_bytes > (_CHUNK_BYTES if whole_rows else _LONG_ROW_BYTES):
            for index, row in enumerate(array):
                self._read_rows(file, row, dtype, start + index * row_bytes, shape[1:], in_row)
        else:
            count = _CHUNK_BYTES // row_bytes
            for first in range(0, len(array), count):
                target = array[first : first + count]
                rows = np.empty((len(target), *shape[1:]), stored_type)
                self._fill(file, rows, start + first * row_bytes)
                wanted = rows[(slice(None), *in_row.index())]
                target[...] = (wanted.astype(np.uint32) << 16).view(np.float32) if dtype == "BF16" else wanted

    def _fill(self, file: Any, array: np.ndarray, start: int) -> None:
        self._check(start, start + array.nbytes)
        file.seek(start)
        if file.readinto(_bytes_of(array)) != array.nbytes:
            raise self._damaged("it ends early")

    def _read_header(self, file: BinaryIO) -> dict[str, Stored]:
        size = os.fstat(file.fileno()).st_size
        self._check(0, 8)
        length = int.from_bytes(file.read(8), "little")
        if length > min(MAX_HEADER_BYTES, size - 8):
            raise self._damaged("it does not start with a header")
        self._check(8, 8 + length)
        try:
            header = json.loads(file.read(length))
            self.metadata = dict(header.pop("__metadata__", None) or {})
            tensors = {name: _parse_entry(entry, 8 + length) for name, entry in header.items()}
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise self._damaged("its header cannot be read") from None
        position = 8 + length
        for start, stop in sorted((stored.start, stored.stop) for stored in tensors.values()):
            if start != position:
                raise self._damaged("its tensors overlap or leave a gap")
            position = stop
        if position != size:
            raise self._damaged(f"it has {size} bytes, and its header describes {position}")
        return tensors

    def _damaged(self, why: str) -> Damaged:
        return Damaged(f"{self.path} is not a complete safetensors file: {why}. Copy or download it again.")


def _identity(file: BinaryIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


def _parse_entry(entry: Any, data_start: int) -> Stored:
    dtype, shape, (start, stop) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
    if any(type(number) is not int or number < 0 for number in (*shape, start, stop - start)) or len(shape) > 32:
        raise ValueError(entry)
    if dtype in STORED_TYPES and math.prod(shape) * STORED_TYPES[dtype].itemsize != stop - start:
        raise ValueError(entry)
    return Stored(dtype, shape, data_start + start, data_start + stop)


def _bytes_of(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def serialize(arrays: Mapping[str, np.ndarray]) -> Iterator[bytes | memoryview]:
    """The bytes of a safetensors file, in chunks. No array is copied whole."""
    # The widest types go first, so that every tensor is aligned.
    ordered = sorted(arrays.items(), key=lambda item: -item[1].itemsize)
    yield header_bytes({name: (_NAMES[array.dtype.newbyteorder("<")], array.shape) for name, array in ordered})
    for _, array in ordered:
        yield from _chunks(array)


def header_bytes(tensors: Mapping[str, tuple[str, Shape]], **metadata: str) -> bytes:
    """The start of a file whose tensors, given by type and shape, follow in this order."""
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    position = 0
    for name, (dtype, shape) in tensors.items():
        offsets = [position, position := position + math.prod(shape) * STORED_TYPES[dtype].itemsize]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise ValueError(f"{len(header):,} arrays are too many for the header of one file")
    return len(text).to_bytes(8, "little") + text


def _chunks(array: np.ndarray) -> Iterator[memoryview]:
    stored_type = array.dtype.newbyteorder("<")
    if array.nbytes <= _CHUNK_BYTES or (array.flags.c_contiguous and array.dtype == stored_type):
        yield _bytes_of(np.ascontiguousarray(array, stored_type))
    elif len(array) == 1:
        yield from _chunks(array[0])
    else:
        for half in np.array_split(array, 2):
            yield from _chunks(half)
