"""Reconciling a loader's batch size with the config's."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ppfleetx import log
from ppfleetx.data.batches import round_up
from ppfleetx.distributed.topology import Axis


@dataclass(frozen=True)
class Sizes:
    """The config's batch sizes, and the ranks that share a global batch."""

    local: int
    micro: int
    ranks: Axis
    training: bool
    multiple_of: int = 1

    @classmethod
    def from_config(cls, config: Any, ranks: Axis, training: bool, multiple_of: int) -> Sizes:
        return cls(config.Global.local_batch_size, config.Global.micro_batch_size, ranks, training, multiple_of)

    def fit(self, batch_size: int) -> tuple[int, int]:
        """The local and micro-batch sizes for a loader with batches of this size.

        Small batches are gathered up to the local size. A batch is split only if the config accumulates.
        """
        local = max(self.local // batch_size, 1) * batch_size
        if local != self.local and self.training:
            log.notice(
                f"The loader's batch size of {batch_size} overrides Global.local_batch_size ({self.local}): "
                f"an update has {local * self.ranks.size} samples."
            )
        return local, self.micro_size(batch_size)

    def micro_size(self, batch_size: int) -> int:
        return min(self.micro, batch_size) if self.micro < self.local else batch_size

    def slots(self, busiest: int) -> int:
        """How many micro-batches every rank runs, if the busiest has this many real ones."""
        return round_up(busiest, self.multiple_of)
