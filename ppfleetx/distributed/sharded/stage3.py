"""Stage 3: each rank keeps a slice of every weight, of its gradient and of its optimizer state."""

from __future__ import annotations

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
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
from ppfleetx.errors import ModuleError
from ppfleetx.log import notice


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


class GatherHooks:
    """A sliced weight must be whole while its layer runs, forward or backward, and once other code has read it."""

    def __init__(self, module: nn.Layer, sharded: ShardedWeights) -> None:
        self.phase: str | None = None
        """Either "forward" or "backward" while a micro-batch runs. At other times, reading a weight gathers nothing."""
        self._sharded = sharded
        self._entries = {id(entry.tensor): entry for entry in sharded.slices}
        self._hooks: list[Any] = []
        self._micro_batch = 0
        layers = [(layer, layer.parameters()) for layer in module.sublayers(include_self=True)]
        for layer, within in layers:
            own = [
                self._entries[id(weight)]
                for weight in private.own_parameters.of(layer).values()
                if id(weight) in self._entries
            ]
            if own:
                vars(layer)["forward"] = functools.partial(self._run_layer, layer.forward, own, within)
                vars(layer)[private.own_parameters.name] = _WatchedWeights(
                    private.own_parameters.of(layer), self._on_read
                )

    def end_micro_batch(self) -> None:
        self.phase = None
        self._micro_batch += 1
        while self._hooks:
            self._hooks.pop().remove()
        self._sharded.reset()

    def _run_layer(
        self, forward: Callable[..., Any], own: list[Entry], within: list[paddle.Tensor], /, *args: Any, **kwargs: Any
    ) -> Any:
        for entry in own:
            self._sharded.acquire(entry)
        result = forward(*args, **kwargs)
        outputs = list(tensors_in(result))
        if outputs and not any(id(output) in self._entries for output in outputs):
            if paddle.is_grad_enabled():
                self._gather_for_backward(own, [*tensors_in((args, kwargs)), *within], outputs)
            for entry in own:
                self._sharded.release(entry)
        # Otherwise there is no telling when the layer is done with them, and they stay for the micro-batch.
        return result

    def _gather_for_backward(
        self, own: list[Entry], sources: list[paddle.Tensor], outputs: list[paddle.Tensor]
    ) -> None:
        """Gather when a gradient reaches an output, and release when it has reached all that the layer read."""
        outputs = [output for output in outputs if not (output.stop_gradient or output.is_leaf)]
        sources = [source for source in sources if not source.stop_gradient]
        waiting: set[int] = set()
        # The hooks must refer to no activation, which would then outlive its backward pass and any recomputation.
        count, micro_batch = len(sources), self._micro_batch

        def enter(_: paddle.Tensor) -> None:
            if not waiting and micro_batch == self._micro_batch:
                waiting.update(range(count))
                for entry in own:
                    self._sharded.acquire(entry)

        def leave(number: int, _: paddle.Tensor) -> None:
            # A gradient that is taken during the forward pass will be differentiated in turn.
            if number in waiting and self.phase == "backward" and micro_batch == self._micro_batch:
                waiting.remove(number)
                for entry in () if waiting else own:
                    self._sharded.release(entry)

        for output in outputs:
            output.register_hook(enter)
        for number, source in enumerate(sources if outputs else ()):
            handle = source.register_hook(functools.partial(leave, number))
            # A handle keeps its tensor alive. Other hooks end with the graph.
            if isinstance(source, private.Parameter):
                self._hooks.append(handle)

    def _on_read(self, weight: Any) -> None:
        entry = self._entries.get(id(weight))
        if self.phase is not None and entry is not None and weight.status == "part":
            notice(
                "Some weights are read outside the layers that own them, so sharding stage 3 keeps them whole "
                "until the end of each micro-batch. To save that memory, read them only in their layer's forward."
            )
            self._sharded.acquire(entry)


class _WatchedWeights(OrderedDict):  # type: ignore[type-arg, unused-ignore]
    """A layer's table of parameters, which reports each one that is looked up."""

    def __init__(self, table: Mapping[str, Any], on_read: Callable[[Any], None]) -> None:
        super().__init__(table)
        self._on_read = on_read

    def __getitem__(self, key: str) -> Any:
        weight = super().__getitem__(key)
        self._on_read(weight)
        return weight

    def items(self) -> Any:
        return [(key, self[key]) for key in self]

    def values(self) -> Any:
        return [self[key] for key in self]


def tensors_in(value: Any, depth: int = 4) -> Iterator[paddle.Tensor]:
    """The tensors in nested lists, mappings and plain objects."""
    if isinstance(value, paddle.Tensor):
        yield value
    elif depth and not isinstance(value, nn.Layer | type) and not callable(value):
        if not isinstance(value, list | tuple | Mapping):
            value = getattr(value, "__dict__", ())
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item, depth - 1)
