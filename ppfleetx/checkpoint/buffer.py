"""The host memory from which an asynchronous save is written. It is reused, as new pages cost more than the copy."""

from __future__ import annotations

import contextlib
import mmap
import os
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

_ALIGNMENT = 64
_BYTES_PER_COPY_THREAD = 64 * 2**20


class Buffer:
    def __init__(self) -> None:
        self._bytes = np.empty(0, np.uint8)
        self._toucher: threading.Thread | None = None

    def reserve(self, arrays: Iterable[np.ndarray]) -> None:
        """Have the system supply the pages for copies of these arrays, in the background."""
        size = sum(map(_padded_size, arrays))
        # `hold` meets the same error, and its caller knows what to do.
        with contextlib.suppress(MemoryError):
            if self._grow(size):
                pages = self._bytes[: size : mmap.PAGESIZE]
                self._toucher = threading.Thread(target=np.copyto, args=(pages, 0), daemon=True)
                self._toucher.start()

    def hold(self, tables: Iterable[dict[str, np.ndarray]]) -> None:
        """Replace each array in the tables with a copy, which is valid until the next call."""
        places = [(table, key, array) for table in tables for key, array in table.items()]
        if self._toucher is not None:
            self._toucher.join()
        self._grow(sum(_padded_size(array) for _, _, array in places))
        position = 0
        for table, key, array in places:
            table[key] = self._bytes[position : position + array.nbytes].view(array.dtype).reshape(array.shape)
            position += _padded_size(array)
        threads = min(8, os.cpu_count() or 1, 1 + position // _BYTES_PER_COPY_THREAD)
        with ThreadPoolExecutor(threads) as pool:
            copy = map if threads == 1 else pool.map
            list(copy(np.copyto, [table[key] for table, key, _ in places], [array for _, _, array in places]))

    def _grow(self, size: int) -> bool:
        if size <= self._bytes.size:
            return False
        # The spare pages cost nothing until they are used, and leave room for a user's state.
        self._bytes = np.empty(size + size // 16 + 2**16, np.uint8)
        return True


def _padded_size(array: np.ndarray) -> int:
    return -(-array.nbytes // _ALIGNMENT) * _ALIGNMENT
