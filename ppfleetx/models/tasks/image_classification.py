"""Training a vision transformer to classify images."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.static import InputSpec

from ppfleetx import ops
from ppfleetx.config.fleetx import is_weights_file, weights_at
from ppfleetx.config.schema.model import ClassifierKeys
from ppfleetx.core.module.basic_module import BasicModule
from ppfleetx.core.pretrained import weights_by_name
from ppfleetx.core.types import Loss
from ppfleetx.distributed.plan import Plan
from ppfleetx.distributed.slices import TensorSource
from ppfleetx.errors import ConfigError, DataError
from ppfleetx.log import notice
from ppfleetx.models.common.blocks import TRAINING_FLOPS_PER_PRODUCT, Execution, block_products, written
from ppfleetx.models.hf.pretrained import config_file, find_pretrained, saved_model, spec_of, starting_weights
from ppfleetx.models.hf.resizing import fit_vit_weights
from ppfleetx.models.vit.fleetx import fleetx_vit_weights, with_new_head
from ppfleetx.models.vit.model import ViT, ViTSpec, vit_spec, without_class_names
from ppfleetx.ops import bounds

_PREPROCESSOR = "preprocessor_config.json"


class GeneralClsModule(BasicModule):
    """A ViT, with a loss and top-k accuracy for training and for evaluation."""

    config_schema = ClassifierKeys
    lazy_init = True
    handles_recompute = True
    static_graph = True
    half_weights = True
    model: ViT
    _normalization: dict[str, Any] | None = None

    def get_model(self) -> ViT:
        self._keys = written((self.configs or {}).get("Model"))
        sizes = written(self._keys.get("model"))
        self._older = written(sizes.pop("pretrained", None))
        if self._older:
            self._keys.setdefault("pretrained", weights_at(self._older["prefix_path"]))
        configs = {**(self.configs or {}), "Model": self._keys}
        self._pretrained = find_pretrained(configs, described=any("drop" not in key for key in sizes))
        spec = vit_spec(sizes, None if self._pretrained is None else spec_of(self._pretrained, ViTSpec))
        if not spec.class_num:
            raise ConfigError(f"{self._keys['pretrained']} has no classifier. Set Model.model.class_num for a new one.")
        if self._older.get("finetune"):
            spec = without_class_names(spec)
        self._check_head(spec.carried.get("problem_type"))
        saved = saved_model(self.configs or {})
        if saved is not None and saved.spec.architecture() == spec.architecture():
            spec = dataclasses.replace(spec, carried=saved.spec.carried)  # For the names of its classes.
        return ViT(spec, Execution.from_config(self.configs or {}, spec.depth))

    def _check_head(self, problem: Any) -> None:
        """A softmax over a head that was trained for something else gives metrics that mean nothing."""
        remedy = "Model.model.class_num to another number, for a new head"
        if problem == "multi_label_classification" and self._option("loss", "train").get("name") != "ViTCELoss":
            remedy = f"Model.loss.train.name to ViTCELoss, or {remedy}"
        elif problem != "regression":
            return
        raise ConfigError(f"The pretrained head has the problem_type {problem}, and is no softmax. Set {remedy}.")

    def check_dataset(self, dataset: Any) -> None:
        if self._normalization is None:  # The training data comes first.
            self._normalization = getattr(dataset, "normalization", None) or {}
        if hasattr(dataset, "check_fits"):
            dataset.check_fits(self.model.spec.class_num)
        if isinstance(getattr(dataset, "classes", None), list | tuple):
            self._learn_names([str(name) for name in dataset.classes])

    def _learn_names(self, classes: list[str]) -> None:
        """A folder that lacks a class numbers the later ones differently, and accuracy would be silently wrong."""
        spec, known = self.model.spec, self._names()
        for index, name in enumerate(classes):
            if name in known and known[index : index + 1] != [name]:
                raise DataError(
                    f"The dataset gives the class {name!r} the label {index}, but the model knows it as "
                    f"{known.index(name)}. List the model's classes, in its order, as the dataset's `classes`."
                )
        if not known or len(classes) == spec.class_num:
            names = {str(i): classes[i] if i < len(classes) else f"LABEL_{i}" for i in range(spec.class_num)}
            self.model.spec = dataclasses.replace(spec, carried=spec.carried | {"id2label": names})

    def _names(self) -> list[str]:
        given = self.model.spec.carried.get("id2label") or {}
        names = [given.get(str(index), f"LABEL_{index}") for index in range(self.model.spec.class_num)]
        return [] if names[0] == "LABEL_0" else names

    # One step

    def training_step(self, batch: Any) -> Any:
        return self.loss_from_output(self.model.run_layers(self._images(batch)), batch)

    def test_step(self, batch: Any) -> Any:
        return self.predict_from_output(self.model.run_layers(self._images(batch)), batch)

    def run_unit(self, unit: nn.Layer, hidden: Any, batch: Any) -> Any:
        return unit(self._images(batch) if hidden is None else hidden)

    def loss_from_output(self, output: Any, batch: Any) -> Loss:
        """`output` is that of the last block."""
        return self._score(self.model.head(output), batch)

    def predict_from_output(self, output: Any, batch: Any) -> Any:
        logits = self.model.head(output)
        with ops.autocast("float32"):
            sigmoid = self._option("loss", "train").get("name") == "ViTCELoss"
            probabilities = F.sigmoid(logits) if sigmoid else F.softmax(logits)
        predictions = {"class": logits.argmax(axis=1).tolist(), "probability": probabilities.max(axis=1).tolist()}
        if names := self._names():
            predictions["name"] = [names[index] for index in predictions["class"]]
        if len(_parts(batch)) == 1:
            return predictions
        return dataclasses.replace(self._score(logits, batch), predictions=predictions)

    def loss_weight(self, batch: Any) -> float:
        return float(len(_parts(batch)[0]))

    def count_flops(self, batch: Any) -> float:
        spec = self.model.spec
        block, patches = spec.block(), (spec.img_size // spec.patch_size) ** 2
        blocks = spec.depth * block_products(block, patches + 1, (patches + 1) ** 2)
        ends = block.width * (patches * spec.in_chans * spec.patch_size**2 + spec.class_num)
        return TRAINING_FLOPS_PER_PRODUCT * len(_parts(batch)[0]) * (blocks + ends)

    def _option(self, kind: str, mode: str) -> dict[str, Any]:
        return written(written(self._keys.get(kind)).get(mode))

    def _score(self, logits: paddle.Tensor, batch: Any) -> Loss:
        mode = "train" if self.model.training else "eval"
        loss = self._option("loss", mode)
        if mode == "eval" and not loss:  # The kind that was trained with, without its smoothing.
            loss = {"name": self._option("loss", "train").get("name")}
        count, classes = logits.shape
        smoothing = loss.get("epsilon", 0.0)
        with ops.autocast("float32"):
            targets = self._targets(batch, count)
            if (loss_fn := getattr(self, "loss_fn", None)) is not None:
                total = loss_fn(logits, _tensor(batch[1])) * count
            elif loss.get("name") == "ViTCELoss":
                smoothed = targets * (1 - smoothing) + smoothing
                total = F.binary_cross_entropy_with_logits(logits, smoothed, reduction="sum")
            else:
                total = -((targets * (1 - smoothing) + smoothing / classes) * F.log_softmax(logits)).sum()

            ks = self._option("metric", mode).get("topk", [k for k in (1, 5) if k == 1 or k < classes])
            ks = [ks] if isinstance(ks, int) else ks
            best = paddle.topk(logits.detach(), min(max(ks, default=1), classes))[1]
            right = paddle.take_along_axis(targets, best, 1) == targets.max(axis=1, keepdim=True)
            right = right & (targets.max(axis=1, keepdim=True) > 0)
            metrics = {f"top{k}": right[:, :k].any(axis=1).astype("float32").sum() for k in ks}
        return Loss(total, float(count), metrics)

    def _images(self, batch: Any) -> paddle.Tensor:
        images, spec = _tensor(_parts(batch)[0]), self.model.spec
        wanted = [spec.in_chans, spec.img_size, spec.img_size]
        if images.shape[1:] != wanted:
            raise DataError(
                f"The images have shape {list(images.shape[1:])}, but the model takes {wanted}: channels, height "
                "and width. Resize them and end transform_ops with ToCHWImage, or set Model.model.img_size."
            )
        return images.astype("float32")

    def _targets(self, batch: Any, count: int) -> paddle.Tensor:
        """A vector for each image, from its class or as the batch gives it."""
        classes = self.model.spec.class_num
        if len(_parts(batch)) == 1:
            raise DataError("The batch has images but no labels. A batch for training or evaluation is both.")
        labels = _tensor(batch[1])
        if labels.shape == [count, classes] and (classes > 1 or labels.is_floating_point()):
            return labels.astype("float32")
        if labels.shape not in ([count], [count, 1]) or labels.is_floating_point():
            raise DataError(
                f"The labels of {count} images are {labels.dtype} of shape {list(labels.shape)}. "
                f"Give an integer for each, or a vector of Model.model.class_num ({classes}) entries."
            )

        def message(lowest: int, highest: int) -> str:
            return (
                f"The batch has the label {lowest if lowest < 0 else highest}, but the model's "
                f"classes are 0 to {classes - 1}. Fix the label, or set Model.model.class_num."
            )

        return F.one_hot(bounds.checked(labels.astype("int64").reshape([count]), classes, message), classes)

    def parallel_plan(self) -> Plan:
        return self.model.parallel_plan()

    # Weights and checkpoints

    def pretrained_weights(self) -> TensorSource | None:
        spec = self.model.spec
        if is_weights_file(source := self._keys.get("pretrained")):
            weights = weights_by_name(self, source)
        elif self._pretrained is None or source is None:
            return None
        else:
            weights = fit_vit_weights(starting_weights(self._pretrained), spec_of(self._pretrained, ViTSpec), spec)
        return with_new_head(weights, spec) if self._older.get("finetune") else weights

    def foreign_weights(self, path: Path) -> TensorSource | None:
        return fleetx_vit_weights(path, self.model.spec)

    def architecture(self) -> dict[str, Any]:
        return {f"model.{key}": value for key, value in self.model.spec.architecture().items()}

    def checkpoint_files(self) -> Mapping[str, bytes]:
        files = {"config.json": config_file(self.model.spec)}
        if self._pretrained is not None and spec_of(self._pretrained, ViTSpec).img_size == self.model.spec.img_size:
            files |= self._pretrained.side_files
        if _PREPROCESSOR in files and self._normalization:
            settings = json.loads(files[_PREPROCESSOR]) | self._normalization
            files[_PREPROCESSOR] = json.dumps(settings, indent=2, sort_keys=True).encode()
        elif _PREPROCESSOR in files:
            notice(f"{_PREPROCESSOR} is saved as it was published. Edit it if your data's pixels are scaled otherwise.")
        return files

    def input_spec(self) -> list[InputSpec]:
        spec = self.model.spec
        return [InputSpec([None, spec.in_chans, spec.img_size, spec.img_size], "float32", "images")]


def _parts(batch: Any) -> list[Any]:
    parts = list(batch) if isinstance(batch, list | tuple) else [batch]
    if len(parts) not in (1, 2) or isinstance(batch, Mapping):
        raise DataError(f"An image batch is [images, labels]. This one is a {type(batch).__name__} of {len(batch)}.")
    return parts


def _tensor(part: Any) -> paddle.Tensor:
    return part if isinstance(part, paddle.Tensor) else paddle.to_tensor(part)
