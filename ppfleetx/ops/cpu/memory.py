"""Handing tensors to the kernels. No pointer is taken before its tensor's type, place and layout are checked.

A pointer does not keep its tensor alive, so pass only tensors that a variable holds.
"""

from __future__ import annotations

import math
from typing import Any, NoReturn

import numpy as np
import paddle

from ppfleetx import device
from ppfleetx import paddle_private as private
from ppfleetx.ops.native.library import Array, kernels

FLOAT32, BFLOAT16 = paddle.float32, paddle.bfloat16
ABSENT = Array(None, 0)
_IS_HALF = {FLOAT32: False, BFLOAT16: True}
_HOST = paddle.CPUPlace()
_NUMPY_TYPES: dict[Any, Any] = {FLOAT32: np.dtype("float32"), BFLOAT16: np.dtype("uint16")}
_LARGE = 2**19


def takes(x: Any, *others: Any) -> bool:
    """Whether the kernels exist, and can take `x` and each of `others` that is not None."""
    if not paddle.in_dynamic_mode():
        return False
    for tensor in (x, *others):
        if tensor is not None and not (
            tensor.dtype in _IS_HALF and tensor.place.is_cpu_place() and 0 not in tensor.shape
        ):
            return False
    return kernels() is not None


def empty(shape: list[int], dtype: paddle.dtype = FLOAT32) -> paddle.Tensor:
    if math.prod(shape) < _LARGE or dtype not in _NUMPY_TYPES:
        return private.operators.empty(shape, dtype, _HOST)
    tensor = private.operators.empty([0], dtype, _HOST)
    tensor.get_tensor().set(device.host_block(shape, _NUMPY_TYPES[dtype]), _HOST, True)
    return tensor


def size(tensor: paddle.Tensor) -> int:
    # `tensor.size` takes tens of microseconds.
    return math.prod(tensor.shape)


def dense(tensor: Any) -> Any:
    # `contiguous` changes its receiver, which would cut a view off from what it views.
    return tensor if tensor is None or tensor.is_contiguous() else tensor.detach().contiguous()


def _refuse(tensor: paddle.Tensor) -> NoReturn:
    if not tensor.data_ptr():
        raise ValueError(f"tensor {tensor.name} has no memory: it was built lazily or has been released")
    raise TypeError(f"a CPU kernel cannot take {tensor.dtype} with strides {tensor.strides} on {tensor.place}")


def address(tensor: paddle.Tensor) -> int:
    return tensor.data_ptr() or _refuse(tensor)


def pointer(tensor: paddle.Tensor | None, dtype: paddle.dtype = FLOAT32) -> int | None:
    if tensor is None:
        return None
    return (tensor.dtype == dtype and tensor.is_contiguous() and tensor.data_ptr()) or _refuse(tensor)


def indices(tensor: paddle.Tensor | None) -> int | None:
    """`takes` sees to the place of floating-point tensors, and this to that of int64 ones."""
    return pointer(tensor, paddle.int64) if tensor is None or tensor.place.is_cpu_place() else _refuse(tensor)


def array(tensor: paddle.Tensor | None) -> Array:
    if tensor is None:
        return ABSENT
    half = _IS_HALF.get(tensor.dtype)
    return Array((half is not None and tensor.is_contiguous() and tensor.data_ptr()) or _refuse(tensor), half)


def array_from(tensor: paddle.Tensor | None, offset: int) -> Array:
    """`array`, without its first `offset` elements."""
    whole = array(tensor)
    return whole if tensor is None else Array(whole.data + offset * tensor.element_size(), whole.bfloat16)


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
