"""What every way of running a model offers to the `Learner`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import paddle
from paddle import nn
from paddle.optimizer import Optimizer

from ppfleetx import paddle_private as private
from ppfleetx.distributed import topology
from ppfleetx.distributed.parameters import Entry, ModelState
from ppfleetx.distributed.parameters import Held as Held

MakeOptimizer = Callable[[list[paddle.Tensor]], Optimizer]


class MicroBatchRunner(Protocol):
    """The micro-batches of one update or evaluation step, and how to run them. Each method seeds its own streams."""

    count: int
    training: bool

    def run_whole(self, index: int, after_forward: Callable[[], None] = ...) -> paddle.Tensor | None:
        """Run a micro-batch through the whole model. In training, return the scaled loss to differentiate.

        `after_forward` is called before any collective that the scaling needs.
        """

    def backward(self, loss: paddle.Tensor) -> None: ...

    def as_loaded(self, index: int) -> Any:
        """A micro-batch as it came from the loader."""

    def run_unit(self, index: int, name: str, unit: nn.Layer, hidden: Any) -> Any:
        """Run a micro-batch through one pipeline unit. `hidden` is None for the first unit."""

    def finish(self, index: int, output: Any) -> paddle.Tensor | None:
        """On the last stage, take the last unit's output. In training, return the scaled loss to differentiate."""


class Executor(ABC):
    """One model, and its optimizer if it has one, under fleet's wrappers for the job's layout."""

    optimizer: Any = None
    """The plain Paddle optimizer inside any wrappers."""

    def __init__(self, state: ModelState, make_optimizer: MakeOptimizer | None) -> None:
        self._state, self._job = state, topology.current()
        # A weight that several pipeline stages hold is updated on the first.
        self._trainable = [e for e in state.entries.values() if e.trainable and e.stages[0] == self._job.pp.rank]
        self._updated: list[Entry] = []
        """The weights that the optimizer was built for; at stage 1, those that it still has."""
        self._shares: dict[Entry, Held | None] = {}
        """For each sharded weight, what this rank's optimizer updates of it."""
        if make_optimizer is not None:
            self.optimizer = make_optimizer([entry.tensor for entry in self._trainable])
            self._updated = [state.entry_of(parameter) for parameter in private.parameter_list.of(self.optimizer)]

    @abstractmethod
    def run(self, runner: MicroBatchRunner) -> None:
        """Run every micro-batch forward and, in training, backward, adding to the gradients."""

    def running(self) -> AbstractContextManager[None]:
        """All ranks enter this around calls of the model outside `run`."""
        return nullcontext()

    @abstractmethod
    def reduce_gradients(self) -> list[tuple[Held, paddle.Tensor]]:
        """Finish the gradients, and return those that this rank's optimizer will apply.

        Each is the sum over micro-batches and ranks, divided by `Topology.loss.size` as fleet's mean leaves it. The
        caller scales them in place. A weight that no rank used is left out.
        """

    def step(self) -> None:
        """Apply the reduced gradients without reducing or clipping again, and share the new weights."""
        if private.parameter_list.of(self.optimizer):
            self.optimizer.step()

    def clear_gradients(self) -> None:
        """Forget the gradients, after `step` or in place of it, also when they are not finite."""
        for entry in self._trainable:
            entry.tensor.clear_gradient(False)  # Paddle ignores this as a keyword, and keeps zeros.

    def weights(self) -> list[Held]:
        """This rank's live parameters and persistent buffers, or slices of them. Writing to them loads the model."""
        return [self._state.held(entry) for entry in self._state.entries.values()]

    def optimized(self) -> list[Held]:
        """The tensors that this rank's optimizer updates. It keys its state by their `tensor.name`."""
        return list(self._parts(self._updated).values())

    def _parts(self, entries: Iterable[Entry]) -> dict[Entry, Held]:
        """What this rank updates of these weights."""
        parts = {entry: self._shares[entry] if entry in self._shares else self._state.held(entry) for entry in entries}
        return {entry: part for entry, part in parts.items() if part is not None}

    def _narrow_optimizer(self, entries: Iterable[Entry]) -> None:
        if self.optimizer is not None:
            tensors = [part.tensor for part in self._parts(entries).values()]
            private.set_parameters(self.optimizer, tensors)
