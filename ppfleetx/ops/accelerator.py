"""Paddle's fused GPU operations. These calls follow the source of Paddle 3.3.1, and have not been run on a GPU."""

from __future__ import annotations

import weakref
from typing import Any

import paddle
import paddle.nn.functional as F
from paddle.autograd import PyLayer

from ppfleetx.errors import ConfigError
from ppfleetx.ops import plain
from ppfleetx.ops.policy import HALF_TYPES, Policy, cast, is_whole_parameter, kept_casts, state


def takes(x: paddle.Tensor) -> bool:
    return paddle.in_dynamic_mode() and x.place.is_gpu_place()


def product_dtype() -> paddle.dtype:
    if state.settings is not None:
        dtype, level, _, black = state.settings
        return Policy.of(dtype, level, frozenset(black)).product
    # The caller may have entered `paddle.amp` directly.
    probe = paddle.zeros([1, 1])
    return plain.matmul(probe, probe).dtype


class _Cast:
    def __init__(self, tensor: paddle.Tensor) -> None:
        self.tensor = tensor


class _SharedCast(PyLayer):
    """One cast of a weight for all the micro-batches that await their backward pass, where `paddle.amp` keeps one each.

    It lives only as long as they do, so it is not left over after an update.
    """

    @staticmethod
    def forward(ctx: Any, weight: paddle.Tensor, dtype: paddle.dtype) -> paddle.Tensor:
        key = id(weight), dtype
        ctx.cast = kept_casts[key]() if key in kept_casts else None
        if ctx.cast is None:
            ctx.cast = _Cast(weight.cast(dtype))
            kept_casts[key] = weakref.ref(ctx.cast)
        return ctx.cast.tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: paddle.Tensor) -> paddle.Tensor:
        ctx.cast = None
        return gradient.cast("float32")


def operand(weight: paddle.Tensor) -> paddle.Tensor:
    """A weight, ready for a product under `autocast`."""
    if state.settings is None or not (paddle.in_dynamic_mode() and is_whole_parameter(weight)):
        return weight
    dtype = product_dtype()
    return _SharedCast.apply(weight, dtype) if dtype != weight.dtype == paddle.float32 else weight


def swiglu(gate_up: paddle.Tensor) -> paddle.Tensor:
    from paddle.incubate.nn import functional as fused

    return fused.swiglu(gate_up)


def rms_norm(x: paddle.Tensor, weight: paddle.Tensor, epsilon: float) -> paddle.Tensor:
    if not hasattr(F, "rms_norm"):  # It came with Paddle 3.3.
        return plain.rms_norm(x, weight, epsilon)
    result = F.rms_norm(x, weight.shape, weight, epsilon)
    return result[0] if isinstance(result, tuple | list) else result


def rotary(x: paddle.Tensor, cos: paddle.Tensor, sin: paddle.Tensor) -> paddle.Tensor:
    from paddle.incubate.nn import functional as fused

    # The kernel takes one table of [1, length, 1, dim] in x's type, so rows with their own angles become one long row.
    rows = x if cos.shape[0] == 1 else x.reshape([1, -1, *x.shape[2:]])
    cos, sin = (cast(paddle.concat([t, t], axis=-1), x.dtype).reshape([1, -1, 1, x.shape[3]]) for t in (cos, sin))
    # In Paddle, "neox" means pairs of neighbours; False pairs the two halves.
    rotated = fused.fused_rotary_position_embedding(rows, sin=sin, cos=cos, use_neox_rotary_style=False)
    return rotated[0].reshape(x.shape)


def first_blind_queries(starts: paddle.Tensor) -> paddle.Tensor:
    """`starts` as FlashMask takes it: for each key, the first later query that may not see it."""
    batch, length = starts.shape
    positions = paddle.arange(length, dtype="int64").expand([batch, length])
    visible_from = paddle.minimum(starts.cast("int64"), positions)
    return paddle.searchsorted(visible_from, positions, out_int32=True, right=True).reshape([batch, 1, length, 1])


def _flash_obstacle(q: paddle.Tensor) -> str | None:
    if q.dtype not in HALF_TYPES.values():
        return "it needs Engine.mix_precision.enable: true"
    if q.shape[3] % 8 or q.shape[3] > 256:
        return f"its heads must be a multiple of 8 and at most 256 wide, not {q.shape[3]}"
    if paddle.device.cuda.get_device_capability()[0] < 8:
        return "it needs a GPU of compute capability 8.0 or later"
    return None


def attention(
    q: paddle.Tensor,
    k: paddle.Tensor,
    v: paddle.Tensor,
    causal: bool,
    starts: paddle.Tensor | None,
    dropout: float,
    scale: float,
    implementation: str,
) -> paddle.Tensor:
    dtype = product_dtype()
    if scale != q.shape[3] ** -0.5:  # FlashAttention 2 has no argument for it.
        q = q * (scale * q.shape[3] ** 0.5)
    q, k, v = (cast(x, dtype) for x in (q, k, v))
    obstacle = _flash_obstacle(q)
    if obstacle and implementation.startswith("flash"):
        raise ConfigError(f"Model.attn_implementation is {implementation}, but {obstacle}. Or set it to auto.")
    square = q.shape[1] == k.shape[1]
    if causal and square and not obstacle and implementation != "sdpa":
        blind = None if starts is None else first_blind_queries(starts)
        return F.flashmask_attention(q, k, v, blind, dropout=dropout, causal=True)
    k, v = plain.repeat_heads(k, q.shape[2]), plain.repeat_heads(v, q.shape[2])
    if starts is None and (square or not causal or q.shape[1] == 1):
        return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=causal and square)
    # `is_causal` lines up the first query with the first key, so a cache needs the mask written out.
    visible = plain.visible_keys(q, k, causal, starts).expand([q.shape[0], 1, q.shape[1], k.shape[1]])
    mask = paddle.where(visible, paddle.zeros([], dtype), paddle.full([], float("-inf"), dtype))
    return F.scaled_dot_product_attention(q, k, v, attn_mask=mask, dropout_p=dropout)
