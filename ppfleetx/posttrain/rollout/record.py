"""What the model wrote for one prompt, over one turn or several, and what the logs show of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ppfleetx.core import Callback, Run, Step, loops
from ppfleetx.core.types import Totals
from ppfleetx.data.datasets.prompts import Prompt
from ppfleetx.distributed import topology


@dataclass
class Rollout:
    prompt: Prompt
    token_ids: list[int]
    """The prompt, then turns and replies. They are never tokenized again, so they are what the model saw."""
    own: list[bool]
    """For each token, whether the model chose it. Only those carry loss."""
    logprobs: list[float] = field(default_factory=list)
    """Of each of its own tokens at temperature 1, as the rollout engine computed them."""
    turns: list[str] = field(default_factory=list)
    replies: list[str] = field(default_factory=list)
    """What the scheduler answered to each turn but the last."""
    truncated: bool = False
    """Whether the last turn ran out of tokens or positions."""
    trainer_logprobs: list[float] = field(default_factory=list)
    """Of the same tokens at `rollout.temperature`, from the trainer's copy of the weights that sampled, if checked."""
    gap: float | None = None
    """The sum of the differences between `logprobs` and the trainer's, if checked."""

    @staticmethod
    def start(prompt: Prompt) -> Rollout:
        return Rollout(prompt, list(prompt.token_ids), [False] * len(prompt.token_ids))

    @property
    def row(self) -> Mapping[str, Any]:
        return self.prompt.row

    @property
    def completion(self) -> str:
        """The last turn."""
        return self.turns[-1]

    @property
    def own_ids(self) -> list[int]:
        return [token for token, own in zip(self.token_ids, self.own, strict=True) if own]

    def extend(self, token_ids: list[int], own: bool) -> None:
        self.token_ids += token_ids
        self.own += [own] * len(token_ids)


_SHOWN = 4


def rollout_totals(rollouts: Sequence[Rollout], **others: tuple[float, float]) -> Totals:
    """Over all data ranks. `others` are further sums with their weights."""
    totals = Totals()
    for name, (value, weight) in others.items():
        totals.add(name, value, weight)
    totals.add("length", sum(sum(rollout.own) for rollout in rollouts), len(rollouts))
    totals.add("turns", sum(len(rollout.turns) for rollout in rollouts), len(rollouts))
    totals.add("truncated", sum(rollout.truncated for rollout in rollouts), len(rollouts))
    for rollout in rollouts:
        if rollout.gap is not None:
            totals.add("logprob_gap", rollout.gap, len(rollout.logprobs))
    return Totals.of(topology.current().data.gather(totals))


class RolloutPlots(Callback):
    """Set `rollouts` to this data rank's in each step."""

    def __init__(self, every: int) -> None:
        self._every = every
        self.rollouts: Sequence[Rollout] = ()

    def on_step_end(self, engine: Run, step: Step) -> None:
        if not self._every or step.step % self._every:
            return
        engine.log_histogram("rollout/length", loops.gather([sum(rollout.own) for rollout in self.rollouts]))
        tokenizer = engine.module.tokenizer
        for index, rollout in enumerate(self.rollouts[:: max(1, len(self.rollouts) // _SHOWN)][:_SHOWN]):
            text = tokenizer.decode(rollout.token_ids, special_tokens=True) if tokenizer else str(rollout.token_ids)
            engine.log_text(f"rollout/{index}", text)
