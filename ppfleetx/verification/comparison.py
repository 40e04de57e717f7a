"""Judging a layout's recorded steps against the same steps in one process. This file does not import Paddle."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

Arrays = Mapping[str, np.ndarray]

# One tensor has fewer elements than the whole model over which rounding errors could average out.
_TENSOR_MARGIN = 10
# A gradient that is zero but for rounding, such as that of a key's bias, is measured against this share of the mean.
_SMALLEST_SHARE = 0.1
_ROUNDING = 4 * float(np.finfo(np.float32).eps)

HEADER = (
    f"{'step':>4}  {'loss':>12}  {'one process':>12}  {'gradient norm':>13}  {'one process':>12}  "
    f"{'weight difference':>17}"
)


@dataclass(frozen=True)
class Outcome:
    loss: float
    grad_norm: float
    gradients: Arrays
    weights: Arrays
    """After the update."""


@dataclass(frozen=True)
class Verdict:
    row: str
    mismatch: str | None


class Comparison:
    def __init__(self, names: list[str], tolerance: float) -> None:
        """`names` are the trainable weights, in the model's order."""
        self._names, self._tolerance = names, tolerance
        self._noisy: dict[str, np.ndarray] = {}

    def judge(self, step: int, before: Arrays, layout: Outcome, alone: Outcome) -> Verdict:
        """Both runs began this step from the weights `before`."""
        largest = max(float(np.abs(layout.weights[n] - alone.weights[n]).max(initial=0)) for n in self._names)
        findings = [
            f"The {what} is {found:.7g} in the layout and {expected:.7g} in one process."
            for what, found, expected in (
                ("loss", layout.loss, alone.loss),
                ("gradient norm", layout.grad_norm, alone.grad_norm),
            )
            if not math.isclose(found, expected, rel_tol=self._tolerance, abs_tol=1e-7)
        ]
        what, distances = "gradient", self._departing(self._gradient_distances(layout, alone))
        if not distances:
            what, distances = "update", self._departing(self._update_distances(before, layout, alone))
        if distances:
            findings.append(self._name_parameters(what, distances))
        row = (
            f"{step:>4}  {layout.loss:>12.7g}  {alone.loss:>12.7g}  {layout.grad_norm:>13.7g}  "
            f"{alone.grad_norm:>12.7g}  {largest:>17.2e}  {'DIFFERS' if findings else 'ok'}"
        )
        mismatch = " ".join([f"The layout departs from one process at step {step}.", *findings])
        return Verdict(row, mismatch if findings else None)

    def _departing(self, distances: dict[str, float]) -> dict[str, float]:
        limit = _TENSOR_MARGIN * self._tolerance
        return {name: distance for name, distance in distances.items() if not distance <= limit}

    def _gradient_distances(self, layout: Outcome, alone: Outcome) -> dict[str, float]:
        mean = alone.grad_norm / math.sqrt(max(1, sum(array.size for array in alone.gradients.values())))
        distances = {}
        for name in self._names:
            zeros = np.zeros_like(alone.weights[name])
            expected = alone.gradients.get(name, zeros)
            error = layout.gradients.get(name, zeros) - expected
            self._noisy[name] = self._noisy.get(name, False) | (np.abs(error) > self._tolerance * np.abs(expected))
            distances[name] = _ratio(_norm(error), max(_norm(expected), _SMALLEST_SHARE * mean * math.sqrt(error.size)))
        return distances

    def _update_distances(self, before: Arrays, layout: Outcome, alone: Outcome) -> dict[str, float]:
        """Adam makes a whole step of a gradient that is all rounding, so elements with such gradients are left out."""
        distances = {}
        for name in self._names:
            error = np.where(self._noisy[name], 0, layout.weights[name] - alone.weights[name])
            beyond_rounding = max(_norm(error) - _ROUNDING * _norm(before[name]), 0.0)
            distances[name] = _ratio(beyond_rounding, _norm(alone.weights[name] - before[name]))
        return distances

    def _name_parameters(self, what: str, distances: dict[str, float]) -> str:
        first, *others = distances
        text = f"The first parameter that departs is {first}: its {what} is off by {distances[first]:.1%}."
        if others:
            furthest = max(distances, key=distances.__getitem__)
            text += (
                f" In all {len(distances)} of {len(self._names)} depart; the last is {others[-1]}, "
                f"and the furthest {furthest} ({distances[furthest]:.1%})."
            )
        return text


def _norm(array: np.ndarray) -> float:
    return math.sqrt(np.square(array, dtype=np.float64).sum())


def _ratio(error: float, size: float) -> float:
    return error / size if size else math.inf if error else 0.0


class Record:
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self.config = self.folder / "config.yaml"
        self.failure = self.folder / "failure.json"

    def write_start(self, weights: Arrays) -> None:
        save_file(dict(weights), self.folder / "0.weights")

    def read_start(self) -> dict[str, np.ndarray]:
        return load_file(self.folder / "0.weights")

    def write(self, step: int, outcome: Outcome) -> None:
        (self.folder / f"{step}.json").write_text(json.dumps([outcome.loss, outcome.grad_norm]))
        save_file(dict(outcome.gradients), self.folder / f"{step}.gradients")
        save_file(dict(outcome.weights), self.folder / f"{step}.weights")

    def read(self, step: int) -> Outcome:
        loss, grad_norm = json.loads((self.folder / f"{step}.json").read_text())
        gradients, weights = (load_file(self.folder / f"{step}.{kind}") for kind in ("gradients", "weights"))
        return Outcome(loss, grad_norm, gradients, weights)
