"""Tiled attention and rotary positions. The caller has checked the shapes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import paddle
from paddle.autograd import PyLayer

from ppfleetx.ops.cpu.autograd import needs_gradient, save, saved
from ppfleetx.ops.cpu.memory import BFLOAT16, FLOAT32, address, array, dense, draw_seed, empty, indices, pointer
from ppfleetx.ops.native.library import Array, Attention, Heads, kernels

_MOST_THIN_QUERIES = 4


@dataclass
class Form:
    """Not a tuple, or `PyLayer` would take its tensors for inputs."""

    heads: int
    kv_heads: int
    dim: int
    causal: bool
    starts: paddle.Tensor | None
    angles: tuple[paddle.Tensor, paddle.Tensor] | None
    scale: float
    dropout: float
    operands: paddle.dtype
    result: paddle.dtype
    seed: int = 0
    ends: paddle.Tensor | None = None


def _readable(x: paddle.Tensor) -> paddle.Tensor:
    """The kernels follow any strides but the last, so a view of a cache is not copied."""
    return x if x.strides[-1] == 1 else dense(x)


def _heads(x: paddle.Tensor, dim: int, first: int = 0) -> Heads:
    """[batch, length, heads, dim], or [batch, length, heads * dim] from head `first` on."""
    strides, half = x.strides, x.dtype == BFLOAT16
    if not (half or x.dtype == FLOAT32) or (strides[-1] != 1 and x.shape[-1] != 1):
        raise TypeError(f"expected float32 or bfloat16 with a contiguous last axis, not {x.dtype} with {strides}")
    values = Array(address(x) + first * dim * (2 if half else 4), half)
    return Heads(values, strides[0], strides[1], strides[2] if len(strides) == 4 else dim)


def _split(tensors: Any, form: Form) -> list[Heads]:
    """q, k and v, from three tensors or one fused."""
    if len(tensors) == 3:
        return [_heads(x, form.dim) for x in tensors]
    return [_heads(tensors[0], form.dim, first) for first in (0, form.heads, form.heads + form.kv_heads)]


def _angles(cos: paddle.Tensor, sin: paddle.Tensor) -> tuple[Any, Any, int]:
    batch, length, half = cos.shape
    return pointer(cos), pointer(sin), length * half if batch > 1 else 0


def _problem(inputs: Any, out: paddle.Tensor, log_sums: paddle.Tensor | None, form: Form) -> Attention:
    return Attention(
        *inputs[0].shape[:2],
        inputs[-1].shape[1],
        form.heads,
        form.kv_heads,
        form.dim,
        *_split(inputs, form),
        _heads(out, form.dim),
        pointer(log_sums),
        indices(form.starts),
        form.causal,
        *(_angles(*form.angles) if form.angles else (None, None, 0)),
        form.scale,
        form.dropout,
        form.seed,
        form.operands == BFLOAT16,
        indices(form.ends),
    )


def _forward(inputs: Any, form: Form, log_sums: paddle.Tensor | None = None) -> paddle.Tensor:
    shape = inputs[0].shape
    out = empty(shape if len(inputs) == 3 else [*shape[:2], form.heads * form.dim], form.result)
    # The thin kernel does not round its inputs, so it is kept from those that a backward pass would round.
    exact = form.operands != BFLOAT16 or inputs[0].dtype == BFLOAT16
    thin = shape[1] <= _MOST_THIN_QUERIES and exact and not form.dropout and not form.angles and form.ends is None
    (kernels().thin_attention if thin else kernels().attention)(_problem(inputs, out, log_sums, form))
    return out


class _Attention(PyLayer):
    @staticmethod
    def forward(ctx: Any, form: Form, *inputs: paddle.Tensor) -> paddle.Tensor:
        ctx.form, ctx.wanted = form, [not x.stop_gradient for x in inputs]
        inputs = tuple(map(_readable, inputs))
        log_sums = empty([inputs[0].shape[0], form.heads, inputs[0].shape[1]])
        out = _forward(inputs, form, log_sums)
        save(ctx, out, log_sums, *inputs)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: paddle.Tensor) -> tuple[paddle.Tensor | None, ...]:
        out, log_sums, *inputs = saved(ctx)
        form, gradient = ctx.form, dense(gradient)
        results = [empty(x.shape, x.dtype) for x in inputs]
        problem = _problem(inputs, out, log_sums, form)
        kernels().attention_backward(problem, _heads(gradient, form.dim), *_split(results, form))
        return tuple(result if wanted else None for result, wanted in zip(results, ctx.wanted, strict=True))


def attention(inputs: tuple[paddle.Tensor, ...], form: Form) -> paddle.Tensor:
    """Attention on (q, k, v), or on one fused tensor."""
    if form.dropout:
        form.seed = draw_seed()
    if needs_gradient(*inputs):
        return _Attention.apply(form, *inputs)
    return _forward([_readable(x) for x in inputs], form)


def is_decoding_step(qkv: paddle.Tensor) -> bool:
    return qkv.shape[1] <= _MOST_THIN_QUERIES and not needs_gradient(qkv)


def cached(qkv: paddle.Tensor, keys: paddle.Tensor, values: paddle.Tensor, form: Form) -> paddle.Tensor:
    qkv, out = _readable(qkv), empty([*qkv.shape[:2], form.heads * form.dim], form.result)
    fresh = (_heads(qkv, form.dim, first) for first in (form.heads, form.heads + form.kv_heads))
    kernels().cached_attention(_problem((qkv, keys, values), out, None, form), *fresh)
    return out


def _rotate(x: paddle.Tensor, angles: Any, sign: int) -> paddle.Tensor:
    x, shape = _readable(x), x.shape
    out = empty(shape, x.dtype)
    kernels().rotary(*shape, _heads(x, shape[3]), *_angles(*angles), sign, array(out))
    return out


class _Rotary(PyLayer):
    @staticmethod
    def forward(ctx: Any, x: paddle.Tensor, hidden: dict[str, Any], sign: int) -> paddle.Tensor:
        ctx.hidden, ctx.sign = hidden, sign
        return _rotate(x, hidden["angles"], sign)

    @staticmethod
    def backward(ctx: Any, gradient: paddle.Tensor) -> paddle.Tensor:
        return _Rotary.apply(gradient, ctx.hidden, -ctx.sign)


def rotary(x: paddle.Tensor, cos: paddle.Tensor, sin: paddle.Tensor) -> paddle.Tensor:
    angles = dense(cos), dense(sin)
    return _Rotary.apply(x, {"angles": angles}, 1) if needs_gradient(x) else _rotate(x, angles, 1)
