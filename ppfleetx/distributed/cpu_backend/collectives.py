"""A group's collectives, on flat arrays. Each member reduces its own part, in the members' order.

So a result has the same bits on every member and in every run, however a tensor is cut into buckets. No member sends
more than it would in a ring.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ppfleetx.distributed.cpu_backend.stream import Stream

# Up to this size, one round of messages is faster than two with fewer bytes.
SMALL_BYTES = 1 << 18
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
    parts = [part.copy() if np.may_share_memory(out, part) and not _starts_at(out, part) else part for part in parts]
    pieces = _pieces(stream, max(parts, key=len))
    scratch = {member: np.empty_like(out[pieces[0]]) for member in stream.others}
    for piece in pieces:
        target = out[piece]
        rows = stream.exchange(
            {member: parts[member][piece] for member in stream.others},
            {member: row[: target.size] for member, row in scratch.items()},
        )
        rows[stream.rank] = parts[stream.rank][piece]
        reduction.combine([rows[member] for member in range(stream.size)], target)


def all_gather(stream: Stream, whole: np.ndarray, part: np.ndarray) -> None:
    rows = list(whole.reshape(stream.size, part.size))
    if not _starts_at(part, rows[stream.rank]):
        rows[stream.rank][...] = part
    _share(stream, dict(enumerate(rows)))


def all_reduce(stream: Stream, values: np.ndarray, reduction: Reduction) -> None:
    if values.nbytes <= SMALL_BYTES:
        reduce_scatter(stream, values, [values] * stream.size, reduction)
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
    split = np.array_split(values, len(targets)) if is_split else [values] * stream.size
    parts = dict(zip(targets, split, strict=False))
    if stream.rank == source:
        _move(stream, parts, {}, split[0])
    else:
        _move(stream, {}, {source: parts[stream.rank]}, split[0])
    if is_split:
        _share(stream, parts)


def _share(stream: Stream, parts: Mapping[int, np.ndarray]) -> None:
    """Each of these members sends its part to the rest of them."""
    theirs = {member: parts[member] for member in stream.others if member in parts and stream.rank in parts}
    _move(stream, dict.fromkeys(theirs, parts[stream.rank]) if theirs else {}, theirs, max(parts.values(), key=len))


def _move(
    stream: Stream, sent: Mapping[int, np.ndarray], targets: Mapping[int, np.ndarray], longest: np.ndarray
) -> None:
    for piece in _pieces(stream, longest):
        wanted = {member: target[piece] for member, target in targets.items()}
        for member, values in stream.exchange({to: part[piece] for to, part in sent.items()}, wanted).items():
            if values is not wanted[member]:
                wanted[member][...] = values


def _pieces(stream: Stream, longest: np.ndarray) -> list[slice]:
    """One for each round. All members take part in the same number, and in one even if there is nothing to send."""
    length = stream.piece_bytes // longest.itemsize
    return [slice(start, start + length) for start in range(0, max(1, longest.size), length)]


def _starts_at(array: np.ndarray, other: np.ndarray) -> bool:
    return array.ctypes.data == other.ctypes.data
