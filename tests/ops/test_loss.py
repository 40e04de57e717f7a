import numpy as np
import paddle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ppfleetx import ops
from ppfleetx.errors import DataError
from ppfleetx.ops import layers, loss
from tests.ops import formulas
from tests.ops.formulas import check, normal, precisions, seeds, stored


@settings(max_examples=40)
@given(
    st.integers(1, 35),
    st.integers(2, 300),
    st.integers(1, 40),
    st.sampled_from([None, 1, 7]),
    st.booleans(),
    st.sampled_from([0, 0.4, 1]),
    precisions,
    st.booleans(),
    seeds,
)
def test_loss_matches_formula(backend, length, vocab, width, chunk, summed, ignored, precision, gaps, seed):
    random = np.random.default_rng(seed)
    labels = np.where(random.random((2, length)) < ignored, -100, random.integers(0, vocab, (2, length)))
    weights = random.integers(0 if ignored else 1, 4, (2, length)) / 2

    def operation(hidden, weight):
        token_weights = paddle.to_tensor(weights) if summed else None
        return loss.cross_entropy(
            stored(hidden, precision), weight, paddle.to_tensor(labels), token_weights, None, chunk
        )

    def formula(hidden, weight):
        losses = formulas.token_losses(hidden, weight, labels)
        return (losses * paddle.to_tensor(weights)).sum() if summed else losses

    arrays = [normal(random, 2, length, width), normal(random, vocab, width, scale=1 / 4)]
    check(operation, formula, arrays, precision, gaps)


@pytest.mark.parametrize("precision", [("float32", "O2"), ("bfloat16", "O2")])
def test_per_token_losses_under_a_frozen_weight(backend, precision):
    random = np.random.default_rng(0)
    labels, weight = np.array([1, -100, 4, 0, 2]), normal(random, 5, 6, scale=1 / 4)
    check(
        lambda x: loss.cross_entropy(x, paddle.to_tensor(weight, "float32"), paddle.to_tensor(labels), None, None, 2),
        lambda x: formulas.token_losses(x, paddle.to_tensor(weight, "float64"), labels),
        [normal(random, 5, 6)],
        precision,
    )


def test_token_weights_may_need_a_gradient(backend):
    random = np.random.default_rng(0)
    labels, arrays = np.array([1, 0, 4]), [normal(random, 3, 6), normal(random, 5, 6), np.array([0.0, 1, 2])]
    check(
        lambda hidden, weight, scale: loss.cross_entropy(hidden, weight, paddle.to_tensor(labels), scale, None, 2),
        lambda hidden, weight, scale: (formulas.token_losses(hidden, weight, labels) * scale).sum(),
        arrays,
    )


def test_all_the_logits_never_exist(backend, monkeypatch):
    monkeypatch.setattr("ppfleetx.ops.cpu.memory._LARGE", 2**60)  # So that Paddle's peak counts every tensor.
    head, hidden = layers.OutputHead(4000, 4, chunk_size=16), paddle.randn([1000, 4])
    labels, core = paddle.zeros([1000], "int64"), paddle.base.core
    core.host_memory_stat_reset_peak_value("Allocated", 0)
    before = core.host_memory_stat_current_value("Allocated", 0)
    head(hidden, labels, paddle.ones([1000])).backward()
    head(hidden, labels).sum().backward()
    assert core.host_memory_stat_peak_value("Allocated", 0) - before < 1000 * 4000 * 4 / 4


def test_float16_overflows_in_the_backward_pass(backend):
    head, hidden = layers.OutputHead(5, 4), paddle.ones([3, 4])
    with ops.autocast("float16"):
        value = head(hidden, paddle.zeros([3], "int64"), paddle.ones([3]))
    (value * 2.0**20).backward()
    assert np.isinf(head.weight.grad.numpy()).any()


def test_a_nan_reaches_the_loss(backend):
    hidden = paddle.to_tensor([[1.0, float("nan")]])
    assert np.isnan(layers.OutputHead(40, 2)(hidden, paddle.zeros([1], "int64"), paddle.ones([1])).item())


def test_wrong_labels_are_refused(backend):
    head = layers.OutputHead(5, 4)
    with pytest.raises(DataError, match="Label 5 is beyond"):
        head(paddle.ones([2, 4]), paddle.to_tensor([0, 5]))
    with pytest.raises(ValueError, match="need labels"):
        head(paddle.ones([2, 4]), paddle.to_tensor([0]))
    with pytest.raises(ValueError, match="does not fit"):
        head(paddle.ones([2, 3]), paddle.to_tensor([0, 1]))


def test_a_weight_of_nan_at_an_ignored_label_is_no_data_error(backend):
    value = layers.OutputHead(16, 2)(paddle.ones([2, 2]), paddle.to_tensor([-100, 3]), paddle.full([2], float("nan")))
    assert np.isnan(value.item())
