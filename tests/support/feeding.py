"""Small datasets whose samples can be told apart, and feeds over them."""

import itertools
import json
import random

import numpy as np
import paddle

from ppfleetx.config import resolve
from ppfleetx.data.loading.feed import Feed


class Numbers(paddle.io.Dataset):
    """Sample i is `first + i`, with one draw from each global generator."""

    def __init__(self, length, first=0, broken=None):
        self.length, self.first, self.broken = length, first, broken
        self.reads = 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.reads += 1
        if index == self.broken:
            raise KeyError("no such picture")
        return np.int64(self.first + index), np.array([random.random(), np.random.rand(), paddle.rand([1]).item()])


class Counting(paddle.io.IterableDataset):
    def __init__(self, values):
        self.values = values

    def __iter__(self):
        for value in self.values:
            yield np.int64(value), np.array([np.random.rand()])


def feed_config(global_batch, micro=None, seed=7, **sections):
    sizes = {"global_batch_size": global_batch, **({"micro_batch_size": micro} if micro else {})}
    return resolve({"Global": {"device": "cpu", "seed": seed, **sizes}, **sections})


def read(loader, config, *, position=None, epochs=1, limit=None, training=True, multiple_of=1):
    """The global batches. A position goes through JSON, as it does in a checkpoint."""
    feed = Feed(loader, config, training=training, multiple_of=multiple_of)
    try:
        start = json.loads(json.dumps(position or feed.start))
        return list(itertools.islice(feed.batches(start, epochs=epochs), limit))
    finally:
        feed.close()


def field(batches, which=0):
    """For each global batch, that field of this rank's real samples."""
    return [[x for m in batch.micro_batches if m.samples for x in m.batch[which].tolist()] for batch in batches]


def flat(lists):
    return list(itertools.chain.from_iterable(lists))
