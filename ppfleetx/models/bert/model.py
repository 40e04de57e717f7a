"""BERT and ERNIE: their specs under the names of the `Model` keys, and their form in transformers."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from ppfleetx.errors import ConfigError
from ppfleetx.models.common.blocks import BlockSpec
from ppfleetx.models.hf.config_json import PublishedConfig, activation_name
from ppfleetx.models.hf.weight_names import BlockNames, Piece, WeightMap, linear, norm
from ppfleetx.models.registry import Family, family_named

_HEADS = ("ForPreTraining", "ForMaskedLM", "ForSequenceClassification", "Model")
_OLDER_NAMES = {
    "LayerNorm.gamma": "LayerNorm.weight",
    "LayerNorm.beta": "LayerNorm.bias",
    "predictions.decoder.bias": "predictions.bias",
}


@dataclass(frozen=True, kw_only=True)
class BERT(Family):
    """Blocks with a norm after each residual sum, and attention over the whole row."""

    name = "BERT"
    model_type = "bert"
    architectures = tuple(f"Bert{head}" for head in _HEADS)
    base_prefix = "bert."
    buffers = r".*\b(position_ids|token_type_ids|predictions\.decoder\.weight)"
    harmless = (
        *("directionality", "sbert_ce_default_activation_function", "sentence_transformers"),
        *(f"pooler_{key}" for key in ("fc_size", "num_attention_heads", "num_fc_layers", "size_per_head", "type")),
    )
    training_only = frozenset(
        {"hidden_dropout_prob", "attention_probs_dropout_prob", "classifier_dropout"}
        | {"initializer_range", "pad_token_id"}
    )
    adjustable = frozenset({"hidden_act", "norm_epsilon", "pooler", "masked_lm", "binary_head", "num_classes"})
    kind = "an encoder"
    module = "MaskedLMModule or SequenceClassificationModule"

    vocab_size: int
    hidden_size: int = 768
    num_layers: int = 12
    num_attention_heads: int = 12
    ffn_hidden_size: int = 3072
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    hidden_act: str = "gelu"
    norm_epsilon: float = 1e-12
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    classifier_dropout: float | None = None
    initializer_range: float = 0.02
    pad_token_id: int | None = 0
    """A token whose embedding learns nothing from being an input."""

    pooler: bool = False
    masked_lm: bool = False
    binary_head: bool = False
    """A head that tells whether a row's second text follows its first."""
    num_classes: int = 0

    @property
    def max_positions(self) -> int:
        return self.max_position_embeddings

    @property
    def task_types(self) -> tuple[int, int] | None:
        """The number of task embeddings, and the one that is added to every token."""
        return None

    def block(self, index: int = 0) -> BlockSpec:
        return BlockSpec(
            width=self.hidden_size,
            heads=self.num_attention_heads,
            kv_heads=self.num_attention_heads,
            head_dim=self.hidden_size // self.num_attention_heads,
            ffn_width=self.ffn_hidden_size,
            activation=self.hidden_act,
            epsilon=self.norm_epsilon,
            causal=False,
            init_std=self.initializer_range,
            output_init_std=self.initializer_range,
            residual_dropout=self.hidden_dropout_prob,
            attention_dropout=self.attention_probs_dropout_prob,
        )

    def with_heads(self, masked_lm: bool = False, binary_head: bool = False, num_classes: int = 0) -> BERT:
        pooler = binary_head or num_classes > 0
        return dataclasses.replace(
            self, pooler=pooler, masked_lm=masked_lm, binary_head=binary_head, num_classes=num_classes
        )

    @classmethod
    def read_config(cls, config: PublishedConfig) -> dict[str, Any]:
        config.only("position_embedding_type", "absolute")
        config.only("is_decoder", False)
        config.only("tie_word_embeddings", True)
        config.assume(pad_token_id=0)
        width, heads = config.count("hidden_size", 768), config.count("num_attention_heads", 12)
        if width % heads:
            config.wrong("num_attention_heads", heads, f"a divisor of hidden_size ({width})")
        head = _HEADS[cls.architectures.index((config.peek("architectures") or cls.architectures)[-1])]
        has_dropout = config.peek("classifier_dropout") is not None
        return {
            "vocab_size": config.count("vocab_size", 30522),
            "hidden_size": width,
            "num_layers": config.count("num_hidden_layers", 12),
            "num_attention_heads": heads,
            "ffn_hidden_size": config.count("intermediate_size", 3072),
            "max_position_embeddings": config.count("max_position_embeddings", 512),
            "type_vocab_size": config.count("type_vocab_size", 2),
            "hidden_act": config.activation("hidden_act", "gelu"),
            "norm_epsilon": config.positive("layer_norm_eps", 1e-12),
            "hidden_dropout_prob": config.probability("hidden_dropout_prob", 0.1),
            "attention_probs_dropout_prob": config.probability("attention_probs_dropout_prob", 0.1),
            "classifier_dropout": config.probability("classifier_dropout", 0.0) if has_dropout else None,
            "initializer_range": config.positive("initializer_range", 0.02),
            "pad_token_id": config.take("pad_token_id"),
            "pooler": head in ("ForPreTraining", "ForSequenceClassification"),
            "masked_lm": head in ("ForPreTraining", "ForMaskedLM"),
            "binary_head": head == "ForPreTraining",
            "num_classes": config.classes() if head == "ForSequenceClassification" else 0,
        }

    def write_config(self) -> dict[str, Any]:
        held = (self.binary_head, self.masked_lm, self.num_classes > 0, True)
        return {
            "architectures": [self.architectures[held.index(True)]],
            "vocab_size": self.vocab_size,
            "hidden_size": self.hidden_size,
            "num_hidden_layers": self.num_layers,
            "num_attention_heads": self.num_attention_heads,
            "intermediate_size": self.ffn_hidden_size,
            "max_position_embeddings": self.max_positions,
            "type_vocab_size": self.type_vocab_size,
            "hidden_act": activation_name(self.hidden_act),
            "layer_norm_eps": self.norm_epsilon,
            "hidden_dropout_prob": self.hidden_dropout_prob,
            "attention_probs_dropout_prob": self.attention_probs_dropout_prob,
            "classifier_dropout": self.classifier_dropout,
            "initializer_range": self.initializer_range,
            "pad_token_id": self.pad_token_id,
        }

    def weight_map(self) -> WeightMap:
        width, base = self.hidden_size, self.base_prefix
        tables = {
            "tokens": ("word", self.vocab_size),
            "positions": ("position", self.max_positions),
            "types": ("token_type", self.type_vocab_size),
        }
        tables |= {"tasks": ("task_type", self.task_types[0])} if self.task_types else {}
        table = {
            f"embeddings.{ours}.weight": [Piece(f"{base}embeddings.{theirs}_embeddings.weight", (rows, width))]
            for ours, (theirs, rows) in tables.items()
        }
        blocks = BlockNames(
            f"{base}encoder.layer",
            "attention.output.LayerNorm",
            [f"attention.self.{part}" for part in ("query", "key", "value")],
            "attention.output.dense",
            "output.LayerNorm",
            ["intermediate.dense"],
            "output.dense",
        )
        table |= norm("embeddings.norm", f"{base}embeddings.LayerNorm", width)
        table |= blocks.weight_map(self.block, self.num_layers)
        if self.pooler:
            table |= linear("head.pooler", {f"{base}pooler.dense": width}, width, bias=True)
        if self.masked_lm:
            table |= linear("head.transform", {"cls.predictions.transform.dense": width}, width, bias=True)
            table |= norm("head.norm", "cls.predictions.transform.LayerNorm", width)
            table["head.bias"] = [Piece("cls.predictions.bias", (self.vocab_size,))]
        if self.binary_head:
            table |= linear("head.binary", {"cls.seq_relationship": 2}, width, bias=True)
        if self.num_classes:
            table |= linear("head.classifier", {"classifier": self.num_classes}, width, bias=True)
        return table

    def current_name(self, stored: str) -> str:
        older = next((ending for ending in _OLDER_NAMES if stored.endswith(ending)), None)
        return stored if older is None else stored.removesuffix(older) + _OLDER_NAMES[older]

    def as_stored(self, names: Collection[str]) -> BERT:
        """Published files often hold the heads of pretraining, whichever class their config names."""
        return dataclasses.replace(
            self,
            pooler=self.pooler or any(name.endswith("pooler.dense.weight") for name in names),
            masked_lm=self.masked_lm or "cls.predictions.transform.dense.weight" in names,
            binary_head=self.binary_head or "cls.seq_relationship.weight" in names,
        )

    def check(self) -> None:
        if self.hidden_size % self.num_attention_heads:
            raise ConfigError(
                f"Model.num_attention_heads ({self.num_attention_heads}) must divide Model.hidden_size "
                f"({self.hidden_size})."
            )
        if self.task_types and self.task_types[1] >= self.task_types[0]:
            raise ConfigError(f"Model.task_id must be below Model.task_type_vocab_size ({self.task_types[0]}).")


@dataclass(frozen=True, kw_only=True)
class ERNIE(BERT):
    """ERNIE 1.0 to 3.0: BERT, and with `use_task_id` a further embedding."""

    name = "ERNIE"
    model_type = "ernie"
    architectures = tuple(f"Ernie{head}" for head in _HEADS)
    base_prefix = "ernie."
    adjustable = BERT.adjustable | {"task_id"}

    use_task_id: bool = False
    task_type_vocab_size: int = 3
    task_id: int = 0

    @property
    def task_types(self) -> tuple[int, int] | None:
        return (self.task_type_vocab_size, self.task_id) if self.use_task_id else None

    @classmethod
    def read_config(cls, config: PublishedConfig) -> dict[str, Any]:
        return super().read_config(config) | {
            "use_task_id": config.switch("use_task_id", False),
            "task_type_vocab_size": config.count("task_type_vocab_size", 3),
            "task_id": config.take("ppfleetx_task_id", 0),
        }

    def write_config(self) -> dict[str, Any]:
        tasks = {"use_task_id": self.use_task_id, "task_type_vocab_size": self.task_type_vocab_size}
        return super().write_config() | tasks | ({"ppfleetx_task_id": self.task_id} if self.task_id else {})

    def why_unconvertible(self) -> str | None:
        if self.use_task_id and self.task_id:
            return f"was trained with task_id {self.task_id}, where transformers would use 0. Use --to pdparams."
        return None


_NO_KEYS = {"carried", "pooler", "masked_lm", "binary_head", "num_classes"}
ENCODER_KEYS = frozenset(field.name for field in dataclasses.fields(ERNIE)) - _NO_KEYS
"""The `Model` keys that describe an encoder without its heads."""


def encoder_spec(keys: Mapping[str, Any], base: BERT | None, default: str) -> BERT:
    """The written keys, over a pretrained model's spec or the defaults of the family, which is by default `default`."""
    family = family_named(keys.get("name", default if base is None else base.name))
    if not issubclass(family, BERT):
        raise ConfigError(f"Model.name: {family.name} is {family.kind}, which only {family.module} can run.")
    if base is not None and family.name != base.name:
        raise ConfigError(f"Model.name is {family.name}, but the pretrained model is a {base.name}. Remove Model.name.")
    values = {key: value for key, value in keys.items() if key in ENCODER_KEYS}
    if foreign := sorted(values.keys() - {field.name for field in dataclasses.fields(family)}):
        raise ConfigError(f"Model.{foreign[0]} is no key of {family.name}. Remove it, or set Model.name to ERNIE.")
    if base is not None:
        spec = dataclasses.replace(base, **values)
    elif "vocab_size" not in values:
        raise ConfigError("Model.vocab_size is not set. Set it, or Model.tokenizer, or Model.pretrained.")
    else:
        spec = family(**{"ffn_hidden_size": 4 * values.get("hidden_size", 768), **values})
    spec.check()
    return spec
