"""Linear layers: matmuls with their bias, activation and casts."""

from __future__ import annotations

import functools
import weakref
from typing import Any, NamedTuple

import paddle
from paddle.autograd import PyLayer

from ppfleetx.ops import precision, reference
from ppfleetx.ops.cpu import autograd
from ppfleetx.ops.cpu.autograd import Sink, needs_gradient, save, saved
from ppfleetx.ops.cpu.memory import ABSENT, BFLOAT16, FLOAT32, array, convert, dense, empty, pointer, size
from ppfleetx.ops.native.library import kernels

ACTIVATION_CODES = {name: code for code, name in enumerate(reference.ACTIVATIONS)}
_MOST_THIN_ROWS = 48


class Form(NamedTuple):
    activation: str | None
    transposed: bool
    """Whether the weight is stored as [out, in]."""
    operands: paddle.dtype
    result: paddle.dtype


def _kept_cast(weight: paddle.Tensor) -> paddle.Tensor:
    """A weight in bfloat16, kept between calls: reading the weights is nearly all that decoding costs.

    Training casts at each use instead. That reads no more than refreshing a kept copy after each update would.
    """
    if weight.dtype == BFLOAT16 or not precision.is_whole_parameter(weight):
        return convert(weight, BFLOAT16)
    source = pointer(weight), weight.inplace_version, weight.shape
    key = id(weight)
    kept = precision.kept_casts.get(key)
    stale = kept is None or kept[0] != source
    cast = empty(weight.shape, BFLOAT16) if kept is None or stale else kept[1]
    kernels().refresh_cast(size(weight), source[0], pointer(cast, BFLOAT16), stale)
    if stale:
        precision.kept_casts[key] = source, cast, weakref.ref(weight, lambda _: precision.kept_casts.pop(key, None))
    return cast


def forward(x: Any, weight: Any, bias: Any, form: Form, differentiable: bool = False) -> tuple[Any, Any, Any]:
    """The result; and for a backward pass, the input as it was multiplied and what went into the activation."""
    x, weight, bias = dense(x), dense(weight), dense(bias)
    *leading, k = x.shape
    m, n = size(x) // k, weight.shape[not form.transposed]
    shape, code = [*leading, n], ACTIVATION_CODES[form.activation]
    before = empty(shape, form.operands) if differentiable and code else None
    out, kernel = empty(shape, form.result), kernels().linear
    if m <= _MOST_THIN_ROWS:
        kernel = kernels().thin_linear
        # It takes its precision from the weight.
        is_kept = form.operands == BFLOAT16 and not differentiable
        weight = _kept_cast(weight) if is_kept else convert(weight, form.operands)
    else:
        x = convert(x, form.operands)
    kernel(m, n, k, array(x), array(weight), form.transposed, pointer(bias), code, array(before), array(out))
    return out, x, before


def input_gradient(
    gradient: paddle.Tensor, weight: paddle.Tensor, form: Form, dtype: paddle.dtype = FLOAT32
) -> paddle.Tensor:
    gradient, weight = convert(gradient, form.operands), dense(weight)
    *leading, n = gradient.shape
    m, k = size(gradient) // n, weight.shape[form.transposed]
    out = empty([*leading, k], dtype)
    kernels().linear(m, k, n, array(gradient), array(weight), not form.transposed, None, 0, ABSENT, array(out))
    return out


def weight_gradient(gradient: paddle.Tensor, x: paddle.Tensor, form: Form, out: Any, accumulate: bool) -> None:
    gradient, x = convert(gradient, form.operands), convert(x, form.operands)
    left, right = (gradient, x) if form.transposed else (x, gradient)
    m, n = out.shape
    kernels().multiply(m, n, size(left) // m, array(left), m, True, array(right), n, False, pointer(out), n, accumulate)


def _activated(activation: str | None, before: paddle.Tensor) -> paddle.Tensor:
    out = empty(before.shape, before.dtype)
    kernels().activate_all(size(before), array(before), ACTIVATION_CODES[activation], array(out))
    return out


class _Linear(PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Any, weight: Any, bias: Any, form: Form, aside: dict[str, Any]) -> paddle.Tensor:
        """`aside` brings the input's recipe past autograd, and takes back what went into the activation."""
        out, operand, before = forward(x, weight, bias, form, differentiable=True)
        ctx.form, ctx.dtype, ctx.remake, aside["before"] = form, x.dtype, None, before
        if recipe := aside["recipe"]:
            ctx.remake, operand = recipe.make, recipe.source
        ctx.wanted = [tensor is not None and not tensor.stop_gradient for tensor in (x, weight, bias)]
        save(ctx, operand if ctx.wanted[1] else None, weight, bias, before)
        return out

    @staticmethod
    def backward(ctx: Any, incoming: paddle.Tensor) -> tuple[paddle.Tensor | None, ...]:
        x, weight, bias, before = saved(ctx)
        form, incoming = ctx.form, dense(incoming)
        weight_sink, bias_sink = Sink(weight, ctx.wanted[1]), Sink(bias, ctx.wanted[2])
        rewritten = before is not None or incoming.dtype != form.operands
        gradient = empty(incoming.shape, form.operands) if rewritten else incoming
        if rewritten or bias_sink.tensor is not None:
            width = incoming.shape[-1]
            kernels().unfinish_linear(
                size(incoming) // width,
                width,
                array(incoming),
                array(before),
                ACTIVATION_CODES[form.activation],
                array(gradient if rewritten else None),
                pointer(bias_sink.tensor),
                bias_sink.accumulate,
            )
        if weight_sink.tensor is not None:
            x = x if ctx.remake is None else ctx.remake(x)
            weight_gradient(gradient, x, form, weight_sink.tensor, weight_sink.accumulate)
            del x
        x_gradient = input_gradient(gradient, weight, form, ctx.dtype) if ctx.wanted[0] else None
        return (x_gradient, weight_sink.result(), bias_sink.result())[: 2 if bias is None else 3]


def linear(x: paddle.Tensor, weight: paddle.Tensor, bias: paddle.Tensor | None, form: Form) -> paddle.Tensor:
    if not needs_gradient(x, weight, bias):
        return forward(x, weight, bias, form)[0]
    aside: dict[str, Any] = {"recipe": autograd.recipe_of(x)}
    out = _Linear.apply(x, weight, bias, form, aside)
    before = aside.pop("before")
    aside.clear()
    return out if before is None else autograd.attach(out, functools.partial(_activated, form.activation), before)


class _ThroughInput(PyLayer):
    """The product, as a function of its input alone."""

    @staticmethod
    def forward(ctx: Any, x: paddle.Tensor, hidden: dict[str, Any], form: Form) -> paddle.Tensor:
        ctx.weight, ctx.form = hidden["weight"], form
        save(ctx, ctx.weight)
        return forward(x, ctx.weight, None, form, differentiable=True)[0]

    @staticmethod
    def backward(ctx: Any, gradient: paddle.Tensor) -> paddle.Tensor:
        saved(ctx, first_order_only=False)
        if paddle.is_grad_enabled():
            return reference.matmul(gradient, ctx.weight, transpose_y=not ctx.form.transposed)
        return input_gradient(gradient, ctx.weight, ctx.form)


class _ThroughWeight(PyLayer):
    """Zeros that carry the product's dependence on its weight."""

    @staticmethod
    def forward(ctx: Any, weight: paddle.Tensor, hidden: dict[str, Any], form: Form) -> paddle.Tensor:
        x = hidden["x"]
        ctx.x, ctx.shape, ctx.form = x, weight.shape, form
        save(ctx, x)
        return paddle.zeros([*x.shape[:-1], weight.shape[not form.transposed]])

    @staticmethod
    def backward(ctx: Any, gradient: paddle.Tensor) -> paddle.Tensor:
        (x,) = saved(ctx, first_order_only=False)
        if paddle.is_grad_enabled():
            left, right = (
                tensor.flatten(0, -2) for tensor in ((gradient, ctx.x) if ctx.form.transposed else (ctx.x, gradient))
            )
            return reference.matmul(left, right, transpose_x=True)
        out = empty(ctx.shape)
        weight_gradient(gradient, x, ctx.form, out, False)
        return out


def general_product(x: paddle.Tensor, weight: paddle.Tensor, form: Form) -> paddle.Tensor:
    """A float32 product for code that is not ours, and so may use `paddle.grad` or second derivatives.

    `paddle.grad` fails on a `PyLayer` with two differentiable inputs if it wants only one, so each has its own.
    """
    if not needs_gradient(x, weight):
        return forward(x, weight, None, form)[0]
    out = _ThroughInput.apply(x, {"weight": weight}, form)
    return out if weight.stop_gradient else out + _ThroughWeight.apply(weight, {"x": x}, form)
