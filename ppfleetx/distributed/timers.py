"""Where a step's time goes: a clock for each kind of work, and a span in the profiler's trace."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Literal, TypeVar, get_args

from paddle.profiler import RecordEvent, TracerEventType

T = TypeVar("T")
Kind = Literal["data", "forward", "backward", "communication", "dispatch", "context", "optimizer", "saving"]
_ALL_TO_ALL: tuple[Kind, ...] = ("dispatch", "context")

_EVENT_TYPES = {
    "data": TracerEventType.Dataloader,
    "forward": TracerEventType.Forward,
    "backward": TracerEventType.Backward,
    "optimizer": TracerEventType.Optimization,
}


class _Clocks(threading.local):
    def __init__(self) -> None:
        self.seconds: dict[str, float] = dict.fromkeys(get_args(Kind), 0.0)
        self.open: list[Kind] = []


_clocks = _Clocks()


@contextlib.contextmanager
def span(kind: Kind) -> Iterator[None]:
    """Time inside a nested span counts for that span alone. It is host time: no device is waited for."""
    if kind == "communication":  # A CPU rank's wait within an all-to-all belongs to that.
        kind = next((outer for outer in _ALL_TO_ALL if outer in _clocks.open), kind)
    started = time.perf_counter()
    _clocks.open.append(kind)
    try:
        with RecordEvent(kind, _EVENT_TYPES.get(kind, TracerEventType.PythonUserDefined)):
            yield
    finally:
        seconds = time.perf_counter() - started
        _clocks.seconds[_clocks.open.pop()] += seconds
        if _clocks.open:
            _clocks.seconds[_clocks.open[-1]] -= seconds


def timed(batches: Iterator[T]) -> Iterator[T]:
    """The same batches, with the wait for each as a span of data."""
    while True:
        with span("data"):
            batch = next(batches, None)
        if batch is None:
            return
        yield batch


def seconds_since(earlier: dict[str, float] | None = None) -> dict[str, float]:
    """This thread's time in each kind of span, since an earlier result of this function without an argument."""
    return {kind: seconds - (earlier or {}).get(kind, 0.0) for kind, seconds in _clocks.seconds.items()}
