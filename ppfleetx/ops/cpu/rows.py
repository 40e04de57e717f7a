"""Norms, embeddings and elementwise operations."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import paddle
import paddle.nn.functional as F
from paddle.autograd import PyLayer

from ppfleetx.ops.cpu import autograd
from ppfleetx.ops.cpu.autograd import Sink, needs_gradient, require_first_order, save, saved
from ppfleetx.ops.cpu.linear import ACTIVATION_CODES
from ppfleetx.ops.cpu.memory import FLOAT32, array, dense, draw_seed, empty, indices, pointer, size
from ppfleetx.ops.native.library import kernels
from ppfleetx.ops.precision import widened


class NormForm(NamedTuple):
    epsilon: float
    centred: bool
    result: paddle.dtype


def _norm(x: Any, residual: Any, weight: Any, bias: Any, form: NormForm, moments: Any = None) -> tuple[Any, Any]:
    x, residual, weight, bias = dense(x), dense(residual), dense(weight), dense(bias)
    shape = x.shape
    out, total = empty(shape, form.result), None if residual is None else empty(shape)
    kernels().norm(
        size(x) // shape[-1],
        shape[-1],
        array(x),
        array(residual),
        pointer(weight),
        pointer(bias),
        form.epsilon,
        form.centred,
        pointer(total),
        pointer(moments),
        array(out),
    )
    return out, x if total is None else total


class _Norm(PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Any, residual: Any, weight: Any, bias: Any, form: NormForm) -> Any:
        moments = empty([size(x) // x.shape[-1], 2])
        out, total = _norm(x, residual, weight, bias, form, moments)
        inputs = (x, residual, weight, bias)
        ctx.centred, ctx.given = form.centred, [tensor is not None for tensor in inputs]
        ctx.dtypes = [None if tensor is None or tensor.stop_gradient else tensor.dtype for tensor in inputs]
        ctx.set_materialize_grads(False)
        save(ctx, total, moments, weight, bias)
        return out if residual is None else (out, total)

    @staticmethod
    def backward(ctx: Any, gradient: Any, total_gradient: Any = None) -> tuple[paddle.Tensor | None, ...]:
        total, moments, weight, bias = saved(ctx)
        gradient = paddle.zeros(total.shape) if gradient is None else dense(gradient)
        total_gradient, scales = dense(total_gradient), dense(weight)
        outputs = [None if dtype is None else empty(total.shape, dtype) for dtype in ctx.dtypes[:2]]
        sinks = Sink(weight, ctx.dtypes[2] is not None), Sink(bias, ctx.dtypes[3] is not None)
        kernels().norm_backward(
            moments.shape[0],
            total.shape[-1],
            array(total),
            pointer(moments),
            pointer(scales),
            ctx.centred,
            array(gradient),
            array(total_gradient),
            *map(array, outputs),
            *(argument for sink in sinks for argument in (pointer(sink.tensor), sink.accumulate)),
        )
        results = (*outputs, *(sink.result() for sink in sinks))
        return tuple(result for result, given in zip(results, ctx.given, strict=True) if given)


def norm(x: Any, residual: Any, weight: Any, bias: Any, form: NormForm) -> tuple[paddle.Tensor, paddle.Tensor]:
    if not needs_gradient(x, residual, weight, bias):
        return _norm(x, residual, weight, bias, form)
    result = _Norm.apply(x, residual, weight, bias, form)
    out, total = (result, x) if residual is None else result
    # Copies, because stage 3 may have freed the weights by the time that the recipe is used.
    scales, shifts = (None if tensor is None else _scale_add(tensor, None, FLOAT32) for tensor in (weight, bias))
    return autograd.attach(out, lambda source: _norm(source, None, scales, shifts, form)[0], total), total


def _scale_add(a: Any, b: Any, dtype: paddle.dtype) -> paddle.Tensor:
    a, b, out = dense(a), dense(b), empty(a.shape, dtype)
    kernels().scale_add(size(a), 1, array(a), array(b), array(out))
    return out


class _Add(PyLayer):
    @staticmethod
    def forward(ctx: Any, a: paddle.Tensor, b: paddle.Tensor) -> paddle.Tensor:
        ctx.dtypes = [None if tensor.stop_gradient else tensor.dtype for tensor in (a, b)]
        return _scale_add(a, b, FLOAT32)

    @staticmethod
    def backward(ctx: Any, gradient: paddle.Tensor) -> tuple[paddle.Tensor | None, ...]:
        require_first_order()
        return tuple(None if dtype is None else _scale_add(gradient, None, dtype) for dtype in ctx.dtypes)


def add(a: paddle.Tensor, b: paddle.Tensor) -> paddle.Tensor:
    return _Add.apply(a, b) if needs_gradient(a, b) else _scale_add(a, b, FLOAT32)


def drop(x: paddle.Tensor, probability: float, seed: int) -> paddle.Tensor:
    x, out = dense(x), empty(x.shape, x.dtype)
    kernels().dropout(size(x), array(x), probability, seed, array(out))
    return out


class _Dropout(PyLayer):
    @staticmethod
    def forward(ctx: Any, x: paddle.Tensor, probability: float, seed: int) -> paddle.Tensor:
        ctx.arguments = probability, seed
        return drop(x, probability, seed)

    @staticmethod
    def backward(ctx: Any, gradient: paddle.Tensor) -> paddle.Tensor:
        return _Dropout.apply(gradient, *ctx.arguments)


def dropout(x: paddle.Tensor, probability: float) -> paddle.Tensor:
    return _Dropout.apply(x, probability, draw_seed())


def _glu(code: int, gate_up: paddle.Tensor) -> paddle.Tensor:
    gate_up = dense(gate_up)
    *leading, double = gate_up.shape
    out = empty([*leading, double // 2], gate_up.dtype)
    kernels().glu(size(gate_up) // double, double // 2, code, array(gate_up), array(out))
    return out


class _GLU(PyLayer):
    @staticmethod
    def forward(ctx: Any, gate_up: paddle.Tensor, code: int) -> paddle.Tensor:
        ctx.code = code
        save(ctx, gate_up)
        return _glu(code, gate_up)

    @staticmethod
    def backward(ctx: Any, gradient: paddle.Tensor) -> paddle.Tensor:
        gate_up, gradient = dense(saved(ctx)[0]), dense(gradient)
        out, width = empty(gate_up.shape, gate_up.dtype), gradient.shape[-1]
        kernels().glu_backward(size(gradient) // width, width, ctx.code, array(gate_up), array(gradient), array(out))
        return out


def glu(gate_up: paddle.Tensor, activation: str) -> paddle.Tensor:
    code = ACTIVATION_CODES[activation]
    if not needs_gradient(gate_up):
        return _glu(code, gate_up)
    return autograd.attach(_GLU.apply(gate_up, code), functools.partial(_glu, code), gate_up)


class HeadsForm(NamedTuple):
    heads: int
    kv_heads: int
    epsilon: float


def _norm_heads(qkv: Any, q_weight: Any, k_weight: Any, form: HeadsForm) -> paddle.Tensor:
    qkv, q_weight, k_weight, out = dense(qkv), dense(q_weight), dense(k_weight), empty(qkv.shape, qkv.dtype)
    sizes = size(qkv) // qkv.shape[-1], q_weight.shape[0], *form
    kernels().norm_heads(*sizes, array(qkv), pointer(q_weight), pointer(k_weight), array(out))
    return out


class _NormHeads(PyLayer):
    @staticmethod
    def forward(ctx: Any, qkv: Any, q_weight: Any, k_weight: Any, form: HeadsForm) -> paddle.Tensor:
        ctx.form, ctx.wanted = form, [not one.stop_gradient for one in (qkv, q_weight, k_weight)]
        save(ctx, qkv, q_weight, k_weight)
        return _norm_heads(qkv, q_weight, k_weight, form)

    @staticmethod
    def backward(ctx: Any, gradient: paddle.Tensor) -> tuple[paddle.Tensor | None, ...]:
        qkv, *weights = saved(ctx)
        qkv, gradient, scales, out = dense(qkv), dense(gradient), list(map(dense, weights)), empty(qkv.shape, qkv.dtype)
        sinks = [Sink(weight, wanted) for weight, wanted in zip(weights, ctx.wanted[1:], strict=True)]
        kernels().norm_heads_backward(
            *(size(qkv) // qkv.shape[-1], scales[0].shape[0], *ctx.form),
            *(array(qkv), *map(pointer, scales), array(gradient), array(out)),
            *(argument for sink in sinks for argument in (pointer(sink.tensor), sink.accumulate)),
        )
        return out if ctx.wanted[0] else None, *(sink.result() for sink in sinks)


def norm_heads(qkv: paddle.Tensor, q_weight: paddle.Tensor, k_weight: paddle.Tensor, form: HeadsForm) -> paddle.Tensor:
    """[..., q | k | v] with each head of q and of k through an RMS norm."""
    if q_weight.shape != k_weight.shape or [qkv.shape[-1] / (form.heads + 2 * form.kv_heads)] != q_weight.shape:
        raise ValueError(f"norms of shapes {q_weight.shape} and {k_weight.shape} do not fit the heads of {qkv.shape}")
    run = _NormHeads.apply if needs_gradient(qkv, q_weight, k_weight) else _norm_heads
    return run(qkv, q_weight, k_weight, form)


class _Embedding(PyLayer):
    """Paddle's own backward pass fills a whole table for each batch; this one touches only the rows in use."""

    @staticmethod
    def forward(ctx: Any, ids: paddle.Tensor, weight: paddle.Tensor) -> paddle.Tensor:
        # A copy, so that the ids stay those that the caller has checked.
        save(ctx, dense(ids.cast("int64").clone()), weight)
        return widened(F.embedding(ids, weight))

    @staticmethod
    def backward(ctx: Any, gradient: paddle.Tensor) -> tuple[None, paddle.Tensor | None]:
        ids, weight = saved(ctx)
        gradient, sink = dense(gradient), Sink(weight)
        assert sink.tensor is not None
        if not sink.accumulate:
            sink.tensor.zero_()
        kernels().embedding_backward(size(ids), weight.shape[1], indices(ids), array(gradient), pointer(sink.tensor))
        return None, sink.result()


def embedding(ids: paddle.Tensor, weight: paddle.Tensor) -> paddle.Tensor:
    return _Embedding.apply(ids, weight) if needs_gradient(weight) else widened(F.embedding(ids, weight))
