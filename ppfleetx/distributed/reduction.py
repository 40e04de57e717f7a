"""Data parallelism and sharding stage 1: gradients stay local until an update, and are then reduced once."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet.utils.hybrid_parallel_util import fused_allreduce_gradients_with_group
from paddle.optimizer import Optimizer

from ppfleetx.distributed import topology
from ppfleetx.distributed.executor import Held
from ppfleetx.distributed.gradients import used_by_any_rank
from ppfleetx.distributed.parameters import Entry, ModelState

MakeOptimizer = Callable[[list[paddle.Tensor]], Optimizer]

# From this many elements, copying a gradient into a shared buffer costs more than a message of its own.
_LARGE = 1 << 19


def needs_whole_weights(optimizer: Any) -> bool:
    """Whether an element's update depends on the rest of its weight, for instance through a norm."""
    return any(kind.__name__ in ("Lamb", "LarsMomentumOptimizer", "Muon", "LBFGS") for kind in type(optimizer).__mro__)


class DataParallelUpdate:
    """The optimizer half of an `Executor`, for weights that are whole within the data-parallel group."""

    def __init__(self, state: ModelState, entries: list[Entry], make_optimizer: MakeOptimizer, config: Any) -> None:
        self._state = state
        self._job = topology.current()
        self._fused = bool(config.Distributed.tensor_fusion)
        self._entries = entries
        self.optimizer = make_optimizer([entry.tensor for entry in self._entries])
        self._sharding: Any = None
        if self._job.sharding.size > 1 and self.optimizer._parameter_list:
            # This narrows the optimizer's parameters to those that this rank owns.
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", message="nccl reduce_avg")  # It then divides and sums.
                self._sharding = fleet.distributed_optimizer(self.optimizer)._inner_opt
        self._owned = [state.entry_of(parameter) for parameter in self.optimizer._parameter_list]

    def reduce_gradients(self) -> list[tuple[Held, paddle.Tensor]]:
        used = dict.fromkeys(used_by_any_rank(self._job.data, self._entries))
        if self._sharding is not None and not self._fused:
            shared = [entry.tensor for entry in used if entry.tensor.name in self._sharding._param2rank]
            self._sharding.reduce_gradients(shared, self._job.hcg)
            self._average([entry for entry in self._owned if entry in used], self._job.dp)
        else:
            self._average(list(used), self._job.data)
        return [(self._held(entry), entry.tensor._grad_ivar()) for entry in self._owned if entry in used]

    def step(self) -> None:
        if self._owned:
            self.optimizer.step()
        if self._sharding is not None:
            self._sharding._sharding_sync_parameters()

    def clear_gradients(self) -> None:
        for entry in self._entries:
            entry.tensor.clear_gradient(False)  # Paddle ignores this as a keyword, and keeps zeros.

    def optimized(self) -> list[Held]:
        return [self._held(entry) for entry in self._owned]

    def _held(self, entry: Entry) -> Held:
        return self._state.held(entry, sharded=True)

    def _average(self, entries: list[Entry], axis: topology.Axis) -> None:
        if axis.size == 1:
            return
        together = []
        for entry in entries:
            if self._fused or entry.tensor.size < _LARGE:
                together.append(entry.tensor)
            else:
                with paddle.no_grad():
                    axis.reduce_(entry.tensor._grad_ivar().scale_(1 / axis.size))
        fused_allreduce_gradients_with_group(together, axis.group)
