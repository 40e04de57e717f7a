"""Operations on an accelerator. The fused CUDA calls follow Paddle's source, and have not been run on a GPU."""

from __future__ import annotations

import inspect
import weakref
from typing import Any

import paddle
import paddle.nn.functional as F
from paddle.autograd import PyLayer

from ppfleetx import log
from ppfleetx.errors import ConfigError
from ppfleetx.ops import fusion, paddle_amp, reference
from ppfleetx.ops.cpu.autograd import needs_gradient
from ppfleetx.ops.precision import HALF_TYPES, cast, gradient_slot, is_whole_parameter, kept_casts, state, widened


def takes(x: paddle.Tensor) -> bool:
    return paddle.in_dynamic_mode() and x.place.is_gpu_place()


def fuses(name: str, x: paddle.Tensor) -> bool:
    """Whether the CUDA kernel of this name is there for `x`, and not switched off."""
    return takes(x) and fusion.is_on(name) and not why_unused(name, x)


def why_unused(name: str, x: paddle.Tensor) -> str | None:
    """Why this Paddle or this GPU has no such kernel for `x`."""
    if name == "flashmask":
        return _flash_obstacle(x)
    lacks = not hasattr(F, "rms_norm") if name == "rms_norm" else name == "sdpa" and not _sdpa_is_sound(x)
    return "it needs Paddle 3.3" if lacks else None


class _Cast:
    def __init__(self, tensor: paddle.Tensor) -> None:
        self.tensor = tensor


class _SharedCast(PyLayer):
    """One cast of a weight for all the micro-batches that await their backward pass, where `paddle.amp` keeps one each.

    It lives only as long as they do, so it is not left over after an update.
    """

    @staticmethod
    def forward(ctx: Any, weight: paddle.Tensor, dtype: paddle.dtype) -> paddle.Tensor:
        key = id(weight), dtype, id(state.cast_holder)
        ctx.cast = kept_casts[key]() if key in kept_casts else None
        if ctx.cast is None:
            ctx.cast = _Cast(weight.cast(dtype))
            kept_casts[key] = weakref.ref(ctx.cast)
        if state.cast_holder is not None:
            state.cast_holder[key] = ctx.cast
        return ctx.cast.tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: paddle.Tensor) -> paddle.Tensor:
        ctx.cast = None
        return gradient.cast("float32")


class _HalfEmbedding(PyLayer):
    """Paddle's backward pass would sum a frequent token's gradients in half precision."""

    @staticmethod
    def forward(ctx: Any, ids: paddle.Tensor, weight: paddle.Tensor) -> paddle.Tensor:
        ctx.ids, ctx.weight = ids.flatten().clone(), weight
        return widened(F.embedding(ids, weight))

    @staticmethod
    def backward(ctx: Any, gradient: paddle.Tensor) -> tuple[None, paddle.Tensor | None]:
        slot = gradient_slot(ctx.weight)
        table, accumulate = slot or (paddle.empty(ctx.weight.shape, "float32"), False)
        if not accumulate:
            table.zero_()
        table.index_add_(ctx.ids, 0, gradient.reshape([-1, table.shape[1]]))
        return None, None if slot else table


def half_embedding(ids: paddle.Tensor, weight: paddle.Tensor) -> paddle.Tensor:
    """Float32 rows of a half-precision table."""
    with paddle.amp.auto_cast(enable=False):  # It would widen the whole table for each call.
        return _HalfEmbedding.apply(ids, weight) if needs_gradient(weight) else widened(F.embedding(ids, weight))


def operands(x: paddle.Tensor, weight: paddle.Tensor) -> tuple[paddle.Tensor, paddle.Tensor]:
    """An input and a weight, ready for a product."""
    if not paddle.in_dynamic_mode() or weight.dtype == paddle.float64:
        return x, weight
    if (dtype := paddle_amp.dtype_of("product")) == paddle.float32:
        return widened(x), widened(weight)
    shared = weight.dtype == paddle.float32 and state.settings is not None and is_whole_parameter(weight)
    return x, _SharedCast.apply(weight, dtype) if shared else weight


def swiglu(gate_up: paddle.Tensor) -> paddle.Tensor:
    from paddle.incubate.nn import functional as fused

    return getattr(F, "swiglu", fused.swiglu)(gate_up)  # Paddle 3.3 moved it, and warns at the old place.


def rms_norm(x: paddle.Tensor, weight: paddle.Tensor, epsilon: float) -> paddle.Tensor:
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
        return "it needs Engine.mix_precision.enable: true, without flash_attn in custom_black_list"
    if q.shape[3] % 8 or q.shape[3] > 256:
        return f"its heads must be a multiple of 8 and at most 256 wide, not {q.shape[3]}"
    if paddle.device.cuda.get_device_capability()[0] < 8:
        return "it needs a GPU of compute capability 8.0 or later"
    return None


def _sdpa_is_sound(q: paddle.Tensor) -> bool:
    """Beside FlashAttention, Paddle 3.2's has only a kernel without a gradient, which also misreads a cache."""
    if q.shape[3] <= 192 and not _flash_obstacle(q):  # Some GPUs take wider heads to that other kernel.
        return True
    return "enable_gqa" in inspect.signature(F.scaled_dot_product_attention).parameters  # It came with 3.3's.


def _sdpa(
    q: paddle.Tensor, k: paddle.Tensor, v: paddle.Tensor, causal: bool, starts: paddle.Tensor | None, dropout: float
) -> paddle.Tensor:
    k, v = reference.repeat_heads(k, q.shape[2]), reference.repeat_heads(v, q.shape[2])
    causal = causal and q.shape[1] > 1
    # `is_causal` lines up the first query with the first key, so a cache needs the mask written out. So do odd head
    # sizes, for which it leads to a softmax that refuses most lengths.
    if starts is None and (not causal or (q.shape[1] == k.shape[1] and q.shape[3] % 8 == 0)):
        return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=causal)
    visible = reference.visible_keys(q, k, causal, starts).expand([q.shape[0], 1, q.shape[1], k.shape[1]])
    # The kernels subtract the highest score so far, times log2(e). In a first block that is all hidden, that gives
    # NaN from minus infinity, and from a value so large that the product overflows or rounds by more than 128.
    hidden = paddle.full([], -6e4 if q.dtype == paddle.float16 else -1e7, q.dtype)
    mask = paddle.where(visible, paddle.zeros([], q.dtype), hidden)
    return F.scaled_dot_product_attention(q, k, v, attn_mask=mask, dropout_p=dropout)


def _attention_kernel(q: paddle.Tensor, k: paddle.Tensor, causal: bool, implementation: str) -> str:
    if implementation == "eager":
        return "plain"
    if not takes(q):
        if implementation != "auto":
            log.notice(f"Model.attn_implementation: {implementation} needs CUDA. Attention runs in its plain form.")
        return "plain"
    if implementation.startswith("flash") and (obstacle := _flash_obstacle(q)):
        raise ConfigError(f"Model.attn_implementation is {implementation}, but {obstacle}. Or set it to auto.")
    if causal and q.shape[1] == k.shape[1] and implementation != "sdpa" and fuses("flashmask", q):
        return "flashmask"
    if fuses("sdpa", q):
        return "sdpa"
    if fusion.is_on("sdpa"):
        log.notice("Attention stores its score matrix: without FlashAttention, a fused kernel needs Paddle 3.3.")
    return "plain"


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
    """On any accelerator."""
    dtype = paddle_amp.dtype_of("attention")
    q, k, v = (cast(x, dtype) for x in (q, k, v))
    kernel = _attention_kernel(q, k, causal, implementation)
    with paddle.amp.auto_cast(enable=False):  # The kernel was chosen for this type, so no list may change it.
        if kernel == "plain":
            return reference.attention(q, k, v, causal, starts, dropout, scale, paddle.float32)
        if scale != q.shape[3] ** -0.5:  # FlashAttention 2 has no argument for it.
            q = q * (scale * q.shape[3] ** 0.5)
        if kernel == "sdpa":
            return _sdpa(q, k, v, causal, starts, dropout)
        blind = None if starts is None else first_blind_queries(starts)
        return F.flashmask_attention(q, k, v, blind, dropout=dropout, causal=True)
