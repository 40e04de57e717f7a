"""When a sliced weight must be whole: while its layer runs, forward or backward, and once other code has read it."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import paddle
from paddle import nn

from ppfleetx import paddle_private as private
from ppfleetx.distributed.parameters import Entry
from ppfleetx.distributed.sharded.collectives import ShardedWeights
from ppfleetx.log import notice


class GatherHooks:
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
            if isinstance(
                source, private.Parameter
            ):  # A handle keeps its tensor alive. Other hooks end with the graph.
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
