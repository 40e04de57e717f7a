"""Random streams that derive from a seed and a position, so that they need no saving or resharding."""

from __future__ import annotations

import contextlib
import hashlib
import random
from collections.abc import Iterator
from contextlib import AbstractContextManager

import numpy as np
import paddle
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker

from ppfleetx import paddle_private as private
from ppfleetx.distributed import topology

REPLICATED_STREAM = "global_seed"
SPLIT_STREAM = "local_seed"
CONTEXT_STREAM = "context_seed"
"""For dropout on a part of a sequence: it differs among context-parallel ranks alone."""
# The stream under which fleet's own tensor-parallel layers draw their weights.
_FLEET_STREAM = "model_parallel_rng"

# The device whose generators hold the tracker's streams.
_tracked_device: str | None = None


def derive_seed(*keys: int | str) -> int:
    """A positive 31-bit seed that is the same in every process and release."""
    digest = hashlib.blake2b(repr(keys).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") % (2**31 - 1) + 1


def seed_streams(*keys: int | str) -> None:
    """Seed Python, NumPy, Paddle and fleet's tracker. Ranks with the same samples differ only in the tracker."""
    job = topology.current()
    place, streams = job.same_samples.rank, [(CONTEXT_STREAM, job.cp.rank)] if job.cp.size > 1 else []
    follow_device()
    tracker = get_rng_state_tracker()
    for stream, rank in ((REPLICATED_STREAM, 0), (SPLIT_STREAM, place), (_FLEET_STREAM, place), *streams):
        if stream not in tracker.states_:  # Paddle never frees a stream's state, so each is added only once.
            tracker.add(stream, derive_seed(stream, len(tracker.seeds_)))
        with tracker.rng_state(stream):
            paddle.seed(derive_seed(*keys, stream, rank))
    seed = derive_seed(*keys)
    random.seed(seed)
    np.random.seed(seed)
    paddle.seed(seed)


def follow_device() -> None:
    """Fleet's tracker knows its streams by their numbers within one kind of device. On another, start them anew."""
    global _tracked_device
    before, now = _tracked_device, paddle.get_device()
    _tracked_device, tracker = now, get_rng_state_tracker()
    if before is None or before.partition(":")[0] == now.partition(":")[0]:
        return
    paddle.set_device(before)
    try:
        seeds = {stream: states[0].current_seed() for stream, states in tracker.get_states_tracker().items()}
    finally:
        paddle.set_device(now)
    tracker.states_ = {}
    with preserved_streams():
        for stream, seed in seeds.items():
            tracker.add(stream, derive_seed(stream, len(tracker.seeds_)))  # It refuses a seed that it has seen.
            with tracker.rng_state(stream):
                paddle.seed(seed)


@contextlib.contextmanager
def preserved_streams() -> Iterator[None]:
    """Leave the global generators as they were, for the user's code outside a step."""
    python_state, numpy_state, paddle_state = random.getstate(), np.random.get_state(), paddle.get_rng_state()
    # `paddle.seed` seeds this one beside the device's. Paddle 3.2's `set_rng_state` cannot be told a device.
    host = private.core.default_cpu_generator()
    host_state = host.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        paddle.set_rng_state(paddle_state)
        host.set_state(host_state)


def split_stream() -> AbstractContextManager[None]:
    """Draw from the stream that differs across tensor-parallel ranks: for dropout on a tensor that they split."""
    if topology.current().same_samples.size == 1:
        return contextlib.nullcontext()
    return get_rng_state_tracker().rng_state(SPLIT_STREAM)
