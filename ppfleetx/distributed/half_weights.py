"""Weights in half precision: which ones, and how their float32 values are kept."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import paddle
from paddle import nn

from ppfleetx import device, ops
from ppfleetx import paddle_private as private
from ppfleetx.config import Config
from ppfleetx.log import notice
from ppfleetx.ops import layers
from ppfleetx.ops.cpu import memory
from ppfleetx.ops.experts.layer import Stack
from ppfleetx.ops.precision import HALF_TYPES, KINDS, cast, widened


def dtype_for(module: nn.Layer, config: Config) -> paddle.dtype:
    """The type in which the module's matrices are stored."""
    settings = config.Engine.mix_precision
    if not (getattr(module, "half_weights", False) and settings.enable and settings.level == "O2"):
        return paddle.float32
    is_emulated = device.is_cpu() and settings.dtype == "float16"
    if is_emulated or KINDS["product"].intersection(settings.custom_black_list or ()):
        return paddle.float32
    return HALF_TYPES.get(settings.dtype, paddle.float32)


def matrices(module: nn.Layer) -> set[int]:
    """The identities of the weights that only matmuls and lookups read."""
    found: dict[int, bool] = {}
    for layer in module.sublayers(include_self=True):
        takes_half = isinstance(layer, nn.Linear | layers.Embedding | layers.OutputHead | Stack)
        for key, weight in private.own_parameters.of(layer).items():
            fits = takes_half and key == "weight" and weight is not None and weight.dtype == paddle.float32
            found[id(weight)] = found.get(id(weight), True) and fits and 0 not in weight.shape
    return {identity for identity, fits in found.items() if fits}


def converted(tensor: paddle.Tensor, dtype: paddle.dtype) -> paddle.Tensor:
    """Outside autograd. It shares memory with a tensor that has this type already."""
    tensor = tensor.detach()
    if tensor.dtype != dtype and dtype in (paddle.float32, paddle.bfloat16) and memory.takes(tensor):
        return memory.convert(tensor, dtype)
    return cast(tensor, dtype)


def share(tensor: paddle.Tensor, source: paddle.Tensor) -> None:
    """Give the tensor the memory, shape and type of `source`. Whatever refers to it follows."""
    private.share_data_with(tensor.get_tensor(), source.get_tensor())


def accept_float32(weight: paddle.Tensor, write: Callable[[paddle.Tensor, paddle.Tensor], None]) -> None:
    """Have `set_value`, `set_state_dict` and `copy_` call `write(weight, values)`.

    Paddle's own refuse another type, and its `copy_` leaves no trace by which a master could follow.
    """
    reference = weakref.ref(weight)

    def set_value(values: Any) -> None:
        weight: Any = reference()
        if list(values.shape) != weight.shape:
            raise ValueError(f"cannot set a weight of shape {weight.shape} to values of shape {list(values.shape)}")
        is_tensor = isinstance(values, paddle.Tensor)
        write(weight, device.to_tensor(widened(values).numpy() if is_tensor else values, "float32"))
        ops.weights_changed()

    def copy_(values: paddle.Tensor, *_: Any, **__: Any) -> Any:
        set_value(values)
        return reference()

    vars(weight).update(set_value=set_value, copy_=copy_)


# A frozen weight needs no master. If rounding loses bits, its float32 values wait on the host as `unrounded`.


def narrow(weight: paddle.Tensor, dtype: paddle.dtype) -> None:
    def write(weight: paddle.Tensor, values: paddle.Tensor) -> None:
        half = converted(values, dtype)
        weight.unrounded = unrounded(values, half)
        share(weight, half)

    write(weight, weight.detach())
    accept_float32(weight, write)


def unrounded(values: paddle.Tensor, half: paddle.Tensor) -> np.ndarray | None:
    return None if bool((converted(half, paddle.float32) == values).all()) else values.numpy()


def is_narrowed(weight: paddle.Tensor) -> bool:
    return hasattr(weight, "unrounded")


def widen(weight: paddle.Tensor) -> None:
    share(weight, with_all_bits(weight))
    del weight.unrounded, weight.set_value, weight.copy_


def with_all_bits(weight: paddle.Tensor) -> paddle.Tensor:
    """In float32. What a script has since changed in place has no other bits than its own."""
    now = converted(weight, paddle.float32)
    if (values := getattr(weight, "unrounded", None)) is None:
        return now
    before = device.to_tensor(values)
    return paddle.where(converted(converted(before, weight.dtype), paddle.float32) == now, before, now)


@contextlib.contextmanager
def in_float32(weights: Iterable[paddle.Tensor]) -> Iterator[None]:
    """Meanwhile, frozen weights are as they came."""
    with contextlib.ExitStack() as stack:
        for weight in filter(is_narrowed, weights):
            stack.callback(narrow, weight, weight.dtype)
            widen(weight)
        yield


def widen_state_dict(state_dict: dict[str, Any]) -> None:
    """A layer's hook, so that a script which saves `state_dict()` gets float32."""
    for name, tensor in state_dict.items():
        if tensor.dtype in HALF_TYPES.values() and private.has_memory(tensor):
            if not is_narrowed(tensor):
                notice("state_dict() has weights rounded to half precision. learner.whole_weights() has the masters.")
            state_dict[name] = with_all_bits(tensor)
