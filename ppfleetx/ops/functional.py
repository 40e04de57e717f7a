"""Products, norms and elementwise operations: each checks its arguments and picks a kernel."""

from __future__ import annotations

import paddle
import paddle.nn.functional as F

from ppfleetx.ops import plain
from ppfleetx.ops.policy import cast, on_cpu, rounded, state, widened


def to_float32(x: paddle.Tensor) -> paddle.Tensor:
    """What Paddle's own kernels can take: on CPU they have next to none for half precision."""
    return widened(x)


def product(
    x: paddle.Tensor,
    weight: paddle.Tensor,
    bias: paddle.Tensor | None = None,
    activation: str | None = None,
    *,
    transposed: bool = False,
    dtype: paddle.dtype | None = None,
) -> paddle.Tensor:
    """`linear`, also for a weight stored as [out, in]. `dtype` is the result's, where the policy's will not do."""
    if activation not in plain.ACTIVATIONS:
        raise ValueError(f"unknown activation {activation!r}; use one of {list(plain.ACTIVATIONS)}")
    if not on_cpu(x):
        y = plain.matmul(x, weight, transpose_y=transposed)
        y = plain.ACTIVATIONS[activation](y if bias is None else y + cast(bias, y.dtype))
        return y if dtype is None else cast(y, dtype)
    policy = state.policy
    y = plain.matmul(rounded(x, policy.product), rounded(weight, policy.product), transpose_y=transposed)
    y = plain.ACTIVATIONS[activation](rounded(y if bias is None else y + bias, policy.product))
    return cast(y, dtype or policy.activation)


def linear(
    x: paddle.Tensor, weight: paddle.Tensor, bias: paddle.Tensor | None = None, activation: str | None = None
) -> paddle.Tensor:
    """`activation(x @ weight + bias)`, with `weight` as [in, out]."""
    return product(x, weight, bias, activation)


def add(a: paddle.Tensor, b: paddle.Tensor) -> paddle.Tensor:
    """The float32 sum of activations of any precision, with broadcasting."""
    return widened(a) + widened(b)


def dropout(x: paddle.Tensor, p: float, training: bool = True) -> paddle.Tensor:
    if not 0 <= p <= 1:
        raise ValueError(f"a dropout probability must lie between 0 and 1, not {p}")
    if p == 0 or not training:
        return x
    return F.dropout(x, p)


def swiglu(gate_up: paddle.Tensor) -> paddle.Tensor:
    """`silu(gate) * up`, where the last axis holds [gate | up]."""
    if gate_up.shape[-1] % 2:
        raise ValueError(f"swiglu needs an even last axis, not shape {gate_up.shape}")
    return cast(plain.swiglu(widened(gate_up)), gate_up.dtype)


def embedding(ids: paddle.Tensor, weight: paddle.Tensor) -> paddle.Tensor:
    return F.embedding(ids, weight)


def norm(
    x: paddle.Tensor,
    residual: paddle.Tensor | None,
    weight: paddle.Tensor,
    bias: paddle.Tensor | None,
    epsilon: float,
    centred: bool,
) -> tuple[paddle.Tensor, paddle.Tensor]:
    """Layer norm (`centred`) or RMS norm of `x + residual`, and that sum."""
    total = widened(x) if residual is None else add(x, residual)
    if centred:
        normed = F.layer_norm(total, weight.shape, weight, bias, epsilon)
    else:
        normed = plain.rms_norm(total, weight, epsilon)
    return (cast(normed, state.policy.activation) if on_cpu(x) else normed), total
