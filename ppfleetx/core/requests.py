"""Wishes to save or stop, which may arise on one rank and must be acted on by all at the same step."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType

from ppfleetx import device
from ppfleetx.distributed import topology
from ppfleetx.log import logger

_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class Requests:
    def __init__(self, time_limit: float | None) -> None:
        self._deadline = None if time_limit is None else time.monotonic() + time_limit
        self.save = False
        self.stop = False
        """A callback has ended training, which is no failure."""
        self.signal = 0
        """What all ranks have agreed on. A time limit counts as SIGTERM."""
        self._received = 0

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        self.save, self.stop, self.signal, self._received = False, False, 0, 0
        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in _SIGNALS:
                    stack.callback(signal.signal, number, signal.signal(number, self._receive) or signal.SIG_DFL)
            yield

    def agree(self) -> None:
        """All ranks call this at the same point."""
        late = self._deadline is not None and time.monotonic() > self._deadline
        wishes = [int(self.save), int(self.stop), self._received, int(late)]
        world = topology.current().world
        if world.size > 1:
            wishes = world.reduce_(device.to_tensor(wishes, "int32"), "max").tolist()
        self.save, self.stop = bool(wishes[0]), bool(wishes[1])
        if not self.signal and (wishes[2] or wishes[3]):
            self.signal = wishes[2] or signal.SIGTERM
            cause = signal.Signals(wishes[2]).name if wishes[2] else "Engine.time_limit"
            logger.info("Stopping for %s.", cause)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        # A launcher passes on the Ctrl-C that its ranks have had already, so only one process can tell a second one.
        if self._received and number == signal.SIGINT and topology.current().world.size == 1:
            raise KeyboardInterrupt
        self._received = self._received or number
