"""A group's collectives, on flat arrays. Each member reduces its own part, in the members' order.

So a result has the same bits on every member and in every run, however a tensor is cut into buckets. No member sends
more than it would in a ring, and nothing is copied but by the sockets.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ppfleetx.distributed.cpu_backend.stream import Stream

# Up to this size, one round of messages is faster than two with fewer bytes.
SMALL_BYTES = 1 << 18
# What is received is added up in pieces that stay in the cache.
CHUNK_BYTES = 1 << 19
_FUNCTIONS: dict[str, Any] = {
    "SUM": np.add,
    "AVG": np.add,
    "MAX": np.maximum,
    "MIN": np.minimum,
    "PRODUCT": np.multiply,
}


class Reduction(NamedTuple):
    op: str
    dtype: str

    def combine(self, rows: Sequence[np.ndarray], out: np.ndarray) -> None:
        """`out` may be one of the rows. Half precision is summed in float32, and rounded once."""
        function = _FUNCTIONS[self.op]
        *first, last = map(self._numbers, rows)
        with np.errstate(all="ignore"):
            if first and self.op != "AVG" and self.dtype not in ("bfloat16", "float16"):
                function(functools.reduce(function, first), last, out=out.view(self.dtype))
                return
            total = functools.reduce(function, [*first, last])
            total = total / len(rows) if self.op == "AVG" else total
            if self.dtype == "bfloat16":
                bits = total.view(np.uint32)
                out[...] = np.where(np.isnan(total), 0x7FC00000, bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
            else:
                out.view(self.dtype)[...] = total

    def _numbers(self, row: np.ndarray) -> np.ndarray:
        if self.dtype == "bfloat16":
            return (row.astype(np.uint32) << 16).view(np.float32)
        return row.view(self.dtype).astype(np.float32) if self.dtype == "float16" else row.view(self.dtype)


def reduce_scatter(stream: Stream, out: np.ndarray, parts: Sequence[np.ndarray], reduction: Reduction) -> None:
    """`out` may be this member's own part."""
    for member in stream.others:
        stream.post(member, _apart_from(out, parts[member]))
    own = parts[stream.rank]
    own = own if own.ctypes.data == out.ctypes.data else _apart_from(out, own)
    length = CHUNK_BYTES // out.itemsize
    received = np.empty((stream.size, min(length, out.size)), out.dtype)
    for start in range(0, out.size, length):
        target = out[start : start + length]
        rows = list(received[:, : target.size])
        rows[stream.rank] = own[start : start + length]
        for member in stream.others:
            stream.receive(member, rows[member])
        reduction.combine(rows, target)


def all_gather(stream: Stream, whole: np.ndarray, part: np.ndarray) -> None:
    rows = list(whole.reshape(stream.size, part.size))
    if part.ctypes.data != rows[stream.rank].ctypes.data:
        rows[stream.rank][...] = part
    _share(stream, dict(enumerate(rows)))


def all_reduce(stream: Stream, values: np.ndarray, reduction: Reduction) -> None:
    if values.nbytes <= SMALL_BYTES:
        reduce_scatter(stream, values, [values.copy()] * stream.size, reduction)
    else:
        parts = np.array_split(values, stream.size)
        reduce_scatter(stream, parts[stream.rank], parts, reduction)
        _share(stream, dict(enumerate(parts)))


def reduce(stream: Stream, values: np.ndarray, target: int, reduction: Reduction) -> None:
    parts = [values if member == target else values[:0] for member in range(stream.size)]
    reduce_scatter(stream, parts[stream.rank], parts, reduction)


def broadcast(stream: Stream, values: np.ndarray, source: int) -> None:
    """Of a large array the source sends each member a part, which that member passes on."""
    targets = [member for member in range(stream.size) if member != source]
    is_split = values.nbytes > SMALL_BYTES and len(targets) > 1
    parts = dict(
        zip(targets, np.array_split(values, len(targets)) if is_split else [values] * len(targets), strict=True)
    )
    if stream.rank == source:
        for member, part in parts.items():
            stream.post(member, part)
    else:
        stream.receive(source, parts[stream.rank])
        if is_split:
            _share(stream, parts)


def _share(stream: Stream, parts: dict[int, np.ndarray]) -> None:
    """Each of these members sends its part to the others."""
    others = [member for member in stream.others if member in parts]
    for member in others:
        stream.post(member, parts[stream.rank])
    for member in others:
        stream.receive(member, parts[member])


def _apart_from(out: np.ndarray, part: np.ndarray) -> np.ndarray:
    return part.copy() if np.may_share_memory(out, part) else part
