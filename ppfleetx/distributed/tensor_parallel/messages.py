"""The precision of tensor-parallel messages."""

from __future__ import annotations

from collections.abc import Callable

import paddle

from ppfleetx.ops.paddle_amp import matmul_dtype
from ppfleetx.ops.precision import cast


def narrowed(
    collective: Callable[[paddle.Tensor], paddle.Tensor], x: paddle.Tensor, half: bool = True
) -> paddle.Tensor:
    """`collective(x)` in the type of `x`. With `half`, it and its gradient travel in the precision of the matmuls."""
    if not half or x.dtype != paddle.float32:
        return collective(x)
    return cast(collective(cast(x, matmul_dtype(x))), x.dtype)
