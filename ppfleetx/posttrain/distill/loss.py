"""The student's output layer and its divergence from the teacher, a chunk of tokens at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import paddle
import paddle.distributed as dist
from paddle.autograd import PyLayer

from ppfleetx.config.schema.posttrain import DivergenceName
from ppfleetx.ops import VocabularyShard, functional, loss, reference
from ppfleetx.ops.cpu.autograd import needs_gradient
from ppfleetx.ops.layers import OutputHead

# Divergences between rows of logits, each with its gradient, so that no logits are kept for a backward pass.

ABSENT = -1e9
"""The logit of an outcome that does not count. It is finite, so that its probability of 0 cancels it."""

REST_FLOOR = 1e-6
"""Added to the mass outside the top k on both sides. The teacher's is 1 minus a sum, and below this is rounding."""


@dataclass(frozen=True)
class Divergence:
    name: DivergenceName = "forward_kl"
    beta: float = 0.5
    temperature: float = 1.0

    def whole(self, student: paddle.Tensor, teacher: paddle.Tensor) -> tuple[paddle.Tensor, paddle.Tensor]:
        """For each row of logits, the divergence, and its gradient for the student's."""
        if self.temperature != 1:
            student, teacher = student / self.temperature, teacher / self.temperature
        (q, log_q), (p, log_p) = softmax(student), softmax(teacher)
        if self.name == "forward_kl":
            losses, gradient = _dot(p, log_p - log_q), q - p
        else:
            log_m = log_p if self.name == "reverse_kl" else _log_mixture(log_p, log_q, self.beta)
            excess = log_q - log_m
            losses = _dot(q, excess)
            gradient = q * (excess - losses)
            if self.name == "jsd":
                losses = self.beta * _dot(p, log_p - log_m) + (1 - self.beta) * losses
                gradient = gradient * (1 - self.beta)
        return losses.squeeze(1), gradient if self.temperature == 1 else gradient / self.temperature

    def top(
        self, student: paddle.Tensor, ids: paddle.Tensor, teacher: paddle.Tensor, with_rest: bool
    ) -> tuple[paddle.Tensor, paddle.Tensor]:
        """The same over the tokens `ids`, whose log-probabilities are `teacher`, and one outcome for all others.

        An id beyond the student's vocabulary counts among the others. Without `with_rest`, they are left out.
        """
        vocabulary = student.shape[1]
        known = ids < vocabulary
        ids, absent = ids.clip(max=vocabulary - 1), paddle.full_like(teacher, ABSENT)
        q, log_q = softmax(student)
        ours = paddle.where(known, paddle.take_along_axis(log_q, ids, 1, broadcast=False), absent)
        theirs = paddle.where(known, teacher, absent)
        if not with_rest:
            losses, gradient = self.whole(ours, theirs)
            return losses, _add_at(paddle.zeros_like(q), ids, gradient)
        others = _add_at(paddle.ones_like(q), ids, -known.cast(q.dtype)) * q
        our_rest = others.sum(1, keepdim=True) + REST_FLOOR
        their_rest = (1 - paddle.exp(theirs.cast("float64")).sum(1, keepdim=True)).clip(min=0) + REST_FLOOR
        losses, gradient = self.whole(
            paddle.concat([ours, paddle.log(our_rest)], 1),
            paddle.concat([theirs, paddle.log(their_rest).cast(teacher.dtype)], 1),
        )
        # The rest hands its gradient to its tokens. What the floor keeps of it reaches them through the softmax.
        share = gradient[:, -1:] / our_rest
        return losses, _add_at((others + REST_FLOOR * q) * share, ids, gradient[:, :-1].contiguous())


def softmax(logits: paddle.Tensor) -> tuple[paddle.Tensor, paddle.Tensor]:
    """Probabilities and their logarithms. On CPU, Paddle's own cut the latter off at -64."""
    shifted = logits - logits.max(1, keepdim=True)
    powers = paddle.exp(shifted)
    sums = powers.sum(1, keepdim=True)
    return powers / sums, shifted - paddle.log(sums)


def _log_mixture(log_p: paddle.Tensor, log_q: paddle.Tensor, beta: float) -> paddle.Tensor:
    return paddle.logaddexp(log_p + math.log(beta), log_q + math.log1p(-beta))


def _dot(a: paddle.Tensor, b: paddle.Tensor) -> paddle.Tensor:
    return (a * b).sum(1, keepdim=True)


def _add_at(rows: paddle.Tensor, ids: paddle.Tensor, values: paddle.Tensor) -> paddle.Tensor:
    return paddle.put_along_axis(rows, ids, values, 1, reduce="add", broadcast=False)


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
                part = functional.to_float32(reference.matmul(gradient, hidden[span] * scale, transpose_x=True))
                of_weight = part if of_weight is None else of_weight.add_(part)
        of_hidden = None if hidden.stop_gradient else paddle.concat(parts)
        if shard is not None and of_hidden is not None:
            dist.all_reduce(of_hidden, group=shard.group)
        ctx.weight, ctx.gradients = weight, (of_hidden, of_weight)
        return total

    @staticmethod
    def backward(ctx: Any, scale: paddle.Tensor) -> tuple[paddle.Tensor | None, ...]:
        (of_hidden, of_weight), ctx.gradients = ctx.gradients, None
        if of_weight is not None:  # It stays in float32, whatever the weight's type.
            of_weight = loss.PlainChunks.deliver(ctx.weight, of_weight, scale)
        return None if of_hidden is None else of_hidden * scale, of_weight, None


def _own_columns(gradient: paddle.Tensor, shard: VocabularyShard | None, rows: int) -> paddle.Tensor:
    """One for each row of this rank's weight, its padding included."""
    if shard is None:
        return gradient
    own = paddle.zeros([gradient.shape[0], rows])
    own[:, : shard.rows] = gradient[:, shard.start : shard.start + shard.rows]
    return own
