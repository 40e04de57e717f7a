"""Log-probabilities under the model itself: before penalties, temperature and truncation."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ppfleetx.errors import RunError


class TokenScore(NamedTuple):
    token_id: int
    logprob: float
    rank: int
    """1 for the likeliest token."""
    top: tuple[tuple[int, float], ...]
    """The likeliest tokens at this position and their log-probabilities, best first."""


def score(logits: np.ndarray, token: int, top: int) -> TokenScore:
    largest = logits.max()
    if not np.isfinite(largest):
        raise RunError("The logits are not finite. The weights may come from a run that diverged.")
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
