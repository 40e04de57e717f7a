"""Each fused operation of an accelerator against its plain form in float32, forward and backward."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import paddle

from ppfleetx import device
from ppfleetx.ops import attention_ops, functional, fusion, gpu, loss, paddle_amp
from ppfleetx.ops.mixed_precision import autocast
from ppfleetx.ops.precision import widened

# The largest error allowed, as a share of the largest value. bfloat16 has 8 bits, and float16 has 11.
LIMITS = {"float32": 1e-4, "bfloat16": 3e-2, "float16": 4e-3}
# Long enough for a second document to start after a kernel's first block of keys.
_LENGTH, _SECOND_DOCUMENT = 160, 133


@dataclass(frozen=True)
class Case:
    name: str
    form: str
    function: Callable[..., paddle.Tensor]
    shapes: list[list[int]]
    dtypes: tuple[str, ...] = tuple(LIMITS)


@dataclass(frozen=True)
class Row:
    name: str
    form: str
    dtype: str
    result: str
    failed: bool = False
    forward: float | None = None
    backward: float | None = None


def compare() -> Iterator[Row]:
    """One row for each case and precision. An operation that raises gives a failed row."""
    switched_off, has_cuda = fusion.disabled(), gpu.takes(paddle.zeros([1]))
    for name in fusion.NAMES:
        if name in fusion.CUDA_ONLY and not has_cuda:
            yield Row(name, "", "", "not used: it needs CUDA")
        elif name in switched_off:
            yield Row(name, "", "", f"switched off by {fusion.VARIABLE}")
        else:
            for case in (case for case in _cases() if case.name == name):
                yield from (_compare(case, dtype) for dtype in case.dtypes if paddle_amp.supports(dtype))


def _compare(case: Case, dtype: str) -> Row:
    row = functools.partial(Row, case.name, case.form, dtype)
    try:
        if reason := gpu.why_unused(case.name, paddle.zeros([1, 1, 1, case.shapes[0][-1]], dtype)):
            return row(f"not used: {reason}")
        with device.full_float32():
            with fusion.only():
                expected = _run(case, "float32")
            with fusion.only(case.name):
                actual = _run(case, dtype)
        forward, *backward = map(_error, actual, expected)
    except Exception as error:
        words = " ".join(str(error).split())
        return row(f"RAISES {type(error).__name__}: {words[-200:]}", True)
    failed = max(forward, *backward) > LIMITS[dtype]
    return row("DISAGREES" if failed else "agrees", failed, forward, max(backward))


def _run(case: Case, dtype: str) -> list[np.ndarray | None]:
    """The result, and each input's gradient of a random projection of it."""
    random = np.random.default_rng(0)

    def draw(shape: list[int]) -> paddle.Tensor:
        """Values that every precision holds exactly, so that only the operation's own error is measured."""
        return device.to_tensor(np.round(random.normal(size=shape).clip(-3.9, 3.9) * 32) / 32, "float32")

    inputs = [draw(shape) for shape in case.shapes]
    for tensor in inputs:
        tensor.stop_gradient = False
    with autocast(dtype):
        result = widened(case.function(*inputs))
    (result * draw(result.shape)).sum().backward()
    return [None if x is None else x.numpy() for x in (result, *(tensor.grad for tensor in inputs))]


def _error(actual: np.ndarray | None, expected: np.ndarray | None) -> float:
    if actual is None or expected is None or actual.shape != expected.shape:
        return math.inf
    return float(np.nan_to_num(np.abs(actual - expected).max() / np.abs(expected).max(), nan=math.inf, posinf=math.inf))


def _cases() -> Iterator[Case]:
    rows, width = [2, 40, 256], 256
    yield Case("linear", "with bias", functional.linear, [rows, [width, 96], [96]])
    # Norms take the residual stream, which is float32 in every precision.
    yield Case("layer_norm", "", _layer_norm, [rows, [width], [width]], ("float32",))
    yield Case("rms_norm", "", _rms_norm, [rows, [width]], ("float32",))
    yield Case("cross_entropy", "weighted sum", functools.partial(_loss, weighted=True), [rows, [501, width]])
    yield Case("cross_entropy", "each token", functools.partial(_loss, weighted=False), [rows, [501, width]])
    yield Case("swiglu", "", lambda x: functional.swiglu(_from_a_product(x)), [rows])
    yield Case("rotary", "shared angles", functools.partial(_rotary, tables=1), [[2, 40, 4, 64]])
    yield Case("rotary", "angles by row", functools.partial(_rotary, tables=2), [[2, 40, 4, 64]])
    for name, form, queries, dim, causal, packed in (
        ("flashmask", "causal", _LENGTH, 128, True, False),
        ("flashmask", "packed", _LENGTH, 64, True, True),
        ("sdpa", "causal", _LENGTH, 128, True, False),
        ("sdpa", "packed", _LENGTH, 64, True, True),
        ("sdpa", "bidirectional", _LENGTH, 64, False, False),
        ("sdpa", "padded decoding", 1, 64, True, True),
    ):
        keys = [2, _LENGTH, 2, dim]
        attention = functools.partial(_attention, causal=causal, packed=packed)
        dtypes = ("bfloat16", "float16") if name == "flashmask" else tuple(LIMITS)
        yield Case(name, form, attention, [[2, queries, 4, dim], keys, keys], dtypes)


def _from_a_product(x: paddle.Tensor) -> paddle.Tensor:
    return x.cast(paddle_amp.dtype_of("product"))


def _layer_norm(x: paddle.Tensor, weight: paddle.Tensor, bias: paddle.Tensor) -> paddle.Tensor:
    return functional.norm(x, None, weight, bias, 1e-5, centred=True)[0]


def _rms_norm(x: paddle.Tensor, weight: paddle.Tensor) -> paddle.Tensor:
    return functional.norm(x, None, weight, None, 1e-6, centred=False)[0]


def _loss(hidden: paddle.Tensor, weight: paddle.Tensor, weighted: bool) -> paddle.Tensor:
    labels = np.random.default_rng(0).integers(-50, weight.shape[0], hidden.shape[:-1])
    weights = device.to_tensor(labels % 3, "float32") if weighted else None
    return loss.cross_entropy(hidden, weight / 16, device.to_tensor(labels), weights, None, 32)


def _rotary(x: paddle.Tensor, tables: int) -> paddle.Tensor:
    angles = np.random.default_rng(0).uniform(0, 7, (tables, x.shape[1], x.shape[3] // 2))
    return attention_ops.rotary(_from_a_product(x), *(device.to_tensor(f(angles), "float32") for f in (np.cos, np.sin)))


def _attention(q: paddle.Tensor, k: paddle.Tensor, v: paddle.Tensor, causal: bool, packed: bool) -> paddle.Tensor:
    positions, second = np.arange(_LENGTH - q.shape[1], _LENGTH), np.array([[_SECOND_DOCUMENT], [5]])
    starts = device.to_tensor(np.where(positions >= second, second, 0)) if packed else None
    return attention_ops.attention(q, k, v, causal=causal, starts=starts)
