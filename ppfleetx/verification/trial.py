"""A config's first updates, with the whole model's gradients and weights. It writes nothing in the run's folder."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Generator, Mapping

import numpy as np
from paddle import nn

from ppfleetx import device
from ppfleetx.config import Config
from ppfleetx.core import EagerEngine
from ppfleetx.core.performance import advising_on_memory
from ppfleetx.core.weights import each_whole
from ppfleetx.distributed import topology
from ppfleetx.distributed.slices import LocalTensor
from ppfleetx.errors import RunError
from ppfleetx.models import build_module
from ppfleetx.optims.optimizer_set import Gradients
from ppfleetx.verification.comparison import Outcome
from ppfleetx.verification.settings import is_dropout_rate

# More than it takes to halve any loss scale down to 1.
_MOST_SKIPS = 64


class Trial(EagerEngine):
    """All ranks call each method together. Only the first gets the arrays."""

    def __init__(self, config: Config) -> None:
        module = build_module(config)
        _turn_off_dropout(module)
        super().__init__(config, module)
        self._gradients: dict[str, LocalTensor] = {}
        self._reduce_gradients = self.learner.executor.reduce_gradients
        self.learner.executor.reduce_gradients = self._reduce_and_keep  # type: ignore[method-assign]

    def weights(self) -> dict[str, np.ndarray]:
        keeps = topology.current().world.rank == 0
        return {name: whole for name, whole in self.learner.each_whole_weight() if keeps}

    def outcomes(self) -> Generator[Outcome, None, None]:
        """One for each update. The data repeats for as long as they are taken."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(device.full_float32())  # With TF32, layouts differ by more than the tolerance.
            stack.enter_context(advising_on_memory(self.configs))
            feed = self._open(stack, None, "Train")
            self._prepare_schedules(None, feed)
            self.module.train()
            skips = 0
            for batch in feed.batches(feed.start, epochs=None):
                self._gradients = {}
                update = self.module.run_update(self.learner, batch)
                # Layouts may overflow at different loss scales, and must stay on the same batch.
                while update.skipped == "overflow":
                    update = self.module.run_update(self.learner, batch)
                skips = skips + 1 if update.skipped else 0
                if update.skipped == "not finite" or skips > _MOST_SKIPS:
                    raise RunError(f"There is nothing to compare: an update was skipped ({update.skipped}).")
                if not update.skipped:
                    gradients = _with_norm(self._assemble(self._gradients), update.grad_norm)
                    yield Outcome(update.totals.means()["loss"], update.grad_norm, gradients, self.weights())

    def _reduce_and_keep(self) -> Gradients:
        gradients = self._reduce_gradients()
        self._gradients |= {  # Optimizers that take turns each bring their own.
            held.name: LocalTensor(device.host_array(gradient).reshape(held.slicing.local_shape).copy(), held.slicing)
            for held, gradient in gradients
            if held.primary
        }
        return gradients

    def _assemble(self, mine: Mapping[str, LocalTensor]) -> dict[str, np.ndarray]:
        keeps = topology.current().world.rank == 0
        return {name: whole for name, whole in each_whole(mine, self.learner.state) if keeps}


def _with_norm(gradients: dict[str, np.ndarray], norm: float) -> dict[str, np.ndarray]:
    """Undo the loss scale and the nominal weight, which are one factor for all."""
    found = math.sqrt(sum(np.square(array, dtype=np.float64).sum() for array in gradients.values()))
    for array in gradients.values():
        array *= norm / found if found else 1.0
    return gradients


def _turn_off_dropout(module: nn.Layer) -> None:
    for layer in module.sublayers(include_self=True):
        is_dropout = any("drop" in kind.__name__.lower() for kind in type(layer).__mro__)
        for name, value in vars(layer).items():
            if is_dropout_rate(name, value) or (is_dropout and name == "p"):
                vars(layer)[name] = 0.0
