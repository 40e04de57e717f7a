"""What fleet's tensor-parallel layers assume of an accelerator."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer
from paddle.base import core
from paddle.distributed import collective
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddle.distributed.fleet.meta_parallel import tensor_parallel


def install_operators() -> None:
    mp_ops._C_ops = _Operators()
    # Stands in for `TensorParallel`'s broadcast of its inputs, which asserts an accelerator. They are equal already.
    tensor_parallel.broadcast_input_data = lambda hcg, *inputs, **kwargs: (inputs, kwargs)


class _Operators:
    """`paddle._C_ops`, as fleet's `mp_ops` sees it."""

    def __getattr__(self, name: str) -> Any:
        return getattr(paddle._C_ops, name)

    @staticmethod
    def c_identity(tensor: Tensor, *_: Any) -> Tensor:
        """Stands in for the copy on either side of a split layer."""
        return tensor.clone()

    @staticmethod
    def c_split(tensor: Tensor, rank: int, size: int, *_: Any) -> Tensor:
        """Stands in for taking this rank's part of the last axis."""
        return paddle.split(tensor, size, axis=-1)[rank].clone()

    @staticmethod
    def c_concat(tensor: Tensor, rank: int, size: int, ring_id: int, *_: Any) -> Tensor:
        """Stands in for joining the ranks' parts of the last axis."""
        return _Concat.apply(tensor, _group(ring_id))

    @staticmethod
    def c_softmax_with_cross_entropy(
        logits: Tensor, label: Tensor, ignore_index: int, ring_id: int, *_: Any
    ) -> tuple[Tensor, Tensor]:
        """Stands in for the kernel of `ParallelCrossEntropy`."""
        if label.shape[-1] != 1:
            raise NotImplementedError("On CPU, ParallelCrossEntropy takes one label for each row of logits.")
        return _CrossEntropy.apply(logits, label, ignore_index, _group(ring_id))  # type: ignore[no-any-return]


def _group(ring_id: int) -> Any:
    return collective._get_group_map()[ring_id].process_group


class _Concat(PyLayer):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        ctx.group = group
        parts = [paddle.empty_like(tensor) for _ in range(group.size())]
        group.all_gather(parts, tensor)
        return paddle.concat(parts, axis=-1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _Operators.c_split(gradient, ctx.group.rank(), ctx.group.size())


class _CrossEntropy(PyLayer):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, label: Tensor, ignore_index: int, group: Any) -> tuple[Tensor, Tensor]:
        width = logits.shape[-1]
        largest = logits.max(-1, keepdim=True)
        group.all_reduce(largest, core.ReduceOp.MAX)
        shifted = logits - largest
        is_label = (paddle.arange(width) + group.rank() * width == label.astype("int64")).astype(logits.dtype)
        picked = paddle.where(is_label > 0, shifted, paddle.zeros_like(shifted)).sum(-1, keepdim=True)
        exponentials = shifted.exp()
        total = exponentials.sum(-1, keepdim=True)
        group.all_reduce(picked)
        group.all_reduce(total)
        counted = (label != ignore_index).astype(logits.dtype)
        softmax = exponentials / total
        ctx.save_for_backward((softmax - is_label) * counted)
        ctx.mark_non_differentiable(softmax)
        return softmax, (total.log() - picked) * counted

    @staticmethod
    def backward(ctx: Any, _: Tensor, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensor()[0] * gradient, None
