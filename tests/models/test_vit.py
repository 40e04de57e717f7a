import numpy as np
import paddle
import pytest

from ppfleetx.cli.main import main
from ppfleetx.errors import ConfigError, DataError
from ppfleetx.models import build_module
from ppfleetx.models.common.blocks import DropPath
from ppfleetx.models.hf.pretrained import Pretrained
from tests.models.helpers import (
    ADAMW,
    Images,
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

IMAGES, LABELS, LOGITS = (sample("vit")[key] for key in ("inputs", "labels", "logits"))


def test_logits_and_predictions_match_transformers(tmp_path):
    module = module_for(recipe(tmp_path, "vit"))
    np.testing.assert_allclose(module(paddle.to_tensor(IMAGES)).numpy(), LOGITS, atol=1e-5)
    best = (np.exp(LOGITS) / np.exp(LOGITS).sum(1, keepdims=True)).max(1)
    assert module.test_step([IMAGES]) == {"class": LOGITS.argmax(1).tolist(), "probability": pytest.approx(best, 1e-5)}


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_training_matches_transformers(tmp_path, optimizer):
    config = recipe(tmp_path, "vit", use_recompute=optimizer == "adamw")
    config["Optimizer"] |= ADAMW if optimizer == "adamw" else {}
    assert_figures(train(config), expected("vit")[optimizer])


@pytest.mark.parametrize("labels", [LABELS, LABELS[:, None], np.eye(7, dtype=np.float32)[LABELS]])
def test_losses_and_accuracy_follow_their_formulas(tmp_path, labels):
    loss = {"train": {"name": "ViTCELoss", "epsilon": 0.01}, "eval": {"name": "CELoss", "epsilon": 0.2}}
    module = module_for(recipe(tmp_path, "vit", loss=loss, metric={"eval": {"name": "TopkAcc", "topk": [1, 3, 9]}}))
    logits, hot = LOGITS.astype(np.float64), np.eye(7)[LABELS]
    logs = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    ranks = (logits > logits[np.arange(8), LABELS, None]).sum(1)

    result = module.validation_step([IMAGES, labels])
    assert (result.sum.item(), result.weight) == (pytest.approx(-((0.8 * hot + 0.2 / 7) * logs).sum(), 1e-5), 8)
    assert {key: value.item() for key, value in result.metrics.items()} == {
        f"top{k}": (ranks < k).sum() for k in (1, 3, 9)
    }
    module.train()
    sigmoid_loss = np.log1p(np.exp(logits)) - (0.99 * hot + 0.01) * logits
    assert module.training_step([IMAGES, labels]).sum.item() == pytest.approx(sigmoid_loss.sum(), 1e-5)


def test_a_named_size_has_the_published_number_of_weights(tmp_path):
    module = build_module(recipe(tmp_path, "vit", pretrained=None, model={"name": "ViT_base_patch16_384"}))
    assert sum(np.prod(weight.shape) for weight in module.parameters()) == 86_859_496


def test_fine_tuning_takes_other_classes_and_larger_images(tmp_path):
    module = module_for(recipe(tmp_path, "vit", model={"class_num": 3, "img_size": 24}))
    assert module(paddle.zeros([2, 3, 24, 24])).shape == [2, 3]
    trained = module_for(recipe(tmp_path, "vit")).model
    assert (module.model.layers[3].mlp.up.weight == trained.layers[3].mlp.up.weight).all()
    old, new = (model.embeddings.positions.numpy()[0] for model in (trained, module.model))
    np.testing.assert_array_equal(new[0], old[0])
    assert np.corrcoef(new[1:].reshape(3, 2, 3, 2, -1).mean((1, 3)).ravel(), old[1:].ravel())[0, 1] > 0.98


def test_a_backbone_without_a_classifier_needs_its_classes(tmp_path):
    def backbone(tensors):
        kept = {name.removeprefix("vit."): array for name, array in tensors.items() if name.startswith("vit.")}
        return kept | {"pooler.dense.bias": np.zeros(16, np.float32)}

    source = edited(tmp_path, "vit", backbone, architectures=["ViTModel"])
    with pytest.raises(ConfigError, match="class_num"):
        build_module(recipe(tmp_path, "vit", pretrained=source))
    assert len(train(recipe(tmp_path / "run", "vit", steps=1, pretrained=source, model={"class_num": 7}))) == 1
    assert Pretrained(tmp_path / "run").weights().shapes()["head.classifier.weight"] == (16, 7)


def test_a_representation_layer_is_kept_in_checkpoints_and_refused_by_convert(tmp_path, capsys):
    train(recipe(tmp_path / "run", "vit", steps=1, model={"representation_size": 5, "drop_path_rate": 0.5}))
    assert Pretrained(tmp_path / "run").weights().shapes()["head.classifier.weight"] == (5, 7)
    assert main(["convert", str(tmp_path / "run"), str(tmp_path / "out")]) == 2
    assert "representation_size" in capsys.readouterr().err


def test_a_run_remembers_its_classes_and_refuses_them_in_another_order(tmp_path):
    config, dataset = recipe(tmp_path, "vit", steps=1), Images()
    config["Optimizer"]["lr"]["learning_rate"] = 0.0
    dataset.classes = list("abcdefg")
    engine_for(config).fit(train_data_loader=paddle.io.DataLoader(dataset, batch_size=8))
    module = module_for(config)
    assert module.test_step([IMAGES])["name"] == ["abcdefg"[index] for index in LOGITS.argmax(1)]
    dataset.classes = list("acdefg")
    with pytest.raises(DataError, match="'c' the label 1, but the model knows it as 2"):
        module.check_dataset(dataset)


def test_drop_path_drops_whole_samples_and_keeps_the_mean():
    paddle.seed(0)
    dropped = DropPath(0.25)(paddle.ones([2000, 3, 2])).numpy().reshape(2000, -1)
    assert (dropped == dropped[:, :1]).all()
    assert (dropped == 0).mean() == pytest.approx(0.25, abs=0.03)
    assert dropped.mean() == pytest.approx(1, abs=0.04)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ([IMAGES.transpose(0, 2, 3, 1), LABELS], r"shape \[12, 12, 3\], but the model takes \[3, 12, 12\]"),
        ([IMAGES, np.full(8, 7)], "label 7, but the model's classes are 0 to 6"),
        ([IMAGES, np.zeros((8, 4), np.float32)], "class_num"),
        ([IMAGES], "no labels"),
        ({"image": IMAGES, "label": LABELS}, "is a dict"),
    ],
)
def test_a_bad_batch_is_named(tmp_path, batch, message):
    with pytest.raises(DataError, match=message):
        module_for(recipe(tmp_path, "vit")).training_step(batch)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model": {"num_heads": 3}}, "must divide"),
        ({"model": {"num_heads": 2}}, "Model.model.num_heads is 2, but the pretrained"),
        ({"pretrained": folder("gpt2")}, "CausalLMModule"),
    ],
)
def test_a_model_that_cannot_be_is_refused(tmp_path, keys, message):
    with pytest.raises(ConfigError, match=message):
        module_for(recipe(tmp_path, "vit", **keys))
