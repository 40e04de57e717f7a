"""The engine's view of any loader: global batches, from any position, dealt to ranks as micro-batches."""

from __future__ import annotations

import contextlib
import itertools
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import paddle

from ppfleetx import log
from ppfleetx.config import Config
from ppfleetx.data.loading.batches import GlobalBatch, MicroBatch, Sizes, fingerprint, to_tensors
from ppfleetx.data.loading.fetcher import Reader, Request
from ppfleetx.data.loading.iterable import Stream, StreamedBatches
from ppfleetx.data.loading.loader import IndexedBatches, Loader, is_stream
from ppfleetx.data.loading.paddle_loader import Parts, can_take_apart, stream_of_samples, take_apart
from ppfleetx.data.loading.sampler import Sampler
from ppfleetx.data.loading.workers import Pending, Workers, start_workers
from ppfleetx.distributed import topology
from ppfleetx.errors import DataError

__all__ = ["Feed", "GlobalBatch", "MicroBatch"]


class Feed:
    """Reads our `Loader`, a `paddle.io.DataLoader`, or any iterable of batches. All ranks build and read it together.

    Every rank gets the same number of micro-batches, a multiple of `multiple_of`; fillers make up the difference.
    """

    def __init__(self, loader: Any, config: Config, *, training: bool, multiple_of: int = 1) -> None:
        sizes = Sizes.from_config(config, topology.current().data, training, multiple_of)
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
            yield from (_filled(plan, {}) for plan in plans)
            return
        workers = start_workers(self._parts.reader, self._parts.prefetch)
        self._workers.append(workers)
        waiting: deque[tuple[GlobalBatch, dict[int, Request], Pending]] = deque()
        try:
            while True:
                for plan in itertools.islice(plans, workers.depth + 1 - len(waiting)):
                    # Fillers share one request, which is read once.
                    requests = {id(m.batch): m.batch for m in plan.micro_batches if isinstance(m.batch, Request)}
                    waiting.append((plan, requests, workers.submit(list(requests.values())) if requests else list))
                if not waiting:
                    return
                plan, requests, pending = waiting.popleft()
                yield _filled(plan, dict(zip(requests, pending(), strict=True)))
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


def _filled(plan: GlobalBatch, read: Mapping[int, Any]) -> GlobalBatch:
    for micro in plan.micro_batches:
        micro.batch = to_tensors(read.get(id(micro.batch), micro.batch))
    return plan


def _parts_of(loader: Any, sizes: Sizes, seed: int) -> Parts:
    if isinstance(loader, Loader):
        dataset, sampler, collate = loader.dataset, loader.sampler, loader.collate_fn
        if is_stream(dataset):
            size, workers = sampler.batch_size or sizes.local, loader.prefetch.num_workers
            return Parts(stream_of_samples(dataset, sizes, size, sampler.drop_last, collate, workers))
        return Parts(sampler, Reader(dataset, collate, seed if sampler.seed is None else sampler.seed), loader.prefetch)
    if can_take_apart(loader):
        return take_apart(loader, sizes, seed)
    if not isinstance(loader, Iterable) or isinstance(loader, str | bytes | Mapping):
        is_dataset = isinstance(loader, paddle.io.Dataset) or hasattr(loader, "__getitem__")
        mend = " Wrap a dataset in a paddle.io.DataLoader." if is_dataset else ""
        raise DataError(f"A loader must be an iterable of batches, but this is a {type(loader).__name__}.{mend}")
    return Parts(Stream(loader, sizes.ranks.rank, sizes.micro))
