"""Mistral against transformers. Its window of 5 is shorter than most rows and than what is generated."""

import itertools
import json
import subprocess
import sys
from unittest import mock

import numpy as np
import paddle
import pytest

from ppfleetx.generation import Generator, sequences
from ppfleetx.models.hf.convert import convert_to_hf
from ppfleetx.models.hf.loading import load_language_model
from ppfleetx.models.hf.pretrained import Pretrained
from ppfleetx.serving import load_generator
from tests.models.helpers import assert_figures, edited, engine_for, expected, folder, module_for, recipe, sample, train
from tests.support.decoding import greedy, greedy_cases
from tests.support.on_device import grid, on_device, run_on

NAMES = ["mistral", "mistral_unwindowed"]
LAYOUTS = {"one": {}, "mp2": {"mp_degree": 2}, "pp2": {"pp_degree": 2}}


def train_one(output, name, layout, packing):
    config = recipe(output, name, sections={"Distributed": LAYOUTS[layout]})
    config["Data"]["Train"]["dataset"]["packing"] = packing
    return train(config)


@grid(
    "name, layout, packing",
    [*itertools.product(NAMES, LAYOUTS, [False]), ("mistral", "one", True), ("mistral", "pp2", True)],
    {"cpu": [("mistral", "one", True), ("mistral", "mp2", False)]},
)
def test_six_steps_match(device, tmp_path, name, layout, packing):
    records = run_on(device, train_one, 1 if layout == "one" else 2, tmp_path, name, layout, packing)[0]
    assert_figures(records, expected(name)["sgd"])


def assert_greedy_tokens(generator, name):
    cases = greedy_cases(name)
    for chunk in (512, 4):
        with mock.patch.multiple(sequences, PROMPT_CHUNK=chunk, RESERVE=2):
            found = generator.generate([case["prompt"] for case in cases], [greedy(12)] * len(cases))
        assert [completion.token_ids for completion in found] == [case["tokens"] for case in cases]


@grid("name", NAMES, {"cpu": NAMES})
@on_device
def test_logits_and_greedy_tokens_match(device, name):
    model, _ = load_language_model(folder(name))
    logits = model(paddle.to_tensor(sample(name)["inputs"]))
    np.testing.assert_allclose(logits.numpy(), sample(name)["logits"], atol=1e-4, rtol=0)
    assert_greedy_tokens(Generator(model), name)


@pytest.mark.exhaustive
def test_an_export_has_the_window(tmp_path):
    engine_for(recipe(tmp_path, "mistral"), "export").export()
    assert_greedy_tokens(load_generator(tmp_path / "export"), "mistral")


def test_the_window_changes_the_logits_and_the_flops(tmp_path):
    ids = sample("mistral")["inputs"]
    windowed, full = (module_for(recipe(tmp_path, "mistral", sliding_window=window)) for window in (None, 0))
    gaps = np.abs(full(paddle.to_tensor(ids)).numpy() - sample("mistral")["logits"]).max(axis=(0, 2))
    assert gaps[:5].max() < 1e-4 < 1e-2 < gaps[5:].min()
    # Of 8 scored tokens, the last three see 1, 2 and 3 keys fewer: in 2 layers, 2 matmuls, 32 wide, at 6 FLOPs each.
    rows = [ids[:, :9], np.arange(9)[None]]
    assert full.count_flops(rows) - windowed.count_flops(rows) == 6 * 2 * 2 * 32 * 6


def test_a_missing_window_is_4096_and_none_is_written_as_null(tmp_path):
    path = edited(tmp_path, "mistral") / "config.json"
    path.write_text(path.read_text().replace('"sliding_window": 5,', ""))
    assert Pretrained(path.parent).spec.sliding_window == 4096
    convert_to_hf(str(folder("mistral_unwindowed")), tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text())["sliding_window"] is None


def test_its_key_is_checked_without_paddle():
    program = """
import sys
from ppfleetx.config import resolve
try:
    resolve({"Model": {"module": "CausalLMModule", "pretrained": "p", "sliding_windw": 4}})
finally:
    print("paddle" in sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert result.stdout == "False\n" and "Did you mean sliding_window?" in result.stderr
