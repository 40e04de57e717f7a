import json

import numpy as np
import paddle
import pytest
import safetensors

from ppfleetx.cli.main import main
from ppfleetx.data.text.tokenizer import Tokenizer
from ppfleetx.models.hf.loading import load_language_model
from ppfleetx.models.hf.pretrained import Pretrained
from tests.models.helpers import LANGUAGE_MODELS, edited, folder, recipe, sample, train
from tests.support.snapshots import read_all


def stored(path):
    """Each tensor's type, shape and bytes, as the safetensors library reads them."""
    files = path.glob("*.safetensors")
    return {name: tensor for file in files for name, tensor in safetensors.deserialize(file.read_bytes())}


def convert(source, destination, *flags):
    return main(["convert", str(source), str(destination), "--to", "hf", *flags])


@pytest.mark.parametrize("fixture", [*LANGUAGE_MODELS, "mistral", "vit"])
def test_the_round_trip_through_a_run_is_bit_equal(tmp_path, fixture):
    unmoved = {"Optimizer": {"name": "SGD", "lr": {"learning_rate": 0.0}}}
    train(recipe(tmp_path / "run", fixture, steps=1, sections=unmoved))
    for name, source in (("direct", folder(fixture)), ("trained", tmp_path / "run")):
        assert convert(source, tmp_path / name) == 0
        assert stored(tmp_path / name) == stored(folder(fixture))
        assert Pretrained(tmp_path / name).spec.architecture() == Pretrained(folder(fixture)).spec.architecture()


def test_the_tokenizer_and_generation_settings_come_along(tmp_path):
    train(recipe(tmp_path / "run", "llama", steps=1))
    convert(tmp_path / "run", tmp_path / "out")
    chats = [
        tokenizer.encode(tokenizer.render_chat([{"role": "user", "content": "héllo"}], True))
        for tokenizer in map(Tokenizer.load, (tmp_path / "out", folder("llama")))
    ]
    assert chats[0] == chats[1]
    assert json.loads((tmp_path / "out/generation_config.json").read_text())["eos_token_id"] == 256


def test_trained_weights_are_rounded_only_on_request(tmp_path):
    train(recipe(tmp_path / "run", "llama3", steps=1))
    trained = read_all(Pretrained(tmp_path / "run").weights())
    for dtype, step in {"auto": 0, "bfloat16": 2**-8, "float16": 2**-11}.items():
        convert(tmp_path / "run", tmp_path / dtype, "--dtype", dtype)
        for name, array in read_all(Pretrained(tmp_path / dtype).weights()).items():
            np.testing.assert_allclose(array, trained[name], rtol=step, atol=step * 2**-14)
    assert {tensor["dtype"] for tensor in stored(tmp_path / "bfloat16").values()} == {"BF16"}


def test_nothing_is_overwritten_and_a_failure_leaves_nothing(tmp_path, capsys):
    source = edited(tmp_path, "llama", lambda tensors: tensors | {"model.norm.weight": np.full(32, 1e6, np.float32)})
    before = stored(source)
    assert convert(folder("gpt2"), source) == 2
    assert stored(source) == before
    assert convert(source, tmp_path / "out", "--dtype", "float16") == 2
    assert "model.norm.weight has values beyond" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["GPT", "Llama", "Qwen2", "Qwen3"])
def test_transformers_runs_a_model_trained_from_scratch(tmp_path, name):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_layers": 2, "num_attention_heads": 2, "initializer_range": 0.2}
    if name != "GPT":
        sizes |= {"rope_theta": 30.0, "rope_scaling": {"rope_type": "linear", "factor": 3.0}}
    train(recipe(tmp_path / "run", steps=2, pretrained=None, name=name, tokenizer=folder("gpt2"), **sizes))
    convert(tmp_path / "run", tmp_path / "out")
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    ours, tokenizer = load_language_model(tmp_path / "run")
    ids = sample("gpt2")["inputs"]
    wanted = theirs(torch.tensor(ids)).logits.detach().numpy()
    np.testing.assert_allclose(ours(paddle.to_tensor(ids)).numpy(), wanted, atol=2e-5)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").encode("a b") == tokenizer.encode("a b")


@pytest.mark.parametrize(
    "settings", [{"eos_token": "<|shut|>"}, {"chat_template": "{{ messages[-1].content }}<|shut|>"}]
)
def test_transformers_is_told_the_end_token_that_was_trained(tmp_path, settings):
    tokenizer = Tokenizer.load(folder("llama"))
    tokenizer.backend.add_special_tokens(["<|shut|>"])
    for name, content in Tokenizer(tokenizer.backend, settings).files().items():
        (tmp_path / name).write_bytes(content)
    end = tokenizer.backend.token_to_id("<|shut|>")
    train(recipe(tmp_path / "run", "llama", steps=1, tokenizer=tmp_path, vocab_size=end + 1))
    assert convert(tmp_path / "run", tmp_path / "out") == 0
    assert json.loads((tmp_path / "out/generation_config.json").read_text())["eos_token_id"] == [256, end]


def test_transformers_is_told_the_normalization_that_was_trained(tmp_path):
    image = pytest.importorskip("PIL.Image")
    model = edited(tmp_path, "vit")
    (model / "preprocessor_config.json").write_text('{"image_mean": [0.5, 0.5, 0.5], "do_resize": true}')
    (tmp_path / "images/a").mkdir(parents=True)
    image.new("RGB", sample("vit")["inputs"].shape[2:]).save(tmp_path / "images/a/1.png")
    steps = [{"NormalizeImage": {"scale": 0.01, "mean": [0.1, 0.2, 0.3], "std": 0.5}}, "ToCHWImage"]
    data = {"Train": {"dataset": {"name": "ImageFolder", "root": str(tmp_path / "images"), "transform_ops": steps}}}
    train(recipe(tmp_path / "run", "vit", steps=1, pretrained=model, sections={"Data": data}))
    assert convert(tmp_path / "run", tmp_path / "out") == 0
    saved = json.loads((tmp_path / "out/preprocessor_config.json").read_text())
    pixels = np.array([[0], [200]])
    fed = (pixels * saved["rescale_factor"] - saved["image_mean"]) / saved["image_std"]
    np.testing.assert_allclose(fed, (pixels * 0.01 - [0.1, 0.2, 0.3]) / 0.5, atol=1e-4)
    assert saved["do_resize"]
