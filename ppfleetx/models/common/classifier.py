"""A decoder of any family with a linear layer `score` on its last token, as transformers' sequence classifiers are."""

from __future__ import annotations

import dataclasses
import re
from dataclasses import dataclass
from typing import Any

import paddle

from ppfleetx import ops
from ppfleetx.distributed.plan import Plan
from ppfleetx.errors import ConfigError
from ppfleetx.models.common.blocks import BlockSpec, Context, Execution, normal
from ppfleetx.models.common.causal_lm import CausalLM
from ppfleetx.models.common.padding import PaddedInputs
from ppfleetx.models.common.spec import LanguageSpec
from ppfleetx.models.hf.config_json import PublishedConfig
from ppfleetx.models.hf.weight_names import WeightMap, linear
from ppfleetx.models.registry import Family
from ppfleetx.ops.layers import Linear


def classifier_name(family: type[Family]) -> str:
    """Transformers' class for a classifier of this family."""
    return re.sub("ForCausalLM|LMHeadModel", "ForSequenceClassification", family.architectures[0])


@dataclass(frozen=True, kw_only=True)
class ClassifierSpec(Family):
    """It goes by the names of its decoder's family."""

    kind = "a sequence classifier"
    module = "SequenceClassificationModule"

    decoder: LanguageSpec
    num_classes: int

    def __post_init__(self) -> None:
        if self.decoder.reads_images:
            raise ConfigError(f"A {self.decoder.name} cannot be a sequence classifier. Use a model of text alone.")
        # A tied output layer has no weight of its own, and a classifier has no output layer.
        decoder = dataclasses.replace(self.decoder, tie_word_embeddings=True)
        names = {key: getattr(decoder, key) for key in ("name", "model_type", "base_prefix", "buffers")}
        vars(self).update(names, decoder=decoder, architectures=(classifier_name(type(decoder)),))

    @staticmethod
    def read(family: type[LanguageSpec], config: PublishedConfig) -> ClassifierSpec:
        classes, decoder = config.classes(), family.from_config(config)
        return ClassifierSpec(decoder=decoder, num_classes=classes, carried=decoder.carried)

    def __getattr__(self, name: str) -> Any:
        """The decoder's sizes and options."""
        if "decoder" not in vars(self):  # While it is copied.
            raise AttributeError(name)
        return getattr(self.decoder, name)

    def block(self, index: int = 0) -> BlockSpec:
        return self.decoder.block(index)

    @classmethod
    def read_config(cls, config: PublishedConfig) -> dict[str, Any]:
        raise TypeError("a classifier's config is read through its decoder's family: use ClassifierSpec.read")

    def write_config(self) -> dict[str, Any]:
        return self.decoder.write_config()

    def weight_map(self) -> WeightMap:
        score = linear("score", {"score": self.num_classes}, self.decoder.hidden_size, bias=False)
        return self.decoder.weight_map() | score

    def architecture(self) -> dict[str, Any]:
        return self.decoder.architecture() | {"num_classes": self.num_classes}


class DecoderClassifier(CausalLM):
    spec: ClassifierSpec  # type: ignore[assignment]

    def __init__(self, spec: ClassifierSpec, execution: Execution | None = None) -> None:
        decoder = spec.decoder
        super().__init__(decoder, execution)
        del self.head
        self.spec = spec
        self.score = Linear(
            decoder.hidden_size, spec.num_classes, bias=False, weight_attr=normal(decoder.initializer_range)
        )

    def forward(  # type: ignore[override]
        self, input_ids: paddle.Tensor, attention_mask: paddle.Tensor | None = None
    ) -> dict[str, paddle.Tensor]:
        """`logits` of shape [batch, classes]."""
        inputs = PaddedInputs(input_ids, attention_mask)
        return self.outputs(self.run_layers(inputs.ids, inputs.positions, self.context_of(inputs)), inputs)

    def embed(self, inputs: PaddedInputs) -> paddle.Tensor:
        return self.embeddings(inputs.ids, inputs.positions)

    def context_of(self, inputs: PaddedInputs) -> Context:
        return self.context(inputs.positions, inputs.starts)

    def outputs(self, hidden: paddle.Tensor, inputs: PaddedInputs) -> dict[str, paddle.Tensor]:
        last = inputs.last(hidden, self.spec.carried.get("pad_token_id", self.spec.decoder.padding_id))
        return {"logits": ops.to_float32(self.score(self.norm(last)))}

    def parallel_plan(self) -> Plan:
        plan = self.spec.decoder.plan()
        return dataclasses.replace(plan, vocabulary=["embeddings.tokens"], head=["norm", "score"])
