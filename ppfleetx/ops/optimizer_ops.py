"""Kernels for the weight update."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterable

import paddle

from ppfleetx import device
from ppfleetx.ops.cpu.memory import array, dense, pointer, size, takes
from ppfleetx.ops.native.library import kernels
from ppfleetx.ops.precision import widened


def sum_of_squares(tensors: Iterable[paddle.Tensor]) -> paddle.Tensor:
    """A float64 scalar, which is not finite if any element is not."""
    total, parts = ctypes.c_double(), []
    for tensor in tensors:
        if takes(tensor):
            values = dense(tensor)
            kernels().add_squares(size(values), array(values), ctypes.byref(total))
        elif tensor.place.is_cpu_place():
            parts.append(tensor.detach().cast("float64").square().sum())
        else:
            parts.append(paddle.linalg.vector_norm(widened(tensor.detach())).cast("float64").square())
    return paddle.add_n([paddle.full([], total.value, "float64"), *parts])


def has_fused_adamw() -> bool:
    """Whether `adamw_` is one native pass, and so faster than Paddle's own optimizer."""
    return device.is_cpu() and kernels() is not None


def adamw_(
    param: paddle.Tensor,
    grad: paddle.Tensor,
    moment1: paddle.Tensor,
    moment2: paddle.Tensor,
    *,
    lr: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    decay: float,
    beta1_pow: float,
    beta2_pow: float,
    gradient_scale: float = 1.0,
) -> None:
    """Paddle's AdamW update in place, on `grad * gradient_scale`. At step t, `beta1_pow` is `beta1 ** t`."""
    tensors = param, grad, moment1, moment2
    if any(tensor.shape != param.shape for tensor in tensors):
        raise ValueError(f"adamw_ needs tensors of one shape, not {[tensor.shape for tensor in tensors]}")
    if takes(*tensors) and all(tensor.dtype == paddle.float32 and tensor.is_contiguous() for tensor in tensors):
        settings = lr, beta1, beta2, epsilon, decay, beta1_pow, beta2_pow, gradient_scale
        kernels().adamw(size(param), *map(pointer, tensors), *settings)
        return
    with paddle.no_grad():
        grad = widened(grad) * gradient_scale
        moment1.scale_(beta1).add_(grad * (1 - beta1))
        moment2.scale_(beta2).add_(grad.square() * (1 - beta2))
        step = moment1 / (moment2.sqrt() / math.sqrt(1 - beta2_pow) + epsilon)
        param.scale_(1 - lr * decay).subtract_(step * (lr / (1 - beta1_pow)))
