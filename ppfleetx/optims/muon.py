"""Muon: a hidden matrix moves along its orthogonalised momentum. Other weights take AdamW's update.

The momentum is sharded like any optimizer's state. Each matrix is joined on one rank, which orthogonalises it and
sends the result back, so the update is the same in every layout.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import nn

from ppfleetx import paddle_private as private
from ppfleetx.distributed import topology
from ppfleetx.distributed.parameters import Entry, Held
from ppfleetx.distributed.plan import Plan, find_layers, named_layers
from ppfleetx.distributed.topology import Axis
from ppfleetx.optims.adamw import AdamW

_SLOT = "momentum"
_QUINTIC = 3.4445, -4.7750, 2.0315  # Keller Jordan's coefficients.
_ADAMW_RMS = 0.2  # An update of this size lets one rate and one decay serve all weights (Liu et al., 2025).


def hidden_matrices(model: nn.Layer, plan: Plan | None) -> dict[str, Sequence[int]]:
    """By each weight's `name`, the widths of the projections that lie side by side in it."""
    plan = plan or Plan()
    heads = {id(weight) for layer in _named(model, plan.head) for weight in layer.parameters()}
    fused = {id(layer): widths for pattern, widths in plan.sections.items() for layer in _named(model, [pattern])}
    layers = [layer for _, layer in [("", model), *named_layers(model)] if isinstance(layer, nn.Linear)]
    for experts in _named(model, plan.experts):
        layers += [experts.up, experts.down]
        fused |= {id(experts.up): [experts.up.weight.shape[-1] // 2] * 2} if experts.gated else {}
    return {
        layer.weight.name: fused.get(id(layer), layer.weight.shape[-1:])
        for layer in layers
        if id(layer.weight) not in heads
    }


class Muon(AdamW):
    takes_slices = True
    _is_given_directions = False
    """Not in a loop that calls `step` itself, without a `Learner`."""

    def __init__(
        self,
        matrices: Mapping[str, Sequence[int]],
        momentum: float = 0.95,
        nesterov: bool = True,
        newton_schulz_steps: int = 5,
        **adamw: Any,
    ) -> None:
        super().__init__(**adamw)
        self.matrices, self.momentum, self.nesterov, self.iterations = matrices, momentum, nesterov, newton_schulz_steps

    @property
    def scales_gradients(self) -> bool:
        return False

    @paddle.no_grad()
    def prepare_step(self, weights: Mapping[Entry, bool], gradients: Sequence[tuple[Held, paddle.Tensor]]) -> None:
        """Turn each matrix's gradient into its direction. All ranks call this; `weights` says which are sharded."""
        self._is_given_directions = True
        job, mine = topology.current(), {held.name: (held, gradient) for held, gradient in gradients}
        by_axis: dict[Axis, list[tuple[Entry, bool]]] = {}
        for entry, sharded in weights.items():
            if entry.tensor.name in self.matrices:
                axis = job.shards(entry.split) if sharded else job.reducing(entry.split)
                by_axis.setdefault(axis, []).append((entry, sharded))
        for axis, members in by_axis.items():
            members.sort(key=lambda member: member[0].slicing.local_shape)  # So that a round's ranks work equally long.
            for start in range(0, len(members), axis.size):
                self._one_round(axis, members[start : start + axis.size], mine)

    def _one_round(
        self, axis: Axis, members: list[tuple[Entry, bool]], mine: Mapping[str, tuple[Held, paddle.Tensor]]
    ) -> None:
        """Rank i takes matrix i."""
        directions = []
        for owner, (entry, sharded) in enumerate(members):
            directions.append(flat := paddle.zeros([math.prod(entry.slicing.local_shape)]))
            if entry.name in mine:
                held, gradient = mine[entry.name]
                _part(flat, held).copy_(self._advance(held.tensor, gradient).flatten(), False)
            if sharded and axis.size > 1:
                dist.reduce(flat, axis.group.ranks[owner], group=axis.group)
        if axis.rank < len(members):
            directions[axis.rank] = self._direction(members[axis.rank][0], directions[axis.rank])
        for owner, ((entry, _), flat) in enumerate(zip(members, directions, strict=True)):
            if axis.size > 1:
                dist.broadcast(flat, axis.group.ranks[owner], group=axis.group)
            if entry.name in mine:
                held, gradient = mine[entry.name]
                gradient.copy_(_part(flat, held).reshape(gradient.shape), False)

    def _advance(self, weight: paddle.Tensor, gradient: paddle.Tensor) -> paddle.Tensor:
        private.create_accumulators(self, paddle.static.default_main_program().global_block(), [weight])
        kept, gradient = private.accumulators.of(self)[_SLOT][weight.name], gradient.reshape(weight.shape)
        velocity = private.copy_to(kept, gradient.place, True) * self.momentum + gradient
        kept.copy_(private.copy_to(velocity, kept.place, True), True)
        return gradient + self.momentum * velocity if self.nesterov else velocity

    def _direction(self, entry: Entry, flat: paddle.Tensor) -> paddle.Tensor:
        slicing, matrix = entry.slicing, flat.reshape(entry.slicing.local_shape)
        if (cut := slicing.axis if "mp" in entry.split else None) is not None:
            places = paddle.concat([paddle.arange(start, stop) for start, stop in slicing.ranges])
            whole = paddle.zeros([*matrix.shape[:-2], *slicing.global_shape[-2:]])
            matrix = topology.current().mp.reduce_(paddle.index_add(whole, places, cut, matrix))
        matrix = self._by_projection(entry.tensor.name, matrix)
        return (matrix if cut is None else paddle.index_select(matrix, places, cut)).contiguous().flatten()

    def _by_projection(self, name: str, matrix: paddle.Tensor) -> paddle.Tensor:
        parts = paddle.split(matrix, list(self.matrices[name]), axis=-1)
        scaled = [orthogonalised(part, self.iterations) * (_ADAMW_RMS * max(part.shape[-2:]) ** 0.5) for part in parts]
        return paddle.concat(scaled, axis=-1)

    def _create_accumulators(self, block: Any, parameters: Any) -> None:
        super()._create_accumulators(block, [weight for weight in parameters if weight.name not in self.matrices])
        kept = private.accumulators.of(self)[_SLOT]
        for weight in parameters:
            if weight.name in self.matrices and weight.name not in kept:
                self._add_accumulator(_SLOT, weight)

    def _append_optimize_op(self, block: Any, param_and_grad: Any) -> None:
        weight, direction = param_and_grad
        if weight.name not in self.matrices:
            super()._append_optimize_op(block, param_and_grad)
            return
        if not self._is_given_directions:
            direction = self._by_projection(weight.name, self._advance(weight, direction))
        rate = self.get_lr() * weight.optimize_attr["learning_rate"]
        weight.detach().scale_(1 - rate * self.decay_of(weight)).add_(direction.reshape(weight.shape) * -rate)


def orthogonalised(matrices: paddle.Tensor, iterations: int) -> paddle.Tensor:
    """Newton-Schulz over the last two axes. In float32: half precision would round differently in each layout."""
    if is_tall := matrices.shape[-2] > matrices.shape[-1]:
        matrices = _transposed(matrices)
    x = matrices / matrices.square().sum([-2, -1], keepdim=True).sqrt().clip(min=1e-7)
    a, b, c = _QUINTIC
    for _ in range(iterations):
        gram = paddle.matmul(x, x, transpose_y=True)
        x = a * x + (b * gram + c * (gram @ gram)) @ x
    return _transposed(x) if is_tall else x


def _transposed(matrices: paddle.Tensor) -> paddle.Tensor:
    return matrices.transpose([*range(matrices.ndim - 2), matrices.ndim - 1, matrices.ndim - 2]).contiguous()


def _part(flat: paddle.Tensor, held: Held) -> paddle.Tensor:
    return private.flat_slice(flat, *(held.slicing.flat or (0, flat.shape[0])))


def _named(model: nn.Layer, patterns: Sequence[str]) -> list[nn.Layer]:
    return list(find_layers(model, patterns, "sections").values()) if patterns else []
