"""Products, norms and elementwise operations: each checks its arguments and picks a kernel."""

from __future__ import annotations

import paddle
import paddle.nn.functional as F

from ppfleetx.ops import bounds, fusion, gpu, reference
from ppfleetx.ops.cpu import linear as cpu_linear
from ppfleetx.ops.cpu import rows as cpu_rows
from ppfleetx.ops.cpu.memory import takes
from ppfleetx.ops.precision import HALF_TYPES, cast, on_cpu, rounded, state, widened


def to_float32(x: paddle.Tensor) -> paddle.Tensor:
    """What Paddle's own kernels can take: on CPU they have next to none for half precision."""
    return widened(x)


def product(
    x: paddle.Tensor,
    weight: paddle.Tensor,
    bias: paddle.Tensor | None = None,
    activation: str | None = None,
    *,
    transposed: bool = False,
    dtype: paddle.dtype | None = None,
) -> paddle.Tensor:
    """`linear`, also for a weight stored as [out, in]. `dtype` is the result's, where the policy's will not do."""
    if activation not in reference.ACTIVATIONS:
        raise ValueError(f"unknown activation {activation!r}; use one of {list(reference.ACTIVATIONS)}")
    shape = weight.shape
    fits = len(shape) == 2 and x.shape[-1:] == [shape[transposed]]
    if not (fits and (bias is None or bias.shape == [shape[not transposed]])) and paddle.in_dynamic_mode():
        given = f"input {x.shape}, weight {shape} and bias {None if bias is None else bias.shape}"
        raise ValueError(f"the shapes of a linear layer do not fit: {given}")
    policy = state.policy
    if takes(x, weight, bias) and policy.product != paddle.float16:
        form = cpu_linear.Form(activation, transposed, policy.product, dtype or policy.activation)
        weight = weight if weight.dtype == policy.product else widened(weight)
        return cpu_linear.linear(x, weight, None if bias is None else widened(bias), form)
    if not on_cpu(x):
        x, weight = gpu.operands(x, weight)
        # A CUDA build would trace `F.linear` as `linear_v2`, which has no ONNX form.
        if not transposed and paddle.in_dynamic_mode() and fusion.is_on("linear"):
            y = F.linear(x, weight, bias)
        else:
            y = reference.matmul(x, weight, transpose_y=transposed)
            y = y if bias is None else y + cast(bias, y.dtype)
        y = reference.ACTIVATIONS[activation](y)
        return y if dtype is None else cast(y, dtype)
    x, weight = rounded(x, policy.product), rounded(weight, policy.product)
    if takes(x, weight, bias):
        y = cpu_linear.linear(x, weight, bias, cpu_linear.Form(None, transposed, paddle.float32, paddle.float32))
    else:
        y = reference.matmul(x, weight, transpose_y=transposed)
        y = y if bias is None else y + bias
    y = reference.ACTIVATIONS[activation](rounded(y, policy.product))
    return y if y.dtype == paddle.float64 else cast(y, dtype or policy.activation)


def linear(
    x: paddle.Tensor, weight: paddle.Tensor, bias: paddle.Tensor | None = None, activation: str | None = None
) -> paddle.Tensor:
    """`activation(x @ weight + bias)`, with `weight` as [in, out]."""
    return product(x, weight, bias, activation)


def add(a: paddle.Tensor, b: paddle.Tensor) -> paddle.Tensor:
    """The float32 sum of activations of any precision, with broadcasting."""
    if takes(a, b) and a.shape == b.shape:
        return cpu_rows.add(a, b)
    return widened(a) + widened(b)


def dropout(x: paddle.Tensor, p: float, training: bool = True) -> paddle.Tensor:
    if not 0 <= p <= 1:
        raise ValueError(f"a dropout probability must lie between 0 and 1, not {p}")
    if p == 0 or not training:
        return x
    return cpu_rows.dropout(x, p) if takes(x) else F.dropout(x, p)


def swiglu(gate_up: paddle.Tensor) -> paddle.Tensor:
    """`silu(gate) * up`, where the last axis holds [gate | up]."""
    return glu(gate_up, "silu")


def glu(gate_up: paddle.Tensor, activation: str) -> paddle.Tensor:
    """`swiglu` with any activation."""
    if gate_up.shape[-1] % 2:
        raise ValueError(f"a gated activation needs an even last axis, not shape {gate_up.shape}")
    if takes(gate_up):
        return cpu_rows.glu(gate_up, activation)
    if activation != "silu":
        gate, up = paddle.split(widened(gate_up), 2, axis=-1)
        return cast(reference.ACTIVATIONS[activation](gate) * up, gate_up.dtype)
    if gpu.fuses("swiglu", gate_up):
        return gpu.swiglu(gate_up)
    return cast(reference.swiglu(widened(gate_up)), gate_up.dtype)


def embedding(ids: paddle.Tensor, weight: paddle.Tensor) -> paddle.Tensor:
    count = weight.shape[0]

    def message(lowest: int, highest: int) -> str:
        wrong = lowest if lowest < 0 else highest
        return f"Id {wrong} is outside an embedding of {count} rows. Check the data's tokens and length."

    ids = bounds.checked(ids, count, message)  # Paddle's own check lets -1 through.
    if on_cpu(ids) and 0 not in ids.shape and takes(weight):
        return cpu_rows.embedding(ids, weight)
    if weight.dtype in HALF_TYPES.values() and paddle.in_dynamic_mode():
        return gpu.half_embedding(ids, weight)
    return F.embedding(ids, weight)


def norm(
    x: paddle.Tensor,
    residual: paddle.Tensor | None,
    weight: paddle.Tensor,
    bias: paddle.Tensor | None,
    epsilon: float,
    centred: bool,
) -> tuple[paddle.Tensor, paddle.Tensor]:
    """Layer norm (`centred`) or RMS norm of `x + residual`, and that sum."""
    if takes(x, residual, weight, bias):
        if x.shape[-1:] != weight.shape or (bias is not None and bias.shape != weight.shape):
            raise ValueError(f"a norm with weights of shape {weight.shape} cannot take an input of shape {x.shape}")
        form = cpu_rows.NormForm(epsilon, centred, state.policy.activation)
        if residual is not None and residual.shape != x.shape:
            return norm(add(x, residual), None, weight, bias, epsilon, centred)
        return cpu_rows.norm(x, residual, weight, bias, form)
    total = widened(x) if residual is None else add(x, residual)
    if centred:
        normed = reference.layer_norm(total, weight, bias, epsilon, on_cpu(x) or fusion.is_on("layer_norm"))
    else:
        normed = (gpu.rms_norm if gpu.fuses("rms_norm", x) else reference.rms_norm)(total, weight, epsilon)
    return (cast(normed, state.policy.activation) if on_cpu(x) and normed.dtype == paddle.float32 else normed), total
