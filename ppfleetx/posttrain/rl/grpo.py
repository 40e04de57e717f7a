"""GRPO: a rollout's advantage is its reward against the others of its prompt."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ppfleetx.config.schema.posttrain import GRPOKeys
from ppfleetx.core.types import Totals
from ppfleetx.data.loading.batches import GlobalBatch
from ppfleetx.distributed import topology
from ppfleetx.posttrain.rl.formulas import group_advantages
from ppfleetx.posttrain.rl.module import PolicyModule


class GRPOModule(PolicyModule):
    keys = GRPOKeys

    def find_advantages(self, batch: GlobalBatch, rewards: Sequence[np.ndarray]) -> Totals:
        mine = Totals()
        for micro, part in zip(batch.micro_batches, rewards, strict=True):
            advantages = group_advantages(part.reshape(-1, self.settings.group_size), self.settings.scale_advantages)
            mine.add("equal_groups", float((~advantages.any(axis=1)).sum()), len(advantages))
            each = advantages.reshape(-1) if micro.samples else np.zeros(1)
            micro.batch.figures["advantages"] = np.repeat(each, micro.batch.lengths)
        return Totals.of(topology.current().data.gather(mine))
