"""Makes a process on the stand-in take the branches that only a CUDA build takes.

Paddle's Python stays real, and chooses kernels as it would on a GPU. Each fused kernel that has no CPU version is
replaced by a formula, which refuses what Paddle's C++ source refuses. Fleet and `paddle.amp` still see a custom device.
"""

import collections
import contextlib
import functools
import math
import sys

import paddle
import paddle.nn.functional as F
from paddle import _C_ops
from paddle.base import core
from paddle.base.framework import _dygraph_tracer

calls = collections.Counter()
"""How often each formula has run, by the kernel's name."""

HALVES = (paddle.float16, paddle.bfloat16)


class _Except:
    """A module with a few names changed."""

    def __init__(self, module, **changed):
        self.__dict__.update(changed, _module=module)

    def __getattr__(self, name):
        return getattr(self._module, name)


def _require(condition, words):
    if not condition:
        raise ValueError(f"(InvalidArgument) the CUDA kernel would refuse this call: {words}")


def _capability():
    return paddle.device.cuda.get_device_capability()


@contextlib.contextmanager
def _amp_off():
    tracer = _dygraph_tracer()
    level, tracer._amp_level = tracer._amp_level, core.AmpLevel.O0
    try:
        yield
    finally:
        tracer._amp_level = level


def _amp_cast(name, arguments):
    """What `paddle.amp` does to the inputs of the operation `name`."""
    tracer = _dygraph_tracer()
    floats = [isinstance(x, paddle.Tensor) and x.dtype in (paddle.float32, *HALVES) for x in arguments]
    if tracer._amp_level == core.AmpLevel.O0:
        return arguments
    white, black = tracer._get_amp_op_list()
    promoted = any(is_float and x.dtype == paddle.float32 for x, is_float in zip(arguments, floats, strict=True))
    dtype = "float32" if name not in white and (name in black or promoted) else tracer._amp_dtype
    return [x.astype(dtype) if is_float else x for x, is_float in zip(arguments, floats, strict=True)]


_KERNELS = {}


def _kernel(formula):
    name = formula.__name__

    @functools.wraps(formula)
    def kernel(*arguments):
        calls[name] += 1
        _require(paddle.in_dynamic_mode(), f"{name} was traced, and has no ONNX form")
        _require(not arguments[0].place.is_cpu_place(), f"{name} was given a tensor on the host")
        arguments = _amp_cast(name, arguments)
        with _amp_off():
            return formula(*arguments)

    _KERNELS[name] = kernel
    return kernel


def _scores(q, k, scale):
    k = paddle.repeat_interleave(k.cast("float32"), q.shape[2] // k.shape[2], axis=2)
    return paddle.matmul(q.cast("float32").transpose([0, 2, 1, 3]), k.transpose([0, 2, 3, 1])) * scale


def _hide(scores, hidden):
    return scores + paddle.log1p(-hidden.cast("float32"))


def _later_keys(scores, offset=0):
    queries, keys = scores.shape[-2:]
    return paddle.arange(keys).unsqueeze(0) > paddle.arange(offset, offset + queries).unsqueeze(1)


def _mix(scores, v, dropout):
    weights = F.dropout(F.softmax(scores), dropout)
    values = paddle.repeat_interleave(v.cast("float32"), scores.shape[1] // v.shape[2], axis=2)
    return paddle.matmul(weights, values.transpose([0, 2, 1, 3])).transpose([0, 2, 1, 3]).cast(v.dtype).contiguous()


def _flash_scores(q, k, v, causal):
    _require(_capability() >= (8, 0), "FlashAttention needs compute capability 8.0")
    _require(q.dtype in HALVES and q.dtype == k.dtype == v.dtype, f"FlashAttention is not registered for {q.dtype}")
    _require(q.ndim == 4 and k.shape == v.shape and q.shape[::3] == k.shape[::3], f"shapes {q.shape} and {k.shape}")
    _require(q.shape[2] % k.shape[2] == 0, "the key heads must divide the query heads")
    _require(q.shape[3] % 8 == 0 and q.shape[3] <= 256, f"FlashAttention has no head size {q.shape[3]}")
    scores = _scores(q, k, q.shape[3] ** -0.5)
    return _hide(scores, _later_keys(scores, k.shape[1] - q.shape[1])) if causal else scores


@_kernel
def flash_attn(q, k, v, seed, mask, dropout, causal, return_softmax, is_test, rng_name):
    scores = _flash_scores(q, k, v, causal)
    if mask is not None:
        _require(not causal, "a mask cannot be causal too")
        _require(mask.dtype == q.dtype, "the mask must have the queries' type")
        fits = mask.ndim == 4 and mask.shape[0] == q.shape[0] and mask.shape[1] in (1, q.shape[2])
        _require(fits and mask.shape[2] in (1, q.shape[1]) and mask.shape[3] == k.shape[1], f"a mask of {mask.shape}")
        scores = scores + mask.detach().cast("float32")
    return _mix(scores, v, 0.0 if is_test else dropout), None, None, None


@_kernel
def flashmask_attention(q, k, v, rows, seed, dropout, causal, return_softmax, is_test, rng_name):
    """Python has checked the shape and type of `rows`: for each key, the first query that it is hidden from."""
    if not causal or rows.shape[3] != 1:
        raise NotImplementedError("only FlashMask's causal form with one row index has a formula")
    scores = _flash_scores(q, k, v, causal)
    queries = paddle.arange(q.shape[1], dtype="int32").unsqueeze(1)
    scores = _hide(scores, queries >= rows.transpose([0, 1, 3, 2]))
    return _mix(scores, v, 0.0 if is_test else dropout), None, None, None


@_kernel
def memory_efficient_attention(q, k, v, bias, starts_q, starts_k, diagonal, lengths, most_q, most_k, *options):
    causal, dropout, scale, is_test = options
    types = (paddle.float32, *HALVES) if _capability() >= (8, 0) else (paddle.float32, paddle.float16)
    _require(q.dtype in types and q.dtype == k.dtype == v.dtype, f"no memory-efficient kernel for {q.dtype}")
    _require(q.shape[2:] == k.shape[2:], "each query head needs its own keys")
    alignment = 16 // q.element_size() if _capability() >= (8, 0) else 1
    _require(q.shape[3] % alignment == 0, f"the head size must be a multiple of {alignment}")
    scores = _scores(q, k, q.shape[3] ** -0.5 if scale < 0 else scale)
    if causal:  # This kernel lines up the first query with the first key.
        scores = _hide(scores, _later_keys(scores))
    if bias is not None:
        _require(bias.dtype == q.dtype, "the bias must have the queries' type")
        fits = bias.shape[:-2] in ([], [1, 1], scores.shape[:2]) and bias.shape[-2:] == scores.shape[2:]
        _require(fits and k.shape[1] % alignment == 0, f"a bias of shape {bias.shape}")
        scores = scores + bias.cast("float32")
    # It takes a block of keys at a time, and subtracts the highest score so far, in base 2. If the first block
    # leaves that at minus infinity, the row is NaN for good.
    highest = scores.detach()[..., : 64 if q.shape[3] <= 64 else 128].max(-1, keepdim=True) * math.log2(math.e)
    poison = (highest - highest).transpose([0, 2, 1, 3]).cast(v.dtype)
    return _mix(scores, v, 0.0 if is_test else dropout) + poison, None, None


@_kernel
def variable_length_memory_efficient_attention(q, k, v, lengths, key_lengths, mask, scale, causal, cached):
    """For inference: it has no gradient and no dropout, and reads only the first `key_lengths` keys."""
    q, k, v = (x.detach().transpose([0, 2, 1, 3]) for x in (q, k, v))
    scores = _scores(q, k, float(scale)) + mask.cast("float32")
    scores = _hide(scores, paddle.arange(k.shape[1], dtype="int32") >= key_lengths.reshape([-1, 1, 1, 1]))
    return _mix(scores, v, 0.0).transpose([0, 2, 1, 3])


@_kernel
def fused_softmax_mask_upper_triangle(x):
    length = x.shape[3]
    _require(x.shape[2] == length and 32 <= length <= 16384, f"a causal softmax over {x.shape}")
    _require(length % (8 if length <= 128 else 4) == 0, f"a causal softmax cannot split {length} rows into blocks")
    return F.softmax(_hide(x.cast("float32"), _later_keys(x))).cast(x.dtype)


@_kernel
def fused_rotary_position_embedding(q, k, v, sin, cos, positions, neighbours, time_major, base):
    if sin is None or positions is not None or time_major:
        raise NotImplementedError("only rotation by given tables has a formula")
    _, length, _, dim = q.shape
    _require(dim % 2 == 0, "the head size must be even")
    _require(sin.shape == cos.shape and sin.shape in ([length, dim], [1, length, 1, dim]), f"tables of {sin.shape}")
    _require(sin.dtype == cos.dtype == q.dtype, "the tables must have the queries' type")
    sin, cos = (table.detach().cast("float32").reshape([1, length, 1, dim]) for table in (sin, cos))

    def rotate(x):
        pairs = x.cast("float32").reshape([0, 0, 0, -1, 2] if neighbours else [0, 0, 0, 2, -1])
        first, second = paddle.unbind(pairs, 4 if neighbours else 3)
        turned = paddle.stack([-second, first], 4 if neighbours else 3).reshape(x.shape)
        return (x.cast("float32") * cos + turned * sin).cast(x.dtype)

    return tuple(None if x is None else rotate(x) for x in (q, k, v))


@_kernel
def rms_norm(x, weight, shape, epsilon):
    _require(x.shape[-len(shape) :] == list(shape) == weight.shape, f"a weight of {weight.shape} for {x.shape}")
    _require(x.dtype == weight.dtype, "the weight must have the input's type")
    wide = x.cast("float32")
    root = (wide.square().mean(list(range(-len(shape), 0)), keepdim=True) + epsilon).sqrt()
    return (wide / root * weight.cast("float32")).cast(x.dtype), 1 / root.detach()


def _sdpa_of_3_2(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, training=True):
    """The kernels that Paddle 3.2.2 chooses on a GPU."""
    dim, capability = query.shape[3], _capability()
    if attn_mask is None and dim > 256:  # It forgets `is_causal` here.
        return _C_ops.memory_efficient_attention(query, key, value, *[None] * 5, -1, -1, False, dropout_p, -1, False)[0]
    too_wide = (8, 6) <= capability <= (8, 9) and not query.stop_gradient and dim > 192 and (dim <= 224 or dropout_p)
    if attn_mask is None or (query.dtype in HALVES and capability >= (8, 0) and dim <= 256 and not too_wide):
        return _C_ops.flash_attn(query, key, value, None, attn_mask, dropout_p, is_causal, False, not training, "")[0]
    lengths = paddle.full([query.shape[0]], query.shape[1], "int32")
    operands = (x.transpose([0, 2, 1, 3]) for x in (query, key, value))
    kernel = _C_ops.variable_length_memory_efficient_attention
    return kernel(*operands, lengths, lengths, attn_mask, dim**-0.5, False, 0).transpose([0, 2, 1, 3])


def _flags(names):
    """`paddle.get_flags`, with the defaults of the flags that only a CUDA build has."""
    names = [names] if isinstance(names, str) else names
    cuda = {"FLAGS_cudnn_deterministic": False, "FLAGS_flash_attn_version": 2}
    return {name: cuda[name] if name in cuda else paddle.get_flags(name)[name] for name in names}


@functools.cache
def _newer_functions():
    names = ("scaled_dot_product_attention", "rms_norm", "swiglu")
    return {name: getattr(F, name) for name in names if hasattr(F, name)}


def force(capability=(9, 0), paddle_3_2=False):
    """From now on, act as a CUDA build on a GPU of this compute capability. It may be called again, with other options.

    `paddle_3_2` puts that release's SDPA in place of the installed one, and removes the functions that it lacks.
    """
    from ppfleetx.ops import gpu

    gpu.takes = lambda x: paddle.in_dynamic_mode() and not x.place.is_cpu_place()
    paddle.device.cuda.get_device_capability = lambda device=None: capability
    for name, kernel in _KERNELS.items():
        setattr(_C_ops, name, kernel)
    sys.modules["paddle.amp.auto_cast"]._is_custom_device_bfloat16_supported = lambda: capability >= (8, 0)

    base = _Except(paddle.base, framework=_Except(paddle.base.framework, get_flags=_flags))
    as_cuda = _Except(
        paddle, is_compiled_with_cuda=lambda: True, get_device=lambda: "gpu:0", get_flags=_flags, base=base
    )
    attention = sys.modules["paddle.nn.functional.flash_attention"]
    sys.modules["paddle.nn.functional.common"].paddle = attention.paddle = as_cuda
    attention._get_arch_info = lambda: 10 * capability[0] + capability[1]
    if sdpa := sys.modules.get("paddle.nn.functional.sdpa"):
        sdpa.paddle = _Except(
            as_cuda,
            is_compiled_with_custom_device=lambda name: False,
            cuda=_Except(paddle.cuda, is_available=lambda: True),
            device=_Except(paddle.device, is_bf16_supported=lambda including_emulation: capability >= (8, 0)),
        )
        paddle.nn.attention.sdpa._set_enabled_backends(list(sdpa.SDPBackend))
        sdpa.SDPParams.device_id = (0, 0, 0)
        sdpa._config.clear()
        for function in vars(sdpa).values():
            if isinstance(function, functools._lru_cache_wrapper):
                function.cache_clear()

    vars(F).update(_newer_functions())
    if paddle_3_2 and sdpa:
        F.scaled_dot_product_attention = _sdpa_of_3_2
        del F.rms_norm, F.swiglu
