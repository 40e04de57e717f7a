"""Classifying or scoring a text or a pair of texts, with an encoder or a decoder."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import paddle
import paddle.nn.functional as F

from ppfleetx import ops
from ppfleetx.config.derived import value_at
from ppfleetx.config.modules import reads
from ppfleetx.config.schema.encoders import SequenceClassificationKeys
from ppfleetx.config.schema.model import LanguageKeys, ModelKeys
from ppfleetx.core.types import Loss
from ppfleetx.distributed.slices import TensorSource
from ppfleetx.errors import ConfigError, DataError
from ppfleetx.log import notice
from ppfleetx.models.bert.layers import Encoder
from ppfleetx.models.bert.model import BERT, ENCODER_KEYS, encoder_spec
from ppfleetx.models.bert.weights import fit_encoder_weights
from ppfleetx.models.common.blocks import Execution
from ppfleetx.models.common.classifier import ClassifierSpec, DecoderClassifier
from ppfleetx.models.common.spec import LanguageSpec, language_spec, spec_keys
from ppfleetx.models.gpt.fleetx import fleetx_weights, is_fleetx_checkpoint
from ppfleetx.models.hf.pretrained import Pretrained, spec_of, starting_weights
from ppfleetx.models.hf.resizing import fit_language_weights
from ppfleetx.models.hf.weight_names import Weights
from ppfleetx.models.registry import family_named
from ppfleetx.models.tasks import class_metrics
from ppfleetx.models.tasks.padded_text import OF_THE_CLASSIFIER, PaddedTextModule, needed_part, part_of
from ppfleetx.ops import bounds

SINGLE, MULTI, REGRESSION = "single_label_classification", "multi_label_classification", "regression"
_OF_THE_TASK = {"name", "tokenizer", "num_classes", "classes", "problem_type", "loss", "new_head", "use_flash_attn"}
_LOSSES = {"CrossEntropyLoss": SINGLE, "MSELoss": REGRESSION}


class SequenceClassificationModule(PaddedTextModule):
    """An encoder classifies by its first token, and a decoder by its last, as in transformers.

    `labels` has a class for each row; for regression a number; for several labels a vector of 0 and 1.
    """

    config_schema: ClassVar[type[SequenceClassificationKeys]] = SequenceClassificationKeys
    model: Encoder | DecoderClassifier
    _default_family = "BERT"

    def get_model(self) -> Encoder | DecoderClassifier:
        keys = self._read_keys()
        base = None if self._pretrained is None else self._pretrained.spec
        family = family_named(keys.get("name", self._default_family if base is None else base.name))
        count, carried = self._describe_head(keys, base)
        spec: BERT | ClassifierSpec
        if issubclass(family, LanguageSpec):
            if keys.pop("type_vocab_size", None) is not None:
                notice("Model.type_vocab_size has no effect: a decoder has no token types.")
            self._refuse_other_keys(keys, {*spec_keys(), "vocab_size_divisible_unit"}, family.name)
            trained = None if self._pretrained is None else _decoder_of(self._pretrained)
            decoder = language_spec(keys | {"name": family.name}, trained, type(self))
            spec = ClassifierSpec(decoder=decoder, num_classes=count, carried=carried)
        else:
            self._refuse_other_keys(keys, ENCODER_KEYS, family.name)
            encoder = None if self._pretrained is None else spec_of(self._pretrained, BERT)
            spec = encoder_spec(keys, encoder, self._default_family).with_heads(num_classes=count)
            spec = dataclasses.replace(spec, carried=carried)
        execution = Execution.from_config(self.configs or {}, spec.num_layers)
        return Encoder(spec, execution) if isinstance(spec, BERT) else DecoderClassifier(spec, execution)

    def _refuse_other_keys(self, keys: Mapping[str, Any], known: Any, family: str) -> None:
        ours = {*SequenceClassificationKeys.model_fields, *LanguageKeys.model_fields, *spec_keys()}
        for key in sorted(keys.keys() & ours - {*known, *_OF_THE_TASK, *ModelKeys.model_fields}):
            if not reads(type(self), key):
                raise ConfigError(f"Model.{key} is no key of a {family} that classifies. Remove it.")

    def _describe_head(self, keys: Mapping[str, Any], base: Any) -> tuple[int, dict[str, Any]]:
        """The number of outputs, and the keys of config.json that give their meaning."""
        names, trained = [str(name) for name in keys.get("classes", ())], getattr(base, "num_classes", 0)
        problem = _LOSSES.get(value_at(keys, "loss.train.name"))
        if problem not in (None, problem := keys.get("problem_type", problem)):
            notice("Model.loss has no effect, because Model.problem_type is set.")
        count = keys.get("num_classes", len(names) or (1 if problem == REGRESSION else trained or 2))
        if names and len(names) != count:
            raise ConfigError(f"Model.num_classes is {count}, but Model.classes names {len(names)}. Remove the first.")
        carried = dict(getattr(base, "carried", {}))
        if count != trained or keys.get("new_head"):
            carried = {key: value for key, value in carried.items() if key not in OF_THE_CLASSIFIER}
        known = _names(carried)
        if names and known and _folded(names) != _folded(known):
            raise ConfigError(
                f"Model.classes differs from the pretrained classifier's: {', '.join(known)}. "
                "Remove the key, or set Model.new_head to true."
            )
        problem = problem or carried.get("problem_type") or (REGRESSION if count == 1 else SINGLE)
        if problem == SINGLE and count == 1:
            raise ConfigError("Model.num_classes is 1, which leaves a softmax no choice. For two classes, set it to 2.")
        names = names or known or [f"LABEL_{index}" for index in range(count)]
        return count, carried | _naming(names) | {"problem_type": problem}

    @property
    def problem_type(self) -> str:
        return self.model.spec.carried["problem_type"]

    def check_dataset(self, dataset: Any) -> None:
        super().check_dataset(dataset)
        spec, theirs = self.model.spec, getattr(dataset, "classes", None)
        if theirs and not _names(spec.carried) and len(theirs) == spec.num_classes:
            spec.carried.update(_naming([str(name) for name in theirs]))
        if hasattr(dataset, "number_labels"):
            dataset.number_labels(_names(spec.carried), spec.num_classes, self.problem_type)

    # One step

    def loss_weight(self, batch: Any) -> float:
        self._last = None
        return float(len(needed_part(batch, "input_ids")))

    def loss_from_output(self, output: Any, batch: Any) -> Loss:
        """`output` is that of the last block."""
        return self._score(self._logits(output, batch), batch)

    def predict_from_output(self, output: Any, batch: Any) -> Any:
        logits, names = self._logits(output, batch), _names(self.model.spec.carried)
        with ops.autocast("float32"):
            if self.problem_type == REGRESSION:
                predictions = {"score": (logits.squeeze(1) if logits.shape[1] == 1 else logits).tolist()}
            elif self.problem_type == MULTI:
                predictions = {"probabilities": F.sigmoid(logits).tolist()}
            else:
                predictions = {"class": logits.argmax(axis=1).tolist(), "probabilities": F.softmax(logits).tolist()}
                predictions |= {"name": [names[index] for index in predictions["class"]]} if names else {}
        if part_of(batch, "labels") is None:
            return predictions
        return dataclasses.replace(self._score(logits, batch), predictions=predictions)

    def _logits(self, hidden: paddle.Tensor, batch: Any) -> paddle.Tensor:
        return self.model.outputs(hidden, self._inputs(batch)[0])["logits"]

    def _score(self, logits: paddle.Tensor, batch: Any) -> Loss:
        (rows, classes), metrics = logits.shape, {}
        with ops.autocast("float32"):
            labels = self._labels(batch, rows, classes)
            if (loss_fn := getattr(self, "loss_fn", None)) is not None:
                total = loss_fn(logits, labels) * rows
            elif self.problem_type == SINGLE:
                total = F.cross_entropy(logits, labels, reduction="sum")
            elif self.problem_type == MULTI:
                total = F.binary_cross_entropy_with_logits(logits, labels, reduction="sum") / classes
            else:
                total = (logits - labels).square().sum() / classes
            if self.problem_type == SINGLE:
                metrics["accuracy"] = (logits.argmax(axis=1) == labels).cast("float32").sum()
        self.feed_metrics(logits, labels)
        return Loss(total, float(rows), metrics)

    def _labels(self, batch: Any, rows: int, classes: int) -> paddle.Tensor:
        labels, is_single = needed_part(batch, "labels"), self.problem_type == SINGLE
        shapes = ([rows], [rows, 1]) if is_single or classes == 1 else ([rows, classes],)
        if list(labels.shape) not in shapes or (is_single and labels.is_floating_point()):
            raise DataError(
                f"The labels of {rows} rows are {labels.dtype} of shape {list(labels.shape)}, but {self.problem_type} "
                f"takes {'integers' if is_single else 'numbers'} of shape {shapes[0]}. "
                "Check Model.num_classes and problem_type."
            )

        def message(lowest: int, highest: int) -> str:
            return (
                f"The batch has the label {lowest if lowest < 0 else highest}, but the model's classes are 0 to "
                f"{classes - 1}. Fix the label, or set Model.num_classes."
            )

        if is_single:
            return bounds.checked(labels.cast("int64").reshape([rows]), classes, message)
        return labels.cast("float32").reshape([rows, classes])

    def evaluation_metrics(self) -> Any:
        by_problem = {SINGLE: class_metrics.of_classes, MULTI: class_metrics.of_labels}
        return {"scores": by_problem.get(self.problem_type, class_metrics.of_scores)}

    # Weights and checkpoints

    def pretrained_weights(self) -> TensorSource | None:
        """A classifier for another number of classes is left out, and the engine initialises a new one."""
        if (source := super().pretrained_weights()) is None:
            return None
        weights, count = Weights(), None if self._keys.get("new_head") else self.model.spec.num_classes
        for name, shape in source.shapes().items():
            if not name.startswith(("head.classifier.", "score.")) or shape[-1] == count:
                weights.take(name, source)
        return weights

    def _fitted(self, pretrained: Pretrained) -> TensorSource:
        spec, source = self.model.spec, starting_weights(pretrained)
        if isinstance(spec, BERT):
            return fit_encoder_weights(source, spec_of(pretrained, BERT), spec)
        trained = dataclasses.replace(_decoder_of(pretrained), tie_word_embeddings=True)
        body, weights = fit_language_weights(source, trained, spec.decoder), Weights()
        for name in body.shapes():
            weights.take(name, body)
        if "score.weight" in source.shapes():
            weights.take("score.weight", source)
        return weights

    def foreign_weights(self, path: Path) -> TensorSource | None:
        if isinstance(spec := self.model.spec, BERT):
            return super().foreign_weights(path)
        return fleetx_weights(path, spec.decoder) if is_fleetx_checkpoint(path) else None

    def architecture(self) -> dict[str, Any]:
        return super().architecture() | {"problem_type": self.problem_type, "classes": self._keys.get("classes")}


class ErnieSeqClsModule(SequenceClassificationModule):
    """PaddleFleetX's name. Its default family is ERNIE."""

    _default_family = "ERNIE"


class GPTFinetuneModule(SequenceClassificationModule):
    """PaddleFleetX's name. Its default family is GPT."""

    _default_family = "GPT"


def _decoder_of(pretrained: Pretrained) -> LanguageSpec:
    return pretrained.spec.decoder if isinstance(pretrained.spec, ClassifierSpec) else spec_of(pretrained, LanguageSpec)


def _names(config: Mapping[str, Any]) -> list[str]:
    """Empty where the classes have only numbers."""
    given = config.get("id2label") or {}
    names = [str(given[str(index)]) for index in range(len(given))]
    return [] if names[:1] == ["LABEL_0"] else names


def _naming(names: list[str]) -> dict[str, Any]:
    numbered = list(enumerate(names))
    return {"id2label": {str(i): name for i, name in numbered}, "label2id": {name: i for i, name in numbered}}


def _folded(names: list[str]) -> list[str]:
    return [name.casefold() for name in names]
