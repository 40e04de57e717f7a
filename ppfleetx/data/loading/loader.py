"""A dataset that every rank can index, with its order, its collator and its workers, as global batches."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import paddle
from paddle.io.dataloader.collate import default_collate_fn

from ppfleetx import log
from ppfleetx.data.loading.batches import GlobalBatch, MicroBatch, Sizes, to_tensors
from ppfleetx.data.loading.fetcher import Reader, Request, length_of
from ppfleetx.data.loading.sampler import DEFAULT_SEED, Sampler
from ppfleetx.data.loading.workers import Prefetch
from ppfleetx.errors import DataError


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


class IndexedBatches:
    """Any batch follows from its position by arithmetic, so ranks need not talk and a resume reads nothing."""

    def __init__(self, dataset: Any, sampler: Sampler, sizes: Sizes, step_mode: bool) -> None:
        self._sizes = sizes
        self._name = type(dataset).__name__
        self._length = length_of(dataset)
        self._endless = is_endless(dataset)
        self.repeats = self._endless and sizes.training and step_mode
        local, self._micro = sizes.fit(sampler.batch_size or sizes.local)
        self._global = local * sizes.ranks.size
        if not self._length:
            raise DataError(f"{self._name} has no samples.")
        self._sampler = replace(
            sampler, drop_last=sampler.drop_last and self._may_drop(), shuffle=sampler.shuffle and not self._endless
        )
        self._pass = self._sampler.pass_length(self._length, self._global)
        self.batches_per_epoch = None if self.repeats else -(-self._pass // self._global)
        consumed = sampler.consumed_samples if sizes.training else 0
        if consumed != sampler.consumed_samples:
            log.notice("consumed_samples applies only to training: evaluation and prediction use every sample.")
        self.start = {"samples": consumed, "epoch": 0 if self.repeats else consumed // self._pass}

    def plan(self, position: Mapping[str, Any], epochs: int | None) -> Iterator[GlobalBatch]:
        samples = position["samples"]
        epoch, offset = (0, samples) if self.repeats else divmod(samples, self._pass)
        # The two differ only if the dataset's length, or what drop_last leaves of it, has changed during the run.
        if "offset" in position and not self.repeats:
            epoch, offset = position["epoch"], position["offset"]
            if self._endless:
                epoch, offset = epoch + offset // self._pass, offset % self._pass
            elif offset >= self._pass:
                epoch, offset = epoch + 1, 0
        while self.repeats or epochs is None or epoch < epochs:
            size = self._global if self.repeats else min(self._global, self._pass - offset)
            ends_epoch = not self.repeats and offset + size == self._pass
            samples += size
            after = {"samples": samples, "epoch": epoch + ends_epoch, "offset": 0 if ends_epoch else offset + size}
            yield GlobalBatch(self._deal(epoch, offset, size), size, epoch, offset // self._global, ends_epoch, after)
            epoch, offset = after["epoch"], after["offset"]

    def _deal(self, epoch: int, offset: int, size: int) -> list[MicroBatch]:
        """Cut the global batch into the same micro-batches in any layout, and give this rank a run of them."""
        ranks, micro = self._sizes.ranks, self._micro
        count = -(-size // micro)
        share = -(-count // ranks.size)
        slots = self._sizes.slots(share)
        first, last = min(ranks.rank * share, count), min((ranks.rank + 1) * share, count)
        start = offset + first * micro
        indices = self._indices(epoch, start, offset + min(last * micro, size))
        dealt = []
        for at in range(0, len(indices), micro):
            ids = indices[at : at + micro]
            dealt.append(MicroBatch(Request(ids, epoch, start + at), first + at // micro, len(ids), ids))
        if len(dealt) < slots:
            filler = Request(self._indices(epoch, offset, offset + min(micro, size)), epoch, offset)
            dealt += [MicroBatch(filler, count + ranks.rank * slots + slot, 0, ()) for slot in range(len(dealt), slots)]
        return dealt

    def _indices(self, epoch: int, start: int, stop: int) -> list[int]:
        skip = epoch * self._length if self._endless else 0
        return self._sampler.indices(self._length, epoch, skip + start, skip + max(start, stop))

    def _may_drop(self) -> bool:
        left_over = self._length % self._global
        if self.repeats or not left_over:
            return False
        if not self._sizes.training:
            message = "drop_last applies only to training: evaluation and prediction use every sample."
            log.notice_unused("Data.Eval.sampler.drop_last", message)
            return False
        if left_over == self._length:
            raise DataError(
                f"{self._name} has {self._length} samples, fewer than a global batch of {self._global}, "
                "so drop_last leaves none. Turn it off, or use a smaller batch."
            )
        log.notice(f"drop_last leaves out {left_over} of the {self._length} samples of {self._name} in each epoch.")
        return True
