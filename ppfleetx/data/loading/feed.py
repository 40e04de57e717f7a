"""The engine's view of any loader: global batches, from any position, dealt to ranks as micro-batches."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import paddle
from paddle.io.dataloader.collate import default_collate_fn, default_convert_fn

from ppfleetx import device, log
from ppfleetx.config import Config
from ppfleetx.data.loading.batches import GlobalBatch, MicroBatch, Sizes, fingerprint, to_tensors
from ppfleetx.data.loading.fetcher import PrivateGenerators, Reader, Request, blame, length_of
from ppfleetx.data.loading.iterable import IndexStream, SampleStream, Stream, StreamedBatches, tell_epoch
from ppfleetx.data.loading.loader import IndexedBatches, Loader, is_stream
from ppfleetx.data.loading.sampler import GPTBatchSampler, Sampler
from ppfleetx.data.loading.workers import Pending, Prefetch, Workers, start_workers
from ppfleetx.distributed import topology
from ppfleetx.errors import DataError

__all__ = ["Feed", "GlobalBatch", "MicroBatch"]
_BATCHES_COMPARED = 4


class Feed:
    """Reads our `Loader`, a `paddle.io.DataLoader`, or any iterable of batches. All ranks build and read it together.

    Every rank gets the same number of micro-batches, a multiple of `multiple_of`; fillers make up the difference.
    """

    def __init__(self, loader: Any, config: Config, *, training: bool, multiple_of: int = 1) -> None:
        local, micro = config.Global.local_batch_size, config.Global.micro_batch_size
        sizes = Sizes(local, micro, topology.current().data, training, multiple_of)
        seed = config.Global.seed
        self.dataset = getattr(loader, "dataset", None)
        self._parts = _parts_of(loader, sizes, seed)
        self._workers: list[Workers] = []
        self._compared = self._parts.reader is not None and not self._parts.reader.draws
        order = self._parts.order
        self._source: IndexedBatches | StreamedBatches
        if isinstance(order, Sampler):
            order = order if order.seed is not None else replace(order, seed=seed)
            self._source = IndexedBatches(self.dataset, order, sizes, config.Engine.run_mode == "step")
        else:
            self._source = StreamedBatches(order, sizes, seed)
        self.batches_per_epoch: int | None = self._source.batches_per_epoch
        self.repeats: bool = self._source.repeats
        self.start: dict[str, Any] = self._source.start
        if getattr(self.dataset, "packing", False) is True and sizes.micro == 1:
            log.notice("packing joins the rows of a micro-batch, so it has no effect at a micro_batch_size of 1.")

    def batches(self, position: Mapping[str, Any], *, epochs: int | None) -> Generator[GlobalBatch, None, None]:
        """From `position` until `epochs` passes in all are done; None goes on for ever."""
        with contextlib.closing(self._read(self._source.plan(position, epochs))) as batches:
            for batch in batches:
                if not self._compared:
                    self._compared = True
                    _check_replicas_agree(batch)
                yield batch

    def close(self) -> None:
        """Stop the workers of every unfinished `batches`."""
        for workers in self._workers:
            workers.close()

    def _read(self, plans: Iterator[GlobalBatch]) -> Generator[GlobalBatch, None, None]:
        if self._parts.reader is None:
            yield from (_filled(plan, (), []) for plan in plans)
            return
        prefetch = self._parts.prefetch
        is_fixed = isinstance(self._source, IndexedBatches) and not self._parts.reader.draws
        if is_fixed and not prefetch.num_workers and not device.is_cpu():
            prefetch = Prefetch(num_workers=1, prefetch_factor=1)  # Training cannot affect such batches.
        workers = start_workers(self._parts.reader, prefetch)
        self._workers.append(workers)
        waiting: deque[Pending] = deque()
        try:
            while True:
                for plan in itertools.islice(plans, workers.depth + 1 - len(waiting)):
                    # Fillers share one request, which is read once.
                    requests = {id(m.batch): m.batch for m in plan.micro_batches if isinstance(m.batch, Request)}
                    waiting.append(workers.submit(list(requests.values()), functools.partial(_filled, plan, requests)))
                if not waiting:
                    return
                yield waiting.popleft()()
        finally:
            workers.close()
            self._workers.remove(workers)


def _check_replicas_agree(batch: GlobalBatch) -> None:
    """Ranks that hold parts of one model would otherwise mix the activations of different samples, without an error."""
    job = topology.current()
    if job.world.size == job.data.size:
        return
    mark = fingerprint([micro.batch for micro in batch.micro_batches])
    if len(set(job.world.gather((job.data.rank, mark)))) > job.data.size:
        raise DataError(
            "Ranks that hold parts of one model read different data. Divide the data by env.get_data_world_rank(), "
            "not by the process's rank, and give every random generator of your own a fixed seed."
        )


def _filled(plan: GlobalBatch, requests: Iterable[int], batches: list[Any], place: Any = None) -> GlobalBatch:
    """`requests` are the `id`s of those that `batches` answer."""
    read = dict(zip(requests, batches, strict=True))
    for micro in plan.micro_batches:
        micro.batch = to_tensors(read.get(id(micro.batch), micro.batch), place)
    return plan


def _parts_of(loader: Any, sizes: Sizes, seed: int) -> Parts:
    if isinstance(loader, Loader):
        dataset, sampler, collate = loader.dataset, loader.sampler, loader.collate_fn
        if is_stream(dataset):
            size, workers = sampler.batch_size or sizes.local, loader.prefetch.num_workers
            return Parts(stream_of_samples(dataset, sizes, size, sampler.drop_last, collate, workers))
        return Parts(sampler, Reader(dataset, collate, seed if sampler.seed is None else sampler.seed), loader.prefetch)
    # A subclass with its own `__iter__` is read as any other iterable.
    if isinstance(loader, paddle.io.DataLoader) and type(loader).__iter__ is paddle.io.DataLoader.__iter__:
        return take_apart(loader, sizes, seed)
    if not isinstance(loader, Iterable) or isinstance(loader, str | bytes | Mapping):
        is_dataset = isinstance(loader, paddle.io.Dataset) or hasattr(loader, "__getitem__")
        fix = " Wrap a dataset in a paddle.io.DataLoader." if is_dataset else ""
        raise DataError(f"A loader must be an iterable of batches, but this is a {type(loader).__name__}.{fix}")
    return Parts(Stream(loader, sizes.ranks.rank, sizes.micro))


@dataclass(frozen=True)
class Parts:
    order: Sampler | Stream
    reader: Reader | None = None
    prefetch: Prefetch = Prefetch()  # noqa: RUF009


def take_apart(loader: Any, sizes: Sizes, seed: int) -> Parts:
    """A `DataLoader`'s iterator hangs on a dataset's exception, cannot skip batches, and pads data to fit the ranks."""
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
