"""Taking a `paddle.io.DataLoader` apart.

Its own iterator hangs on a dataset's exception, cannot skip batches, and pads the data to fit the ranks.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import paddle
from paddle.io.dataloader.collate import default_collate_fn, default_convert_fn

from ppfleetx import log
from ppfleetx.data.loading.batches import Sizes, fingerprint
from ppfleetx.data.loading.fetcher import PrivateGenerators, Reader, Request, blame, length_of
from ppfleetx.data.loading.iterable import IndexStream, SampleStream, Stream, tell_epoch
from ppfleetx.data.loading.sampler import GPTBatchSampler, Sampler
from ppfleetx.data.loading.workers import Prefetch

_BATCHES_COMPARED = 4


@dataclass(frozen=True)
class Parts:
    order: Sampler | Stream
    reader: Reader | None = None
    prefetch: Prefetch = Prefetch()  # noqa: RUF009


def can_take_apart(loader: Any) -> bool:
    """A subclass with its own `__iter__` is read as any other iterable."""
    return isinstance(loader, paddle.io.DataLoader) and type(loader).__iter__ is paddle.io.DataLoader.__iter__


def take_apart(loader: Any, sizes: Sizes, seed: int) -> Parts:
    dataset, sampler, rank = loader.dataset, loader.batch_sampler, sizes.ranks.rank
    if sampler is None:  # Each of the dataset's items is a whole batch.
        return Parts(Stream(_Unbatched(dataset, loader.collate_fn or default_convert_fn), rank, sizes.micro))
    collate = loader.collate_fn or default_collate_fn
    if isinstance(dataset, paddle.io.IterableDataset):
        return Parts(
            stream_of_samples(dataset, sizes, loader.batch_size, loader.drop_last, collate, loader.num_workers)
        )

    reader = Reader(dataset, collate, seed)
    prefetch = Prefetch(loader.num_workers, loader.prefetch_factor, loader.timeout, loader.worker_init_fn)
    order = _equivalent_order(sampler, length_of(dataset))
    distributed = isinstance(sampler, GPTBatchSampler) or getattr(sampler, "nranks", 1) > 1
    same_dataset = distributed or _same_on_all_ranks(sizes, lambda: _dataset_mark(reader))
    if order is not None and same_dataset:
        if not distributed and order.batch_size == sizes.local * sizes.ranks.size:
            order = replace(order, batch_size=sizes.local)
        return Parts(order, reader, prefetch)
    shared = same_dataset and not distributed and _same_on_all_ranks(sizes, lambda: _sampler_mark(sampler, seed))
    return Parts(IndexStream(sampler, reader, rank, shared=shared, same_dataset=same_dataset), reader, prefetch)


def stream_of_samples(
    dataset: Any, sizes: Sizes, batch_size: int, drop_last: bool, collate: Callable[..., Any], num_workers: int
) -> Stream:
    if num_workers:
        log.notice(f"num_workers has no effect on {type(dataset).__name__}: each rank reads its stream by itself.")
    return SampleStream(dataset, sizes.ranks.rank, batch_size, drop_last and sizes.training, collate)


def _equivalent_order(sampler: Any, length: int) -> Sampler | None:
    """Our order in place of a sampler that only goes through the whole dataset, straight or shuffled."""
    walk = type(sampler).__iter__
    if walk is GPTBatchSampler.__iter__ and len(sampler.dataset) == length:
        return sampler.order
    if walk is paddle.io.DistributedBatchSampler.__iter__ and len(sampler.dataset) == length:
        return Sampler(sampler.batch_size, sampler.shuffle, sampler.drop_last)
    if walk is not paddle.io.BatchSampler.__iter__:
        return None
    inner = sampler.sampler
    shuffled = type(inner) is paddle.io.RandomSampler and not inner.replacement and inner.generator is None
    if (shuffled or type(inner) is paddle.io.SequenceSampler) and len(inner) == len(inner.data_source) == length:
        return Sampler(sampler.batch_size, shuffled, sampler.drop_last)
    return None


def _same_on_all_ranks(sizes: Sizes, mark: Callable[[], Any]) -> bool:
    return sizes.ranks.size == 1 or len(set(sizes.ranks.gather(mark()))) == 1


def _dataset_mark(reader: Reader) -> Any:
    """Differs between ranks if the user has already given each its own part of the data."""
    length = len(reader.dataset)
    indices = [0, length // 2, length - 1] if length else []
    return length, fingerprint(replace(reader, collate=list).read([Request(indices, 0, 0)]))


def _sampler_mark(sampler: Any, seed: int) -> str:
    """The sampler's first batches, drawn from a copy so that its own state stays as it is."""
    datasets = (getattr(sampler, name, None) for name in ("dataset", "data_source"))
    try:
        trial = copy.deepcopy(sampler, {id(dataset): dataset for dataset in datasets})
    except TypeError:  # It holds a generator or an open file.
        trial = sampler
    try:
        with PrivateGenerators("stream", seed, 0, 0).active():
            tell_epoch(trial, 0)
            return repr([list(batch) for batch in itertools.islice(trial, _BATCHES_COMPARED)])
    except Exception as error:
        raise blame(f"The sampler {type(sampler).__name__} failed", error) from error


class _Unbatched:
    def __init__(self, dataset: Any, convert: Callable[[Any], Any]) -> None:
        self._dataset = dataset
        self._convert = convert

    def __len__(self) -> int:
        return len(self._dataset)

    def __iter__(self) -> Any:
        if isinstance(self._dataset, paddle.io.IterableDataset):
            return map(self._convert, self._dataset)
        return (self._convert(self._dataset[index]) for index in range(len(self)))
