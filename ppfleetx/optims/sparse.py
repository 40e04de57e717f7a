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

Kept = list[tuple[paddle.Tensor, paddle.Tensor, paddle.Tensor]]
"""Tensors, each with where it may change, and its values."""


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
            used = (gradient != 0).reshape(held.tensor.shape)
            slots = private.accumulators.of(optimizer)
            moments = [slots[slot].get(held.tensor.name) for slot in slots if slot.startswith("moment")]
            tensors = [tensor for tensor in (held.tensor, *moments) if tensor is not None]
            kept += [(tensor, used, tensor.detach().clone()) for tensor in tensors]
    return kept


def put_back(kept: Kept) -> None:
    for tensor, used, before in kept:
        tensor.detach().copy_(paddle.where(used, tensor.detach(), before), False)
