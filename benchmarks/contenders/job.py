"""What a contender is asked to train, and how it reports."""

from __future__ import annotations

import dataclasses
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

LEARNING_RATE, WEIGHT_DECAY, CLIP_NORM = 1e-4, 0.1, 1.0
REPORT_MARK = "step-report "


@dataclass(frozen=True)
class Model:
    """GPT-2's architecture, or with `llama` Llama's. The output layer is tied to the embedding."""

    layers: int
    width: int
    heads: int
    kv_heads: int
    ffn_width: int
    vocab: int
    llama: bool = False


@dataclass(frozen=True)
class Job:
    model: Model
    batch: int
    length: int
    dtype: str = "float32"
    dropout: float = 0.0
    device: str = "cpu"
    variant: str = ""
    """How the contender runs it, such as "compiled" or "dp2"."""
    ranks: int = 1
    micro_batch: int | None = None
    folder: str = ""

    def to_argument(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_argument(cls) -> Job:
        fields = json.loads(sys.argv[1])
        return cls(**fields | {"model": Model(**fields["model"])})

    def flops(self) -> float:
        """Of the products that one step needs, forward and backward."""
        model, dim = self.model, self.model.width // self.model.heads
        block = 2 * model.width + 2 * model.kv_heads * dim + (3 if model.llama else 2) * model.ffn_width
        per_token = model.width * (model.layers * (block + self.length + 1) + model.vocab)
        return 6 * self.batch * self.length * per_token

    def batches(self, rank: int = 0) -> Iterator[np.ndarray]:
        """This rank's rows of random tokens, one longer than `length`, as [micro-batches, rows, tokens]."""
        random, rows = np.random.default_rng(rank), self.batch // self.ranks
        size = self.micro_batch or rows
        while True:
            yield random.integers(0, self.model.vocab, (rows // size, size, self.length + 1))


def resident_peak() -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.split("VmHWM:")[1].split()[0])


class Turns:
    """Times each step, and between steps waits for a line on standard input."""

    def __init__(self, weights: int, synchronize: Callable[[], None], peak_memory: Callable[[], int]) -> None:
        self._weights, self._synchronize, self._peak_memory = weights, synchronize, peak_memory
        self._wait()

    def end_step(self, loss: float, **more: float) -> None:
        self._synchronize()
        seconds = time.perf_counter() - self._started
        report = {"seconds": seconds, "loss": loss, "weights": self._weights, "memory": self._peak_memory(), **more}
        print(REPORT_MARK + json.dumps(report), flush=True)
        self._wait()

    def _wait(self) -> None:
        if not sys.stdin.readline():
            os._exit(0)  # At once, with no final checkpoint.
        self._started = time.perf_counter()
