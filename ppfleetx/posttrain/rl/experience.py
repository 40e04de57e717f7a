"""Rollouts as a micro-batch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import paddle

from ppfleetx import device
from ppfleetx.data.datasets.collate import gpt_collate_fn, pack, shifted_sample
from ppfleetx.data.loading.batches import to_tensors
from ppfleetx.data.loading.language_batch import LanguageBatch
from ppfleetx.data.text.encoding import IGNORED
from ppfleetx.posttrain.rollout import Rollout


def lay_out(rollouts: Sequence[Rollout], packed_length: int | None) -> tuple[LanguageBatch, np.ndarray, list[int]]:
    """The batch; where in it, flattened, each of the model's own tokens is predicted; and each rollout's count."""
    samples, count = [], 0
    for rollout in rollouts:
        ids = np.array(rollout.token_ids)
        sample = shifted_sample(ids, np.where(rollout.own, ids, IGNORED))
        # Each target carries its number through the layout.
        numbers = (count + np.cumsum(sample[3], dtype=np.int64)) * (sample[3] > 0)
        samples.append([*sample, numbers])
        count += sum(rollout.own)
    batch = gpt_collate_fn(samples) if packed_length is None else pack(samples, packed_length)
    numbers = batch.pop().reshape(-1)
    places = np.flatnonzero(numbers)
    return to_tensors(batch), places[np.argsort(numbers[places])], [sum(rollout.own) for rollout in rollouts]


@dataclass(eq=False)
class Experience:
    """Every figure has an entry for each of the model's own tokens, rollout after rollout, in any layout."""

    batch: LanguageBatch
    places: paddle.Tensor
    lengths: list[int]
    figures: dict[str, np.ndarray] = field(default_factory=dict)

    @staticmethod
    def of(rollouts: Sequence[Rollout], packed_length: int | None) -> Experience:
        batch, places, lengths = lay_out(rollouts, packed_length)
        return Experience(batch, device.to_tensor(places), lengths)

    def pick(self, per_position: Any) -> paddle.Tensor:
        return paddle.gather(per_position.flatten(), self.places)

    def tensor(self, figure: str) -> paddle.Tensor:
        return device.to_tensor(self.figures[figure], "float32")

    def by_rollout(self, figure: str) -> list[np.ndarray]:
        return np.split(self.figures[figure], np.cumsum(self.lengths)[:-1])
