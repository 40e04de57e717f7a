"""A linear layer with a matrix for each run of rows."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import paddle
from paddle.autograd import PyLayer

from ppfleetx.ops import paddle_amp, reference
from ppfleetx.ops.cpu import grouped as cpu_grouped
from ppfleetx.ops.cpu.autograd import save, saved
from ppfleetx.ops.cpu.linear import Form
from ppfleetx.ops.cpu.memory import takes
from ppfleetx.ops.paddle_amp import unrounded
from ppfleetx.ops.precision import cast, gradient_slot, on_cpu, rounded, state, widened


def grouped_linear(
    x: paddle.Tensor,
    weight: paddle.Tensor,
    bias: paddle.Tensor | None,
    sizes: Sequence[int],
    activation: str | None = None,
) -> paddle.Tensor:
    """The first `sizes[0]` rows of `x` go through `weight[0]`, [in, out], and `bias[0]`; and so on. A size may be 0."""
    count, inputs, outputs = weight.shape
    fits = x.shape == [sum(sizes), inputs] and len(sizes) == count and min(sizes) >= 0 and any(sizes)
    if not fits or (bias is not None and bias.shape != [count, outputs]):
        raise ValueError(f"groups of {list(sizes)} rows do not fit input {x.shape} and weight {weight.shape}")
    policy = state.policy
    if takes(x, weight, bias) and policy.product != paddle.float16:
        weight = weight if weight.dtype == policy.product else widened(weight)
        form = Form(activation, False, policy.product, policy.activation)
        return cpu_grouped.grouped_linear(x, weight, bias, sizes, form)
    groups = [range(*ends) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))]
    dtype = paddle_amp.matmul_dtype(x)
    with unrounded():
        y = _Grouped.apply(x, weight, bias, {"groups": groups, "dtype": dtype})
    return reference.ACTIVATIONS[activation](y)


def _operand(x: paddle.Tensor, dtype: paddle.dtype) -> paddle.Tensor:
    return rounded(x, dtype) if on_cpu(x) else cast(x, dtype)


class _Grouped(PyLayer):
    """Paddle's matmul for each group. Under autograd each slice would get a gradient as large as the whole stack."""

    @staticmethod
    def forward(ctx: Any, x: Any, weight: Any, bias: Any, aside: dict[str, Any]) -> paddle.Tensor:
        ctx.used = [(index, slice(rows.start, rows.stop)) for index, rows in enumerate(aside["groups"]) if rows]
        ctx.dtype, ctx.x_dtype = aside["dtype"], x.dtype
        ctx.wanted = [tensor is not None and not tensor.stop_gradient for tensor in (x, weight, bias)]
        x, parts = _operand(x, ctx.dtype), []
        for index, rows in ctx.used:
            y = reference.matmul(x[rows], _operand(weight[index], ctx.dtype))
            parts.append(y if bias is None else y + cast(bias[index], y.dtype))
        save(ctx, x if ctx.wanted[1] else None, weight, bias)
        return _operand(paddle.concat(parts), ctx.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: paddle.Tensor) -> tuple[paddle.Tensor | None, ...]:
        x, weight, bias = saved(ctx)
        x_gradient = weight_gradient = bias_gradient = slot = None
        with unrounded():
            gradient = _operand(gradient.contiguous(), ctx.dtype)
            if ctx.wanted[0]:
                parts = [
                    reference.matmul(gradient[rows], _operand(weight[index], ctx.dtype), transpose_y=True)
                    for index, rows in ctx.used
                ]
                x_gradient = cast(paddle.concat(parts), ctx.x_dtype)
            if ctx.wanted[1]:
                slot, wide = gradient_slot(weight), paddle.float64 if ctx.dtype == paddle.float64 else paddle.float32
                weight_gradient, accumulate = slot or (paddle.empty(weight.shape, wide), False)
                if not accumulate:
                    weight_gradient.zero_()
                for index, rows in ctx.used:
                    weight_gradient[index].add_(cast(reference.matmul(x[rows], gradient[rows], transpose_x=True), wide))
            if ctx.wanted[2]:
                bias_gradient = paddle.zeros(bias.shape, bias.dtype)
                for index, rows in ctx.used:
                    bias_gradient[index] = widened(gradient[rows]).sum(0)
        return (x_gradient, None if slot else weight_gradient, bias_gradient)[: 2 if bias is None else 3]
