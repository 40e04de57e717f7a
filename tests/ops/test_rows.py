import numpy as np
import paddle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ppfleetx import ops
from ppfleetx.ops import functional, layers, reference
from ppfleetx.ops.cpu import rows as cpu_rows
from tests.ops import formulas
from tests.ops.formulas import check, normal, precisions, seeds, stored

rows, widths = st.integers(1, 40), st.integers(3, 131)


@settings(max_examples=40)
@given(rows, widths, st.booleans(), st.booleans(), st.sampled_from([1e-5, 0.01]), precisions, st.booleans(), seeds)
def test_norm_matches_formula(backend, rows, width, centred, fused, epsilon, precision, gaps, seed):
    random = np.random.default_rng(seed)
    arrays = [normal(random, 2, rows, width), normal(random, width)]
    arrays += [normal(random, width)] * centred + [normal(random, 2, rows, width) + 3] * fused

    def operation(x, weight, *rest):
        bias, residual = rest[0] if centred else None, rest[-1] if fused else None
        results = functional.norm(stored(x, precision), residual, weight, bias, epsilon, centred)
        return results if fused else results[0]

    def formula(x, weight, *rest):
        total = x + rest[-1] if fused else x
        normed = formulas.norm(total, weight, rest[0] if centred else None, epsilon, centred)
        return (normed, total) if fused else normed

    check(operation, formula, arrays, precision, gaps)


@pytest.mark.parametrize("used", [0, 1])
def test_either_output_of_a_norm_may_go_unused(backend, used):
    arrays, layer = [normal(np.random.default_rng(seed), 3, 9) for seed in (0, 1)], layers.RMSNorm(9)
    check(
        lambda x, y: layer(x, y)[used], lambda x, y: (formulas.norm(x + y, 1, None, 1e-6, False), x + y)[used], arrays
    )


def test_layer_norm_far_from_zero(native):
    values = normal(np.random.default_rng(0), 4, 64) + 1000
    check(layers.LayerNorm(64), lambda x: formulas.norm(x, 1, None, 1e-5, True), [values])


@settings(max_examples=15)
@given(rows, widths, st.sampled_from(["silu", "gelu_tanh"]), precisions, st.booleans(), seeds)
def test_a_gated_activation_matches_formula(backend, rows, width, activation, precision, gaps, seed):
    def formula(x):
        return formulas.ACTIVATIONS[activation](x[:, :width]) * x[:, width:]

    values = normal(np.random.default_rng(seed), rows, 2 * width)
    check(lambda x: ops.glu(stored(x, precision), activation), formula, [values], precision, gaps)


@settings(max_examples=15)
@given(rows, st.sampled_from([(1, 1, 5), (6, 2, 26), (4, 4, 64)]), precisions, st.booleans(), seeds)
def test_the_norms_of_heads_match_formula(native, rows, sizes, precision, gaps, seed):
    (heads, kv_heads, dim), random = sizes, np.random.default_rng(seed)

    def operation(qkv, *weights):
        return cpu_rows.norm_heads(stored(qkv, precision), *weights, cpu_rows.HeadsForm(heads, kv_heads, 1e-3))

    def formula(qkv, *weights):
        *parts, v = qkv.reshape([rows, -1, dim]).split([heads, kv_heads, kv_heads], axis=1)
        normed = [formulas.norm(x, weight, None, 1e-3, False) for x, weight in zip(parts, weights, strict=True)]
        return paddle.concat([*normed, v], axis=1).flatten(1)

    arrays = [normal(random, rows, (heads + 2 * kv_heads) * dim), normal(random, dim), normal(random, dim)]
    check(operation, formula, arrays, precision, gaps)


@settings(max_examples=15)
@given(rows, widths, st.booleans(), precisions, st.booleans(), seeds)
def test_add_matches_formula(backend, rows, width, broadcast, precision, gaps, seed):
    random = np.random.default_rng(seed)
    arrays = [normal(random, rows, width), normal(random, 1 if broadcast else rows, width)]
    check(lambda a, b: ops.add(stored(a, precision), b), lambda a, b: a + b, arrays, precision, gaps)


@settings(max_examples=10)
@given(rows, widths, st.sampled_from(["int32", "int64"]), st.booleans(), seeds)
def test_embedding_matches_formula(backend, count, width, dtype, gaps, seed):
    random = np.random.default_rng(seed)
    ids = random.integers(0, count, (3, 17))
    one_hot, tensor = paddle.to_tensor(np.eye(count)[ids]), paddle.to_tensor(ids, dtype)
    tensor = formulas.strided(tensor) if gaps else tensor
    check(
        lambda table: functional.embedding(tensor, table), lambda table: one_hot @ table, [normal(random, count, width)]
    )


@pytest.mark.parametrize("token", [-1, 5])
def test_an_id_outside_the_table_is_refused(backend, token):
    with pytest.raises(ValueError, match="outside an embedding"):
        layers.Embedding(5, 3)(paddle.to_tensor([token]))


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_dropout_is_independent_seeded_and_shared_with_backward(backend, p):
    x = paddle.ones([50, 4096])
    x.stop_gradient = False
    paddle.seed(3)
    y = ops.dropout(x, p, True)
    y.sum().backward()
    np.testing.assert_array_equal(x.grad, y)
    np.testing.assert_allclose(np.unique(y), [0, 1 / (1 - p)], rtol=1e-6)
    dropped, later = y.numpy() == 0, ops.dropout(x, p, True).numpy() == 0
    assert dropped.mean() == pytest.approx(p, abs=0.005)
    for other in (later, np.roll(dropped, 1, 0), np.roll(dropped, 1, 1), np.roll(dropped, 16, 1)):
        assert (dropped & other).mean() == pytest.approx(p * p, abs=0.005)
    paddle.seed(3)
    np.testing.assert_array_equal(ops.dropout(x, p, True), y)
    assert ops.dropout(x, p, False) is x and not ops.dropout(x, 1.0, True).any()


def test_wrong_arguments_are_refused(native):
    with pytest.raises(ValueError, match="cannot take"):
        layers.LayerNorm(4)(paddle.ones([2, 5]))
    with pytest.raises(ValueError, match="even"):
        ops.swiglu(paddle.ones([2, 5]))
    with pytest.raises(ValueError, match="between 0 and 1"):
        ops.dropout(paddle.ones([2]), 1.5, True)


@pytest.mark.parametrize("has_bias", [True, False])
def test_a_frozen_layer_norms_weight_is_in_its_inputs_gradient(has_bias):
    rng = np.random.default_rng(0)
    values, weight, upstream = (rng.normal(size=shape).astype("float32") for shape in ((3, 16), 16, (3, 16)))
    x, bias = paddle.to_tensor(values, stop_gradient=False), paddle.ones([16]) if has_bias else None
    (reference.layer_norm(x, paddle.to_tensor(weight), bias, 1e-5) * paddle.to_tensor(upstream)).sum().backward()
    spread = np.sqrt(values.var(1, keepdims=True) + 1e-5)
    normed, scaled = (values - values.mean(1, keepdims=True)) / spread, upstream * weight
    expected = scaled - scaled.mean(1, keepdims=True) - normed * (scaled * normed).mean(1, keepdims=True)
    np.testing.assert_allclose(x.grad.numpy(), expected / spread, atol=1e-5)
