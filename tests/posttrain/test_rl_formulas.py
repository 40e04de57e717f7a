"""Each advantage and loss against its definition, in float64."""

import math
import statistics

import numpy as np
import paddle
import pytest

from ppfleetx.posttrain.rl import formulas

RANDOM = np.random.default_rng(0)


def test_group_advantages():
    rewards = np.array([[1.0, 0.0, 0.25], [0.1, 0.1, 0.1]])
    centred = [reward - statistics.mean(rewards[0]) for reward in rewards[0]]
    np.testing.assert_allclose(formulas.group_advantages(rewards, scale=False)[0], centred)
    scaled = formulas.group_advantages(rewards, scale=True)
    np.testing.assert_allclose(scaled[0], np.divide(centred, statistics.stdev(rewards[0])), rtol=1e-5)
    assert scaled[1].tolist() == [0, 0, 0]


@pytest.mark.parametrize(("gamma", "decay"), [(1, 1), (0.9, 0.8), (0.99, 0)])
def test_generalised_advantages(gamma, decay):
    values = RANDOM.normal(size=6)
    rewards, following = [0] * 5 + [2.5], [*values[1:], 0]
    errors = [rewards[t] + gamma * following[t] - values[t] for t in range(6)]
    expected = [sum((gamma * decay) ** lag * error for lag, error in enumerate(errors[t:])) for t in range(6)]
    np.testing.assert_allclose(formulas.generalised_advantages(2.5, values, gamma, decay), expected)


def check(function, definition, *columns):
    """The values, and the gradients for the first column by central differences."""
    tensors = [paddle.to_tensor(column, "float32") for column in columns]
    tensors[0].stop_gradient = False
    losses = function(*tensors)
    losses.sum().backward()
    rows = list(zip(*columns, strict=True))
    np.testing.assert_allclose(losses.numpy(), [definition(*row) for row in rows], atol=1e-5)
    slopes = [(definition(x + 1e-7, *rest) - definition(x - 1e-7, *rest)) / 2e-7 for x, *rest in rows]
    np.testing.assert_allclose(tensors[0].grad.numpy(), slopes, atol=1e-5)


def test_losses_and_their_gradients():
    new, old, other = RANDOM.normal(size=(3, 200)) * 0.3
    new[:5] = old[:5]  # As in the first update on a batch.

    def surrogate(new, old, advantage):
        ratio = math.exp(new - old)
        return -min(ratio * advantage, min(max(ratio, 0.8), 1.2) * advantage)

    def value(new, old, target):
        return 0.5 * max((new - target) ** 2, (min(max(new, old - 0.2), old + 0.2) - target) ** 2)

    check(lambda *columns: formulas.policy_loss(*columns, 0.2)[0], surrogate, new, old, other)
    check(lambda *columns: formulas.value_loss(*columns, 0.2), value, new, old, other)
    check(formulas.kl_estimate, lambda new, old: math.exp(old - new) - (old - new) - 1, new, old)
