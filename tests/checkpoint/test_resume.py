"""Stopping and resuming the real engine, in one process."""

import errno
import os
import resource
import shutil
import threading

import numpy as np
import psutil
import pytest

from ppfleetx.checkpoint import files, open_checkpoint, writer
from ppfleetx.core import Callback, EagerEngine
from ppfleetx.errors import CheckpointError, ConfigError, RunError
from ppfleetx.models import build_module
from tests.support.ranks import run_ranks
from tests.support.resuming import StopAt, assert_same_run, assert_same_tensors, eventful_config
from tests.support.runs import read_metrics, tiny_config, train
from tests.support.snapshots import OPTIMIZER_FILE, WEIGHTS_FILE, flip_bit, read_all


def checkpoints(run):
    """By step."""
    return {int(path.name.rpartition("_")[2]): path for path in run.glob("epoch_*_step_*[0-9]")}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken")
    train(eventful_config(run, Engine__save_load__save_steps=1, Engine__save_load__async_save=False))
    return run


def test_a_run_stopped_after_every_step_equals_the_unbroken_one(tmp_path, unbroken, notices):
    logged = read_metrics(unbroken)
    assert any(line["skipped"] for line in logged[1:]) and len({line["lr"] for line in logged}) == 7
    assert {line["samples"] % 8 == 0 for line in logged[:-1]} == {True, False}, "at a boundary and in mid-epoch"
    for step in range(1, 8):
        assert train(eventful_config(tmp_path), [StopAt(step)]).column("step") == [step]
    assert_same_run(tmp_path, unbroken)
    assert not [message for message in notices if "checkpoint" in message]


def test_damaged_checkpoints_are_passed_over_and_their_steps_trained_again(tmp_path, unbroken, notices):
    run = shutil.copytree(unbroken, tmp_path / "run")
    saved = checkpoints(run)
    os.truncate(saved[7] / WEIGHTS_FILE, 1000)
    (saved[6] / OPTIMIZER_FILE).unlink()
    flip_bit(saved[5] / OPTIMIZER_FILE)
    assert train(eventful_config(run)).column("step") == [5, 6, 7]
    assert_same_run(run, unbroken)
    assert sum("set aside" in message for message in notices) == len(list(run.glob("*.damaged"))) == 3


def test_with_only_damaged_checkpoints_the_run_does_not_start_over(tmp_path, unbroken):
    run = shutil.copytree(unbroken, tmp_path / "run")
    for path in checkpoints(run).values():
        flip_bit(path / WEIGHTS_FILE)
    with pytest.raises(CheckpointError, match="Every checkpoint"):
        train(eventful_config(run))
    assert read_metrics(run) == read_metrics(unbroken)


def test_training_goes_on_during_a_slow_write_which_holds_one_step(tmp_path, unbroken, monkeypatch):
    trained_on = threading.Event()

    class SaveAtTwo(Callback):
        def on_step_end(self, engine, step):
            if step.step == 2:
                engine.request_save()
            if step.step == 4:
                self.committed_early = bool(checkpoints(tmp_path))
                trained_on.set()

    monkeypatch.setattr(writer, "write_durably", lambda *args: trained_on.wait(60) and files.write_durably(*args))
    train(eventful_config(tmp_path, Engine__max_steps=4), [callback := SaveAtTwo()])
    assert not callback.committed_early
    assert_same_tensors(checkpoints(tmp_path)[2], checkpoints(unbroken)[2])


def test_a_failed_write_fails_the_run_which_then_resumes(tmp_path, unbroken, monkeypatch):
    def write(path, chunks):
        if "_step_4" in path.parent.name:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return files.write_durably(path, chunks)

    config = eventful_config(tmp_path, Engine__save_load__save_steps=2, Engine__save_load__keep_last=1)
    with monkeypatch.context() as patch, pytest.raises(RunError, match="_step_4: No space left"):
        patch.setattr(writer, "write_durably", write)
        train(config)
    assert train(config).column("step") == [3, 4, 5, 6, 7]
    assert_same_run(tmp_path, unbroken)


def test_the_best_checkpoint_is_that_of_the_lowest_evaluation_loss(tmp_path):
    class Spoil(Callback):
        def on_step_end(self, engine, step):
            if step.step == 3:
                weight = engine.module.model.norm.weight
                weight.set_value(-weight)

    keep = {"Engine.save_load.keep_last": 1, "Engine.save_load.keep_best": 1}
    train(tiny_config(tmp_path, Engine__max_steps=4, Engine__eval_freq=1, **keep), [Spoil()])
    assert min(read_metrics(tmp_path, "eval"), key=lambda line: line["loss"])["step"] == 2
    assert checkpoints(tmp_path).keys() == {2, 4}


def test_weights_only_starts_at_step_0_and_the_same_command_then_resumes(tmp_path, unbroken):
    def config(steps):
        origin = {"output_dir": str(tmp_path), "ckpt_dir": str(unbroken), "weights_only": True}
        return tiny_config(tmp_path, Engine__max_steps=steps, Engine__save_load=origin, Optimizer__lr__learning_rate=0)

    first = train(config(1))
    assert first.column("step") == [1] and first.column("samples") == [8]
    for name, weight in read_all(open_checkpoint(unbroken).weights()).items():
        np.testing.assert_array_equal(first.weights[name], weight)
    assert train(config(2)).column("step") == [2]


def test_weights_only_warns_of_another_architecture_with_the_same_shapes(tmp_path, unbroken, notices):
    origin = {"output_dir": str(tmp_path), "ckpt_dir": str(unbroken), "weights_only": True}
    train(tiny_config(tmp_path, Engine__max_steps=1, Engine__save_load=origin, Model__norm_epsilon=0.1))
    assert any(message.startswith("norm_epsilon was 1e-05 in the checkpoint") for message in notices)


def test_a_changed_config_is_reported_and_another_architecture_refused(tmp_path, unbroken, notices):
    run = shutil.copytree(unbroken, tmp_path / "run")
    with pytest.raises(CheckpointError, match=r"another architecture: .*epsilon"):
        train(eventful_config(run, Engine__max_steps=8, Model__norm_epsilon=0.1))
    train(eventful_config(run, **{"Engine.max_steps": 8, "Global.seed": 5, "Global.global_batch_size": 2}))
    changed = [message.split()[0] for message in notices if "in the checkpoint" in message]
    assert changed == ["Global.global_batch_size", "Global.seed"]


def test_a_wrong_ckpt_dir_is_an_error(tmp_path, unbroken):
    damaged = shutil.copytree(checkpoints(unbroken)[3], tmp_path / "damaged")
    flip_bit(damaged / OPTIMIZER_FILE)
    for wrong in (tmp_path / "missing", damaged):
        with pytest.raises(CheckpointError, match=str(wrong)):
            train(eventful_config(tmp_path / "run", Engine__save_load__ckpt_dir=str(wrong)))
    assert not checkpoints(tmp_path / "run")


def test_a_tag_keeps_the_state_of_the_user_the_module_and_a_callback(tmp_path):
    class Counter(Callback):
        seen = ()

        def on_step_end(self, engine, step):
            self.seen += (step.step,)

        def state_dict(self):
            return {"seen": self.seen}

        def load_state_dict(self, state):
            self.seen = state["seen"]

    config = tiny_config(tmp_path, Engine__max_steps=2)
    engine = EagerEngine(config, build_module(config), callbacks=[Counter()])
    engine.module.extra_state = lambda: {"average": np.arange(3.0)}
    engine.fit()
    assert engine.save(tag="mine", state={"best": {3: 0.5}}) == tmp_path / "mine"

    config = tiny_config(tmp_path / "next", Engine__save_load__ckpt_dir=str(tmp_path / "mine"))
    engine, restored = EagerEngine(config, build_module(config), callbacks=[counter := Counter()]), {}
    engine.module.load_extra_state = restored.update
    assert engine.load() == {"best": {3: 0.5}}
    assert counter.seen == (1, 2) and restored["average"].tolist() == [0, 1, 2]


def test_a_second_job_is_refused_while_the_first_trains(tmp_path, monkeypatch):
    class Intrude(Callback):
        def on_step_end(self, engine, step):
            with pytest.raises(ConfigError, match="Another job"):
                train(config)

    monkeypatch.setattr("ppfleetx.checkpoint.lock.PATIENCE_SECONDS", 0)
    config = tiny_config(tmp_path, Engine__max_steps=1)
    train(config, [Intrude()])
    assert len(read_metrics(tmp_path)) == 1


def test_step_one_million_resumes_without_going_through_the_data(tmp_path):
    config = tiny_config(tmp_path, Engine__max_steps=10**6 + 1)
    engine = EagerEngine(config, build_module(config))
    engine.progress.step = 10**6
    engine.progress.position = {"samples": 8 * 10**6, "epoch": 10**6, "offset": 0}
    engine.save()
    assert train(config).column("samples") == [8 * 10**6 + 8]


def memory_of_a_run(output_dir, steps):
    """The peak, and what is resident at the last step. Weights and moments take 150 MB."""

    class Measure(Callback):
        def on_step_end(self, engine, step):
            self.resident = psutil.Process().memory_info().rss

    model = {"module": "GPTModule", "vocab_size": 257, "hidden_size": 512, "num_layers": 4, "num_attention_heads": 4}
    settings = {"Model": model, "Engine.max_steps": steps, "Global.global_batch_size": 1}
    config = tiny_config(output_dir, optimizer="adamw", **settings)
    EagerEngine(config, build_module(config), callbacks=[measure := Measure()]).fit()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, measure.resident


def test_a_resumed_run_takes_no_more_memory_than_a_fresh_one(tmp_path):
    [fresh], [resumed] = (run_ranks(memory_of_a_run, 1, tmp_path, steps) for steps in (3, 6))
    assert [line["step"] for line in read_metrics(tmp_path)] == [1, 2, 3, 4, 5, 6]
    assert resumed[0] <= 1.05 * fresh[0] and resumed[1] <= 1.05 * fresh[1]
