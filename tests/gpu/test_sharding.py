"""Stages 2 and 3 on the tiny GPT-2, against transformers' figures and against one process."""

import json

import numpy as np
import pytest

from ppfleetx.core import Callback, EagerEngine
from ppfleetx.distributed import topology
from ppfleetx.models import build_module
from ppfleetx.models.hf.loading import load_language_model
from tests.support.layouts import delayed
from tests.support.on_device import every_device, grid, run_on
from tests.support.regression import Record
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
    "plain": (2, both_stages("gpt2", "sgd")),
    "one micro-batch": (2, both_stages("gpt2", "sgd", {"Global__micro_batch_size": 4})),
    "offload": (2, both_stages("gpt2", "adamw", {"Global__micro_batch_size": 2}, sharding={"sharding_offload": True})),
    "overlap": (
        2,
        both_stages("gpt2", "adamw", {"Global__micro_batch_size": 2, "Model__use_recompute": True}, sharding=OVERLAP),
    ),
    "llama": (2, both_stages("llama", "adamw", {"Global__micro_batch_size": 4})),
    "dp2": (4, both_stages("gpt2", "adamw", {"Global__micro_batch_size": 2})),
    "mp2": (4, both_stages("gpt2", "sgd", {"Global__micro_batch_size": 4}, mp_degree=2)),
    "sequence": (4, both_stages("gpt2", "adamw", {"Global__micro_batch_size": 4}, mp_degree=2, sequence_parallel=True)),
}


@grid("name", list(CASES), {"standin-cuda": ["overlap"]})
def test_losses_and_norms_are_those_of_transformers(device, name, tmp_path):
    ranks, cases = CASES[name]
    # Only the stand-in heeds the delay. Without it, a collective that overlaps is over before anyone could miss it.
    runs = run_on(device, train_each, ranks, tmp_path, cases, timeout=270, variables=delayed(1000))[0]
    for case, run in zip(cases, runs, strict=True):
        expected = json.loads((FIXTURES / case[0] / "expected.json").read_text())[case[1]]
        for column in ("loss", "grad_norm"):
            np.testing.assert_allclose(run.column(column), expected[column], atol=1e-4, rtol=0, err_msg=str(case))


def places_of_moments(folder, stage, offload):
    """After a first run and after its resumption: whether each moment is on the host. And the losses."""
    on_host, losses = [], []
    for steps in (1, 3):
        distributed = layout(stage, sharding={"sharding_offload": offload})
        settings = {"Engine__max_steps": steps, "Global__micro_batch_size": 4, "Distributed": distributed}
        config, record = tiny_config(folder, optimizer="adamw", **settings), Record()
        engine = EagerEngine(config, build_module(config), callbacks=[record])
        engine.fit()
        slots = engine.learner.optimizer._accumulators
        on_host.append(
            {moment.place.is_cpu_place() for slot in ("moment1", "moment2") for moment in slots[slot].values()}
        )
        losses += [step.loss for step in record.steps]
    return on_host, losses


@grid("stage, offload", [(1, True), (2, True), (3, True), (2, False)], {"standin-cuda": [(2, True)]})
def test_offload_keeps_the_moments_on_the_host_across_a_resume(device, tmp_path, stage, offload):
    expected = json.loads((FIXTURES / "gpt2" / "expected.json").read_text())["adamw"]["loss"][:3]
    for on_host, losses in run_on(device, places_of_moments, 2, tmp_path, stage, offload):
        assert on_host == [{offload or device == "cpu"}] * 2
        assert losses == pytest.approx(expected, abs=1e-4)


@grid("dtype", ["bfloat16", "float16"], {})
def test_half_precision_is_that_of_data_parallelism(device, dtype, tmp_path):
    """The loss scale starts so high that the first updates overflow and are skipped."""
    precision = {"enable": True, "dtype": dtype, **({"scale_loss": 2.0**20} if dtype == "float16" else {})}
    overrides = {"Engine__mix_precision": precision, "Engine__max_steps": 2, "Global__micro_batch_size": 4}
    if device != "cpu":
        # The norm's last bit depends on the layout. Through clipping, it would tip the next step's half roundings.
        overrides["Optimizer__grad_clip"] = None
    cases = [("gpt2", "sgd", {}, overrides), *both_stages("gpt2", "sgd", overrides)]
    plain, *sharded = run_on(device, train_each, 2, tmp_path, cases, timeout=270)[0]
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
    # With a hook, padding is computed, which rounds otherwise. So these have the same hooks.
    first = train(config("broken", 2, Engine__save_load__save_steps=1), [CountWhole()])
    second = train(config("broken", 4, Engine__eval_freq=1), [CountWhole()])
    losses = []
    for stage in (2, 3):
        settings = config("broken", 4, Distributed=layout(stage))
        engine = EagerEngine(settings, build_module(settings), mode="eval")
        engine.load()
        losses.append(engine.evaluate()["loss"])
    return unbroken, first.column("loss") + second.column("loss"), second.weights, losses, (count.at_rest, count.most)


@every_device("cpu")
def test_stage_3_saves_resumes_and_evaluates_without_becoming_whole(device, tmp_path):
    unbroken, losses, weights, evaluations, (at_rest, most) = run_on(
        device, save_resume_and_evaluate, 2, tmp_path, timeout=270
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
