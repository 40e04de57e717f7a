"""A linear layer computes a norm's or an activation's result again, in place of keeping it."""

import numpy as np
import paddle
import pytest

from ppfleetx import device, ops
from ppfleetx.ops import layers
from tests.ops import formulas
from tests.ops.formulas import check, normal

WIDTH = 24
PRODUCERS = {
    "layer norm": (lambda x, _: layers.LayerNorm(WIDTH)(x), lambda x, _: formulas.norm(x, 1, None, 1e-5, True)),
    "norm of a sum": (
        lambda x, _: layers.RMSNorm(WIDTH)(x, x * x)[0],
        lambda x, _: formulas.norm(x + x * x, 1, None, 1e-6, False),
    ),
    "gelu": (lambda x, up: ops.linear(x, up, None, "gelu"), lambda x, up: formulas.ACTIVATIONS["gelu"](x @ up)),
    "swiglu": (
        lambda x, up: ops.swiglu(paddle.concat([x, x @ up], -1)),
        lambda x, up: formulas.ACTIVATIONS["silu"](x) * (x @ up),
    ),
}


def arrays(rows):
    random = np.random.default_rng(rows)
    return [normal(random, rows, WIDTH), normal(random, WIDTH, WIDTH, scale=1 / 8)]


@pytest.mark.parametrize("precision", [("float32", "O2"), ("bfloat16", "O2"), ("bfloat16", "O1")])
@pytest.mark.parametrize("rows", [5, 67])
@pytest.mark.parametrize("name", PRODUCERS)
def test_the_gradients_are_those_of_the_formula(native, name, rows, precision):
    operation, formula = PRODUCERS[name]
    check(lambda x, w: ops.linear(operation(x, w), w), lambda x, w: formula(x, w) @ w, arrays(rows), precision)


@pytest.mark.parametrize("name", PRODUCERS)
def test_the_result_is_not_kept(native, name):
    x, weight = (paddle.to_tensor(array, "float32", stop_gradient=False) for array in arrays(1024))
    middle = PRODUCERS[name][0](x, weight)
    out = ops.linear(middle, weight)
    before = device.allocated_memory()
    del middle
    assert before - device.allocated_memory() >= 1024 * WIDTH * 4
    assert not out.stop_gradient


@pytest.mark.parametrize("change", [lambda x: x.scale_(3.0), lambda x: x.__setitem__(0, 7.0)])
@pytest.mark.parametrize("changed", ["result", "source"])
def test_a_change_in_place_does_not_reach_the_weight_by_another_way(native, changed, change):
    source, weight = (paddle.to_tensor(array, "float32") for array in arrays(67))
    weight.stop_gradient = False
    result = layers.LayerNorm(WIDTH)(source)
    result.stop_gradient = True
    change(result if changed == "result" else source)
    ops.linear(result, weight).sum().backward()
    formulas.assert_close(weight.grad, result.numpy().T @ np.ones((67, WIDTH)), 2e-5)
