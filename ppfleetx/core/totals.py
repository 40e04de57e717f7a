"""Sums over micro-batches and ranks, from which every reported mean is taken."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field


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

    @property
    def weight(self) -> float:
        return self.sums.get("loss", (0.0, 0.0))[1]

    def means(self) -> dict[str, float]:
        """A metric whose weight is zero has no mean, and is left out."""
        return {name: value / weight for name, (value, weight) in self.sums.items() if weight != 0}
