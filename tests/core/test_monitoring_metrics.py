"""Named evaluation sets, whole-set metrics, what follows a monitored metric, and the moving average."""

import numpy as np
import paddle
import pytest
from paddle import nn

from ppfleetx.config import resolve
from ppfleetx.core import BasicModule, EagerEngine
from ppfleetx.errors import ConfigError, ModuleError
from ppfleetx.models import build_module
from tests.support.runs import FIXTURES, read_metrics, tiny_config, train

POINTS = np.random.default_rng(0).normal(size=(3, 8, 4)).astype("float32")
LOADER = [[rows, (rows[:, :1] > 0).astype("int64")] for rows in POINTS]
SCORES = [0.2, 0.7, 0.5, 0.69, 0.6, 0.9, 0.1, 0.1]


class Classifier(BasicModule):
    def get_model(self):
        paddle.seed(0)
        return nn.Linear(4, 2)

    def get_loss_fn(self):
        return nn.CrossEntropyLoss()

    def input_spec(self):
        return [paddle.static.InputSpec([None, 4], "float32", "x")]


class Scored(Classifier):
    def setup(self, engine):
        self.progress = lambda: engine.progress.step

    def evaluation_metrics(self):
        return {"score": lambda *_: SCORES[self.progress() - 1]}


def engine_for(folder, kind=Classifier, rate=0.5, save_load=(), mode="train", **keys):
    saving = {"output_dir": str(folder), **dict(save_load)}
    config = resolve({"Global": {"global_batch_size": 8}, "Engine": {"max_steps": 8, "save_load": saving, **keys}})
    module = kind(config)
    return EagerEngine(config, module, paddle.optimizer.SGD(rate, module.parameters()), mode=mode)


def steps_saved(folder):
    return sorted(int(path.name.rpartition("_")[2]) for path in folder.glob("epoch_*"))


def test_each_named_set_has_the_metrics_that_it_has_alone(tmp_path):
    rows = (FIXTURES / "gpt2/rows.jsonl").read_text().splitlines(keepends=True)
    sets = {}
    for name, part in {"few": rows[:3], "rest": rows[3:]}.items():
        (tmp_path / name).write_text("".join(part))
        sets[name] = {"dataset": {"name": "JsonlDataset", "path": str(tmp_path / name), "max_seq_len": 64}}

    def evaluated(**keys):
        config = tiny_config(tmp_path / "run", **keys)
        return EagerEngine(resolve(config), build_module(config), mode="eval").evaluate()

    together, without_plain = evaluated(Data__EvalSets=sets), evaluated(Data__EvalSets=sets, Data__Eval=None)
    assert together["loss"] == evaluated()["loss"]
    for name, section in sets.items():
        alone = evaluated(Data__Eval=section)
        assert all(together[f"{name}/{key}"] == alone[key] for key in ("loss", "perplexity", "samples"))
    assert (without_plain["loss"], without_plain["samples"]) == (together["few/loss"], 3)


def test_paddles_metrics_and_functions_see_the_whole_set(tmp_path):
    def f1(logits, labels):
        said, true = logits.argmax(1) == 1, labels[:, 0] == 1
        return 2 * (said & true).sum() / (said.sum() + true.sum())

    class Measured(Classifier):
        def evaluation_metrics(self):
            return {"accuracy": paddle.metric.Accuracy(), "tops": paddle.metric.Accuracy((1, 2)), "f1": f1}

    engine = engine_for(tmp_path, Measured)
    record = engine.evaluate(valid_data_loader={"all": LOADER, "first": LOADER[:1]})
    for name, count in (("all", 24), ("first", 8)):
        points = POINTS.reshape(-1, 4)[:count]
        logits, labels = engine.module(paddle.to_tensor(points)).numpy(), points[:, :1] > 0
        assert record[f"{name}/f1"] == f1(logits, labels)
        assert record[f"{name}/accuracy"] == record[f"{name}/acc_top1"] == (logits.argmax(1) == labels[:, 0]).mean()
        assert record[f"{name}/acc_top2"] == 1


def test_a_metric_that_is_never_fed_is_an_error(tmp_path):
    class Forgetful(Scored):
        def training_step(self, batch):
            return self(batch[0]).mean()

    with pytest.raises(ModuleError, match="'score' got no sample"):
        engine_for(tmp_path, Forgetful).evaluate(valid_data_loader=LOADER)


def test_keep_best_early_stopping_and_a_plateau_follow_the_metric_across_resumes(tmp_path):
    def fit(max_steps=8, patience=3):
        rate = paddle.optimizer.lr.ReduceOnPlateau(1.0, "max", factor=0.5, patience=1)
        keys = {"monitor": {"metric": "score", "mode": "max"}, "early_stopping": {"patience": patience}}
        engine = engine_for(tmp_path, Scored, rate, {"keep_best": 1}, eval_freq=1, max_steps=max_steps, **keys)
        engine.fit(train_data_loader=LOADER, valid_data_loader=LOADER)
        return engine.progress.step, steps_saved(tmp_path)

    assert fit(max_steps=3) == (3, [2, 3])
    assert fit() == fit() == (5, [2, 5])
    assert fit(patience=4) == (8, [6, 8])
    assert [record["lr"] for record in read_metrics(tmp_path)] == [1, 1, 1, 1, 0.5, 0.5, 0.5, 0.5]


def test_a_changed_metric_keeps_the_best_by_the_earlier_one(tmp_path):
    for steps, monitor in ((3, {"metric": "score", "mode": "max"}), (6, {})):
        engine = engine_for(tmp_path, Scored, 0.5, {"keep_best": 1}, eval_freq=1, max_steps=steps, monitor=monitor)
        engine.fit(train_data_loader=LOADER, valid_data_loader=LOADER)
    assert steps_saved(tmp_path) == [2, 6]


def test_a_wrong_monitor_is_named_and_loses_no_step(tmp_path):
    with pytest.raises(ConfigError, match=r"Set Engine\.monitor\.mode"):
        engine_for(tmp_path, monitor={"metric": "score"})
    engine = engine_for(tmp_path, Scored, eval_freq=2, monitor={"metric": "scor", "mode": "max"})
    with pytest.raises(ConfigError, match="Did you mean score"):
        engine.fit(train_data_loader=LOADER, valid_data_loader=LOADER)
    assert steps_saved(tmp_path) == [2]


def test_the_average_is_exported_and_changes_nothing_in_training(tmp_path):
    plain = engine_for(tmp_path / "plain")
    average = plain.module.model.weight.numpy()
    plain.module.training_step_end = lambda _: np.copyto(
        average, 0.75 * average + 0.25 * plain.module.model.weight.numpy()
    )
    plain.fit(train_data_loader=LOADER)
    for keys in ({"max_steps": 3}, {"eval_freq": 1}):
        engine = engine_for(tmp_path / "averaged", ema_decay=0.75, **keys)
        engine.fit(train_data_loader=LOADER, valid_data_loader=LOADER)
    loaded = engine_for(tmp_path / "averaged", mode="export")
    loaded.load()
    for exporter in (engine, loaded):
        exporter.export()
        (rows,) = exporter.inference([np.eye(5, 4, dtype="float32")]).values()
        np.testing.assert_allclose(rows[:4] - rows[4], average, atol=1e-6)
    without = engine_for(tmp_path / "averaged")
    without.load()
    for continued in (engine, without):
        np.testing.assert_array_equal(continued.module.model.weight.numpy(), plain.module.model.weight.numpy())


def test_a_language_models_average_is_what_pretrained_reads(tmp_path):
    first = train(tiny_config(tmp_path / "run", Engine__max_steps=1, Engine__ema_decay=0.5)).weights

    def start(**keys):
        config = tiny_config(tmp_path / "other", **keys)
        return EagerEngine(config, build_module(config), mode="eval").learner.whole_weights()

    before, averaged = start(), start(Model__pretrained=str(tmp_path / "run"))
    for name, values in averaged.items():
        np.testing.assert_allclose(values, (before[name] + first[name]) / 2, atol=1e-6)


def test_the_average_follows_updates_that_leave_the_schedule_alone(tmp_path):
    class Unscheduled(Classifier):
        def run_update(self, learner, batch):
            learner.backward(batch)
            return learner.step(advance_schedule=False)

    averages = []
    for kind in (Classifier, Unscheduled):
        engine = engine_for(tmp_path / kind.__name__, kind, ema_decay=0.5, max_steps=2)
        engine.fit(train_data_loader=LOADER)
        with engine.learner.averaged():
            averages.append(engine.module.model.weight.numpy())
    np.testing.assert_array_equal(*averages)


def test_a_module_may_have_its_own_use_for_the_name_evaluation_metrics(tmp_path):
    class WithList(Classifier):
        def setup(self, engine):
            self.evaluation_metrics = ["top1", "top5"]

    class WithMethod(Classifier):
        def evaluation_metrics(self, logits, labels):
            return {"right": (logits.argmax(1) == labels).sum()}

    engines = [engine_for(tmp_path, kind) for kind in (Classifier, WithList, WithMethod)]
    assert len({engine.evaluate(valid_data_loader=LOADER)["loss"] for engine in engines}) == 1
