"""`Model.use_recompute` for a module that does not read it itself."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

from paddle import nn

from ppfleetx import ops
from ppfleetx.core.hooks import ModuleHooks
from ppfleetx.distributed.plan import find_layers, members_of_lists


def recomputed_blocks(module: ModuleHooks) -> list[nn.Layer]:
    """The members with weights of the model's outermost lists of layers, or else the model as one block."""
    model = module.model
    blocks = members_of_lists(model if isinstance(model, nn.Layer) else module)
    if not blocks and (plan := module.parallel_plan()) is not None and plan.stages:
        blocks = list(find_layers(model, plan.stages, "stages").values())  # A pipeline never calls the whole model.
    return blocks or ([model] if isinstance(model, nn.Layer) else [])


def _without_self(forward: Callable[..., Any], _: nn.Layer, /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


@contextlib.contextmanager
def recomputing(blocks: list[nn.Layer]) -> Iterator[None]:
    """Only for the length of an update, so that evaluation and export see the plain model."""
    own_forwards = [vars(block).get("forward") for block in blocks]
    for block in blocks:
        # As a method, by which `recompute` finds the block's running statistics.
        method = types.MethodType(functools.partial(_without_self, block.forward), block)
        vars(block)["forward"] = functools.partial(ops.recompute, method)
    try:
        yield
    finally:
        for block, forward in zip(blocks, own_forwards, strict=True):
            del vars(block)["forward"]
            if forward is not None:
                vars(block)["forward"] = forward
