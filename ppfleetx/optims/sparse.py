"""Sparse embeddings. Their gradients are made dense, which every layout can sum, and the update stays the same."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import paddle
from paddle import nn
from paddle.optimizer import Optimizer

from ppfleetx import paddle_private as private
from ppfleetx.distributed.parameters import Held
from ppfleetx.errors import ModuleError
from ppfleetx.log import notice

Kept = list[tuple[paddle.Tensor, paddle.Tensor, dict[str, paddle.Tensor]]]
"""Weights, each with where it may change, and its values and moments."""


def make_dense(module: nn.Layer) -> set[str]:
    """Returns the `name` of each such weight."""
    for path, layer in module.named_sublayers():
        if isinstance(layer, nn.Embedding) and private.is_sparse.of(layer):
            notice(f"{path} has sparse=True. Its gradient is dense all the same, as large as the table.")
            private.is_sparse.set(layer, False)
            layer.was_sparse = True
    return {layer.weight.name for layer in module.sublayers() if getattr(layer, "was_sparse", False)}


def lazily_updated(optimizer: Optimizer, sparse: set[str]) -> set[str]:
    if not private.lazy_mode.of(optimizer, False):
        return set()
    if sparse and isinstance(optimizer, paddle.optimizer.AdamW):
        raise ModuleError("AdamW's lazy_mode is not supported for sparse embeddings. Use Adam, or lazy_mode=False.")
    return sparse


def unused(optimizer: Optimizer, gradients: Sequence[tuple[Held, paddle.Tensor]], lazy: Collection[str]) -> Kept:
    """Under Adam's `lazy_mode`, an element without a gradient keeps its value and its moments."""
    kept = []
    for held, gradient in gradients if lazy else ():
        if held.tensor.name in lazy:
            before = {slot: tensor.detach().clone() for slot, tensor in _state(optimizer, held.tensor).items()}
            kept.append((held.tensor, (gradient != 0).reshape(held.tensor.shape), before))
    return kept


def put_back(optimizer: Optimizer, kept: Kept) -> None:
    """Offloaded moments are on the host, and are other tensors after each step."""
    for weight, used, before in kept:
        for slot, tensor in _state(optimizer, weight).items():
            if slot in before:
                new, old = (one.to(used.place) for one in (tensor.detach(), before[slot]))
                tensor.detach().copy_(paddle.where(used, new, old), tensor.place.is_cpu_place())


def _state(optimizer: Optimizer, weight: paddle.Tensor) -> dict[str, paddle.Tensor]:
    slots = private.accumulators.of(optimizer)
    moments = {slot: slots[slot].get(weight.name) for slot in slots if slot.startswith("moment")}
    return {"": weight, **{slot: tensor for slot, tensor in moments.items() if tensor is not None}}
