"""Which units and weights of a model each pipeline stage gets."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from paddle import nn

from ppfleetx import paddle_private as private
from ppfleetx.distributed import topology
from ppfleetx.distributed.parameters import ModelState
from ppfleetx.distributed.plan import Plan, find_layers, is_within
from ppfleetx.errors import ConfigError, ModuleError

Chunk = dict[str, Any]
"""Consecutive units by name. Chunk `n` runs on stage `n % pp_degree`."""


def assign_stages(model: nn.Layer, plan: Plan | None, state: ModelState, chunks_per_stage: int) -> list[Chunk]:
    """Cut the plan's units into chunks, and drop from `state` the weights of other stages."""
    stages = topology.current().pp.size
    if plan is None or not plan.stages:
        raise ModuleError(
            f"Distributed.pp_degree is {stages}, but the module does not say where it may be cut. "
            "Return a Plan with `stages` from its parallel_plan(), or set pp_degree to 1."
        )
    units = find_layers(model, plan.stages, "stages")
    head = find_layers(model, plan.head, "head")
    names = list(units)
    for inner in [*units, *head]:
        if outer := next((outer for outer in units if inner != outer and is_within(inner, outer)), None):
            raise ModuleError(f"The plan's stages name {outer} and also {inner}, which lies inside it. Keep one.")
    count = stages * chunks_per_stage
    if len(units) < count:
        times = f" times Distributed.virtual_pp_degree={chunks_per_stage}" if chunks_per_stage > 1 else ""
        raise ConfigError(
            f"The model has {len(units)} pipeline units, too few for Distributed.pp_degree={stages}{times}. "
            "Lower the degree."
        )
    repeated = find_layers(model, [pattern for pattern in plan.stages if "*" in pattern], "stages")
    blocks = [index for index, name in enumerate(names) if name in repeated and units[name].parameters()]
    chunks = [
        {name: units[name] for name in names[start:stop]}
        for start, stop in pairwise(boundaries(len(units), blocks, count))
    ]
    placed = [(number % stages, unit) for number, chunk in enumerate(chunks) for unit in chunk.values()]
    _keep_own_weights(state, [*placed, *((stages - 1, layer) for layer in head.values())], stages)
    return chunks


def boundaries(units: int, blocks: Sequence[int], count: int) -> list[int]:
    """Where each of `count` chunks begins, and where the last ends.

    The `blocks` are spread evenly and other units stay with their neighbours. Earlier chunks take the remainder,
    because the last also computes the loss.
    """
    if len(blocks) < count:
        blocks = range(units)
    each, remainder = divmod(len(blocks), count)
    return [0, *(blocks[number * each + min(number, remainder)] for number in range(1, count)), units]


def _keep_own_weights(state: ModelState, placed: list[tuple[int, nn.Layer]], stages: int) -> None:
    users: defaultdict[str, set[int]] = defaultdict(set)
    names = {id(entry.tensor): name for name, entry in state.entries.items()}
    for stage, layer in placed:
        for tensor in [*layer.parameters(), *layer.buffers()]:
            if id(tensor) in names:
                users[names[id(tensor)]].add(stage)
    for name, entry in list(state.entries.items()):
        if name in users:
            state.keep_on_stages(name, users[name])
        elif not isinstance(entry.tensor, private.Parameter):
            state.keep_on_stages(name, range(stages))
        elif name.startswith(("module:", "loose:")):  # Outside the model, only the loss can use it.
            state.keep_on_stages(name, [stages - 1])
        else:
            raise ModuleError(
                f"The weight {name} is on no pipeline stage. Name its layer in Plan.stages, or in Plan.head if "
                "loss_from_output calls it."
            )
