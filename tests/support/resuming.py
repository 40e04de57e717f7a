"""Runs with everything on that a resume could get wrong, and the comparison of two of them."""

import numpy as np

from ppfleetx.checkpoint import open_checkpoint
from ppfleetx.core import Callback
from tests.support.runs import read_metrics, tiny_config
from tests.support.snapshots import read_all

FIGURES = ("step", "epoch", "loss", "grad_norm", "lr", "samples", "skipped", "loss_scale")


def eventful_config(output_dir, **overrides):
    """Dropout, a schedule, a loss scale that rises and overflows, and shuffled epochs of 5 + 3 rows."""
    scaling = {"enable": True, "dtype": "float16", "scale_loss": 2.0**19, "scale_growth_interval": 2}
    schedule = {"max_lr": 0.01, "min_lr": 0.001, "warmup_rate": 0.2, "decay_steps": 10}
    settings = {
        "Global.global_batch_size": 5,
        "Engine.max_steps": 7,
        "Engine.mix_precision": scaling,
        "Model.hidden_dropout_prob": 0.1,
        "Model.attention_probs_dropout_prob": 0.1,
        "Optimizer.lr": {"name": "CosineAnnealingWithWarmupDecay", **schedule},
    }
    return tiny_config(output_dir, optimizer="adamw", **settings | overrides)


def layout(dp=1, mp=1, pp=1, sharding=1, stage=1):
    """A config's `Distributed` section."""
    shards = {"sharding_degree": sharding, "sharding_stage": stage}
    return {"dp_degree": dp, "mp_degree": mp, "pp_degree": pp, "sharding": shards}


TWO_RANKS = {
    "dp2": layout(dp=2),
    "stage 1": layout(sharding=2),
    "stage 2": layout(sharding=2, stage=2),
    "stage 3": layout(sharding=2, stage=3),
    "mp2": layout(mp=2),
    "pp2": layout(pp=2),
}


class StopAt(Callback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, engine, step):
        if step.step == self.step:
            engine.request_stop()


def tensors(path):
    checkpoint = open_checkpoint(path)
    return read_all(checkpoint.weights()) | read_all(checkpoint.optimizer())


def assert_same_tensors(path, other):
    actual, expected = tensors(path), tensors(other)
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_array_equal(actual[name], expected[name], err_msg=name, strict=True)


def assert_same_run(path, other):
    """Bit for bit: weights, moments, loss scale, and every logged figure."""
    for kind in ("train", "eval"):
        actual, expected = (
            [[line.get(key) for key in FIGURES] for line in read_metrics(run, kind)] for run in (path, other)
        )
        assert actual == expected
    assert open_checkpoint(path).meta() == open_checkpoint(other).meta()
    assert_same_tensors(path, other)
