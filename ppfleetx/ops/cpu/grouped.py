"""Grouped matmuls: each run of rows meets its own matrix of a stack, in place in one input and one result."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import paddle
from paddle.autograd import PyLayer

from ppfleetx.ops.cpu import autograd
from ppfleetx.ops.cpu.autograd import Sink, needs_gradient, save, saved
from ppfleetx.ops.cpu.linear import _MOST_THIN_ROWS, ACTIVATION_CODES, Form, _activated, _kept_cast
from ppfleetx.ops.cpu.memory import ABSENT, BFLOAT16, array, convert, dense, empty
from ppfleetx.ops.native.library import Array, kernels


class _Rows:
    """Addresses along a tensor's first axis. Whoever builds it keeps the tensor alive."""

    def __init__(self, tensor: paddle.Tensor | None) -> None:
        self._first = array(tensor)
        self._stride = 0 if tensor is None else tensor.element_size() * _row_size(tensor.shape)

    def __getitem__(self, row: int) -> Array:
        return Array(self._first.data + row * self._stride, self._first.bfloat16) if self._stride else ABSENT


def _row_size(shape: list[int]) -> int:
    return shape[1] if len(shape) == 2 else shape[1] * shape[2]


def _forward(
    x: Any, weight: Any, bias: Any, groups: Sequence[range], form: Form, differentiable: bool
) -> tuple[Any, Any, Any]:
    """As `linear.forward`."""
    x, weight, bias = convert(x, form.operands), dense(weight), dense(bias)
    if form.operands == BFLOAT16:
        weight = convert(weight, BFLOAT16) if differentiable else _kept_cast(weight)
    (_, k, n), code = weight.shape, ACTIVATION_CODES[form.activation]
    out = empty([x.shape[0], n], form.result)
    before = empty(out.shape, form.operands) if differentiable and code else None
    is_finished = not code and bias is None and form.result != BFLOAT16
    scratch = None if is_finished else empty([max(map(len, groups)), n])
    inputs, matrices, biases, befores, outs, sums = map(_Rows, (x, weight, bias, before, out, scratch))
    library = kernels()
    for index, rows in enumerate(groups):
        m, at, shift = len(rows), rows.start, biases[index].data
        if m > _MOST_THIN_ROWS:
            target = outs[at].data if is_finished else sums[0].data
            library.multiply(m, n, k, inputs[at], k, False, matrices[index], n, False, target, n, False)
            if not is_finished:
                library.finish_linear(m, n, target, shift, code, befores[at], outs[at])
        elif m:
            library.thin_linear(m, n, k, inputs[at], matrices[index], False, shift, code, befores[at], outs[at])
    return out, x, before


class _Grouped(PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Any, weight: Any, bias: Any, form: Form, aside: dict[str, Any]) -> paddle.Tensor:
        out, operand, before = _forward(x, weight, bias, aside["groups"], form, differentiable=True)
        ctx.form, ctx.groups, ctx.dtype, ctx.remake, aside["before"] = form, aside["groups"], x.dtype, None, before
        if recipe := aside["recipe"]:
            ctx.remake, operand = recipe.make, recipe.source
        ctx.wanted = [tensor is not None and not tensor.stop_gradient for tensor in (x, weight, bias)]
        save(ctx, operand if ctx.wanted[1] else None, weight, bias, before)
        return out

    @staticmethod
    def backward(ctx: Any, incoming: paddle.Tensor) -> tuple[paddle.Tensor | None, ...]:
        x, weight, bias, before = saved(ctx)
        form, incoming, (_, k, n) = ctx.form, dense(incoming), weight.shape
        sinks = weight_sink, bias_sink = Sink(weight, ctx.wanted[1]), Sink(bias, ctx.wanted[2])
        if not all(ctx.groups):  # An expert without tokens has a gradient of zeros.
            for sink in sinks:
                if sink.tensor is not None and not sink.accumulate:
                    sink.tensor.zero_()
        rewritten = before is not None or incoming.dtype != form.operands
        gradient = empty(incoming.shape, form.operands) if rewritten else incoming
        x = None if x is None else convert(x if ctx.remake is None else ctx.remake(x), form.operands)
        operand, x_gradient = None, None
        if ctx.wanted[0]:
            operand, x_gradient = convert(weight, form.operands), empty([incoming.shape[0], k])
        incomings, gradients, befores, inputs, matrices = map(_Rows, (incoming, gradient, before, x, operand))
        of_x, of_weight, of_bias = map(_Rows, (x_gradient, weight_sink.tensor, bias_sink.tensor))
        library, code = kernels(), ACTIVATION_CODES[form.activation]
        for index, rows in enumerate(ctx.groups):
            if not rows:
                continue
            m, at = len(rows), rows.start
            if rewritten or bias_sink.tensor is not None:
                to = gradients[at] if rewritten else ABSENT
                arguments = incomings[at], befores[at], code, to, of_bias[index].data, bias_sink.accumulate
                library.unfinish_linear(m, n, *arguments)
            if x is not None:
                target = of_weight[index].data, n, weight_sink.accumulate
                library.multiply(k, n, m, inputs[at], k, True, gradients[at], n, False, *target)
            if x_gradient is not None:
                library.multiply(m, k, n, gradients[at], n, False, matrices[index], n, True, of_x[at].data, k, False)
        x_gradient = None if x_gradient is None else convert(x_gradient, ctx.dtype)
        return (x_gradient, weight_sink.result(), bias_sink.result())[: 2 if bias is None else 3]


def grouped_linear(x: Any, weight: Any, bias: Any, groups: Sequence[range], form: Form) -> paddle.Tensor:
    """`groups` cover the rows of `x`, with a range for each matrix."""
    if not needs_gradient(x, weight, bias):
        return _forward(x, weight, bias, groups, form, differentiable=False)[0]
    aside: dict[str, Any] = {"recipe": autograd.recipe_of(x), "groups": groups}
    out = _Grouped.apply(x, weight, bias, form, aside)
    before = aside.pop("before")
    aside.clear()
    return out if before is None else autograd.attach(out, functools.partial(_activated, form.activation), before)
