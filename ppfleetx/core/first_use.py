"""A module that was built without memory gets its weights when a script uses it before any engine has."""

from __future__ import annotations

from typing import Any

from ppfleetx.core import weights
from ppfleetx.core.module.basic_module import BasicModule
from ppfleetx.distributed import topology
from ppfleetx.distributed.streams import preserved_streams
from ppfleetx.errors import ModuleError


def fill_on_first_use(module: BasicModule, seed: int) -> None:
    """A use is a call of any layer, or `state_dict`. The values are those that an engine would give."""

    def fill(*_: Any) -> None:
        if "_engine_layout" in vars(module):
            return
        if topology.current().world.size > 1:
            raise ModuleError(f"{type(module).__name__} has no weights yet. On several ranks, build the engine first.")
        with preserved_streams():
            state, pretrained = weights.describe(module, seed, None, pretrained=True)
            state.materialise_all()
        weights.keep(module, pretrained)

    layers = module.sublayers(include_self=True)
    hooks = [layer.register_forward_pre_hook(fill) for layer in layers]
    if topology.current().world.size == 1:
        hooks += [layer.register_state_dict_hook(fill) for layer in layers]
    module.__dict__["_first_use"] = hooks


def cancel(module: BasicModule) -> None:
    for hook in module.__dict__.pop("_first_use", ()):
        hook.remove()
