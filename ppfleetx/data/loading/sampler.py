"""Which samples make up each global batch. Shuffles can be read at any place, and are the same in every release."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterator, Sized
from dataclasses import dataclass

import numpy as np
import paddle

from ppfleetx import _fleetx_paths
from ppfleetx.distributed import topology

_LARGEST_TABLE = 2**16
_ROUNDS = 6


def permute(places: np.ndarray, length: int, *keys: int | str) -> np.ndarray:
    """What stands at `places` in the shuffle of `range(length)` that `keys` select."""
    round_keys = hashlib.blake2b(repr(keys).encode(), digest_size=8 * _ROUNDS).digest()
    if length <= _LARGEST_TABLE:
        return _table(length, round_keys)[places]
    # A Feistel network permutes a power of two; applying it again to what falls outside permutes `length`.
    values = _feistel(places.astype(np.uint64), length, round_keys)
    while (outside := values >= length).any():
        values[outside] = _feistel(values[outside], length, round_keys)
    return values.astype(np.int64)


@functools.lru_cache(maxsize=32)
def _table(length: int, round_keys: bytes) -> np.ndarray:
    """A Feistel network over a few bits is far from uniform, so short shuffles sort hashes."""
    return np.argsort(_mix(np.arange(length, dtype=np.uint64) + np.frombuffer(round_keys, "<u8")[0]))


def _feistel(values: np.ndarray, length: int, round_keys: bytes) -> np.ndarray:
    bits = (length - 1).bit_length()
    low, high = bits // 2, bits - bits // 2
    for key in np.frombuffer(round_keys, "<u8"):
        right = values & ((1 << low) - 1)
        values = (right << high) | (((values >> low) ^ _mix(right + key)) & ((1 << high) - 1))
    return values


def _mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser."""
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> 31)


DEFAULT_SEED = 1024


@dataclass(frozen=True)
class Sampler:
    """An order of samples. It has no state: the count of samples consumed says where a run stands.

    A `batch_size` or `seed` of None is taken from the config.
    """

    batch_size: int | None = None
    shuffle: bool = False
    drop_last: bool = False
    consumed_samples: int = 0
    seed: int | None = None

    def indices(self, length: int, epoch: int, start: int, stop: int) -> list[int]:
        """The dataset indices at places `start` to `stop` of a pass."""
        if not self.shuffle:
            return list(range(start, stop))
        seed = DEFAULT_SEED if self.seed is None else self.seed
        return permute(np.arange(start, stop), length, seed, epoch).tolist()

    def pass_length(self, length: int, global_batch: int) -> int:
        return length - length % global_batch if self.drop_last else length

    def local_batches(self, length: int, epoch: int) -> Iterator[tuple[int, list[int]]]:
        """This data rank's batches of one pass, each with its place in the pass."""
        size = self.batch_size or 1
        for start in self._local_starts(length, epoch):
            yield start, self.indices(length, epoch, start, min(start + size, length))

    def count_local_batches(self, length: int, epoch: int) -> int:
        return len(self._local_starts(length, epoch))

    def _local_starts(self, length: int, epoch: int) -> range:
        ranks, size = topology.current().data, self.batch_size or 1
        end = self.pass_length(length, size * ranks.size)
        skipped = max(self.consumed_samples - epoch * end, 0)
        stop = skipped + self.pass_length(max(end - skipped, 0), size * ranks.size)
        return range(skipped + ranks.rank * size, stop, size)


class GPTBatchSampler(paddle.io.BatchSampler):
    """For a `paddle.io.DataLoader`: data rank r gets the r-th contiguous slice of each global batch."""

    def __init__(
        self,
        dataset: Sized,
        batch_size: int,
        shuffle: bool = False,
        drop_last: bool = False,
        consumed_samples: int = 0,
        seed: int | None = None,
    ) -> None:
        super().__init__(dataset, batch_size=batch_size, shuffle=shuffle, drop_last=drop_last)
        self.dataset = dataset
        self.order = Sampler(batch_size, shuffle, drop_last, consumed_samples, seed)
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[list[int]]:
        return (indices for _, indices in self.order.local_batches(len(self.dataset), self.epoch))

    def __len__(self) -> int:
        return self.order.count_local_batches(len(self.dataset), self.epoch)


_fleetx_paths.add_names(globals())
