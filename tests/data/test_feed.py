import collections
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import tracemalloc

import numpy as np
import paddle
import pytest
from paddle.io import BatchSampler, DataLoader, DistributedBatchSampler, WeightedRandomSampler

from ppfleetx.data import GPTBatchSampler, Loader
from ppfleetx.data.loading.feed import Feed
from ppfleetx.data.loading.sampler import Sampler
from ppfleetx.data.loading.workers import Prefetch
from ppfleetx.errors import DataError
from tests.support.feeding import Counting, Numbers, feed_config, field, flat, read

pytestmark = pytest.mark.timeout(60)


class CountsItsPasses(BatchSampler):
    """Its state is its own, and it cannot be told the epoch."""

    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __iter__(self):
        order = self.generator.permutation(10).tolist()
        return (order[start : start + 4] for start in range(0, 10, 4))


def weighted(dataset):
    sampler = WeightedRandomSampler(np.arange(1.0, 11), 10)
    return DataLoader(dataset, batch_sampler=BatchSampler(sampler=sampler, batch_size=4))


INDEXED = {
    "ours": lambda dataset: Loader(dataset, Sampler(shuffle=True)),
    "paddle": lambda dataset: DataLoader(dataset, batch_size=4, shuffle=True),
    "workers": lambda dataset: DataLoader(dataset, batch_size=4, shuffle=True, num_workers=2),
    "distributed": lambda data: DataLoader(data, batch_sampler=DistributedBatchSampler(data, 4, shuffle=True)),
    "gpt": lambda dataset: DataLoader(dataset, batch_sampler=GPTBatchSampler(dataset, 4)),
    "weighted": weighted,
    "stateful": lambda dataset: DataLoader(dataset, batch_sampler=CountsItsPasses()),
}
STREAMS = {
    "iterable dataset": lambda _: DataLoader(Counting(range(10)), batch_size=4),
    "our stream": lambda _: Loader(Counting(range(10))),
    "list": lambda _: [(np.arange(10)[at : at + 2], np.zeros((2, 1))) for at in range(0, 10, 2)],
}


@pytest.mark.parametrize("kind", INDEXED | STREAMS)
def test_a_resume_anywhere_continues_the_unbroken_run_with_its_random_draws(kind):
    make, config = (INDEXED | STREAMS)[kind], feed_config(4, 2)
    whole = read(make(Numbers(10)), config, epochs=3)
    assert [(b.epoch, b.index, b.samples, b.ends_epoch) for b in whole[3:6]] == [
        (1, 0, 4, False),
        (1, 1, 4, False),
        (1, 2, 2, True),
    ]
    assert whole[-1].position["samples"] == 30
    for stop in (1, 3, 4, 9):
        np.random.seed(stop)
        rest = read(make(Numbers(10)), config, position=whole[stop - 1].position, epochs=3)
        assert (field(rest), field(rest, 1)) == (field(whole[stop:]), field(whole[stop:], 1))
        assert [batch.position for batch in rest] == [batch.position for batch in whole[stop:]]


@pytest.mark.parametrize("kind", [kind for kind in INDEXED if kind != "workers"])
def test_a_resume_reads_no_skipped_sample(kind):
    position = read(INDEXED[kind](Numbers(10)), feed_config(4), epochs=None, limit=7)[-1].position
    dataset = Numbers(10)
    read(INDEXED[kind](dataset), feed_config(4), position=position, epochs=None, limit=1)
    assert dataset.reads == 4


def test_step_one_million_of_a_huge_dataset_needs_one_batch_of_reads_and_no_memory():
    dataset, config = Numbers(10**12), feed_config(64)
    tracemalloc.start()
    (batch,) = read(Loader(dataset, Sampler(shuffle=True)), config, position={"samples": 64 * 10**6}, limit=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (batch.index, dataset.reads) == (10**6, 64)
    assert peak < 2**20


def test_samples_and_their_draws_depend_on_the_seed_but_not_on_batch_sizes_or_workers():
    def samples(config, workers=0):
        batches = read(Loader(Numbers(11), Sampler(shuffle=True), prefetch=Prefetch(workers)), config, epochs=2)
        return flat(field(batches)), flat(field(batches, 1))

    ids, draws = samples(feed_config(4))
    assert sorted(ids[:11]) == sorted(ids[11:]) == list(range(11)) and ids[:11] != ids[11:]
    assert len(set(flat(draws))) == 22 * 3
    assert samples(feed_config(6, 2)) == samples(feed_config(1), workers=2) == (ids, draws)
    assert samples(feed_config(4, seed=8))[0] != ids


@pytest.mark.parametrize("kind", ["ours", "weighted", "iterable dataset"])
def test_reading_leaves_the_global_generators_as_they_were(kind):
    def draws(between):
        random.seed(1), np.random.seed(1), paddle.seed(1)
        between()
        return random.random(), np.random.rand(), paddle.rand([1]).item()

    assert draws(lambda: read((INDEXED | STREAMS)[kind](Numbers(10)), feed_config(4))) == draws(lambda: None)


@pytest.mark.parametrize("kind", ["ours", "paddle", "workers", "stateful"])
def test_an_exception_in_a_dataset_names_the_sample_and_the_line(kind):
    with pytest.raises(
        DataError, match=r"Numbers failed on sample 6: KeyError: 'no such picture' \(.*feeding.py, line"
    ):
        read(INDEXED[kind](Numbers(10, broken=6)), feed_config(4))


def test_an_exception_in_a_stream_or_a_collator_is_one_message():
    with pytest.raises(DataError, match="Counting failed on batch 2: ValueError"):
        read(DataLoader(Counting([1, 2, 3, 4, "five"]), batch_size=2), feed_config(2))
    with pytest.raises(DataError, match=r"Samples 0, 1 of list could not be joined.*same shape"):
        read(Loader([np.zeros(1), np.zeros(2)]), feed_config(2))


class Misbehaves(Numbers):
    def __init__(self, act):
        super().__init__(8)
        self.act = act

    def __getitem__(self, index):
        if index == 4:
            self.act()
        return np.int64(os.getpid()), index


def test_a_worker_that_dies_or_stalls_is_an_error():
    dies = Misbehaves(lambda: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(DataError, match="worker died while it read the batch that begins with sample 4"):
        read(DataLoader(dies, batch_size=4, num_workers=2), feed_config(4))
    stalls = Loader(Misbehaves(threading.Event().wait), prefetch=Prefetch(1, timeout=0.2))
    with pytest.raises(DataError, match=r"sample 4 of Misbehaves took over 0\.2 s"):
        read(stalls, feed_config(4), position={"samples": 4})


def test_workers_outlive_a_stop_signal_and_end_with_the_feed():
    signalled = Misbehaves(lambda: os.kill(os.getpid(), signal.SIGTERM))
    pids = set(flat(field(read(DataLoader(signalled, batch_size=4, num_workers=2), feed_config(4), limit=2))))
    assert len(pids) == 2 and os.getpid() not in pids
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_a_daemonic_process_can_have_workers(monkeypatch):
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    assert field(read(DataLoader(Numbers(4), batch_size=2, num_workers=2), feed_config(2))) == [[0, 1], [2, 3]]
    assert multiprocessing.current_process().daemon


def test_each_worker_runs_its_initialiser():
    dataset = Numbers(4)
    loader = DataLoader(
        dataset, batch_size=2, num_workers=2, worker_init_fn=lambda n: setattr(dataset, "first", n * 10)
    )
    assert field(read(loader, feed_config(2))) == [[0, 1], [12, 13]]


@pytest.mark.parametrize("ready", [False, True])
@pytest.mark.parametrize(
    ("size", "local", "micro", "expected", "overrides"),
    [
        (4, 4, 4, [4], False),
        (4, 4, 2, [2, 2], False),
        (2, 8, 8, [2, 2, 2, 2], False),
        (8, 2, 2, [8], True),
        (8, 4, 2, [2, 2, 2, 2], True),
        (3, 8, 8, [3, 3], True),
    ],
)
def test_a_loaders_batches_are_gathered_or_split_to_fit_the_config(
    size, local, micro, expected, overrides, ready, notices
):
    loader = DataLoader(Numbers(24), batch_size=size)
    if ready:
        loader = [[np.arange(at, at + size)] for at in range(0, 24, size)]
    batches = read(loader, feed_config(local, micro))
    assert [part.samples for part in batches[0].micro_batches] == expected
    assert flat(field(batches)) == flat(part.sample_ids for b in batches for part in b.micro_batches) == list(range(24))
    assert Feed(loader, feed_config(local, micro), training=True).batches_per_epoch == len(batches)
    assert any("overrides" in notice for notice in notices) == overrides


@pytest.mark.parametrize("kind", ["ours", "list"])
def test_fillers_round_up_the_micro_batches_and_count_for_nothing(kind):
    last = read((INDEXED | STREAMS)[kind](Numbers(10)), feed_config(4, 2), multiple_of=2)[-1]
    assert [(part.samples, len(part.sample_ids), len(part.batch[0])) for part in last.micro_batches] == [
        (2, 2, 2),
        (0, 0, 2),
    ]


def test_drop_last_is_counted_in_training_and_drops_nothing_from_an_evaluation(notices):
    for dataset in (Numbers(10), Counting(range(10))):
        loader = DataLoader(dataset, batch_size=4, drop_last=True)
        assert [batch.samples for batch in read(loader, feed_config(4), epochs=2)] == [4] * 4
        assert "leaves out" in notices[-1] and " 2 " in notices[-1]
        assert flat(field(read(loader, feed_config(4), training=False))) == list(range(10))
    with pytest.raises(DataError, match="fewer than a global batch"):
        read(DataLoader(Numbers(3), batch_size=4, drop_last=True), feed_config(4))


def test_data_that_is_empty_or_used_up_is_an_error_and_not_a_spin():
    for loader, message in [
        ([], "gave no batches"),
        (Loader([]), "has no samples"),
        (iter([[np.zeros(2)]]), "can be read only once"),
        (Numbers(4), "Wrap a dataset"),
        ("rows.jsonl", "must be an iterable of batches"),
    ]:
        with pytest.raises(DataError, match=message):
            read(loader, feed_config(2), epochs=None, limit=5)


def test_a_sampler_over_a_part_of_the_dataset_is_obeyed():
    for sampler in (BatchSampler(range(3), batch_size=2), BatchSampler(sampler=[0, 1, 2], batch_size=2)):
        assert field(read(DataLoader(Numbers(10), batch_sampler=sampler), feed_config(2))) == [[0, 1], [2]]


def test_a_dataset_that_shrank_since_the_checkpoint_goes_on_with_the_next_epoch():
    position = read(Loader(Numbers(10)), feed_config(4), limit=2)[-1].position
    (batch,) = read(Loader(Numbers(4)), feed_config(4), position=position, epochs=2)
    assert (batch.epoch, batch.position["samples"], field([batch])) == (1, 12, [[0, 1, 2, 3]])


@pytest.mark.parametrize("batch_size", [2, None])
@pytest.mark.parametrize(
    "sample",
    [np.ones(3, "float32"), (np.ones(3, "int32"), np.ones(1)), {"x": np.ones(2, "uint8"), "y": [np.ones(1), "a"]}],
)
def test_batches_look_as_paddles_own_loader_makes_them(sample, batch_size):
    def form(batch):
        if isinstance(batch, dict):
            return {key: form(part) for key, part in batch.items()}
        if isinstance(batch, list | tuple):
            return [form(part) for part in batch]
        return (batch.shape, batch.dtype) if isinstance(batch, paddle.Tensor) else batch

    loader = DataLoader([sample] * 2, batch_size=batch_size)
    assert form(read(loader, feed_config(1))[0].micro_batches[0].batch) == form(next(iter(list(loader))))


def test_ready_batches_keep_their_containers_and_uint16_stays_an_integer():
    pair = collections.namedtuple("Pair", "ids extra")
    batch = pair(np.array([7, 60000], np.uint16), collections.OrderedDict(names=["a", "b"], scale=0.5))
    first, second = (part.batch for part in read([batch], feed_config(2, 1))[0].micro_batches)
    assert (first.ids.tolist(), second.ids.tolist(), second.extra) == ([7], [60000], {"names": ["b"], "scale": 0.5})
    assert type(second.extra) is collections.OrderedDict


def test_plain_iteration_gives_the_feeds_batches_and_reshuffles():
    loader = Loader(Numbers(10), Sampler(4, shuffle=True, seed=7))
    assert len(loader) == 3
    assert [batch[0].tolist() for _ in range(2) for batch in loader] == field(read(loader, feed_config(4), epochs=2))


def test_consumed_samples_starts_a_run_further_on():
    dataset = Numbers(10)
    sampler = GPTBatchSampler(dataset, 3, consumed_samples=4)
    assert list(sampler) == [[4, 5, 6], [7, 8, 9]] and len(sampler) == 2
    assert field(read(DataLoader(dataset, batch_sampler=sampler), feed_config(3))) == list(sampler)
    evaluated = read(DataLoader(dataset, batch_sampler=sampler), feed_config(3), training=False)
    assert flat(field(evaluated)) == list(range(10))


STALLED = """
import os, signal, sys, threading
from ppfleetx.data.loading.fetcher import Reader, Request
from ppfleetx.data.loading.workers import Prefetch, start_workers

def stall(samples):
    os.write(tell, b"!")
    threading.Event().wait()

hear, tell = os.pipe()
workers = start_workers(Reader([0], stall, 0), Prefetch(2))
for _ in range(2):
    workers.read([Request([0], 0, 0)])
    os.read(hear, 1)
if sys.argv[1] == "killed":
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.exhaustive
@pytest.mark.parametrize(("end", "status"), [("killed", -signal.SIGKILL), ("without closing", 0)])
def test_stalled_workers_end_with_their_rank(end, status):
    # The output stays open for as long as any worker lives.
    result = subprocess.run([sys.executable, "-c", STALLED, end], capture_output=True, timeout=120)
    assert result.returncode == status, result.stderr
