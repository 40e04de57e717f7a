"""What stages 2 and 3 share: they shard the matrices, and treat small weights as data parallelism does."""

from __future__ import annotations

from abc import abstractmethod

import paddle
from paddle.distributed.fleet.utils.hybrid_parallel_util import fused_allreduce_gradients_with_group

from ppfleetx.distributed import topology
from ppfleetx.distributed.data_parallel import MakeOptimizer, give_gradient, gradient_of, used_by_any_rank
from ppfleetx.distributed.executor import Executor, Held
from ppfleetx.distributed.parameters import Entry, ModelState
from ppfleetx.distributed.tensor_parallel import sequence

_LONG_VECTOR = 1 << 16


class ShardedExecutor(Executor):
    def __init__(self, state: ModelState, make_optimizer: MakeOptimizer | None) -> None:
        self._state, self._job = state, topology.current()
        self._trainable = [entry for entry in state.entries.values() if entry.trainable]
        self._updated: list[Entry] = []
        """The weights that some rank's optimizer updates."""
        self._shares: dict[Entry, Held | None] = {}
        """For each sharded weight, what this rank's optimizer updates of it."""
        if make_optimizer is not None:
            self.optimizer = make_optimizer([entry.tensor for entry in self._trainable])
            self._updated = [state.entry_of(parameter) for parameter in self.optimizer._parameter_list]

    def reduce_gradients(self) -> list[tuple[Held, paddle.Tensor]]:
        sharded_used = self._finish_sharded_gradients()
        whole_used = used_by_any_rank(self._job.data, [entry for entry in self._updated if entry not in self._shares])
        fused_allreduce_gradients_with_group([entry.tensor for entry in whole_used], self._job.data.group)

        gradients = [(self._state.held(entry), gradient_of(entry)) for entry in whole_used]
        for entry in sharded_used:
            if (share := self._shares[entry]) is not None:
                gradient = give_gradient(share.tensor)
                if self._job.dp.size > 1:
                    with paddle.no_grad():
                        self._job.dp.reduce_(gradient.scale_(1 / self._job.dp.size))
                gradients.append((share, gradient))
        sequence.reduce_gradients(self._state, gradients)
        return gradients

    def step(self) -> None:
        if self.optimizer._parameter_list:
            self.optimizer.step()

    def clear_gradients(self) -> None:
        for entry in self._trainable:
            entry.tensor.clear_gradient(False)  # As a keyword, Paddle ignores the argument.

    def optimized(self) -> list[Held]:
        shares = (self._shares[entry] if entry in self._shares else self._state.held(entry) for entry in self._updated)
        return [share for share in shares if share is not None]

    @abstractmethod
    def _finish_sharded_gradients(self) -> list[Entry]:
        """Leave in each share its gradient's mean over the sharding group. Return the weights that any rank used."""

    def _narrow_optimizer(self) -> None:
        if self.optimizer is not None:
            self.optimizer._parameter_list = self.optimizer._param_groups = [held.tensor for held in self.optimized()]


def is_worth_sharding(entry: Entry) -> bool:
    """A message for each bias and norm would cost more than their memory is worth. Fleet cannot shard float64."""
    tensor = entry.tensor
    return tensor.dtype == paddle.float32 and 0 not in tensor.shape and (tensor.ndim > 1 or tensor.size >= _LONG_VECTOR)


def device_kind() -> str:
    return str(paddle.get_device().partition(":")[0])
