"""Batch normalisation changes its running statistics on each rank alone, before an update is known to be finite."""

from __future__ import annotations

import paddle
import paddle.distributed as dist
from paddle import nn

from ppfleetx import paddle_private as private
from ppfleetx.distributed import topology
from ppfleetx.distributed.executor import Executor
from ppfleetx.distributed.parameters import ModelState


class RunningStatistics:
    """Build it before the executor, which may take weights off this rank."""

    def __init__(self, module: nn.Layer, state: ModelState) -> None:
        norms = [layer for layer in module.sublayers() if isinstance(layer, private.BatchNorm | nn.BatchNorm)]
        self._names = {
            state.entry_of(tensor).name
            for norm in norms
            for tensor in (private.running_mean.of(norm), private.running_variance.of(norm))
        }
        self._copies: list[tuple[paddle.Tensor, paddle.Tensor]] = []
        self._agreed = True

    def remember(self, executor: Executor) -> None:
        if self._names:
            tensors = [held.tensor for held in executor.weights() if held.name in self._names]
            self._copies = [(tensor, tensor.detach().clone()) for tensor in tensors]
            self._agreed = False

    def agree(self, executor: Executor) -> None:
        """Give every data rank the first one's, which are those that a checkpoint holds."""
        axis = topology.current().loss
        if axis.size > 1 and not self._agreed:
            with paddle.no_grad():
                for held in executor.weights():
                    if held.name in self._names and held.slicing.flat is None:
                        dist.broadcast(held.tensor, src=axis.group.ranks[0], group=axis.group)
        self._agreed = True

    def restore(self) -> None:
        with paddle.no_grad():
            for tensor, copy in self._copies:
                paddle.assign(copy, tensor)
