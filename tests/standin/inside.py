"""What a process that runs on the stand-in can ask of it."""

import contextlib
import ctypes
import functools
import os
from collections import defaultdict
from typing import NamedTuple

from tests.standin.build import LIBRARY


class Count(NamedTuple):
    calls: int = 0
    bytes: int = 0


class Link(NamedTuple):
    sent: int
    received: int
    busy_seconds: float
    stalled_seconds: float
    """How long the host has waited for the device: for the link, and for late peers."""


def _plugin():
    return ctypes.CDLL(os.path.join(os.environ["CUSTOM_DEVICE_ROOT"], LIBRARY))


def counts():
    """What this process has asked of the device so far, by kind: `d2h`, `h2d`, `kernel`, and each collective."""
    read = _plugin().standin_counts
    read.restype = ctypes.c_char_p
    rows = [line.split() for line in read().decode().splitlines()]
    return defaultdict(Count, {kind: Count(int(calls), int(amount)) for kind, calls, amount in rows})


def link():
    """This rank's traffic so far. A collective counts once its data has arrived, so synchronize first."""
    found = counts()
    sent, received, busy, stalled = (
        found[kind].bytes for kind in ("link_sent", "link_received", "link_busy_ns", "stalled_ns")
    )
    return Link(sent, received, busy / 1e9, stalled / 1e9)


_observers = []  # Never freed: the thread that uploads batches may be inside one when its context ends.


@contextlib.contextmanager
def observing(callback):
    """Call `callback(kind, bytes)` at each copy, wait and collective. Its stack shows the line that asked."""
    observer = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_size_t)(lambda kind, n: callback(kind.decode(), n))
    _observers.append(observer)
    _plugin().standin_observe(observer)
    try:
        yield
    finally:
        _plugin().standin_observe(None)


def allow_tf32():
    """Round the factors of float32 matmuls and convolutions, under the two switches that a CUDA build has."""
    from paddle.base import core

    for library in ("cublas", "cudnn"):
        switch = ctypes.c_bool.in_dll(_plugin(), f"standin_tf32_{library}")
        switch.value = True
        setattr(core, f"get_{library}_switch", functools.partial(getattr, switch, "value"))
        setattr(core, f"set_{library}_switch", functools.partial(setattr, switch, "value"))
