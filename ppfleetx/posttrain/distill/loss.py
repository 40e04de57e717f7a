"""The student's output layer and its divergence from the teacher, a chunk of tokens at a time."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import paddle
import paddle.distributed as dist
from paddle.autograd import PyLayer

from ppfleetx.ops import VocabularyShard, functional, loss, plain
from ppfleetx.ops.cpu.gradients import needs_gradient
from ppfleetx.ops.layers import OutputHead
from ppfleetx.posttrain.distill.formulas import Divergence

_LOGITS_IN_A_CHUNK = 2**24
_MOST_TOKENS_IN_A_CHUNK = 512

Compare = Callable[[paddle.Tensor, slice], tuple[paddle.Tensor, ...]]
"""From the student's logits for a span of tokens to their losses, and the gradient of those."""


@dataclass(frozen=True)
class WholeTargets:
    """The teacher's last hidden states and its output layer, which are far smaller than its logits."""

    hidden: paddle.Tensor
    weight: paddle.Tensor
    shard: VocabularyShard | None

    def compare(self, divergence: Divergence, student: paddle.Tensor, span: slice) -> tuple[paddle.Tensor, ...]:
        teacher = loss.logits(self.hidden[span], self.weight, self.shard)
        if teacher.shape[1] > student.shape[1]:
            teacher = teacher[:, : student.shape[1]].contiguous()
        return divergence.whole(student, teacher)


@dataclass(frozen=True)
class TopTargets:
    ids: paddle.Tensor
    logprobs: paddle.Tensor
    with_rest: bool
    """Whether the teacher has further tokens."""

    def compare(self, divergence: Divergence, student: paddle.Tensor, span: slice) -> tuple[paddle.Tensor, ...]:
        return divergence.top(student, self.ids[span], self.logprobs[span], self.with_rest)


Targets = WholeTargets | TopTargets


def chunks(head: OutputHead, tokens: int) -> list[slice]:
    vocabulary = head.shard.total if head.shard else head.weight.shape[0]
    size = head.chunk_size or max(1, min(_MOST_TOKENS_IN_A_CHUNK, _LOGITS_IN_A_CHUNK // vocabulary))
    return [slice(start, min(start + size, tokens)) for start in range(0, tokens, size)]


def token_losses(head: OutputHead, hidden: paddle.Tensor, targets: Targets, divergence: Divergence) -> paddle.Tensor:
    """For each row of `hidden`, without a gradient."""

    def fused(hidden: paddle.Tensor, weight: paddle.Tensor) -> paddle.Tensor:
        spans = chunks(head, hidden.shape[0])
        return paddle.concat(
            [targets.compare(divergence, loss.logits(hidden[span], weight, head.shard), span)[0] for span in spans]
        )

    with paddle.no_grad():
        return head(hidden, fused=fused)


def weighted_loss(
    head: OutputHead, hidden: paddle.Tensor, weights: paddle.Tensor, targets: Targets, divergence: Divergence
) -> paddle.Tensor:
    """The sum of those times `weights`."""

    def fused(hidden: paddle.Tensor, weight: paddle.Tensor) -> paddle.Tensor:
        if not needs_gradient(hidden, weight):
            return (token_losses(head, hidden, targets, divergence) * weights).sum()
        # In a function, so that Paddle does not take the teacher's tensors for inputs.
        return _WeightedLoss.apply(hidden, weight, weights, head, lambda *chunk: targets.compare(divergence, *chunk))

    return head(hidden, fused=fused)


class _WeightedLoss(PyLayer):
    """Finds the gradients while each chunk's logits exist."""

    @staticmethod
    def forward(ctx: Any, hidden: Any, weight: Any, weights: Any, head: OutputHead, compare: Compare) -> paddle.Tensor:
        shard, total, parts, of_weight = head.shard, paddle.zeros([]), [], None
        for span in chunks(head, hidden.shape[0]):
            losses, gradient = compare(loss.logits(hidden[span], weight, shard), span)
            total = total + (losses * weights[span]).sum()
            gradient, scale = _own_columns(gradient, shard, weight.shape[0]), weights[span].unsqueeze(1)
            parts.append(functional.product(gradient, weight, dtype=paddle.float32) * scale)
            if not weight.stop_gradient:
                part = functional.to_float32(plain.matmul(gradient, hidden[span] * scale, transpose_x=True))
                of_weight = part if of_weight is None else of_weight.add_(part)
        of_hidden = None if hidden.stop_gradient else paddle.concat(parts)
        if shard is not None and of_hidden is not None:
            dist.all_reduce(of_hidden, group=shard.group)
        ctx.gradients = of_hidden, of_weight
        return total

    @staticmethod
    def backward(ctx: Any, scale: paddle.Tensor) -> tuple[paddle.Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return (*(None if gradient is None else gradient * scale for gradient in gradients), None)


def _own_columns(gradient: paddle.Tensor, shard: VocabularyShard | None, rows: int) -> paddle.Tensor:
    """One for each row of this rank's weight, its padding included."""
    if shard is None:
        return gradient
    own = paddle.zeros([gradient.shape[0], rows])
    own[:, : shard.rows] = gradient[:, shard.start : shard.start + shard.rows]
    return own
