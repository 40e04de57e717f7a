"""What every way of running a model offers to the `Learner`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import paddle
from paddle import nn

from ppfleetx.distributed.slices import Slicing


@dataclass(frozen=True)
class Held:
    """A tensor that this rank holds: a weight or buffer, or the part of a weight that its optimizer updates."""

    name: str
    tensor: paddle.Tensor
    slicing: Slicing
    primary: bool
    """True on exactly one of the ranks that hold these elements. That rank saves them and counts them in a norm."""


class Work(Protocol):
    """The micro-batches of one update or evaluation step, and how to run them. Each method seeds its own streams."""

    count: int
    training: bool

    def run_whole(self, index: int, after_forward: Callable[[], None] = ...) -> paddle.Tensor | None:
        """Run a micro-batch through the whole model. In training, return the scaled loss to differentiate.

        `after_forward` is called before any exchange that the scaling needs.
        """
        ...

    def backward(self, loss: paddle.Tensor) -> None: ...

    def run_unit(self, index: int, name: str, unit: nn.Layer, hidden: Any) -> Any:
        """Run a micro-batch through one pipeline unit. `hidden` is None for the first unit."""
        ...

    def finish(self, index: int, output: Any) -> paddle.Tensor | None:
        """On the last stage, take the last unit's output. In training, return the scaled loss to differentiate."""
        ...


class Executor(ABC):
    """One model, and its optimizer if it has one, under fleet's wrappers for the job's layout."""

    optimizer: Any = None
    """The plain Paddle optimizer inside any wrappers."""

    @abstractmethod
    def run(self, work: Work) -> None:
        """Run every micro-batch forward and, in training, backward, adding to the gradients."""

    def running(self) -> AbstractContextManager[None]:
        """All ranks enter this around calls of the model outside `run`."""
        return nullcontext()

    @abstractmethod
    def reduce_gradients(self) -> list[tuple[Held, paddle.Tensor]]:
        """Finish the gradients, and return those that this rank's optimizer will apply.

        Each is the **mean** over data ranks of the sum over micro-batches, as fleet leaves it. The caller scales them
        in place. A weight that no rank used is left out.
        """

    @abstractmethod
    def step(self) -> None:
        """Apply the reduced gradients without reducing or clipping again, and share the new weights."""

    @abstractmethod
    def clear_gradients(self) -> None:
        """Forget the gradients, after `step` or in place of it, also when they are not finite."""

    @abstractmethod
    def weights(self) -> list[Held]:
        """This rank's live parameters and persistent buffers, or slices of them. Writing to them loads the model."""

    @abstractmethod
    def optimized(self) -> list[Held]:
        """The tensors that this rank's optimizer updates. It keys its state by their `tensor.name`."""
