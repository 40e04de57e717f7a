"""A CPU tensor's bytes, whatever its dtype and strides."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator

import numpy as np
import paddle


def elements(tensor: paddle.Tensor) -> np.ndarray:
    """A view with one opaque item per element. It is valid while the tensor keeps its memory."""
    width = tensor.element_size()
    item = np.dtype(f"u{width}" if width <= 8 else f"V{width}")
    if 0 in tensor.shape:
        return np.empty(tensor.shape, item)
    if not tensor._is_initialized():
        raise ValueError(f"The tensor {tensor.name} has no memory, so it cannot be exchanged.")
    strides = tensor.strides
    span = 1 + sum((length - 1) * stride for length, stride in zip(tensor.shape, strides, strict=True))
    buffer = (ctypes.c_char * (span * width)).from_address(tensor.data_ptr())
    return np.ndarray(tensor.shape, item, buffer, strides=[stride * width for stride in strides])


def as_bytes(array: np.ndarray) -> memoryview:
    """A view of a contiguous array."""
    return array.reshape(-1).view(np.uint8).data


def copy_of(tensor: paddle.Tensor) -> paddle.Tensor:
    """A contiguous copy, outside autograd."""
    copy = paddle.empty(tensor.shape, tensor.dtype)
    elements(copy)[...] = elements(tensor)
    return copy


def fill(tensor: paddle.Tensor, values: np.ndarray) -> None:
    elements(tensor)[...] = values.reshape(tensor.shape)


@contextlib.contextmanager
def contiguous(tensor: paddle.Tensor) -> Iterator[paddle.Tensor]:
    """Stands in for strided tensors, which Paddle's groups refuse: work on a copy, and write it back."""
    if tensor.is_contiguous():
        yield tensor
    else:
        copy = copy_of(tensor)
        yield copy
        fill(tensor, elements(copy))
