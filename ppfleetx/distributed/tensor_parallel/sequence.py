"""Sequence parallelism: between a row layer and the next column layer, each rank holds a part of the sequence.

Fleet's operations split the first axis, evenly. Ours is the second, and may have any length: it is padded with zeros
that no column layer sees, so they get no gradient.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import partial
from typing import Any

import paddle
from paddle import nn
from paddle.autograd import PyLayer
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker
from paddle.distributed.fleet.utils.sequence_parallel_utils import AllGatherOp, GatherOp, ReduceScatterOp, ScatterOp

from ppfleetx.distributed import topology
from ppfleetx.distributed.parameters import ModelState
from ppfleetx.distributed.plan import Plan, find_layers, is_within, named_layers
from ppfleetx.distributed.tensor_parallel.messages import narrowed
from ppfleetx.errors import ModuleError

whole_length: ContextVar[int] = ContextVar("whole_length", default=0)
"""The length of the sequence that is passing through the blocks. Recomputation restores it."""


def find_blocks(model: nn.Layer, plan: Plan) -> dict[str, nn.Layer]:
    if not plan.sequence:
        raise ModuleError(
            "Distributed.sequence_parallel is on, but the plan names no blocks. "
            "List them in Plan.sequence, or turn sequence_parallel off."
        )
    blocks = find_layers(model, plan.sequence, "sequence")
    if len({id(block) for block in blocks.values()}) < len(blocks):
        raise ModuleError("Plan.sequence names one layer twice. Turn sequence_parallel off for repeated blocks.")
    return blocks


def split_blocks(blocks: dict[str, nn.Layer], half: bool) -> None:
    """Make the first block scatter its input, and the last gather its output; with `half`, in half precision."""
    for index, (name, block) in enumerate(blocks.items()):
        block.forward = partial(_run_block, block.forward, name, index == 0, index == len(blocks) - 1, half)


def gather(part: paddle.Tensor, half: bool = True) -> paddle.Tensor:
    """The whole sequence, for a column layer. In the backward pass its gradient is summed and scattered."""
    return _Join.apply(narrowed(AllGatherOp.apply, part.contiguous(), half))


def sum_and_scatter(whole: paddle.Tensor) -> paddle.Tensor:
    """This rank's part of the sum of a row layer's matmuls."""
    return narrowed(ReduceScatterOp.apply, _Stack.apply(whole))


def mark_partial(model: nn.Layer, names: Iterable[str], state: ModelState) -> None:
    """Note the whole weights in these layers: each rank finds only a term of their gradients."""
    names = list(names)
    if not names:
        return
    inside: dict[int, bool] = {}
    for name, layer in [("", model), *named_layers(model)]:
        within = any(is_within(name, outer) for outer in names)
        for parameter in layer.parameters(include_sublayers=False):
            entry = state.entry_of(parameter)
            if inside.setdefault(id(parameter), within) != within:
                raise ModuleError(
                    f"{entry.name} is used both inside and outside the layers of Plan.sequence or Plan.partial. "
                    "Give each use a weight of its own, or turn sequence_parallel off."
                )
            if within and "mp" in entry.replicated:
                entry.partial |= {"mp"}


def _run_block(
    forward: Callable[..., Any], name: str, first: bool, last: bool, half: bool, /, *args: Any, **kwargs: Any
) -> Any:
    if not (args and isinstance(args[0], paddle.Tensor) and args[0].ndim == 3):
        raise ModuleError(f"{name} is in Plan.sequence, so its first argument must be [batch, length, width].")
    hidden = args[0]
    if any(isinstance(other, paddle.Tensor) and not other.stop_gradient for other in (*args[1:], *kwargs.values())):
        raise ModuleError(
            f"{name} takes a second tensor that needs a gradient, of which each rank would find only a part. "
            "Turn Distributed.sequence_parallel off."
        )
    if first:
        whole_length.set(hidden.shape[1])
        hidden = narrowed(ScatterOp.apply, _Stack.apply(hidden), half)
    # Each rank drops out other positions, so each needs its own stream. Fleet's default one is free for that.
    with get_rng_state_tracker().rng_state():
        hidden = forward(hidden, *args[1:], **kwargs)
    check_is_part(hidden, f"The output of {name}")
    return _Join.apply(narrowed(GatherOp.apply, hidden.contiguous(), half)) if last else hidden


def check_is_part(tensor: Any, subject: str) -> None:
    length = -(-whole_length.get() // topology.current().mp.size)
    if not (isinstance(tensor, paddle.Tensor) and tensor.ndim == 3 and tensor.shape[1] == length):
        found = list(tensor.shape) if isinstance(tensor, paddle.Tensor) else f"a {type(tensor).__name__}"
        raise ModuleError(
            f"{subject} should be this rank's part of the sequence, [batch, {length}, width], but is {found}. "
            "The blocks of Plan.sequence must run in order, each taking and returning one such tensor."
        )


class _Stack(PyLayer):
    """This and `_Join` are each other's gradient. On CPU, Paddle has none for padding in half precision."""

    @staticmethod
    def forward(ctx: Any, whole: paddle.Tensor) -> paddle.Tensor:
        ctx.length = whole.shape[1]
        return stack(whole)

    @staticmethod
    def backward(ctx: Any, gradient: paddle.Tensor) -> paddle.Tensor:
        return _join(gradient, ctx.length)


class _Join(PyLayer):
    @staticmethod
    def forward(ctx: Any, stacked: paddle.Tensor) -> paddle.Tensor:
        return _join(stacked, whole_length.get())

    @staticmethod
    def backward(ctx: Any, gradient: paddle.Tensor) -> paddle.Tensor:
        return stack(gradient)


def stack(whole: paddle.Tensor) -> paddle.Tensor:
    """[batch, length, width] as [ranks * batch, part, width], with each rank's part in turn."""
    ranks = topology.current().mp.size
    batch, length, width = whole.shape
    if padding := -length % ranks:
        whole = paddle.concat([whole, paddle.zeros([batch, padding, width], whole.dtype)], axis=1)
    parts = whole.reshape([batch, ranks, -1, width]).transpose([1, 0, 2, 3])
    return parts.contiguous().reshape([ranks * batch, -1, width])


def _join(stacked: paddle.Tensor, length: int) -> paddle.Tensor:
    """The inverse of `stack`."""
    ranks = topology.current().mp.size
    _, part, width = stacked.shape
    whole = stacked.reshape([ranks, -1, part, width]).transpose([1, 0, 2, 3]).reshape([-1, ranks * part, width])
    return (whole if length == ranks * part else whole[:, :length]).contiguous()
