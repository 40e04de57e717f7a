"""Sends a user's own products on CPU through our kernels and precision, which `paddle.amp` does not do there.

It also steers their other layers around Paddle's faults with frozen weights.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import paddle

from ppfleetx import paddle_private as private
from ppfleetx.ops import reference
from ppfleetx.ops.cpu import memory
from ppfleetx.ops.cpu.linear import Form, general_product
from ppfleetx.ops.precision import on_cpu, rounded, state, widened

_FLOATS = (paddle.float32, paddle.bfloat16, paddle.float16)
_LEAST_NATIVE_WORK = 2**22
"""Multiplications in a product. Below this, Paddle's own call is quicker."""
_NEEDING_ALL_GRADIENTS = {
    "layer_norm": (0, 1, 2),
    "instance_norm": (0, 1, 2),
    "batch_norm": (0, 3, 4),
    "prelu": (0, 1),
    "rnn": (0, 2),
}
_lock = threading.Lock()
_depth = 0
_originals: list[tuple[Any, str, Any]] = []


def _applies(*operands: Any) -> bool:
    """Other threads, such as a data loader's, share the replaced functions but not the policy."""
    return state.settings is not None and all(
        isinstance(operand, paddle.Tensor) and operand.dtype in _FLOATS and on_cpu(operand) for operand in operands
    )


def _product(x: paddle.Tensor, weight: paddle.Tensor, bias: paddle.Tensor | None, transposed: bool) -> paddle.Tensor:
    """Float32 comes back whatever the precision, as the caller's next op may have no other CPU kernel."""
    dtype = state.policy.product
    x, weight = widened(x), widened(weight)
    if memory.takes(x, weight) and memory.size(x) * weight.shape[not transposed] >= _LEAST_NATIVE_WORK:
        if dtype == paddle.float16:
            x, weight = rounded(x, dtype), rounded(weight, dtype)
        operands = dtype if dtype == paddle.bfloat16 else paddle.float32
        y = general_product(x, weight, Form(None, transposed, operands, paddle.float32))
    else:
        y = reference.matmul(rounded(x, dtype), rounded(weight, dtype), transpose_y=transposed)
    return rounded(y if bias is None else y + widened(bias), dtype)


def _linear(original: Callable[..., Any]) -> Callable[..., Any]:
    def linear(x: Any, weight: Any, bias: Any = None) -> Any:
        if not _applies(x, weight):
            return original(x, weight, bias)
        if weight.ndim == 2 and x.shape[-1:] == weight.shape[:1] and (bias is None or bias.shape == weight.shape[1:]):
            return _product(x, weight, bias, False)
        return _rounding(original, "product")(x, weight, bias)

    return linear


def _rounding(original: Callable[..., Any], kind: str) -> Callable[..., Any]:
    def operation(x: Any, y: Any, *args: Any, **kwargs: Any) -> Any:
        if not _applies(x, y):
            return original(x, y, *args, **kwargs)
        dtype = getattr(state.policy, kind)
        return rounded(original(rounded(x, dtype), rounded(y, dtype), *args, **kwargs), dtype)

    return operation


def _matmul(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def matmul(*args: Any, **kwargs: Any) -> Any:
        operands: list[Any] = [*args[:2], *(kwargs.get(name) for name in ("x", "y")[len(args) :])]
        if not _applies(*operands) or kwargs.get("out") is not None:
            return original(*args, **kwargs)
        x, y = operands
        named = {key: value for key, value in kwargs.items() if key not in ("x", "y")}
        options = dict(zip(("transpose_x", "transpose_y"), args[2:], strict=False)) | named
        transposed = bool(options.get("transpose_y"))
        if x.ndim >= 2 and y.ndim == 2 and not options.get("transpose_x") and x.shape[-1] == y.shape[transposed]:
            return _product(x, y, None, transposed)
        return _rounding(original, "product")(x, y, *args[2:], **named)

    return matmul


def _with_all_gradients(original: Callable[..., Any], places: tuple[int, ...]) -> Callable[..., Any]:
    """These CPU kernels give wrong gradients, or crash, unless they compute all. `places` are the input and weights."""

    def operation(*args: Any) -> Any:
        arguments, operands = list(args), paddle.utils.flatten([args[place] for place in places])
        learns = any(one is not None and not one.stop_gradient for one in operands)
        if not (learns and paddle.is_grad_enabled() and _applies(args[0])):
            return original(*args)
        if len(places) == 3 and (args[places[1]] is None) != (args[places[2]] is None):
            scale, bias = (args[place] for place in places[1:])
            arguments[places[1]] = paddle.ones_like(bias) if scale is None else scale
            arguments[places[2]] = paddle.zeros_like(scale) if bias is None else bias
        for place in places:
            arguments[place] = paddle.utils.map_structure(_taking_gradient, arguments[place])
        return original(*arguments)

    return operation


def _taking_gradient(tensor: paddle.Tensor | None) -> paddle.Tensor | None:
    if tensor is not None and tensor.stop_gradient:
        tensor = tensor.detach()
        tensor.stop_gradient = False
    return tensor


def _replacements() -> Iterator[tuple[Any, str, Callable[[Any], Any]]]:
    # `F.linear` and `F.conv2d` are replaced one level down, so that a name imported earlier is covered too.
    yield private.operators, "linear", _linear
    yield private.operators, "conv2d", functools.partial(_rounding, kind="convolution")
    for name, places in _NEEDING_ALL_GRADIENTS.items():
        yield private.operators, name, functools.partial(_with_all_gradients, places=places)
    for owner in (paddle, paddle.Tensor):
        for name in ("matmul", "mm", "bmm"):
            yield owner, name, _matmul
    yield paddle.Tensor, "__matmul__", _matmul


@contextlib.contextmanager
def routed() -> Iterator[None]:
    """Replace Paddle's functions until the last such context ends."""
    global _depth
    with _lock:
        if _depth == 0:
            for owner, name, wrap in _replacements():
                _originals.append((owner, name, getattr(owner, name)))
                setattr(owner, name, wrap(getattr(owner, name)))
        _depth += 1
    try:
        yield
    finally:
        with _lock:
            _depth -= 1
            while _depth == 0 and _originals:
                setattr(*_originals.pop())
