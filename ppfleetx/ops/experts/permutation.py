"""Copying each token to a row for each of its experts, sorted by expert, and adding their results up again.

Both directions only gather, so no sum depends on the order in which a GPU's atomic additions land.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import paddle
from paddle.autograd import PyLayer

from ppfleetx.ops.cpu.autograd import save, saved
from ppfleetx.ops.cpu.gather import dots, weighted_sums
from ppfleetx.ops.cpu.memory import FLOAT32, takes
from ppfleetx.ops.paddle_amp import unrounded
from ppfleetx.ops.precision import cast, on_cpu, widened


class Permutation(NamedTuple):
    choices: paddle.Tensor
    """For each row, its index into the flattened [tokens, k] choices."""
    rows: paddle.Tensor
    """The inverse, as [k, tokens]."""
    borders: paddle.Tensor
    """Where each expert's rows begin, and where the last end."""

    @staticmethod
    def of(chosen: paddle.Tensor, experts: int) -> Permutation:
        """`chosen` is [tokens, k]. Nothing is downloaded."""
        flat = cast(chosen, paddle.int64).flatten()
        places = paddle.arange(flat.shape[0], dtype="int64")
        # Keys that all differ, so that the order is the same whether or not the device's sort is stable.
        choices = paddle.argsort(flat * flat.shape[0] + places)
        borders = paddle.searchsorted(paddle.gather(flat, choices), paddle.arange(experts + 1, dtype="int64"))
        rows = paddle.scatter(places, choices, places).reshape(chosen.shape).transpose([1, 0]).contiguous()
        return Permutation(choices, rows, borders)

    @property
    def tokens(self) -> paddle.Tensor:
        return self.choices // self.rows.shape[0]


def take(x: paddle.Tensor, index: paddle.Tensor) -> paddle.Tensor:
    """Rows of `x`, outside autograd."""
    if x.ndim == 2 and takes(x):
        return weighted_sums(x, index.unsqueeze(1), None, x.dtype)
    if x.dtype == paddle.float16 and on_cpu(x):
        return paddle.gather(widened(x), index).cast(x.dtype)
    return paddle.gather(x, index)


def spread(x: paddle.Tensor, permutation: Permutation) -> paddle.Tensor:
    """[tokens, width] to [tokens * k, width]."""
    with unrounded():
        return _Spread.apply(x, {"permutation": permutation})


def combine(rows: paddle.Tensor, gates: paddle.Tensor, permutation: Permutation) -> paddle.Tensor:
    """Each token's rows, weighted by its [tokens, k] gates and summed in float32."""
    with unrounded():
        return _Combine.apply(rows, gates, {"permutation": permutation})


class _Spread(PyLayer):
    @staticmethod
    def forward(ctx: Any, x: paddle.Tensor, aside: dict[str, Permutation]) -> paddle.Tensor:
        ctx.rows = aside["permutation"].rows
        return take(x, aside["permutation"].tokens)

    @staticmethod
    def backward(ctx: Any, gradient: paddle.Tensor) -> paddle.Tensor:
        if takes(gradient):
            return weighted_sums(gradient, ctx.rows.transpose([1, 0]), None, gradient.dtype)
        return cast(paddle.add_n([widened(take(gradient, rows)) for rows in ctx.rows.unbind()]), gradient.dtype)


class _Combine(PyLayer):
    @staticmethod
    def forward(ctx: Any, rows: Any, gates: Any, aside: dict[str, Permutation]) -> paddle.Tensor:
        ctx.permutation, ctx.wanted = aside["permutation"], (not rows.stop_gradient, not gates.stop_gradient)
        save(ctx, rows, gates)
        if takes(rows, gates):
            return weighted_sums(rows, ctx.permutation.rows.transpose([1, 0]), gates, FLOAT32)
        pairs = zip(ctx.permutation.rows.unbind(), gates.transpose([1, 0]).contiguous().unbind(), strict=True)
        return paddle.add_n([widened(take(rows, mine)) * gate.unsqueeze(1) for mine, gate in pairs])

    @staticmethod
    def backward(ctx: Any, gradient: paddle.Tensor) -> tuple[paddle.Tensor | None, ...]:
        (rows, gates), permutation = saved(ctx), ctx.permutation
        of_rows = of_gates = None
        tokens, native = permutation.tokens, takes(rows, gates, gradient)
        spread = gradient if native else take(gradient, tokens)
        if ctx.wanted[0]:
            scales = take(gates.flatten(), permutation.choices).unsqueeze(1)
            if native:
                of_rows = weighted_sums(gradient, tokens.unsqueeze(1), scales, rows.dtype)
            else:
                of_rows = cast(spread * scales, rows.dtype)
        if ctx.wanted[1]:
            products = dots(rows, gradient, tokens) if native else paddle.dot(spread, widened(rows))
            of_gates = take(products, permutation.rows.transpose([1, 0]).flatten()).reshape(gates.shape)
        return of_rows, of_gates
