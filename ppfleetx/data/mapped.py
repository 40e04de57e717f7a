"""Reading slices of a large array on disk, with memory that stays flat."""

from __future__ import annotations

import mmap
from typing import IO

import numpy as np
from numpy.typing import DTypeLike

_READS_BETWEEN_RELEASES = 128


class MappedArray:
    """A one-dimensional array at `offset` in a file. The file may be closed, or deleted, afterwards."""

    def __init__(self, file: IO[bytes], dtype: DTypeLike, offset: int, length: int) -> None:
        self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._values = np.frombuffer(self._map, dtype, length, offset)
        self._reads = 0

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, part: slice) -> np.ndarray:
        values = self._values[part].copy()
        self._reads += 1
        # Touched pages would otherwise count as this process's memory. They stay in the system's cache.
        if self._reads % _READS_BETWEEN_RELEASES == 0 or values.nbytes > 2**20:
            self._map.madvise(mmap.MADV_DONTNEED)
        return values
