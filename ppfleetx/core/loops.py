"""What a training loop of your own needs beside a `Learner`. It runs unchanged on any number of ranks.

All ranks call each function together.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import paddle

from ppfleetx.checkpoint import Checkpoint, Snapshot, Store, check_resume, open_on_all_ranks
from ppfleetx.config import Config, resolve
from ppfleetx.core.across_ranks import gather_with_gradients, in_filler
from ppfleetx.core.learner import Learner
from ppfleetx.data.loading.batches import GlobalBatch, MicroBatch, count_samples, round_up, to_tensors
from ppfleetx.data.loading.feed import Feed
from ppfleetx.distributed import startup, topology
from ppfleetx.distributed.rng import derive_seed
from ppfleetx.errors import ConfigError, DataError

__all__ = ["batches", "gather", "gather_with_gradients", "is_filler", "load", "local_batch", "reduce", "save"]

_REDUCTIONS: dict[str, Any] = {"sum": np.sum, "mean": np.mean, "max": np.max, "min": np.min}
# A loop holds its folder's lock only while it loads or saves. This is the folder that each last locked.
_folders: weakref.WeakKeyDictionary[Learner, Path] = weakref.WeakKeyDictionary()


def batches(
    loader: Any, config: Mapping[str, Any] | None, position: Mapping[str, Any] | None = None, epochs: int | None = 1
) -> Iterator[GlobalBatch]:
    """This rank's part of each global batch, after an earlier batch's `position`. With `epochs=None`, for ever."""
    resolved = resolve(config)
    startup.start(resolved)
    with contextlib.closing(Feed(loader, resolved, training=True, multiple_of=micro_batch_multiple(resolved))) as feed:
        yield from feed.batches(dict(position or feed.start), epochs=epochs)


def local_batch(micro_batches: Sequence[Any], config: Mapping[str, Any] | None, key: int | str) -> GlobalBatch:
    """A global batch of what each data rank has made itself. Dropout depends on `key`, such as the step."""
    axis = topology.current().data
    tensors = [to_tensors(batch) for batch in micro_batches]
    sizes = axis.gather([count_samples(batch) or 1 for batch in tensors])
    if not all(sizes):
        raise DataError(f"Data rank {sizes.index([])} has no micro-batch. Give each rank at least one.")
    number, sample = sum(map(len, sizes[: axis.rank])), sum(map(sum, sizes[: axis.rank]))
    mine = []
    for offset, (batch, size) in enumerate(zip(tensors, sizes[axis.rank], strict=True)):
        mine.append(MicroBatch(batch, number + offset, size, range(sample, sample + size)))
        sample += size
    count = round_up(max(map(len, sizes)), micro_batch_multiple(resolve(config)))
    mine += [MicroBatch(tensors[0], number, 0, ())] * (count - len(mine))
    return GlobalBatch(mine, sum(map(sum, sizes)), 0, 0, False, {"samples": derive_seed("local", key), "epoch": 0})


def is_filler() -> bool:
    """Whether a hook is running a filler: a copy of other samples that keeps this rank in step, and must not count."""
    return in_filler.get()


def reduce(value: Any, how: Literal["sum", "mean", "max", "min"] = "mean") -> Any:
    """A number, array or tensor, or a dictionary of those, combined over the ranks that read different samples."""
    if how not in _REDUCTIONS:
        raise ConfigError(f"{how!r} is no reduction. Choose one of {', '.join(_REDUCTIONS)}.")
    if isinstance(value, Mapping):
        return {key: reduce(value[key], how) for key in _same_keys(value)}
    combined = _REDUCTIONS[how](np.stack(_of_all_ranks(_array(value))), axis=0)
    if isinstance(value, paddle.Tensor):
        return paddle.to_tensor(combined)
    return combined if isinstance(value, np.ndarray) else combined.item()


def gather(value: Any) -> Any:
    """The data ranks' tensors, arrays or lists joined in order, also in a dictionary. Anything else is listed."""
    if isinstance(value, Mapping):
        return {key: gather(value[key]) for key in _same_keys(value)}
    if isinstance(value, paddle.Tensor | np.ndarray):
        joined = np.concatenate(_of_all_ranks(np.atleast_1d(_array(value))))
        return paddle.to_tensor(joined) if isinstance(value, paddle.Tensor) else joined
    parts = _of_all_ranks(value if isinstance(value, list) else [value])
    return [item for part in parts for item in part]


def save(learners: Mapping[str, Learner], step: int, state: Mapping[str, Any] | None = None) -> Path:
    """A checkpoint in the first learner's `output_dir`. Commands such as `generate` read the one named `main`."""
    first = learners.get("main") or next(iter(learners.values()))
    snapshot = Snapshot(
        step,
        0,
        {name: learner.local_state() for name, learner in learners.items()},
        {"schedules": schedules_of(learners), "user": dict(state or {})},
        first.config,
        first.module.architecture(),
        first.module.checkpoint_files(),
    )
    with contextlib.closing(Store(first.config.Engine.save_load)) as store:
        store.lock(continuing=_folders.get(first) == store.path)
        _folders[first] = store.path
        return store.save(snapshot, wait=True)


def load(learners: Mapping[str, Learner], path: str | Path | None = None) -> dict[str, Any] | None:
    """Load `path`, or the newest checkpoint in `output_dir`. Returns its `state`, or None if there is none yet."""
    first = learners.get("main") or next(iter(learners.values()))
    with contextlib.closing(Store(first.config.Engine.save_load)) as store:
        if path is None:
            store.lock()
            store.download(first.config, training=True)
            _folders[first] = store.path
        checkpoint = store.latest(trained_by(learners)) if path is None else open_on_all_ranks(path)
        if checkpoint is None:
            return None
        check_resume(checkpoint, first.config, first.module.architecture())
        state = checkpoint.state()
        restore_learners(learners, checkpoint, state)
    return dict(state["user"])


def micro_batch_multiple(config: Config) -> int:
    """An interleaved pipeline takes micro-batches in rounds of one for each stage."""
    return config.Distributed.pp_degree if config.Distributed.virtual_pp_degree > 1 else 1


def schedules_of(learners: Mapping[str, Learner]) -> dict[str, Any]:
    return {name: learner.rate.state_dict() for name, learner in learners.items() if learner.optimizer is not None}


def trained_by(learners: Mapping[str, Learner]) -> dict[str, frozenset[str]]:
    return {name: learner.trained for name, learner in learners.items()}


def restore_learners(learners: Mapping[str, Learner], checkpoint: Checkpoint, state: Mapping[str, Any]) -> None:
    for name, learner in learners.items():
        learner.load(checkpoint, name)
        if learner.optimizer is not None:
            learner.rate.load_state_dict(state["schedules"][name])


def _of_all_ranks(value: Any) -> list[Any]:
    """Without fillers' values, unless there are no others."""
    parts = topology.current().data.gather((value, is_filler()))
    return [part for part, filler in parts if not filler] or [part for part, _ in parts]


def _array(value: Any) -> np.ndarray:
    if isinstance(value, paddle.Tensor):
        return (value.astype("float32") if value.dtype == paddle.bfloat16 else value).numpy()
    return np.asarray(value)


def _same_keys(mapping: Mapping[Any, Any]) -> list[Any]:
    first, *others = topology.current().data.gather(list(mapping))
    if any(set(keys) != set(first) for keys in others):
        raise DataError("The ranks' dictionaries have different keys. Give the same keys on every rank.")
    return first
