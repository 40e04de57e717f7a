"""Grouped matmuls: each run of rows meets its own matrix of a stack, in place in one input and one result."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle.autograd import PyLayer

from ppfleetx.ops.cpu import autograd
from ppfleetx.ops.cpu.autograd import Sink, needs_gradient, save, saved
from ppfleetx.ops.cpu.linear import _MOST_THIN_ROWS, ACTIVATION_CODES, Form, _activated, _kept_cast
from ppfleetx.ops.cpu.memory import ABSENT, BFLOAT16, array, array_from, convert, dense, empty, pointer
from ppfleetx.ops.native.library import kernels


def _forward(
    x: Any, weight: Any, bias: Any, offsets: np.ndarray, form: Form, differentiable: bool
) -> tuple[Any, Any, Any]:
    """As `linear.forward`."""
    x, weight, bias = convert(x, form.operands), dense(weight), dense(bias)
    if form.operands == BFLOAT16 and np.diff(offsets).min() <= _MOST_THIN_ROWS:  # The thin kernel rounds no weight.
        weight = convert(weight, BFLOAT16) if differentiable else _kept_cast(weight)
    (count, k, n), code = weight.shape, ACTIVATION_CODES[form.activation]
    out = empty([x.shape[0], n], form.result)
    before = empty(out.shape, form.operands) if differentiable and code else None
    arrays = array(x), array(weight), False, pointer(bias), code, array(before), array(out)
    kernels().grouped_linear(count, offsets.ctypes.data, _MOST_THIN_ROWS, n, k, *arrays)
    return out, x, before


def _unfinished(incoming: Any, before: Any, offsets: np.ndarray, form: Form, bias_sink: Sink) -> paddle.Tensor:
    """The gradient of the matmul's result. Each group's sum of it goes to its bias."""
    rewritten = before is not None or incoming.dtype != form.operands
    gradient = empty(incoming.shape, form.operands) if rewritten else None
    (rows, n), code, of_bias = incoming.shape, ACTIVATION_CODES[form.activation], bias_sink.tensor
    if rewritten or of_bias is not None:
        for index, (at, end) in enumerate([(0, rows)] if of_bias is None else itertools.pairwise(offsets.tolist())):
            source, input_, target = (array_from(one, at * n) for one in (incoming, before, gradient))
            sums = array_from(of_bias, index * n).data, bias_sink.accumulate
            kernels().unfinish_linear(end - at, n, source, input_, code, target, *sums)
    return incoming if gradient is None else gradient


class _Grouped(PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Any, weight: Any, bias: Any, form: Form, aside: dict[str, Any]) -> paddle.Tensor:
        out, operand, before = _forward(x, weight, bias, aside["offsets"], form, differentiable=True)
        ctx.form, ctx.offsets, ctx.dtype, ctx.remake, aside["before"] = form, aside["offsets"], x.dtype, None, before
        if recipe := aside["recipe"]:
            ctx.remake, operand = recipe.make, recipe.source
        ctx.wanted = [tensor is not None and not tensor.stop_gradient for tensor in (x, weight, bias)]
        save(ctx, operand if ctx.wanted[1] else None, weight, bias, before)
        return out

    @staticmethod
    def backward(ctx: Any, incoming: paddle.Tensor) -> tuple[paddle.Tensor | None, ...]:
        x, weight, bias, before = saved(ctx)
        form, (count, k, n), offsets, x_gradient = ctx.form, weight.shape, ctx.offsets.ctypes.data, None
        weight_sink, bias_sink = Sink(weight, ctx.wanted[1]), Sink(bias, ctx.wanted[2])
        gradient = _unfinished(dense(incoming), before, ctx.offsets, form, bias_sink)
        if x is not None:
            x = convert(x if ctx.remake is None else ctx.remake(x), form.operands)
            target = pointer(weight_sink.tensor), weight_sink.accumulate
            kernels().grouped_weight_gradient(count, offsets, n, k, array(x), array(gradient), *target)
        if ctx.wanted[0]:
            matrices, x_gradient = dense(weight), empty([gradient.shape[0], k], ctx.dtype)
            arrays = array(gradient), array(matrices), True, None, 0, ABSENT, array(x_gradient)
            kernels().grouped_linear(count, offsets, 0, k, n, *arrays)
        return (x_gradient, weight_sink.result(), bias_sink.result())[: 2 if bias is None else 3]


def grouped_linear(x: Any, weight: Any, bias: Any, sizes: Sequence[int], form: Form) -> paddle.Tensor:
    """`sizes` add up to the rows of `x`, with one for each matrix."""
    offsets = np.cumsum([0, *sizes], dtype=np.int64)
    if not needs_gradient(x, weight, bias):
        return _forward(x, weight, bias, offsets, form, differentiable=False)[0]
    aside: dict[str, Any] = {"recipe": autograd.recipe_of(x), "offsets": offsets}
    out = _Grouped.apply(x, weight, bias, form, aside)
    before = aside.pop("before")
    aside.clear()
    return out if before is None else autograd.attach(out, functools.partial(_activated, form.activation), before)
