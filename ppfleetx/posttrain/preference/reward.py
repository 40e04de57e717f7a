"""Training a reward model on pairs, with the Bradley-Terry loss."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F

from ppfleetx import device, ops
from ppfleetx.config.schema.posttrain import RewardModelKeys
from ppfleetx.data.datasets.preference import PairBatch
from ppfleetx.distributed.slices import TensorSource
from ppfleetx.errors import ConfigError
from ppfleetx.log import notice
from ppfleetx.models.common.classifier import ClassifierSpec
from ppfleetx.models.hf.pretrained import Pretrained, config_file
from ppfleetx.models.hf.weight_names import Weights
from ppfleetx.posttrain.preference.pairs import PairModule
from ppfleetx.posttrain.rl.rewards import ScoringModule


class RewardModule(PairModule, ScoringModule):
    """An answer's reward is the score at its last token that is not padding, as in transformers.

    Checkpoints hold a `ForSequenceClassification` model with one label.
    """

    config_schema = RewardModelKeys
    settings: RewardModelKeys
    _continues_score = False

    def _find_pretrained(self) -> Pretrained | None:
        found = super()._find_pretrained()
        if found is None or not isinstance(found.spec, ClassifierSpec):
            return found
        if found.spec.num_classes != 1:
            raise ConfigError(
                f"{found.source} tells {found.spec.num_classes} classes apart, and a reward is one number. "
                "Name a language model or a reward model as Model.pretrained."
            )
        self._continues_score = True
        return Pretrained(found.source, scoring=True)

    def pretrained_weights(self) -> TensorSource | None:
        weights = super().pretrained_weights()
        if self._continues_score and isinstance(weights, Weights) and self._pretrained is not None:
            weights.take("score.weight", getattr(self._pretrained, "base", self._pretrained).weights())
        return weights

    def rewards(self, hidden: paddle.Tensor, batch: PairBatch) -> tuple[paddle.Tensor, dict[str, paddle.Tensor]]:
        rows, pad = self._read(batch), self._padding_id()
        columns = np.arange(rows.tokens.shape[1])
        ends = ((rows.loss_mask > 0) * (columns + 1)).max(axis=1, keepdims=True)
        last = (((columns <= ends) & (rows.tokens != pad)) * columns).max(axis=1)
        places = device.to_tensor(last + len(columns) * np.arange(len(last)))
        with ops.autocast("float32"):
            return self.model.score(paddle.gather(ops.to_float32(hidden).flatten(0, 1), places)).squeeze(-1), {}

    def pair_losses(self, chosen: paddle.Tensor, rejected: paddle.Tensor, batch: PairBatch) -> paddle.Tensor:
        centring = self.settings.center_rewards_coefficient * (chosen + rejected).square()
        return centring - F.log_sigmoid(chosen - rejected)

    def _padding_id(self) -> int | None:
        """Transformers needs one to score a batch. It is chosen as in TRL, but a reward model keeps its own."""
        own, tokenizer = self.model.spec.carried.get("pad_token_id"), self.tokenizer
        if self._continues_score or tokenizer is None:
            return own
        return next((one for one in (tokenizer.pad_id, own, tokenizer.eos_id) if one is not None), None)

    def forward(self, input_ids: paddle.Tensor, position_ids: paddle.Tensor | None = None) -> paddle.Tensor:  # type: ignore[override]
        """The score at every position."""
        hidden = ops.to_float32(self.model.hidden_states(input_ids, position_ids))
        with ops.autocast("float32"):
            return self.model.score(hidden).squeeze(-1)

    def sample_texts(self) -> Mapping[str, str]:
        if self.settings.sample_prompts:
            notice("Model.sample_prompts has no effect: a reward model writes no text.")
        return {}

    def extra_state(self) -> dict[str, Any]:
        return {}

    def architecture(self) -> dict[str, Any]:
        return super().architecture() | self._as_classifier().architecture()

    def checkpoint_files(self) -> Mapping[str, bytes]:
        files = {
            name: content for name, content in super().checkpoint_files().items() if name != "generation_config.json"
        }
        return files | {"config.json": config_file(self._as_classifier())}

    def _as_classifier(self) -> ClassifierSpec:
        labels = {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}, "pad_token_id": self._padding_id()}
        carried = {key: value for key, value in self.model.spec.carried.items() if key != "num_labels"} | labels
        return ClassifierSpec(
            decoder=dataclasses.replace(self.model.spec, carried=carried), num_classes=1, carried=carried
        )
