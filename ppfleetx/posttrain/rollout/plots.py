"""What the logs show of rollouts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ppfleetx.core import Callback, Step, loops
from ppfleetx.core.totals import Totals
from ppfleetx.posttrain.rollout.record import Rollout

if TYPE_CHECKING:
    from ppfleetx.core import EagerEngine

_SHOWN = 4


def rollout_totals(rollouts: Sequence[Rollout]) -> Totals:
    totals = Totals()
    totals.add("length", sum(sum(rollout.own) for rollout in rollouts), len(rollouts))
    totals.add("turns", sum(len(rollout.turns) for rollout in rollouts), len(rollouts))
    totals.add("truncated", sum(rollout.truncated for rollout in rollouts), len(rollouts))
    return totals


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
