"""Masked-language pretraining and sequence classification, from a config to predictions and exports."""

import json
import shutil

import numpy as np
import paddle
import pytest
from safetensors.numpy import load_file, save_file

from ppfleetx.errors import CheckpointError, ConfigError, DataError
from ppfleetx.export import InferenceEngine
from ppfleetx.models import build_module
from ppfleetx.models.hf.convert import convert_to_hf, convert_to_pdparams
from ppfleetx.models.hf.pretrained import Pretrained
from ppfleetx.models.tasks import class_metrics
from tests.models import helpers
from tests.models.helpers import engine_for, module_for
from tests.support.encoders import expected, folder, recipe, save_tokenizer, write_glue
from tests.support.ranks import run_ranks
from tests.support.snapshots import read_all

SIZES = {"hidden_size": 16, "num_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 32}


def weights_of(config):
    return engine_for(config, "eval").learner.whole_weights()


def test_a_model_is_pretrained_then_fine_tuned_and_predicts_names(tmp_path, notices):
    rows = [{"text": f"the {noun} is {word}", "label": word} for noun in ("cat", "film") for word in ("good", "bad")]
    (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows * 2)))
    config = recipe(tmp_path / "pretraining", "bert_masked", pretrained=None, **SIZES)
    config["Model"]["tokenizer"] = save_tokenizer(tmp_path / "tokenizer")
    config["Data"]["Train"]["dataset"]["path"] = str(path)
    engine_for(config).fit()

    config = recipe(tmp_path / "run", "bert_classes", pretrained=str(tmp_path / "pretraining"), classes=["good", "bad"])
    config["Data"]["Train"]["dataset"]["path"] = str(path)
    config["Global"]["micro_batch_size"], config["Engine"]["max_steps"] = 8, 60
    config["Optimizer"] = {"name": "AdamW", "lr": 0.01}
    (engine := engine_for(config)).fit()
    assert "lack head.pooler.weight, head.pooler.bias, head.classifier.weight, head.classifier.bias," in notices[0]
    record = engine.evaluate()
    assert [record[name] for name in ("accuracy", "f1", "matthews")] == [1, 1, 1]

    path.write_text('{"text": "the cat is bad"}\n{"text": "the film is good"}\n')
    config = recipe(tmp_path / "new", "bert_classes", pretrained=str(tmp_path / "run"))
    config["Data"]["Test"]["dataset"]["path"] = str(path)
    assert [(row["class"], row["name"]) for row in engine_for(config, "predict").predict()] == [(1, "bad"), (0, "good")]
    convert_to_hf(str(tmp_path / "run"), tmp_path / "hf")
    written = json.loads((tmp_path / "hf/config.json").read_text())
    assert written["architectures"] == ["BertForSequenceClassification"] and written["label2id"]["bad"] == 1


def evaluation(output, name, layout):
    config = recipe(output, name, layout)
    config["Global"] |= {"global_batch_size": 6, "micro_batch_size": 3}
    return engine_for(config, "eval").evaluate()


def test_metrics_cover_the_whole_set(tmp_path):
    scores, pretraining = expected("ernie_scores"), expected("ernie_pretraining")
    record, pair = evaluation(tmp_path, "ernie_scores", {}), [scores["logits"][:, 0], scores["labels"]]
    assert record["pearson"] == pytest.approx(np.corrcoef(pair)[0, 1], abs=1e-5)
    assert record["spearman"] == pytest.approx(np.corrcoef(np.argsort(np.argsort(pair)))[0, 1])
    record, masked = evaluation(tmp_path, "ernie_pretraining", {}), pretraining["labels"] >= 0
    assert record["loss"] == pytest.approx(pretraining["loss"][0], rel=1e-5)
    assert record["accuracy"] == pytest.approx(
        (pretraining["logits"].argmax(2) == pretraining["labels"])[masked].mean()
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("layout", [{"dp_degree": 2}, {"pp_degree": 2}])
def test_metrics_are_the_same_in_any_layout(tmp_path, layout):
    alone, found = (
        evaluation(tmp_path, "ernie_scores", {}),
        run_ranks(evaluation, 2, tmp_path, "ernie_scores", layout)[0],
    )
    assert all(found[key] == pytest.approx(alone[key], abs=1e-5) for key in ("loss", "pearson", "spearman", "samples"))


def test_metrics_agree_with_their_definitions():
    # 3 true positives, 1 false positive, 2 false negatives and 4 true negatives.
    guesses, labels = np.array([1] * 4 + [0] * 6), np.array([1, 1, 1, 0, 1, 1, 0, 0, 0, 0])
    wanted = {"f1": 2 / 3, "precision": 3 / 4, "recall": 3 / 5}
    assert class_metrics.of_labels(guesses[:, None] - 0.5, labels[:, None]) == pytest.approx(wanted)
    wanted["matthews"] = (3 * 4 - 1 * 2) / np.sqrt(4 * 5 * 5 * 6)
    assert class_metrics.of_classes(np.eye(2)[guesses], labels) == pytest.approx(wanted)
    assert class_metrics.of_classes(np.eye(2)[[0] * 10], labels)["matthews"] == 0
    guesses, labels = np.eye(3)[[0, 1, 2, 2, 1, 0]], np.eye(3)[[0, 1, 1, 2, 2, 2]]
    covariance = [
        np.sum((a - a.mean(0)) * (b - b.mean(0))) for a, b in [(guesses, labels), (guesses,) * 2, (labels,) * 2]
    ]
    wanted = {"f1": np.mean([2 / 3, 2 / 4, 2 / 5]), "matthews": covariance[0] / np.sqrt(covariance[1] * covariance[2])}
    assert class_metrics.of_classes(guesses, labels.argmax(1)) == pytest.approx(wanted)
    tied = class_metrics.of_scores(np.array([[1.0], [5], [5], [9]]), np.array([[1.0], [2], [4], [3]]))
    assert tied["spearman"] == pytest.approx(np.corrcoef([1, 2.5, 2.5, 4], [1, 2, 4, 3])[0, 1])


def test_labels_may_stand_under_their_tokens_and_predictions_name_positions(tmp_path):
    arrays = expected("bert_masked")
    batch = {key: arrays[key] for key in ("input_ids", "attention_mask", "token_type_ids", "labels")}
    loss = module_for(recipe(tmp_path, "bert_masked")).training_step(batch)
    assert float(loss.sum / loss.weight) == pytest.approx(arrays["loss"][0], rel=1e-5)
    for row in engine_for(recipe(tmp_path, "bert_masked"), "predict").predict():
        assert row["positions"] == np.flatnonzero(arrays["labels"][row["index"]] >= 0).tolist()
        assert row["token_ids"] == arrays["logits"][row["index"], row["positions"]].argmax(1).tolist()


def test_an_older_file_with_further_heads_is_read(tmp_path, notices):
    copy = shutil.copytree(folder("ernie_pretraining"), tmp_path / "model")
    stored = load_file(copy / "model.safetensors")
    older = {key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): stored[key] for key in stored}
    save_file(older | {"ernie.embeddings.position_ids": np.arange(20)[None]}, copy / "model.safetensors")
    (copy / "config.json").write_text((copy / "config.json").read_text().replace("ForPreTraining", "ForMaskedLM"))
    weights = weights_of(recipe(tmp_path, "ernie_scores", pretrained=str(copy)))
    np.testing.assert_array_equal(weights["head.pooler.weight"], stored["ernie.pooler.dense.weight"].T)
    np.testing.assert_array_equal(weights["embeddings.norm.weight"], stored["ernie.embeddings.LayerNorm.weight"])
    assert len(notices) == 1 and "lack head.classifier.weight, head.classifier.bias," in notices[0]


@pytest.mark.parametrize(
    ("name", "head"), [("bert_classes", "head.classifier.weight"), ("llama_classes", "score.weight")]
)
def test_a_head_is_kept_only_for_as_many_classes(tmp_path, name, head):
    trained = read_all(Pretrained(folder(name)).weights())
    for keys, kept in (({}, True), ({"new_head": True}, False), ({"num_classes": 5}, False)):
        weights = weights_of(recipe(tmp_path, name, **keys))
        assert np.array_equal(weights[head], trained[head]) == kept
        np.testing.assert_array_equal(weights["layers.1.mlp.up.weight"], trained["layers.1.mlp.up.weight"])


def test_a_language_model_gets_a_new_head_and_learns_glue(tmp_path):
    config = recipe(tmp_path, "llama_classes", pretrained=str(helpers.folder("llama")), num_classes=3)
    config["Data"]["Train"]["dataset"] = {"name": "MNLI", "root": write_glue(tmp_path / "MNLI", "MNLI")}
    config["Engine"]["max_steps"], config["Optimizer"] = 8, {"name": "AdamW", "lr": 0.02}
    (engine := engine_for(config)).fit()
    assert engine.evaluate()["accuracy"] == 1
    assert Pretrained(tmp_path).spec.carried["id2label"]["2"] == "contradiction"
    with pytest.raises(ConfigError, match=r"only Model\.module: SequenceClassificationModule"):
        build_module(helpers.recipe(tmp_path / "other", pretrained=tmp_path))


def test_a_resumed_run_has_the_same_masks_and_dropout(tmp_path):
    def weights(output, *lengths):
        config = recipe(output, "bert_masked", hidden_dropout_prob=0.2, attention_probs_dropout_prob=0.2)
        config["Model"]["tokenizer"] = str(tmp_path / "tokenizer")
        config["Data"]["Train"]["dataset"]["path"] = str(tmp_path / "rows.jsonl")
        for config["Engine"]["max_steps"] in lengths:
            (engine := engine_for(config)).fit()
        return engine.learner.whole_weights()

    save_tokenizer(tmp_path / "tokenizer")
    (tmp_path / "rows.jsonl").write_text('{"text": "the cat is not very good"}\n' * 8)
    np.testing.assert_equal(weights(tmp_path / "broken", 2, 3), weights(tmp_path / "whole", 3))


@pytest.mark.parametrize(
    "name",
    ["bert_classes", *(pytest.param(one, marks=pytest.mark.exhaustive) for one in ("bert_masked", "llama_classes"))],
)
def test_an_export_takes_any_mask(tmp_path, name):
    engine_for(recipe(tmp_path, name), "export").export()
    exported, arrays = InferenceEngine(str(tmp_path / "export")), expected(name)
    logits = exported.predict({key: arrays[key] for key in exported.input_names()})["logits"]
    np.testing.assert_allclose(logits, arrays["logits"], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("bert_masked", {"use_task_id": True}, "no key of BERT"),
        ("bert_masked", {"hidden_size": 32}, "made for 16"),
        ("bert_masked", {"pretrained": str(helpers.folder("gpt2"))}, "is a language model"),
        ("bert_classes", {"rope_theta": 5}, "rope_theta is no key of a BERT"),
        ("llama_classes", {"classifier_dropout": 0.1}, "classifier_dropout is no key of a Llama"),
        ("bert_classes", {"num_classes": 2, "classes": ["a", "b", "c"]}, "names 3"),
        ("ernie_scores", {"problem_type": "single_label_classification"}, "no choice"),
    ],
)
def test_keys_that_cannot_hold_are_refused(tmp_path, name, keys, message):
    with pytest.raises(ConfigError, match=message):
        weights_of(recipe(tmp_path, name, **keys))


@pytest.mark.parametrize("change", [{"position_embedding_type": "relative_key"}, {"is_decoder": True}])
def test_an_option_that_is_not_implemented_is_refused(tmp_path, change):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert", **change}))
    with pytest.raises(CheckpointError, match="not implemented"):
        Pretrained(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": [0, 3]}, "classes are 0 to 2"),
        ({"labels": [0.5, 1]}, "takes integers"),
        ({"attention_mask": [[1], [1]]}, "attention_mask is .* of shape"),
        ({"token_type_ids": [[0, 2], [0, 0]]}, "Id 2 is outside"),
        ({"input_ids": [[5] * 21] * 2}, "20 positions"),
    ],
)
def test_a_bad_batch_is_refused(tmp_path, change, message):
    batch = {
        key: paddle.to_tensor(part) for key, part in ({"input_ids": [[5, 6]] * 2, "labels": [0, 1]} | change).items()
    }
    with pytest.raises(DataError, match=message):
        module_for(recipe(tmp_path, "bert_classes")).training_step(batch)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["gemma3", "mistral", "mixtral", "qwen3_moe", "ernie4_5", "ernie4_5_moe"])
def test_every_family_classifies_a_row_alike_with_and_without_padding(tmp_path, name):
    config = recipe(tmp_path, "llama_classes", pretrained=str(helpers.folder(name)))
    engine_for(config).fit()
    module = module_for(recipe(tmp_path / "new", "llama_classes", pretrained=str(tmp_path)))
    ids, mask = paddle.to_tensor([[5, 9, 8, 7, 6, 5, 9, 1, 1]]), paddle.to_tensor([[1] * 7 + [0] * 2])
    np.testing.assert_allclose(module(ids, mask)["logits"], module(ids[:, :7])["logits"], atol=1e-5)


# PaddleFleetX's weights, against what its own models compute


def test_paddlefleetxs_ernie_gives_its_logits(tmp_path, notices):
    arrays = load_file(helpers.FIXTURES / "fleetx/expected.safetensors")
    inputs = [
        paddle.to_tensor(one) for one in (arrays["input_ids"], arrays["input_ids"] != 0, arrays["token_type_ids"])
    ]
    keys = SIZES | {"name": "Ernie", "vocab_size": 37, "intermediate_size": 16, "max_position_embeddings": 20}
    keys |= {"type_vocab_size": 4, "use_task_id": True, "task_id": 1}
    pretraining, classes = (str(helpers.FIXTURES / f"fleetx/{name}.pdparams") for name in ("ernie", "ernie_classes"))
    outputs = module_for(recipe(tmp_path, "ernie_pretraining", pretrained=pretraining, **keys))(*inputs)
    real = arrays["input_ids"] != 0
    np.testing.assert_allclose(outputs["logits"].numpy()[real], arrays["logits"][real], atol=1e-5)
    np.testing.assert_allclose(outputs["binary_logits"], arrays["binary_logits"], atol=1e-5)

    (tmp_path / "old").mkdir()
    shutil.copy(classes, tmp_path / "old/model.pdparams")
    config = recipe(tmp_path, "ernie_scores", pretrained=None, num_classes=3, **keys)
    config["Engine"]["save_load"]["ckpt_dir"] = str(tmp_path / "old")
    np.testing.assert_allclose(module_for(config)(*inputs)["logits"], arrays["class_logits"], atol=1e-5)
    assert notices == []
    weights_of(recipe(tmp_path, "ernie_scores", pretrained=pretraining, **keys))
    assert "lack head.classifier.weight, head.classifier.bias," in notices[0]


def test_paddlefleetxs_vit_gives_its_logits_and_starts_fine_tuning_alike(tmp_path):
    def vit(side, finetune, **sizes):
        source = {"prefix_path": str(helpers.FIXTURES / "fleetx/vit"), "finetune": finetune}
        sizes |= {"img_size": side, "embed_dim": 16, "depth": 1, "num_heads": 2, "class_num": 5, "pretrained": source}
        images = np.random.default_rng(0).normal(size=(2, 3, side, side)).astype("float32")
        return module_for(helpers.recipe(tmp_path, "vit", pretrained=None, model=sizes)).model, paddle.to_tensor(images)

    arrays = load_file(helpers.FIXTURES / "fleetx/expected.safetensors")
    model, images = vit(32, False, representation_size=16)
    np.testing.assert_allclose(model(images), arrays["vit"], atol=1e-5)
    model, images = vit(48, True)
    np.testing.assert_allclose(model.head.norm(model.run_layers(images)[:, 0]), arrays["vit_features_at_48"], atol=1e-5)
    assert not model(images).any()


@pytest.mark.parametrize("name", ["ernie_pretraining", "llama_classes"])
def test_a_checkpoint_of_the_first_format_opens(tmp_path, name):
    """tests/fixtures/make_encoder_runs.py made it."""
    saved, arrays = helpers.FIXTURES / "encoders_v1" / name, expected(name)
    config = recipe(tmp_path / "run", name, pretrained=str(saved))
    assert engine_for(config, "eval").evaluate()["loss"] == pytest.approx(arrays["loss"][0], rel=1e-5)
    config["Engine"] |= {"max_steps": 2, "save_load": {"output_dir": str(shutil.copytree(saved, tmp_path / "copy"))}}
    assert helpers.train(config)[0]["step"] == 2
    convert_to_pdparams(str(saved), tmp_path / "model.pdparams")
    assert paddle.load(str(tmp_path / "model.pdparams")).keys() == build_module(config).model.state_dict().keys()


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "source", "kind"),
    [
        ("ernie_pretraining", folder("ernie_scores"), "PreTraining"),
        ("bert_masked", folder("bert_classes"), "MaskedLM"),
        ("bert_classes", folder("bert_masked"), "SequenceClassification"),
        ("llama_classes", helpers.folder("gpt2"), "SequenceClassification"),
        ("llama_classes", helpers.folder("llama"), "SequenceClassification"),
    ],
)
def test_transformers_computes_the_same_with_a_head_that_was_added_here(tmp_path, name, source, kind):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    keys = {"num_classes": 3} if kind == "SequenceClassification" else {}
    (engine := engine_for(recipe(tmp_path, name, pretrained=str(source), **keys))).fit()
    convert_to_hf(str(tmp_path), tmp_path / "hf")
    theirs, report = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(
        tmp_path / "hf", output_loading_info=True
    )
    assert not any(report.values())
    engine.module.eval()
    ids = [[5, 9, 30, 7, 2]]
    wanted = theirs(torch.tensor(ids))[0].detach().numpy()
    np.testing.assert_allclose(engine.module(paddle.to_tensor(ids))["logits"].numpy(), wanted, atol=1e-5)
