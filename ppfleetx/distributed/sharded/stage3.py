"""Stage 3: each rank keeps a slice of every weight, of its gradient and of its optimizer state."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NoReturn

import paddle
from paddle import nn

from ppfleetx import paddle_private as private
from ppfleetx.config import Config
from ppfleetx.distributed.data_parallel import gradient_of, needs_whole_weights, on_any_rank
from ppfleetx.distributed.executor import MakeOptimizer, MicroBatchRunner
from ppfleetx.distributed.parameters import Entry, Held, ModelState
from ppfleetx.distributed.sharded.base import ShardedExecutor, is_worth_sharding
from ppfleetx.distributed.sharded.collectives import ShardedWeights
from ppfleetx.distributed.sharded.gather_hooks import GatherHooks, tensors_in
from ppfleetx.errors import ModuleError


class Stage3Executor(ShardedExecutor):
    def __init__(
        self, module: nn.Layer, state: ModelState, make_optimizer: MakeOptimizer | None, config: Config
    ) -> None:
        super().__init__(state, make_optimizer)
        if needs_whole_weights(self.optimizer):
            raise ModuleError(
                f"{type(self.optimizer).__name__} looks at each weight as a whole, and sharding stage 3 gives it "
                "slices. Set Distributed.sharding.sharding_stage to 2."
            )
        watchable = _watchable_weights(module)
        entries = [entry for entry in state.entries.values() if id(entry.tensor) in watchable]
        prefetch = config.Distributed.sharding.broadcast_overlap
        self._sharded = ShardedWeights(state, list(filter(is_worth_sharding, entries)), prefetch)
        self._slices = self._sharded.slices
        self._shares.update(self._slices)
        state.materialise_all()
        self._hooks = GatherHooks(module, self._sharded)
        for entry in self._slices:
            if entry.trainable:
                private.register_backward_hook(entry.tensor, functools.partial(_on_gradient, self._sharded, entry))
        for layer in (module, getattr(module, "model", None)):
            if isinstance(layer, nn.Layer) and self._slices:
                layer.register_state_dict_hook(_refuse_state_dict)
        self._narrow_optimizer(self._updated)

    def run(self, runner: MicroBatchRunner) -> None:
        for index in range(runner.count):
            with self.running():
                loss = runner.run_whole(index, self._sharded.wait_for_others)
                if loss is not None:
                    self._hooks.phase = "backward"
                    runner.backward(loss)
            for entry in self._slices:
                gradient_of(entry)  # Refuses a sparse one, which `_on_gradient` has left.

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """All ranks enter this around passes through the model. They need not make the same ones, or as many."""
        if self._hooks.phase is not None:
            yield
            return
        self._hooks.end_micro_batch()  # A call of the model from elsewhere may have left a weight whole.
        self._hooks.phase = "forward"
        try:
            yield
            self._sharded.wait_for_others()
        finally:
            self._hooks.end_micro_batch()

    def clear_gradients(self) -> None:
        super().clear_gradients()
        for entry, held in self._slices.items():
            entry.tensor.bw_storage = None
            held.tensor.clear_gradient(False)

    def weights(self) -> list[Held]:
        return list(self._parts(self._state.entries.values()).values())

    def _finish_sharded_gradients(self) -> list[Entry]:
        updated = [entry for entry in self._updated if entry in self._slices]
        reduced = [entry for entry in updated if entry.tensor.bw_storage is not None]
        for entry in reduced:
            private.copy_gradient_from(self._slices[entry].tensor, entry.tensor.bw_storage)
        return on_any_rank(self._job.loss, updated, reduced)


def _on_gradient(sharded: ShardedWeights, entry: Entry) -> None:
    gradient = private.grad(entry.tensor)
    if gradient is not None and not gradient.is_selected_rows():
        sharded.scatter_gradient(entry)


def _watchable_weights(module: nn.Layer) -> set[int]:
    """The parameters that are reached only through a layer's table. One in a plain list, as in an LSTM, stays whole."""
    registered: set[int] = set()
    stashed: set[int] = set()
    for layer in module.sublayers(include_self=True):
        registered.update(
            id(weight) for weight in private.own_parameters.of(layer).values() if isinstance(weight, private.Parameter)
        )
        plain = [value for value in vars(layer).values() if isinstance(value, list | tuple | dict | paddle.Tensor)]
        stashed.update(map(id, tensors_in([value for value in plain if value is not private.own_parameters.of(layer)])))
    return registered - stashed


def _refuse_state_dict(state_dict: Any) -> NoReturn:
    raise ModuleError(
        "At sharding stage 3 a rank holds only slices, so state_dict() would be empty of values. "
        "Call engine.save(), or engine.learner.whole_weights(), on every rank."
    )
