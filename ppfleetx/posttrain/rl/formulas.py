"""Advantages and losses. Each loss has one value for each token."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import paddle

from ppfleetx import device

_EPSILON = 1e-6
# A ratio beyond e to this power says only that something broke, and must not overflow.
_LARGEST_LOG_RATIO = 20.0


def group_advantages(rewards: np.ndarray, scale: bool) -> np.ndarray:
    """`rewards` has a row for each prompt. A row of equal rewards teaches nothing, and gets exactly zero."""
    centred = rewards - rewards.mean(axis=1, keepdims=True)
    if scale:
        centred = centred / (rewards.std(axis=1, ddof=1, keepdims=True) + _EPSILON)
    return np.where((rewards == rewards[:, :1]).all(axis=1, keepdims=True), 0.0, centred)


def generalised_advantages(reward: float, values: np.ndarray, gamma: float, decay: float) -> np.ndarray:
    """For one rollout's own tokens, of which the last earns the reward. `values` are taken before each token."""
    advantages, running, following = np.zeros(len(values)), 0.0, reward
    for index in reversed(range(len(values))):
        running = advantages[index] = following - values[index] + gamma * decay * running
        following = gamma * values[index]
    return advantages


def whitened(values: np.ndarray, mean: float, variance: float) -> np.ndarray:
    return (values - mean) / (np.sqrt(variance) + _EPSILON)


def policy_loss(
    logprobs: paddle.Tensor,
    old: paddle.Tensor,
    advantages: paddle.Tensor,
    clip_range: float,
    clip_range_high: float | None = None,
    lengths: Sequence[int] | None = None,
) -> tuple[paddle.Tensor, paddle.Tensor]:
    """The clipped surrogate, and whether the clip holds each token back.

    With the `lengths` of the rollouts, each token has the geometric mean of its rollout's ratios.
    """
    log_ratio = logprobs - old if lengths is None else _rollout_means(logprobs - old, lengths)
    ratio = paddle.exp(log_ratio.clip(-_LARGEST_LOG_RATIO, _LARGEST_LOG_RATIO))
    plain = -ratio * advantages
    clipped = -ratio.clip(1 - clip_range, 1 + (clip_range_high or clip_range)) * advantages
    return paddle.where(clipped > plain, clipped, plain), clipped > plain


def _rollout_means(values: paddle.Tensor, lengths: Sequence[int]) -> paddle.Tensor:
    """Through a padded table, whose sums have a fixed order on any device."""
    counts = np.array([length for length in lengths if length] or [1])
    inside = np.arange(counts.max()) < counts[:, None]
    table = paddle.gather(values, device.to_tensor(np.cumsum(inside) - 1)).reshape(inside.shape)
    means = (table * device.to_tensor(inside / counts[:, None], "float32")).sum(axis=1, keepdim=True)
    return paddle.gather(means.expand(inside.shape).flatten(), device.to_tensor(np.flatnonzero(inside)))


def importance_weights(old: paddle.Tensor, sampled: paddle.Tensor, cap: float) -> paddle.Tensor:
    """For tokens that older weights have sampled. The cap trades a little bias for a bounded variance."""
    return paddle.exp((old - sampled).clip(max=_LARGEST_LOG_RATIO)).clip(max=cap)


def kl_estimate(logprobs: paddle.Tensor, reference: paddle.Tensor) -> paddle.Tensor:
    """Of the policy's divergence from the reference: unbiased over the policy's samples, and never negative."""
    log_ratio = (reference - logprobs).clip(-_LARGEST_LOG_RATIO, _LARGEST_LOG_RATIO)
    return paddle.expm1(log_ratio) - log_ratio


def value_loss(values: paddle.Tensor, old: paddle.Tensor, returns: paddle.Tensor, clip_range: float) -> paddle.Tensor:
    moved = values - old
    plain, clipped = (values - returns) ** 2, (old + moved.clip(-clip_range, clip_range) - returns) ** 2
    return 0.5 * paddle.where(clipped > plain, clipped, plain)
