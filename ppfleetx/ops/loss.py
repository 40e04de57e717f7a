"""The output layer and its cross-entropy, a chunk of tokens at a time, so that all the logits never exist at once."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import paddle
import paddle.distributed as dist
import paddle.nn.functional as F
from paddle.autograd import PyLayer

from ppfleetx import paddle_private as private
from ppfleetx.ops import bounds, functional, fusion, paddle_amp, reference
from ppfleetx.ops.cpu import memory
from ppfleetx.ops.cpu.autograd import needs_gradient, save, saved
from ppfleetx.ops.cpu.loss import NativeChunks
from ppfleetx.ops.precision import cast, gradient_slot, on_cpu, rounded, state, widened


def default_chunk_size(cpu: bool, trained: bool) -> int:
    """In tokens. Each chunk adds to the whole of a trained weight's gradient, which only a large one repays."""
    return 512 if cpu else 4096 if trained else 1024


@dataclass(frozen=True)
class VocabularyShard:
    """This rank's part of a vocabulary of `total` tokens: `rows` tokens from `start`. Further rows are padding."""

    group: Any
    start: int
    rows: int
    total: int


class PlainChunks:
    """One pass's arithmetic over the first `rows` rows of the weight, around Paddle's fused cross-entropy."""

    def __init__(self, weight: paddle.Tensor, rows: int, dtype: paddle.dtype, differentiable: bool) -> None:
        self.shape, self.rows, self.dtype = weight.shape, rows, dtype
        self.weight = self._operand(weight if rows == weight.shape[0] else weight[:rows])
        self.weight_gradient: paddle.Tensor | None = None

    def _operand(self, x: paddle.Tensor) -> paddle.Tensor:
        return rounded(x, self.dtype) if on_cpu(x) else cast(x, self.dtype)

    def forward(self, hidden: paddle.Tensor, labels: paddle.Tensor) -> tuple[paddle.Tensor, paddle.Tensor]:
        """Each token's log-sum-exp over these rows, and its label's logit (zero if another rank has it)."""
        self.hidden = self._operand(hidden)
        logits = reference.matmul(self.hidden, self.weight, transpose_y=True)
        # The kernel is asked for the loss of the likeliest token, from which any other's follows. A label may be
        # another rank's, and some devices cap a loss at 64.
        likeliest = logits.argmax(1, keepdim=True).clip(0, self.rows - 1)
        logits = widened(logits)
        self.softmax, least = private.operators.cross_entropy_with_softmax(
            logits, likeliest, False, True, True, -100, -1
        )
        self.mine = paddle.logical_and(labels >= 0, labels < self.rows).cast(logits.dtype).unsqueeze(1)
        self.columns = labels.clip(0, self.rows - 1).unsqueeze(1)
        highest, picked = (paddle.take_along_axis(logits, at, 1, broadcast=False) for at in (likeliest, self.columns))
        self.log_sums = (highest + least).squeeze(1)
        return self.log_sums, (picked * self.mine).squeeze(1)

    def backward(self, log_sums: paddle.Tensor, weights: paddle.Tensor, train_weight: bool) -> paddle.Tensor:
        """The last chunk's gradient for its hidden states. That for the weight is added to `weight_gradient`."""
        gradient = self.softmax
        del self.softmax
        if log_sums is not self.log_sums:  # Other ranks' rows take a share.
            gradient.multiply_(paddle.exp(self.log_sums - log_sums).unsqueeze(1))
        # There is nothing to broadcast, but `broadcast=False` would download the columns to check them.
        gradient.put_along_axis_(self.columns, -self.mine, 1, reduce="add")
        # The weights come in after the products, so that a loss scale is not needed inside.
        gradient, weights = self._operand(gradient), weights.unsqueeze(1)
        if train_weight:
            part = self._summed_over_tokens(gradient, widened(self.hidden) * weights)
            self.weight_gradient = part if self.weight_gradient is None else self.weight_gradient.add_(part)
        return widened(reference.matmul(gradient, self.weight)) * weights

    def _summed_over_tokens(self, gradient: paddle.Tensor, hidden: paddle.Tensor) -> paddle.Tensor:
        if gradient.dtype != paddle.float16:
            return widened(reference.matmul(gradient, self._operand(hidden), transpose_x=True))
        # No loss scale reaches this sum, so it is kept in range here. No entry of `gradient` exceeds 1.
        excess = (hidden.abs().sum(0).max() / 2**15).clip(min=1)
        return widened(reference.matmul(gradient, self._operand(hidden / excess), transpose_x=True)) * excess

    def whole_weight_gradient(self) -> paddle.Tensor:
        if self.weight_gradient is None:
            return paddle.zeros(self.shape)
        if self.rows == self.shape[0]:
            return self.weight_gradient
        return paddle.concat([self.weight_gradient, paddle.zeros([self.shape[0] - self.rows, self.shape[1]])])

    @staticmethod
    def deliver(weight: paddle.Tensor, gradient: paddle.Tensor, scale: paddle.Tensor) -> paddle.Tensor | None:
        if (found := gradient_slot(weight)) is None:
            return cast(gradient * scale, weight.dtype)
        slot, accumulate = found
        if accumulate:
            slot.add_(gradient.multiply_(scale))
        else:
            slot.copy_(gradient.multiply_(scale), False)
        return None


@dataclass(frozen=True)
class _Head:
    shard: VocabularyShard | None
    rows: int
    chunk_size: int
    dtype: paddle.dtype
    arithmetic: type[PlainChunks] | type[NativeChunks]
    z_loss: float

    def chunks(self, weight: paddle.Tensor, differentiable: bool = True) -> PlainChunks | NativeChunks:
        return self.arithmetic(weight, self.rows, self.dtype, differentiable)

    def spans(self, tokens: int) -> Iterator[slice]:
        count = -(-tokens // self.chunk_size)
        size = -(-tokens // max(count, 1))
        return (slice(index * size, min((index + 1) * size, tokens)) for index in range(count))

    def forward(self, chunks: Any, hidden: paddle.Tensor, labels: paddle.Tensor) -> tuple[paddle.Tensor, ...]:
        """Each token's loss, and its log-sum-exp over the whole vocabulary as the backward pass needs it."""
        if self.shard is None:
            log_sums, picked = chunks.forward(hidden, labels)
        else:
            parts: list[paddle.Tensor] = []
            dist.all_gather(parts, paddle.stack(chunks.forward(hidden, labels - self.shard.start)), self.shard.group)
            gathered = paddle.stack(parts)
            log_sums, picked = paddle.logsumexp(gathered[:, 0], axis=0), gathered[:, 1].sum(0)
        if self.z_loss:  # Its gradient is a multiple of the softmax, which a lower log-sum-exp gives.
            shifted = log_sums - paddle.log1p(2 * self.z_loss * log_sums)
            return log_sums - picked + self.z_loss * log_sums.square(), shifted
        return log_sums - picked, log_sums

    def summed(self, gradient: paddle.Tensor, dtype: paddle.dtype) -> paddle.Tensor:
        """The hidden states' gradient over all ranks. It travels in half precision, so it must have its loss scale."""
        if self.shard is not None:
            gradient = gradient if gradient.dtype == paddle.float64 else cast(gradient, self.dtype)
            dist.all_reduce(gradient, group=self.shard.group)
        return cast(gradient, dtype)


def _joined(parts: list[paddle.Tensor]) -> paddle.Tensor:
    return paddle.concat(parts) if len(parts) > 1 else parts[0]


class _WeightedLoss(PyLayer):
    """Finds the gradients while each chunk's logits exist, which saves computing them twice."""

    @staticmethod
    def forward(ctx: Any, hidden: Any, weight: Any, labels: Any, weights: Any, head: _Head) -> paddle.Tensor:
        chunks = head.chunks(weight)
        losses, parts = [], []
        for span in head.spans(hidden.shape[0]):
            loss, log_sums = head.forward(chunks, hidden[span], labels[span])
            losses.append(loss)
            parts.append(chunks.backward(log_sums, weights[span], not weight.stop_gradient))
        ctx.head, ctx.dtype, ctx.deliver = head, hidden.dtype, chunks.deliver
        ctx.gradients = [
            None if hidden.stop_gradient else _joined(parts),
            None if weight.stop_gradient else chunks.whole_weight_gradient(),
        ]
        save(ctx, weight)
        return (paddle.concat(losses) * weights).sum()

    @staticmethod
    def backward(ctx: Any, scale: paddle.Tensor) -> tuple[paddle.Tensor | None, ...]:
        (weight,) = saved(ctx)
        if not ctx.gradients:
            raise RuntimeError("the fused loss can be differentiated once; for more, sum its per-token losses instead")
        (hidden_gradient, weight_gradient), ctx.gradients = ctx.gradients, None
        return (
            None if hidden_gradient is None else ctx.head.summed(hidden_gradient * scale, ctx.dtype),
            None if weight_gradient is None else ctx.deliver(weight, weight_gradient, scale),
            None,
            None,
        )


class _TokenLosses(PyLayer):
    @staticmethod
    def forward(ctx: Any, hidden: Any, weight: Any, labels: Any, head: _Head) -> paddle.Tensor:
        chunks = head.chunks(weight, differentiable=False)
        results = [head.forward(chunks, hidden[span], labels[span]) for span in head.spans(hidden.shape[0])]
        losses, log_sums = (paddle.concat(parts) for parts in zip(*results, strict=True))
        ctx.head, ctx.needs = head, (not hidden.stop_gradient, not weight.stop_gradient)
        save(ctx, hidden, weight, labels, log_sums)
        return losses

    @staticmethod
    def backward(ctx: Any, weights: paddle.Tensor) -> tuple[paddle.Tensor | None, ...]:
        hidden, weight, labels, log_sums = saved(ctx)
        head, (train_hidden, train_weight) = ctx.head, ctx.needs
        chunks = head.chunks(weight)
        labels = labels - head.shard.start if head.shard else labels
        parts = []
        for span in head.spans(hidden.shape[0]):
            chunks.forward(hidden[span], labels[span])
            parts.append(chunks.backward(log_sums[span], weights[span], train_weight))
        return (
            head.summed(_joined(parts), hidden.dtype) if train_hidden else None,
            chunks.deliver(weight, chunks.whole_weight_gradient(), paddle.ones([])) if train_weight else None,
            None,
        )


class _FrozenTokenLosses(PyLayer):
    """Without the weight's, a token's gradient needs only a factor later on, so no logits are computed twice."""

    @staticmethod
    def forward(ctx: Any, hidden: Any, weight: Any, labels: Any, head: _Head) -> paddle.Tensor:
        chunks, losses, parts = head.chunks(weight), [], []
        for span in head.spans(hidden.shape[0]):
            loss, log_sums = head.forward(chunks, hidden[span], labels[span])
            losses.append(loss)
            parts.append(chunks.backward(log_sums, paddle.ones_like(loss), False))
        ctx.head, ctx.dtype = head, hidden.dtype
        save(ctx, _joined(parts))
        return paddle.concat(losses)

    @staticmethod
    def backward(ctx: Any, weights: paddle.Tensor) -> tuple[paddle.Tensor | None, ...]:
        return ctx.head.summed(saved(ctx)[0] * weights.unsqueeze(1), ctx.dtype), None, None


class _SumGradient(PyLayer):
    @staticmethod
    def forward(ctx: Any, x: paddle.Tensor, group: Any) -> paddle.Tensor:
        ctx.group, ctx.dtype = group, paddle_amp.matmul_dtype(x)
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: paddle.Tensor) -> paddle.Tensor:
        message = cast(gradient, ctx.dtype).contiguous().clone()
        dist.all_reduce(message, group=ctx.group)
        return cast(message, gradient.dtype)


class _JoinVocabulary(PyLayer):
    @staticmethod
    def forward(ctx: Any, part: paddle.Tensor, shard: VocabularyShard) -> paddle.Tensor:
        ctx.shard, ctx.shape = shard, part.shape
        whole = paddle.zeros([*part.shape[:-1], shard.total])
        if shard.rows:
            whole[..., shard.start : shard.start + shard.rows] = part[..., : shard.rows]
        dist.all_reduce(whole, group=shard.group)
        return whole

    @staticmethod
    def backward(ctx: Any, gradient: paddle.Tensor) -> paddle.Tensor:
        shard, part = ctx.shard, paddle.zeros(ctx.shape)
        if shard.rows:
            part[..., : shard.rows] = gradient[..., shard.start : shard.start + shard.rows]
        return part


def logits(hidden: paddle.Tensor, weight: paddle.Tensor, shard: VocabularyShard | None) -> paddle.Tensor:
    """The float32 logits of the whole vocabulary, on every rank."""
    if shard is None:
        return functional.product(hidden, weight, transposed=True, dtype=paddle.float32)
    hidden = _SumGradient.apply(widened(hidden), shard.group)
    return _JoinVocabulary.apply(functional.product(hidden, weight, transposed=True, dtype=paddle.float32), shard)


def cross_entropy(
    hidden: paddle.Tensor,
    weight: paddle.Tensor,
    labels: paddle.Tensor,
    token_weights: paddle.Tensor | None,
    shard: VocabularyShard | None,
    chunk_size: int | None,
    z_loss: float = 0.0,
) -> paddle.Tensor:
    """The sum of the tokens' losses times `token_weights`, or without those each loss. A negative label costs 0.

    A token's loss includes `z_loss` times the square of its logits' log-sum-exp.
    """
    if labels.shape != hidden.shape[:-1] or (token_weights is not None and token_weights.shape != labels.shape):
        raise ValueError(
            f"hidden states of shape {hidden.shape} need labels and token weights of shape {hidden.shape[:-1]}, "
            f"not {labels.shape} and {None if token_weights is None else token_weights.shape}"
        )
    if weight.ndim != 2 or hidden.shape[-1] != weight.shape[1] or (shard and not 0 < shard.rows <= weight.shape[0]):
        raise ValueError(f"an output weight of shape {weight.shape} does not fit {hidden.shape} and shard {shard}")
    if 0 in labels.shape:
        nothing = widened(hidden).sum(-1)
        return nothing if token_weights is None else nothing.sum()
    shape, total = labels.shape, shard.total if shard else weight.shape[0]
    hidden, labels = hidden.reshape([-1, hidden.shape[-1]]), cast(labels, paddle.int64).flatten()
    weights = (labels >= 0).cast("float32")
    if token_weights is not None:
        weights = weights * cast(token_weights, paddle.float32).flatten()
    counted = weights != 0 if weights.stop_gradient else labels >= 0
    bounds.checked(
        labels * (counted & (labels >= 0)).cast("int64"),
        total,
        lambda _, highest: f"Label {highest} is beyond the vocabulary of {total} tokens. Check the data's tokenizer.",
    )
    live, cpu = None, on_cpu(hidden)
    # Prompts and padding need no logits. Finding them would make an accelerator wait for the host.
    if cpu and 0 < int(counted.sum()) < 0.95 * labels.shape[0]:
        live = counted.nonzero().flatten()
        hidden, labels, weights = (paddle.gather(x, live) for x in (widened(hidden), labels, weights))
    if not (cpu or fusion.is_on("cross_entropy")):
        scores, columns = logits(hidden, weight, shard), labels.clip(0, total - 1).unsqueeze(1)
        losses = -paddle.take_along_axis(F.log_softmax(scores), columns, 1, broadcast=False).squeeze(1)
        losses = (losses + z_loss * paddle.logsumexp(scores, 1).square() if z_loss else losses) * weights
        return losses.reshape(shape) if token_weights is None else losses.sum()
    dtype = state.policy.product if cpu else paddle_amp.dtype_of("product")
    if cpu and dtype == paddle.float16:
        hidden, weight = rounded(hidden, dtype), rounded(weight, dtype)
    arithmetic = NativeChunks if memory.takes(hidden, weight) else PlainChunks
    chunk_size = chunk_size or default_chunk_size(cpu, not weight.stop_gradient)
    head = _Head(shard, shard.rows if shard else total, chunk_size, dtype, arithmetic, z_loss)
    with contextlib.nullcontext() if cpu else paddle.amp.auto_cast(enable=False):
        if token_weights is not None and needs_gradient(hidden, weight) and weights.stop_gradient:
            return _WeightedLoss.apply(hidden, weight, labels, weights, head)
        kind = _FrozenTokenLosses if weight.stop_gradient and needs_gradient(hidden) else _TokenLosses
        losses = kind.apply(hidden, weight, labels, head) * weights
        if token_weights is not None:
            return losses.sum()
        if live is not None:
            losses = paddle.scatter(paddle.zeros([math.prod(shape)]), live, losses)
        return losses.reshape(shape)
