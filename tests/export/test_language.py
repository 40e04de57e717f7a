"""Exports of language models, from the command line to each thing that reads them."""

import json
import shutil
import subprocess
import sys

import numpy as np
import paddle
import pytest
from safetensors.numpy import load_file

from ppfleetx.cli.main import main
from ppfleetx.core import InferenceEngine, TensorRTConfig
from ppfleetx.errors import CheckpointError, ConfigError, DataError
from ppfleetx.generation import Sampling
from ppfleetx.models.hf.loading import load_language_model
from ppfleetx.serving import load_generator
from tests.support.decoding import FIXTURES, fixture_model, log_probabilities
from tests.support.exporting import export, inputs_for
from tests.support.runs import run_cli, tiny_config, tiny_settings, train, write_config

# A user's deployment: Paddle Inference and onnxruntime, with no flags set and nothing of ours imported.
DEPLOYED = """
import sys, numpy as np, onnxruntime
from paddle import inference
folder, results = sys.argv[1], {}
predictor = inference.create_predictor(inference.Config(folder + "/model.json", folder + "/model.pdiparams"))
session = onnxruntime.InferenceSession(folder + "/model.onnx")
for name, tokens in np.load(sys.argv[2]).items():
    inputs = {"tokens": tokens, "ids": np.tile(np.arange(tokens.shape[1]), (len(tokens), 1))}
    for key, array in inputs.items():
        predictor.get_input_handle(key).copy_from_cpu(array)
    predictor.run()
    results["paddle_" + name] = predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()
    results["onnx_" + name] = session.run(["logits"], inputs)[0]
np.savez(sys.argv[3], **results)
"""


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    return export(tmp_path_factory.mktemp("gpt2"), "gpt2")


@pytest.fixture(scope="module")
def engine(exported):
    return InferenceEngine(exported.parent)


@pytest.mark.timeout(300)
@pytest.mark.exhaustive
def test_a_model_trained_in_mp2_pp2_predicts_the_same_in_a_new_process(tmp_path):
    pytest.importorskip("paddle2onnx")
    settings = tiny_settings(
        tmp_path / "run", FIXTURES / "llama", Engine__max_steps=2, Distributed={"mp_degree": 2, "pp_degree": 2}
    )
    config = write_config(tmp_path / "config.yaml", settings)
    trained = run_cli("train", "-c", config, "--nproc", 4, timeout=240)
    assert trained.returncode == 0, trained.stderr
    assert main(["export", "-c", config, "-o", "Export.onnx=true"]) == 0

    random = np.random.default_rng(0)
    batches = {str(shape): random.integers(0, 257, shape) for shape in [(1, 1), (5, 17), (4, 64)]}
    np.savez(tmp_path / "in.npz", **batches)
    paths = [tmp_path / "run/export", tmp_path / "in.npz", tmp_path / "out.npz"]
    subprocess.run([sys.executable, "-c", DEPLOYED, *paths], check=True, timeout=120)

    model, results = load_language_model(tmp_path / "run")[0], np.load(tmp_path / "out.npz")
    for name, tokens in batches.items():
        expected = model(paddle.to_tensor(tokens)).numpy()
        assert expected.shape == (*tokens.shape, 257)  # not the 258 that two ranks need
        assert np.abs(expected - fixture_model("llama")[0](paddle.to_tensor(tokens)).numpy()).max() > 0.01
        for runtime in ("paddle", "onnx"):
            np.testing.assert_allclose(results[f"{runtime}_{name}"], expected, rtol=0, atol=1e-4)
    completion = load_generator(tmp_path / "run/export").generate(["Hi"], Sampling(max_new_tokens=9, temperature=0))[0]
    ids = completion.prompt_ids + completion.token_ids
    assert log_probabilities(model, ids[:-1])[1:].argmax(-1).tolist() == completion.token_ids


def test_gpt_converts_to_onnx_with_its_tanh_gelu(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("paddle2onnx")
    session = onnxruntime.InferenceSession(export(tmp_path, "gpt2_square", Export__onnx=True) / "model.onnx")
    expected = load_file(FIXTURES / "gpt2_square/logits.safetensors")
    logits = session.run(None, dict(zip(["tokens", "ids"], inputs_for(expected["inputs"]), strict=True)))[0]
    np.testing.assert_allclose(logits, expected["logits"], rtol=0, atol=1e-4)


def test_the_weights_are_stored_once_and_the_tokenizer_comes_along(exported, capsys):
    assert [path.name for path in exported.glob("*.pdiparams")] == ["model.pdiparams"]
    printed = []
    for model in (exported, exported.parent, FIXTURES / "gpt2/model"):
        assert main(["generate", str(model), "--chat", "--prompt", "Hi", "--max-new-tokens", "8", "--seed", "1"]) == 0
        printed.append(capsys.readouterr().out)
    assert printed[0] == printed[1] == printed[2] != "\n"


def test_inputs_go_by_order_or_name_and_outputs_are_the_callers_own(engine):
    assert (engine.input_names(), engine.output_names()) == (["tokens", "ids"], ["logits"])
    first = engine.predict([[[1, 2]], [[0, 1]]])["logits"]
    kept = first.copy()
    engine.predict([[[3, 4]], [[0, 1]]])
    by_name = engine.predict({"ids": np.array([[0, 1]], np.int32), "tokens": paddle.to_tensor([[1, 2]])})["logits"]
    assert np.array_equal(first, kept) and np.array_equal(by_name, kept)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([[[1]]], "inputs are .'tokens', 'ids'."),
        ({"tokens": [[1]], "id": [[0]]}, "inputs are"),
        ([[1], [0]], r"shape \[any, any\]"),
        ([[[]], [[]]], "shape"),
        ([[[1], [1, 2]], [[0]]], "differ in length"),
        ([[[1.0]], [[0]]], "must be int64"),
        ([np.array([[2**63]], np.uint64), [[0]]], "does not fit int64"),
        ([[[257]], [[0]]], "tokens holds 257"),
        ([[[1]], [[64]]], "ids holds 64"),
        ([[[1, 2, 3]], [[0, 1]]], "shape"),
        ([[[1, 2, 3]], [[0]]], "shape"),
    ],
)
def test_bad_inputs_are_refused(engine, data, message):
    with pytest.raises(DataError, match=message):
        engine.predict(data)


def test_settings_that_cannot_be_honoured_are_refused(exported):
    with pytest.raises(ConfigError, match="mp_degree is 2"):
        InferenceEngine(exported, mp_degree=2)
    with pytest.raises(ConfigError, match="TensorRT"):
        InferenceEngine(exported, tensorrt_config=TensorRTConfig())
    with pytest.raises(ConfigError, match="float32"):
        load_generator(exported, dtype="bfloat16")


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("model.pdiparams", lambda content: content[:-9], "model.pdiparams has .* bytes"),
        ("model.pdiparams", lambda content: content[:-1] + bytes([content[-1] ^ 1]), "model.pdiparams has changed"),
        ("decode.json", lambda content: content[::-1], "decode.json has changed"),
        ("export.json", lambda content: content[:50], "damaged"),
        ("export.json", lambda content: json.dumps(json.loads(content) | {"format_version": 2}).encode(), "Upgrade"),
        ("export.json", lambda content: content.replace(b'"model.json"', b'"../copy/model.json"'), "damaged"),
        ("model.json", None, "model.json is missing"),
        ("tokenizer_config.json", None, "tokenizer_config.json is missing"),
        ("export.json", None, "holds no export"),
    ],
)
def test_a_damaged_or_newer_export_is_named(exported, tmp_path, file, change, message):
    path = shutil.copytree(exported, tmp_path / "copy") / file
    if change is None:
        path.unlink()
    else:
        path.write_bytes(change(path.read_bytes()))
    with pytest.raises(CheckpointError, match=message):
        InferenceEngine(path.parent)


def test_the_inference_command_runs_the_test_data(exported, tmp_path, capsys):
    config = str(exported.parents[1] / "config.yaml")
    assert main(["inference", "-c", config, "--save", str(tmp_path / "out")]) == 0
    assert capsys.readouterr().out.count("[inference]") == 8
    rows = [json.loads(line)["input_ids"] for line in (FIXTURES / "gpt2/rows.jsonl").read_text().splitlines()]
    for row, path in zip(rows, sorted((tmp_path / "out").iterdir()), strict=True):
        expected = fixture_model("gpt2")[0](paddle.to_tensor([row])).numpy()
        np.testing.assert_allclose(np.load(path)["logits"], expected, rtol=0, atol=1e-4)
    assert main(["inference", "-c", config, "--save", str(tmp_path / "out")]) == 2


class Packed(paddle.io.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return np.array([5, 6, 7, 8]), np.array([0, 1, 0, 1])


def test_the_inference_command_refuses_packed_rows(exported, tmp_path, capsys):
    data = {"Test": {"dataset": {"name": f"{__file__}:Packed"}}}
    config = write_config(tmp_path / "config.yaml", tiny_settings(exported.parent, Data=data))
    assert main(["inference", "-c", config]) == 2
    assert "packed rows would see each other" in capsys.readouterr().err


def test_an_export_without_weights_is_an_error(tmp_path, capsys):
    model = {"module": "GPTModule", "vocab_size": 16, "hidden_size": 8, "num_layers": 1, "num_attention_heads": 2}
    config = write_config(tmp_path / "config.yaml", tiny_settings(tmp_path / "run", Model=model))
    assert main(["export", "-c", config]) == 2
    assert "no weights" in capsys.readouterr().err
    assert not (tmp_path / "run/export").exists()


def test_under_a_launcher_only_the_first_rank_exports(tmp_path, monkeypatch):
    settings = tiny_settings(tmp_path / "run", FIXTURES / "gpt2_square", Distributed={"mp_degree": 2})
    config = write_config(tmp_path / "config.yaml", settings)
    for rank in (1, 0):
        monkeypatch.setenv("PADDLE_TRAINERS_NUM", "2")
        monkeypatch.setenv("PADDLE_TRAINER_ID", str(rank))
        assert main(["export", "-c", config]) == 0
        assert (tmp_path / "run/export/model.json").exists() == (rank == 0)


def test_a_run_folder_means_its_checkpoint_and_not_an_older_export(exported, tmp_path):
    shutil.copytree(exported, tmp_path / "export")
    train(tiny_config(tmp_path, Engine__max_steps=1))
    scoring = Sampling(max_new_tokens=0, prompt_logprobs=0)
    for folder, model in (
        (tmp_path, load_language_model(tmp_path)[0]),
        (tmp_path / "export", fixture_model("gpt2")[0]),
    ):
        (score,) = load_generator(folder).generate([[1, 2]], scoring)[0].prompt_logprobs
        assert score.logprob == pytest.approx(log_probabilities(model, [1])[0, 2], abs=1e-4)
