"""Seeing from another thread whether a rank works or waits, at no cost to its collectives."""

from __future__ import annotations

import contextlib
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import NamedTuple

from ppfleetx import device

# Where the host itself waits for other ranks: for the store, for a communicator, in a barrier or for every stream.
_WAITING_MODULES = ("paddle.distributed.", "paddle.device")


class Sample(NamedTuple):
    moved: bool
    """Whether the rank has got on since the last sample."""
    waiting: bool = False
    peer: int | None = None


class Sampler:
    """A CPU rank declares its waits. One on an accelerator waits when it stays at one instruction, and either that is
    in Paddle's distributed code, or the device does not finish its queue, as it is held up by a collective.
    """

    def __init__(self) -> None:
        self._waits: list[list[int | None]] = []
        self._wait: object = None
        self._position: object = None
        self._is_finished: Callable[[], bool] | None = None
        self.follow()

    def follow(self) -> None:
        """Watch the calling thread, and the current device."""
        self._thread = threading.get_ident()
        self.place = device.accelerator_place()

    @contextlib.contextmanager
    def waiting_for(self, peer: int | None) -> Iterator[None]:
        self._waits.append(wait := [peer])  # A list, so that each wait has an identity.
        try:
            yield
        finally:
            self._waits.remove(wait)

    def sample(self, ask_device: bool) -> Sample:
        previous, self._wait = self._wait, (wait := next(iter(self._waits), None))
        if wait is not None:
            self._position = None
            return Sample(wait is not previous, True, wait[0])
        if self.place is None or (frame := self._frame()) is None:
            return Sample(True)

        # A frame is marked and not kept, which would keep its tensors. Without a debugger, `f_trace` is never called.
        position = frame.f_code, frame.f_lasti
        moved = position != self._position or frame.f_trace is None
        self._position, frame.f_trace = position, frame.f_trace or _seen
        module = frame.f_globals.get("__name__", "")
        del frame
        if moved or not ask_device:
            self._is_finished = None
            return Sample(moved)
        if module.startswith(_WAITING_MODULES):
            return Sample(False, True)
        if self._is_finished is None:
            self._is_finished = device.mark_queue(self.place)
            return Sample(False)
        if self._is_finished():
            self._is_finished = None
            return Sample(True)
        return Sample(False, True)

    def stack(self) -> str:
        frame = self._frame()
        return "".join(traceback.format_stack(frame)) if frame else ""

    def _frame(self) -> FrameType | None:
        frames = sys._current_frames()
        frame = frames.get(self._thread) or frames.get(threading.main_thread().ident or 0)
        frames.clear()  # It holds this very frame, and the cycle would keep all the others.
        return frame


def _seen(*_: object) -> None:
    return None
