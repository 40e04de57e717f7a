"""Run lengths, hooks, logs, evaluation and prediction."""

import json
import re

import numpy as np
import paddle
import pytest

from ppfleetx.core import EagerEngine, Loss
from ppfleetx.errors import CheckpointError, ConfigError
from tests.support.regression import (
    START,
    Points,
    Regression,
    descend,
    fit,
    in_batches,
    loader,
    loss_and_gradient,
    settings,
    weight_of,
)
from tests.support.resuming import StopAt
from tests.support.runs import read_metrics


def checkpoints(folder):
    return sorted(path.name for path in folder.glob("epoch_*"))


@pytest.mark.parametrize(
    ("limits", "steps", "last"),
    [
        ({"max_steps": 7}, 7, "epoch_2_step_7"),
        ({"max_steps": 2}, 2, "epoch_0_step_2"),
        ({"max_steps": 7, "num_train_epochs": 2}, 6, "epoch_1_step_6"),
        ({"run_mode": "epoch"}, 3, "epoch_0_step_3"),
    ],
)
def test_a_run_has_the_length_asked_for_and_ends_saved(tmp_path, limits, steps, last):
    fit(settings(tmp_path, **limits), loader(Points(10)))
    assert [line["step"] for line in read_metrics(tmp_path)] == list(range(1, steps + 1))
    assert checkpoints(tmp_path) == [last]


class Hooked(Regression):
    def __init__(self):
        super().__init__()
        self.calls = {}
        for hook in ("training_step", "validation_step", "test_step", "training_epoch", "validation_epoch"):
            setattr(self, f"{hook}_end", self.calls.setdefault(hook, []).append)

    def pretreating_batch(self, batch):
        return [batch[0], batch[1] * 2]

    def backward(self, loss):
        self.calls["backward"] = self.calls.get("backward", 0) + 1
        loss.backward()


def test_epoch_mode_calls_every_hook_with_its_keys(tmp_path):
    data, module = Points(12), Hooked()
    config = settings(
        tmp_path, run_mode="epoch", num_train_epochs=4, eval_freq=2, logging_freq=5, save_load={"save_epoch": 3}
    )
    engine, _ = fit(config, loader(data), module, valid=loader(Points(7)))
    engine.predict(9, loader(Points(3)))
    calls = module.calls

    _, losses, _ = descend([(x, 2 * y) for x, y in in_batches(data, 4)] * 4, [0.1] * 12)
    logged = [np.mean(losses[:5]), np.mean(losses[5:10]), np.mean(losses[10:])]
    np.testing.assert_allclose([call["loss"] for call in calls["training_step"]], logged, rtol=1e-5)
    assert [(call["epoch"], call["batch"]) for call in calls["training_step"]] == [(1, 1), (3, 0), (3, 2)]
    expected = {"total_batch": 3, "total_epoch": 4, "total_step": 12, "lr": 0.1, "found_inf": 0}
    assert calls["training_step"][0].items() >= expected.items() and calls["training_step"][0]["train_cost"] > 0
    assert [call["epoch"] for call in calls["training_epoch"]] == [0, 1, 2, 3]
    assert [call["epoch"] for call in calls["validation_epoch"]] == [1, 3]
    assert calls["validation_step"][0].keys() >= {"epoch", "batch", "total_batch", "eval_cost", "loss"}
    assert calls["test_step"][0].keys() >= {"epoch", "batch", "test_cost", "loss"}
    assert (calls["test_step"][0]["epoch"], calls["backward"]) == (9, 12)
    assert [(line["step"], line["samples"]) for line in read_metrics(tmp_path, "eval")] == [(6, 7), (12, 7)]
    assert checkpoints(tmp_path) == ["epoch_2_step_9", "epoch_3_step_12"]


def test_a_schedule_may_count_epochs(tmp_path):
    rate = {"name": "MultiStepDecay", "learning_rate": 0.1, "milestones": [1, 2], "gamma": 0.5, "run_mode": "epoch"}
    for epochs in (1, 3):
        fit(settings(tmp_path, rate=rate, run_mode="epoch", num_train_epochs=epochs), loader(Points(8)))
    assert [line["lr"] for line in read_metrics(tmp_path)] == [0.1, 0.1, 0.05, 0.05, 0.025, 0.025]


def test_the_log_line_has_paddlefleetxs_fields(tmp_path, capsys):
    fit(settings(tmp_path, mix_precision={"enable": True, "scale_loss": 4}), loader(Points(4)))
    assert re.fullmatch(
        r"\[train\] epoch: \[0/1\], batch: \[0/1\], loss: \d\.\d{9}, avg_batch_cost: \d+\.\d{5} sec, "
        r"speed: \d+\.\d\d step/s, ips_total: \d+ samples/s, ips: \d+ samples/s, loss_scale: 4\.0{9}, "
        r"learning rate: 1\.00000e-01, found_inf: 0\n",
        capsys.readouterr().out,
    )


@pytest.mark.parametrize(("iters", "counted"), [(0, 7), (1, 4), (5, 7)])
def test_evaluation_weighs_each_sample_once(tmp_path, iters, counted):
    data = Points(7)
    engine = EagerEngine(settings(tmp_path, eval_iters=iters, max_steps=1), Regression(), mode="eval")
    record = engine.evaluate(valid_data_loader=loader(data))
    assert record["samples"] == counted
    assert record["loss"] == pytest.approx(loss_and_gradient(START, data.x[:counted], data.y[:counted])[0], rel=1e-6)
    assert read_metrics(tmp_path, "eval") == [record]


def test_evaluation_leaves_training_as_it_was(tmp_path):
    class Noisy(Regression):
        def get_model(self):
            return paddle.nn.Sequential(paddle.nn.Dropout(0.5), paddle.nn.Dropout(0.9), super().get_model())

    weights = []
    for every in (0, 1):
        module = Noisy()
        module.model[1].training = False
        config = settings(tmp_path / str(every), eval_freq=every)
        weights.append(weight_of(fit(config, loader(Points(12)), module, valid=loader(Points(4)))[0]))
    np.testing.assert_array_equal(*weights)
    assert [layer.training for layer in module.model] == [True, False, True]
    last = read_metrics(tmp_path / "1", "eval")[-1]["loss"]
    assert last == pytest.approx(loss_and_gradient(weights[1], Points(4).x, Points(4).y)[0], rel=1e-5)


def test_predictions_are_written_in_sample_order(tmp_path):
    data = Points(7)
    rows = EagerEngine(settings(tmp_path, micro=2), Regression(), mode="eval").predict(test_data_loader=loader(data))
    assert rows == [json.loads(line) for line in (tmp_path / "predictions.jsonl").read_text().splitlines()]
    assert [row["index"] for row in rows] == list(range(7))
    np.testing.assert_allclose([row["output"] for row in rows], data.x @ START, rtol=1e-5)


@pytest.mark.parametrize(
    ("result", "row"),
    [
        (lambda x: x.sum() * 0 + 2, {"batch_loss": 2}),
        (lambda x: {"text": ["é"], "odd": x[:, 0] / 0}, {"text": "é", "odd": None}),
        (lambda x: Loss(x.sum(), 1, predictions=[[1, 2]]), {"output": [1, 2]}),
    ],
)
def test_a_test_step_may_give_a_loss_or_named_outputs(tmp_path, result, row):
    module = Regression()
    module.test_step = lambda batch: result(batch[0])
    EagerEngine(settings(tmp_path), module, mode="eval").predict(test_data_loader=loader(Points(1)))
    assert json.loads((tmp_path / "predictions.jsonl").read_text()) == {"index": 0, **row}


def test_loading_for_evaluation_needs_weights(tmp_path):
    with pytest.raises(CheckpointError, match="no weights"):
        EagerEngine(settings(tmp_path), Regression(), mode="eval").load()


def test_a_configured_callback_may_end_the_run(tmp_path):
    callback = {"name": "tests.support.resuming:StopAt", "step": 2}
    fit(settings(tmp_path, max_steps=9, callbacks=[callback]), loader(Points(40)))
    assert checkpoints(tmp_path) == ["epoch_0_step_2"]


@pytest.mark.parametrize(("max_steps", "callbacks"), [(3, []), (9, [StopAt(3)])])
def test_a_short_last_window_and_epoch_are_reported(tmp_path, max_steps, callbacks):
    module = Hooked()
    fit(settings(tmp_path, max_steps=max_steps, logging_freq=2), loader(Points(40)), module, callbacks=callbacks)
    assert [line["step"] for line in read_metrics(tmp_path)] == [2, 3]
    assert [call["epoch"] for call in module.calls["training_epoch"]] == [0]


def test_epochs_that_max_steps_cuts_short_are_reported(tmp_path, notices):
    fit(settings(tmp_path, run_mode="epoch", num_train_epochs=2, max_steps=1), loader(Points(4)))
    assert any("before its epochs are done" in notice for notice in notices)


def test_a_loader_in_the_place_of_the_epoch_is_named(tmp_path):
    engine = EagerEngine(settings(tmp_path), Regression())
    for method in (engine.fit, engine.evaluate, engine.predict):
        with pytest.raises(ConfigError, match="_data_loader="):
            method(loader(Points(4)))
    with pytest.raises(ConfigError, match="save's step"):
        engine.save(step=-1)


def test_a_summary_may_hold_tensors_and_numpy_numbers(tmp_path):
    module = Regression()
    module.summarize = lambda means: {"a": np.float32(0.5), "b": paddle.to_tensor(2.0)}
    EagerEngine(settings(tmp_path), module, mode="eval").evaluate(valid_data_loader=loader(Points(4)))
    assert read_metrics(tmp_path, "eval")[0].items() >= {"a": 0.5, "b": 2}.items()
