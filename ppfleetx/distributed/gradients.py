"""Gradients of weights that only some ranks may have used."""

from __future__ import annotations

from collections.abc import Iterable

import paddle

from ppfleetx import device
from ppfleetx.distributed.parameters import Entry
from ppfleetx.distributed.topology import Axis
from ppfleetx.errors import ModuleError


def gradient_of(entry: Entry) -> paddle.Tensor | None:
    gradient = entry.tensor._grad_ivar()
    if gradient is not None and gradient.is_selected_rows():
        raise ModuleError(f"{entry.name} has a sparse gradient. Build its layer with sparse=False.")
    return gradient


def give_gradient(tensor: paddle.Tensor) -> paddle.Tensor:
    """Its gradient: zeros, if only other ranks used it."""
    if tensor._grad_ivar() is None:
        tensor._copy_gradient_from(paddle.zeros(tensor.shape, tensor.dtype))
    return tensor._grad_ivar()


def on_any_rank(axis: Axis, entries: list[Entry], here: Iterable[Entry]) -> list[Entry]:
    """Those of `entries` that are in `here` on any rank of the axis."""
    here = set(here)
    flags = [entry in here for entry in entries]
    if axis.size > 1 and flags:
        flags = axis.reduce_(device.to_tensor(flags, "int32"), "max").tolist()
    return [entry for entry, flag in zip(entries, flags, strict=True) if flag]


def used_by_any_rank(axis: Axis, entries: list[Entry]) -> list[Entry]:
    """Each of them has a gradient afterwards, on every rank."""
    used = on_any_rank(axis, entries, [entry for entry in entries if gradient_of(entry) is not None])
    for entry in used:
        give_gradient(entry.tensor)
    return used
