"""The folder through which the layout's steps reach the single process."""

from __future__ import annotations

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from ppfleetx.verification.comparison import Arrays, Outcome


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
