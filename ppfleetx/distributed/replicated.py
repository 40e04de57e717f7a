"""Running a model of which every rank holds all layers: one process, data and tensor parallelism, and stage 1."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import nn

from ppfleetx import ops
from ppfleetx.distributed import sequence
from ppfleetx.distributed.executor import Executor, Held, Work
from ppfleetx.distributed.parameters import Entry, ModelState
from ppfleetx.distributed.reduction import DataParallelUpdate, MakeOptimizer


class ReplicatedExecutor(Executor):
    def __init__(self, module: nn.Layer, state: ModelState, make_optimizer: MakeOptimizer | None, config: Any) -> None:
        self._state = state
        state.materialise_all()
        if make_optimizer is not None:
            self._update = DataParallelUpdate(state, self._trained(), make_optimizer, config)
            self.optimizer = self._update.optimizer

    def run(self, work: Work) -> None:
        for index in range(work.count):
            loss = work.run_whole(index)
            if loss is not None:
                with ops.direct_gradients():
                    work.backward(loss)

    def reduce_gradients(self) -> list[tuple[Held, paddle.Tensor]]:
        sequence.reduce_gradients(self._state)
        return self._update.reduce_gradients()

    def step(self) -> None:
        self._update.step()

    def clear_gradients(self) -> None:
        self._update.clear_gradients()

    def weights(self) -> list[Held]:
        return [self._state.held(entry) for entry in self._state.entries.values()]

    def optimized(self) -> list[Held]:
        return [] if self.optimizer is None else self._update.optimized()

    def _trained(self) -> list[Entry]:
        return [entry for entry in self._state.entries.values() if entry.trainable]
