"""One prompt and what has been generated for it so far."""

from __future__ import annotations

from collections.abc import Collection
from typing import Literal

import numpy as np

from ppfleetx.generation.sampling import Sampler, Sampling
from ppfleetx.generation.scores import TokenScore, score
from ppfleetx.generation.text import TextStream


class Completion:
    """A prompt's continuation. `Generator` makes these."""

    def __init__(
        self,
        prompt_ids: list[int],
        sampling: Sampling,
        *,
        limit: int,
        end_ids: Collection[int],
        sampler: Sampler,
        text: TextStream | None,
    ) -> None:
        self.prompt_ids = prompt_ids
        self.sampling = sampling
        self.token_ids: list[int] = []
        """The new tokens, with the one that ended the text."""
        self.pieces: list[str] = []
        """The text that became final with each token."""
        self.logprobs: list[TokenScore] = []
        """One for each new token, if asked for."""
        self.prompt_logprobs: list[TokenScore] = []
        """One for each of the prompt's tokens but the first, if asked for."""
        self.finish_reason: Literal["stop", "length"] | None = None
        self._limit = limit
        self._end_ids = end_ids
        self._sampler = sampler
        self._text = text

    @property
    def text(self) -> str:
        """Without the end-of-text token or the stop string. Empty if the model has no tokenizer."""
        return "".join(self.pieces)

    @property
    def remaining(self) -> int:
        """How many more tokens there can be."""
        return 0 if self.finish_reason else self._limit - len(self.token_ids)

    def advance(self, logits: np.ndarray) -> None:
        if not self.remaining:  # Only the prompt's scores were wanted.
            self.finish_reason = "length"
            return
        token = self._sampler.choose(logits)
        self.token_ids.append(token)
        if self.sampling.logprobs is not None:
            self.logprobs.append(score(logits, token, self.sampling.logprobs))
        ended = token in self._end_ids
        piece = ""
        if self._text is not None:
            piece = "" if ended else self._text.add(token)
            if ended or not self.remaining:
                piece += self._text.finish()
            ended = ended or self._text.stopped
        self.pieces.append(piece)
        if ended or not self.remaining:
            self.finish_reason = "stop" if ended else "length"

    def __repr__(self) -> str:
        return f"Completion(text={self.text!r}, token_ids={self.token_ids}, finish_reason={self.finish_reason!r})"
