import math
import shutil

import numpy as np
import paddle
import pytest

from ppfleetx import ops
from ppfleetx.checkpoint.files import CheckedFile
from ppfleetx.config import resolve
from ppfleetx.core import EagerEngine
from ppfleetx.data import build_dataloader
from ppfleetx.data.text.tokenizer import Tokenizer
from ppfleetx.distributed.topology import Axis
from ppfleetx.errors import ConfigError, DataError, ModuleError
from ppfleetx.models import CausalLMModule, build_module
from ppfleetx.models.hf.loading import load_language_model
from tests.models.helpers import (
    ADAMW,
    LANGUAGE_MODELS,
    assert_figures,
    edited,
    engine_for,
    expected,
    folder,
    module_for,
    recipe,
    sample,
    train,
)

SCRATCH = {"pretrained": None, "vocab_size": 257, "hidden_size": 16, "num_layers": 2, "num_attention_heads": 2}
DROPOUT = {"hidden_dropout_prob": 0.2, "attention_probs_dropout_prob": 0.2}


def batch_of(*rows):
    ids = np.array(rows)
    positions = np.broadcast_to(np.arange(ids.shape[1] - 1), ids[:, 1:].shape)
    return [ids[:, :-1].copy(), positions.copy(), ids[:, 1:].copy(), np.ones(positions.shape, np.float32)]


@pytest.fixture(scope="module")
def gpt(tmp_path_factory):
    return module_for(recipe(tmp_path_factory.mktemp("gpt")))


@pytest.mark.parametrize("fixture", LANGUAGE_MODELS)
def test_training_matches_transformers(tmp_path, fixture):
    assert_figures(train(recipe(tmp_path, fixture)), expected(fixture)["sgd"])


@pytest.mark.parametrize("fixture", ["gpt2", "llama", "qwen3"])
def test_packed_rows_train_like_separate_ones(tmp_path, fixture):
    config = recipe(tmp_path, fixture, micro=8, loss_chunk_size=50)
    config["Data"]["Train"]["dataset"]["packing"] = True
    config["Optimizer"] |= ADAMW
    assert_figures(train(config), expected(fixture)["adamw"])


@pytest.mark.parametrize(("granularity", "repeated"), [("full", "mlp"), ("full_attn", "out"), ("core_attn", "q_norm")])
def test_recompute_repeats_only_its_part_and_changes_no_gradient(tmp_path, granularity, repeated):
    def run(**keys):
        module = module_for(recipe(tmp_path, "qwen3", **DROPOUT, **keys))
        module.train()
        calls = []
        for name, layer in module.model.layers.named_sublayers():
            if name.endswith((".mlp", ".out", ".q_norm")):
                layer.register_forward_pre_hook(lambda *_, name=name: calls.append(name))
        paddle.seed(1)
        with ops.autocast("float32"):
            loss = module.training_step(batch_of(range(9), range(20, 29)))
        calls.clear()
        loss.sum.backward()
        return calls, [weight.grad.numpy() for weight in module.parameters()]

    calls, gradients = run(use_recompute=True, recompute_granularity=granularity, no_recompute_layers=[0])
    assert {name[0] for name in calls} == {"1"}
    assert calls[-1].endswith(repeated)
    for found, wanted in zip(gradients, run()[1], strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", ["GPT", "Llama", "Qwen2", "Qwen3"])
def test_a_new_model_learns_and_its_checkpoint_describes_it(tmp_path, name):
    config = recipe(tmp_path, steps=3, name=name, **SCRATCH | {"vocab_size": None}, tokenizer=folder("gpt2"))
    losses = [record["loss"] for record in train(config)]
    assert losses[0] == pytest.approx(math.log(257), abs=0.05)
    assert losses[-1] < losses[0]
    model, tokenizer = load_language_model(tmp_path)
    assert model.spec.architecture() == build_module(config).model.spec.architecture()
    assert (model.spec.name, model.spec.eos_ids, tokenizer.vocab_size) == (name, (256,), 257)


def test_a_module_of_any_size_is_built_without_memory(tmp_path):
    sizes = {"hidden_size": 12288, "num_layers": 3, "num_attention_heads": 96, "vocab_size": 50257}
    module = build_module(recipe(tmp_path, **SCRATCH | sizes, vocab_size_divisible_unit=128))
    assert module.model.head.weight.shape == [50304, 12288]
    assert not any(weight._is_initialized() for weight in module.parameters())


def test_a_module_built_directly_gets_its_pretrained_weights(tmp_path):
    config = resolve(recipe(tmp_path))
    module = CausalLMModule(config)
    EagerEngine(config, module, mode="eval")
    logits = module(paddle.to_tensor(sample("gpt2")["inputs"]))
    np.testing.assert_allclose(logits.numpy(), sample("gpt2")["logits"], atol=1e-4)


@pytest.mark.parametrize("lost", [".", "model.safetensors"])
def test_a_run_outlives_its_pretrained_model(tmp_path, notices, lost):
    source = edited(tmp_path, "gpt2")
    (tmp_path / "rows.jsonl").write_text('{"text": "a row that needs the tokenizer"}\n' * 8)

    def config(name, steps):
        config = recipe(tmp_path / name, steps=steps, pretrained=source, **DROPOUT)
        config["Data"]["Train"]["dataset"]["path"] = str(tmp_path / "rows.jsonl")
        return config

    unbroken = train(config("unbroken", 4))
    train(config("broken", 2))
    shutil.rmtree(source) if lost == "." else (source / lost).unlink()
    assert [record["loss"] for record in train(config("broken", 4))] == [record["loss"] for record in unbroken]
    assert any("Model.pretrained" in notice for notice in notices) == (lost == ".")


def test_a_run_outlives_the_tokenizer_that_gave_its_vocabulary(tmp_path):
    source = edited(tmp_path, "gpt2")
    (tmp_path / "rows.jsonl").write_text('{"text": "a row that needs the tokenizer"}\n' * 8)
    config = recipe(tmp_path / "run", steps=1, **SCRATCH | {"vocab_size": None}, tokenizer=source)
    config["Data"]["Train"]["dataset"]["path"] = str(tmp_path / "rows.jsonl")
    train(config)
    shutil.rmtree(source)
    config["Engine"]["max_steps"] = 2
    assert [record["step"] for record in train(config)] == [1, 2]


def test_the_vocabulary_follows_the_datas_tokenizer(tmp_path):
    config = recipe(tmp_path, **SCRATCH | {"vocab_size": None})
    config["Data"]["Train"]["dataset"]["tokenizer"] = str(folder("gpt2"))
    assert build_module(config).model.spec.vocab_size == 257


def test_a_checkpoint_is_enough_to_describe_the_model(tmp_path, monkeypatch):
    third = train(recipe(tmp_path / "a", "llama3", steps=3, save_load={"save_steps": 2}))[-1]["loss"]
    saved = next((tmp_path / "a").glob("epoch_*_step_2"))
    for config in (
        recipe(tmp_path / "b", "llama3", pretrained=saved),
        recipe(tmp_path / "c", "llama3", pretrained=None, save_load={"ckpt_dir": str(saved)}),
    ):
        result = engine_for(config, "eval").evaluate(valid_data_loader=build_dataloader(resolve(config).Data, "Train"))
        assert result["loss"] == pytest.approx(third, rel=1e-5)
        assert result["perplexity"] == pytest.approx(math.exp(third), rel=1e-4)

    read = []  # Every rank builds the module, so that must read no weights.
    monkeypatch.setattr(CheckedFile, "check", lambda file, *_: read.append(file.path.name))
    assert build_module(recipe(tmp_path / "a", "llama3", pretrained=None)).model.spec.rope_scaling
    assert read and not any(".weights." in name for name in read)

    module = build_module(recipe(tmp_path / "d", "llama3", pretrained=tmp_path / "a"))
    monkeypatch.setattr(Axis, "gather", lambda _, newest: [newest, saved.name])  # A rank that looked earlier.
    with pytest.raises(ConfigError, match=r"different checkpoints.*step_2.*step_3"):
        module.pretrained_weights()


class DoubledLoss(CausalLMModule):
    def get_loss_fn(self):
        def doubled(logits, labels, mask):
            losses = paddle.nn.functional.cross_entropy(logits, labels, reduction="none").reshape(mask.shape)
            return 2 * (losses * mask).sum() / mask.sum()

        return doubled


def test_a_subclass_may_bring_its_own_loss(tmp_path):
    (record,) = train(recipe(tmp_path, steps=1, micro=1, module=f"{__file__}:DoubledLoss"))
    assert_figures([record], {key: [2 * values[0]] for key, values in expected("gpt2")["sgd"].items()})


class Penalized(CausalLMModule):
    def loss_from_output(self, output, batch):
        loss = super().loss_from_output(output, batch)
        return type(loss)(2 * loss.sum, loss.weight, loss.metrics)


@pytest.mark.parametrize("module", ["DoubledLoss", "Penalized"])
def test_perplexity_does_not_follow_a_loss_of_ones_own(tmp_path, module):
    config = recipe(tmp_path, module=f"{__file__}:{module}")
    result = engine_for(config, "eval").evaluate(valid_data_loader=build_dataloader(resolve(config).Data, "Train"))
    plain = expected("gpt2")["sgd"]["loss"][0]
    assert (result["loss"], math.log(result["perplexity"])) == pytest.approx((2 * plain, plain), rel=1e-5)


def test_predictions_are_each_rows_loss(gpt):
    ids, logits = sample("gpt2")["inputs"], sample("gpt2")["logits"][0, :-1].astype(np.float64)
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), ids[0, 1:]]
    for batch in (batch_of(ids[0]), [ids, np.arange(ids.shape[1])[None]]):
        assert gpt.test_step(batch).predictions == {"loss": [pytest.approx(losses.mean())], "tokens": [len(losses)]}


def test_padding_is_not_counted_and_its_labels_are_not_read(gpt):
    batch = batch_of(range(6), range(6))
    batch[2][1, 3:], batch[3][1, 3:], batch[2][0, 0] = 9999, 0, -100
    assert (gpt.loss_weight(batch), gpt.count_tokens(batch)) == (7, 8)
    assert np.isfinite(gpt.training_step(batch).sum.item())


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (batch_of([257, 1, 2]), "token 257, but the model's vocabulary is 0 to 256"),
        (batch_of([-1, 1, 2]), "token -1"),
        (batch_of([1, 2, 300]), "label 300"),
        (batch_of(range(66)), "65 tokens, but the model has 64 positions"),
        (batch_of([1.0, 2.0]), "tokens are float64"),
        (batch_of([1, 2, 3])[:3], "has 3 parts"),
        (batch_of([7, 3, 9, 4])[::2], "second is not positions"),
        ([part[0] for part in batch_of([1, 2, 3])], "has shapes"),
        ([*batch_of([1, 2])[:3], [[math.nan]]], "loss_mask"),
        ({"input_ids": [[1, 2]]}, "is a dict"),
    ],
)
def test_a_bad_batch_is_named(gpt, batch, message):
    with pytest.raises(DataError, match=message):
        gpt.training_step(batch)


def test_data_from_another_tokenizer_is_refused(gpt):
    class Corpus:
        tokenizer = Tokenizer.train(["some other text"], 260)

    with pytest.raises(ConfigError, match="another tokenizer"):
        gpt.check_dataset(Corpus())


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"vocab_size": None}, "vocab_size is not set"),
        ({"num_attention_heads": 3}, r"num_attention_heads \(3\) must divide"),
        ({"num_key_value_heads": 1}, "num_key_value_heads is 1, but this GPT"),
        ({"rope_theta": 100.0}, "rope_theta"),
        ({"name": "Llama", "hidden_act": "relu"}, "hidden_act"),
        ({"name": "Llama", "head_dim": 5}, "even"),
        ({"name": "Llama", "num_key_value_heads": 3}, "must divide"),
        ({"name": "Llama", "rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor"),
        ({"use_recompute": True, "no_recompute_layers": [2]}, "layers are 0 to 1"),
        ({"pretrained": folder("llama"), "name": "GPT"}, "is a Llama"),
        ({"pretrained": folder("vit")}, "GeneralClsModule"),
        ({"module": "ImagenModule"}, "Imagen"),
    ],
)
def test_a_model_that_cannot_be_is_refused(tmp_path, keys, message):
    with pytest.raises(ConfigError, match=message):
        build_module(recipe(tmp_path, **SCRATCH | keys))


def test_a_class_that_is_no_module_is_refused():
    with pytest.raises(ModuleError, match="BasicModule"):
        build_module({"Model": {"module": "collections:Counter"}})
