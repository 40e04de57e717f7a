"""A user's smallest module, and the same arithmetic in NumPy as an independent answer."""

import numpy as np
import paddle
from paddle import nn

from ppfleetx.core import BasicModule, Callback, EagerEngine
from tests.support.runs import default_device

START = np.array([[0.5], [-0.25], [0.125]], "float32")


def points(count, seed=0):
    generator = np.random.default_rng(seed)
    return generator.normal(size=(count, 3)).astype("float32"), generator.normal(size=(count, 1)).astype("float32")


class Points(paddle.io.Dataset):
    def __init__(self, count, seed=0):
        self.x, self.y = points(count, seed)
        self.reads = []

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        self.reads.append(index)
        return self.x[index], self.y[index]


def linear():
    layer = nn.Linear(3, 1, bias_attr=False)
    layer.weight.set_value(START)
    return layer


class Regression(BasicModule):
    def get_model(self):
        return linear()

    def get_loss_fn(self):
        return nn.MSELoss()


def loss_and_gradient(weight, x, y):
    error = x.astype("float64") @ weight - y
    return (error**2).mean(), 2 * x.T @ error / len(x)


def descend(batches, rates, clip=None):
    """The weight after plain gradient descent, and each step's loss and gradient norm."""
    weight, losses, norms = START.astype("float64"), [], []
    for (x, y), rate in zip(batches, rates, strict=False):
        loss, gradient = loss_and_gradient(weight, x, y)
        losses.append(loss)
        norms.append(np.linalg.norm(gradient))
        weight = weight - rate * gradient * (1 if clip is None else min(1, clip / norms[-1]))
    return weight, losses, norms


def in_batches(dataset, size):
    return [(dataset.x[i : i + size], dataset.y[i : i + size]) for i in range(0, len(dataset), size)]


def settings(folder, batch=4, micro=None, rate=0.1, clip=None, save_load=(), **engine):
    optimizer = {"name": "SGD", "lr": rate if isinstance(rate, dict) else {"learning_rate": rate}}
    return {
        "Global": {"device": default_device(), "global_batch_size": batch, "micro_batch_size": micro},
        "Engine": {"save_load": {"output_dir": str(folder), **dict(save_load)}, **engine},
        "Optimizer": {**optimizer, "grad_clip": {"clip_norm": clip}} if clip else optimizer,
    }


def loader(dataset, size=4):
    return paddle.io.DataLoader(dataset, batch_size=size)


class Record(Callback):
    def __init__(self):
        self.steps, self.skips = [], []

    def on_step_end(self, engine, step):
        self.steps.append(step)

    def on_skip(self, engine, step):
        self.skips.append(step)


def fit(config, data, module=None, valid=None, callbacks=(), **arguments):
    """The engine after `fit`, and what it told its callbacks."""
    record = Record()
    engine = EagerEngine(config, module or Regression(), callbacks=[record, *callbacks], **arguments)
    engine.fit(train_data_loader=data, valid_data_loader=valid)
    return engine, record


def weight_of(engine):
    (weight,) = engine.learner.whole_weights().values()
    return weight
