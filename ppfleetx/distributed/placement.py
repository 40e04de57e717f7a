"""Tensors that were made before the engine chose its device: on the host, or on another accelerator."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.optimizer import Optimizer

from ppfleetx import device
from ppfleetx import paddle_private as private
from ppfleetx.distributed.topology import Axis

# Every backend sends these. Other types, such as complex and bool, travel as bytes.
_SENT_AS_THEY_ARE = (paddle.float32, paddle.float64, paddle.int32, paddle.int64)


def move(tensor: paddle.Tensor) -> None:
    """Put the values on the current device. The tensor stays the same object, so whatever refers to it follows."""
    if tensor.is_dense() and private.has_memory(tensor) and not _is_here(tensor):
        _give_memory(tensor, tensor.numpy())


def move_module(module: nn.Layer) -> None:
    """Its parameters, its buffers of both kinds, and the tensors and layers in its lists, tuples and dictionaries."""
    for tensor in _tensors_in(module, set()):
        move(tensor)


def move_optimizer(optimizer: Optimizer, offloaded: bool) -> None:
    """One that has made a step has state, and a tensor for its rate."""
    for slot, tensors in private.accumulators.of(optimizer).items():
        stays_on_host = offloaded or slot.endswith("_pow_acc")  # Paddle keeps the powers of beta there.
        for tensor in tensors.values():
            if not (stays_on_host and tensor.place.is_cpu_place()):
                move(tensor)
    for tensor in _tensors_in(vars(optimizer), {id(private.accumulators.of(optimizer))}):
        move(tensor)


@paddle.no_grad()
def broadcast(tensor: paddle.Tensor, axis: Axis) -> None:
    """Take the first rank's values, whatever the tensor's type, strides and place.

    It stays where it is: a model that was built on the host may fit the device only once it is split.
    """
    if axis.size == 1 or 0 in tensor.shape:
        return
    is_plain = tensor.dtype in _SENT_AS_THEY_ARE
    if is_plain and _is_here(tensor) and tensor.is_contiguous():
        dist.broadcast(tensor, src=axis.group.ranks[0], group=axis.group)
        return
    values = np.asarray(tensor.numpy(), order="C")
    message = paddle.to_tensor(values if is_plain else values.reshape(-1).view(np.uint8))
    dist.broadcast(message, src=axis.group.ranks[0], group=axis.group)
    if axis.rank > 0:
        values = message.numpy().view(values.dtype).reshape(values.shape)
        if _is_here(tensor):
            device.assign(tensor, values)
        else:
            _give_memory(tensor, values, tensor.place)


def _give_memory(tensor: paddle.Tensor, values: np.ndarray, place: Any = None) -> None:
    """Replace the tensor's memory by a contiguous copy of `values`, by default on the current device."""
    fresh = paddle.to_tensor(np.asarray(values, order="C"), place=place)
    private.share_data_with(tensor.get_tensor(), fresh.get_tensor())


def _is_here(tensor: paddle.Tensor) -> bool:
    return bool(private.same_place(tensor.place, private.current_place()))


def _tensors_in(value: Any, seen: set[int]) -> Iterator[paddle.Tensor]:
    if isinstance(value, paddle.Tensor):
        yield value
    elif isinstance(value, nn.Layer | dict | list | tuple) and id(value) not in seen:
        seen.add(id(value))
        value = vars(value) if isinstance(value, nn.Layer) else value
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item, seen)
