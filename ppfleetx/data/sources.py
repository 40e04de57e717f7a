"""The kinds of stream: batches that are ready, samples to be joined, and a sampler's lists of indices."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import paddle

from ppfleetx import device, log
from ppfleetx.data.batches import count_samples, has_other_lengths, take_rows
from ppfleetx.data.loader import group
from ppfleetx.data.randomness import PrivateGenerators
from ppfleetx.data.reader import Reader, Request, set_epoch


@dataclass(frozen=True)
class Item:
    batch: Any
    """A batch, or a `Request` for one."""
    size: int
    ids: Sequence[int] | None = None
    """Dataset indices, if they mean the same on every rank."""

    def split(self, size: int) -> list[Item]:
        if size >= self.size:
            return [self]
        if has_other_lengths(self.batch, self.size):
            log.notice(
                "Batches are cut into micro-batches along the first axis of their first array. Arrays of another "
                "length go whole into each. If that is wrong, give batches of Global.micro_batch_size samples."
            )
        return [self._part(start, min(start + size, self.size)) for start in range(0, self.size, size)]

    def _part(self, start: int, stop: int) -> Item:
        if isinstance(self.batch, Request):
            batch = replace(self.batch, indices=self.batch.indices[start:stop], place=self.batch.place + start)
        else:
            batch = take_rows(self.batch, start, stop, self.size)
        return Item(batch, stop - start, None if self.ids is None else self.ids[start:stop])


class Stream:
    """Any iterable of batches. Each data rank has its own."""

    shared = False
    """Whether all data ranks see the same batches, which are then dealt among them."""

    def __init__(self, source: Any, rank: int, unsized: int) -> None:
        """`unsized` is the number of samples that a batch without arrays counts as."""
        self.source = source
        self.name = f"the {type(source).__name__}"
        self.seed_rank = rank
        self._unsized = unsized
        self.length: int | None = None
        with contextlib.suppress(Exception):  # An inherited `__len__` can fail in any way.
            self.length = len(source)
        declared = getattr(source, "batch_size", None)
        self.batch_size = declared if isinstance(declared, int) else None
        if isinstance(source, Sequence) and source:
            self.batch_size = count_samples(source[0]) or unsized

    def items(self, epoch: int, skip: int) -> Iterator[Item]:
        set_epoch(self.source, epoch)
        if isinstance(self.source, Sequence):
            batches: Iterator[Any] = (self.source[index] for index in range(skip, len(self.source)))
        else:
            batches = self._after(skip, self.source)
        for batch in batches:
            size = count_samples(batch)
            if size == 0:
                raise ValueError("the batch has no samples")
            yield Item(batch, size or self._unsized)

    def catch_up(self, epoch: int, seed: int) -> None:
        """Bring the source to the state in which an unbroken run would have it at the start of `epoch`."""

    def portable(self, batch: Any) -> Any:
        """The batch in a form that another rank can use."""
        return batch

    def _after(self, skip: int, batches: Any) -> Iterator[Any]:
        if skip:
            log.logger.info("Reading past %d batches of %s to resume, as a stream cannot seek.", skip, self.name)
        return itertools.islice(batches, skip, None)


class SampleStream(Stream):
    """An iterable of samples, which we join into batches."""

    def __init__(
        self, dataset: Any, rank: int, batch_size: int, drop_last: bool, collate: Callable[[list[Any]], Any]
    ) -> None:
        super().__init__(dataset, rank, batch_size)
        self.batch_size = batch_size
        if self.length is not None:
            self.length = self.length // batch_size if drop_last else -(-self.length // batch_size)
        self._drop_last = drop_last
        self._collate = collate

    def items(self, epoch: int, skip: int) -> Iterator[Item]:
        set_epoch(self.source, epoch)
        # Skipped batches are joined too, since a collator may draw random numbers.
        batches = self._after(skip, self._joined())
        while True:
            with device.on_cpu():  # Only the CPU's generator follows the stream's position.
                item = next(batches, None)
            if item is None:
                return
            yield item

    def _joined(self) -> Iterator[Item]:
        for samples in group(self.source, self._unsized, drop_last=False):
            if self._drop_last and len(samples) < self._unsized:
                log.notice(f"drop_last leaves out the last {len(samples)} samples of {self.name}.")
            else:
                yield Item(self._collate(samples), len(samples))


class IndexStream(Stream):
    """A batch sampler over an indexed dataset. Skipping a batch reads none of its samples."""

    def __init__(self, sampler: Any, reader: Reader, rank: int, *, shared: bool, same_dataset: bool) -> None:
        # Ranks often shuffle alike and then each take a part, so they get the same seed.
        super().__init__(sampler, 0, 1)
        self.shared = shared
        self._reader = reader
        self._owner = 0 if shared else rank
        self._same_dataset = same_dataset

    def items(self, epoch: int, skip: int) -> Iterator[Item]:
        tell_epoch(self.source, epoch)
        place = 0
        for number, batch in enumerate(self.source):
            indices = list(batch)
            if number >= skip and indices:
                known = self._same_dataset and all(hasattr(index, "__index__") for index in indices)
                ids = [int(index) for index in indices] if known else None
                yield Item(Request(indices, epoch, place, self._owner), len(indices), ids)
            place += len(indices)

    def catch_up(self, epoch: int, seed: int) -> None:
        inner = getattr(self.source, "sampler", self.source)
        if type(inner).__module__.startswith(paddle.io.__name__) or not epoch or tell_epoch(self.source, epoch):
            return
        # A sampler that cannot be told the epoch may count passes itself.
        for earlier in range(epoch):
            with PrivateGenerators("stream", seed, earlier, self.seed_rank).active():
                for _ in self.source:
                    pass

    def portable(self, batch: Any) -> Any:
        return self._reader.read([batch])[0] if isinstance(batch, Request) else batch


def tell_epoch(sampler: Any, epoch: int) -> bool:
    return set_epoch(sampler, epoch) or set_epoch(getattr(sampler, "sampler", None), epoch)
