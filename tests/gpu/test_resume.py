"""Stopping and continuing: in the same layout, in another, and on another device."""

import json

import numpy as np
import paddle
import pytest

from ppfleetx.core import Callback, EagerEngine
from ppfleetx.distributed import topology
from ppfleetx.models import build_module
from ppfleetx.models.hf.loading import load_language_model
from tests.support.on_device import every_device, grid, run_on
from tests.support.resuming import TWO_RANKS, assert_same_run, assert_same_tensors, eventful_config, layout, tensors
from tests.support.runs import FIXTURES, read_metrics, tiny_config, train


def ranks_of(degrees):
    return degrees["dp_degree"] * degrees["mp_degree"] * degrees["pp_degree"] * degrees["sharding"]["sharding_degree"]


def train_reference(run, degrees, steps):
    train(tiny_config(run, optimizer="adamw", Distributed=degrees, Engine__max_steps=steps))


@grid("first, visits_cpu", [("dp2+mp2+pp2", False), ("stage 1", True)], {"standin-cuda": [("stage 1", True)]})
def test_a_run_that_changes_its_layout_at_every_step_gives_the_figures_of_transformers(
    device, tmp_path, first, visits_cpu
):
    """With `visits_cpu`, every second step is taken on the CPU."""
    journey = [TWO_RANKS.get(first, layout(dp=2, mp=2, pp=2)), TWO_RANKS["stage 3"], layout()]
    journey += [TWO_RANKS[name] for name in ("mp2", "stage 2", "pp2")]
    for step, degrees in enumerate(journey, 1):
        place = "cpu" if visits_cpu and step % 2 else device
        run_on(place, train_reference, ranks_of(degrees), tmp_path, degrees, step, timeout=240)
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


@grid("name", ["one", *TWO_RANKS], {"cpu": ["stage 1"], "standin-cuda": ["stage 1"]})
def test_stopping_and_saving_change_no_bit_in_the_same_layout(device, tmp_path, name):
    degrees = TWO_RANKS.get(name, layout())
    weights = run_on(device, stop_and_resume, ranks_of(degrees), tmp_path, degrees)[0]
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


@every_device()
def test_stage_2_continues_on_one_rank_on_four_and_with_tensor_parallelism(device, tmp_path):
    unbroken_ids = train_half_epochs(tmp_path / "unbroken", layout(), 5)
    losses = [line["loss"] for line in read_metrics(tmp_path / "unbroken")]
    origin = tmp_path / "origin"
    run_on(device, train_half_epochs, 2, origin, TWO_RANKS["stage 2"], 3)
    for index, degrees in enumerate([layout(), layout(sharding=4, stage=3), layout(mp=2)]):
        run = tmp_path / str(index)
        ids = run_on(device, train_half_epochs, ranks_of(degrees), run, degrees, 5, str(origin))[0]
        assert_same_tensors(run / "loaded", origin)
        assert ids == {step: unbroken_ids[step] for step in (4, 5)}
        assert [line["loss"] for line in read_metrics(run)] == pytest.approx(losses[3:], rel=1e-4)
