"""Rollouts in VisualDL."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ppfleetx.core import Callback, Step, loops
from ppfleetx.posttrain.rollout.record import Rollout

if TYPE_CHECKING:
    from ppfleetx.core import EagerEngine

_SHOWN = 4


class RolloutPlots(Callback):
    """Set `rollouts` to this data rank's in each step."""

    def __init__(self, every: int) -> None:
        self._every = every
        self.rollouts: Sequence[Rollout] = ()

    def on_step_end(self, engine: EagerEngine, step: Step) -> None:
        if not self._every or step.step % self._every:
            return
        engine.log_histogram("rollout/length", loops.gather([sum(rollout.own) for rollout in self.rollouts]))
        tokenizer = engine.module.tokenizer
        for index, rollout in enumerate(self.rollouts[:: max(1, len(self.rollouts) // _SHOWN)][:_SHOWN]):
            text = tokenizer.decode(rollout.token_ids, special_tokens=True) if tokenizer else str(rollout.token_ids)
            engine.log_text(f"rollout/{index}", text)
