"""A script over `Learner`s gives the same result in one process and on two ranks."""

import numpy as np
import paddle
import pytest

from ppfleetx.config import resolve
from ppfleetx.core import Learner, loops
from ppfleetx.distributed import topology
from ppfleetx.errors import ModuleError
from ppfleetx.optims import build_optimizer
from tests.support.on_device import grid, run_on
from tests.support.regression import (
    START,
    Points,
    Regression,
    descend,
    in_batches,
    loader,
    loss_and_gradient,
    settings,
)

HALVING = {"name": "MultiStepDecay", "learning_rate": 0.1, "milestones": [1, 2], "gamma": 0.5}
LAYOUTS = [{}, *({"sharding": {"sharding_degree": 2, "sharding_stage": stage}} for stage in (2, 3))]


def trained(config):
    module = Regression()
    return Learner(module, config, build_optimizer(config.Optimizer, module))


def imitate(folder, layout, steps):
    """One learner imitates twice the output of a frozen one; another fits the labels."""
    config = resolve({**settings(folder, micro=1, rate=HALVING), "Distributed": layout})
    learners, teacher = {"main": trained(config), "other": trained(config)}, Learner(Regression(), config)

    def loss(batch):
        with teacher.predicting() as model:
            target = 2 * model(batch[0])
        return ((learners["main"].module(batch[0]) - target) ** 2).mean()

    state = loops.load(learners) or {"step": 0, "position": None}
    for batch in loops.batches(loader(Points(11)), config, state["position"]):
        learners["main"].backward(batch, loss)
        learners["main"].step()
        learners["other"].update(batch)
        state = {"step": state["step"] + 1, "position": batch.position}
        if state["step"] == steps:
            break
    loops.save(learners, state["step"], state)
    return [learner.whole_weights()["weight"] for learner in learners.values()]


def accumulate(folder, layout):
    """The ranks make micro-batches of their own, in two calls and of unequal sizes."""
    config = resolve({**settings(folder), "Distributed": layout})
    learner, axis = trained(config), topology.current().data
    pieces = in_batches(Points(14), 3)
    for key, part in enumerate((pieces[:2], pieces[2:])):
        learner.backward(loops.local_batch(part[axis.rank :: axis.size], config, key))
    return learner.step().grad_norm, learner.whole_weights()["weight"]


class Normed(Regression):
    def get_model(self):
        return paddle.nn.Sequential(paddle.nn.BatchNorm1D(3), super().get_model())


def evaluate_with_statistics(folder):
    """The loss, and by hand that of the weights which a checkpoint would hold."""
    config, data, module = resolve(settings(folder)), Points(4), Normed()
    learner = Learner(module, config, build_optimizer(config.Optimizer, module))
    (batch,) = loops.batches(loader(data), config)
    learner.update(batch)
    saved = learner.whole_weights()
    normed = (data.x - saved["0._mean"]) / np.sqrt(saved["0._variance"] + 1e-5) * saved["0.weight"] + saved["0.bias"]
    with learner.evaluating():
        return learner.evaluate(batch)[0].means()["loss"], loss_and_gradient(saved["1.weight"], normed, data.y)[0]


def exchange():
    rank = topology.current().data.rank
    values = {"count": rank + 1, "tensor": paddle.to_tensor([1.0, 2.0]) * (rank + 1)}
    total, joined = loops.reduce(values, "sum"), loops.gather({**values, "texts": ["a"] * rank})
    return total["count"], total["tensor"].tolist(), joined["count"], joined["tensor"].tolist(), joined["texts"]


def script(folder, layouts):
    results = []
    for number, layout in enumerate(layouts):
        imitate(folder / str(number), layout, steps=1)
        results.append((imitate(folder / str(number), layout, steps=3), accumulate(folder, layout)))
    return results, exchange(), evaluate_with_statistics(folder)


@grid("ranks", [1, 2], {"cpu": [1], "standin-cuda": [2]})
def test_a_loop_of_ones_own_follows_the_formula(device, tmp_path, ranks):
    exchanged = {1: (1, [1, 2], [1], [1, 2], []), 2: (3, [3, 6], [1, 2], [1, 2, 2, 4], ["a"])}[ranks]
    results, found, losses = run_on(device, script, ranks, tmp_path, [{}] if ranks == 1 else LAYOUTS)[-1]
    assert found == exchanged
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    batches, rates = in_batches(Points(11), 4), [0.1, 0.05, 0.025]
    whole, _, (norm,) = descend(in_batches(Points(14), 14), [0.1])
    for (student, other), accumulated in results:
        np.testing.assert_allclose(student, descend([(x, 2 * x @ START) for x, _ in batches], rates)[0], rtol=1e-5)
        np.testing.assert_allclose(other, descend(batches, rates)[0], rtol=1e-5)
        assert accumulated[0] == pytest.approx(norm, rel=1e-5)
        np.testing.assert_allclose(accumulated[1], whole, rtol=1e-5)


def test_calls_out_of_order_are_named(tmp_path):
    config = resolve(settings(tmp_path))
    with pytest.raises(ModuleError, match="backward before step"):
        trained(config).step()
    with pytest.raises(ModuleError, match="no optimizer"):
        Learner(Regression(), config).update(loops.local_batch(in_batches(Points(4), 4), config, 0))
