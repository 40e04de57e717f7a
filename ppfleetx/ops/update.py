"""Kernels for the weight update."""

from __future__ import annotations

import math
from collections.abc import Iterable

import paddle


def sum_of_squares(tensors: Iterable[paddle.Tensor]) -> paddle.Tensor:
    """A float64 scalar, which is not finite if any element is not."""
    total = paddle.zeros([], "float64")
    for tensor in tensors:
        total = total + tensor.detach().cast("float64").square().sum()
    return total


def has_fused_adamw() -> bool:
    return False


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
    with paddle.no_grad():
        grad = grad * gradient_scale
        moment1.scale_(beta1).add_(grad * (1 - beta1))
        moment2.scale_(beta2).add_(grad.square() * (1 - beta2))
        step = moment1 / (moment2.sqrt() / math.sqrt(1 - beta2_pow) + epsilon)
        param.scale_(1 - lr * decay).subtract_(step * (lr / (1 - beta1_pow)))
