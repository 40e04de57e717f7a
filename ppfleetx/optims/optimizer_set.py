"""A module's optimizers, usually one: which weights each updates, its clipping, its rate and its state."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import paddle
from paddle import nn

from ppfleetx import paddle_private as private
from ppfleetx.distributed.executor import Executor
from ppfleetx.distributed.parameters import Held, ModelState
from ppfleetx.distributed.slices import LocalTensor, TensorSource
from ppfleetx.errors import ModuleError
from ppfleetx.optims import binding, sparse, state

Gradients = list[tuple[Held, paddle.Tensor]]


class OptimizerSet:
    """To an executor, several are one optimizer over all their weights. Each clips by the norm of its own."""

    def __init__(self, optimizers: Mapping[str, Any], module: nn.Layer, weights_are_split: bool) -> None:
        self.by_name = {name: binding.unwrap(optimizer) for name, optimizer in optimizers.items()}
        self._stepping = set(optimizers)
        self._owners: dict[str, str] = {}
        """By each weight's `name`, which its parts and slices share."""
        for name, optimizer in self.by_name.items():
            binding.check_optimizer(optimizer)
            for weight in binding.parameters_of(optimizer):
                if (other := self._owners.setdefault(weight.name, name)) != name:
                    raise ModuleError(f"The optimizers {other} and {name} both update {weight.name}. Give it to one.")
        self._clip_norms = [binding.lift_clipping(one, weights_are_split) for one in self.by_name.values()]
        embeddings = sparse.make_dense(module)
        self._lazy = {
            name: sparse.lazily_updated(one, {weight for weight in embeddings if self._owners.get(weight) == name})
            for name, one in self.by_name.items()
        }

    def parameters(self) -> list[paddle.Tensor]:
        return [weight for optimizer in self.by_name.values() for weight in binding.parameters_of(optimizer)]

    def updates(self, name: str, weight: paddle.Tensor) -> bool:
        return self._owners.get(weight.name) == name

    def describe(self) -> str:
        """As checkpoints record it."""
        return ", ".join(f"{type(one).__name__} {name}".strip() for name, one in self.by_name.items())

    def bind(self, model: ModelState, weights: list[paddle.Tensor]) -> Any:
        """An executor's `MakeOptimizer`."""
        bound = [binding.rebind(optimizer, model, weights) for optimizer in self.by_name.values()]
        if len(bound) == 1:
            return bound[0]
        private.set_parameters(self, [weight for one in bound for weight in private.parameter_list.of(one)])
        return self

    def follow(self, executor: Executor) -> None:
        """Give each its own among the parts that the executor has cut."""
        self._executor = executor
        for name, optimizer in self.by_name.items():
            private.set_parameters(optimizer, [held.tensor for held in self._optimized(name)])

    def step(self) -> None:
        for name, optimizer in self.by_name.items():
            if name in self._stepping and private.parameter_list.of(optimizer):
                optimizer.step()

    def by_clipping(self, gradients: Gradients) -> list[Gradients]:
        """For each optimizer in turn, those that it clips and those that are exempt."""
        parts: dict[tuple[str, bool], Gradients] = {(name, clip): [] for name in self.by_name for clip in (True, False)}
        for held, gradient in gradients:
            parts[self._owners[held.tensor.name], bool(held.tensor.need_clip)].append((held, gradient))
        return list(parts.values())

    def apply(self, gradients: Gradients, squares: Sequence[float], correction: float, names: Collection[str]) -> None:
        """Multiply by `correction`, clip, and step those named. `squares` are all ranks', as in `by_clipping`."""
        parts, self._stepping = self.by_clipping(gradients), set(names)
        for index, ((name, optimizer), most) in enumerate(zip(self.by_name.items(), self._clip_norms, strict=True)):
            (clipped, exempt), factor = parts[2 * index : 2 * index + 2], correction
            if most is not None:
                factor *= most / max(math.sqrt(squares[2 * index]) * correction, most)
            _scale(exempt, correction / factor)
            if getattr(optimizer, "scales_gradients", False):
                optimizer.gradient_scale = factor
            else:
                _scale([*clipped, *exempt], factor)
            if name in self._stepping and hasattr(optimizer, "prepare_step"):
                optimizer.prepare_step(self._executor.updated_weights(), [*clipped, *exempt])
        spared = [sparse.unused(one, gradients, self._lazy[name]) for name, one in self.by_name.items()]
        self._executor.update_weights()
        for optimizer, kept in zip(self.by_name.values(), spared, strict=True):
            optimizer.gradient_scale = 1.0
            sparse.put_back(optimizer, kept)
        self._executor.share_weights()

    def local_state(self) -> dict[str, LocalTensor]:
        parts = [state.local_state(optimizer, self._optimized(name)) for name, optimizer in self.by_name.items()]
        return {key: tensor for part in parts for key, tensor in part.items()}

    def load_state(self, source: TensorSource) -> None:
        for name, optimizer in self.by_name.items():
            state.load_state(optimizer, self._optimized(name), source)

    def check_can_be_saved(self) -> None:
        for name, optimizer in self.by_name.items():
            state.check_can_be_saved(optimizer, self._optimized(name))

    def _optimized(self, name: str) -> list[Held]:
        return [held for held in self._executor.optimized() if self.updates(name, held.tensor)]


def _scale(gradients: Gradients, factor: float) -> None:
    if factor != 1:
        with paddle.no_grad():
            for _, gradient in gradients:
                gradient.scale_(factor)
