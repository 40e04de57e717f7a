"""Joining samples of tokens into `[tokens, position_ids, labels, loss_mask]`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from ppfleetx.data.loading.language_batch import LanguageBatch
from ppfleetx.data.text.encoding import IGNORED
from ppfleetx.data.text.images import PlacedImage, WithImages, images_of

F = TypeVar("F", bound=Callable[..., Any])
Sample = Sequence[np.ndarray]


def pure(function: F) -> F:
    """Mark a `__getitem__` or collator that draws no random numbers: it needs no seeding, and may run in a thread."""
    function.pure = True  # type: ignore[attr-defined]
    return function


def next_token_sample(ids: np.ndarray, labels: np.ndarray, mask: np.ndarray) -> list[np.ndarray]:
    return [ids.astype(np.int64), np.arange(len(ids), dtype=np.int64), labels.astype(np.int64), mask.astype(np.float32)]


def shifted_sample(ids: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    """From labels that stand under their own tokens, as in transformers. Rows are shifted nowhere else."""
    targets = np.append(labels[1:], IGNORED)
    return next_token_sample(ids, np.maximum(targets, 0), targets != IGNORED)


@pure
def gpt_collate_fn(batch: Sequence[Sample]) -> LanguageBatch:
    """Stack each field. Shorter rows are padded on the right, with a mask of 0 and positions that count on."""
    if all(len({np.shape(value) for value in field}) == 1 for field in zip(*batch, strict=True)):
        return _checked([np.stack(field) for field in zip(*batch, strict=True)], [[sample] for sample in batch])
    fields = _lay_out([[sample] for sample in batch])
    for row, sample in enumerate(batch):
        fields[1][row, len(sample[1]) :] = np.arange(len(sample[1]), fields[1].shape[1])
    return _checked(fields, [[sample] for sample in batch])


def pack(batch: Sequence[Sample], max_seq_len: int) -> LanguageBatch:
    """Put whole rows end to end, longest first, each into the first sequence with room. Positions restart at 0."""
    sequences: list[list[Sample]] = []
    room: list[int] = []
    for sample in sorted(batch, key=lambda sample: -len(sample[0])):
        chosen = next((index for index, free in enumerate(room) if free >= len(sample[0])), len(room))
        if chosen == len(room):
            sequences.append([])
            room.append(max_seq_len)
        sequences[chosen].append(sample)
        room[chosen] -= len(sample[0])
    return _checked(_lay_out(sequences), sequences)


def _checked(fields: list[np.ndarray], sequences: Sequence[Sequence[Sample]]) -> LanguageBatch:
    batch = LanguageBatch(fields)
    if any(isinstance(sample, WithImages) for sequence in sequences for sample in sequence):
        # An array of objects is split with the rows, and stays on the host.
        batch.extras["images"] = np.fromiter(map(_images_in, sequences), object, len(sequences))
    batch.check_on_host()  # Here it is a data worker's job.
    return batch


def _images_in(sequence: Sequence[Sample]) -> tuple[PlacedImage, ...]:
    starts = itertools.accumulate((len(sample[0]) for sample in sequence), initial=0)
    return tuple(one.moved(start) for sample, start in zip(sequence, starts, strict=False) for one in images_of(sample))


def _lay_out(sequences: Sequence[Sequence[Sample]]) -> list[np.ndarray]:
    width = max(sum(len(sample[0]) for sample in sequence) for sequence in sequences)
    fields = [np.zeros((len(sequences), width), np.asarray(value).dtype) for value in sequences[0][0]]
    for row, sequence in enumerate(sequences):
        for field, parts in zip(fields, zip(*sequence, strict=True), strict=True):
            joined = np.concatenate(parts)
            field[row, : len(joined)] = joined
    return fields
