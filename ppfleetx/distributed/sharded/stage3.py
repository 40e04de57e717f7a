"""Stage 3: each rank keeps a slice of every weight, of its gradient and of its optimizer state."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import paddle
from paddle import nn

from ppfleetx import ops
from ppfleetx import paddle_private as private
from ppfleetx.config import Config
from ppfleetx.distributed import topology
from ppfleetx.distributed.buckets import ShardedBucket
from ppfleetx.distributed.data_parallel import on_gradient
from ppfleetx.distributed.executor import Executor, MakeOptimizer, MicroBatchRunner, needs_whole_weights, watch_weights
from ppfleetx.distributed.parameters import Entry, ModelState
from ppfleetx.distributed.plan import find_blocks
from ppfleetx.distributed.sharded.collectives import Script, Unit, can_replay, order_of
from ppfleetx.distributed.sharded.transient import TransientBucket
from ppfleetx.errors import ModuleError
from ppfleetx.log import notice
from ppfleetx.ops.layers import OutputHead


class Stage3Executor(Executor):
    def __init__(
        self, module: nn.Layer, state: ModelState, make_optimizer: MakeOptimizer | None, config: Config
    ) -> None:
        self._units: dict[Entry, Unit] = {}
        super().__init__(module, state, make_optimizer, config)
        self._order = order_of(self._job.sharding)
        self._replays = self._static or self._settings.broadcast_overlap
        self._script: Script | None = None
        self._needs: list[int] = []
        self._finished: set[Entry] = set()
        self._trained = [unit for unit in dict.fromkeys(self._units.values()) if unit.trained]
        for unit in self._trained:
            unit.send = self._reducer.send
        self._reducer.most_in_flight = max((sum(b.size for b in unit.trained) for unit in self._trained), default=0)
        self._hooks = GatherHooks(module, self._blocks, {id(entry.tensor): u for entry, u in self._units.items()})
        for entry in self._trainable:
            on_gradient(entry, self._after_backward)
        for layer in (module, getattr(module, "model", None)):
            if isinstance(layer, nn.Layer) and self._units:
                layer.register_state_dict_hook(_refuse_state_dict)

    def run(self, runner: MicroBatchRunner) -> None:
        if not runner.training:
            for index in range(runner.count):
                with self.running():
                    runner.run_whole(index, self._order.wait_for_others)
            return
        buckets = [bucket for unit in self._trained for bucket in unit.trained]
        self._reducer.skip(buckets)
        script = self._script if self._replays and can_replay(self._script) else None
        self._order.needs = self._needs
        try:
            replaying = self._order.replaying(script, runner.count, runner.pauses)
            with super().running(), self._reducer.collecting(buckets), replaying:
                for index in range(runner.count):
                    self._train(runner, index)
        finally:
            self._order.needs = None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """All ranks enter this around passes through the model. They need not make the same ones, or as many."""
        if self._hooks.phase is not None:
            yield
            return
        with super().running(), self._hooks.micro_batch():
            yield
            self._order.wait_for_others()

    @contextlib.contextmanager
    def unsharded(self, weights: Iterable[paddle.Tensor]) -> Iterator[None]:
        wanted = {id(weight): weight for weight in weights}
        units = list({unit: 0 for entry, unit in self._units.items() if id(entry.tensor) in wanted})
        with self._hooks.holding(units), super().unsharded(wanted.values()):
            yield

    def visited(self) -> Any:
        return self._hooks.visited()

    def clear_gradients(self) -> None:
        super().clear_gradients()
        self._needs.clear()

    def _train(self, runner: MicroBatchRunner, index: int) -> None:
        self._finished.clear()
        self._order.begin_passes()
        with self._hooks.micro_batch():
            loss: Any = runner.run_whole(index, self._order.after_forward)
            self._hooks.phase = "backward"
            with ops.direct_gradients():
                runner.backward(loss)
        for unit in reversed(self._trained):
            for bucket in unit.trained:
                self._reducer.collect(bucket)
            self._reduce(unit)
        recorded = self._order.end_passes()
        if not self._order.is_replaying:
            self._script = recorded

    def _after_backward(self, entry: Entry) -> None:
        if self._hooks.phase is None:
            return
        self._hooks.after_backward(entry.tensor)
        if (unit := self._units.get(entry)) is None:
            return
        if entry not in self._reducer.bucket_of:  # No optimizer wants it.
            entry.tensor.clear_gradient(False)
            return
        self._finished.add(entry)
        entries = [other for bucket in unit.trained for other in bucket.entries if other.trainable]
        if self._finished.issuperset(entries):
            self._finished.difference_update(entries)
            self._reduce(unit)

    def _reduce(self, unit: Unit) -> None:
        if any(bucket.gradient is not None for bucket in unit.trained):
            self._order.reduce(unit)

    def _path(self) -> Any:
        return super()._path(), self._needs if self._replays else None

    def _shard(self, module: nn.Layer) -> list[ShardedBucket]:
        if name := needs_whole_weights(self.optimizer):
            raise ModuleError(
                f"{name} needs each weight unsharded, and sharding stage 3 gives it "
                "slices. Set Distributed.sharding.sharding_stage to 2."
            )
        watchable, learning = _watchable_weights(module), set(self._learning)
        left = {id(e.tensor): e for e in self._state.entries.values() if self._is_worth_sharding(e)}
        # Where ranks may run different layers, a block could hold many weights that none of them needs.
        self._blocks = find_blocks(module) if self._static else []
        groups = [block.parameters() for block in self._blocks]
        groups += [layer.parameters(include_sublayers=False) for layer in module.sublayers(include_self=True)]
        for weights in groups:
            entries = [left.pop(id(weight)) for weight in weights if id(weight) in left and id(weight) in watchable]
            buckets = [
                TransientBucket(self._state, kind, self._dtype_of(kind[0]), frozen)
                for frozen in (False, True)
                for kind in self._kinds(entry for entry in entries if (entry not in learning) == frozen)
            ]
            self._units |= dict.fromkeys(entries, Unit(buckets)) if entries else {}
        return [bucket for unit in dict.fromkeys(self._units.values()) for bucket in unit.buckets]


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


def _refuse_state_dict(state_dict: Mapping[str, paddle.Tensor]) -> None:
    if any(hasattr(tensor, "is_transient") and not private.has_memory(tensor) for tensor in state_dict.values()):
        raise ModuleError(
            "At sharding stage 3 a rank holds only slices, so state_dict() would be empty of values. "
            "Call engine.save(), or engine.learner.whole_weights(), on every rank."
        )


class _Gathering(functools.partial[Any]):
    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.args[0], memo)  # A copy of the layer has whole weights of its own.


class GatherHooks:
    """A unit must be whole while its layer runs, forward or backward, and once other code has read a weight of it.

    It is released only when another is gathered, so the last of a forward pass is still there for the backward pass.
    """

    def __init__(self, module: nn.Layer, blocks: list[nn.Layer], units: Mapping[int, Unit]) -> None:
        self.phase: str | None = None
        """Either "forward" or "backward" while a micro-batch runs. At other times, reading a weight gathers nothing."""
        self._order, self._units = order_of(topology.current().sharding), units
        self._whole: set[Unit] = set()
        self._held: set[Unit] = set()
        self._is_visited = False
        self._after_weights: dict[int, list[Callable[[], None]]] = {}
        self._micro_batch = 0
        inner = {id(layer) for block in blocks for layer in block.sublayers()}
        for layer in module.sublayers(include_self=True):
            weights = layer.parameters(include_sublayers=any(layer is block for block in blocks))
            if own := list(dict.fromkeys(units[id(weight)] for weight in weights if id(weight) in units)):
                # The head is done with a tied weight long before that has its whole gradient.
                within = [] if isinstance(layer, OutputHead) else layer.parameters()
                run = self._run_inner if id(layer) in inner else self._run_layer
                needed = [] if _only_looks_up(layer) else own
                vars(layer)["forward"] = _Gathering(run, layer.forward, own, needed, within)
        watch_weights(module, {identity: functools.partial(self._on_read, unit) for identity, unit in units.items()})

    @contextlib.contextmanager
    def micro_batch(self) -> Iterator[None]:
        self._reset()  # A call of the model from elsewhere may have left a unit whole.
        self.phase = "forward"
        try:
            yield
        finally:
            self._reset()

    @contextlib.contextmanager
    def visited(self) -> Iterator[None]:
        self._is_visited = True
        try:
            yield
        finally:
            self._is_visited = False
            if self.phase is None:
                self._reset()

    @contextlib.contextmanager
    def holding(self, units: list[Unit]) -> Iterator[None]:
        """They are whole and unrounded meanwhile, and keep what is written to them."""
        if self.phase is not None:
            raise ModuleError("unsharded() is for use between updates. A step hook can read any weight without it.")
        self._reset()
        units = [unit for unit in units if unit not in self._held]
        for bucket in (bucket for unit in units for bucket in unit.buckets):
            task, whole = bucket.gather(unrounded=True)
            task.wait()
            bucket.point_weights_at(whole)
        self._held.update(units)
        try:
            yield
        finally:
            self._held.difference_update(units)
            for unit in units:
                unit.users = 0
                for bucket in unit.buckets:
                    bucket.release(written=True)

    def after_backward(self, weight: paddle.Tensor) -> None:
        for leave in self._after_weights.get(id(weight), ()):
            leave()

    def _reset(self) -> None:
        self.phase = None
        self._micro_batch += 1
        self._after_weights.clear()
        for unit in self._whole:
            unit.users = 0
        self._release_idle()

    def _acquire(self, units: list[Unit]) -> None:
        for unit in units:
            unit.users += 1
        for unit in units:
            if unit not in self._whole and unit not in self._held:
                self._release_idle()
                self._whole.add(unit)
                for bucket, whole in zip(unit.buckets, self._order.gather(unit), strict=True):
                    bucket.point_weights_at(whole)

    def _let_go(self, units: list[Unit]) -> None:
        for unit in units:
            unit.users -= 1
        if self.phase is None:
            self._release_idle()

    def _release_idle(self) -> None:
        for unit in [unit for unit in self._whole if not unit.users]:
            self._whole.remove(unit)
            for bucket in unit.buckets:
                bucket.release()

    def _run_inner(self, forward: Callable[..., Any], own: list[Unit], /, *args: Any, **kwargs: Any) -> Any:
        """A layer within a block, which has usually gathered it."""
        if all(unit.users for unit in own):
            return forward(*args[2:], **kwargs)
        return self._run_layer(forward, own, *args, **kwargs)

    def _run_layer(
        self,
        forward: Callable[..., Any],
        own: list[Unit],
        for_backward: list[Unit],
        within: list[paddle.Tensor],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        self._acquire(own)
        result = forward(*args, **kwargs)
        outputs = list(tensors_in(result))
        if outputs and not any(id(output) in self._units for output in outputs):
            if paddle.is_grad_enabled() and for_backward:
                self._gather_for_backward(for_backward, [*tensors_in((args, kwargs)), *within], outputs)
            self._let_go(own)
        # Otherwise there is no telling when the layer is done with them, and they stay for the micro-batch.
        return result

    def _gather_for_backward(self, own: list[Unit], sources: list[paddle.Tensor], outputs: list[paddle.Tensor]) -> None:
        """Gather when a gradient reaches an output, and let go when it has reached all that the layer read."""
        outputs = [output for output in outputs if not (output.stop_gradient or output.is_leaf)]
        sources = [source for source in sources if not source.stop_gradient]
        waiting: set[int] = set()
        # The hooks must refer to no activation, which would then outlive its backward pass and any recomputation.
        count, micro_batch = len(sources), self._micro_batch

        def enter() -> None:
            if not waiting and micro_batch == self._micro_batch:
                waiting.update(range(count))
                self._acquire(own)

        def leave(number: int) -> None:
            # A gradient that is taken during the forward pass will be differentiated in turn.
            if number in waiting and self.phase == "backward" and micro_batch == self._micro_batch:
                waiting.remove(number)
                if not waiting:
                    self._let_go(own)

        for number, source in enumerate(sources if outputs else ()):
            if isinstance(source, private.Parameter):
                self._after_weights.setdefault(id(source), []).append(functools.partial(leave, number))
            else:
                _on_arrival(source, functools.partial(leave, number))
        for output in outputs:
            _on_arrival(output, enter)

    def _on_read(self, unit: Unit) -> None:
        if (self.phase is not None or self._is_visited) and not unit.users:
            notice(
                "Some weights are read outside the layers that own them, so sharding stage 3 keeps them unsharded "
                "until the end of each micro-batch. To save that memory, read them only in their layer's forward."
            )
            self._acquire([unit])


def _only_looks_up(layer: nn.Layer) -> bool:
    """The backward pass of an embedding reads no weight."""
    owners = [one for one in layer.sublayers(include_self=True) if private.own_parameters.of(one)]
    return all(
        isinstance(one, nn.Embedding) and type(one).forward.__module__.startswith(("paddle.", "ppfleetx."))
        for one in owners
    ) and type(layer).forward.__module__.startswith(("paddle.", "ppfleetx."))


def _on_arrival(tensor: paddle.Tensor, action: Callable[[], None]) -> None:
    """When its gradient arrives. The newest goes first, so one unit is let go before the next is gathered."""
    actions: list[Callable[[], None]]
    version, actions = getattr(tensor, "on_arrival", (None, []))
    if version != tensor.inplace_version:  # Changed in place, it is another node of the graph.
        actions = []
        tensor.on_arrival = tensor.inplace_version, actions

        def hook(_: paddle.Tensor) -> None:
            for action in reversed(actions):
                action()

        tensor.register_hook(hook)
    actions.append(action)


def tensors_in(value: Any, depth: int = 4) -> Iterator[paddle.Tensor]:
    """The tensors in nested lists, mappings and plain objects."""
    if isinstance(value, paddle.Tensor):
        yield value
    elif depth and not isinstance(value, nn.Layer | type) and not callable(value):
        if not isinstance(value, list | tuple | Mapping):
            value = getattr(value, "__dict__", ())
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item, depth - 1)
