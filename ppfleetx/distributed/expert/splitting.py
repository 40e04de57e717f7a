"""Splitting the experts that a plan names: by expert over `ep`, and each one's MLP over `mp`."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from ppfleetx import device, ops
from ppfleetx import paddle_private as private
from ppfleetx.config import Config
from ppfleetx.distributed import topology
from ppfleetx.distributed.expert.dispatch import Exchange
from ppfleetx.distributed.expert.routing import Router
from ppfleetx.distributed.parameters import ModelState
from ppfleetx.distributed.plan import Plan, find_layers, is_within, named_layers
from ppfleetx.distributed.slices import Slicing
from ppfleetx.distributed.tensor_parallel import sequence
from ppfleetx.distributed.tensor_parallel.messages import narrowed
from ppfleetx.distributed.timers import span
from ppfleetx.errors import ConfigError, ModuleError
from ppfleetx.ops.experts.layer import Experts
from ppfleetx.ops.experts.permutation import Permutation
from ppfleetx.ops.paddle_amp import unrounded


def split_experts(model: Any, plan: Plan, state: ModelState, config: Config) -> None:
    """In place, as tensor parallelism does for the other layers."""
    job = topology.current()
    blocks = sequence.find_blocks(model, plan) if config.Distributed.sequence_parallel and job.mp.size > 1 else {}
    for name, layer in find_layers(model, plan.experts, "experts").items():
        if isinstance(layer, SplitExperts):  # A shared layer comes up under each of its names.
            continue
        if not isinstance(layer, Experts) or type(layer).forward is not Experts.forward:
            raise ModuleError(
                f"Plan.experts names {name}, a {type(layer).__name__}. It can split only ppfleetx.ops.layers.Experts, "
                "with that class's own forward."
            )
        ffn_width = layer.down.weight.shape[1]
        for count, what, axis in ((layer.count, "experts", "ep"), (ffn_width, "features in each expert", "mp")):
            if count % (degree := job.axes[axis].size):
                raise ConfigError(
                    f"{name} has {count} {what}, which Distributed.{axis}_degree={degree} does not divide. "
                    f"Choose an {axis}_degree that does."
                )
        each = ffn_width // job.mp.size
        first = job.mp.rank * each
        ranges = tuple((start + first, start + first + each) for start in (0, ffn_width)[: 1 + layer.gated])
        _cut(state, layer.up.weight, 2, ranges)
        _cut(state, layer.down.weight, 1, ranges[:1])
        if layer.up.bias is not None:
            _cut(state, layer.up.bias, 1, ranges)
            _cut(state, layer.down.bias, None, ())
            if job.mp.size > 1:
                layer.down.bias_share = 1 / job.mp.size
                state.entry_of(layer.down.bias).partial |= {"mp"}
        layer.__class__ = type("SplitExperts", (SplitExperts, type(layer)), {})
        layer.in_sequence = any(is_within(name, block) for block in blocks)
    for name, layer in named_layers(model):
        if isinstance(layer, Router):
            layer.in_sequence = any(is_within(name, block) for block in blocks)


def _cut(state: ModelState, weight: paddle.Tensor, axis: int | None, ranges: tuple[tuple[int, int], ...]) -> None:
    job, shape = topology.current(), tuple(weight.shape)
    by_expert, by_feature = job.ep.size > 1, job.mp.size > 1 and axis is not None
    if by_expert or by_feature:
        each = shape[0] // job.ep.size
        leading = (job.ep.rank * each, (job.ep.rank + 1) * each) if by_expert else None
        slicing = Slicing(shape, axis, ranges, leading=leading) if by_feature else Slicing(shape, leading=leading)
        part = private.Parameter(list(slicing.local_shape), weight.dtype)
        state.replace(weight, part, slicing, *["ep"] * by_expert, *["mp"] * by_feature)


class SplitExperts(Experts):
    """All ranks of an `ep` or `mp` group must call it together."""

    in_sequence: bool

    def _mix(self, x: paddle.Tensor, chosen: paddle.Tensor, gates: paddle.Tensor) -> paddle.Tensor:
        mp = topology.current().mp
        if mp.size == 1:
            return super()._mix(x, chosen, gates)
        # Each rank has a term of every expert's result, and so finds a term of the gates' gradient too.
        if self.in_sequence:
            sequence.check_is_part(x, "The input of Experts")
            with unrounded():
                whole = ops.once(lambda: sequence.gather(chosen, half=False))
                gates = sequence.gather(gates, half=False)
            return sequence.sum_and_scatter(super()._mix(sequence.gather(x), whole, gates))
        entering = partial(private.mp_identity, group=mp.group)
        with unrounded():
            gates = entering(gates)
        terms = super()._mix(narrowed(entering, x), chosen, gates)
        return narrowed(partial(private.mp_all_reduce, group=mp.group), terms)

    def _route(self, chosen: paddle.Tensor) -> tuple[Permutation, Any]:
        ep = topology.current().ep
        if ep.size == 1:
            return super()._route(chosen)
        permutation, borders = Permutation.of(chosen, self.count), paddle.empty([ep.size * (self.count + 1)], "int64")
        with span("dispatch"):
            dist.stream.all_gather(borders, permutation.borders, ep.group, use_calc_stream=True)
            table = device.host_array(borders).reshape(ep.size, -1)
        self._sizes(table[ep.rank], permutation)
        return permutation, Exchange(ep, np.diff(table))

    def _run(self, rows: paddle.Tensor, sizes: Any) -> paddle.Tensor:
        if not isinstance(exchange := sizes, Exchange):
            return super()._run(rows, sizes)
        return exchange.collect(super()._run(exchange.dispatch(rows), exchange.sizes))
