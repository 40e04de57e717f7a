"""GLUE's metrics, from the logits and labels of a whole evaluation set. One that is undefined is 0."""

from __future__ import annotations

import numpy as np


def of_classes(logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """With two classes, F1 is that of class 1. With more, it is the mean over the classes that occur."""
    count, guesses = logits.shape[1], logits.argmax(axis=1)
    true, guessed, right = (
        np.bincount(classes, minlength=count).astype(np.float64)
        for classes in (labels, guesses, labels[labels == guesses])
    )
    total = len(labels)
    spread = float(np.sqrt((total**2 - guessed @ guessed) * (total**2 - true @ true)))
    matthews = _ratio(right.sum() * total - true @ guessed, spread)
    if count > 2:
        occurs = true + guessed > 0
        return {"f1": float(np.mean(2 * right[occurs] / (true + guessed)[occurs])), "matthews": matthews}
    return _of_positives(right[1], guessed[1], true[1]) | {"matthews": matthews}


def of_labels(logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Over all pairs of a row and a class."""
    guessed, true = logits > 0, labels >= 0.5
    return _of_positives((guessed & true).sum(), guessed.sum(), true.sum())


def of_scores(scores: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """With several outputs, the mean of each one's correlation."""
    pairs = list(zip(scores.T.astype(np.float64), labels.T.astype(np.float64), strict=True))
    return {
        "pearson": float(np.mean([_correlation(ours, theirs) for ours, theirs in pairs])),
        "spearman": float(np.mean([_correlation(_ranks(ours), _ranks(theirs)) for ours, theirs in pairs])),
    }


def _of_positives(right: float, guessed: float, true: float) -> dict[str, float]:
    return {"f1": _ratio(2 * right, guessed + true), "precision": _ratio(right, guessed), "recall": _ratio(right, true)}


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    first, second = first - first.mean(), second - second.mean()
    return _ratio(first @ second, np.sqrt((first @ first) * (second @ second)))


def _ranks(values: np.ndarray) -> np.ndarray:
    """Equal values share the mean of their ranks."""
    _, groups, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[groups]


def _ratio(part: float, whole: float) -> float:
    return float(part / whole) if whole else 0.0
