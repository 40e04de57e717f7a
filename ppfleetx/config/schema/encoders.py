"""The `Model` section for masked-language pretraining and for sequence classification."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, field_validator, model_validator

from ppfleetx.config.schema import limits
from ppfleetx.config.schema.model import LanguageKeys, ModelKeys, Probability
from ppfleetx.config.schema.section import Section


class EncoderOnlyKeys(ModelKeys):
    """What BERT and ERNIE have, and decoders lack."""

    type_vocab_size: limits.Vocabulary | None = None
    """Encoders: the kinds of token type. By default 2."""
    pad_token_id: NonNegativeInt | None = None
    """Encoders: a token whose embedding learns nothing from being an input. By default 0."""
    use_task_id: bool | None = None
    """ERNIE: add a task's embedding to every token. By default false."""
    task_type_vocab_size: limits.Vocabulary | None = None
    """ERNIE: the number of task embeddings. By default 3."""
    task_id: NonNegativeInt | None = None
    """ERNIE: the task whose embedding is added. By default 0."""
    num_hidden_layers: limits.Layers | None = None
    """Another name for `num_layers`."""
    intermediate_size: limits.Width | None = None
    """Another name for `ffn_hidden_size`."""


class MaskedLMKeys(EncoderOnlyKeys):
    """Masked-language pretraining of an encoder."""

    name: Any = None
    """`BERT` or `ERNIE`. By default that of `pretrained`, else BERT."""
    tokenizer: str | None = None
    """A tokenizer file, folder or hub name. By default that of `pretrained`, else the data's."""
    binary_head: bool | None = None
    """Also predict whether a row's second text follows its first. By default false. Also read from `Global`."""
    vocab_size: limits.Vocabulary | None = None
    """By default the tokenizer's."""
    hidden_size: limits.Width | None = None
    """The model's width. By default 768."""
    num_layers: limits.Layers | None = None
    """By default 12."""
    num_attention_heads: limits.Heads | None = None
    """By default 12."""
    ffn_hidden_size: limits.Width | None = None
    """By default 4 times the width."""
    max_position_embeddings: limits.Positions | None = None
    """The longest sequence. By default 512."""
    hidden_act: Literal["gelu", "gelu_tanh", "relu", "silu"] | None = None
    """By default `gelu`."""
    norm_epsilon: PositiveFloat | None = None
    """By default 1e-12."""
    hidden_dropout_prob: Probability | None = None
    """Dropout on the embeddings and on each block's two branches. By default 0.1."""
    attention_probs_dropout_prob: Probability | None = None
    """Dropout on attention weights. By default 0.1."""
    initializer_range: PositiveFloat | None = None
    """The standard deviation of new weights. By default 0.02."""


class SequenceLossKeys(Section):
    """A loss by its name in Paddle."""

    name: Literal["CrossEntropyLoss", "MSELoss"]
    """Classification, or regression."""


class SequenceLossesKeys(Section):
    """The older form of `problem_type`."""

    train: SequenceLossKeys
    eval: SequenceLossKeys | None = None

    @model_validator(mode="after")
    def _check_alike(self) -> SequenceLossesKeys:
        if self.eval not in (None, self.train):
            raise ValueError("train and eval must name the same loss")
        return self


class SequenceClassificationKeys(EncoderOnlyKeys, LanguageKeys):
    """Classification or regression of texts. It also takes the keys that describe a language model or an encoder."""

    without_effect: ClassVar[dict[str, str]] = {
        **{key: reason for key, reason in LanguageKeys.without_effect.items() if key != "type_vocab_size"},
        "metric": "accuracy, F1 and Matthews' correlation, or Pearson's and Spearman's, are always evaluated",
    }

    num_classes: limits.Vocabulary | None = None
    """The model's outputs; 1 is regression. By default the number of `classes`, or the pretrained head's, or 2."""
    classes: list[str | int] | None = Field(None, min_length=1)
    """The classes' names, in order. A row's label may then be a name."""
    problem_type: Literal["single_label_classification", "multi_label_classification", "regression"] | None = None
    """Softmax cross-entropy, a sigmoid for each class, or the squared error. By default it follows `num_classes`."""
    loss: SequenceLossesKeys | None = None
    classifier_dropout: Probability | None = None
    """Encoders: dropout before the classifier. By default `hidden_dropout_prob`."""
    new_head: bool | None = None
    """Start the classifier anew, even if the pretrained one has as many classes."""

    @field_validator("classes")
    @classmethod
    def _check_distinct(cls, classes: list[str | int]) -> list[str | int]:
        if len({str(name).casefold() for name in classes}) < len(classes):
            raise ValueError("must not name a class twice")
        return classes
