"""Modules that break the assumptions of fleet's own hooks, against plain Paddle on the whole batch."""

import contextlib
import functools

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

from ppfleetx import ops
from ppfleetx.config import resolve
from ppfleetx.core import BasicModule, EagerEngine
from ppfleetx.core.learner import Learner
from ppfleetx.core.types import Loss
from ppfleetx.device import allocated_memory
from ppfleetx.distributed import startup
from ppfleetx.errors import FleetXError
from tests.support.on_device import every_device, grid, run_on
from tests.support.runs import default_device

WIDTH, SAMPLES, STEPS = 5, 6, 3


def linears(count):
    return nn.LayerList(nn.Linear(WIDTH, WIDTH) for _ in range(count))


class Unused(nn.Layer):
    """Weight decay must not touch a layer that is never called, or a weight beside one that is used."""

    def __init__(self):
        super().__init__()
        self.layers = linears(3)
        self.layers[0].spare = self.create_parameter([WIDTH, WIDTH])

    def forward(self, x):
        return self.layers[1](self.layers[0](x))


class Frozen(nn.Layer):
    def __init__(self):
        super().__init__()
        self.layers = linears(4)
        for frozen in (self.layers[0].weight, self.layers[0].bias, self.layers[2].weight):
            frozen.trainable = False

    def forward(self, x):
        for layer in self.layers:
            x = layer(input=x).tanh()
        return x


class Routed(nn.Layer):
    """Each sample takes its own path, of its own length."""

    def __init__(self):
        super().__init__()
        self.experts = linears(4)

    def forward(self, x):
        for number in range(3):
            if x[0, number] > 0:
                x = self.experts[number](x).tanh()
        return self.experts[3](x)


class Borrowed(nn.Layer):
    """Weights are read outside their layers, before and after those run, and all at once."""

    def __init__(self):
        super().__init__()
        self.layers = linears(3)

    def forward(self, x):
        x = self.layers[0](F.linear(x, self.layers[0].weight.T))
        x = self.layers[1](x) @ self.layers[1].weight
        return self.layers[2](x) + 0.01 * sum(weight.square().sum() for weight in self.parameters())


class Reused(nn.Layer):
    """One weight gets its gradient in three backward passes."""

    def __init__(self):
        super().__init__()
        self.layers = linears(2)

    def forward(self, x):
        x = self.layers[0](self.layers[1](x))
        for _ in range(2):
            x = ops.recompute(self.layers[0], x).tanh()
        return x


class Table(nn.Layer):
    def __init__(self, wrap):
        super().__init__()
        self.wrap, self.weight = wrap, self.create_parameter([WIDTH, WIDTH])

    def forward(self, x=None):
        return self.weight if x is None else self.wrap(x @ self.weight)


class OddOutputs(nn.Layer):
    def __init__(self):
        super().__init__()
        self.bare, self.nested = Table(None), Table(lambda y: {"states": [(y, None)], "count": 1})
        self.scale = self.create_parameter([], default_initializer=nn.initializer.Constant(1.0))
        self.mix = self.create_parameter([WIDTH, WIDTH])
        self.register_buffer("offset", paddle.arange(WIDTH, dtype="float32"))

    def forward(self, x):
        return self.nested(x @ self.bare())["states"][0][0] @ self.mix * self.scale + self.offset


class PaddlesOwn(nn.Layer):
    def __init__(self):
        super().__init__()
        self.convolution = nn.utils.weight_norm(nn.Conv1D(1, 4, 1))
        self.attention = nn.TransformerEncoderLayer(4, 2, 8, dropout=0)
        self.recurrent = nn.GRU(4, 1)

    def forward(self, x):
        hidden = self.convolution(x.unsqueeze(1)).transpose([0, 2, 1])
        return self.recurrent(self.attention(hidden))[0].squeeze(-1)


class Penalised(nn.Layer):
    """The loss holds a gradient."""

    def __init__(self):
        super().__init__()
        self.layers = linears(2)

    def forward(self, x):
        x = x.detach()
        x.stop_gradient = False
        y = self.layers[1](self.layers[0](x).tanh())
        return y + paddle.grad(y.sum(), x, create_graph=True)[0]


class OnlyVectors(nn.LayerNorm):
    def __init__(self):
        super().__init__(WIDTH)


class OneWeight(nn.Linear):
    """At stage 2, most ranks own nothing."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH, bias_attr=False)


class UsedOnce(Unused):
    def forward(self, x):
        return super().forward(self.layers[2](x) if x[0, 0] == float(samples()[0, 0, 0]) else x)


MODELS = [OneWeight, UsedOnce, Unused, Frozen, Routed, Borrowed, Reused, OddOutputs, PaddlesOwn, Penalised, OnlyVectors]


class Regression(BasicModule):
    def __init__(self, kind):
        super().__init__()
        paddle.seed(0)
        self.model = kind()

    def training_step(self, batch):
        return Loss((self.model(batch[0]) - batch[1]).square().sum(), len(batch[0]))


def samples():
    return np.random.default_rng(0).normal(size=(STEPS * SAMPLES, 2, WIDTH)).astype("float32")


def adamw(module):
    trained = [weight for weight in module.parameters() if weight.trainable]
    clip = nn.ClipGradByGlobalNorm(1.0)
    exempt = trained[0].name
    return paddle.optimizer.AdamW(
        0.05, epsilon=1e-3, parameters=trained, weight_decay=0.5, apply_decay_param_fun=exempt.__ne__, grad_clip=clip
    )


def plain_paddle(module):
    optimizer = adamw(module)
    for batch in paddle.to_tensor(samples()).split(STEPS):
        for sample in batch:
            (module.training_step([sample[:1], sample[1:]]).sum / SAMPLES).backward()
        optimizer.step()
        optimizer.clear_grad(False)
    return {name: tensor.numpy() for name, tensor in module.model.state_dict().items()}


def fit(folder, module, stage, optimizer=adamw, **sharding):
    config = {
        "Global": {"device": default_device(), "global_batch_size": SAMPLES, "micro_batch_size": 1},
        "Engine": {"max_steps": STEPS, "save_load": {"output_dir": str(folder)}},
        "Distributed": {"sharding": {"sharding_degree": 3, "sharding_stage": stage, **sharding}},
    }
    engine = EagerEngine(config, module, optimizer(module))
    dataset = paddle.io.TensorDataset(paddle.to_tensor(samples()).unbind(1))
    sampler = paddle.io.DistributedBatchSampler(dataset, batch_size=2)
    engine.fit(train_data_loader=paddle.io.DataLoader(dataset, batch_sampler=sampler))
    return engine


def fit_each(folder, stage):
    return [fit(folder / kind.__name__, Regression(kind), stage).learner.whole_weights() for kind in MODELS]


@grid("stage", [2, 3], {})
def test_any_module_trains_as_in_plain_paddle(device, stage, tmp_path):
    for kind, weights in zip(MODELS, run_on(device, fit_each, 3, tmp_path, stage, timeout=270)[0], strict=True):
        expected = plain_paddle(Regression(kind))
        for name, weight in weights.items():
            np.testing.assert_allclose(weight, expected[name], atol=2e-5, err_msg=f"{kind.__name__} {name}")


class Rebinding(paddle.optimizer.SGD):
    def step(self):
        for weight in self._parameter_list:
            if weight.grad is not None:
                weight.data = weight.detach() - self.get_lr() * weight.grad


def fit_with_own_and_paddles_sgd(folder, stage):
    optimizers = [
        lambda module, kind=kind: kind(0.1, module.parameters()) for kind in (Rebinding, paddle.optimizer.SGD)
    ]
    return [
        fit(folder / str(n), Regression(Unused), stage, make).learner.whole_weights()
        for n, make in enumerate(optimizers)
    ]


@grid("stage", [1, 2, 3], {})
def test_an_optimizer_may_give_its_parameters_new_memory(device, stage, tmp_path):
    own, paddles = run_on(device, fit_with_own_and_paddles_sgd, 3, tmp_path, stage)[2]
    for name, weight in paddles.items():
        np.testing.assert_allclose(own[name], weight, atol=1e-6, err_msg=name)


class Distilled(Regression):
    """The student's path and then the teacher's differ by rank, so ranks are in different models at once."""

    def __init__(self, teaching):
        super().__init__(Routed)
        self.teaching = teaching

    def training_step(self, batch):
        output = self.model(batch[0])
        with self.teaching() as teacher:
            target = teacher(batch[1])
        return Loss((output - target).square().sum(), 1)


def distil(folder):
    config = resolve(
        {
            "Global": {"device": default_device()},
            "Distributed": {"sharding": {"sharding_degree": 3, "sharding_stage": 3}},
        }
    )
    startup.start(config)
    teacher = Learner(Regression(Routed), config)
    return fit(folder, Distilled(teacher.predicting), 3).learner.whole_weights()


@every_device()
def test_two_models_at_stage_3_keep_their_weights_apart(device, tmp_path):
    teacher = Regression(Routed).model
    expected = plain_paddle(Distilled(lambda: without_gradients(teacher)))
    for name, weight in run_on(device, distil, 3, tmp_path, timeout=270)[0].items():
        np.testing.assert_allclose(weight, expected[name], atol=2e-5, err_msg=name)


@contextlib.contextmanager
def without_gradients(model):
    with paddle.no_grad():
        yield model


class Sparse(nn.Layer):
    def __init__(self):
        super().__init__()
        self.weight = self.create_parameter([2, WIDTH])

    def forward(self, x):
        return F.embedding((x[:, 0] > 0).astype("int64"), self.weight, sparse=True)


class Counting(nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.calls = self.create_parameter([2, 2], nn.initializer.Constant(0))
        self.calls.trainable = False

    def forward(self, x):
        self.calls.set_value(self.calls + 1)
        return self.linear(x)


def refusals(folder, sparse):
    def lamb(module):
        return paddle.optimizer.Lamb(parameters=module.parameters())

    attempts = [
        lambda: fit(folder / "lamb", Regression(Unused), 3, lamb),
        *(functools.partial(fit, folder / f"sparse{stage}", Regression(Sparse), stage) for stage in sparse),
        lambda: fit(folder / "state", Regression(Unused), 3).module.model.state_dict(),
        lambda: fit(folder / "paths", Regression(Swapped), 3, broadcast_overlap=True),
    ]
    messages = []
    for attempt in attempts:
        with pytest.raises(FleetXError) as raised:
            attempt()
        messages.append(str(raised.value))
    return messages, fit(folder / "counting", Regression(Counting), 3).learner.whole_weights()["calls"]


class Swapped(Unused):
    def forward(self, x):
        return self.layers[1 + paddle.distributed.get_rank() % 2](x)


@every_device()
def test_what_cannot_be_sharded_is_refused_and_a_layers_own_writes_are_kept(device, tmp_path):
    sparse = [] if device.startswith("standin") else [2, 3]  # The stand-in has no sparse kernels.
    messages, calls = run_on(device, refusals, 3, tmp_path, sparse)[0]
    expected = ["Lamb needs each", *["sparse=False"] * len(sparse), "whole_weights()", "broadcast_overlap needs"]
    for message, part in zip(messages, expected, strict=True):
        assert part in message
    np.testing.assert_array_equal(calls, np.full([2, 2], STEPS * 2))


class Deep(nn.Layer):
    """Recomputed blocks whose inner activation, of `INNER_BYTES`, dwarfs all else."""

    ROWS, INNER = 512, 128
    INNER_BYTES = 4 * ROWS * INNER

    def __init__(self):
        super().__init__()
        self.first, self.held = nn.Linear(WIDTH, WIDTH), []
        blocks = (nn.Sequential(nn.Linear(WIDTH, self.INNER), nn.Linear(self.INNER, WIDTH)) for _ in range(4))
        self.blocks = nn.LayerList(blocks)

    def forward(self, x):
        x = self.first(x).tile([self.ROWS, 1])
        before = allocated_memory()
        x.register_hook(lambda _: self.held.append(allocated_memory() - before))
        for block in self.blocks:
            x = ops.recompute(block, x)
        return x.mean(0, keepdim=True)


def held_after_the_blocks_backward_pass(folder):
    return fit(folder, Regression(Deep), 3).module.model.held


@every_device()
def test_stage_3_keeps_no_activation_after_its_backward_pass(device, tmp_path):
    assert 0 < max(run_on(device, held_after_the_blocks_backward_pass, 3, tmp_path)[0]) < Deep.INNER_BYTES
