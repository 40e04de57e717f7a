"""A module of fleet's own layers in a `PipelineLayer`, as PaddleFleetX's are, against plain Paddle."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

from tests.support.on_device import every_device, grid
from tests.support.toys import FLEET_BLOCKS, Rows, fleet_weights, toy_settings
from tests.support.trials import Result, assert_same_training, run_cases

EVERY_ROW = {"module": "FleetToy", "Global.global_batch_size": 4, "Data.Train.dataset.count": 4, "check": True}
CASES = {
    **{layout or "one process": (layout, {}) for layout in ("", "dp2", "mp2", "pp2", "pp2+interleaved")},
    **{layout: (layout, {}) for layout in ("mp2+pp2", "pp2+stage1", "pp4")},
    "the engine's recompute": ("pp2", {"Model.use_recompute": True}),
    "fleet's recompute": ("pp2", {"Model.recompute_interval": 1}),
}
RESUMED = {
    "first two steps": ("pp2+interleaved", {"Engine.max_steps": 2, "output": "resumed"}),
    "third step": ("mp2+pp2", {"output": "resumed"}),
}


def run(device, folder, cases):
    cases = {name: (layout, EVERY_ROW | overrides) for name, (layout, overrides) in cases.items()}
    return run_cases(folder, toy_settings, cases, device)


def mean_loss(weights, rows):
    words, positions = (weights[f"shared_layers.embed.{name}.weight"] for name in ("words", "positions"))
    losses = []
    for row in map(paddle.to_tensor, rows):
        x = F.embedding(row[:-1], words) + positions[: len(row) - 1]
        for block in range(1, FLEET_BLOCKS + 1):
            inner = paddle.tanh(x @ weights[f"{block}.up.weight"] + weights[f"{block}.up.bias"])
            x = x + inner @ weights[f"{block}.down.weight"] + weights[f"{block}.down.bias"]
        losses.append(F.cross_entropy(x @ words.T, row[1:]))
    return paddle.stack(losses).mean()


@pytest.fixture(scope="module")
def expected():
    """Three steps of clipped SGD in float64."""
    result = Result(weights=fleet_weights())
    for _ in range(3):
        weights = {
            name: paddle.to_tensor(array, "float64", stop_gradient=False) for name, array in result.weights.items()
        }
        loss = mean_loss(weights, Rows(4).rows)
        loss.backward()
        norm = np.sqrt(sum(np.square(weight.grad.numpy()).sum() for weight in weights.values()))
        result.loss.append(loss.item())
        result.grad_norm.append(norm)
        result.weights = {name: w.numpy() - 0.5 * 0.1 / norm * w.grad.numpy() for name, w in weights.items()}
    final = {name: paddle.to_tensor(array) for name, array in result.weights.items()}
    result.evaluation = {"loss": mean_loss(final, Rows().rows).item()}
    return result


@grid("name", list(CASES), {"cpu": ["mp2", "pp2+interleaved"], "standin-cuda": ["pp2"]})
def test_it_trains_and_evaluates_as_plain_paddle_does(device, tmp_path, expected, name):
    results = run(device, tmp_path, {name: CASES[name]})
    assert_same_training(results[name], expected)
    for result in results[name]:
        assert result.evaluation["loss"] == pytest.approx(expected.evaluation["loss"], rel=1e-5)
        assert [row["index"] for row in result.predictions] == list(range(7))


@every_device()
def test_its_checkpoint_resumes_in_another_layout(device, tmp_path, expected):
    results = run(device, tmp_path, RESUMED)
    last_step = Result(loss=expected.loss[2:], grad_norm=expected.grad_norm[2:], weights=expected.weights)
    assert_same_training(results["third step"], last_step)
