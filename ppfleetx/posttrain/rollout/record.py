"""What the model wrote for one prompt, over one turn or several."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ppfleetx.data.prompt_dataset import Prompt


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
