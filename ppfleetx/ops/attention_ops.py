"""Attention and rotary positions, on tensors laid out as [batch, length, heads, dim]."""

from __future__ import annotations

from typing import Any

import paddle

from ppfleetx.ops import gpu, reference
from ppfleetx.ops.cpu import attention as cpu_attention
from ppfleetx.ops.cpu.memory import dense, takes
from ppfleetx.ops.precision import cast, on_cpu, rounded, state, widened

_IMPLEMENTATIONS = ("auto", "eager", "sdpa", "flash", "flash_attention_2")


def _check_angles(shape: list[int], cos: paddle.Tensor, sin: paddle.Tensor) -> None:
    batch, length, _, dim = shape
    if dim % 2 or sin.shape != cos.shape or cos.shape not in ([1, length, dim // 2], [batch, length, dim // 2]):
        raise ValueError(f"cos and sin of shapes {cos.shape} and {sin.shape} cannot rotate a tensor of shape {shape}")


def _check(
    q: list[int],
    k: list[int],
    causal: bool,
    starts: paddle.Tensor | None,
    dropout: float,
    scale: float | None,
    implementation: str,
) -> None:
    if len(q) != 4 or len(k) != 4 or q[0] != k[0] or q[3] != k[3] or k[2] < 1 or q[2] % k[2]:
        raise ValueError(f"queries of shape {q} cannot attend to keys of shape {k}")
    if causal and q[1] > k[1]:
        raise ValueError(f"causal attention needs no fewer keys than queries, not {k[1]} for {q[1]}")
    if starts is not None and starts.shape not in (q[:2], [1, q[1]]):
        raise ValueError(f"starts must have shape {q[:2]}, not {starts.shape}")
    if not 0 <= dropout <= 1 or (scale is not None and not scale > 0):
        raise ValueError(f"attention needs a dropout between 0 and 1 and a positive scale, not {dropout} and {scale}")
    if implementation not in _IMPLEMENTATIONS:
        raise ValueError(f"unknown attention implementation {implementation!r}; use one of {_IMPLEMENTATIONS}")


def _native_angles(cos: paddle.Tensor, sin: paddle.Tensor) -> bool:
    return takes(cos, sin) and cos.dtype == sin.dtype == paddle.float32 and cos.stop_gradient and sin.stop_gradient


def _each_row(starts: paddle.Tensor | None, batch: int) -> paddle.Tensor | None:
    return starts if starts is None or starts.shape[0] == batch else starts.expand([batch, -1])


def _windowed(starts: paddle.Tensor | None, q: paddle.Tensor, k: paddle.Tensor, causal: bool, window: int) -> Any:
    """A sliding window is a later first key for each query, which every kernel already takes."""
    if window < 1 or not causal:
        raise ValueError(f"a window needs causal attention and at least one key, not causal={causal} and {window}")
    queries, keys = reference.lengths(q, k)
    if paddle.in_dynamic_mode() and keys <= window:
        return starts
    firsts = (paddle.arange(queries, dtype="int64") + (keys - queries + 1 - window)).clip(min=0).unsqueeze(0)
    return firsts if starts is None else paddle.maximum(starts.cast("int64"), firsts)


def _native(
    inputs: tuple[paddle.Tensor, ...],
    sizes: tuple[int, int, int],
    causal: bool,
    starts: paddle.Tensor | None,
    angles: tuple[paddle.Tensor, paddle.Tensor] | None,
    scale: float,
    dropout: float,
    ends: paddle.Tensor | None,
) -> paddle.Tensor:
    operands, result = state.policy.attention, state.policy.activation
    if starts is not None:
        starts = dense(cast(_each_row(starts, inputs[0].shape[0]), paddle.int64))
    if angles is not None:
        angles = dense(angles[0]), dense(angles[1])
    form = cpu_attention.Form(*sizes, causal, starts, angles, scale, dropout, operands, result)
    if ends is not None:
        if not causal or any(x.shape[:2] != ends.shape for x in inputs):
            raise ValueError(f"ends of shape {ends.shape} need causal attention with as many queries and keys")
        form.ends = dense(cast(ends, paddle.int64))
    if operands != paddle.float16:
        return cpu_attention.attention(inputs, form)
    inputs = tuple(rounded(x, operands) for x in inputs)
    return rounded(cpu_attention.attention(inputs, form), operands)


def _grouped(q: paddle.Tensor, k: paddle.Tensor, v: paddle.Tensor, starts: Any, *options: Any) -> paddle.Tensor:
    """Attention for one token. The heads of a group pose as queries of one head, so that no key is repeated."""
    (batch, _, heads, dim), kv_heads = q.shape, k.shape[2]
    queries = q.reshape([batch, kv_heads, heads // kv_heads, dim]).transpose([0, 2, 1, 3])
    starts = None if starts is None else starts.expand([batch, heads // kv_heads])
    return gpu.attention(queries, k, v, False, starts, *options).transpose([0, 2, 1, 3]).reshape(q.shape)


def _rotated(x: paddle.Tensor, cos: paddle.Tensor, sin: paddle.Tensor) -> paddle.Tensor:
    if not paddle.in_dynamic_mode():
        return reference.rotary(x, cos, sin)
    _check_angles(x.shape, cos, sin)
    if takes(x) and _native_angles(cos, sin):
        return cpu_attention.rotary(x, cos, sin)
    return (gpu.rotary if gpu.fuses("rotary", x) else reference.rotary)(x, cos, sin)


def rotary(x: paddle.Tensor, cos: paddle.Tensor, sin: paddle.Tensor) -> paddle.Tensor:
    """Rotate each pair (x[i], x[i + dim/2]). `cos` and `sin` are float32 [batch or 1, length, dim/2]."""
    return _rotated(x, cos, sin)


def attention(
    q: paddle.Tensor,
    k: paddle.Tensor,
    v: paddle.Tensor,
    *,
    causal: bool = True,
    starts: paddle.Tensor | None = None,
    window: int | None = None,
    dropout: float = 0.0,
    scale: float | None = None,
    implementation: str = "auto",
    ends: paddle.Tensor | None = None,
) -> paddle.Tensor:
    """Softmax attention. `k` and `v` may have fewer heads than `q`.

    With `causal`, the last query lines up with the last key. `starts`, [batch, queries], is the first key that each
    query may see, and never falls along a row. A query always sees its last key, so padding gives finite values.
    With a `window` it sees at most that many keys, its own included. `ends`, [batch, keys], is the first query that no
    longer sees each key, which lets a sequence branch like a tree. Only the tiled CPU kernel takes it.
    """
    shape, key_shape = q.shape, k.shape
    if paddle.in_dynamic_mode():
        if v.shape != key_shape:
            raise ValueError(f"keys and values must have one shape, not {key_shape} and {v.shape}")
        _check(shape, key_shape, causal, starts, dropout, scale, implementation)
    starts = starts if window is None else _windowed(starts, q, k, causal, window)
    scale = scale or shape[3] ** -0.5
    if implementation != "eager" and takes(q, k, v):
        return _native((q, k, v), (shape[2], key_shape[2], shape[3]), causal, starts, None, scale, dropout, ends)
    if ends is not None:
        raise ValueError("ends need the tiled CPU kernel, which takes float32 and bfloat16")
    if not paddle.in_dynamic_mode() or q.dtype == paddle.float64:
        return reference.attention(q, k, v, causal, starts, dropout, scale, paddle.float32)
    if not on_cpu(q):
        if shape[1] == 1 and shape[2] > key_shape[2]:
            return _grouped(q, k, v, starts, dropout, scale, implementation)
        return gpu.attention(q, k, v, causal, _each_row(starts, shape[0]), dropout, scale, implementation)
    out = reference.attention(
        widened(q), widened(k), widened(v), causal, starts, dropout, scale, state.policy.attention
    )
    return cast(out, state.policy.activation)


def self_attention(
    qkv: paddle.Tensor,
    heads: int,
    kv_heads: int,
    *,
    rotary: tuple[paddle.Tensor, paddle.Tensor] | None = None,
    causal: bool = True,
    starts: paddle.Tensor | None = None,
    window: int | None = None,
    dropout: float = 0.0,
    scale: float | None = None,
    implementation: str = "auto",
    ends: paddle.Tensor | None = None,
) -> paddle.Tensor:
    """`attention` from [batch, length, q | k | v] to [batch, length, heads * dim], rotating q and k if asked."""
    if qkv.ndim != 3 or min(heads, kv_heads) < 1 or qkv.shape[2] % (heads + 2 * kv_heads):
        raise ValueError(f"a tensor of shape {qkv.shape} does not hold {heads} query and {kv_heads} key-value heads")
    batch, length, width = qkv.shape
    dim = width // (heads + 2 * kv_heads)
    starts = starts if window is None else _windowed(starts, qkv, qkv, causal, window)
    if implementation != "eager" and takes(qkv) and (rotary is None or _native_angles(*rotary)):
        shape = [batch, length, heads, dim]
        _check(shape, [batch, length, kv_heads, dim], causal, starts, dropout, scale, implementation)
        if rotary is not None:
            _check_angles(shape, *rotary)
        return _native((qkv,), (heads, kv_heads, dim), causal, starts, rotary, scale or dim**-0.5, dropout, ends)
    whole = widened(qkv) if on_cpu(qkv) else qkv
    q, k, v = paddle.split(whole.reshape([0, 0, heads + 2 * kv_heads, dim]), [heads, kv_heads, kv_heads], axis=2)
    if rotary is not None:
        q, k = _rotated(q, *rotary), _rotated(k, *rotary)
    options: dict[str, Any] = {"dropout": dropout, "scale": scale, "implementation": implementation, "ends": ends}
    out = attention(q, k, v, causal=causal, starts=starts, **options)
    return out.reshape([0, 0, heads * dim])


def fuses_decoding(qkv: paddle.Tensor, implementation: str = "auto") -> bool:
    """Whether `cached_attention` can take this [batch, length, q | k | v]."""
    if implementation == "eager" or not takes(qkv) or not cpu_attention.is_decoding_step(qkv):
        return False
    return qkv.dtype == state.policy.attention == state.policy.activation


def cached_attention(
    qkv: paddle.Tensor,
    keys: paddle.Tensor,
    values: paddle.Tensor,
    *,
    rotary: tuple[paddle.Tensor, paddle.Tensor] | None = None,
    starts: paddle.Tensor | None = None,
    window: int | None = None,
) -> paddle.Tensor:
    """Causal `self_attention` for a few new tokens, which it first writes into the last columns of `keys` and `values`.

    It is one call in place of six, whose Python costs more than their arithmetic. Ask `fuses_decoding` first.
    """
    (batch, length, width), key_shape = qkv.shape, keys.shape
    kv_heads, dim = key_shape[2:]
    shape = [batch, length, width // dim - 2 * kv_heads, dim]
    if width % dim or shape[2] < 1 or values.shape != key_shape or not takes(qkv, keys, values, *(rotary or ())):
        raise ValueError(f"a tensor of shape {qkv.shape} cannot be added to a cache of shape {key_shape}")
    _check(shape, key_shape, True, starts, 0.0, None, "auto")
    starts = starts if window is None else _windowed(starts, qkv, keys, True, window)
    if rotary is not None:
        _check_angles(shape, *rotary)
        rotary = dense(rotary[0]), dense(rotary[1])
    if starts is not None:
        starts = dense(cast(_each_row(starts, batch), paddle.int64))
    form = cpu_attention.Form(shape[2], kv_heads, dim, True, starts, rotary, dim**-0.5, 0.0, qkv.dtype, qkv.dtype)
    return cpu_attention.cached(qkv, keys, values, form)
