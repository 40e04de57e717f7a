"""Shuffles that can be read at any place without being built. They are the same in every release."""

from __future__ import annotations

import functools
import hashlib

import numpy as np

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
