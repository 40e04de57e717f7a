"""Choosing each token's experts, and the balance loss of each row."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.autograd import PyLayer

from ppfleetx import device, ops
from ppfleetx.distributed import topology
from ppfleetx.distributed.topology import Axis
from ppfleetx.log import notice
from ppfleetx.ops.paddle_amp import matmul_dtype
from ppfleetx.ops.precision import rounded


@dataclasses.dataclass(frozen=True)
class Rows:
    """The samples in a batch of tokens. How they are packed and padded depends on the layout, so it must not count."""

    index: paddle.Tensor
    """[batch, length]: each token's row, from 1. Row 0 is the padding."""
    scales: paddle.Tensor
    """[rows, 1]: a row's weight in the loss, divided by the square of its length."""
    has_loss: bool = True
    shared_by: tuple[Axis, ...] = ()
    """The ranks that hold the other positions."""

    @staticmethod
    def of(starts: np.ndarray | None, loss_mask: np.ndarray, has_loss: bool = True) -> Rows:
        """A row ends with its last label, and weighs as much as its labels do."""
        places = np.arange(loss_mask.size).reshape(loss_mask.shape)
        index = np.cumsum(places == places[:, :1] + (0 if starts is None else starts))
        ends = np.full(index[-1] + 1, -1)
        np.maximum.at(ends, index[loss_mask.ravel() > 0], places[loss_mask > 0])
        index *= places.ravel() <= ends[index]
        scales = np.bincount(index, loss_mask.ravel()) * has_loss / np.maximum(np.bincount(index), 1) ** 2
        return Rows(
            device.to_tensor(index.reshape(places.shape), "int64"),
            device.to_tensor(scales[:, None], "float32"),
            has_loss,
        )

    def part(self, axis: Axis) -> Rows:
        """This rank's positions, where `axis` cuts the length into equal parts and pads the last."""
        batch, length = self.index.shape
        each, index = -(-length // axis.size), self.index
        if padding := each * axis.size - length:
            index = paddle.concat([index, paddle.zeros([batch, padding], "int64")], axis=1)
        mine = index[:, axis.rank * each : (axis.rank + 1) * each]
        return dataclasses.replace(self, index=mine, shared_by=(*self.shared_by, axis))


class _MicroBatch(NamedTuple):
    factor: Callable[[], Any]
    counts: bool


# A context variable, because recomputation restores those.
_micro_batch: ContextVar[_MicroBatch | None] = ContextVar("routed_micro_batch", default=None)


@contextlib.contextmanager
def in_micro_batch(factor: Callable[[], Any], counts: bool) -> Iterator[None]:
    """`factor` gives, by the backward pass, what the loss's sum is multiplied by. A filler's tokens do not count."""
    token = _micro_batch.set(_MicroBatch(factor, counts))
    try:
        yield
    finally:
        _micro_batch.reset(token)


class Router(nn.Layer):
    """The k most probable experts under a softmax, in float32. A `bias` changes the choice, and not the gates."""

    in_sequence = False
    """Whether sequence parallelism gives it only a part of the positions."""

    def __init__(
        self,
        width: int,
        experts: int,
        k: int,
        *,
        label: int,
        normalize: bool,
        bias: bool,
        loss_coefficient: float,
        bias_rate: float,
        weight_attr: Any = None,
    ) -> None:
        super().__init__()
        self.experts, self.k, self.label, self.normalize = experts, k, label, normalize
        self.loss_coefficient, self.bias_rate = loss_coefficient, bias_rate
        self.weight = self.create_parameter([width, experts], weight_attr)
        self.bias = self.create_parameter([experts], paddle.ParamAttr(trainable=False), is_bias=True) if bias else None
        self.seen: list[tuple[paddle.Tensor, paddle.Tensor]] = []
        """For each micro-batch since the last update, each expert's tokens and the sum of the rows' weighted losses."""

    def forward(self, hidden: paddle.Tensor, rows: Rows | None = None) -> tuple[paddle.Tensor, paddle.Tensor]:
        """Each token's experts and their gates, as [batch, length, k]."""
        # In some layouts the input has been rounded already. A choice must not depend on that.
        dtype = matmul_dtype(hidden) if paddle.in_dynamic_mode() else hidden.dtype
        with ops.autocast("float32"):
            probabilities = F.softmax(ops.linear(rounded(hidden, dtype), self.weight))
            chosen = ops.once(lambda: self._choose(probabilities.detach()))
            gates = paddle.take_along_axis(probabilities, chosen, axis=-1, broadcast=False)
            if self.normalize:
                gates = gates / gates.sum(-1, keepdim=True).clip(min=1e-12)
            if self.training and (micro_batch := _micro_batch.get()) is not None:
                gates = self._balanced(gates, probabilities, chosen, rows, micro_batch)
        return chosen, gates

    def _choose(self, probabilities: paddle.Tensor) -> paddle.Tensor:
        scores = probabilities if self.bias is None else probabilities + self.bias
        # After an overflow the choices must still be experts, so that the update is skipped as any other is.
        return paddle.topk(paddle.where(scores.isnan(), paddle.zeros_like(scores), scores), self.k)[1]

    def _balanced(self, gates: Any, probabilities: Any, chosen: Any, rows: Rows | None, micro: _MicroBatch) -> Any:
        """A row's loss is E times the sum over experts of their share of its tokens and their mean probability."""
        if rows is None:
            notice("The experts are not balanced: the step calls the model itself, and not the module's own steps.")
            return gates
        job = topology.current()
        rows = rows.part(job.cp) if job.cp.size > 1 else rows
        rows = rows.part(job.mp) if self.in_sequence else rows

        def count() -> paddle.Tensor:
            experts, places = probabilities.shape[-1], rows.scales.shape[0]
            cells = (chosen + rows.index.unsqueeze(-1) * experts).reshape([-1, 1])
            counts = paddle.scatter_nd_add(paddle.zeros([places * experts]), cells, paddle.ones([cells.shape[0]]))
            for axis in rows.shared_by:
                axis.reduce_(counts)
            counts = counts.reshape([places, experts])
            slopes = counts * rows.scales * experts
            if micro.counts:
                loss = (_of_tokens(slopes, rows, probabilities.shape) * probabilities.detach()).sum()
                self.seen.append((counts.sum(0) - counts[0], loss))
            return slopes

        slopes = ops.once(count)
        if not (self.loss_coefficient and rows.has_loss) or probabilities.stop_gradient:
            return gates
        aside = {"slopes": slopes * self.loss_coefficient, "rows": rows, "factor": micro.factor}
        return _WithLoss.apply(gates, probabilities, aside)


def _of_tokens(slopes: paddle.Tensor, rows: Rows, shape: list[int]) -> paddle.Tensor:
    return paddle.gather(slopes, rows.index.flatten()).reshape(shape)


class _WithLoss(PyLayer):
    """The gates, unchanged. The loss's gradient joins theirs, so the loss need not travel to a pipeline's end."""

    @staticmethod
    def forward(ctx: Any, gates: paddle.Tensor, probabilities: paddle.Tensor, aside: dict[str, Any]) -> paddle.Tensor:
        ctx.aside, ctx.shape = aside, probabilities.shape
        return gates.clone()

    @staticmethod
    def backward(ctx: Any, gradient: paddle.Tensor) -> tuple[paddle.Tensor, paddle.Tensor]:
        factor = ctx.aside["factor"]()
        factor = factor.astype("float32") if isinstance(factor, paddle.Tensor) else factor
        return gradient, _of_tokens(ctx.aside["slopes"] * factor, ctx.aside["rows"], ctx.shape)
