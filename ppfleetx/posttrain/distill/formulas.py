"""Divergences between rows of logits, each with its gradient, so that no logits are kept for a backward pass."""

from __future__ import annotations

import math
from dataclasses import dataclass

import paddle

from ppfleetx.config.distill_keys import DivergenceName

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
