"""A micro-batch with the places at which student and teacher are compared."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from ppfleetx.data.datasets.distill import EncodedRow, Example
from ppfleetx.data.loading.language_batch import read_batch
from ppfleetx.models.common.spec import LanguageSpec
from ppfleetx.posttrain.distill.loss import Targets
from ppfleetx.posttrain.rl.experience import Experience
from ppfleetx.posttrain.rollout import Rollout


class DistillBatch(Experience):
    """The student's nth place and the teacher's predict the same token."""

    targets: Targets | None = None
    """Set by the teacher, on the ranks that compute the loss."""

    @staticmethod
    def of_batch(batch: Any, spec: LanguageSpec, filler: bool) -> DistillBatch:
        checked = read_batch(batch, spec)
        checked = replace(checked, parts=checked.tensors)  # Hooks get four parts, with labels of -1 where no loss is.
        scored = (checked.loss_mask > 0) & (not filler)
        ours = DistillBatch(checked, np.flatnonzero(scored), scored.sum(axis=1).tolist())
        ours.extras = getattr(batch, "extras", {})
        return ours


def as_written(row: EncodedRow) -> Rollout:
    assert row.response is not None
    return Rollout(row.prompt, row.token_ids.tolist(), row.response.tolist())


def as_sampled(example: Example, rollout: Rollout, teachers_positions: int | None) -> tuple[Rollout, Rollout]:
    """The student's rollout, and the same after the teacher's prompt. Both end where the teacher's positions do."""
    ours, theirs = (Rollout.start(row.prompt) for row in example)
    start = len(ours.token_ids)
    stop = None if teachers_positions is None else start + teachers_positions - len(theirs.token_ids)
    for side in (ours, theirs):
        side.token_ids += rollout.token_ids[start:stop]
        side.own += rollout.own[start:stop]
    return ours, theirs
