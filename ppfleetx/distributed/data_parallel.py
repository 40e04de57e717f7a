"""Reducing gradients, and running a model without stages 2 and 3 or a pipeline, whose gradients are reduced once."""

from __future__ import annotations

import math
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import paddle
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.utils.hybrid_parallel_util import fused_allreduce_gradients_with_group

from ppfleetx import device, ops
from ppfleetx import paddle_private as private
from ppfleetx.config import Config
from ppfleetx.distributed import topology
from ppfleetx.distributed.executor import Executor, MakeOptimizer, MicroBatchRunner
from ppfleetx.distributed.parameters import SHARDED, Entry, Held, ModelState
from ppfleetx.distributed.topology import Axis
from ppfleetx.errors import ModuleError

# From this many elements, copying a gradient into a shared buffer costs more than a message of its own.
_LARGE = 1 << 19


def gradient_of(entry: Entry) -> paddle.Tensor | None:
    gradient = private.grad(entry.tensor)
    if gradient is not None and gradient.is_selected_rows():
        raise ModuleError(f"{entry.name} has a sparse gradient. Build its layer with sparse=False.")
    return gradient


def give_gradient(tensor: paddle.Tensor) -> paddle.Tensor:
    """Its gradient: zeros, if only other ranks used it."""
    if private.grad(tensor) is None:
        private.copy_gradient_from(tensor, paddle.zeros(tensor.shape, tensor.dtype))
    return private.grad(tensor)


def on_any_rank(axis: Axis, entries: list[Entry], here: Iterable[Entry]) -> list[Entry]:
    """Those of `entries` that are in `here` on any rank of the axis."""
    here = set(here)
    flags = [entry in here for entry in entries]
    if axis.size > 1 and flags:
        flags = axis.reduce_(device.to_tensor(flags, "int32"), "max").tolist()
    return [entry for entry, flag in zip(entries, flags, strict=True) if flag]


def used_by_any_rank(axis: Axis, entries: list[Entry]) -> list[Entry]:
    """Each of them has a gradient afterwards, on every rank."""
    used = on_any_rank(axis, entries, [entry for entry in entries if gradient_of(entry) is not None])
    for entry in used:
        give_gradient(entry.tensor)
    return used


def average_gradients(tensors: Mapping[Entry, paddle.Tensor], fuse_below: float, sharded: bool = False) -> None:
    """Sum each gradient over the ranks that hold the same elements, and divide by the number of terms in the loss.

    `sharded` gradients are means over the sharding group already. Those under `fuse_below` elements share messages.
    """
    job = topology.current()
    scale = (job.sharding.size if sharded else 1) / job.loss.size
    if scale == 1:
        return
    together: defaultdict[Axis, list[paddle.Tensor]] = defaultdict(list)
    for entry, tensor in tensors.items():
        axis = job.reducing(entry.split | SHARDED if sharded else entry.split)
        if axis.size > 1 and tensor.size < fuse_below:
            together[axis].append(tensor)
        else:
            with paddle.no_grad():
                axis.reduce_(private.grad(tensor).scale_(scale))
    for axis, fused in together.items():
        fused_allreduce_gradients_with_group(fused, axis.group, scale=scale)


def sum_partial_gradients(tensors: Mapping[Entry, paddle.Tensor]) -> None:
    """Sum over the axes in `Entry.partial`, in place and in one message for each."""
    for name in sorted({name for entry in tensors for name in entry.partial}):
        found = (private.grad(tensor) for entry, tensor in tensors.items() if name in entry.partial)
        if terms := [gradient for gradient in found if gradient is not None]:
            with paddle.no_grad():
                sums = topology.current().axes[name].reduce_(paddle.concat([term.flatten() for term in terms]))
                for term, total in zip(terms, sums.split([term.size for term in terms]), strict=True):
                    paddle.assign(total.reshape(term.shape), term)


def needs_whole_weights(optimizer: Any) -> bool:
    """Whether an element's update depends on the rest of its weight, for instance through a norm."""
    return any(kind.__name__ in ("Lamb", "LarsMomentumOptimizer", "Muon", "LBFGS") for kind in type(optimizer).__mro__)


class ReplicatedExecutor(Executor):
    """One process, data and tensor parallelism, and stage 1, in which each weight is updated by one rank."""

    def __init__(
        self, module: nn.Layer, state: ModelState, make_optimizer: MakeOptimizer | None, config: Config
    ) -> None:
        state.materialise_all()
        super().__init__(state, make_optimizer)
        self._fused = config.Distributed.tensor_fusion
        self._sharding: Any = None
        shardable = [entry for entry in self._updated if "sharding" in entry.replicated]
        if self._job.sharding.size > 1 and shardable:
            self._shard(shardable)

    def run(self, runner: MicroBatchRunner) -> None:
        for index in range(runner.count):
            loss = runner.run_whole(index)
            if loss is not None:
                with ops.direct_gradients():
                    runner.backward(loss)

    def reduce_gradients(self) -> list[tuple[Held, paddle.Tensor]]:
        sum_partial_gradients({entry: entry.tensor for entry in self._trainable if entry.partial})
        used = {entry: entry.tensor for entry in used_by_any_rank(self._job.loss, self._trainable)}
        parts = self._parts(entry for entry in self._updated if entry in used)
        if self._sharding is not None and not self._fused:
            self._sharding.reduce_gradients([used[entry] for entry in used if entry in self._shares], self._job.hcg)
            average_gradients({entry: used[entry] for entry in parts if entry in self._shares}, _LARGE, sharded=True)
            used = {entry: used[entry] for entry in parts if entry not in self._shares}
        average_gradients(used, math.inf if self._fused else _LARGE)
        return [(part, private.grad(part.tensor)) for part in parts.values()]

    def step(self) -> None:
        super().step()
        if self._sharding is not None:
            private.sync_parameters(self._sharding)

    def _shard(self, entries: list[Entry]) -> None:
        self._narrow_optimizer(entries)
        # This narrows the optimizer's parameters to those that this rank owns.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="nccl reduce_avg")  # It then divides and sums.
            self._sharding = private.inner_optimizer.of(fleet.distributed_optimizer(self.optimizer))
        owned = [self._state.entry_of(parameter) for parameter in private.parameter_list.of(self.optimizer)]
        self._shares = dict.fromkeys(entries) | {entry: self._state.held(entry, sharded=True) for entry in owned}
        self._updated = owned + [entry for entry in self._updated if entry not in self._shares]
        self._narrow_optimizer(self._updated)
