"""Batch normalisation changes its running statistics in the forward pass, before an update is known to be finite."""

from __future__ import annotations

import paddle
from paddle import nn
from paddle.nn.layer.norm import _BatchNormBase

from ppfleetx.distributed.executor import Executor
from ppfleetx.distributed.parameters import ModelState


class RunningStatistics:
    """Build it before the executor, which may take weights off this rank."""

    def __init__(self, module: nn.Layer, state: ModelState) -> None:
        norms = [layer for layer in module.sublayers() if isinstance(layer, _BatchNormBase | nn.BatchNorm)]
        self._names = {state.entry_of(tensor).name for norm in norms for tensor in (norm._mean, norm._variance)}
        self._copies: list[tuple[paddle.Tensor, paddle.Tensor]] = []

    def remember(self, executor: Executor) -> None:
        if self._names:
            tensors = [held.tensor for held in executor.weights() if held.name in self._names]
            self._copies = [(tensor, tensor.detach().clone()) for tensor in tensors]

    def restore(self) -> None:
        with paddle.no_grad():
            for tensor, copy in self._copies:
                paddle.assign(copy, tensor)
