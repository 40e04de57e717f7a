"""Rollouts that wait for the next step. Checkpoints hold them, as the weights that sampled them are gone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppfleetx.data.datasets.prompts import Prompt
from ppfleetx.distributed import topology
from ppfleetx.log import notice
from ppfleetx.posttrain.rollout.record import Rollout

_ARRAYS = ("token_ids", "own", "logprobs", "trainer_logprobs")
_PLAIN = ("turns", "replies", "truncated", "gap")


@dataclass
class SampledAhead:
    position: int
    """How many samples will have been read with their batch."""
    groups: dict[str, list[dict[str, Any]]]
    """By the prompt's place in the dataset, so that any layout finds its own."""

    @staticmethod
    def of(position: int, samples: Sequence[int], rollouts: Sequence[Rollout], size: int) -> SampledAhead:
        stored = [
            {name: np.array(getattr(rollout, name)) for name in _ARRAYS}
            | {name: getattr(rollout, name) for name in _PLAIN}
            for rollout in rollouts
        ]
        return SampledAhead(position, {str(samples[at]): stored[at : at + size] for at in range(0, len(stored), size)})

    def state(self) -> dict[str, Any]:
        """Of all data ranks, which call it together."""
        parts = topology.current().data.gather(self.groups)
        return {"position": self.position, "groups": {key: group for part in parts for key, group in part.items()}}

    def take(self, position: int, samples: Sequence[int], prompts: Sequence[Prompt], size: int) -> list[Rollout] | None:
        """A rollout for each of the prompts, which come in groups of `size`, if all ranks have theirs."""
        groups = [self.groups.get(str(sample), []) for sample in samples[::size]]
        stored = [one for group in groups for one in group]
        fits = position == self.position and all(len(group) == size for group in groups)
        fits = fits and all(map(_continues, stored, prompts))
        if not all(topology.current().world.gather(fits)):
            notice("The rollouts that were sampled ahead are for another batch, so this step samples its own.")
            return None
        return [
            Rollout(prompt, **{name: one[name].tolist() for name in _ARRAYS}, **{name: one[name] for name in _PLAIN})
            for one, prompt in zip(stored, prompts, strict=True)
        ]


def _continues(stored: dict[str, Any], prompt: Prompt) -> bool:
    return tuple(stored["token_ids"][: stored["own"].argmax()].tolist()) == prompt.token_ids
