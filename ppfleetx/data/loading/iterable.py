"""Global batches from an order that can only be walked: an iterable, or a user's own sampler."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import paddle

from ppfleetx import device, log
from ppfleetx.data.loading.batches import (
    GlobalBatch,
    MicroBatch,
    Sizes,
    count_samples,
    fingerprint,
    has_other_lengths,
    take_rows,
)
from ppfleetx.data.loading.fetcher import PrivateGenerators, Reader, Request, blame, set_epoch
from ppfleetx.data.loading.loader import group
from ppfleetx.errors import DataError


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
                "length go uncut into each. If that is wrong, give batches of Global.micro_batch_size samples."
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


_EMPTY = object()


class StreamedBatches:
    """Ranks tell each other what they have for each global batch. An epoch lasts until the last one runs out."""

    repeats = False

    def __init__(self, stream: Stream, sizes: Sizes, seed: int) -> None:
        self._stream = stream
        self._sizes = sizes
        self._seed = seed
        self._filler: Any = _EMPTY
        self.start = {"samples": 0, "epoch": 0}
        self.batches_per_epoch = self._count_batches()

    def plan(self, position: Mapping[str, Any], epochs: int | None) -> Iterator[GlobalBatch]:
        samples, first_epoch = position["samples"], position.get("epoch", 0)
        self._stream.catch_up(first_epoch, self._seed)
        for epoch in itertools.count(first_epoch) if epochs is None else range(first_epoch, epochs):
            resumed = position if epoch == first_epoch else {}
            offset, index = resumed.get("offset", 0), resumed.get("index", 0)
            cursor = _Cursor(self._stream, epoch, self._seed, self._batches_to_skip(resumed))
            ends_epoch = False
            while not ends_epoch:
                mine, counts, taken, ends_epoch = self._take(cursor, compare=epoch == 0 and index == 0)
                size = sum(map(sum, counts))
                if not size:
                    if offset:  # The data has become shorter since the checkpoint.
                        break
                    raise self._no_data(epoch)
                dealt = self._deal(mine, counts, offset)
                samples, offset, index = samples + size, offset + size, index + 1
                after = {"epoch": epoch + 1} if ends_epoch else {"offset": offset, "index": index, "taken": taken}
                yield GlobalBatch(
                    dealt, size, epoch, index - 1, ends_epoch, {"samples": samples, "epoch": epoch} | after
                )

    def _take(self, cursor: _Cursor, compare: bool) -> tuple[list[Item], list[list[int]], list[int], bool]:
        """This rank's micro-batches; each rank's micro-batch sizes and batches taken; whether all are done."""
        ranks = self._sizes.ranks
        if self._stream.shared:
            with cursor.generators.active():
                groups = [self._gather(cursor) for _ in range(ranks.size)]
            return groups[ranks.rank], [[item.size for item in group] for group in groups], [cursor.taken], cursor.done
        with cursor.generators.active():
            mine = self._gather(cursor)
        mark = fingerprint([item.batch for item in mine]) if compare and ranks.size > 1 and mine else None
        reports = ranks.gather(([item.size for item in mine], cursor.taken, cursor.done, mark))
        counts, taken, done, marks = (list(column) for column in zip(*reports, strict=True))
        if len(set(filter(None, marks))) < len(list(filter(None, marks))):
            log.notice(
                f"Several data ranks read the same first batch from {self._stream.name}, so samples probably count "
                "more than once. Give each rank its own part, by env.get_data_world_rank() and "
                "env.get_data_world_size(), or use a dataset with __getitem__ and __len__."
            )
        return mine, counts, taken, all(done)

    def _gather(self, cursor: _Cursor) -> list[Item]:
        """As many of the stream's batches as fit into a local batch, and at least one, cut into micro-batches."""
        pieces: list[Item] = []
        held = 0
        while cursor.ahead is not None and (not held or held + cursor.ahead.size <= self._sizes.local):
            item = cursor.take()
            if cursor.taken == 1 and not cursor.done:
                self._sizes.fit(item.size)
            held += item.size
            pieces += item.split(self._sizes.micro_size(item.size))
        return pieces

    def _deal(self, mine: list[Item], counts: list[list[int]], offset: int) -> list[MicroBatch]:
        rank = self._sizes.ranks.rank
        index, place = sum(map(len, counts[:rank])), offset + sum(map(sum, counts[:rank]))
        dealt: list[MicroBatch] = []
        for item in mine:
            ids = range(place, place + item.size) if item.ids is None else item.ids
            dealt.append(MicroBatch(item.batch, index + len(dealt), item.size, ids))
            place += item.size
        self._keep_filler(mine, counts)
        slots = self._sizes.slots(max(map(len, counts)))
        spare = sum(map(len, counts)) + rank * slots
        return dealt + [MicroBatch(self._filler, spare + slot, 0, ()) for slot in range(len(dealt), slots)]

    def _keep_filler(self, mine: list[Item], counts: list[list[int]]) -> None:
        if mine:
            self._filler = mine[0].batch
        if all(counts):
            return
        # A rank that has had no batch yet gets another's.
        ranks = self._sizes.ranks
        if any(ranks.gather(self._filler is _EMPTY)):
            sender = next(rank for rank, sizes in enumerate(counts) if sizes)
            sent = ranks.gather(self._stream.portable(self._filler) if ranks.rank == sender else None)[sender]
            self._filler = sent if self._filler is _EMPTY else self._filler

    def _batches_to_skip(self, position: Mapping[str, Any]) -> int:
        ranks = self._sizes.ranks
        taken = position.get("taken")
        if taken is None:
            if position.get("offset"):
                log.notice(f"The run was saved with another kind of loader, so {self._stream.name} restarts its epoch.")
            return 0
        if self._stream.shared:
            return sum(taken)
        if len(taken) == ranks.size:
            return taken[ranks.rank]
        log.notice(
            f"The run was saved on {len(taken)} data ranks and now has {ranks.size}. Each rank has its own part of "
            f"{self._stream.name}, so some samples of this epoch may be repeated or missed."
        )
        return sum(taken) // ranks.size

    def _count_batches(self) -> int | None:
        ranks, length, size = self._sizes.ranks, self._stream.length, self._stream.batch_size
        count = None
        if length is not None and (size or self._sizes.local == 1):
            count = -(
                -length // (max(self._sizes.local // (size or 1), 1) * (ranks.size if self._stream.shared else 1))
            )
        counts = ranks.gather(count)
        return None if None in counts else max(count or 0 for count in counts)

    def _no_data(self, epoch: int) -> DataError:
        if epoch == 0:
            return DataError(f"{self._stream.name} gave no batches. It is empty, or an iterator that was used up.")
        return DataError(
            f"{self._stream.name} gave no batches in epoch {epoch + 1}: it can be read only once. "
            "Pass something that can be iterated again, or train for fewer steps."
        )


class _Cursor:
    """One pass over a stream, read one batch ahead so that the last is known to be the last."""

    def __init__(self, stream: Stream, epoch: int, seed: int, skip: int) -> None:
        self._stream = stream
        self.generators = PrivateGenerators("stream", seed, epoch, stream.seed_rank)
        self._items = stream.items(epoch, skip)
        self.taken = skip
        with self.generators.active():
            self.ahead = self._pull()

    @property
    def done(self) -> bool:
        return self.ahead is None

    def take(self) -> Item:
        """Call it while `generators` are active."""
        assert self.ahead is not None
        item = self.ahead
        self.taken += 1
        self.ahead = self._pull()
        return item

    def _pull(self) -> Item | None:
        try:
            return next(self._items, None)
        except Exception as error:
            raise blame(f"{self._stream.name} failed on batch {self.taken}", error) from error
