"""Batches of any shape (tensors and arrays in lists, tuples and mappings), and their sizes beside the config's."""

from __future__ import annotations

import copy
import hashlib
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import paddle

from ppfleetx import device, log
from ppfleetx.data.loading.language_batch import LanguageBatch
from ppfleetx.distributed.topology import Axis


@dataclass
class MicroBatch:
    batch: Any
    index: int
    """Its place in the global batch."""
    samples: int
    """0 for a filler: a valid batch that keeps this rank in step with the others, and must not count."""
    sample_ids: Sequence[int]


@dataclass
class GlobalBatch:
    """This rank's part of one update."""

    micro_batches: list[MicroBatch]
    samples: int
    """Over all ranks."""
    epoch: int
    index: int
    """Its place in the epoch."""
    ends_epoch: bool
    position: dict[str, Any]
    """Where the data stands after this batch."""

    def holding(self, batches: Sequence[Any]) -> GlobalBatch:
        """The same, with other contents for its micro-batches."""
        pairs = zip(self.micro_batches, batches, strict=True)
        return replace(self, micro_batches=[replace(micro, batch=batch) for micro, batch in pairs])


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def to_tensors(batch: Any, place: Any = None) -> Any:
    """Only the main thread may leave out the accelerator's `place`."""
    return _map_leaves(batch, _Upload(device.accelerator_place() if place is None else place))


def count_samples(batch: Any) -> int | None:
    """The first axis of the first array, or the length of the first list of plain values."""
    with_rows = sorted(filter(_has_rows, _leaves(batch)), key=_is_column)
    return len(with_rows[0]) if with_rows else None


def take_rows(batch: Any, start: int, stop: int, size: int) -> Any:
    """Those samples of a batch of `size`. What has no entry for each sample is passed on whole."""
    return _map_leaves(batch, lambda leaf: leaf[start:stop] if _has_rows(leaf) and len(leaf) == size else leaf)


def has_other_lengths(batch: Any, size: int) -> bool:
    """Whether `take_rows` passes an array on whole."""
    return any(_has_rows(leaf) and len(leaf) != size for leaf in _leaves(batch))


def fingerprint(batch: Any) -> str:
    """Equal in two processes that hold equal data."""
    digest = hashlib.blake2b(digest_size=16)
    for leaf in _leaves(batch):
        if isinstance(leaf, paddle.Tensor) or hasattr(leaf, "__array_interface__"):
            array = np.asarray(leaf)
            digest.update(repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes())
        elif isinstance(leaf, _PLAIN) or _is_column(leaf):
            digest.update(repr(leaf).encode())
        elif hasattr(leaf, "__dict__"):
            fields = [value for value in vars(leaf).values() if _has_rows(value) or isinstance(value, _PLAIN)]
            digest.update(fingerprint(fields).encode())
    return digest.hexdigest()


_PLAIN = (str, bytes, int, float)


def _is_column(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(item, _PLAIN) for item in value)


def _has_rows(leaf: Any) -> bool:
    return (isinstance(leaf, np.ndarray | paddle.Tensor) and leaf.ndim > 0) or _is_column(leaf)


def _leaves(batch: Any) -> Iterator[Any]:
    if isinstance(batch, Mapping | list | tuple) and not _is_column(batch):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _leaves(part)
        if isinstance(batch, LanguageBatch):
            yield from _leaves(batch.extras)
    else:
        yield batch


def _map_leaves(batch: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(batch, LanguageBatch):
        apply = batch.uploaded if isinstance(change, _Upload) else batch.mapped
        return apply(lambda part: _map_leaves(part, change))
    if isinstance(batch, Mapping):
        mapped = copy.copy(batch) if isinstance(batch, dict | UserDict) else dict(batch)
        mapped.update({key: _map_leaves(part, change) for key, part in batch.items()})
        return mapped
    if isinstance(batch, list | tuple) and not _is_column(batch):
        parts = [_map_leaves(part, change) for part in batch]
        return getattr(batch, "_make", type(batch))(parts)
    return change(batch)


@dataclass(frozen=True)
class _Upload:
    place: Any
    """None for the CPU."""

    def __call__(self, leaf: Any) -> Any:
        if isinstance(leaf, paddle.Tensor):
            return self._tensor(leaf)
        if not isinstance(leaf, np.ndarray) or leaf.dtype.kind not in "biufc":
            return leaf if self.place is None else self._object(leaf)
        # Paddle reads uint16 as bfloat16, and has few kernels for wider unsigned types.
        array = leaf.astype(np.int64) if leaf.dtype.kind == "u" and leaf.itemsize > 1 else leaf
        return device.to_tensor(array) if self.place is None else device.upload(array, self.place)

    def _tensor(self, tensor: paddle.Tensor) -> paddle.Tensor:
        """Datasets make their tensors on the CPU."""
        if self.place is None:
            return (
                tensor if tensor.place.is_cpu_place() else paddle.to_tensor(tensor, None, "cpu", tensor.stop_gradient)
            )
        return tensor if str(tensor.place) == str(self.place) else device.upload(tensor, self.place)

    def _object(self, leaf: Any) -> Any:
        """A collator may have put tensors into an object of its own."""
        declared = (name for base in type(leaf).__mro__ for name in vars(base).get("__slots__", ()))
        slots = [name for name in declared if not name.startswith("__") and hasattr(leaf, name)]
        fields = {**getattr(leaf, "__dict__", {}), **{name: getattr(leaf, name) for name in slots}}
        if not any(isinstance(part, paddle.Tensor) for part in _leaves(fields)):
            return leaf
        moved = copy.copy(leaf)
        fields = _map_leaves(fields, lambda part: self._tensor(part) if isinstance(part, paddle.Tensor) else part)
        for name, value in fields.items():
            object.__setattr__(moved, name, value)
        return moved


@dataclass(frozen=True)
class Sizes:
    """The config's batch sizes, and the ranks that share a global batch."""

    local: int
    micro: int
    ranks: Axis
    training: bool
    multiple_of: int = 1

    def fit(self, batch_size: int) -> tuple[int, int]:
        """The local and micro-batch sizes for a loader with batches of this size.

        Small batches are gathered up to the local size. A batch is split only if the config accumulates.
        """
        local = max(self.local // batch_size, 1) * batch_size
        if local != self.local and self.training:
            log.notice(
                f"The loader's batch size of {batch_size} overrides Global.local_batch_size ({self.local}): "
                f"an update has {local * self.ranks.size} samples."
            )
        return local, self.micro_size(batch_size)

    def micro_size(self, batch_size: int) -> int:
        return min(self.micro, batch_size) if self.micro < self.local else batch_size

    def slots(self, busiest: int) -> int:
        """How many micro-batches every rank runs, if the busiest has this many real ones."""
        return round_up(busiest, self.multiple_of)
