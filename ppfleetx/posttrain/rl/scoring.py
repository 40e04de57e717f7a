"""Language models that give one number for each token: critics and reward models."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import paddle
from paddle import nn

from ppfleetx import ops
from ppfleetx.distributed.plan import Plan
from ppfleetx.distributed.slices import TensorSource
from ppfleetx.models.blocks import Execution, written
from ppfleetx.models.causal_lm import CausalLM
from ppfleetx.models.language_module import CausalLMModule
from ppfleetx.models.layout import Weights
from ppfleetx.models.origin import spec_of
from ppfleetx.models.pretrained import Pretrained
from ppfleetx.models.spec import LanguageSpec
from ppfleetx.ops.layers import Linear


class ScoringModule(CausalLMModule):
    """A language model's backbone under a new layer of zeros."""

    def get_model(self) -> CausalLM:
        return _with_score(super().get_model())

    def scores(self, batch: Any) -> paddle.Tensor:
        """Of shape [batch, length]."""
        hidden = ops.to_float32(self.model.norm(self._run_layers(batch)))
        with ops.autocast("float32"):  # Advantages are small differences of these.
            return self.model.score(hidden).squeeze(-1)

    def parallel_plan(self) -> Plan:
        return dataclasses.replace(super().parallel_plan(), vocabulary=["embeddings.tokens"], head=["norm", "score"])

    def pretrained_weights(self) -> TensorSource | None:
        if (source := super().pretrained_weights()) is None:
            return None
        weights = Weights()
        weights.left_out = set(getattr(source, "left_out", ()))
        for name in source.shapes().keys() - {"head.weight"}:
            weights.take(name, source)
        weights.define("score.weight", (self.model.spec.hidden_size, 1), lambda box: np.zeros(box.shape, np.float32))
        return weights


class RewardModule(ScoringModule):
    """A published model for sequence classification, with one label."""

    def get_model(self) -> CausalLM:
        self._keys, self._last = written(self.configs["Model"]), None
        self._published = Pretrained(self._keys["pretrained"], scoring=True)
        self.tokenizer = self._published.tokenizer
        spec = spec_of(self._published, LanguageSpec)
        return _with_score(CausalLM(spec, Execution.from_config(self.configs, spec.num_layers)))

    def pretrained_weights(self) -> TensorSource:
        return self._published.weights()


def _with_score(model: CausalLM) -> CausalLM:
    del model.head
    zeros = paddle.ParamAttr(initializer=nn.initializer.Constant(0.0))
    model.score = Linear(model.spec.hidden_size, 1, bias=False, weight_attr=zeros)
    return model
