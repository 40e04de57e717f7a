"""The packed matmul, at sizes that take several blocks, and LoRA's corrections on top of it."""

import numpy as np
import paddle
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ppfleetx import device, ops
from ppfleetx.config.schema.model import LoraKeys
from ppfleetx.models.common.lora import LoraLinear
from ppfleetx.ops import functional, layers
from ppfleetx.ops.cpu.lora import corrected_linear
from ppfleetx.ops.cpu.memory import array, empty, pointer
from ppfleetx.ops.native.library import kernels
from tests.ops import formulas
from tests.ops.formulas import check, normal, seeds, stored

TYPES = st.sampled_from(["float32", "bfloat16"])


def within_nan(values, dtype):
    """With three more columns, which spoil the result if they are read into it."""
    return paddle.to_tensor(np.pad(values, [(0, 0), (0, 3)], constant_values=np.nan), "float32").cast(dtype)


@pytest.fixture(autouse=True)
def _all_threads_afterwards(native):
    yield
    kernels().set_threads(device.threads())


@settings(max_examples=40)
@given(*[st.integers(1, 200)] * 3, TYPES, TYPES, st.booleans(), st.booleans(), st.booleans(), st.integers(1, 5))
@example(1201, 419, 1571, "float32", "float32", False, True, True, 3)
@example(1201, 419, 1571, "bfloat16", "float32", False, False, False, 2)
@example(131, 2309, 1567, "bfloat16", "bfloat16", False, True, True, 7)
def test_any_operands_give_the_exact_sums(m, n, k, left, right, a_transposed, b_transposed, accumulate, threads):
    random = np.random.default_rng(0)
    a, b, c = (random.integers(-9, 9, shape).astype("float32") for shape in ((m, k), (k, n), (m, n)))
    x, y = within_nan(a.T if a_transposed else a, left), within_nan(b.T if b_transposed else b, right)
    out = within_nan(c, "float32")
    kernels().set_threads(threads)
    operands = array(x), x.shape[1], a_transposed, array(y), y.shape[1], b_transposed
    kernels().multiply(m, n, k, *operands, pointer(out), n + 3, accumulate)
    np.testing.assert_array_equal(out, within_nan(a @ b + c * accumulate, "float32"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_layer_of_real_size_is_right_on_any_number_of_threads(dtype, transposed):
    random = np.random.default_rng(0)
    x, weight, bias = random.normal(size=(1300, 1601)), random.normal(size=(1601, 400)) / 40, random.normal(size=400)
    tensors = [paddle.to_tensor(one, "float32") for one in (x, weight.T if transposed else weight, bias)]
    results = []
    for threads in (1, 3):
        kernels().set_threads(threads)
        with ops.autocast(dtype):
            results.append(functional.product(*tensors, "relu", transposed=transposed).cast("float32"))
    for result in results:
        formulas.assert_close(result, np.maximum(x @ weight + bias, 0), formulas.TOLERANCE[dtype])


@settings(max_examples=20)
@given(
    st.sampled_from([1, 7, 49, 131]),
    st.integers(1, 17),
    st.sampled_from([("float32", "O2"), ("bfloat16", "O2"), ("bfloat16", "O1")]),
    st.booleans(),
    seeds,
)
def test_corrections_match_formula(rows, rank, precision, gaps, seed):
    random = np.random.default_rng(seed)
    weight, bias = normal(random, 37, 90, scale=1 / 8), normal(random, 90)
    factors = [normal(random, *shape, scale=1 / 4) for shape in ((37, rank), (rank, 41), (37, rank), (rank, 19))]

    def operation(x, a, b, c, d):
        frozen = (paddle.to_tensor(one, "float32") for one in (weight, bias))
        operands = getattr(paddle, precision[0])
        return corrected_linear(stored(x, precision), *frozen, [(a, b, 0), (c, d, 71)], operands, 0.5, 0.0)

    def formula(x, a, b, c, d):
        corrections = paddle.concat([x @ a @ b, paddle.zeros([2, rows, 30], "float64"), x @ c @ d], axis=-1)
        return x @ paddle.to_tensor(weight) + paddle.to_tensor(bias) + corrections / 2

    check(operation, formula, [normal(random, 2, rows, 37), *factors], precision, gaps)


@pytest.mark.parametrize("rows", [5, 60])
def test_float32_rounds_no_input_of_a_weight_that_is_held_in_bfloat16(rows):
    x, weight = paddle.randn([rows, 64]), paddle.randn([64, 40]).cast("bfloat16")
    expected = x.numpy().astype("float64") @ weight.cast("float32").numpy()
    found = corrected_linear(x, weight, None, [], paddle.float32, 1.0, 0.0)
    formulas.assert_close(found, expected, formulas.TOLERANCE["float32"])


def test_a_hook_is_still_called_and_dropout_drops_the_same_values():
    layer = LoraLinear(layers.Linear(24, 40), LoraKeys(rank=4, dropout=0.3), {"q": 20, "v": 10})
    layer.base.weight.stop_gradient = layer.base.bias.stop_gradient = True
    trained = [weight for weight in layer.parameters() if weight.trainable]
    for weight in trained:
        weight.set_value(paddle.randn(weight.shape))
    values, calls = np.random.default_rng(0).normal(size=(3, 20, 24)), []

    def run():
        paddle.seed(1)
        layer.clear_gradients()
        results = formulas.run(lambda x: layer(layers.RMSNorm(24)(x)), [values], "float32")
        return [*results, *(weight.grad.clone() for weight in trained)]

    fused = run()
    layer.lora_b_v.register_forward_post_hook(lambda *_: calls.append(1))
    for actual, expected in zip(fused, run(), strict=True):
        formulas.assert_close(actual, expected, formulas.TOLERANCE["float32"])
    assert calls == [1]


@pytest.mark.parametrize(("dtype", "size"), [(paddle.float32, 4), (paddle.bfloat16, 2)])
def test_a_large_tensor_is_counted_for_as_long_as_a_view_of_it_lives(dtype, size):
    before = device.allocated_memory()
    tensor = empty([1000, 1001], dtype)
    assert (tensor.dtype, tensor.shape, tensor.data_ptr() % 64) == (dtype, [1000, 1001], 0)
    view = tensor[5:]
    del tensor
    held = device.allocated_memory()
    del view
    assert held - device.allocated_memory() == 1000 * 1001 * size
    assert device.peak_memory() >= held > before
