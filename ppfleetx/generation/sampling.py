"""Choosing the next token from a row of logits, and scoring it."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from ppfleetx.errors import ConfigError, RunError


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How to continue a prompt. Penalties apply first, then the temperature, `top_k` and `top_p`."""

    max_new_tokens: int | None = 128
    """None goes on until the model's context is full."""
    min_new_tokens: int = 0
    """Tokens that end a text are ruled out until there are this many."""
    temperature: float = 1.0
    """0 is greedy."""
    top_k: int = 0
    """0 keeps every token."""
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    """Counts the prompt's tokens too, unlike the next two."""
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    seed: int | None = None
    logprobs: int | None = None
    """Score each new token, and list this many of the likeliest beside it."""
    prompt_logprobs: int | None = None
    """The same for the prompt's tokens."""

    def __post_init__(self) -> None:
        self._require("stop", isinstance(self.stop, Iterable), "text, or a list of texts")
        object.__setattr__(self, "stop", (self.stop,) if isinstance(self.stop, str) else tuple(self.stop))
        for name in ("max_new_tokens", "min_new_tokens", "top_k", "seed", "logprobs", "prompt_logprobs"):
            unset = getattr(self, name) is None and name not in ("min_new_tokens", "top_k")
            self._require(name, unset or _is_count(getattr(self, name)), "an integer, 0 or more")
        for name in ("temperature", "top_p", "repetition_penalty", "presence_penalty", "frequency_penalty"):
            self._require(name, isinstance(getattr(self, name), Real), "a number")
        self._require("stop_token_ids", _are_ids(self.stop_token_ids), "a list of token ids")
        by_id = isinstance(self.logit_bias, Mapping) and _are_ids(self.logit_bias)
        to_numbers = by_id and all(isinstance(bias, Real) for bias in self.logit_bias.values())
        self._require("logit_bias", to_numbers, "a mapping from token ids to numbers")
        self._require("temperature", 0 <= self.temperature < math.inf, "0 or more")
        self._require("top_p", 0 < self.top_p <= 1, "above 0 and at most 1")
        # Beyond these a logit could overflow, which would end every completion in the batch.
        self._require("repetition_penalty", 1e-30 <= self.repetition_penalty <= 1e30, "between 1e-30 and 1e30")
        self._require("presence_penalty", math.isfinite(self.presence_penalty), "finite")
        self._require("frequency_penalty", math.isfinite(self.frequency_penalty), "finite")
        self._require("logit_bias", all(map(math.isfinite, self.logit_bias.values())), "finite")
        self._require("stop", all(isinstance(text, str) and text for text in self.stop), "text that is not empty")
        if self.max_new_tokens is not None:
            fits = self.min_new_tokens <= self.max_new_tokens
            self._require("min_new_tokens", fits, f"at most max_new_tokens ({self.max_new_tokens})")

    def _require(self, name: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise ConfigError(f"{name} must be {wanted}, not {getattr(self, name)!r}.")


def _is_count(value: object) -> bool:
    return isinstance(value, int | np.integer) and int(value) >= 0


def _are_ids(values: object) -> bool:
    return isinstance(values, Collection) and all(map(_is_count, values))


class Sampler:
    """Chooses the tokens of one completion, from a random stream that no other completion shares."""

    def __init__(
        self, sampling: Sampling, stream: int, prompt_ids: Sequence[int], end_ids: Collection[int], vocab_size: int
    ) -> None:
        if sampling.min_new_tokens and len(end_ids) >= vocab_size:
            raise ConfigError("stop_token_ids holds every token, so none is left for the minimum number of new tokens.")
        self.sampling = sampling
        self._random = np.random.default_rng(None if sampling.seed is None else [sampling.seed, stream])
        self._end_ids = list(end_ids)
        self._chosen = 0
        self._penalised = bool(
            sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty
        )
        if self._penalised:
            self._counts = np.zeros(vocab_size, np.int32)
            self._seen = np.zeros(vocab_size, bool)
            self._seen[list(prompt_ids)] = True

    def choose(self, logits: np.ndarray) -> int:
        """The next token. `logits` is left as it is."""
        if (adjustment := self.adjustment()) is not None:
            ids, terms = adjustment
            logits = logits.astype(np.float64)
            logits[ids] = adjusted(logits[ids], terms, np.where)
        token = int(logits.argmax())
        require_finite(logits[token])
        if self.sampling.temperature > 0:
            candidates, weights = _likeliest(logits, self.sampling)
            bounds = np.cumsum(weights)
            token = int(candidates[np.searchsorted(bounds, self.draw() * bounds[-1], side="right")])
        self.record(token)
        return token

    # The parts of `choose` that stay on the host when the logits are on an accelerator.

    @property
    def adjusts(self) -> bool:
        """Whether any logit changes before the next token is chosen."""
        too_short = self._chosen < self.sampling.min_new_tokens
        return bool(self._penalised or self.sampling.logit_bias or (too_short and self._end_ids))

    def adjustment(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The tokens whose logits change, and the four rows of `adjusted`'s terms for them."""
        if not self.adjusts:
            return None
        sampling = self.sampling
        ruled_out = self._end_ids if self._chosen < sampling.min_new_tokens else []
        ids = np.array([*sampling.logit_bias, *ruled_out], np.int64)
        if self._penalised:
            changed = self._seen.copy()
            changed[ids] = True
        ids = np.flatnonzero(changed) if self._penalised else np.unique(ids)
        bias, repetition, frequency, presence = terms = np.zeros((4, len(ids)))
        bias[np.searchsorted(ids, list(sampling.logit_bias))] = list(sampling.logit_bias.values())
        repetition[:] = 1
        if self._penalised:
            repetition[self._seen[ids]] = sampling.repetition_penalty
            frequency[:] = sampling.frequency_penalty * self._counts[ids]
            presence[:] = sampling.presence_penalty * (self._counts[ids] > 0)
        presence[np.searchsorted(ids, ruled_out)] = np.inf
        return ids, terms

    def draw(self) -> float:
        return self._random.random()

    def record(self, token: int) -> None:
        self._chosen += 1
        if self._penalised:
            self._counts[token] += 1
            self._seen[token] = True


def adjusted(values: Any, terms: Any, where: Callable[..., Any]) -> Any:
    """Logits after the bias and the penalties, as arrays or as tensors."""
    values = values + terms[0]
    return where(values > 0, values / terms[1], values * terms[1]) - terms[2] - terms[3]


def require_finite(logit: float) -> None:
    if not math.isfinite(logit):
        raise RunError("The logits are not finite. The weights may come from a run that diverged.")


def _likeliest(logits: np.ndarray, sampling: Sampling) -> tuple[np.ndarray, np.ndarray]:
    """The tokens that `top_k` and `top_p` leave, with weights in proportion to their probabilities. Ties all stay."""
    if 0 < sampling.top_k < len(logits):
        candidates = np.flatnonzero(logits >= np.partition(logits, -sampling.top_k)[-sampling.top_k])
        logits = logits[candidates]
    else:
        candidates = np.arange(len(logits))
    with np.errstate(over="ignore"):  # A tiny temperature sends all but the best to minus infinity.
        weights = np.exp((logits.astype(np.float64) - logits.max()) / sampling.temperature)
    if sampling.top_p < 1:
        descending = np.sort(weights)[::-1]
        covered = np.cumsum(descending)
        kept = weights >= descending[np.searchsorted(covered, sampling.top_p * covered[-1])]
        candidates, weights = candidates[kept], weights[kept]
    return candidates, weights


class TokenScore(NamedTuple):
    token_id: int
    logprob: float
    rank: int
    """1 for the likeliest token."""
    top: tuple[tuple[int, float], ...]
    """The likeliest tokens at this position and their log-probabilities, best first."""


def score(logits: np.ndarray, token: int, top: int) -> TokenScore:
    largest = logits.max()
    require_finite(largest)
    normaliser = float(largest) + float(np.log(np.exp(logits - largest).sum(dtype=np.float64)))
    best: list[int] = []
    if top := min(top, len(logits)):
        chosen = np.flatnonzero(logits >= np.partition(logits, -top)[-top])
        best = chosen[np.argsort(-logits[chosen], kind="stable")][:top].tolist()
    return TokenScore(
        token,
        float(logits[token]) - normaliser,
        1 + int(np.count_nonzero(logits > logits[token])),
        tuple(zip(best, (logits[best].astype(np.float64) - normaliser).tolist(), strict=True)),
    )
