"""Every release must load the committed checkpoint. If this fails, fix the code and leave the fixture."""

import json
import shutil
import zlib

import numpy as np
import paddle
import pytest
import safetensors.numpy

from ppfleetx.checkpoint import open_checkpoint
from ppfleetx.models.hf.convert import convert_to_pdparams
from ppfleetx.models.hf.loading import load_language_model
from tests.fixtures import make_features, make_runs
from tests.fixtures.make_checkpoint import SCHEDULE
from tests.support.resuming import tensors
from tests.support.runs import FIXTURES, read_metrics, tiny_config, train

FIXTURE = FIXTURES / "checkpoint_v1"
CHECKPOINT = FIXTURE / "epoch_2_step_3"


def test_training_goes_on_to_the_figures_of_transformers(tmp_path, notices):
    settings = {
        "Model.pretrained": str(CHECKPOINT),
        "Engine.save_load.ckpt_dir": str(CHECKPOINT),
        "Engine.max_steps": 7,
        "Optimizer.lr": SCHEDULE,
    }
    run = train(tiny_config(tmp_path, FIXTURE, "adamw", **settings))
    assert not [notice for notice in notices if "callback" in notice], "their class names are part of the format"
    assert run.column("samples") == [32, 40, 48, 56]
    assert run.column("lr") == pytest.approx([0.01, 0.01, 0.01, 0.005])
    for figure, expected in json.loads((FIXTURE / "expected.json").read_text())["adamw"].items():
        assert run.column(figure)[:3] == pytest.approx(expected[3:], rel=1e-4)


@pytest.mark.parametrize("name", make_runs.RUNS)
def test_a_run_of_the_first_release_goes_on_as_it_did_there(name):
    found, expected = make_runs.continued(name), json.loads((make_runs.TARGET / "expected.json").read_text())[name]
    assert found["step"] == [3, 4, 5]
    for figure in ("loss", "grad_norm"):
        # PPO's loss is near 0, as a mean of advantages of about 1.
        assert found[figure] == pytest.approx(expected[figure], rel=1e-5, abs=1e-6)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in ("muon", "optimizers", "dpo", "mixtral") else pytest.mark.exhaustive)
        for name in make_features.RUNS
    ],
)
def test_a_frozen_run_of_each_later_feature_goes_on_as_the_unbroken_one_did(tmp_path, monkeypatch, notices, name):
    monkeypatch.chdir(FIXTURES)
    run = shutil.copytree(make_features.TARGET / name, tmp_path / "run")
    found = make_features.figures(name, run, make_features.LAST_STEP)
    assert read_metrics(run)[0]["step"] == make_features.SAVED_STEP + 1
    for figure, expected in json.loads((make_features.TARGET / "expected.json").read_text())[name].items():
        assert found[figure] == pytest.approx(expected, rel=1e-4, abs=1e-6)
    assert not [notice for notice in notices if "callback" in notice or "reference" in notice or "ahead" in notice]


def test_a_frozen_runs_tied_weight_is_converted_under_both_names(tmp_path):
    convert_to_pdparams(str(make_features.TARGET / "muon"), tmp_path / "model.pdparams")
    weights = paddle.load(str(tmp_path / "model.pdparams"), return_numpy=True)
    np.testing.assert_array_equal(weights["head.weight"], weights["embeddings.tokens.weight"])


def test_it_holds_a_tokenizer_and_the_users_state():
    model, tokenizer = load_language_model(CHECKPOINT)
    assert model.spec.vocab_size == 257 and tokenizer.decode(tokenizer.encode("héllo")) == "héllo"
    state = open_checkpoint(CHECKPOINT).state()["user"]
    assert state["plain"] == [None, True, 1, 0.5, "é"]
    assert state["typed"] == {1: (float("inf"), b"\0\xff", {2})}
    np.testing.assert_array_equal(state["array"], np.arange(3, dtype="u2"), strict=True)
    assert state["scalar"] == 0.25 and state["scalar"].dtype == np.float32
    for key, dtype in [("tensor", paddle.float32), ("bfloat16", paddle.bfloat16)]:
        assert state[key].dtype == dtype and state[key].astype("float32").item() == 1.5


def test_the_documented_format_is_enough_to_read_it():
    manifest = json.loads((CHECKPOINT / "manifest.json").read_text())
    assert manifest.pop("checksum") == zlib.crc32(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode())
    block = manifest["block_bytes"]
    for name, record in manifest["files"].items():
        content = (CHECKPOINT / name).read_bytes()
        assert record["crc32"] == [zlib.crc32(content[at : at + block]) for at in range(0, record["size"], block)]

    ours, learner = tensors(CHECKPOINT), manifest["learners"]["main"]
    files = {path.name: safetensors.numpy.load_file(path) for path in CHECKPOINT.glob("main.*")}
    for name, tensor in (learner["weights"] | learner["optimizer"]).items():
        array = np.full(tensor["shape"], np.nan)
        for piece in tensor["slices"]:
            key = name if piece["shape"] == tensor["shape"] else f"{name}@{','.join(map(str, piece['offset']))}"
            place = tuple(slice(at, at + length) for at, length in zip(piece["offset"], piece["shape"], strict=True))
            array[place] = files[piece["file"]][key]
        np.testing.assert_array_equal(array, ours.pop(name))
    assert not ours
