"""Computing across the data ranks' micro-batches within a step hook, with gradients and without fillers."""

from __future__ import annotations

import contextvars
from typing import Any

import paddle
import paddle.distributed as dist

from ppfleetx import device
from ppfleetx.distributed import topology
from ppfleetx.ops.precision import widened

in_filler = contextvars.ContextVar("in_filler", default=False)
"""A context variable, as recomputation restores those."""


class _Stack(paddle.autograd.PyLayer):
    """Each rank's loss depends on every rank's tensor, so a tensor's gradient is a sum over the ranks."""

    @staticmethod
    def forward(_: Any, tensor: paddle.Tensor) -> paddle.Tensor:
        axis = topology.current().data
        joined = paddle.empty([axis.size * tensor.size], tensor.dtype)
        dist.stream.all_gather(joined, tensor.detach().contiguous().flatten(), axis.group)
        return joined.reshape([axis.size, *tensor.shape])

    @staticmethod
    def backward(_: Any, gradient: paddle.Tensor) -> paddle.Tensor:
        return _SumOwn.apply(gradient)


class _SumOwn(paddle.autograd.PyLayer):
    """A layer too, as a gradient penalty differentiates a gradient."""

    @staticmethod
    def forward(_: Any, stacked: paddle.Tensor) -> paddle.Tensor:
        axis = topology.current().data
        mine = paddle.empty([stacked.size // axis.size], stacked.dtype)
        dist.stream.reduce_scatter(mine, stacked.detach().contiguous().flatten(), group=axis.group)
        return mine.reshape(stacked.shape[1:])

    @staticmethod
    def backward(_: Any, gradient: paddle.Tensor) -> paddle.Tensor:
        return _Stack.apply(gradient)


def stack(tensor: paddle.Tensor) -> paddle.Tensor:
    """Every data rank's tensor of this shape, along a new first axis."""
    return tensor.unsqueeze(0) if topology.current().data.size == 1 else _Stack.apply(tensor)


def gather_with_gradients(tensor: paddle.Tensor) -> tuple[paddle.Tensor, int]:
    """The rows of all data ranks' current micro-batches, and the index at which this rank's begin.

    Every rank calls it at the same point of its step hook. Fillers add no rows, and are told index 0.
    """
    axis = topology.current().data
    if axis.size == 1:
        return tensor, 0
    table = stack(device.to_tensor([len(tensor), not in_filler.get()], "int64")).numpy()
    sizes, counts = table[:, 0], table[:, 0] * table[:, 1]
    longest, padded = int(sizes.max()), widened(tensor)
    if len(tensor) < longest:
        padded = paddle.concat([padded, paddle.zeros([longest - len(tensor), *tensor.shape[1:]], padded.dtype)])
    places = [rank * longest + row for rank, count in enumerate(counts.tolist()) for row in range(count)]
    # A filler needs at least as many rows as it has labels.
    places += [axis.rank * longest + row for row in range(len(places), len(tensor))]
    rows = paddle.index_select(stack(padded).flatten(0, 1), device.to_tensor(places, "int64"))
    return rows.astype(tensor.dtype), 0 if in_filler.get() else int(counts[: axis.rank].sum())
