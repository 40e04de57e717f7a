"""What a step hook returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import paddle

Number: TypeAlias = paddle.Tensor | float


@dataclass(frozen=True)
class Loss:
    """A micro-batch's loss as a sum and a weight. The engine minimises sum of sums / sum of weights."""

    sum: paddle.Tensor
    weight: Number
    metrics: Mapping[str, Number | tuple[Number, Number]] = field(default_factory=dict)
    """Further sums, which are divided by the total of `weight`; or pairs of a sum and a weight of its own."""
    predictions: Any = None
    """For `predict`: a tensor or list with one entry a sample, or a mapping of those."""
