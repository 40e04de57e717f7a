"""The table of axes and each weight's record, on a module that splits its own weights."""

import numpy as np
import paddle
import pytest
from paddle import nn

from ppfleetx.checkpoint import Checkpoint
from ppfleetx.config import axes, resolve
from ppfleetx.core import BasicModule
from ppfleetx.distributed import startup, topology
from ppfleetx.distributed.slices import Box
from tests.support.ranks import run_ranks
from tests.support.regression import START, Points, fit, in_batches, loader, settings

RATE, MOMENTUM, CLIP = 0.1, 0.9, 0.8
EXPERTS = np.array([[0.25, 0.5, -0.5], [-1.0, 0.75, 0.125]], "float32")

EP2 = {"ep_degree": 2}


def sharded(stage):
    return {"sharding": {"sharding_degree": 2, "sharding_stage": stage}}


class Experts(BasicModule):
    """A replicated weight, and two experts on different ranks. A sample uses the expert of the rank that reads it."""

    def __init__(self, over):
        self.over = over
        super().__init__()

    def get_model(self):
        job = topology.current()
        model = nn.Linear(3, 1, bias_attr=False)
        model.weight.set_value(START + job.world.rank)  # The first rank's must stand.
        model.experts = model.create_parameter([1, 3])
        self.expert = job.axes[self.over].rank
        is_copy = job.data.rank > 1  # And the first of each expert's copies.
        model.experts.set_value(EXPERTS[self.expert][None] + is_copy)
        model.experts.split_over, model.experts.split_axis = [self.over], 0
        return model

    def training_step(self, batch):
        x, y = batch
        self.seen += [(self.expert, target) for target in y.flatten().tolist()]
        return ((self.model(x) + paddle.matmul(x, self.model.experts, transpose_y=True) - y) ** 2).mean()


def descend(batches, expert_of):
    weight, experts, velocities, steps = START.astype("float64"), EXPERTS.astype("float64"), [0, 0], []
    for x, y in batches:
        routes = np.eye(2)[[expert_of[float(target[0])] for target in y]]
        error = x @ weight + (x * (routes @ experts)).sum(1, keepdims=True) - y
        gradients = [2 * x.T @ error / len(x), 2 * routes.T @ (x * error) / len(x)]
        norm = np.sqrt(sum((gradient**2).sum() for gradient in gradients))
        steps.append(((error**2).mean(), norm))
        velocities = [MOMENTUM * v + g * min(1, CLIP / norm) for v, g in zip(velocities, gradients, strict=True)]
        weight, experts = weight - RATE * velocities[0], experts - RATE * velocities[1]
    return {"weight": weight, "experts": experts}, steps


def train_experts(folder, over, layout):
    """Two steps, and two more in an engine that resumes."""
    steps, seen = [], []
    for last in (2, 4):
        config = {**settings(folder, rate=RATE, clip=CLIP, max_steps=last), "Distributed": layout}
        config["Optimizer"] |= {"name": "Momentum", "momentum": MOMENTUM}
        startup.start(config := resolve(config))
        module = Experts(over)
        module.seen = seen
        engine, record = fit(config, loader(Points(16)), module)
        steps += [(step.loss, step.grad_norm) for step in record.steps]
    return steps, seen, engine.learner.whole_weights()


@pytest.mark.parametrize(
    ("ranks", "over", "layout"),
    [
        (2, "dp", {}),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in [
                (2, "sharding", sharded(1) | {"tensor_fusion": True}),
                *((2, "sharding", sharded(stage)) for stage in (1, 2, 3)),
                (4, "ep", EP2),
                *((4, "ep", EP2 | sharded(stage)) for stage in (1, 2, 3)),
            ]
        ),
    ],
)
def test_a_weight_split_over_data_ranks_trains_saves_and_resumes_whole(tmp_path, ranks, over, layout):
    results = run_ranks(train_experts, ranks, tmp_path, over, layout)
    expert_of = {target: expert for _, seen, _ in results for expert, target in seen}
    assert sorted(expert_of.values()) == [0] * 8 + [1] * 8
    expected, expected_steps = descend(in_batches(Points(16), 4), expert_of)
    assert any(norm > CLIP for _, norm in expected_steps)
    (newest,) = tmp_path.glob("*_step_4")
    saved = Checkpoint(newest).weights("main")
    for steps, _, weights in results:
        np.testing.assert_allclose(steps, expected_steps, rtol=1e-5)
        for name, values in expected.items():
            np.testing.assert_allclose(weights[name], values, atol=1e-6)
            np.testing.assert_array_equal(saved.read(name, Box.whole(values.shape)), weights[name])


def test_only_axes_that_add_ranks_count_towards_them():
    config = resolve({"Distributed": {"mp_degree": 2, **EP2}}, world_size=8)
    assert config.Distributed.dp_degree == axes.data_ranks(config) == 4
    assert axes.replicating({"ep"}) == ["cp", "mp"]
    assert resolve({"Distributed": {"mp_degree": 2, "cp_degree": 2}}, world_size=8).Distributed.dp_degree == 2
