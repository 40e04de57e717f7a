"""Sending each row to the rank that holds its expert, and its result back: an all-to-all each way."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.autograd import PyLayer

from ppfleetx import device
from ppfleetx.distributed.timers import span
from ppfleetx.distributed.topology import Axis
from ppfleetx.ops.experts.permutation import take
from ppfleetx.ops.paddle_amp import unrounded


class Exchange:
    """A rank that is sent nothing runs one row of zeros, so that every rank has the same graph and its collectives."""

    def __init__(self, axis: Axis, sizes: np.ndarray) -> None:
        """`sizes` is [ranks, experts]: the rows that each rank has for each expert."""
        self._axis = axis
        by_holder = sizes.reshape(axis.size, axis.size, -1)
        mine = by_holder[:, axis.rank]
        self._sent, self._received = by_holder[axis.rank].sum(1).tolist(), mine.sum(1).tolist()
        self.sizes: list[int] = mine.sum(0).tolist()
        """The rows of each of this rank's experts."""
        self._is_idle = not mine.any()
        self.sizes[0] += self._is_idle
        self._sorting: Any = None
        if mine.shape[1] > 1 and not self._is_idle:  # Rows arrive rank by rank, and are needed expert by expert.
            self._sorting = [_transposition(table) for table in (mine, mine.T)]

    def dispatch(self, rows: paddle.Tensor) -> paddle.Tensor:
        with unrounded():
            return _Move.apply(rows, (self._out, self._back))

    def collect(self, rows: paddle.Tensor) -> paddle.Tensor:
        with unrounded():
            return _Move.apply(rows, (self._back, self._out))

    def _out(self, rows: paddle.Tensor) -> paddle.Tensor:
        rows = self._all_to_all(rows, self._sent, self._received)
        if self._is_idle:
            return paddle.zeros([1, rows.shape[1]], rows.dtype)
        return take(rows, self._sorting[0]) if self._sorting else rows

    def _back(self, rows: paddle.Tensor) -> paddle.Tensor:
        if self._is_idle:
            rows = paddle.empty([0, rows.shape[1]], rows.dtype)
        return self._all_to_all(take(rows, self._sorting[1]) if self._sorting else rows, self._received, self._sent)

    def _all_to_all(self, rows: paddle.Tensor, sent: list[int], received: list[int]) -> paddle.Tensor:
        out = paddle.empty([sum(received), rows.shape[1]], rows.dtype)
        with span("dispatch"):
            dist.stream.alltoall_single(out, rows.contiguous(), received, sent, self._axis.group, use_calc_stream=True)
        return out


def _transposition(sizes: np.ndarray) -> paddle.Tensor:
    """For runs of rows that lie in the order of a table of their sizes, the index that lists them column by column."""
    starts, lengths = (np.cumsum(sizes) - sizes.ravel()).reshape(sizes.shape).T.ravel(), sizes.T.ravel()
    shifts = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
    return device.to_tensor(shifts + np.arange(len(shifts)), "int64")


class _Move(PyLayer):
    """Each direction is the other's gradient."""

    @staticmethod
    def forward(ctx: Any, rows: paddle.Tensor, ways: Any) -> paddle.Tensor:
        ctx.back = ways[1]
        return ways[0](rows)

    @staticmethod
    def backward(ctx: Any, gradient: paddle.Tensor) -> paddle.Tensor:
        return ctx.back(gradient)
