"""A column layer's matmul on an accelerator: its input's gradient is reduced while its weight's is computed.

Fleet's `mp_async_allreduce` fails on a frozen weight, as under LoRA, and can send float32 under mixed precision.
"""

from __future__ import annotations

from typing import Any

import paddle
import paddle.distributed as dist
from paddle.autograd import PyLayer

from ppfleetx import ops
from ppfleetx.distributed import topology
from ppfleetx.distributed.tensor_parallel import sequence
from ppfleetx.ops import gpu, paddle_amp, reference
from ppfleetx.ops.cpu.autograd import save, saved
from ppfleetx.ops.precision import cast


def column_linear(
    x: paddle.Tensor, weight: paddle.Tensor, bias: paddle.Tensor | None, in_sequence: bool
) -> paddle.Tensor:
    """`x` is unsharded or, `in_sequence`, this rank's part of the sequence."""
    x, weight = gpu.operands(x, weight)
    return _ColumnMatmul.apply(cast(x, paddle_amp.matmul_dtype(x)), weight, bias, in_sequence)


class _ColumnMatmul(PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Any, weight: Any, bias: Any, in_sequence: bool) -> paddle.Tensor:
        ctx.wanted = [tensor is not None and not tensor.stop_gradient for tensor in (x, weight, bias)]
        ctx.in_sequence, ctx.dtype, ctx.bias_dtype = in_sequence, x.dtype, None if bias is None else bias.dtype
        if in_sequence:
            x = sequence.gather(x)
        save(ctx, x if ctx.wanted[1] else None, weight)
        return ops.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: paddle.Tensor) -> tuple[paddle.Tensor | None, ...]:
        x, weight = saved(ctx, first_order_only=False)
        x_gradient = weight_gradient = bias_gradient = task = None
        group, gradient = topology.current().mp.group, cast(gradient, ctx.dtype)
        with paddle.amp.auto_cast(enable=False):
            if ctx.wanted[0]:
                x_gradient = terms = reference.matmul(gradient, cast(weight, ctx.dtype), transpose_y=True)
                if ctx.in_sequence:
                    terms = sequence.stack(terms)
                    x_gradient = paddle.empty([gradient.shape[0], *terms.shape[1:]], terms.dtype)
                    task = dist.stream.reduce_scatter(x_gradient, terms, group=group, sync_op=False)
                else:
                    task = dist.stream.all_reduce(terms, group=group, sync_op=False)
            rows = gradient.reshape([-1, gradient.shape[-1]])
            if ctx.wanted[1]:
                weight_gradient = reference.matmul(x.reshape([-1, x.shape[-1]]), rows, transpose_x=True)
                weight_gradient = cast(weight_gradient, weight.dtype)
            if ctx.wanted[2]:
                bias_gradient = cast(rows.sum(0), ctx.bias_dtype)
        if task is not None:
            task.wait()
        return (x_gradient, weight_gradient, bias_gradient)[: 2 if ctx.bias_dtype is None else 3]
