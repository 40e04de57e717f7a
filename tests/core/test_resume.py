"""The same command continues its run exactly, and never overwrites another."""

import json
import os
import shutil
import signal

import numpy as np
import paddle
import pytest

from ppfleetx.core import Callback, EagerEngine, loops
from ppfleetx.core.callbacks.run_folder import drop_lines_after
from ppfleetx.errors import CheckpointError, DataError, Stopped
from tests.support.regression import START, Points, Regression, descend, fit, in_batches, loader, settings, weight_of
from tests.support.runs import FIXTURES, read_metrics, tiny_config, train

NOISY = {
    "optimizer": "adamw",
    "Global__global_batch_size": 3,
    "Global__micro_batch_size": 3,
    "Engine__logging_freq": 2,
    "Engine__max_steps": 8,
    "Model__hidden_dropout_prob": 0.2,
    "Model__attention_probs_dropout_prob": 0.2,
    "Optimizer__lr": {"name": "CosineAnnealingWithWarmupDecay", "max_lr": 0.01, "warmup_rate": 0.25},
}


class Signal(Callback):
    def __init__(self, step, number=signal.SIGTERM, in_evaluation=False):
        self.step, self.number, self.in_evaluation = step, number, in_evaluation

    def on_step_end(self, engine, step):
        if step.step == self.step and not self.in_evaluation:
            os.kill(os.getpid(), self.number)

    def on_batch_end(self, engine, task):
        if engine.progress.step == self.step and self.in_evaluation and task == "evaluate":
            os.kill(os.getpid(), self.number)


def figures(folder, kind="train"):
    keys = ("step", "loss", "grad_norm", "lr", "samples", "loss_scale")
    return [[line.get(key) for key in keys] for line in read_metrics(folder, kind)]


@pytest.mark.parametrize(
    "precision", [{}, {"enable": True, "dtype": "float16", "scale_loss": 2**19, "scale_growth_interval": 3}]
)
def test_a_run_stopped_three_times_equals_the_unbroken_one(tmp_path, precision):
    options = {**NOISY, "Engine__mix_precision": precision, "Engine__eval_freq": 4}
    unbroken = train(tiny_config(tmp_path / "unbroken", **options))
    config = tiny_config(tmp_path / "broken", **options)
    stops = [(Signal(3), 143), (Signal(4, in_evaluation=True), 143), (Signal(5, signal.SIGINT), 130)]
    for stop, status in stops:
        paddle.nn.Linear(2, 2)  # This shifts the names that Paddle generates.
        with pytest.raises(Stopped) as stopped:
            train(config, [stop])
        assert stopped.value.code == status
    resumed = train(config)
    for kind in ("train", "eval"):
        assert figures(tmp_path / "broken", kind) == figures(tmp_path / "unbroken", kind)
    for name, weight in unbroken.weights.items():
        np.testing.assert_array_equal(resumed.weights[name], weight)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("successor", [False, True])
def test_a_job_that_has_lost_its_folder_writes_nothing(tmp_path, successor):
    run, left = tmp_path / "run", {}
    saving = {"Engine__save_load__save_steps": 1, "Engine__save_load__async_save": False}

    class Replace(Callback):
        def on_batch_end(self, engine, task):
            if engine.progress.step == 3:
                shutil.rmtree(run)
                if successor:
                    train(tiny_config(run, Engine__max_steps=2, **saving))
                left.update(contents(run))

    with pytest.raises(CheckpointError, match=f"This job has lost {run}"):
        train(tiny_config(run, Engine__save_load__keep_last=1, **saving), [Replace()])
    assert contents(run) == left
    assert run.exists() == successor


def test_a_loop_of_ones_own_notices_a_lost_folder_too(tmp_path):
    engine = EagerEngine(settings(tmp_path), Regression())
    for save in (lambda: loops.save(engine.learners, 0), engine.save):
        save()
        save()
        (tmp_path / ".lock").write_text("0123456789abcdef process 1 on elsewhere\n")
        with pytest.raises(CheckpointError, match=r"another job \(process 1 on elsewhere\) has taken it"):
            save()


def test_a_signal_during_a_hooks_own_evaluation_saves(tmp_path):
    class Evaluate(Callback):
        def on_step_end(self, engine, step):
            engine.evaluate(valid_data_loader=loader(Points(8)))

    with pytest.raises(Stopped):
        fit(settings(tmp_path), loader(Points(12)), callbacks=[Evaluate(), Signal(2, in_evaluation=True)])
    assert [step.step for step in fit(settings(tmp_path), loader(Points(12)))[1].steps] == [3]


def test_an_evaluation_that_is_made_up_for_stands_once_and_counts_for_keep_best(tmp_path):
    def run(steps, *callbacks):
        config = settings(tmp_path, max_steps=steps, eval_freq=2, save_load={"keep_best": 1})
        fit(config, loader(Points(40)), valid=loader(Points(8)), callbacks=callbacks)

    with pytest.raises(Stopped):
        run(3, Signal(2, in_evaluation=True))
    run(3)
    assert sorted(path.name for path in tmp_path.glob("epoch_*")) == ["epoch_0_step_2", "epoch_0_step_3"]
    shutil.rmtree(tmp_path / "epoch_0_step_3")
    run(3)
    assert [line["step"] for line in read_metrics(tmp_path, "eval")] == [2]


@pytest.mark.parametrize(
    "decay",
    [
        {"name": "MultiStepDecay", "milestones": [1, 2, 3]},
        {"name": "paddle.optimizer.lr:ExponentialDecay"},
    ],
)
def test_a_schedule_after_a_constant_rate_counts_from_the_runs_start(tmp_path, decay):
    fit(settings(tmp_path, max_steps=2), loader(Points(40)))
    fit(settings(tmp_path, max_steps=4, rate={**decay, "learning_rate": 0.1, "gamma": 0.5}), loader(Points(40)))
    assert [line["lr"] for line in read_metrics(tmp_path)] == [0.1, 0.1, 0.025, 0.0125]


def test_a_time_limit_saves_and_stops(tmp_path):
    with pytest.raises(Stopped) as stopped:
        fit(settings(tmp_path, max_steps=5, time_limit=1e-9), loader(Points(8)))
    assert stopped.value.code == 143
    assert (tmp_path / "epoch_0_step_1" / "manifest.json").is_file()


def test_steps_after_the_last_checkpoint_stand_once(tmp_path):
    config = settings(tmp_path, max_steps=5, save_load={"save_steps": 2})
    fit(config, loader(Points(40)))
    whole = figures(tmp_path)
    for name in ("epoch_0_step_4", "epoch_0_step_5"):
        shutil.rmtree(tmp_path / name)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"kind": "train", "st')
    _, record = fit(config, loader(Points(40)))
    assert [step.step for step in record.steps] == [3, 4, 5]
    assert figures(tmp_path) == whole


def test_an_evaluation_of_an_earlier_step_survives_the_cut(tmp_path):
    lines = [("train", 2), ("eval", 2), ("train", 3), ("eval", 3), ("eval", 1)]
    path = tmp_path / "metrics.jsonl"
    path.write_text("".join(json.dumps({"kind": kind, "step": step}) + "\n" for kind, step in lines))
    drop_lines_after(path, 2)
    assert [tuple(json.loads(line).values()) for line in path.read_text().splitlines()] == [*lines[:2], lines[4]]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and not path.name.startswith(".")}


def test_a_second_command_continues_or_refuses(tmp_path):
    def run(**save_load):
        return fit(settings(tmp_path, max_steps=4, save_load={"save_steps": 2, **save_load}), loader(Points(40)))

    run()
    before = contents(tmp_path)
    assert run()[1].steps == []
    with pytest.raises(CheckpointError, match="resume is never"):
        run(resume="never")
    with pytest.raises(CheckpointError, match="nowhere"):
        run(ckpt_dir=str(tmp_path / "nowhere"))
    with pytest.raises(CheckpointError, match="did not start from"):
        run(ckpt_dir=str(tmp_path / "epoch_0_step_2"))
    assert contents(tmp_path) == before


def test_a_run_from_ckpt_dir_continues_from_its_own_checkpoints(tmp_path):
    def run(folder, steps, **save_load):
        return fit(settings(tmp_path / folder, max_steps=steps, save_load=save_load), loader(Points(40)))

    whole, _ = run("first", 6, save_steps=2)
    start = str(tmp_path / "first" / "epoch_0_step_2")
    assert [step.step for step in run("second", 4, ckpt_dir=start)[1].steps] == [3, 4]
    engine, record = run("second", 6, ckpt_dir=start)
    assert [step.step for step in record.steps] == [5, 6]
    np.testing.assert_array_equal(weight_of(engine), weight_of(whole))

    _, record = run("third", 1, ckpt_dir=start, weights_only=True)
    assert [(step.step, step.batch.position["samples"]) for step in record.steps] == [(1, 4)]
    assert record.steps[0].loss != figures(tmp_path / "first")[0][1]


def test_a_run_resumes_after_its_pretrained_folder_is_gone(tmp_path):
    shutil.copytree(FIXTURES / "gpt2", tmp_path / "reference")
    train(tiny_config(tmp_path / "run", tmp_path / "reference", Engine__max_steps=1))
    shutil.rmtree(tmp_path / "reference" / "model")
    run = train(tiny_config(tmp_path / "run", tmp_path / "reference", Engine__max_steps=2))
    expected = json.loads((FIXTURES / "gpt2" / "expected.json").read_text())["sgd"]["loss"][1]
    assert run.column("loss") == [pytest.approx(expected, rel=1e-4)]


def test_another_model_or_optimizer_is_refused(tmp_path):
    class Wider(Regression):
        def get_model(self):
            return paddle.nn.Linear(3, 2, bias_attr=False)

    fit(settings(tmp_path), loader(Points(4)))
    with pytest.raises(CheckpointError, match=r"weight has shape \[3, 1\]"):
        fit(settings(tmp_path), loader(Points(4)), Wider())
    with pytest.raises(CheckpointError, match="saved with SGD, and this run uses Adam"):
        fit({**settings(tmp_path), "Optimizer": {"name": "Adam"}}, loader(Points(4)))


def test_a_bad_sample_keeps_the_steps_before_it(tmp_path):
    class Broken(Points):
        def __getitem__(self, index):
            return super().__getitem__(index) if index != 9 else {}["missing"]

    with pytest.raises(DataError, match="missing"):
        fit(settings(tmp_path), loader(Broken(12)))
    assert [step.step for step in fit(settings(tmp_path), loader(Points(12)))[1].steps] == [3]


class Counting(Callback):
    count = 0

    def on_step_end(self, engine, step):
        self.count += 1

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Remembering(Regression):
    memory = None

    def extra_state(self):
        return {"memory": self.memory}

    def load_extra_state(self, state):
        self.memory = state["memory"]


def test_a_users_own_state_comes_back(tmp_path):
    module = Remembering()
    module.memory = START * 2
    engine, _ = fit(settings(tmp_path), loader(Points(8)), module, callbacks=[Counting()])
    path = engine.save(tag="best", state={"note": "kept"})

    counting = Counting()
    config = settings(tmp_path / "next", save_load={"ckpt_dir": str(path)})
    engine = EagerEngine(config, Remembering(), callbacks=[counting])
    assert engine.load() == {"note": "kept"}
    assert counting.count == 2
    np.testing.assert_array_equal(engine.module.memory, START * 2)


@pytest.mark.parametrize("label", [0, 1, 99])
def test_a_label_names_a_checkpoint_and_does_not_move_the_run(tmp_path, label):
    engine, _ = fit(settings(tmp_path, max_steps=2, save_load={"save_steps": 1}), loader(Points(40)))
    for _ in range(2):
        path = engine.save(epoch=0, step=label)
    assert path.name == f"epoch_0_step_{label}"
    assert len(list(tmp_path.glob("*.moved*"))) == (label == 1)  # The true step 1 is kept.

    config = settings(tmp_path, max_steps=3, save_load={"ckpt_dir": str(path)})
    engine = EagerEngine(config, Regression())
    engine.load()
    engine.fit(train_data_loader=loader(Points(40)))
    engine, record = fit(settings(tmp_path, max_steps=4), loader(Points(40)))
    assert [step.step for step in record.steps] == [4]
    np.testing.assert_allclose(weight_of(engine), descend(in_batches(Points(40), 4), [0.1] * 4)[0], rtol=1e-5)


def test_another_engine_reads_a_run_and_cannot_save_over_it(tmp_path):
    data = Points(40)
    fit(settings(tmp_path, max_steps=2, save_load={"save_steps": 1}), loader(data))
    before = contents(tmp_path)
    with pytest.raises(CheckpointError, match="has not loaded"):
        EagerEngine(settings(tmp_path), Regression()).save(epoch=0, step=2)

    engine = EagerEngine(settings(tmp_path), Regression(), mode="eval")
    engine.load()
    with pytest.raises(CheckpointError, match="no optimizer"):
        engine.save()

    engine = EagerEngine(settings(tmp_path, save_load={"ckpt_dir": str(tmp_path / "epoch_0_step_1")}), Regression())
    engine.load()
    np.testing.assert_allclose(weight_of(engine), descend(in_batches(data, 4), [0.1])[0], rtol=1e-5)
    for write in (engine.save, lambda: engine.fit(train_data_loader=loader(data))):
        with pytest.raises(CheckpointError, match="did not start from"):
            write()
    assert contents(tmp_path) == before


def test_evaluating_beside_a_checkpoint_that_was_not_loaded_is_pointed_out(tmp_path, notices):
    fit(settings(tmp_path), loader(Points(4)))[0].evaluate(valid_data_loader=loader(Points(4)))
    assert not notices
    EagerEngine(settings(tmp_path), Regression(), mode="eval").evaluate(valid_data_loader=loader(Points(4)))
    assert "call load()" in notices[0]


def test_a_failed_evaluation_keeps_the_steps_before_it(tmp_path):
    config, held_out = settings(tmp_path, max_steps=5, eval_freq=2), in_batches(Points(4), 4)
    with pytest.raises(DataError, match="used up"):
        fit(config, loader(Points(40)), valid=iter(held_out))
    assert [step.step for step in fit(config, loader(Points(40)), valid=held_out)[1].steps] == [5]
    assert [line["step"] for line in read_metrics(tmp_path, "eval")] == [2, 4]


def test_data_of_another_length_is_reported(tmp_path, notices):
    for steps, size in ((1, 8), (2, 8), (3, 12)):
        fit(settings(tmp_path, max_steps=steps), loader(Points(size)))
    assert [notice for notice in notices if "samples" in notice] == [
        "Data.Train had 8 samples and now has 12, so their order changes."
    ]
