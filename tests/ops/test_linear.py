import ctypes
import gc

import numpy as np
import paddle
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ppfleetx import ops
from ppfleetx.ops import functional, layers
from ppfleetx.ops import precision as policy
from tests.ops import formulas
from tests.ops.formulas import check, normal, precisions, seeds, stored

BFLOAT16 = ("bfloat16", "O2")


@settings(max_examples=60)
@given(
    st.sampled_from([1, 2, 5, 16, 47, 49, 131]),
    st.integers(1, 150),
    st.integers(1, 150),
    st.sampled_from(list(formulas.ACTIVATIONS)),
    st.booleans(),
    st.booleans(),
    precisions,
    st.booleans(),
    seeds,
)
@example(7, 33, 4133, None, True, True, BFLOAT16, False, 0)
@example(7, 33, 4133, "gelu", True, False, ("float32", "O2"), False, 0)
def test_linear_matches_formula(backend, rows, inputs, outputs, activation, biased, transposed, precision, gaps, seed):
    random = np.random.default_rng(seed)
    weight = normal(random, inputs, outputs, scale=1 / 8)
    # The offset keeps sums off ReLU's corner.
    arrays = [normal(random, 1, rows, inputs), weight.T if transposed else weight, normal(random, outputs) + 2**-15]

    def operation(x, weight, bias=None):
        return functional.product(stored(x, precision), weight, bias, activation, transposed=transposed)

    def formula(x, weight, bias=0):
        return formulas.ACTIVATIONS[activation](x @ (weight.T if transposed else weight) + bias)

    check(operation, formula, arrays[: 3 if biased or activation == "relu" else 2], precision, gaps)


@pytest.mark.parametrize("activation", list(formulas.ACTIVATIONS))
def test_activations_hold_far_from_zero_and_keep_nan(backend, activation):
    values = np.array([[-1e6, -200, -70, -9, -1e-6, 1e-6, 9, 70, 200, 1e6, np.nan]]).T
    x = paddle.to_tensor(values, "float32", stop_gradient=False)
    y = ops.linear(x, paddle.ones([1, 1]), None, activation)
    y.sum().backward()
    expected = formulas.ACTIVATIONS[activation](paddle.to_tensor(values))
    np.testing.assert_allclose(y[:-1], expected[:-1], rtol=1e-6, atol=1e-9)
    assert np.isfinite(x.grad[:-1].numpy()).all()
    assert np.isnan(y[-1].item()) or (backend, activation) == ("plain", "relu")


@pytest.mark.parametrize("transposed", [False, True])
def test_a_decoded_row_does_not_depend_on_its_batch(native, transposed):
    x, weight = paddle.randn([19, 77]), paddle.randn([77, 77])
    together = functional.product(x, weight, transposed=transposed)
    for row in (0, 17):
        np.testing.assert_array_equal(functional.product(x[row], weight, transposed=transposed), together[row])


@pytest.mark.parametrize(
    "shapes", [([3, 4], [5, 6], [6]), ([3, 5], [5, 6], [5]), ([3, 5], [5], [5]), ([], [1, 1], [1])]
)
def test_wrong_shapes_are_refused(backend, shapes):
    with pytest.raises(ValueError, match="do not fit"):
        ops.linear(*map(paddle.ones, shapes))


def test_no_rows(backend):
    assert ops.linear(paddle.ones([0, 3]), paddle.ones([3, 2])).shape == [0, 2]


def test_a_kept_cast_follows_its_weight(native):
    layer, x = layers.Linear(40, 40), paddle.ones([1, 40])

    def result():
        with paddle.no_grad(), ops.autocast(*BFLOAT16):
            return layer(x).cast("float32").numpy()

    result()
    assert id(layer.weight) in policy.kept_casts
    layer.weight.set_value(np.ones((40, 40), "float32"))
    assert (result() == 40).all()
    ctypes.c_float.from_address(layer.weight.data_ptr() + 4 * (1 * 40 + 30)).value = 3
    ops.weights_changed()
    assert result()[0, 30] == 42
    key, layer = id(layer.weight), None
    gc.collect()
    assert key not in policy.kept_casts


def tied_model():
    paddle.seed(0)
    embedding, norm, linear = layers.Embedding(11, 8), layers.LayerNorm(8), layers.Linear(8, 8)
    head = layers.OutputHead(11, 8, embedding.weight)
    ids = paddle.randint(0, 11, [3, 20])

    def loss():
        # The last term gives one weight a gradient through Paddle's own path as well.
        return 0.3 * head(linear(norm(embedding(ids))), ids, paddle.ones(ids.shape)) + linear.weight.square().sum()

    return [embedding.weight, *norm.parameters(), *linear.parameters()], loss


@pytest.mark.parametrize("set_to_zero", [False, True])
def test_direct_gradients_equal_ordinary_ones(native, set_to_zero):
    weights, loss = tied_model()
    loss().backward()
    expected = [weight.grad.numpy() * 3 for weight in weights]
    for weight in weights:
        weight.clear_gradient(set_to_zero)
    for _ in range(3):
        value = loss()
        with ops.direct_gradients():
            value.backward()
    for weight, gradient in zip(weights, expected, strict=True):
        formulas.assert_close(weight.grad, gradient, 1e-6)


def test_direct_gradients_respect_hooks_and_frozen_weights(native):
    weights, loss = tied_model()
    weights[0].register_hook(lambda gradient: gradient * 0)
    weights[1].stop_gradient = True
    value = loss()
    with ops.direct_gradients():
        value.backward()
    assert not weights[0].grad.any() and weights[1].grad is None and weights[2].grad.any()


def test_a_weight_may_be_freed_between_forward_and_backward(native):
    layer, x = layers.Linear(8, 8), paddle.randn([60, 8])
    x.stop_gradient = False
    values, y = layer.weight.numpy(), layer(x)
    layer.weight._clear_data()
    paddle.to_tensor(values)._share_buffer_to(layer.weight)
    y.sum().backward()
    formulas.assert_close(x.grad, np.ones((60, 8)) @ values.T, 1e-6)


def test_an_input_changed_in_place_is_reported(native):
    x = paddle.ones([3, 8])
    y = layers.Linear(8, 8)(x)
    x.scale_(2)
    with pytest.raises((OSError, RuntimeError), match="changed in place"):
        y.sum().backward()
