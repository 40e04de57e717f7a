"""The values that pass between a module, its learner, the engine and the callbacks."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import paddle

from ppfleetx.data.loading.batches import GlobalBatch

Number: TypeAlias = paddle.Tensor | float
Hook = Literal["training_step", "validation_step", "test_step"]
Task = Literal["fit", "evaluate", "predict"]


@dataclass(frozen=True)
class Loss:
    """A micro-batch's loss as a sum and a weight. The engine minimises sum of sums / sum of weights."""

    sum: paddle.Tensor
    weight: Number
    metrics: Mapping[str, Number | tuple[Number, Number]] = field(default_factory=dict)
    """Further sums, which are divided by the total of `weight`; or pairs of a sum and a weight of its own."""
    predictions: Any = None
    """For `predict`: a tensor or list with one entry a sample, or a mapping of those."""


@dataclass
class Totals:
    sums: dict[str, tuple[float, float]] = field(default_factory=dict)
    """A sum and a weight for `loss` and each further metric."""
    tokens: int = 0
    flops: float = 0.0

    @staticmethod
    def of(parts: Iterable[Totals]) -> Totals:
        totals = Totals()
        for part in parts:
            totals.include(part)
        return totals

    def add(self, name: str, value: float, weight: float) -> None:
        value_so_far, weight_so_far = self.sums.get(name, (0.0, 0.0))
        self.sums[name] = (value_so_far + value, weight_so_far + weight)

    def include(self, other: Totals) -> None:
        for name, (value, weight) in other.sums.items():
            self.add(name, value, weight)
        self.tokens += other.tokens
        self.flops += other.flops

    @staticmethod
    def of_turns(turns: Mapping[str, Totals]) -> Totals:
        """One batch's, by optimizer. The loss is the sum of theirs, and the samples count once."""
        totals, first = Totals.of(turns.values()), next(iter(turns.values()))
        totals.sums["loss"] = (
            sum(turn.means().get("loss", 0.0) for turn in turns.values()) * first.weight,
            first.weight,
        )
        totals.sums.update({f"{name}_loss": turn.sums["loss"] for name, turn in turns.items()})
        totals.tokens, totals.flops = first.tokens, first.flops
        return totals

    @property
    def weight(self) -> float:
        return self.sums.get("loss", (0.0, 0.0))[1]

    def means(self) -> dict[str, float]:
        """A metric whose weight is zero has no mean, and is left out."""
        return {name: value / weight for name, (value, weight) in self.sums.items() if weight != 0}


@dataclass(frozen=True)
class Update:
    """What came of one global batch. It is the same on every rank."""

    totals: Totals
    lr: float
    loss_scale: float
    grad_norm: float
    """Before clipping."""
    skipped: Literal["overflow", "not finite", "no targets"] | None
    """Why it was not applied. An overflow is what a lower loss scale may fix."""


@dataclass(frozen=True)
class Step:
    """One global batch of training. Its metrics cover all ranks."""

    step: int
    """Updates applied so far, this one included."""
    update: Update
    batch: GlobalBatch
    seconds: float
    """On this rank, with the wait for data."""
    spans: dict[str, float]
    """Those seconds by kind of work: data, forward, backward, communication, optimizer."""

    @property
    def loss(self) -> float:
        return self.update.totals.means().get("loss", float("nan"))

    @property
    def grad_norm(self) -> float:
        return self.update.grad_norm

    @property
    def lr(self) -> float:
        return self.update.lr


@dataclass
class Progress:
    step: int = 0
    """Updates applied."""
    epoch: int = 0
    """The pass that the latest batch belonged to, from 0."""
    position: dict[str, Any] | None = None
    """The data's position; None before the first batch."""

    @property
    def samples(self) -> int:
        return self.position["samples"] if self.position else 0

    @property
    def epochs_done(self) -> int:
        return self.position["epoch"] if self.position else 0


@dataclass(frozen=True)
class Length:
    """A run ends at the first of its limits."""

    max_steps: int | None = None
    epochs: int | None = None
    batches_per_epoch: int | None = None

    def reached(self, progress: Progress) -> bool:
        return progress.step >= (self.max_steps or math.inf) or progress.epochs_done >= (self.epochs or math.inf)

    @property
    def total_steps(self) -> int | None:
        by_epochs = self.epochs * self.batches_per_epoch if self.epochs and self.batches_per_epoch else None
        return min(filter(None, (self.max_steps, by_epochs)), default=None)

    @property
    def total_epochs(self) -> int:
        if self.batches_per_epoch and self.total_steps:
            return math.ceil(self.total_steps / self.batches_per_epoch)
        return self.epochs or 1
