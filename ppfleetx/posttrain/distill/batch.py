"""A micro-batch with the places at which student and teacher are compared."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle

from ppfleetx import device, ops
from ppfleetx.data.datasets.distill import Example, Reading
from ppfleetx.data.loading.language_batch import CheckedBatch, LanguageBatch, check_batch, read_batch
from ppfleetx.errors import ModuleError
from ppfleetx.models.common.spec import LanguageSpec
from ppfleetx.posttrain.distill.loss import Targets
from ppfleetx.posttrain.rl.experience import lay_out
from ppfleetx.posttrain.rollout import Rollout


class DistillBatch(LanguageBatch):
    """The student's nth place and the teacher's predict the same token, however either is padded or packed."""

    def __init__(self, checked: CheckedBatch, places: np.ndarray, lengths: Sequence[int]) -> None:
        super().__init__(checked)
        self.checked = checked
        """The batch as the teacher scores it, before any hook."""
        self.places = places
        """In the flattened batch."""
        self.lengths = lengths
        """How many of the places each row has."""
        self.targets: Targets | None = None
        """Set by the teacher, on the ranks that compute the loss."""

    @staticmethod
    def of_batch(batch: Any, spec: LanguageSpec, filler: bool) -> DistillBatch:
        checked = read_batch(batch, spec)
        scored = (checked.loss_mask > 0) & (not filler)
        ours = DistillBatch(checked, np.flatnonzero(scored), scored.sum(axis=1).tolist())
        ours.extras = getattr(batch, "extras", {})
        return ours

    @staticmethod
    def of_rollouts(rollouts: Sequence[Rollout], packing: bool) -> DistillBatch:
        longest = max(len(rollout.token_ids) for rollout in rollouts)
        batch, places, lengths = lay_out(rollouts, 2 * longest if packing else None)
        return DistillBatch(check_batch(batch), places, lengths)

    @property
    def size(self) -> int:
        """A batch without places gets one of weight 0, so that its rank takes part in every collective."""
        return max(len(self.places), 1)

    def pick(self, hidden: paddle.Tensor) -> paddle.Tensor:
        places = self.places if len(self.places) else np.zeros(1, np.int64)
        return paddle.gather(ops.to_float32(hidden).reshape([-1, hidden.shape[-1]]), device.to_tensor(places))

    def weights(self) -> np.ndarray:
        """At each place, from the mask as hooks have left it."""
        if not len(self.places):
            return np.zeros(1, np.float32)
        mask, taught = check_batch(self).loss_mask, self.checked.loss_mask
        if mask.shape != taught.shape or mask[taught == 0].any():
            raise ModuleError(
                "A hook gave the batch another shape or new tokens with loss, after the teacher had scored it. "
                "Make that change in the dataset or its collate_fn."
            )
        return mask.reshape(-1)[self.places]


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
