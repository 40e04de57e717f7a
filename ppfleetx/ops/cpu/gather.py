"""Copying rows by an index that the host knows, and adding copies up again. Each is the other's gradient."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import paddle
from paddle.autograd import PyLayer

from ppfleetx.ops.cpu.autograd import needs_gradient, require_first_order
from ppfleetx.ops.cpu.memory import array, dense, empty, indices, pointer, size
from ppfleetx.ops.native.library import kernels


class Gather:
    """Takes [..., width] of `count` rows to [*index.shape, width]. An index of -1 gives zeros."""

    def __init__(self, index: np.ndarray, count: int) -> None:
        if index.max() >= count:
            raise ValueError(f"there is no row {index.max()} among {count}")
        self._shape, self._count, taken = list(index.shape), count, index.ravel() >= 0
        sources = index.ravel()[taken].astype(np.int64)
        order = np.argsort(sources, kind="stable")
        self._copies = _offsets(taken), sources
        self._sums = _offsets(np.bincount(sources, minlength=count)), np.flatnonzero(taken)[order]

    def __call__(self, x: paddle.Tensor) -> paddle.Tensor:
        return _Gathered.apply(x, self) if needs_gradient(x) else self.copied(x)

    def copied(self, x: paddle.Tensor) -> paddle.Tensor:
        return _sum_rows(x, self._count, *self._copies, self._shape)

    def summed(self, copies: paddle.Tensor, shape: list[int]) -> paddle.Tensor:
        return _sum_rows(copies, math.prod(self._shape), *self._sums, shape)


def weighted_sums(
    x: paddle.Tensor, index: paddle.Tensor, weights: paddle.Tensor | None, dtype: paddle.dtype
) -> paddle.Tensor:
    """The sum over j of `weights[i, j] * x[index[i, j]]`, outside autograd. The index must be in range."""
    x, index, weights, (rows, each) = dense(x), dense(index), dense(weights), index.shape
    out, offsets = empty([rows, x.shape[1]], dtype), np.arange(rows + 1, dtype=np.int64) * each
    kernels().sum_rows(rows, x.shape[1], offsets.ctypes.data, indices(index), pointer(weights), array(x), array(out))
    return out


def dots(a: paddle.Tensor, b: paddle.Tensor, index: paddle.Tensor) -> paddle.Tensor:
    """The dot product of each `a[i]` and `b[index[i]]`, likewise."""
    a, b, index, out = dense(a), dense(b), dense(index), empty([a.shape[0]])
    kernels().dot_rows(*a.shape, array(a), indices(index), array(b), pointer(out))
    return out


def _offsets(counts: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def _sum_rows(x: paddle.Tensor, rows: int, offsets: np.ndarray, sources: np.ndarray, shape: list[int]) -> paddle.Tensor:
    x, width = dense(x), x.shape[-1]
    if size(x) != rows * width:
        raise ValueError(f"a tensor of shape {x.shape} does not have {rows} rows")
    out = empty([*shape, width], x.dtype)
    kernels().sum_rows(len(offsets) - 1, width, offsets.ctypes.data, sources.ctypes.data, None, array(x), array(out))
    return out


class _Gathered(PyLayer):
    @staticmethod
    def forward(ctx: Any, x: paddle.Tensor, gather: Gather) -> paddle.Tensor:
        ctx.gather, ctx.shape = gather, x.shape[:-1]
        return gather.copied(x)

    @staticmethod
    def backward(ctx: Any, gradient: paddle.Tensor) -> paddle.Tensor:
        require_first_order()
        return ctx.gather.summed(gradient, ctx.shape)
