"""A dataset with its order, its collator and its workers."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import paddle
from paddle.io.dataloader.collate import default_collate_fn

from ppfleetx.data.batches import to_tensors
from ppfleetx.data.reader import Reader, Request
from ppfleetx.data.sampler import DEFAULT_SEED, Sampler
from ppfleetx.data.workers import Prefetch


@dataclass
class Loader:
    """What `build_dataloader` returns. Iterating gives this rank's batches of one pass."""

    dataset: Any
    sampler: Sampler = field(default_factory=Sampler)
    collate_fn: Callable[[list[Any]], Any] = default_collate_fn
    prefetch: Prefetch = field(default_factory=Prefetch)
    epoch: int = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        if is_stream(self.dataset):
            raise TypeError("A stream has no length.")
        return self.sampler.count_local_batches(len(self.dataset), self.epoch)

    def __iter__(self) -> Iterator[Any]:
        epoch, self.epoch = self.epoch, self.epoch + 1
        if is_stream(self.dataset):
            for samples in group(self.dataset, self.sampler.batch_size or 1, self.sampler.drop_last):
                yield to_tensors(self.collate_fn(samples))
            return
        reader = Reader(self.dataset, self.collate_fn, DEFAULT_SEED if self.sampler.seed is None else self.sampler.seed)
        length = len(self.dataset)
        first = epoch * length if is_endless(self.dataset) else 0
        for place, indices in self.sampler.local_batches(length, epoch):
            yield to_tensors(reader.read([Request([first + index for index in indices], epoch, place)])[0])

    __call__ = __iter__


def is_stream(dataset: Any) -> bool:
    indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    return isinstance(dataset, paddle.io.IterableDataset) or not indexed


def is_endless(dataset: Any) -> bool:
    """Whether the dataset goes on past its length with further passes, which it shuffles itself."""
    return getattr(dataset, "endless", False) is True


def group(samples: Any, size: int, drop_last: bool) -> Iterator[list[Any]]:
    iterator = (sample for sample in samples)  # Some datasets' `__iter__` returns what has only `__next__`.
    while (batch := list(itertools.islice(iterator, size))) and (len(batch) == size or not drop_last):
        yield batch
