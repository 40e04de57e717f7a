"""Stages 2 and 3 on the tiny GPT-2, against transformers' figures and against one process."""

import json

import numpy as np
import pytest

from ppfleetx.core import Callback, EagerEngine
from ppfleetx.distributed import topology
from ppfleetx.models import build_module
from ppfleetx.models.loading import load_language_model
from tests.support.ranks import run_ranks
from tests.support.runs import FIXTURES, tiny_config, train

OVERLAP = {"reduce_overlap": True, "broadcast_overlap": True}


def layout(stage, degree=2, sharding=None, **others):
    return {"sharding": {"sharding_degree": degree, "sharding_stage": stage, **(sharding or {})}, **others}


def train_each(folder, cases):
    runs = []
    for number, (model, optimizer, distributed, overrides) in enumerate(cases):
        run = train(
            tiny_config(folder / str(number), FIXTURES / model, optimizer, Distributed=distributed, **overrides)
        )
        runs.append(run if topology.current().world.rank == 0 else None)
    return runs


def both_stages(model, optimizer, overrides=None, **options):
    return [(model, optimizer, layout(stage, **options), overrides or {}) for stage in (2, 3)]


# The clipping threshold binds at every step of the SGD figures, and four micro-batches make each update.
CASES = {
    2: [
        *both_stages("gpt2", "sgd"),
        *both_stages("gpt2", "sgd", {"Global__micro_batch_size": 4}),
        *both_stages("gpt2", "adamw", {"Global__micro_batch_size": 2}, sharding={"sharding_offload": True}),
        *both_stages("gpt2", "adamw", {"Global__micro_batch_size": 2, "Model__use_recompute": True}, sharding=OVERLAP),
        *both_stages("llama", "adamw", {"Global__micro_batch_size": 4}),
    ],
    4: [
        *both_stages("gpt2", "adamw", {"Global__micro_batch_size": 2}),
        *both_stages("gpt2", "sgd", {"Global__micro_batch_size": 4}, mp_degree=2),
        *both_stages("gpt2", "adamw", {"Global__micro_batch_size": 4}, mp_degree=2, sequence_parallel=True),
    ],
}


@pytest.mark.parametrize("ranks", CASES)
def test_losses_and_norms_are_those_of_transformers(ranks, tmp_path):
    for case, run in zip(
        CASES[ranks], run_ranks(train_each, ranks, tmp_path, CASES[ranks], timeout=270)[0], strict=True
    ):
        expected = json.loads((FIXTURES / case[0] / "expected.json").read_text())[case[1]]
        for column in ("loss", "grad_norm"):
            np.testing.assert_allclose(run.column(column), expected[column], atol=1e-4, rtol=0, err_msg=str(case))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_is_that_of_data_parallelism(dtype, tmp_path):
    """The loss scale starts so high that the first updates overflow and are skipped."""
    precision = {"enable": True, "dtype": dtype, **({"scale_loss": 2.0**20} if dtype == "float16" else {})}
    overrides = {"Engine__mix_precision": precision, "Engine__max_steps": 2, "Global__micro_batch_size": 4}
    cases = [("gpt2", "sgd", {}, overrides), *both_stages("gpt2", "sgd", overrides)]
    plain, *sharded = run_ranks(train_each, 2, tmp_path, cases, timeout=270)[0]
    assert (plain.column("samples")[-1] > 16) == (dtype == "float16")
    for run in sharded:
        assert run.column("samples") == plain.column("samples")
        for name, weight in plain.weights.items():
            np.testing.assert_allclose(run.weights[name], weight, atol=1e-5, err_msg=name)


class CountWhole(Callback):
    """The largest share of the matrices that is whole at once, looked at in each block's forward and backward."""

    most = 0.0

    def on_start(self, engine, task):
        self.matrices = [weight for weight in engine.module.parameters() if len(weight.shape) == 2]
        self.look()
        self.at_rest = self.most
        for block in engine.module.model.layers:
            block.mlp.register_forward_post_hook(self.look_now_and_later)

    def look_now_and_later(self, layer, inputs, output):
        self.look()
        if not output.stop_gradient:
            output.register_hook(lambda _: self.look())

    def look(self):
        whole = [weight for weight in self.matrices if weight._is_initialized() or weight._grad_ivar() is not None]
        self.most = max(self.most, sum(weight.size for weight in whole) / sum(weight.size for weight in self.matrices))


def save_resume_and_evaluate(folder):
    def config(name, steps, **overrides):
        settings = {"Engine__max_steps": steps, "Global__micro_batch_size": 4, "Distributed": layout(3), **overrides}
        return tiny_config(folder / name, optimizer="adamw", **settings)

    count = CountWhole()
    unbroken = train(config("unbroken", 4), [count])
    first = train(config("broken", 2, Engine__save_load__save_steps=1))
    second = train(config("broken", 4, Engine__eval_freq=1))
    losses = []
    for stage in (2, 3):
        settings = config("broken", 4, Distributed=layout(stage))
        engine = EagerEngine(settings, build_module(settings), mode="eval")
        engine.load()
        losses.append(engine.evaluate()["loss"])
    return unbroken, first.column("loss") + second.column("loss"), second.weights, losses, (count.at_rest, count.most)


def test_stage_3_saves_resumes_and_evaluates_without_becoming_whole(tmp_path):
    unbroken, losses, weights, evaluations, (at_rest, most) = run_ranks(
        save_resume_and_evaluate, 2, tmp_path, timeout=270
    )[0]
    assert losses == unbroken.column("loss")
    loaded = load_language_model(tmp_path / "broken")[0].state_dict()
    for name, weight in unbroken.weights.items():
        np.testing.assert_array_equal(weights[name], weight, err_msg=name)
        np.testing.assert_array_equal(loaded[name], weight, err_msg=name)
    fifth_loss = json.loads((FIXTURES / "gpt2" / "expected.json").read_text())["adamw"]["loss"][4]
    assert evaluations == pytest.approx([fifth_loss] * 2, abs=1e-4)
    assert at_rest == 0
    assert 0 < most < 0.25
