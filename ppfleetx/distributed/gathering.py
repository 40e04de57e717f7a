"""Reading the parts that ranks hold of a model, in float32: to the host for a save, or joined on every rank."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import paddle
import paddle.distributed as dist

from ppfleetx import device
from ppfleetx import paddle_private as private
from ppfleetx.distributed import half_weights, topology
from ppfleetx.distributed.slices import LocalTensor, Shape, Slicing

HALF = (paddle.float16, paddle.bfloat16)
Values: TypeAlias = paddle.Tensor | np.ndarray


def on_host(tensor: paddle.Tensor, slicing: Slicing, pinned: bool = False) -> LocalTensor:
    """A view of what is in host memory already, and one copy of the rest."""
    values = _widened(tensor)
    if isinstance(values, np.ndarray):
        return LocalTensor(values, slicing)
    if values.place.is_cpu_place():
        return LocalTensor(device.host_array(values), slicing, live=values is tensor)
    return LocalTensor(device.download(values, pinned), slicing, live=False)


def each_joined(
    mine: Mapping[str, tuple[Values, Slicing]], shapes: Mapping[str, Shape]
) -> Iterator[tuple[str, Values]]:
    """A copy of each tensor, by one collective as it is read. On an accelerator, float32 stays on the device.

    No element may be in `mine` on two ranks. What no rank has is left out.
    """
    world = topology.current().world
    # For each tensor, its type, and 1 + the rank that has all of it, if one does.
    table = np.zeros((len(shapes), 2), np.int32)
    for row, name in zip(table, shapes, strict=True):
        if name in mine:
            values, slicing = mine[name]
            row[:] = ord(_dtype(values).char), (world.rank + 1) * (slicing == Slicing(shapes[name]))
    if world.size > 1 and shapes:
        table = world.reduce_(device.to_tensor(table), "max").numpy()
    for (name, shape), (code, holder) in zip(shapes.items(), table.tolist(), strict=True):
        if code:
            yield name, _join(mine.get(name), shape, np.dtype(chr(code)), holder - 1 if holder else None)


@paddle.no_grad()
def _join(part: tuple[Values, Slicing] | None, shape: Shape, dtype: np.dtype, holder: int | None) -> Values:
    world, size = topology.current().world, math.prod(shape)
    on_device = dtype == np.float32 and size > 0 and bool(shape) and not device.is_cpu()
    # Bits travel as integers, whose sum with the other ranks' zeros is exact for any type and value.
    if on_device:
        whole: Any = paddle.zeros(shape, "float32")
    else:
        bits = np.zeros(-(-size * dtype.itemsize // 4), np.int32)
        whole = np.frombuffer(bits, dtype, size).reshape(shape)
    if part is not None:
        values: Any = _widened(part[0])
        if isinstance(values, paddle.Tensor):
            values = values.detach() if on_device else device.host_array(values)
        elif on_device:
            values = device.to_tensor(values)
        for box, view in part[1].views(values):
            whole[(*box.index(), ...)] = view
    if world.size > 1 and size:
        message = whole.view("int32") if on_device else device.to_tensor(bits)
        if holder is None:
            world.reduce_(message)
        else:
            dist.broadcast(message, src=holder, group=world.group)
        if not on_device:
            bits[:] = device.host_array(message)
    return whole


def _widened(values: Values) -> Values:
    """A half-precision weight that came with more bits keeps them as `unrounded`."""
    if isinstance(values, np.ndarray) or values.dtype not in HALF:
        return values
    return half_weights.with_all_bits(values)


def _dtype(values: Values) -> np.dtype:
    if isinstance(values, np.ndarray):
        return values.dtype
    return np.dtype("float32" if values.dtype in HALF else private.dtype_name(values.dtype))
