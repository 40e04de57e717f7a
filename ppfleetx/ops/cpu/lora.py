"""A frozen linear layer with its low-rank corrections, each added where its columns lie."""

from __future__ import annotations

from typing import Any, NamedTuple

import paddle
from paddle.autograd import PyLayer

from ppfleetx.ops.cpu import autograd, linear
from ppfleetx.ops.cpu.autograd import Sink, needs_gradient, save, saved
from ppfleetx.ops.cpu.memory import ABSENT, FLOAT32, array, array_from, convert, dense, draw_seed, empty, pointer, size
from ppfleetx.ops.cpu.rows import drop
from ppfleetx.ops.native.library import kernels


class Form(NamedTuple):
    operands: paddle.dtype
    scale: float
    dropout: float
    starts: tuple[int, ...]
    """Each correction's first column."""
    seeds: tuple[int, ...]

    @property
    def plain(self) -> linear.Form:
        return linear.Form(None, False, self.operands, FLOAT32)

    def dropped(self, x: paddle.Tensor, index: int) -> paddle.Tensor:
        return drop(x, self.dropout, self.seeds[index]) if self.dropout else x

    def scaled(self, x: paddle.Tensor) -> paddle.Tensor:
        out = empty(x.shape, self.operands)
        kernels().scale_add(size(x), self.scale, array(x), ABSENT, array(out))
        return out


def _forward(x: Any, weight: Any, bias: Any, factors: Any, form: Form, differentiable: bool) -> tuple[Any, list[Any]]:
    """The float32 result, and each correction's scaled values between its two factors."""
    x = dense(x)
    out, operand, _ = linear.forward(x, weight, bias, form.plain, differentiable)
    middles = []
    for index, start in enumerate(form.starts):
        down, up = factors[2 * index], dense(factors[2 * index + 1])
        kept = form.dropped(x, index) if form.dropout else operand
        middles.append(form.scaled(linear.forward(kept, down, None, form.plain, differentiable)[0]))
        (rank, width), target, stride = up.shape, array_from(out, start), out.shape[-1]
        operands = array(middles[-1]), rank, False, array(up), width, False
        kernels().multiply(size(out) // stride, width, rank, *operands, target.data, stride, True)
    return out, middles


class _Corrected(PyLayer):
    @staticmethod
    def forward(ctx: Any, form: Form, aside: dict[str, Any], x: paddle.Tensor, *factors: Any) -> paddle.Tensor:
        """`aside` brings the frozen weights and the input's recipe past autograd."""
        out, middles = _forward(x, aside["weight"], aside["bias"], factors, form, True)
        ctx.form, ctx.dtype, ctx.wanted = form, x.dtype, [not one.stop_gradient for one in (x, *factors)]
        ctx.remake, x = (recipe.make, recipe.source) if (recipe := aside["recipe"]) else (None, x)
        save(ctx, x, aside["weight"], *factors, *middles)
        return out

    @staticmethod
    def backward(ctx: Any, incoming: paddle.Tensor) -> tuple[paddle.Tensor | None, ...]:
        form, library = ctx.form, kernels()
        x, weight, *rest = saved(ctx)
        x, gradient = dense(x if ctx.remake is None else ctx.remake(x)), convert(incoming, form.operands)
        rows, inputs = size(x) // x.shape[-1], x.shape[-1]
        of_x = linear.input_gradient(gradient, weight, form.plain) if ctx.wanted[0] else None
        results = []
        for index, (start, middle) in enumerate(zip(form.starts, rest[-len(form.starts) :], strict=True)):
            down, up = (dense(factor) for factor in rest[2 * index : 2 * index + 2])
            (rank, width), part = up.shape, (array_from(gradient, start), gradient.shape[-1])
            of_middle = empty(middle.shape)
            library.multiply(rows, rank, width, *part, False, array(up), width, True, pointer(of_middle), rank, False)
            of_middle = form.scaled(of_middle)
            if (sink := Sink(rest[2 * index], ctx.wanted[1 + 2 * index])).tensor is not None:
                linear.weight_gradient(of_middle, form.dropped(x, index), form.plain, sink.tensor, sink.accumulate)
            results.append(sink.result())
            if (sink := Sink(rest[2 * index + 1], ctx.wanted[2 + 2 * index])).tensor is not None:
                operands = array(middle), rank, True, *part, False
                library.multiply(rank, width, rows, *operands, pointer(sink.tensor), width, sink.accumulate)
            results.append(sink.result())
            if of_x is not None and form.dropout:
                kept = form.dropped(linear.input_gradient(of_middle, down, form.plain), index)
                library.scale_add(size(of_x), 1, array(kept), array(of_x), array(of_x))
            elif of_x is not None:
                operands = array(of_middle), rank, False, array(down), rank, True
                library.multiply(rows, inputs, rank, *operands, pointer(of_x), inputs, True)
        return None if of_x is None else convert(of_x, ctx.dtype), *results


def corrected_linear(
    x: paddle.Tensor,
    weight: paddle.Tensor,
    bias: paddle.Tensor | None,
    corrections: list[tuple[paddle.Tensor, paddle.Tensor, int]],
    operands: paddle.dtype,
    scale: float,
    dropout: float,
) -> paddle.Tensor:
    """`x @ weight + bias`, plus `dropout(x) @ down @ up * scale` from column `start` for each (down, up, start)."""
    for down, up, start in corrections:
        fits = down.shape == [x.shape[-1], up.shape[0]] and 0 <= start <= weight.shape[1] - up.shape[1]
        if not fits or weight.shape[0] != x.shape[-1]:
            given = f"input {x.shape}, weight {weight.shape}, and factors {down.shape} and {up.shape}"
            raise ValueError(f"the shapes of an adapted layer do not fit: {given}")
    seeds = tuple(draw_seed() for _ in corrections if dropout)
    form = Form(operands, scale, dropout, tuple(start for *_, start in corrections), seeds)
    factors = [factor for down, up, _ in corrections for factor in (down, up)]
    if not needs_gradient(x, *factors):
        return _forward(x, weight, bias, factors, form, False)[0]
    aside = {"weight": weight, "bias": bias, "recipe": autograd.recipe_of(x)}
    out = _Corrected.apply(form, aside, x, *factors)
    aside.clear()
    return out
