"""A micro-batch with the places at which student and teacher are compared."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import paddle

from ppfleetx import device, ops
from ppfleetx.data.datasets.distill import Example, Reading
from ppfleetx.data.loading.batches import GlobalBatch
from ppfleetx.models.common.spec import LanguageSpec
from ppfleetx.models.tasks.language_batch import read_batch
from ppfleetx.posttrain.distill.loss import Targets
from ppfleetx.posttrain.rl.experience import Experience
from ppfleetx.posttrain.rollout import Rollout


class Lesson(list[paddle.Tensor]):
    """A language batch. The student's nth place and the teacher's predict the same token, in any layout of either."""

    def __init__(self, batch: Iterable[paddle.Tensor], places: np.ndarray, weights: np.ndarray, rows: Sequence[int]):
        super().__init__(batch)
        self.places = places
        """In the flattened batch."""
        self.weights = weights
        self.rows = rows
        """How many of the places each row has."""
        self.targets: Targets | None = None
        """Set by the teacher, on the ranks that compute the loss."""

    @staticmethod
    def of_batch(batch: Any, spec: LanguageSpec, filler: bool) -> Lesson:
        parts = read_batch(batch, spec)[:4]
        mask = parts[3].numpy() * (not filler)
        return Lesson(parts, np.flatnonzero(mask), mask[mask > 0], (mask > 0).sum(axis=1).tolist())

    @staticmethod
    def of_rollouts(rollouts: Sequence[Rollout], packing: bool) -> Lesson:
        longest = max(len(rollout.token_ids) for rollout in rollouts)
        laid_out = Experience.of(rollouts, 2 * longest if packing else None)
        places = laid_out.places.numpy()
        return Lesson(laid_out.batch, places, np.ones(len(places), np.float32), laid_out.lengths)

    @property
    def size(self) -> int:
        """A lesson without places gets one of weight 0, so that its rank takes part in every exchange."""
        return max(len(self.places), 1)

    def pick(self, hidden: paddle.Tensor) -> paddle.Tensor:
        places = self.places if len(self.places) else np.zeros(1, np.int64)
        return paddle.gather(ops.to_float32(hidden).reshape([-1, hidden.shape[-1]]), device.to_tensor(places))

    def picked_weights(self) -> paddle.Tensor:
        return device.to_tensor(self.weights if len(self.places) else [0.0], "float32")


def holding(batch: GlobalBatch, lessons: Sequence[Lesson]) -> GlobalBatch:
    pairs = zip(batch.micro_batches, lessons, strict=True)
    return dataclasses.replace(batch, micro_batches=[dataclasses.replace(micro, batch=one) for micro, one in pairs])


def as_written(reading: Reading) -> Rollout:
    assert reading.response is not None
    return Rollout(reading.prompt, reading.token_ids.tolist(), reading.response.tolist())


def as_sampled(example: Example, rollout: Rollout, teachers_positions: int | None) -> tuple[Rollout, Rollout]:
    """The student's rollout, and the same after the teacher's prompt. Both end where the teacher's positions do."""
    ours, theirs = (Rollout.start(reading.prompt) for reading in example)
    start = len(ours.token_ids)
    stop = None if teachers_positions is None else start + teachers_positions - len(theirs.token_ids)
    for side in (ours, theirs):
        side.token_ids += rollout.token_ids[start:stop]
        side.own += rollout.own[start:stop]
    return ours, theirs
