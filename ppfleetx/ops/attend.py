"""Attention and rotary positions, on tensors laid out as [batch, length, heads, dim]."""

from __future__ import annotations

import paddle

from ppfleetx.ops import plain
from ppfleetx.ops.policy import cast, on_cpu, state, widened


def rotary(x: paddle.Tensor, cos: paddle.Tensor, sin: paddle.Tensor) -> paddle.Tensor:
    """Rotate each pair (x[i], x[i + dim/2]). `cos` and `sin` are float32 [batch or 1, length, dim/2]."""
    return plain.rotary(x, cos, sin)


def attention(
    q: paddle.Tensor,
    k: paddle.Tensor,
    v: paddle.Tensor,
    *,
    causal: bool = True,
    starts: paddle.Tensor | None = None,
    dropout: float = 0.0,
    scale: float | None = None,
    implementation: str = "auto",
) -> paddle.Tensor:
    """Softmax attention. `k` and `v` may have fewer heads than `q`.

    With `causal`, the last query lines up with the last key. `starts`, [batch, queries], is the first key that each
    query may see. A query always sees its last key, so padding gives finite values.
    """
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    if not on_cpu(q):
        return plain.attention(q, k, v, causal, starts, dropout, scale, paddle.float32)
    out = plain.attention(widened(q), widened(k), widened(v), causal, starts, dropout, scale, state.policy.attention)
    return cast(out, state.policy.activation)


def self_attention(
    qkv: paddle.Tensor,
    heads: int,
    kv_heads: int,
    *,
    rotary: tuple[paddle.Tensor, paddle.Tensor] | None = None,
    causal: bool = True,
    starts: paddle.Tensor | None = None,
    dropout: float = 0.0,
    scale: float | None = None,
    implementation: str = "auto",
) -> paddle.Tensor:
    """`attention` from [batch, length, q | k | v] to [batch, length, heads * dim], rotating q and k if asked."""
    dim = qkv.shape[-1] // (heads + 2 * kv_heads)
    whole = widened(qkv) if on_cpu(qkv) else qkv
    q, k, v = paddle.split(whole.reshape([0, 0, heads + 2 * kv_heads, dim]), [heads, kv_heads, kv_heads], axis=2)
    if rotary is not None:
        q, k = plain.rotary(q, *rotary), plain.rotary(k, *rotary)
    out = attention(q, k, v, causal=causal, starts=starts, dropout=dropout, scale=scale, implementation=implementation)
    return out.reshape([0, 0, heads * dim])
