"""What stages 2 and 3 share: they shard the matrices, and treat small weights as data parallelism does."""

from __future__ import annotations

import math
from abc import abstractmethod

import paddle

from ppfleetx.distributed.data_parallel import average_gradients, give_gradient, sum_partial_gradients, used_by_any_rank
from ppfleetx.distributed.executor import Executor
from ppfleetx.distributed.parameters import Entry, Held

_LONG_VECTOR = 1 << 16


class ShardedExecutor(Executor):
    def reduce_gradients(self) -> list[tuple[Held, paddle.Tensor]]:
        shares = self._parts(self._finish_sharded_gradients())
        unsharded = used_by_any_rank(self._job.loss, [entry for entry in self._updated if entry not in self._shares])
        average_gradients({entry: entry.tensor for entry in unsharded}, fuse_below=math.inf)
        parts = self._parts(unsharded) | shares
        gradients = [(part, give_gradient(part.tensor)) for part in parts.values()]
        average_gradients({entry: share.tensor for entry, share in shares.items()}, fuse_below=0, sharded=True)
        sum_partial_gradients({entry: part.tensor for entry, part in parts.items() if entry.partial})
        return gradients

    @abstractmethod
    def _finish_sharded_gradients(self) -> list[Entry]:
        """Leave in each share its gradient's mean over the sharding group. Return the weights that any rank used."""


def is_worth_sharding(entry: Entry) -> bool:
    """A message for each bias and norm would cost more than their memory is worth. Fleet cannot shard float64."""
    tensor = entry.tensor
    is_large = 0 not in tensor.shape and (tensor.ndim > 1 or tensor.size >= _LONG_VECTOR)
    return is_large and tensor.dtype == paddle.float32 and "sharding" in entry.replicated


def device_kind() -> str:
    return str(paddle.get_device().partition(":")[0])
