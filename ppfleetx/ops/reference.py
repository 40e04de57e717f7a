"""Every operation in Paddle's basic ops: for export, for other devices, and for a CPU without our kernels."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import paddle
import paddle.nn.functional as F

from ppfleetx.ops.precision import cast, rounded, widened

# Bound at import: `cpu.amp` replaces `paddle.matmul` with a function that leads back here.
matmul = paddle.matmul


def _gelu_tanh(x: paddle.Tensor) -> paddle.Tensor:
    if paddle.in_dynamic_mode():
        return F.gelu(x, approximate=True)
    # paddle2onnx turns `approximate=True` into the exact GELU.
    return 0.5 * x * (1.0 + paddle.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def _silu(x: paddle.Tensor) -> paddle.Tensor:
    # On CPU the gradient of `F.silu` is NaN below -88.
    return x * F.sigmoid(x)


# activation.h numbers them in this order.
ACTIVATIONS: dict[str | None, Callable[[paddle.Tensor], paddle.Tensor]] = {
    None: lambda x: x,
    "gelu": F.gelu,
    "gelu_tanh": _gelu_tanh,
    "relu": F.relu,
    "silu": _silu,
}


def swiglu(gate_up: paddle.Tensor) -> paddle.Tensor:
    gate, up = paddle.split(gate_up, 2, axis=-1)
    return _silu(gate) * up


def layer_norm(
    x: paddle.Tensor, weight: paddle.Tensor, bias: paddle.Tensor | None, epsilon: float, fused: bool = True
) -> paddle.Tensor:
    if not fused or epsilon > 1e-3:  # Paddle's kernel refuses more.
        normed = rms_norm(x - x.mean(-1, keepdim=True), weight, epsilon)
    elif paddle.in_dynamic_mode() and paddle.is_grad_enabled() and weight.stop_gradient and not x.stop_gradient:
        # Paddle's CPU kernel leaves a frozen weight out of the input's gradient.
        normed = F.layer_norm(x, weight.shape, None, None, epsilon) * weight
    else:
        return F.layer_norm(x, weight.shape, weight, bias, epsilon)
    return normed if bias is None else normed + bias


def rms_norm(x: paddle.Tensor, weight: paddle.Tensor, epsilon: float) -> paddle.Tensor:
    return x * paddle.rsqrt((x * x).mean(-1, keepdim=True) + epsilon) * weight


def rotary(x: paddle.Tensor, cos: paddle.Tensor, sin: paddle.Tensor) -> paddle.Tensor:
    first, second = paddle.split(widened(x), 2, axis=-1)
    cos, sin = cos.unsqueeze(2), sin.unsqueeze(2)
    return cast(paddle.concat([first * cos - second * sin, second * cos + first * sin], axis=-1), x.dtype)


def lengths(q: paddle.Tensor, k: paddle.Tensor) -> tuple[Any, Any]:
    """The numbers of queries and keys. In an export they are known only when it runs."""
    return (q.shape[1], k.shape[1]) if paddle.in_dynamic_mode() else (paddle.shape(q)[1], paddle.shape(k)[1])


def visible_keys(q: paddle.Tensor, k: paddle.Tensor, causal: bool, starts: paddle.Tensor | None) -> paddle.Tensor:
    """Which keys each query sees, as [batch or 1, 1, queries, keys]. A query always sees its last key."""
    queries, keys = lengths(q, k)
    key = paddle.arange(keys, dtype="int64").reshape([1, 1, 1, -1])
    query = paddle.arange(queries, dtype="int64").reshape([1, 1, -1, 1])
    last = query + (keys - queries) if causal else query * 0 + (keys - 1)
    if starts is None:
        return key <= last
    return paddle.logical_and(key <= last, key >= paddle.minimum(starts.cast("int64").unsqueeze([1, 3]), last))


def repeat_heads(x: paddle.Tensor, heads: int) -> paddle.Tensor:
    """Give each query head its own copy of its group's keys or values."""
    if x.shape[2] == heads:
        return x
    return paddle.tile(x.unsqueeze(3), [1, 1, 1, heads // x.shape[2], 1]).reshape([0, 0, heads, x.shape[3]])


def attention(
    q: paddle.Tensor,
    k: paddle.Tensor,
    v: paddle.Tensor,
    causal: bool,
    starts: paddle.Tensor | None,
    dropout: float,
    scale: float,
    rounding: paddle.dtype,
) -> paddle.Tensor:
    """Attention through the whole score matrix. The operands of both products are rounded to `rounding`."""

    def operand(x: paddle.Tensor) -> paddle.Tensor:
        return x if rounding == paddle.float32 else rounded(x, rounding)

    mask = visible_keys(q, k, causal, starts) if causal or starts is not None else None
    heads = q.shape[2]
    q, k, v = (repeat_heads(operand(x), heads).transpose([0, 2, 1, 3]) for x in (q, k, v))
    scores = widened(matmul(q, k, transpose_y=True)) * scale
    if mask is not None:
        scores = scores + (mask.cast(scores.dtype) - 1.0) * 1e30
    weights = F.softmax(scores, axis=-1)
    if dropout:
        weights = F.dropout(weights, dropout)
    return operand(matmul(cast(operand(weights), v.dtype), v)).transpose([0, 2, 1, 3])
