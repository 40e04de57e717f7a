"""Checkpoints of the real engine on several ranks."""

import os
import signal

import paddle
import pytest
from paddle import nn
from paddle.distributed.fleet import meta_parallel

from ppfleetx.checkpoint import lock, open_checkpoint
from ppfleetx.config import resolve
from ppfleetx.core import BasicModule, Callback, EagerEngine
from ppfleetx.distributed import startup, topology
from ppfleetx.distributed.rng import seed_streams
from ppfleetx.errors import ConfigError, Stopped
from tests.support.ranks import run_ranks
from tests.support.resuming import TWO_RANKS, assert_same_run, eventful_config
from tests.support.runs import tiny_config, train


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
