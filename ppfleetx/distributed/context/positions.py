"""Cutting a sequence into equal parts before the first block, and joining it after the last."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.autograd import PyLayer
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker

from ppfleetx.distributed import topology
from ppfleetx.distributed.rng import CONTEXT_STREAM
from ppfleetx.errors import ConfigError, ModuleError
from ppfleetx.ops.paddle_amp import unrounded
from ppfleetx.ops.precision import widened

Map = Callable[[paddle.Tensor], paddle.Tensor]

whole_length: ContextVar[int] = ContextVar("whole_length", default=0)
"""While a block runs on a part of a sequence, that sequence's length. Recomputation restores it."""


def split_blocks(model: Any) -> None:
    """A model that can be split has `context_blocks`, each given the hidden states and a `Context`."""
    job = topology.current()
    if not hasattr(model, "context_blocks"):
        raise ModuleError(
            f"Distributed.cp_degree is {job.cp.size}, but only the built-in decoders can share a sequence, and this "
            f"model is a {type(model).__name__}. Set cp_degree to 1."
        )
    blocks: list[nn.Layer] = model.context_blocks()
    if (heads := model.spec.num_attention_heads) % (job.cp.size * job.mp.size):
        raise ConfigError(
            f"Distributed.cp_degree={job.cp.size} times mp_degree={job.mp.size} must divide the {heads} attention "
            "heads. Lower one of them."
        )
    for index, block in enumerate(blocks):
        block.forward = functools.partial(_run_block, block.forward, index == 0, index == len(blocks) - 1)


def _run_block(forward: Callable[..., Any], first: bool, last: bool, hidden: paddle.Tensor, context: Any) -> Any:
    if context.cache is not None:  # Each rank decodes by itself.
        return forward(hidden, context)
    hidden = own_part(hidden) if first else hidden
    tracker, token = get_rng_state_tracker(), whole_length.set(context.length)
    try:
        # Outside a step nothing has seeded it, and nothing is dropped out.
        with tracker.rng_state(CONTEXT_STREAM) if CONTEXT_STREAM in tracker.states_ else contextlib.nullcontext():
            hidden = forward(hidden, context)
    finally:
        whole_length.reset(token)
    return joined(hidden, context.length) if last else hidden


def own_part(whole: paddle.Tensor, padding: int = 0) -> paddle.Tensor:
    """Of [batch, length, ...], this rank's positions. The last parts are filled up with `padding`."""
    axis, length = topology.current().cp, whole.shape[1]
    if axis.size == 1:
        return whole
    each = -(-length // axis.size)
    start, after = axis.rank * each, (axis.size - 1 - axis.rank) * each

    def cut(tensor: paddle.Tensor) -> paddle.Tensor:
        # A view would keep the whole sequence's memory.
        return padded(tensor, 0, each * axis.size - length, padding)[:, start : start + each].contiguous().clone()

    return linear_map(whole, cut, lambda part: padded(part, start, after)[:, :length])


def joined(part: paddle.Tensor, length: int) -> paddle.Tensor:
    """The whole [batch, length, ...] on every rank."""
    axis = topology.current().cp
    if axis.size == 1:
        return part

    def gather(tensor: paddle.Tensor) -> paddle.Tensor:
        parts = paddle.empty([axis.size * tensor.shape[0], *tensor.shape[1:]], tensor.dtype)
        dist.stream.all_gather(parts, tensor.contiguous(), axis.group, use_calc_stream=True)
        return end_to_end(parts, length)

    def scatter(whole: paddle.Tensor) -> paddle.Tensor:
        parts = by_rank(widened(whole))
        mine = paddle.empty([whole.shape[0], *parts.shape[1:]], parts.dtype)
        dist.stream.reduce_scatter(mine, parts, group=axis.group, use_calc_stream=True)
        return mine.astype(whole.dtype)

    return linear_map(part, gather, scatter)


def summed(term: paddle.Tensor) -> paddle.Tensor:
    """A number's sum over the ranks."""
    ranks = topology.current().cp.size
    return term if ranks == 1 else joined(term.reshape([1, 1]), ranks).sum()


def by_rank(whole: paddle.Tensor) -> paddle.Tensor:
    """[batch, length, ...] as [ranks * batch, part, ...], with each rank's positions in turn."""
    ranks, (batch, length, *rest) = topology.current().cp.size, whole.shape
    parts = padded(whole, 0, -length % ranks).reshape([batch, ranks, -1]).transpose([1, 0, 2])
    return parts.contiguous().reshape([ranks * batch, -(-length // ranks), *rest])


def end_to_end(parts: paddle.Tensor, length: int) -> paddle.Tensor:
    """The inverse of `by_rank`."""
    ranks, (count, each, *rest) = topology.current().cp.size, parts.shape
    whole = parts.reshape([ranks, count // ranks, -1]).transpose([1, 0, 2]).contiguous()
    whole = whole.reshape([count // ranks, ranks * each, *rest])
    return whole if length == ranks * each else whole[:, :length].contiguous()


def padded(tensor: paddle.Tensor, before: int, after: int, value: int = 0) -> paddle.Tensor:
    def filling(count: int) -> list[paddle.Tensor]:
        return [paddle.full([tensor.shape[0], count, *tensor.shape[2:]], value, tensor.dtype)] if count else []

    return paddle.concat([*filling(before), tensor, *filling(after)], axis=1) if before or after else tensor


def linear_map(tensor: paddle.Tensor, forward: Map, adjoint: Map) -> paddle.Tensor:
    """It keeps no tensor for the backward pass. On CPU, Paddle has no gradient for padding in half precision."""
    with unrounded():
        return forward(tensor) if tensor.stop_gradient else _LinearMap.apply(tensor, (forward, adjoint))


class _LinearMap(PyLayer):
    @staticmethod
    def forward(ctx: Any, tensor: paddle.Tensor, maps: tuple[Map, Map]) -> paddle.Tensor:
        ctx.adjoint = maps[1]
        return maps[0](tensor).contiguous()

    @staticmethod
    def backward(ctx: Any, gradient: paddle.Tensor) -> paddle.Tensor:
        return ctx.adjoint(gradient).contiguous()
