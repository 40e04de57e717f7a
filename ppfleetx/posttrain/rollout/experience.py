"""Rollouts as a micro-batch."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import paddle

from ppfleetx import device, ops
from ppfleetx.core import Loss
from ppfleetx.data.datasets.collate import gpt_collate_fn, next_token_sample, pack, shifted_sample
from ppfleetx.data.loading.batches import to_tensors
from ppfleetx.data.loading.language_batch import CheckedBatch, LanguageBatch, check_batch
from ppfleetx.data.text.encoding import IGNORED
from ppfleetx.data.text.images import WithImages
from ppfleetx.errors import ModuleError
from ppfleetx.posttrain.rollout.record import Rollout

E = TypeVar("E", bound="Experience")


class Experience(LanguageBatch):
    """Its nth place predicts the nth token with loss, row after row, however the rows are padded or packed."""

    def __init__(self, checked: CheckedBatch, places: np.ndarray, lengths: Sequence[int]) -> None:
        super().__init__(checked)
        self.original = checked
        """The batch before any hook."""
        self.places = places
        """In the flattened batch."""
        self.lengths = lengths
        """How many of the places each row has."""
        self.per_token: dict[str, np.ndarray] = {}

    @classmethod
    def of(cls: type[E], rollouts: Sequence[Rollout], packed_length: int | None) -> E:
        samples, count = [], 0
        for rollout in rollouts:
            ids = np.array(rollout.token_ids)
            sample = shifted_sample(ids, np.where(rollout.own, ids, IGNORED))
            # Each target carries its number through padding and packing.
            numbers = (count + np.cumsum(sample[3], dtype=np.int64)) * (sample[3] > 0)
            samples.append(WithImages([*sample, numbers], rollout.prompt.images))
            count += sum(rollout.own)
        batch = gpt_collate_fn(samples) if packed_length is None else pack(samples, packed_length)
        numbers = batch.pop().reshape(-1)
        places = np.flatnonzero(numbers)
        lengths = [sum(rollout.own) for rollout in rollouts]
        return cls._holding(batch, places[np.argsort(numbers[places])], lengths)

    @classmethod
    def of_last_tokens(cls: type[E], rows: Sequence[Sequence[int]]) -> E:
        """With one place in each row, at its last token."""
        batch = gpt_collate_fn(
            [WithImages(next_token_sample(ids, ids, np.ones(len(ids)))) for ids in map(np.array, rows)]
        )
        lengths = np.array([len(ids) for ids in rows])
        return cls._holding(batch, np.arange(len(rows)) * lengths.max() + lengths - 1, [1] * len(rows))

    @classmethod
    def _holding(cls: type[E], batch: LanguageBatch, places: np.ndarray, lengths: Sequence[int]) -> E:
        experience = cls(check_batch(to_tensors(batch)), places, lengths)
        experience.extras = batch.extras  # Even without images, they say that an image token is an ordinary one.
        return experience

    @functools.cached_property
    def _index(self) -> paddle.Tensor:
        """A batch without places gets one of weight 0, so that its rank takes part in every collective."""
        return device.to_tensor(self.places if len(self.places) else [0], "int64")

    def pick(self, per_position: paddle.Tensor) -> paddle.Tensor:
        return paddle.gather(per_position.flatten(0, 1), self._index)

    def weights(self) -> np.ndarray:
        """Of each place, from the mask as hooks have left it."""
        if not len(self.places):
            return np.zeros(1, np.float32)
        mask, original = check_batch(self).loss_mask, self.original.loss_mask
        if mask.shape != original.shape or mask[original == 0].any():
            raise ModuleError(
                "A hook gave the batch another shape or further tokens with loss, which have no advantage and no "
                "teacher's target. In post-training, a hook may only reweigh the tokens that have loss."
            )
        return mask.reshape(-1)[self.places]

    def loss(self, losses: paddle.Tensor, **metrics: paddle.Tensor) -> Loss:
        """From a value for each place."""
        on_host = self.weights()
        weights = device.to_tensor(on_host)
        with ops.autocast("float32"):
            sums = {name: (values.detach() * weights).sum() for name, values in metrics.items()}
            return Loss((losses * weights).sum(), float(on_host.sum(dtype=np.float64)), sums)

    def tensor(self, name: str) -> paddle.Tensor:
        return device.to_tensor(self.per_token[name] if len(self.places) else [0.0], "float32")

    def by_row(self, values: np.ndarray) -> list[np.ndarray]:
        return np.split(values, np.cumsum(self.lengths))[:-1]

    # The first release's names, for its subclasses of GRPO and PPO.

    figures = property(lambda self: self.per_token)
    batch = property(lambda self: self)

    def by_rollout(self, figure: str) -> list[np.ndarray]:
        return self.by_row(self.per_token[figure])
