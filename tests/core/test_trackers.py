"""Each tracker's files, read back with its own library. Nothing here uses a network."""

import json
import shutil
import subprocess
import sys

import pytest

from ppfleetx.core import Callback, EagerEngine
from ppfleetx.core.callbacks import trackers
from ppfleetx.errors import InstallError
from ppfleetx.models import build_module
from tests.support.runs import read_metrics, tiny_config, train

TEXT = "<b>**bold**</b> \ud800"


class Extras(Callback):
    def on_step_end(self, engine, step):
        if step.step == 2:
            engine.log_text("note", TEXT)
            engine.log_histogram("lengths", [1, 2, 3, 4, 5, float("nan")])


def config_of(folder, name, steps):
    keys = {"Engine__eval_freq": 2, "Engine__save_load__save_steps": 2, "Global__micro_batch_size": 8}
    return tiny_config(folder, Engine__report_to=name, Engine__max_steps=steps, **keys)


@pytest.fixture
def logged(tmp_path, monkeypatch, notices):
    """A run that loses its third step to a kill, and resumes. Returns the curves of metrics.jsonl."""
    for name in ("WANDB_MODE", "WANDB_RUN_ID", "WANDB_PROJECT", "MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.chdir(tmp_path)

    def run(name):
        pytest.importorskip(trackers._TRACKERS[name].needs)
        train(config_of(tmp_path / "run", name, 3), [Extras()])
        shutil.rmtree(next((tmp_path / "run").glob("epoch_*_step_3")))
        train(config_of(tmp_path / "run", name, 4))
        assert not [notice for notice in notices if notice.startswith(name)]
        assert [path.name for path in tmp_path.iterdir()] == ["run"]
        return {
            f"{kind}/{key}": [(line["step"], line[key]) for line in read_metrics(tmp_path / "run", kind)]
            for kind, key in (("train", "loss"), ("train", "grad_norm"), ("eval", "perplexity"))
        }

    return run


@pytest.mark.exhaustive
def test_tensorboard_shows_each_step_once(tmp_path, logged):
    reading = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    curves = logged("tensorboard")
    events = reading.EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    for tag, curve in curves.items():
        assert [(one.step, one.value) for one in events.Scalars(tag)] == [(s, pytest.approx(v)) for s, v in curve]
    (note,) = events.Tensors("note/text_summary")
    assert note.tensor_proto.string_val == [b"<pre>&lt;b&gt;**bold**&lt;/b&gt; ?</pre>"]
    assert events.Histograms("lengths")[0].histogram_value.sum == 15


@pytest.mark.exhaustive
def test_wandb_gets_one_group_of_offline_runs(tmp_path, logged):
    curves = logged("wandb")
    records = []
    for path in sorted((tmp_path / "run/wandb").glob("offline-run-*/*.wandb")):
        command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", str(path)]
        records += map(
            json.loads, subprocess.run(command, capture_output=True, check=True, timeout=60).stdout.splitlines()
        )
    rows = [record["history"]["item"] for record in records if record["type"] == "history"]
    runs = [record["run"] for record in records if record["type"] == "run"]
    for tag, curve in curves.items():
        assert list({row["step"]: row[tag] for row in rows if tag in row}.items()) == curve
    assert {(run["run_group"], run["project"], run["display_name"]) for run in runs} == {
        (runs[0]["run_id"], "ppfleetx", "run")
    }
    assert (tmp_path / "run/wandb/run_id").read_text() == runs[0]["run_id"], "saved runs hold it in this form"
    assert [run["config"]["update"]["Engine"]["max_steps"] for run in runs] == [3, 4]
    assert [row["note"] for row in rows if "note" in row] == ["<b>**bold**</b> ?"]


@pytest.mark.exhaustive
def test_mlflow_gets_one_run(tmp_path, logged):
    curves = logged("mlflow")
    import mlflow

    client = mlflow.MlflowClient(f"sqlite:///{tmp_path}/run/mlflow/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("ppfleetx").experiment_id])
    for tag, curve in curves.items():
        assert sorted({(one.step, one.value) for one in client.get_metric_history(run.info.run_id, tag)}) == curve
    assert (run.info.status, run.data.params["Optimizer.name"]) == ("FINISHED", "SGD")
    assert (tmp_path / "run/mlflow/run_id").read_text() == run.info.run_id, "saved runs hold it in this form"
    assert run.data.metrics["lengths/median"] == 3
    assert mlflow.artifacts.load_text(f"{run.info.artifact_uri}/note/2.txt") == "<b>**bold**</b> ?"


def test_a_tracker_that_is_not_installed_is_named_before_training(tmp_path, monkeypatch):
    monkeypatch.setattr(trackers.MLflow, "needs", "not_installed")
    config = config_of(tmp_path, ["mlflow"], 1)
    with pytest.raises(InstallError, match=r"ppfleetx\[mlflow\]"):
        EagerEngine(config, build_module(config))


def test_a_failing_tracker_warns_once_and_learns_how_the_run_ended(tmp_path, monkeypatch, notices):
    outcomes = []

    class Failing(trackers.Tracker):
        needs, close = "json", staticmethod(outcomes.append)

    class Crash(Callback):
        def on_step_end(self, engine, step):
            raise ZeroDivisionError

    monkeypatch.setitem(trackers._TRACKERS, "mlflow", Failing)
    assert train(config_of(tmp_path, "mlflow", 2)).column("step") == [1, 2]
    assert sum(notice.startswith("mlflow has missed") for notice in notices) == 1
    with pytest.raises(ZeroDivisionError):
        train(config_of(tmp_path, "mlflow", 3), [Crash()])
    assert outcomes == ["FINISHED", "FAILED"]
