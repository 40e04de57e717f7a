"""LoRA as PEFT has it: its targets and tokens, its files, and checkpoints that hold the adapter alone."""

import json
import shutil

import numpy as np
import paddle
import pytest
from safetensors.numpy import load_file

from ppfleetx.checkpoint import open_checkpoint
from ppfleetx.core import EagerEngine
from ppfleetx.errors import CheckpointError, UserError
from ppfleetx.models import build_module
from ppfleetx.models.hf.convert import convert_to_hf, convert_to_peft
from ppfleetx.models.hf.loading import load_language_model
from tests.support.rewards import rl_config
from tests.support.runs import FIXTURES, tiny_config, train

TOKENS = [[5, 9, 200, 31, 7, 256, 1]]
QUICK = {"Engine__max_steps": 2, "Global__micro_batch_size": 8}


def config_of(folder, model="llama", **overrides):
    return tiny_config(folder, FIXTURES / model, **QUICK | overrides)


def logits_of(source, tokens=TOKENS):
    return load_language_model(source)[0](paddle.to_tensor(tokens)).numpy()


def live_logits(config, tokens=TOKENS):
    engine = EagerEngine(config, build_module(config), mode="eval")
    engine.load()
    with engine.learner.predicting() as model:
        return model(paddle.to_tensor(tokens)).numpy()


def edited_adapter(folder, model="llama", **changes):
    shutil.copytree(FIXTURES / model / "adapter", folder)
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return str(folder)


@pytest.mark.parametrize("model", ["llama", "gpt2"])
def test_an_adapter_of_peft_gives_its_logits(tmp_path, monkeypatch, model):
    expected, adapter = np.load(FIXTURES / model / "adapter_logits.npz"), str(FIXTURES / model / "adapter")
    tokens = expected["tokens"]
    monkeypatch.chdir(FIXTURES)
    config = config_of(tmp_path / "run", model, Model__adapter=adapter)
    EagerEngine(config, build_module(config)).save()
    convert_to_hf(adapter, tmp_path / "merged")
    for found in (
        live_logits(config_of(tmp_path / "none", model, Model__adapter=adapter), tokens),
        live_logits(config_of(tmp_path / "none", model, Model__adapter=adapter, Model__merge_adapter=True), tokens),
        *(logits_of(source, tokens) for source in (adapter, tmp_path / "run", tmp_path / "merged")),
    ):
        np.testing.assert_allclose(found, expected["logits"], atol=1e-5)


def test_an_adapter_is_written_back_as_peft_wrote_it(tmp_path):
    config = config_of(tmp_path / "run", "gpt2", Model__adapter=str(FIXTURES / "gpt2/adapter"))
    EagerEngine(config, build_module(config)).save()
    convert_to_peft(str(tmp_path / "run"), tmp_path / "adapter")
    ours, theirs = (load_file(top / "adapter/adapter_model.safetensors") for top in (tmp_path, FIXTURES / "gpt2"))
    rows = next(name for name in theirs if "tokens" in name)
    np.testing.assert_equal(ours, theirs | {rows: theirs[rows][::-1]})  # Ours are in the order of their ids.


RUNS = {
    "scaled embeddings": ("gemma3", {"Model__lora": {"rank": 2, "targets": "all-linear", "trainable_tokens": [9]}}),
    "experts": ("mixtral", {"Model__lora": {"rank": 2, "targets": ["q", "v"]}}),
    "fused": ("llama", {"Model__lora": {"rank": 3, "alpha": 7}}),
    "separate": ("qwen2", {"Model__lora": {"rank": 2, "targets": ["q_proj", "v", "o", "up"], "layers": [1]}}),
    "parts of a fused layer": ("gpt2", {"Model__lora": {"rank": 2, "targets": "all-linear", "trainable_tokens": [5]}}),
    "more tokens": ("llama", {"Model__lora": {"targets": ["k"], "trainable_tokens": ["a"]}, "Model__vocab_size": 260}),
}


def trained_adapter(folder, case):
    model, overrides = RUNS[case]
    config = config_of(folder / "run", model, optimizer="adamw", **overrides)
    train(config)
    convert_to_peft(str(folder / "run"), folder / "adapter")
    expected = live_logits(config)
    assert np.abs(expected[..., :257] - logits_of(FIXTURES / model / "model")).max() > 1e-3
    return expected


@pytest.mark.parametrize("case", ["fused", "separate", "parts of a fused layer"])
def test_a_run_its_merged_weights_and_its_adapter_agree(tmp_path, case):
    expected = trained_adapter(tmp_path, case)
    for source in ("run", "adapter"):
        np.testing.assert_allclose(logits_of(tmp_path / source), expected, atol=1e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", RUNS)
def test_an_adapter_makes_the_round_trip_through_peft(tmp_path, case):
    peft, torch, transformers = map(pytest.importorskip, ("peft", "torch", "transformers"))
    expected = trained_adapter(tmp_path, case)
    base = transformers.AutoModelForCausalLM.from_pretrained(FIXTURES / RUNS[case][0] / "model")
    base.resize_token_embeddings(expected.shape[-1])
    theirs = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    logits = theirs(torch.tensor(TOKENS)).logits.detach().numpy()
    theirs.save_pretrained(tmp_path / "again")
    np.testing.assert_allclose(logits, expected, atol=1e-5)
    for source in ("run", "adapter", "again"):
        np.testing.assert_allclose(logits_of(tmp_path / source), expected, atol=1e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("model, copies", [("gpt2", ["wte"]), ("gpt2", ["lm_head"]), ("llama", ["lm_head", "norm"])])
def test_whole_layers_in_an_adapter_replace_the_models(tmp_path, model, copies):
    peft, torch, transformers = map(pytest.importorskip, ("peft", "torch", "transformers"))
    base = transformers.AutoModelForCausalLM.from_pretrained(FIXTURES / model / "model")
    theirs = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", modules_to_save=copies)).eval()
    with torch.no_grad():
        for weight in filter(lambda weight: weight.requires_grad, theirs.parameters()):
            weight.normal_(std=0.2)
        theirs.save_pretrained(tmp_path)
        np.testing.assert_allclose(logits_of(tmp_path), theirs(torch.tensor(TOKENS)).logits.numpy(), atol=1e-5)


def test_only_the_named_projections_change(tmp_path):
    train(config_of(tmp_path, Model__lora={"targets": ["k", "gate"], "layers": [2], "trainable_tokens": [163]}))
    convert_to_hf(str(tmp_path), tmp_path / "merged")
    after, before = (load_file(top / "model.safetensors") for top in (tmp_path / "merged", FIXTURES / "llama/model"))
    changed = {name: np.flatnonzero((after[name] != before[name]).any(-1)) for name in before}
    assert {name for name, rows in changed.items() if len(rows)} == {
        *("model.layers.2.self_attn.k_proj.weight", "model.layers.2.mlp.gate_proj.weight"),
        *("model.embed_tokens.weight", "lm_head.weight"),
    }
    assert changed["lm_head.weight"].tolist() == changed["model.embed_tokens.weight"].tolist() == [163]


def test_dropout_acts_on_the_corrections_input_in_training(tmp_path):
    plain, dropped = (
        train(config_of(tmp_path / str(rate), Model__lora={"targets": ["q", "down"], "dropout": rate}))
        for rate in (0.0, 0.5)
    )
    assert plain.column("loss")[0] == dropped.column("loss")[0]  # The correction starts at zero.
    assert plain.column("grad_norm")[0] != pytest.approx(dropped.column("grad_norm")[0], rel=1e-2)
    config = config_of(tmp_path / "0.5", Model__lora={"targets": ["q", "down"], "dropout": 0.5})
    np.testing.assert_allclose(live_logits(config), logits_of(tmp_path / "0.5"), atol=1e-5)


def added_tokens_config(folder, model, steps, **lora):
    rows = [{"input_ids": [1, 257], "labels": [-100, 257]}, {"input_ids": [2, 258], "labels": [-100, 258]}]
    folder.mkdir(exist_ok=True)
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    tokenizer = load_language_model(FIXTURES / "llama/model")[1]
    tokenizer.backend.add_tokens(["<warm>", "<cold>"])
    tokenizer.backend.save(str(folder / "tokenizer.json"))
    settings = {"Model__vocab_size": 259, "Model__vocab_size_divisible_unit": 8, "Model__lora": {"rank": 2, **lora}}
    settings |= {"Model__tokenizer": str(folder / "tokenizer.json"), "Engine__max_steps": steps}
    data = {"Train": {"dataset": {"name": "JsonlDataset", "path": str(folder / "rows.jsonl")}}}
    batch = {"Global__global_batch_size": 2, "Global__micro_batch_size": 2}
    return config_of(folder / "run", model, optimizer="adamw", Data=data, **settings | batch)


@pytest.mark.parametrize("model", [pytest.param("llama", marks=pytest.mark.exhaustive), "gpt2"])
def test_added_tokens_are_learnt(tmp_path, model):
    config = added_tokens_config(tmp_path, model, 12)
    train(config)
    assert open_checkpoint(tmp_path / "run").architecture["lora"]["trainable_tokens"] == [257, 258]
    logits = logits_of(tmp_path / "run", [[1], [2]])
    assert logits.argmax(-1).tolist() == [[257], [258]]
    engine = EagerEngine(config, build_module(config), mode="export")
    engine.load()
    with engine.learner.evaluating(), engine.module.exporting():
        assert not any("lora" in name for name, _ in engine.module.named_parameters())
        np.testing.assert_allclose(engine.module.model(paddle.to_tensor([[1], [2]])).numpy(), logits, atol=1e-5)


def test_a_run_that_began_with_frozen_added_tokens_resumes(tmp_path, notices):
    train(added_tokens_config(tmp_path, "llama", 1, trainable_tokens=[]))
    assert train(added_tokens_config(tmp_path, "llama", 2)).column("step") == [2]
    assert any("2 added tokens stay frozen" in notice for notice in notices)


@pytest.mark.parametrize("granularity", ["core_attn", "full_attn", "full"])
def test_frozen_layers_can_be_recomputed(tmp_path, granularity):
    lora = {"targets": ["mlp.down"], "layers": [1, 3]}
    recompute = {"Model__use_recompute": True, "Model__recompute_granularity": granularity}
    runs = [train(config_of(tmp_path / str(len(keys)), Model__lora=lora, **keys)) for keys in ({}, recompute)]
    assert runs[1].column("grad_norm") == pytest.approx(runs[0].column("grad_norm"), rel=1e-6)


@pytest.mark.exhaustive
@pytest.mark.parametrize("module", ["GRPOModule", "PPOModule"])
def test_an_adapter_is_part_of_the_model_that_reinforcement_starts_from(tmp_path, module):
    keys = {"Model__adapter": str(FIXTURES / "gpt2/adapter"), "Model__save_adapter_only": True}
    first, second = (train(rl_config(tmp_path, module, Engine__max_steps=steps, **keys)) for steps in (1, 2))
    assert first.column("kl") == pytest.approx([0], abs=1e-7) and second.column("kl")[0] > 0


# Checkpoints without the base


def adapter_only(folder, base, **overrides):
    keys = {"Model__lora": {"rank": 1, "targets": ["q", "o"]}, "Model__save_adapter_only": True}
    return config_of(folder, optimizer="adamw", Model__pretrained=str(base), **keys | overrides)


def test_a_checkpoint_of_the_adapter_alone_does_what_a_whole_one_does(tmp_path):
    base = shutil.copytree(FIXTURES / "llama/model", tmp_path / "base")
    whole = train(adapter_only(tmp_path / "whole", base, Model__save_adapter_only=False, Engine__max_steps=3))
    train(adapter_only(tmp_path / "run", base, Engine__max_steps=1))
    assert all("lora_" in name for name in open_checkpoint(tmp_path / "run").weights().shapes())
    train(adapter_only(tmp_path / "run", tmp_path / "misnamed"))  # It is found where the checkpoint says.

    moved = base.rename(tmp_path / "moved")
    with pytest.raises(CheckpointError, match=r"holds only an adapter, and needs .*base"):
        logits_of(tmp_path / "run")
    np.testing.assert_equal(train(adapter_only(tmp_path / "run", moved, Engine__max_steps=3)).weights, whole.weights)
    assert all("lora_" in name for name in open_checkpoint(tmp_path / "run").weights().shapes())
    np.testing.assert_array_equal(logits_of(tmp_path / "run"), logits_of(tmp_path / "whole"))

    with (moved / "model.safetensors").open("r+b") as file:
        file.seek(-4, 2)
        file.write(b"\x01")
    for use in (lambda: logits_of(tmp_path / "run"), lambda: train(adapter_only(tmp_path / "run", moved))):
        with pytest.raises(CheckpointError, match="other weights than the adapter was trained on"):
            use()


def test_frozen_weights_that_the_base_lacks_are_saved(tmp_path, notices):
    base = shutil.copytree(FIXTURES / "llama/model", tmp_path / "base")
    config = adapter_only(tmp_path / "run", base)
    engine = EagerEngine(config, build_module(config))
    engine.module.model.norm.weight.set_value(np.full(32, 2, "float32"))
    engine.fit()
    assert [name for name in open_checkpoint(tmp_path / "run").weights().shapes() if "lora_" not in name] == [
        "norm.weight"
    ]
    with pytest.raises(CheckpointError, match=r"differs from .* in norm\.weight"):
        convert_to_peft(str(tmp_path / "run"), tmp_path / "adapter")

    config = adapter_only(tmp_path / "orphan", base, Model__tokenizer=str(FIXTURES / "llama/model"))
    engine = EagerEngine(config, build_module(config))
    shutil.rmtree(base)
    engine.fit()
    assert "hold every weight" in notices[-1] and np.isfinite(logits_of(tmp_path / "orphan")).all()


def test_the_first_checkpoint_of_an_adapter_alone_still_opens(monkeypatch):
    monkeypatch.chdir(FIXTURES)
    expected = np.load("gpt2/adapter_logits.npz")
    np.testing.assert_allclose(logits_of("adapter_only_v1", expected["tokens"]), expected["logits"], atol=1e-5)


# Bad input


def test_experts_are_left_out_with_a_warning(tmp_path, notices):
    build_module(config_of(tmp_path, "mixtral", Model__lora={"targets": "all-linear"}))
    assert any("LoRA leaves out mlp.down and mlp.up" in notice for notice in notices)
    with pytest.raises(UserError, match="no plain layer up"):
        build_module(config_of(tmp_path, "mixtral", Model__lora={"targets": ["q", "up"]}))


@pytest.mark.parametrize(
    "changes, words",
    [
        ({"use_dora": True}, "use_dora = true is not implemented"),
        ({"rank_pattern": {"k_proj": 2}}, "rank_pattern"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"r": 4}, r"lora_A\.weight has shape \[3, \d+\], and not \[4"),
    ],
)
def test_an_adapter_that_would_compute_something_else_is_refused(tmp_path, changes, words):
    with pytest.raises(CheckpointError, match=words):
        train(config_of(tmp_path / "run", Model__adapter=edited_adapter(tmp_path / "adapter", **changes)))


@pytest.mark.parametrize(
    "model, keys, words",
    [
        ("gpt2", {"adapter": str(FIXTURES / "llama/adapter")}, "no place for .* made for this model: it names llama"),
        ("llama", {"adapter": str(FIXTURES / "llama/adapter"), "lora": {"rank": 4}}, "rank is 4, but .* has 3"),
        ("llama", {"adapter": str(FIXTURES / "llama/model")}, "has no adapter_config.json"),
        ("llama", {"pretrained": str(FIXTURES / "llama/adapter")}, "Name it as Model.adapter"),
        ("gpt2", {"lora": {"targets": ["gate"]}}, "no plain layer gate"),
        ("llama", {"lora": {"targets": ["q", "attention.qkv"]}}, "overlap"),
        ("llama", {"lora": {"layers": [4]}}, "layers are 0 to 3"),
        ("llama", {"lora": {"rank": 10**9}}, "lora.rank"),
        ("llama", {"lora": {"trainable_tokens": ["<new>"]}}, "no token"),
        ("llama", {"save_adapter_only": True}, "trains no adapter"),
    ],
)
def test_wrong_settings_are_named(tmp_path, model, keys, words):
    with pytest.raises(UserError, match=words):
        train(config_of(tmp_path, model, **{f"Model__{key}": value for key, value in keys.items()}))


def test_a_model_without_lora_has_no_adapter(tmp_path):
    with pytest.raises(CheckpointError, match="no run that trained with LoRA"):
        convert_to_peft(str(FIXTURES / "llama/model"), tmp_path)
    assert not list(tmp_path.iterdir())
