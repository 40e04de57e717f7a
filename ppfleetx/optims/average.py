"""An exponential moving average of the trained weights, sharded as the optimizer's state is.

A checkpoint has the average as its weights, so whatever reads those gets it. The weights in training are one more slot
of the optimizer's state.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import paddle

from ppfleetx import ops
from ppfleetx.distributed.executor import Executor
from ppfleetx.distributed.gathering import on_host
from ppfleetx.distributed.slices import Box, LocalTensor, Shape, TensorSource

UNAVERAGED = "unaveraged"


class MovingAverage:
    def __init__(self, executor: Executor, decay: float) -> None:
        self._executor, self._decay = executor, decay
        self._others: list[paddle.Tensor] | None = None
        """The averages; within `applied`, the weights in training. None until the first update."""
        self._applied = False

    def start(self) -> None:
        """From the weights as they are, unless it has started."""
        if self._others is None:
            self._others = [weight.clone() for weight in self._weights()]

    def reset(self) -> None:
        self._others = None

    def update(self, was_updated: Callable[[paddle.Tensor], bool]) -> None:
        """A gather that is under way leaves this rank's own share alone, so reading need not wait for it."""
        for average, held in zip(self._others or (), self._executor.optimized(), strict=True):
            if was_updated(held.tensor):
                average.add_((held.tensor.detach() - average).scale_(1 - self._decay))

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Meanwhile the model has the averaged weights."""
        if self._applied or self._others is None:
            yield
            return
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def add_to(self, weights: dict[str, LocalTensor], slots: dict[str, LocalTensor]) -> None:
        """Change what this rank saves."""
        for held, other in zip(self._executor.optimized(), self._others or (), strict=self._others is not None):
            if held.primary:
                pair = on_host(other, held.slicing, pinned=True), weights[held.name]
                weights[held.name], slots[f"{held.name}/{UNAVERAGED}"] = pair[::-1] if self._applied else pair

    def _swap(self) -> None:
        for other, weight in zip(self._others or (), self._weights(), strict=True):
            kept = weight.clone()
            weight.copy_(other, False)
            other.copy_(kept, False)
        self._applied = not self._applied
        self._executor.share_weights()
        ops.weights_changed()

    def _weights(self) -> list[paddle.Tensor]:
        self._executor.settle()
        return [held.tensor.detach() for held in self._executor.optimized()]


class Unaveraged:
    """The weights from which a checkpoint's run goes on."""

    def __init__(self, weights: TensorSource, slots: TensorSource) -> None:
        self._weights, self._slots = weights, slots
        self.names = {name for name, _, slot in (key.rpartition("/") for key in slots.shapes()) if slot == UNAVERAGED}

    def shapes(self) -> Mapping[str, Shape]:
        return self._weights.shapes()

    def read(self, name: str, box: Box) -> np.ndarray:
        return self._slots.read(f"{name}/{UNAVERAGED}", box) if name in self.names else self._weights.read(name, box)
