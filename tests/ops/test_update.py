import numpy as np
import paddle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ppfleetx import ops
from tests.ops.formulas import assert_close, seeds, strided

SETTINGS = {"lr": 0.01, "beta1": 0.8, "beta2": 0.95, "epsilon": 1e-3, "decay": 0.1, "gradient_scale": 0.5}


@settings(max_examples=15)
@given(st.integers(1, 9000), st.booleans(), seeds)
def test_adamw_matches_formula(backend, size, gaps, seed):
    random = np.random.default_rng(seed)
    weight, first, second = random.normal(size=size), np.zeros(size), np.zeros(size)
    tensors = [paddle.to_tensor(array, "float32") for array in (weight, first, second)]
    for step in (1, 2, 3):
        gradient = random.normal(size=size) * 0.01
        given = paddle.to_tensor(gradient, "float32")
        powers = {"beta1_pow": 0.8**step, "beta2_pow": 0.95**step}
        ops.adamw_(tensors[0], strided(given) if gaps else given, *tensors[1:], **SETTINGS, **powers)
        first, second = 0.8 * first + 0.2 * gradient / 2, 0.95 * second + 0.05 * (gradient / 2) ** 2
        weight = weight * 0.999 - 0.01 * first / (1 - 0.8**step) / (np.sqrt(second / (1 - 0.95**step)) + 1e-3)
    assert_close(tensors[0], weight, 1e-6)
    np.testing.assert_allclose(tensors[2], second, rtol=1e-5)


def test_adamw_refuses_unequal_shapes():
    with pytest.raises(ValueError, match="one shape"):
        ops.adamw_(*map(paddle.ones, ([4], [4], [4], [3])), **SETTINGS, beta1_pow=0.8, beta2_pow=0.95)


@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_sum_of_squares_matches_formula(backend, scale):
    random = np.random.default_rng(0)
    arrays = [(random.normal(size=size) * scale).astype("float32") for size in (0, 1, 1025, 70001)]
    tensors = [*map(paddle.to_tensor, arrays[:-1]), strided(paddle.to_tensor(arrays[-1]))]
    expected = sum((array.astype("float64") ** 2).sum() for array in arrays)
    assert ops.sum_of_squares(tensors).item() == pytest.approx(expected, rel=1e-6, abs=0)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_sum_of_squares_shows_what_is_not_finite(backend, value):
    assert not np.isfinite(ops.sum_of_squares([paddle.ones([5]), paddle.to_tensor([1, value], "float32")]).item())
