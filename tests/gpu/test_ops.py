"""Our operations on an accelerator: under `paddle.amp`, and with ids out of range."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

from ppfleetx import ops
from ppfleetx.core import BasicModule, EagerEngine, Loss, Plan
from ppfleetx.errors import DataError
from ppfleetx.ops import layers
from tests import standin
from tests.ops import formulas
from tests.ops.formulas import check, normal
from tests.support import devices
from tests.support.devices import ACCELERATORS, DEVICES
from tests.support.ranks import run_ranks
from tests.support.regression import fit, settings

VOCABULARY = 15


def follow_paddles_state():
    random = np.random.default_rng(0)
    arrays = [normal(random, 2, 8, 24), normal(random, 24, 24, scale=1 / 8), normal(random, 24)]
    labels, layer = random.integers(0, 24, (2, 8)), layers.Linear(24, 24, bias=False)
    layer.weight.set_value(arrays[1].astype("float32"))

    def block(x, weight, bias):
        attended = ops.self_attention(ops.linear(layer(x), weight, bias), 1, 1).tile([1, 1, 3])
        return attended, layers.OutputHead(24, 24, weight)(attended, paddle.to_tensor(labels))

    def formula(x, weight, bias):
        qkv = x @ paddle.to_tensor(arrays[1]) @ weight + bias
        attended = formulas.attention(*paddle.split(qkv.unsqueeze(2), 3, -1)).squeeze(2).tile([1, 1, 3])
        return attended, formulas.token_losses(attended, weight, labels)

    for call in (lambda function, *inputs: function(*inputs), ops.recompute):

        def switched_off(*inputs, call=call):
            with ops.autocast("float16"), paddle.amp.auto_cast(enable=False):
                return call(block, *inputs)

        check(switched_off, formula, arrays)

    x = paddle.ones([1, 24])
    with ops.autocast("float16"):
        half = layer(x)
        with ops.autocast("float32"):
            assert (half.dtype, layer(half).dtype) == (paddle.float16, paddle.float32)
    with ops.autocast("float32"), paddle.amp.auto_cast(dtype="float16"):
        assert ops.self_attention(layer(x[None]), 1, 1).dtype == paddle.float16


@pytest.mark.parametrize("device", ACCELERATORS)
def test_operations_follow_a_users_own_auto_cast(device):
    run_ranks(follow_paddles_state, 1, device=device)


def share_a_cast():
    layer, x = layers.Linear(256, 256), paddle.ones([1, 256])
    layer.weight.set_value(np.zeros((256, 256), "float32"))
    x.stop_gradient = False
    with ops.autocast("float16"):
        outputs = [layer(x)]
        before = paddle.device.memory_allocated(paddle.get_device())
        outputs.append(layer(x))
        assert paddle.device.memory_allocated(paddle.get_device()) - before < 256 * 256 * 2
    for output in outputs:
        output.cast("float32").sum().backward()
    assert layer.weight.grad.dtype == paddle.float32 and (layer.weight.grad.numpy() == 2).all()
    layer.weight.set_value(np.ones((256, 256), "float32"))
    with ops.autocast("float16"):
        assert (layer(x).numpy() == 256).all()


@pytest.mark.parametrize("device", ACCELERATORS)
def test_micro_batches_share_a_cast_until_their_backward_passes(device):
    run_ranks(share_a_cast, 1, device=device)


# Each is beyond float16 for the values of `reduce_in_float32`.
REDUCTIONS = {
    "sum": lambda x, _: x.sum(),
    "cumsum": lambda x, _: x[:, :1].flatten().cumsum()[-1],
    "product": lambda x, _: x[0].prod(),
    "dot": lambda x, _: paddle.dot(x[:, 0], x[:, 1]),
    "norm": lambda x, _: paddle.linalg.vector_norm(x, 1),
    "power": lambda x, _: (x[0] ** 4).mean() + (x[0] ** (x[0] / 8)).mean(),
    "exp": lambda x, _: x.exp().mean(),
    "logsumexp": lambda x, _: paddle.logsumexp(x, 1).max() * 4096,
    "log of softmax": lambda x, _: -F.softmax(x * paddle.arange(4).astype(x.dtype) / 2).log().sum(),
    "cross entropy": lambda x, y: F.cross_entropy(x, y, reduction="sum"),
    "weighted cross entropy": lambda x, y: F.cross_entropy(x, y, paddle.full([4], 2, x.dtype)) * 65536,
    "negative log likelihood": lambda x, y: F.nll_loss(F.log_softmax(x), y, reduction="sum"),
    "binary cross entropy": lambda x, _: F.binary_cross_entropy(x / 64, x / 64, reduction="sum"),
    "with logits": lambda x, _: F.binary_cross_entropy_with_logits(x, x * 0, reduction="sum"),
    "squared error": lambda x, _: F.mse_loss(x * 16, x * 0),
    "absolute error": lambda x, _: F.l1_loss(x, x * 0, "sum"),
    "huber": lambda x, _: F.smooth_l1_loss(x, x * 0, "sum"),
    "divergence": lambda x, _: F.kl_div(-x, x, "batchmean") * 64,
}


def reduce_in_float32():
    x, labels = paddle.full([50000, 4], 32.0), paddle.zeros([50000], "int64")
    for name, reduction in REDUCTIONS.items():
        expected = reduction(x.cast("float64"), labels).item()
        for dtype, level in (("float16", "O2"), ("float16", "O1"), ("bfloat16", "O2")):
            with ops.autocast(dtype, level):
                actual = reduction(x.cast(dtype), labels)
            assert expected > 65504 and actual.dtype == paddle.float32, name
            assert actual.item() == pytest.approx(expected, rel=1e-3), name
    with ops.autocast("float16", white=["reduce_sum"]):
        assert x[:2].sum().dtype == paddle.float16


@pytest.mark.parametrize("device", [devices.param("standin"), devices.param("gpu")])
def test_losses_and_reductions_do_not_overflow(device):
    run_ranks(reduce_in_float32, 1, device=device)


def sum_many_equal_tokens():
    head, labels = layers.OutputHead(4, 8), paddle.zeros([4096], "int64")
    head.weight.set_value(np.zeros((4, 8), "float32"))
    with ops.autocast("float16"):
        total = head(paddle.full([4096, 8], 64.0), labels, paddle.ones([4096]))
    (total / 4096).backward()
    return head.weight.grad.numpy()[:, 0]


@pytest.mark.parametrize("device", DEVICES)
def test_the_output_weights_gradient_does_not_overflow(device):
    (gradient,) = run_ranks(sum_many_equal_tokens, 1, device=device)
    np.testing.assert_allclose(gradient, 64 * np.array([-0.75, 0.25, 0.25, 0.25]), rtol=1e-3)


class Tokens(nn.Layer):
    def __init__(self):
        super().__init__()
        self.embedding, self.middle = layers.Embedding(VOCABULARY, 8), layers.Linear(8, 8)
        self.head = layers.OutputHead(VOCABULARY, 8)


class Predict(BasicModule):
    """A batch is ids, labels and their weights."""

    def get_model(self):
        return Tokens()

    def training_step(self, batch):
        return self.loss_from_output(self.model.middle(ops.recompute(self.model.embedding, batch[0])), batch)

    def run_unit(self, unit, hidden, batch):
        return unit(batch[0] if hidden is None else hidden)

    def loss_from_output(self, output, batch):
        return Loss(self.model.head(output, batch[1], batch[2]), 2.0)

    def parallel_plan(self):
        return Plan(vocabulary=["embedding", "head"], stages=["embedding", "middle"], head=["head"])


def rows(token=1, label=1, weight=1.0, count=4):
    """The second row has the given values."""
    arrays = [np.ones((count, 2), "int64"), np.ones((count, 2), "int64"), np.ones((count, 2), "float32")]
    for array, value in zip(arrays, (token, label, weight), strict=True):
        array[1, 1] = value
    return paddle.io.DataLoader(list(zip(*arrays, strict=True)), batch_size=count)


def config_of(folder, device, layout=None, batch=4):
    config = settings(folder, batch, micro=1)
    config["Global"]["device"] = devices.paddle_name(device)
    return {**config, "Distributed": layout or {}}


WRONG = [
    ({"token": -1}, "-1"),
    ({"token": VOCABULARY}, "15"),  # Under tensor parallelism, a row of padding.
    ({"label": VOCABULARY}, "Label 15 "),
    ({"label": 5000}, "Label 5000 "),
]


def refuse_wrong_ids(folder, device, layout):
    for index, (wrong, words) in enumerate(WRONG):
        engine = EagerEngine(config_of(folder / str(index), device, layout), Predict())
        before = engine.learner.whole_weights()
        with pytest.raises(DataError, match=words):
            engine.fit(train_data_loader=rows(**wrong))
        with pytest.raises(DataError, match=words):
            engine.evaluate(valid_data_loader=rows(**wrong))
        np.testing.assert_equal(engine.learner.whole_weights(), before)
    _, record = fit(config_of(folder / "unweighted", device, layout), rows(label=5000, weight=0), Predict())
    assert len(record.steps) == 1


@pytest.mark.parametrize("degree", [1, 2])
@pytest.mark.parametrize("device", [devices.param(name) for name in ("cpu", "standin", "gpu")])
def test_an_id_out_of_range_is_an_error_and_no_update(device, degree, tmp_path):
    run_ranks(refuse_wrong_ids, degree, tmp_path, device, {"mp_degree": degree}, device=device)


def train_on_a_wrong_label(folder, device, layout):
    fit(config_of(folder, device, layout), rows(label=5000), Predict())


@pytest.mark.parametrize(
    "layout", [{"pp_degree": 2}, {"sharding": {"sharding_degree": 2, "sharding_stage": 3}}], ids=["pp2", "stage3"]
)
@pytest.mark.parametrize("device", [devices.param("standin"), devices.param("gpu")])
def test_a_label_that_one_rank_sees_is_an_error(device, layout, tmp_path):
    with pytest.raises(AssertionError, match="DataError: Label 5000 "):
        run_ranks(train_on_a_wrong_label, 2, tmp_path, device, layout, device=device)


def call_the_layers():
    model = Tokens()
    with pytest.raises(DataError, match="Id -1 "):
        model.embedding(paddle.to_tensor([3, -1], "int32"))
    with pytest.raises(DataError, match="Label 15 "):
        model.head(paddle.ones([1, 8]), paddle.to_tensor([VOCABULARY]))


@pytest.mark.parametrize("device", DEVICES)
def test_outside_the_engine_the_error_comes_at_once(device):
    run_ranks(call_the_layers, 1, device=device)


def downloads_of_the_layers(folder):
    engine = EagerEngine(config_of(folder, "standin"), Predict())
    backward, found = engine.learner.backward, []

    def counting(*arguments):
        before = standin.counts()["d2h"].calls
        backward(*arguments)
        found.append(standin.counts()["d2h"].calls - before)

    engine.learner.backward = counting
    engine.fit(train_data_loader=rows())
    return found


def test_the_layers_download_nothing_in_the_forward_and_backward_passes(tmp_path):
    assert run_ranks(downloads_of_the_layers, 1, tmp_path, device="standin") == [[0]]
