"""A user's module gets data parallelism and every sharding stage without a line of its own."""

import numpy as np
import paddle
import pytest
from paddle import nn

from ppfleetx.core import BasicModule, EagerEngine, Loss
from ppfleetx.distributed import topology
from tests.support.on_device import params, run_on
from tests.support.regression import Points, Record, loader, settings

LAYOUTS = {
    "dp2": {},
    "stage 1": {"sharding": {"sharding_degree": 2}},
    "stage 1, fused": {"sharding": {"sharding_degree": 2}, "tensor_fusion": True},
    "stage 2": {"sharding": {"sharding_degree": 2, "sharding_stage": 2}},
    "stage 3": {"sharding": {"sharding_degree": 2, "sharding_stage": 3}},
}


class Awkward(BasicModule):
    """Odd sizes, a frozen weight, an unused layer, a weight in the loss, and groups in its optimizer."""

    def get_model(self):
        paddle.seed(topology.current().world.rank)  # The first rank's weights must stand.
        model = nn.Sequential(nn.Linear(3, 7), nn.Tanh(), nn.Linear(7, 5), nn.Linear(5, 1))
        model[2].weight.stop_gradient = True
        self.unused = nn.Linear(2, 2)
        self.gain = self.create_parameter([1], default_initializer=nn.initializer.Constant(1.5))
        return model

    def training_step(self, batch):
        x, y = batch
        counted = (x[:, :1] > -0.5).astype("float32")
        return Loss(((self(x) * self.gain - y) ** 2 * counted).sum(), counted.sum())

    def configure_optimizers(self):
        first = self.model[0].parameters()
        rest = [parameter for parameter in self.parameters() if all(parameter is not other for other in first)]
        groups = [{"params": first, "learning_rate": 0.5, "weight_decay": 0.3}, {"params": rest}]
        return paddle.optimizer.AdamW(0.02, epsilon=1e-3, parameters=groups, grad_clip=nn.ClipGradByGlobalNorm(0.5))


def run(folder, layout, poisoned=False, **engine):
    from ppfleetx.config import resolve
    from ppfleetx.distributed import startup

    config = resolve({**settings(folder, micro=1, **engine), "Optimizer": None, "Distributed": layout})
    startup.start(config)
    data, record = Points(13, seed=2), Record()  # The last batch leaves one rank without a sample.
    if poisoned:
        data.x[7] = 1e6
    engine = EagerEngine(config, Awkward(), callbacks=[record])
    engine.fit(train_data_loader=loader(data))
    return {
        "steps": [(step.loss, step.grad_norm) for step in record.steps],
        "skips": [step.batch.index for step in record.skips],
        "weights": engine.learner.whole_weights(),
        "evaluation": engine.evaluate(valid_data_loader=loader(Points(7))),
        "predictions": engine.predict(test_data_loader=loader(Points(5))),
    }


def run_layouts(folder):
    half = {"mix_precision": {"enable": True, "scale_loss": 4}}
    return {
        name: (run(folder / name, layout), run(folder / f"{name} half", layout, poisoned=True, **half))
        for name, layout in LAYOUTS.items()
    }


@pytest.fixture(scope="module", params=params(["cpu"]))
def ranks(request, tmp_path_factory):
    return run_on(request.param, run_layouts, 2, tmp_path_factory.mktemp("layouts"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_two_ranks_equal_one_process(tmp_path, ranks, layout):
    expected = run(tmp_path, {})
    for results in ranks:
        found = results[layout][0]
        np.testing.assert_allclose(found["steps"], expected["steps"], rtol=1e-5)
        assert found["weights"].keys() == expected["weights"].keys()
        for name, weight in expected["weights"].items():
            np.testing.assert_allclose(found["weights"][name], weight, atol=1e-6, err_msg=name)
        assert found["evaluation"]["samples"] == 7
        assert found["evaluation"]["loss"] == pytest.approx(expected["evaluation"]["loss"], rel=1e-5)
        assert [row["index"] for row in found["predictions"]] == list(range(5))
        outputs = ([row["output"] for row in result["predictions"]] for result in (found, expected))
        np.testing.assert_allclose(*outputs, atol=1e-5)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_overflow_on_one_rank_skips_the_update_on_all(ranks, layout):
    for results in ranks:
        found = results[layout][1]
        assert (found["skips"], len(found["steps"])) == ([1], 3)
        assert all(np.isfinite(weight).all() for weight in found["weights"].values())
