"""Checkpoints of the real engine on several ranks."""

import json
import os
import signal

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed.fleet import meta_parallel

from ppfleetx.checkpoint import lock, open_checkpoint
from ppfleetx.config import resolve
from ppfleetx.core import BasicModule, Callback, EagerEngine
from ppfleetx.distributed import startup, topology
from ppfleetx.distributed.streams import seed_streams
from ppfleetx.errors import ConfigError, Stopped
from ppfleetx.models import build_module
from ppfleetx.models.loading import load_language_model
from tests.support.ranks import run_ranks
from tests.support.resuming import assert_same_run, assert_same_tensors, eventful_config, layout, tensors
from tests.support.runs import FIXTURES, read_metrics, tiny_config, train

TWO_RANKS = {
    "dp2": layout(dp=2),
    "stage 1": layout(sharding=2),
    "stage 2": layout(sharding=2, stage=2),
    "stage 3": layout(sharding=2, stage=3),
    "mp2": layout(mp=2),
    "pp2": layout(pp=2),
}


def ranks_of(degrees):
    return degrees["dp_degree"] * degrees["mp_degree"] * degrees["pp_degree"] * degrees["sharding"]["sharding_degree"]


def train_reference(run, degrees, steps):
    train(tiny_config(run, optimizer="adamw", Distributed=degrees, Engine__max_steps=steps))


def test_a_run_that_changes_its_layout_at_every_step_gives_the_figures_of_transformers(tmp_path):
    journey = [layout(dp=2, mp=2, pp=2), TWO_RANKS["stage 3"], layout()]
    journey += [TWO_RANKS[name] for name in ("mp2", "stage 2", "pp2")]
    for step, degrees in enumerate(journey, 1):
        run_ranks(train_reference, ranks_of(degrees), tmp_path, degrees, step, timeout=240)
    expected = json.loads((FIXTURES / "gpt2/expected.json").read_text())["adamw"]
    for figure in ("loss", "grad_norm"):
        assert [line[figure] for line in read_metrics(tmp_path)] == pytest.approx(expected[figure], rel=1e-4)

    # No replica is saved twice, and no padding at all.
    whole_bytes = sum(array.nbytes for array in tensors(tmp_path).values())
    for checkpoint in tmp_path.glob("epoch_*"):
        contents = [path.read_bytes() for path in checkpoint.glob("main.*")]
        assert sum(len(content) - 8 - int.from_bytes(content[:8], "little") for content in contents) == whole_bytes


def stop_and_resume(root, degrees):
    def config(name, **overrides):
        return eventful_config(root / name, Distributed=degrees, **{"Global.global_batch_size": 4, **overrides})

    train(config("unbroken", **{"Engine.max_steps": 5}))
    for steps in (2, 3, 5):
        last = train(config("stopped", **{"Engine.max_steps": steps, "Engine.save_load.save_steps": 1}))
    return last.weights


@pytest.mark.parametrize("name", TWO_RANKS)
def test_stopping_and_saving_change_no_bit_in_the_same_layout(tmp_path, name):
    weights = run_ranks(stop_and_resume, 2, tmp_path, TWO_RANKS[name])[0]
    assert_same_run(tmp_path / "stopped", tmp_path / "unbroken")
    assert {line["samples"] % 8 for line in read_metrics(tmp_path / "stopped")[1:3]} == {0, 4}

    model, _ = load_language_model(tmp_path / "stopped")
    tokens = paddle.to_tensor([[5, 250, 256, 0]])
    logits = model(tokens).numpy()
    for key, parameter in model.named_parameters():
        parameter.set_value(weights[key])
    assert logits.shape == (1, 4, 257)
    np.testing.assert_array_equal(model(tokens).numpy(), logits)


class SampleIds(Callback):
    def __init__(self):
        self.by_step = {}

    def on_step_end(self, engine, step):
        mine = [int(sample) for micro in step.batch.micro_batches if micro.samples for sample in micro.sample_ids]
        self.by_step[step.step] = sorted(sample for part in topology.current().data.gather(mine) for sample in part)


def train_half_epochs(run, degrees, steps, origin=None):
    """From `origin`, first save at once what was loaded."""
    settings = {"Global.global_batch_size": 4, "Engine.max_steps": steps, "Engine.save_load.ckpt_dir": origin}
    config = tiny_config(run, optimizer="adamw", Distributed=degrees, **settings)
    engine = EagerEngine(config, build_module(config), callbacks=[ids := SampleIds()])
    if origin:
        engine.load()
        engine.save(tag="loaded")
    engine.fit()
    return ids.by_step


def test_stage_2_continues_on_one_rank_on_four_and_with_tensor_parallelism(tmp_path):
    unbroken_ids = train_half_epochs(tmp_path / "unbroken", layout(), 5)
    losses = [line["loss"] for line in read_metrics(tmp_path / "unbroken")]
    origin = tmp_path / "origin"
    run_ranks(train_half_epochs, 2, origin, TWO_RANKS["stage 2"], 3)
    for index, degrees in enumerate([layout(), layout(sharding=4, stage=3), layout(mp=2)]):
        run = tmp_path / str(index)
        ids = run_ranks(train_half_epochs, ranks_of(degrees), run, degrees, 5, str(origin))[0]
        assert_same_tensors(run / "loaded", origin)
        assert ids == {step: unbroken_ids[step] for step in (4, 5)}
        assert [line["loss"] for line in read_metrics(run)] == pytest.approx(losses[3:], rel=1e-4)


class OnFleetsLayers(BasicModule):
    """It has no plan."""

    def get_model(self):
        return nn.Sequential(
            meta_parallel.VocabParallelEmbedding(12, 8),
            meta_parallel.ColumnParallelLinear(8, 16, has_bias=True, gather_output=False),
            nn.Tanh(),
            meta_parallel.RowParallelLinear(16, 12, has_bias=True, input_is_parallel=True),
            nn.Dropout(0.1),
        )

    def get_loss_fn(self):
        return nn.CrossEntropyLoss()


class OnFleetsPipeline(BasicModule):
    def get_model(self):
        layers = [meta_parallel.LayerDesc(nn.Embedding, 12, 8), meta_parallel.LayerDesc(nn.Linear, 8, 8)]
        layers += [meta_parallel.LayerDesc(nn.Tanh), meta_parallel.LayerDesc(nn.Linear, 8, 12)]
        return meta_parallel.PipelineLayer(
            layers, topology=topology.current().hcg.topology(), loss_fn=self.get_loss_fn()
        )

    def get_loss_fn(self):
        return nn.CrossEntropyLoss()


def resume_without_a_plan(root, module, degrees):
    batches = [[paddle.arange(start, start + 4), paddle.arange(start + 1, start + 5)] for start in (0, 3, 7)]
    for name, steps, seed in [("unbroken", 5, 1), ("stopped", 2, 1), ("stopped", 5, 2)]:
        config = resolve(
            {
                "Global": {"device": "cpu", "global_batch_size": 4, "micro_batch_size": 2},
                "Engine": {"max_steps": steps, "save_load": {"output_dir": str(root / name)}},
                "Distributed": degrees,
                "Optimizer": {"name": "AdamW", "lr": {"learning_rate": 0.05}},
            }
        )
        startup.start(config)
        seed_streams(seed)
        EagerEngine(config, {"layers": OnFleetsLayers, "pipeline": OnFleetsPipeline}[module]()).fit(None, batches)


@pytest.mark.parametrize("module, name", [("layers", "mp2"), ("pipeline", "pp2")])
def test_a_module_built_on_fleets_own_layers_resumes(tmp_path, module, name):
    run_ranks(resume_without_a_plan, 2, tmp_path, module, TWO_RANKS[name])
    assert_same_run(tmp_path / "stopped", tmp_path / "unbroken")
    assert open_checkpoint(tmp_path / "stopped").weights().shapes()["0.weight"] == (12, 8)


def train_with_a_folder_each(root):
    lock.PATIENCE_SECONDS = 0
    run = root / f"rank{os.environ['PADDLE_TRAINER_ID']}"
    with pytest.raises(ConfigError) as refusal:
        train(tiny_config(run, Engine__max_steps=2))
    return str(refusal.value)


def test_ranks_with_folders_of_their_own_all_stop_and_name_the_path(tmp_path):
    train(tiny_config(tmp_path / "rank0", Engine__max_steps=1))
    assert all(f"{tmp_path}/rank1" in message for message in run_ranks(train_with_a_folder_each, 2, tmp_path))
    assert open_checkpoint(tmp_path / "rank0").step == 1


class SignalLastRank(Callback):
    def __init__(self, task, step, number):
        self.moment, self.number = (task, step), number

    def on_step_end(self, engine, step):
        self.on_batch_end(engine, "update")

    def on_batch_end(self, engine, task):
        if (task, engine.progress.step) == self.moment and topology.current().world.rank == 1:
            os.kill(os.getpid(), self.number)


def signal_and_resume(root):
    def config(name):
        settings = {"Global.global_batch_size": 4, "Engine.max_steps": 5, "Engine.eval_freq": 2}
        return eventful_config(root / name, Distributed=TWO_RANKS["stage 2"], **settings)

    train(config("unbroken"))
    stops = []
    for moment in [("update", 1, signal.SIGTERM), ("evaluate", 2, signal.SIGINT)]:
        with pytest.raises(Stopped) as stopped:
            train(config("stopped"), [SignalLastRank(*moment)])
        stops.append((stopped.value.code, open_checkpoint(root / "stopped").step))
    train(config("stopped"))
    return stops


def test_a_signal_to_one_rank_in_training_or_evaluation_saves_on_all(tmp_path):
    assert run_ranks(signal_and_resume, 2, tmp_path) == [[(143, 1), (130, 2)]] * 2
    assert_same_run(tmp_path / "stopped", tmp_path / "unbroken")
