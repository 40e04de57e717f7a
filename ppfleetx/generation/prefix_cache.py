"""The keys and values of finished texts, for prompts that begin as one of them did."""

from __future__ import annotations

import bisect
import threading
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

SHORTEST = 16
"""Fewer tokens are computed again, which costs less than fetching them."""


class PrefixCache:
    """It holds at most `budget` bytes, and drops the text that was used longest ago. Texts have a `nbytes`."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.nbytes = 0
        self._version: Hashable = None
        self._texts: dict[bytes, Any] = {}  # in the order of use
        self._sorted: list[bytes] = []  # What shares the most with a text is next to it here.
        self._lock = threading.Lock()

    def find(self, ids: Sequence[int], version: Hashable) -> tuple[Any, int]:
        """The text that begins with the most of `ids`, and with how many; or None and 0."""
        with self._lock:
            self._follow(version)
            key, count = self._nearest(_key(ids))
            if count < SHORTEST:
                return None, 0
            self._texts[key] = self._texts.pop(key)
            return self._texts[key], count

    def add(self, ids: Sequence[int], text: Any, version: Hashable) -> None:
        """`version` tells which weights computed it. Only the texts of one are kept."""
        with self._lock:
            self._follow(version)
            key = _key(ids)
            nearest, count = self._nearest(key)
            if count == len(ids) or text.nbytes > self.budget:
                return
            if nearest and key.startswith(nearest):
                self._remove(nearest)
            while self.nbytes + text.nbytes > self.budget:
                self._remove(next(iter(self._texts)))
            self._texts[key] = text
            self.nbytes += text.nbytes
            bisect.insort(self._sorted, key)

    def _follow(self, version: Hashable) -> None:
        if version != self._version:
            self._version, self._texts, self._sorted, self.nbytes = version, {}, [], 0

    def _nearest(self, key: bytes) -> tuple[bytes, int]:
        place = bisect.bisect(self._sorted, key)
        found = [(other, _shared(key, other)) for other in self._sorted[max(place - 1, 0) : place + 1]]
        return max(found, key=lambda pair: pair[1], default=(b"", 0))

    def _remove(self, key: bytes) -> None:
        self.nbytes -= self._texts.pop(key).nbytes
        del self._sorted[bisect.bisect_left(self._sorted, key)]


def _key(ids: Sequence[int]) -> bytes:
    return np.array(ids, np.int32).tobytes()


def _shared(first: bytes, second: bytes) -> int:
    count = min(len(first), len(second)) // 4
    differing = np.flatnonzero(np.frombuffer(first, np.int32, count) != np.frombuffer(second, np.int32, count))
    return int(differing[0]) if len(differing) else count
