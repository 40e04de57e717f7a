"""Checking that ids and labels are in range, without making an accelerator wait for the host each time."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

import paddle

from ppfleetx.errors import DataError
from ppfleetx.ops.precision import cast

Message = Callable[[int, int], str]
"""Words the error, from the lowest and the highest id."""


class Pending:
    """Checks whose answers are still on the device."""

    def __init__(self) -> None:
        self._extremes: list[paddle.Tensor] = []
        self._checks: list[tuple[int, Message]] = []

    def add(self, ids: paddle.Tensor, count: int, message: Message) -> None:
        self._extremes += [cast(ids.min(), paddle.int64), cast(ids.max(), paddle.int64)]
        self._checks.append((count, message))

    def faults(self) -> list[paddle.Tensor]:
        """For each check, whether `settle` would raise. It stays on the device."""
        pairs = zip(self._extremes[::2], self._extremes[1::2], self._checks, strict=True)
        return [paddle.logical_or(lowest < 0, highest >= count) for lowest, highest, (count, _) in pairs]

    def settle(self) -> None:
        """Read them all in one download, and raise the first that failed."""
        if self._checks:
            extremes = paddle.stack(self._extremes).numpy().reshape(-1, 2).tolist()
            for (lowest, highest), (count, message) in zip(extremes, self._checks, strict=True):
                _require(lowest, highest, count, message)


# A context variable, because recomputation restores those.
_pending: ContextVar[Pending | None] = ContextVar("pending_checks")


@contextlib.contextmanager
def deferred(pending: Pending | None) -> Iterator[None]:
    """Leave an accelerator's checks to `pending.settle`. None skips them, for ids that the host has checked."""
    token = _pending.set(pending)
    try:
        yield
    finally:
        _pending.reset(token)


def checked(ids: paddle.Tensor, count: int, message: Message) -> paddle.Tensor:
    """Ids that a kernel can safely index with. One outside 0 to `count - 1` is a `DataError`, now or when settled."""
    if not paddle.in_dynamic_mode() or 0 in ids.shape:
        return ids
    if ids.place.is_cpu_place():
        values = ids.numpy()
        _require(int(values.min()), int(values.max()), count, message)
        return ids
    now = Pending()
    if (pending := _pending.get(now)) is None:
        return ids
    pending.add(ids, count, message)
    now.settle()
    return ids.clip(0, count - 1)


def _require(lowest: int, highest: int, count: int, message: Message) -> None:
    if lowest < 0 or highest >= count:
        raise DataError(message(lowest, highest))
