"""Handing tensors to the kernels. No pointer is taken before its tensor's type, place and layout are checked.

A pointer does not keep its tensor alive, so pass only tensors that a variable holds.
"""

from __future__ import annotations

import math
from typing import Any

import paddle
from paddle import _C_ops

from ppfleetx.ops.native.library import kernels
from ppfleetx.ops.native.signatures import Array

FLOAT32, BFLOAT16 = paddle.float32, paddle.bfloat16
ABSENT = Array(None, 0)
_HOST = paddle.CPUPlace()


def takes(x: Any, *others: Any) -> bool:
    """Whether the kernels exist, and can take `x` and each of `others` that is not None."""
    if not paddle.in_dynamic_mode():
        return False
    for tensor in (x, *others):
        if tensor is not None and not (
            tensor.dtype in (FLOAT32, BFLOAT16) and tensor.place.is_cpu_place() and 0 not in tensor.shape
        ):
            return False
    return kernels() is not None


def empty(shape: list[int], dtype: paddle.dtype = FLOAT32) -> paddle.Tensor:
    return _C_ops.empty(shape, dtype, _HOST)


def size(tensor: paddle.Tensor) -> int:
    # `tensor.size` takes tens of microseconds.
    return math.prod(tensor.shape)


def dense(tensor: Any) -> Any:
    # `contiguous` changes its receiver, which would cut a view off from what it views.
    return tensor if tensor is None or tensor.is_contiguous() else tensor.detach().contiguous()


def address(tensor: paddle.Tensor) -> int:
    if not (pointer := tensor.data_ptr()):
        raise ValueError(f"tensor {tensor.name} has no memory: it was built lazily or has been released")
    return pointer


def pointer(tensor: paddle.Tensor | None, dtype: paddle.dtype = FLOAT32) -> int | None:
    if tensor is None:
        return None
    if tensor.dtype != dtype or not tensor.is_contiguous():
        raise TypeError(f"expected a contiguous {dtype} tensor, not {tensor.dtype} with strides {tensor.strides}")
    return address(tensor)


def array(tensor: paddle.Tensor | None) -> Array:
    if tensor is None:
        return ABSENT
    half = tensor.dtype == BFLOAT16
    return Array(pointer(tensor, BFLOAT16 if half else FLOAT32), half)


def convert(x: paddle.Tensor, dtype: paddle.dtype) -> paddle.Tensor:
    """`x`, contiguous and in `dtype`, outside autograd."""
    x = dense(x)
    if x.dtype == dtype:
        return x
    out = empty(x.shape, dtype)
    kernels().scale_add(size(x), 1, array(x), ABSENT, array(out))
    return out


def draw_seed() -> int:
    """From Paddle's current generator, so that seeding, the tracker and recomputation all govern our dropout."""
    high, low = paddle.randint(0, 2**31 - 1, [2]).tolist()
    return high << 31 | low
