"""Moving weights between a running model and whole tensors by structural name, also on a lazy module's first use."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import paddle

from ppfleetx import device, ops
from ppfleetx.core.hooks import ModuleHooks
from ppfleetx.distributed import topology
from ppfleetx.distributed.executor import Executor
from ppfleetx.distributed.gathering import Values, each_joined, on_host
from ppfleetx.distributed.parameters import ModelState
from ppfleetx.distributed.rng import preserved_streams
from ppfleetx.distributed.slices import LocalTensor, Shape, TensorSource
from ppfleetx.errors import CheckpointError, ModuleError
from ppfleetx.log import notice
from ppfleetx.optims.optimizer_set import OptimizerSet

_LISTED = 50


def describe(
    module: ModuleHooks, seed: int, optimizers: OptimizerSet | None, pretrained: bool
) -> tuple[ModelState, bool]:
    """The module's record, and whether it starts from pretrained weights."""
    job = topology.current()
    if vars(module).get("_engine_layout") == "split":
        raise ModuleError("An earlier engine has split this module over the ranks. Build the module anew.")
    module._engine_layout = "split" if job.world.size > job.dp.size or job.ep.size > 1 else "whole"

    source = module.pretrained_weights() if pretrained and "_is_pretrained" not in vars(module) else None
    state = ModelState(module, seed, source, _loose_parameters(module, optimizers))
    if source is not None:
        shapes = source.shapes()
        _check_shapes(state.shapes, shapes, "Model.pretrained")
        meant = getattr(source, "left_out", ())
        if missing := [name for name in state.shapes if name not in shapes and name not in meant]:
            notice(f"The pretrained weights lack {_some(missing, _LISTED)}, which start from their initialisers.")
        if unused := [name for name in shapes if name not in state.shapes]:
            notice(f"The model has no place for the pretrained {_some(unused, _LISTED)}.")
    return state, vars(module).get("_is_pretrained", source is not None)


def keep(module: ModuleHooks, pretrained: bool) -> None:
    """The module has the weights that it is meant to have, so a later engine reads no pretrained ones."""
    module.__dict__.setdefault("_is_pretrained", pretrained)


def notice_additions(module: ModuleHooks, state: ModelState) -> None:
    added = [name for name, weight in module.named_parameters() if weight.trainable and not state.knows(weight)]
    if added:
        notice(
            f"The module got {_some(added)} after its engine was built. Such a weight is neither trained nor saved: "
            "build every layer first."
        )


def load(executor: Executor, state: ModelState, source: TensorSource, origin: str) -> None:
    """Nothing is written unless every name and shape agrees."""
    shapes = source.shapes()
    if missing := [name for name in state.shapes if name not in shapes]:
        raise CheckpointError(f"{origin} lacks {_some(missing)}. {_OTHER_MODEL}")
    if unused := [name for name in shapes if name not in state.shapes]:
        raise CheckpointError(f"{origin} holds {_some(unused)}, which this model lacks. {_OTHER_MODEL}")
    _check_shapes(state.shapes, shapes, origin)
    executor.load(source)
    ops.weights_changed()


def primary_slices(executor: Executor, but: Collection[str] = ()) -> dict[str, LocalTensor]:
    """What this rank must save."""
    mine = (held for held in executor.weights() if held.primary and held.name not in but)
    return {held.name: on_host(held.tensor, held.slicing, pinned=True) for held in mine}


def each_whole_tensor(executor: Executor, state: ModelState) -> Iterator[tuple[str, Values]]:
    """The whole weights, which stay on an accelerator."""
    mine = {held.name: (held.tensor, held.slicing) for held in executor.weights() if held.primary}
    return each_joined(mine, state.shapes)


def each_whole(mine: Mapping[str, LocalTensor], state: ModelState) -> Iterator[tuple[str, np.ndarray]]:
    """Join all ranks' slices of weights or of their gradients. What no rank has is left out."""
    return as_arrays(each_joined({name: (part.array, part.slicing) for name, part in mine.items()}, state.shapes))


def as_arrays(joined: Iterator[tuple[str, Values]]) -> Iterator[tuple[str, np.ndarray]]:
    for name, values in joined:
        yield name, values if isinstance(values, np.ndarray) else device.download(values)


_OTHER_MODEL = "It belongs to another model: use the Model settings that saved it, or another folder."


def _loose_parameters(module: ModuleHooks, optimizers: OptimizerSet | None) -> list[paddle.Tensor]:
    """Parameters that the optimizer updates and no layer of the module owns, such as those in a closure."""
    owned = {id(parameter) for parameter in module.parameters()}
    given = [] if optimizers is None else optimizers.parameters()
    loose = [parameter for parameter in given if id(parameter) not in owned]
    if len(loose) == len(given) > 0 and isinstance(module.model, paddle.nn.Layer) and owned:
        raise ModuleError("The optimizer was built for another model. Build it from this module's parameters.")
    return loose


def _check_shapes(wanted: Mapping[str, Shape], found: Mapping[str, Shape], origin: str) -> None:
    for name, shape in wanted.items():
        if tuple(found.get(name, shape)) != shape:
            raise CheckpointError(
                f"{name} has shape {list(found[name])} in {origin}, and {list(shape)} in this model. {_OTHER_MODEL}"
            )


def _some(names: Collection[str], most: int = 4) -> str:
    shown = ", ".join(list(names)[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def fill_on_first_use(module: ModuleHooks, seed: int) -> None:
    """A use is a call of any layer, or `state_dict`. The values are those that an engine would give."""

    def fill(*_: Any) -> None:
        if "_engine_layout" in vars(module):
            return
        if topology.current().world.size > 1:
            raise ModuleError(f"{type(module).__name__} has no weights yet. On several ranks, build the engine first.")
        with preserved_streams():
            state, pretrained = describe(module, seed, None, pretrained=True)
            state.materialise_all()
        keep(module, pretrained)

    layers = module.sublayers(include_self=True)
    hooks = [layer.register_forward_pre_hook(fill) for layer in layers]
    if topology.current().world.size == 1:
        hooks += [layer.register_state_dict_hook(fill) for layer in layers]
    module.__dict__["_first_use"] = hooks


def cancel(module: ModuleHooks) -> None:
    for hook in module.__dict__.pop("_first_use", ()):
        hook.remove()
