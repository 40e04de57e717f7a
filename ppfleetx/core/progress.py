"""How far a run has come, and how far it is to go."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any


@dataclass
class Progress:
    step: int = 0
    """Updates applied."""
    epoch: int = 0
    """The pass that the latest batch belonged to, from 0."""
    position: dict[str, Any] | None = None
    """The data's position; None before the first batch."""

    @property
    def samples(self) -> int:
        return self.position["samples"] if self.position else 0

    @property
    def epochs_done(self) -> int:
        return self.position["epoch"] if self.position else 0


@dataclass(frozen=True)
class Length:
    """A run ends at the first of its limits."""

    max_steps: int | None = None
    epochs: int | None = None
    batches_per_epoch: int | None = None

    def reached(self, progress: Progress) -> bool:
        return progress.step >= (self.max_steps or math.inf) or progress.epochs_done >= (self.epochs or math.inf)

    @property
    def total_steps(self) -> int | None:
        by_epochs = self.epochs * self.batches_per_epoch if self.epochs and self.batches_per_epoch else None
        return min(filter(None, (self.max_steps, by_epochs)), default=None)

    @property
    def total_epochs(self) -> int:
        if self.batches_per_epoch and self.total_steps:
            return math.ceil(self.total_steps / self.batches_per_epoch)
        return self.epochs or 1
