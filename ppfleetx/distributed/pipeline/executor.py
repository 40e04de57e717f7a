"""Assigning a pipeline's stages and running one, alone or with data and tensor parallelism and sharding stage 1."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import nn

from ppfleetx import paddle_private as private
from ppfleetx.config import Config
from ppfleetx.distributed import fleet_pipeline_layer, topology
from ppfleetx.distributed.executor import Executor, MakeOptimizer, MicroBatchRunner
from ppfleetx.distributed.parameters import Entry, ModelState
from ppfleetx.distributed.pipeline.schedules import Schedule
from ppfleetx.distributed.plan import Plan, find_layers, is_within
from ppfleetx.distributed.tensor_parallel import sequence
from ppfleetx.distributed.topology import Axis
from ppfleetx.errors import ConfigError, ModuleError
from ppfleetx.log import notice
from ppfleetx.ops.precision import HALF_TYPES

Chunk = dict[str, Any]
"""Consecutive units by name. Chunk `n` runs on stage `n % pp_degree`."""


class PipelineExecutor(Executor):
    """Of the stages that hold a tied weight, the first collects its gradient, updates it and sends it to the others.

    So the copies are equal bit for bit, whatever order other reductions add in.
    """

    def __init__(
        self, module: nn.Layer, state: ModelState, make_optimizer: MakeOptimizer | None, config: Config
    ) -> None:
        chunks_per_stage = config.Distributed.virtual_pp_degree
        if fleet_pipeline_layer.is_staged(module.model):
            if (built := module.model.get_num_virtual_stages()) != chunks_per_stage:
                raise ConfigError(
                    f"The module's PipelineLayer has {built} virtual stages, but Distributed.virtual_pp_degree is "
                    f"{chunks_per_stage}. Make them agree."
                )
            self._chunks = fleet_pipeline_layer.chunks_of(module.model)
        else:
            self._chunks = assign_stages(module.model, module.parallel_plan(), state, chunks_per_stage)
            _notice_bypassed_hooks(module)
        self._ties = _tied_weights(state)
        super().__init__(module, state, make_optimizer, config)
        self._schedule = Schedule(chunks_per_stage)
        self._shapes_follow_batch = getattr(module, "static_graph", False)
        self._computed_tokens = getattr(module, "_computed_tokens", lambda batch: None)
        precision = config.Engine.mix_precision
        narrows = precision.enable and getattr(module, "half_weights", False)
        self._message_dtype = HALF_TYPES.get(precision.dtype) if narrows else None

    def _run_passes(self, runner: MicroBatchRunner) -> None:
        shapes = [
            (runner.training, _shapes(batch), self._computed_tokens(batch)) if self._shapes_follow_batch else None
            for batch in map(runner.as_loaded, range(runner.count))
        ]
        self._schedule.run(partial(self._run_chunk, runner), shapes, runner.training)

    def _tied_weights(self) -> dict[Entry, Axis]:
        return self._ties

    def _run_chunk(self, runner: MicroBatchRunner, number: int, index: int, hidden: Any) -> Any:
        if hidden is not None:
            hidden = _incoming(hidden)
        for name, unit in self._chunks[number].items():
            hidden = runner.run_unit(index, name, unit, hidden)
            if hidden is None:
                raise ModuleError(f"The pipeline unit {name} returned None. Return what the next unit takes.")
        if number < len(self._chunks) - 1:
            return _outgoing(hidden, name, runner.training, self._message_dtype)
        loss = runner.finish(index, hidden)
        return paddle.zeros([]) if loss is None and not runner.training else _differentiable(loss)


def _tied_weights(state: ModelState) -> dict[Entry, Axis]:
    """Each weight that several stages hold, with those stages. Every rank takes part in making each group."""
    job = topology.current()
    # Sorted, because stages of the user's own `PipelineLayer` may list them in different orders.
    entries = sorted((entry for entry in state.entries.values() if len(entry.stages) > 1), key=lambda e: e.name)
    groups = {tuple(range(job.pp.size)): job.pp}
    everywhere = {stages for part in job.pp.gather([entry.stages for entry in entries]) for stages in part}
    for stages in sorted(everywhere - groups.keys()):
        for pipeline in job.hcg.topology().get_comm_list("pipe"):
            if (group := dist.new_group([pipeline[stage] for stage in stages])).is_member():
                groups[stages] = Axis.of(group)
    return {entry: groups[entry.stages] for entry in entries}


def _shapes(batch: Any) -> Hashable:
    """Of a batch's arrays. Every stage reads the batch, so all find the same."""
    if isinstance(batch, Mapping):
        return tuple((key, _shapes(part)) for key, part in batch.items())
    if isinstance(batch, list | tuple):  # A language batch's own iterator would copy its parts.
        return tuple(map(_shapes, list.copy(batch) if isinstance(batch, list) else batch))
    return tuple(getattr(batch, "shape", ()))


def _incoming(message: Any) -> Any:
    """What the chunk before returned."""
    values = _values(message)
    sequence.whole_length.set(values[0].whole_length)
    return _arranged([value.cast("float32") if value.narrowed else value for value in values], message)


def _outgoing(output: Any, name: str, training: bool, half: paddle.dtype | None) -> Any:
    """What fleet's schedule can send: a tensor, or a tuple or dictionary of them. Float32 travels as `half`."""
    values = _values(output)
    if not values or not all(isinstance(value, paddle.Tensor) for value in values):
        raise ModuleError(
            f"The pipeline unit {name} ends stage {topology.current().pp.rank}, so it must return a tensor, or a "
            "tuple or dictionary of tensors. Anything else can be taken from the batch in run_unit."
        )
    narrowed = [half is not None and value.dtype == paddle.float32 for value in values]
    values = [value.cast(half) if narrow else value for value, narrow in zip(values, narrowed, strict=True)]
    if not training:
        values = [value.detach() for value in values]
    elif all(value.stop_gradient for value in values):
        if not any(value.is_floating_point() for value in values):
            raise ModuleError(f"The pipeline unit {name} ends a stage with only integers. Join it to the next unit.")
        values = [_differentiable(value) if value.is_floating_point() else value for value in values]
    for value, narrow in zip(values, narrowed, strict=True):
        value.narrowed = narrow
    values[0].whole_length = sequence.whole_length.get()
    return _arranged(values, output)


def _arranged(values: list[Any], like: Any) -> Any:
    """The inverse of `_values`."""
    if isinstance(like, paddle.Tensor):
        return values[0]
    return dict(zip(like, values, strict=True)) if isinstance(like, dict) else tuple(values)


def _values(output: Any) -> list[Any]:
    if isinstance(output, dict):
        return list(output.values())
    return list(output) if isinstance(output, list | tuple) else [output]


def _notice_bypassed_hooks(module: nn.Layer) -> None:
    """A step hook that was written after the pipeline's hooks probably does something that they do not."""
    for kind in type(module).__mro__:
        if vars(kind).keys() & {"run_unit", "loss_from_output", "predict_from_output"}:
            return
        for hook in ("training_step", "validation_step", "test_step", "backward"):
            if hook in vars(kind):
                notice(
                    f"A pipeline does not call {kind.__name__}.{hook}, but run_unit, loss_from_output and "
                    "predict_from_output. `ppfleetx verify` shows whether they train alike."
                )


def _differentiable(tensor: paddle.Tensor) -> paddle.Tensor:
    """Fleet runs a backward pass on every stage, so it needs a start even where all weights so far are frozen."""
    if tensor.stop_gradient:
        tensor = tensor.detach()
        tensor.stop_gradient = False
    return tensor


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
