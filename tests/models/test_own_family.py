"""The family that docs/adding-a-model.md adds, from training to serving."""

import dataclasses
import json
import re
from pathlib import Path

import numpy as np
import paddle
import pytest
import yaml
from safetensors.numpy import load_file

from ppfleetx.cli.main import main
from ppfleetx.config import load_named, modules, resolve
from ppfleetx.core import EagerEngine
from ppfleetx.errors import CheckpointError, ConfigError, ModuleError
from ppfleetx.models import build_module, register_family
from ppfleetx.models.common.spec import language_spec
from ppfleetx.models.hf.loading import load_language_model
from ppfleetx.models.llama.model import Llama
from ppfleetx.serving import load_generator
from tests.models.helpers import assert_figures, folder, recipe, train
from tests.support import runs
from tests.support.decoding import greedy
from tests.support.rewards import rl_config

PAGE = (Path(__file__).parents[2] / "docs/adding-a-model.md").read_text()
PROMPT = [72, 101, 108, 108, 111, 9, 200]


@pytest.fixture(autouse=True)
def _forget_families():
    yield
    modules.OWN_FAMILIES.clear()


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    file = tmp_path_factory.mktemp("family") / "striped.py"
    file.write_text(re.search(r"```python\n(# striped.py.*?)```", PAGE, re.DOTALL)[1])
    return f"{file}:Striped"


def striped(output, place, **changes):
    model = yaml.safe_load(re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1])["Model"]
    model |= {"name": place, "pretrained": None, "tokenizer": folder("llama"), "initializer_range": 0.3}
    return recipe(output, **model | {"steps": 3} | changes)


@pytest.fixture(scope="module")
def run(tmp_path_factory, place):
    output = tmp_path_factory.mktemp("run")
    records = train(striped(output, place))
    modules.OWN_FAMILIES.clear()
    return output, {key: [record[key] for record in records] for key in ("loss", "grad_norm")}


def logits_in_numpy(weights, ids):
    """From the tensors under their Hugging Face names."""

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weights[f"{name}.weight"]

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T

    def rotated(x):
        turned = (x[..., :4] + 1j * x[..., 4:]) * np.exp(1j * at[:, None, None] * 1e4 ** -(np.arange(4) / 4))
        return np.concatenate([turned.real, turned.imag], -1)

    x, at = weights["model.embed_tokens.weight"][ids].astype(np.float64), np.arange(len(ids))
    for layer, window in (("model.layers.0", 4), ("model.layers.1", len(ids))):
        normed = norm(x, f"{layer}.input_layernorm")
        q, k, v = (linear(normed, f"{layer}.self_attn.{part}_proj").reshape(-1, 2, 8) for part in "qkv")
        seen = (at <= at[:, None]) & (at[:, None] - at < window)
        scores = np.exp(np.einsum("qhd,khd->hqk", rotated(q), rotated(k)) / 8**0.5) * seen
        mixed = np.einsum("hqk,khd->qhd", scores / scores.sum(-1, keepdims=True), v)
        x = x + linear(mixed.reshape(-1, 16), f"{layer}.self_attn.o_proj")
        normed = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (linear(normed, f"{layer}.mlp.{part}_proj") for part in ("gate", "up"))
        down = linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down_proj")
        x = x + norm(down, f"{layer}.post_feedforward_layernorm")
    return linear(norm(x, "model.norm"), "lm_head")


def test_it_converts_loads_generates_and_exports(run, place, tmp_path, monkeypatch):
    monkeypatch.setenv("PPFLEETX_FAMILIES", place)
    assert main(["convert", str(run[0]), str(tmp_path / "hf")]) == 0
    saved = json.loads((tmp_path / "hf/config.json").read_text())
    assert (saved["model_type"], saved["local_window"]) == ("striped", 4)
    weights, ids = load_file(tmp_path / "hf/model.safetensors"), list(PROMPT)
    for _ in range(6):
        ids.append(int(logits_in_numpy(weights, ids)[-1].argmax()))
    logits = load_language_model(tmp_path / "hf")[0](paddle.to_tensor([ids]))
    np.testing.assert_allclose(logits.numpy()[0], logits_in_numpy(weights, ids), atol=1e-4)

    config = resolve(recipe(tmp_path / "exported", pretrained=run[0]))
    EagerEngine(config, build_module(config), mode="export").export()
    for source in (run[0], tmp_path / "exported/export"):
        (completion,) = load_generator(source).generate([PROMPT], greedy(6))
        assert completion.token_ids == ids[len(PROMPT) :]
        monkeypatch.delenv("PPFLEETX_FAMILIES", raising=False)  # An export needs no code.
        modules.OWN_FAMILIES.clear()


def test_it_resumes_and_its_own_field_is_architecture(run, place, tmp_path):
    train(striped(tmp_path, place, steps=1))
    with pytest.raises(CheckpointError, match="local_window"):
        train(striped(tmp_path, place, local_window=5))
    assert_figures(train(striped(tmp_path, "Striped")), run[1])
    modules.OWN_FAMILIES.clear()
    assert build_module(recipe(tmp_path / "next", pretrained=tmp_path, name=place)).model.spec.local_window == 4


def test_a_checkpoint_imports_nothing_and_says_how_to_name_the_file(run, capsys):
    assert main(["generate", str(run[0]), "--prompt", "Hi"]) == 2
    assert "PPFLEETX_FAMILIES=path/file.py:Class" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"local_windw": 3}, "Did you mean local_window"),
        ({"local_window": "wide"}, "local_window must be an integer"),
        ({"name": "Llama"}, "Model.local_window is not a known key"),
        ({"name": "Lama"}, "Did you mean Llama"),
        ({"name": None}, "Model.local_window is no key of GPT"),
    ],
)
def test_its_keys_are_checked(place, tmp_path, keys, message):
    register_family(load_named(place, {}, ""))
    with pytest.raises(ConfigError, match=message):
        build_module(striped(tmp_path, place, **keys))


def test_a_family_whose_checkpoints_would_be_misread_is_refused():
    def family(fields=(), **members):
        members = {"name": "Mine", "model_type": "mine", "architectures": ("Mine",)} | members
        namespace = {key: value for key, value in members.items() if value}
        return dataclasses.make_dataclass(
            "Mine", fields, bases=(Llama,), namespace=namespace, frozen=True, kw_only=True
        )

    with pytest.raises(ModuleError, match="must set model_type"):
        register_family(family(model_type=None))
    with pytest.raises(ModuleError, match="model_type of Llama"):
        register_family(family(model_type="llama"))
    with pytest.raises(ModuleError, match="reads 1 back"):
        register_family(family([("gain", int, 1)]))(
            **dataclasses.asdict(language_spec({"name": "Llama", "vocab_size": 8})), gain=2
        ).check_saved_whole()


@pytest.mark.exhaustive
@pytest.mark.parametrize("layout", [{"mp_degree": 2, "sequence_parallel": True}, {"pp_degree": 2}], ids=str)
def test_every_rank_finds_it(run, place, tmp_path, layout):
    config = runs.write_config(tmp_path / "c.yaml", striped(tmp_path / "run", place, sections={"Distributed": layout}))
    result = runs.run_cli("train", "-c", config, "--nproc", 2)
    assert result.returncode == 0, result.stderr
    assert_figures(runs.read_metrics(tmp_path / "run"), run[1])


@pytest.mark.exhaustive
def test_a_reference_and_a_critic_are_of_the_same_family(place, tmp_path):
    model = {f"Model.{key}": value for key, value in striped(tmp_path, place)["Model"].items() if key != "module"}
    config = rl_config(tmp_path, "PPOModule", **model, **{"Model.critic": {"local_window": 2}})
    engine = EagerEngine(config, build_module(config))
    assert engine.module._reference.module.model.spec.local_window == 4
    assert engine.learners["critic"].module.model.spec.local_window == 2
