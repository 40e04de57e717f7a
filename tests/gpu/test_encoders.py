"""BERT, ERNIE and classifying decoders against transformers, on padded batches."""

import numpy as np
import paddle
import pytest
from safetensors.numpy import load_file

from ppfleetx.models.hf.convert import convert_to_hf
from tests import standin
from tests.gpu.test_budgets import counted_updates
from tests.models.helpers import engine_for, module_for
from tests.support.encoders import NAMES, expected, folder, recipe
from tests.support.on_device import every_device, grid, on_device, run_on
from tests.support.runs import read_metrics

LAYOUTS = {
    "one": {},
    "dp2": {"dp_degree": 2},
    "stage3": {"sharding": {"sharding_degree": 2, "sharding_stage": 3}},
    "mp2": {"mp_degree": 2},
    "sp2": {"mp_degree": 2, "sequence_parallel": True},
    "pp2": {"pp_degree": 2},
}
DECODERS = ["llama_classes", "gpt2_labels"]


def step_each(output, names, layout, model, precision=None):
    """The evaluation before the step, for each model."""
    records = {}
    for name in names:
        config = recipe(output / name, name, LAYOUTS.get(layout, {"cp_degree": 2}), **model)
        config["Engine"]["mix_precision"] = precision
        engine = engine_for(config)
        records[name] = engine.evaluate()
        engine.fit()
    return records


def gradient_errors(run, name):
    """For each weight, the largest error as a share of the model's largest gradient."""
    convert_to_hf(str(run), run / "hf")
    before, after = (load_file(place / "model.safetensors") for place in (folder(name), run / "hf"))
    wanted = {key.removeprefix("gradient/"): one for key, one in expected(name).items() if key.startswith("gradient/")}
    assert wanted.keys() == after.keys()
    largest = max(np.abs(one).max() for one in wanted.values())
    return {key: np.abs(before[key] - after[key] - one).max() / largest for key, one in wanted.items()}


def assert_steps_match(output, records):
    for name, record in records.items():
        losses = [record["loss"], read_metrics(output / name)[0]["loss"]]
        np.testing.assert_allclose(losses, expected(name)["loss"][0], rtol=1e-5, err_msg=name)
        assert {key: error for key, error in gradient_errors(output / name, name).items() if error > 1e-5} == {}, name


@grid("layout", list(LAYOUTS), {"cpu": ["one"]})
def test_loss_and_gradients_match(device, tmp_path, layout):
    assert_steps_match(tmp_path, run_on(device, step_each, 1 + (layout != "one"), tmp_path, NAMES, layout, {})[0])


@every_device()
def test_a_decoder_classifies_with_its_positions_shared_out(device, tmp_path):
    assert_steps_match(tmp_path, run_on(device, step_each, 2, tmp_path, DECODERS, "cp2", {})[0])


@grid("granularity", ["full", "full_attn", "core_attn"], {"cpu": ["full"]})
@on_device
def test_recomputing_changes_nothing(device, tmp_path, granularity):
    keys = {"use_recompute": True, "recompute_granularity": granularity}
    assert_steps_match(tmp_path, step_each(tmp_path, ["ernie_pretraining"], "one", keys))


@grid("layout, dtype", [("one", "bfloat16"), ("one", "float16"), ("mp2", "bfloat16"), ("pp2", "bfloat16")], {})
def test_half_precision_stays_close(device, tmp_path, layout, dtype):
    names, precision = ["bert_masked", "bert_classes", "llama_classes"], {"enable": True, "dtype": dtype}
    precision |= {"scale_loss": 128} if dtype == "float16" else {}
    records = run_on(device, step_each, 1 + (layout != "one"), tmp_path, names, layout, {}, precision)[0]
    for name in names:
        assert records[name]["loss"] == pytest.approx(expected(name)["loss"][0], rel=2e-2)
        assert max(gradient_errors(tmp_path / name, name).values()) < 5e-2


@grid("attention", ["auto", "eager"], {"cpu": ["auto", "eager"]})
@on_device
def test_logits_match_under_any_mask(device, tmp_path, attention):
    for name in NAMES:
        module, arrays = module_for(recipe(tmp_path, name, attn_implementation=attention)), expected(name)
        logits = module(*(paddle.to_tensor(arrays[spec.name]) for spec in module.input_spec()))["logits"]
        np.testing.assert_allclose(logits.numpy(), arrays["logits"], atol=1e-5, rtol=0, err_msg=name)


@pytest.mark.exhaustive
@pytest.mark.parametrize("layout", ["dp2", "mp2"])
def test_an_update_has_one_download(tmp_path, layout):
    runs = [recipe(tmp_path / name, name, LAYOUTS[layout]) for name in NAMES]
    for run in runs:
        run["Global"]["device"], run["Engine"]["max_steps"] = standin.NAME, 4
    for rank in run_on("standin", counted_updates, 2, runs, (), timeout=300):
        assert dict(zip(NAMES, (calls["d2h"] for calls in rank), strict=True)) == dict.fromkeys(NAMES, 1)
