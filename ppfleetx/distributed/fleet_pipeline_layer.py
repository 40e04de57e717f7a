"""A module whose model is already one of fleet's `PipelineLayer`s, as PaddleFleetX's are.

Its `pretreating_batch` returns `[inputs, labels]`. The first layer gets the inputs as one value, and the
`PipelineLayer`'s own loss gets the labels as one value.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from paddle import nn
from paddle.distributed.fleet.meta_parallel import PipelineLayer

from ppfleetx import device, ops
from ppfleetx import paddle_private as private
from ppfleetx.distributed import topology
from ppfleetx.errors import ConfigError, ModuleError


def is_staged(model: Any) -> bool:
    return isinstance(model, PipelineLayer)


def prepare(module: nn.Layer) -> None:
    """Give the module fleet's calling convention, and names that do not depend on the layout."""
    model: Any = getattr(module, "model", None)
    if not is_staged(model):
        return
    degree = topology.current().pp.size
    if (stages := private.num_stages.of(model)) != degree:
        raise ConfigError(
            f"The module's PipelineLayer has {stages} stages, but Distributed.pp_degree is {degree}. "
            "Build it with topology=fleet.get_hybrid_communicate_group().topology()."
        )
    _name_by_position(model)
    if private.recompute_interval.of(model):
        module.handles_recompute = True
        if device.is_cpu():
            _recompute_through_ops(model)
    if degree == 1 and _has_own_steps(module):
        return
    hooks = {"run_unit": _run_unit, "predict_from_output": lambda output, _batch: output}
    if private.pipeline_loss.of(model)[0] is not None:
        hooks["loss_from_output"] = lambda output, batch: private.pipeline_loss.of(model)[0](output, _part(batch, 1))
    if degree == 1:
        hooks["training_step"] = lambda batch: module.loss_from_output(_run_whole(model, batch), batch)
        hooks["test_step"] = lambda batch: module.predict_from_output(_run_whole(model, batch), batch)
    for name, hook in hooks.items():
        if not _overrides(module, name):
            setattr(module, name, hook)


def chunks_of(model: PipelineLayer) -> list[dict[str, Any]]:
    """The model's chunks, as `stages.assign_stages` gives them. Only this stage's can be run."""
    stages, per_stage = private.num_stages.of(model), model.get_num_virtual_stages()
    return [
        {f"chunk {number}": partial(model, chunk_id=number // stages if per_stage > 1 else None)}
        for number in range(stages * per_stage)
    ]


def _name_by_position(model: PipelineLayer) -> None:
    """Fleet names an interleaved layer by its chunk and its place there, and any other by its place in the model."""
    for start, chunk in zip(private.chunk_starts.of(model, ()), model.get_model_chunks() or (), strict=False):
        if private.own_sublayers.of(model).get(str(start)) is not chunk:
            continue
        del private.own_sublayers.of(model)[str(start)]
        for offset, layer in enumerate(chunk.get_run_function()):
            if isinstance(layer, nn.Layer) and not any(layer is shared for shared in model.shared_layers.values()):
                model.add_sublayer(str(start + offset), layer)


def _recompute_through_ops(model: PipelineLayer) -> None:
    """Stands in for `recompute_hybrid`, which refuses a CPU."""
    segment = partial(PipelineLayer.forward_function, model)
    private.need_recompute.set(model, lambda _layers, _inputs: False)
    model.forward_function = lambda start, end: partial(ops.recompute, segment(start, end))


def _has_own_steps(module: nn.Layer) -> bool:
    return _overrides(module, "training_step") or _overrides(module, "forward")


def _overrides(module: nn.Layer, name: str) -> bool:
    """Whether the hook is another than `BasicModule`'s, which is the last class before `nn.Layer` to define it."""
    return sum(name in vars(kind) for kind in type(module).__mro__ if kind is not nn.Layer) > 1


def _run_unit(unit: Any, hidden: Any, batch: Any) -> Any:
    return unit(_part(batch, 0) if hidden is None else hidden)


def _run_whole(model: PipelineLayer, batch: Any) -> Any:
    hidden = None
    for chunk in chunks_of(model):
        (unit,) = chunk.values()
        hidden = _run_unit(unit, hidden, batch)
    return hidden


def _part(batch: Any, index: int) -> Any:
    if not isinstance(batch, list | tuple) or not index < len(batch) <= 2:
        raise ModuleError("A PipelineLayer needs each batch as [inputs, labels]. Return that from pretreating_batch.")
    return tuple(batch[index]) if isinstance(batch[index], list) else batch[index]
