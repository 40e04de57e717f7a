"""An update equals that of one large batch."""

import numpy as np
import paddle
import pytest
from paddle import nn

from ppfleetx.core import BasicModule, EagerEngine, Loss
from ppfleetx.errors import DataError, RunError
from tests.support.regression import (
    START,
    Points,
    Regression,
    descend,
    fit,
    in_batches,
    loader,
    settings,
    weight_of,
)
from tests.support.runs import read_metrics


@pytest.mark.parametrize("micro", [1, 2, 4])
@pytest.mark.parametrize("clip", [None, 0.05])
def test_accumulation_and_clipping_follow_the_formula(tmp_path, micro, clip):
    data = Points(10)  # The last batch is short.
    engine, record = fit(settings(tmp_path, micro=micro, clip=clip), loader(data))
    weight, losses, norms = descend(in_batches(data, 4), [0.1] * 3, clip)
    np.testing.assert_allclose(weight_of(engine), weight, rtol=1e-5)
    np.testing.assert_allclose([step.loss for step in record.steps], losses, rtol=1e-5)
    np.testing.assert_allclose([step.grad_norm for step in record.steps], norms, rtol=1e-5)


def test_a_short_last_window_is_divided_by_what_it_holds(tmp_path):
    batch = in_batches(Points(2), 2)[0]
    _, record = fit(settings(tmp_path, batch=4, micro=2, rate=0), [batch] * 5)
    assert [step.batch.samples for step in record.steps] == [4, 4, 2]
    np.testing.assert_allclose([step.grad_norm for step in record.steps], descend([batch], [0])[2] * 3, rtol=1e-6)


class Masked(Regression):
    """Each sample is 60 points, of which a mask counts some."""

    def training_step(self, batch):
        x, y, mask = batch
        errors = (self(x) - y).squeeze(-1)
        return Loss((errors**2 * mask).sum(), mask.sum(), {"size": (errors.abs() * mask).sum(), "rows": (1.0, 2.0)})


class MaskedAsTuple(Masked):
    def training_step(self, batch):
        loss = super().training_step(batch)
        return loss.sum, loss.weight, loss.metrics


def masked_batch(*counts):
    data = Points(60 * len(counts))
    mask = (np.arange(60) < np.array(counts)[:, None]).astype("float32")
    counted = mask.reshape(-1) > 0
    return (data.x.reshape(-1, 60, 3), data.y.reshape(-1, 60, 1), mask), (data.x[counted], data.y[counted])


@pytest.mark.parametrize("module", [Masked, MaskedAsTuple])
@pytest.mark.parametrize("micro", [1, 2])
@pytest.mark.parametrize("counts", [(3, 60), (0, 60), (60, 0)])
def test_samples_weigh_by_their_targets(tmp_path, module, micro, counts):
    batch, (x, y) = masked_batch(*counts)
    engine, _ = fit(settings(tmp_path, batch=2, micro=micro), [batch], module())
    weight, losses, norms = descend([(x, y)], [0.1])
    np.testing.assert_allclose(weight_of(engine), weight, rtol=1e-5)
    (line,) = read_metrics(tmp_path)
    expected = [losses[0], norms[0], np.abs(x @ START - y).mean(), 0.5]
    np.testing.assert_allclose([line[key] for key in ("loss", "grad_norm", "size", "rows")], expected, rtol=1e-5)


def test_a_batch_without_targets_is_no_step(tmp_path, notices):
    (empty, _), (full, counted) = masked_batch(0, 0), masked_batch(5, 5)
    engine, record = fit(settings(tmp_path, batch=2), [empty, full], Masked())
    np.testing.assert_allclose(weight_of(engine), descend([counted], [0.1])[0], rtol=1e-5)
    assert [step.update.skipped for step in record.skips] == ["no targets"]
    assert [(line["step"], line["samples"]) for line in read_metrics(tmp_path)] == [(1, 4)]
    assert any("no target counts in samples 0, 1" in notice for notice in notices)


def test_data_without_any_target_ends_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr("ppfleetx.core.callbacks.periodic._MOST_BATCHES_WITHOUT_TARGETS", 5)
    with pytest.raises(DataError, match="5 batches in a row"):
        fit(settings(tmp_path, batch=2, max_steps=1), [masked_batch(0, 0)[0]], Masked())


def test_a_bad_batch_is_skipped_and_does_not_advance_the_schedule(tmp_path):
    batches = in_batches(Points(12), 4)
    poisoned = (np.full((4, 3), np.nan, "float32"), batches[0][1])
    schedule = {"name": "MultiStepDecay", "learning_rate": 0.1, "milestones": [1, 2], "gamma": 0.5}
    engine, record = fit(settings(tmp_path, rate=schedule), [batches[0], poisoned, *batches[1:]])
    np.testing.assert_allclose(weight_of(engine), descend(batches, [0.1, 0.05, 0.025])[0], rtol=1e-5)
    assert [step.update.skipped for step in record.skips] == ["not finite"]
    assert [line["samples"] for line in read_metrics(tmp_path)] == [4, 12, 16]


def test_several_bad_batches_in_a_row_stop_the_run(tmp_path):
    data = Points(20)
    data.x[4:] = np.inf
    with pytest.raises(RunError, match=r"Step 2 was not finite 3 times in a row.*samples 12, 13, 14, 15"):
        fit(settings(tmp_path, max_nonfinite_steps=3), loader(data))


class Deep(BasicModule):
    def get_model(self):
        paddle.seed(3)
        blocks = [nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.3), nn.Tanh()) for _ in range(2)]
        self.calls = 0
        blocks[0][0].register_forward_pre_hook(lambda *_: setattr(self, "calls", self.calls + 1))
        return nn.Sequential(*blocks, nn.Linear(3, 1))

    def get_loss_fn(self):
        return nn.MSELoss()


def test_recompute_runs_a_users_blocks_twice_for_the_same_update(tmp_path):
    plain, _ = fit(settings(tmp_path / "plain"), loader(Points(8)), Deep())
    recomputed, _ = fit({**settings(tmp_path / "again"), "Model": {"use_recompute": True}}, loader(Points(8)), Deep())
    assert (plain.module.calls, recomputed.module.calls) == (2, 4)
    for name, weight in plain.learner.whole_weights().items():
        np.testing.assert_array_equal(recomputed.learner.whole_weights()[name], weight)
    assert "forward" not in vars(recomputed.module.model[0])


def test_fit_is_not_affected_by_what_a_script_did_with_the_model(tmp_path):
    class Stacked(Regression):
        def get_model(self):
            return nn.Sequential(super().get_model())

    data, module = Points(4), Stacked()
    engine = EagerEngine(settings(tmp_path), module)
    module.model.eval()
    module(paddle.ones([2, 3])).sum().backward()
    engine.fit(train_data_loader=loader(data))
    np.testing.assert_allclose(weight_of(engine), descend(in_batches(data, 4), [0.1])[0], rtol=1e-5)
    assert module.model[0].training


def test_a_skipped_batch_leaves_no_trace_in_batch_normalisation(tmp_path):
    class Normed(Regression):
        def get_model(self):
            return nn.Sequential(nn.BatchNorm1D(3), super().get_model())

    first, broken, last = in_batches(Points(12), 4)
    broken[0][0, 0] = np.nan
    ours, clean = (
        fit(settings(tmp_path / str(len(batches))), batches, Normed())[0].learner.whole_weights()
        for batches in ([first, broken, last], [first, last])
    )
    assert clean["0._mean"].any()
    for name, weight in clean.items():
        np.testing.assert_array_equal(ours[name], weight)


def test_a_weight_released_too_late_is_reported(tmp_path, notices):
    module = Regression()
    module.late = nn.Linear(1, 1, bias_attr=False)
    module.late.weight.stop_gradient = True
    engine = EagerEngine(settings(tmp_path), module)
    module.late.weight.stop_gradient = False
    engine.fit(train_data_loader=loader(Points(4)))
    assert any("late.weight is not trained" in notice for notice in notices)


def test_a_weight_added_too_late_is_reported(tmp_path, notices):
    engine = EagerEngine(settings(tmp_path), Regression())
    engine.module.late = nn.Linear(1, 1, bias_attr=False)
    engine.fit(train_data_loader=loader(Points(4)))
    assert any("got late.weight after" in notice for notice in notices)


def test_a_weights_own_regulariser_is_added_to_the_clipped_gradient(tmp_path):
    """AdamW's first step is g / (|g| + epsilon)."""
    data, module = Points(4), Regression()
    module.model.weight.regularizer = paddle.regularizer.L2Decay(0.3)
    config = settings(tmp_path, clip=0.05)
    config["Optimizer"].update(name="AdamW", epsilon=1.0, weight_decay=0)
    engine, _ = fit(config, loader(data), module)
    gradient = START - descend(in_batches(data, 4), [1], clip=0.05)[0] + 0.3 * START
    np.testing.assert_allclose(weight_of(engine), START - 0.1 * gradient / (abs(gradient) + 1), rtol=1e-5)


@pytest.mark.parametrize(
    ("rest", "words"),
    [
        ((-1,), "0 or more"),
        ((np.ones(4),), "one number"),
        ((4, 0.5), "dictionary"),
        ((4, {"skipped": 1}), "another name"),
    ],
)
def test_a_wrong_weight_or_metrics_is_named(tmp_path, rest, words):
    module = Regression()
    module.training_step = lambda batch: Loss(module(batch[0]).sum(), *rest)
    with pytest.raises(TypeError, match=words):
        fit(settings(tmp_path), loader(Points(4)), module)


def test_an_array_that_cannot_be_cut_into_micro_batches_is_reported(tmp_path, notices):
    module = Regression()
    module.pretreating_batch = lambda batch: batch[:2]
    for extra in ([], [np.ones(3)]):
        fit(settings(tmp_path / str(len(extra)), micro=2), [[*in_batches(Points(4), 4)[0], *extra]], module)
        assert sum("go uncut into each" in notice for notice in notices) == len(extra)
