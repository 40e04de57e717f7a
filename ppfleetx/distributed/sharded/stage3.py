"""Stage 3: each rank keeps a slice of every weight, of its gradient and of its optimizer state."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NoReturn

import paddle
from paddle import nn
from paddle.base.framework import EagerParamBase

from ppfleetx.distributed.data_parallel import MakeOptimizer, gradient_of, needs_whole_weights, on_any_rank
from ppfleetx.distributed.executor import Held, Work
from ppfleetx.distributed.parameters import Entry, ModelState
from ppfleetx.distributed.sharded.base import ShardedExecutor, is_worth_sharding
from ppfleetx.distributed.sharded.collectives import Slicer
from ppfleetx.distributed.sharded.gather_hooks import Lender, tensors_in
from ppfleetx.errors import ModuleError


class Stage3Executor(ShardedExecutor):
    def __init__(self, module: nn.Layer, state: ModelState, make_optimizer: MakeOptimizer | None, config: Any) -> None:
        super().__init__(state, make_optimizer)
        if needs_whole_weights(self.optimizer):
            raise ModuleError(
                f"{type(self.optimizer).__name__} looks at each weight as a whole, and sharding stage 3 gives it "
                "slices. Set Distributed.sharding.sharding_stage to 2."
            )
        watchable = _watchable_weights(module)
        entries = [entry for entry in state.entries.values() if id(entry.tensor) in watchable]
        prefetch = config.Distributed.sharding.broadcast_overlap
        self._slicer = Slicer(state, list(filter(is_worth_sharding, entries)), prefetch)
        self._slices = self._slicer.slices
        self._shares.update(self._slices)
        state.materialise_all()
        self._lender = Lender(module, self._slicer)
        for entry in self._slices:
            if entry.trainable:
                entry.tensor._register_backward_hook(functools.partial(_on_gradient, self._slicer, entry))
        for layer in (module, getattr(module, "model", None)):
            if isinstance(layer, nn.Layer) and self._slices:
                layer.register_state_dict_hook(_refuse_state_dict)
        self._narrow_optimizer()

    def run(self, work: Work) -> None:
        for index in range(work.count):
            with self.running():
                loss = work.run_whole(index, self._slicer.wait_for_others)
                if loss is not None:
                    self._lender.phase = "backward"
                    work.backward(loss)
            for entry in self._slices:
                gradient_of(entry)  # Refuses a sparse one, which `_on_gradient` has left.

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """All ranks enter this around passes through the model. They need not make the same ones, or as many."""
        if self._lender.phase is not None:
            yield
            return
        self._lender.end_micro_batch()  # A call of the model from elsewhere may have left a weight whole.
        self._lender.phase = "forward"
        try:
            yield
            self._slicer.wait_for_others()
        finally:
            self._lender.end_micro_batch()

    def clear_gradients(self) -> None:
        super().clear_gradients()
        for entry, held in self._slices.items():
            entry.tensor.bw_storage = None
            held.tensor.clear_gradient(False)

    def weights(self) -> list[Held]:
        return [self._slices.get(entry) or self._state.held(entry) for entry in self._state.entries.values()]

    def _finish_sharded_gradients(self) -> list[Entry]:
        updated = [entry for entry in self._updated if entry in self._slices]
        reduced = [entry for entry in updated if entry.tensor.bw_storage is not None]
        for entry in reduced:
            self._slices[entry].tensor._copy_gradient_from(entry.tensor.bw_storage)
        return on_any_rank(self._job.data, updated, reduced)


def _on_gradient(slicer: Slicer, entry: Entry) -> None:
    gradient = entry.tensor._grad_ivar()
    if gradient is not None and not gradient.is_selected_rows():
        slicer.scatter_gradient(entry)


def _watchable_weights(module: nn.Layer) -> set[int]:
    """The parameters that are reached only through a layer's table. One in a plain list, as in an LSTM, stays whole."""
    registered: set[int] = set()
    stashed: set[int] = set()
    for layer in module.sublayers(include_self=True):
        registered.update(id(weight) for weight in layer._parameters.values() if isinstance(weight, EagerParamBase))
        plain = [value for value in vars(layer).values() if isinstance(value, list | tuple | dict | paddle.Tensor)]
        stashed.update(map(id, tensors_in([value for value in plain if value is not layer._parameters])))
    return registered - stashed


def _refuse_state_dict(state_dict: Any) -> NoReturn:
    raise ModuleError(
        "At sharding stage 3 a rank holds only slices, so state_dict() would be empty of values. "
        "Call engine.save(), or engine.learner.whole_weights(), on every rank."
    )
