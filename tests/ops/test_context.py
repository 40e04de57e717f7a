import contextvars
import threading

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn.functional import linear as imported_early

from ppfleetx import ops
from ppfleetx.errors import ConfigError
from ppfleetx.ops import layers
from tests.ops import formulas
from tests.ops.formulas import check, normal

# 1 + 2^-12 is 1 in both half precisions.
NEARLY_ONE = 1 + 2**-12

USERS_PRODUCTS = {
    "linear": lambda x, w: imported_early(x, w, w[0] * 0),
    "matmul": lambda x, w: paddle.matmul(x, y=w),
    "transposed": lambda x, w: paddle.matmul(x, w.T, transpose_y=True),
    "operator": lambda x, w: x @ w,
    "method": lambda x, w: x.matmul(w),
    "batched": lambda x, w: paddle.bmm(x[None], w[None])[0],
    "convolution": lambda x, w: nn.functional.conv2d(x[..., None, None], w.T[..., None, None])[..., 0, 0],
}


@pytest.mark.parametrize("name", USERS_PRODUCTS)
@pytest.mark.parametrize("size", [4, 170])
def test_a_users_products_round(backend, name, size):
    product, x, identity = USERS_PRODUCTS[name], paddle.full([size, size], NEARLY_ONE), paddle.eye(size)
    random = np.random.default_rng(0)
    for dtype in ("float32", "bfloat16", "float16"):
        with ops.autocast(dtype):
            y = product(x, identity)
        assert y.dtype == paddle.float32 and (y.numpy() == (NEARLY_ONE if dtype == "float32" else 1)).all()
        check(
            product, lambda x, w: x @ w, [normal(random, size + 1, size), normal(random, size, size + 2)], (dtype, "O2")
        )
    assert (product(x, identity).numpy() == NEARLY_ONE).all()


def test_a_users_layer_keeps_paddle_grad_and_second_derivatives(native):
    def penalty(x, weight):
        (slope,) = paddle.grad(paddle.tanh(x @ weight).sum(), x, create_graph=True)
        return slope.square().sum()

    def routed(x, weight):
        with ops.autocast("float32"):
            return penalty(x, weight)

    random = np.random.default_rng(0)
    arrays = [normal(random, 200, 170), normal(random, 170, 180, scale=1 / 16)]
    for pair in zip(formulas.run(routed, arrays, "float32"), formulas.run(penalty, arrays, "float64"), strict=True):
        formulas.assert_close(*pair, 2e-5)


@pytest.mark.parametrize("layer", [nn.Linear, layers.Linear])
def test_float16_overflows_in_both_passes(backend, layer):
    model = layer(2, 2)
    model.weight.set_value(np.ones((2, 2), "float32"))
    with ops.autocast("float16"):
        assert np.isinf(model(paddle.full([1, 2], 40000.0)).numpy()).all()
        y = model(paddle.ones([1, 2]))
    (y.sum() * 70000).backward()
    assert not np.isfinite(model.weight.grad.numpy()).any()


def test_levels_and_lists(backend, notices):
    x, identity = paddle.full([1, 1], NEARLY_ONE), paddle.eye(1)
    with ops.autocast("bfloat16", "O2"):
        assert ops.linear(x, identity).dtype == paddle.bfloat16
        with ops.autocast("float32"):
            assert (x @ identity).item() == NEARLY_ONE
    with ops.autocast("bfloat16", "O1", white=["matmul_v2", "softmax"]):
        y = ops.linear(x, identity)
        assert y.dtype == paddle.float32 and y.item() == 1
    with ops.autocast("bfloat16", black=["matmul_v2"]):
        assert ops.linear(x, identity).item() == (x @ identity).item() == NEARLY_ONE
    assert len(notices) == 1 and "softmax will compute in float32" in notices[0]
    with pytest.raises(ConfigError, match="both"), ops.autocast("bfloat16", white=["mul"], black=["mul"]):
        pass


def test_other_threads_and_later_code_are_left_alone():
    x, before, seen = paddle.full([1, 1], NEARLY_ONE), paddle.matmul, []
    with pytest.raises(KeyError), ops.autocast("bfloat16"):
        thread = threading.Thread(target=lambda: seen.append((x @ paddle.eye(1)).item()))
        thread.start()
        thread.join()
        raise KeyError
    assert seen == [NEARLY_ONE] and paddle.matmul is before


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_recompute_gives_the_same_gradients(backend, dtype):
    """With dropout, nested arguments, a context variable, and no input that needs a gradient."""
    factor = contextvars.ContextVar("factor")
    first, second, x = layers.Linear(8, 24), nn.Linear(8, 8), paddle.randn([2, 9, 8])

    def block(pair, *, p):
        attended = ops.self_attention(first(pair[0]), 2, 2, dropout=p)
        return {"out": second(ops.dropout(attended, p, True)) * factor.get() + pair[1], "name": "block"}

    def gradients(call):
        paddle.seed(1)
        factor.set(2)
        with ops.autocast(dtype):
            result = call(block, (x, x), p=0.3)
        factor.set(5)
        result["out"].square().sum().backward()
        found = [layer.weight.grad.numpy() for layer in (first, second)]
        first.clear_gradients(), second.clear_gradients()
        return found

    plain = gradients(lambda function, *args, **kwargs: function(*args, **kwargs))
    for actual, expected in zip(gradients(ops.recompute), plain, strict=True):
        np.testing.assert_array_equal(actual, expected)
