"""What a language model is: its sizes and options, under the names of the `Model` keys."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ppfleetx.errors import ConfigError
from ppfleetx.models.common.blocks import BlockSpec

_GPT_DEFAULTS = {
    "max_position_embeddings": 512,
    "hidden_act": "gelu_tanh",
    "norm_epsilon": 1e-5,
    "tie_word_embeddings": True,
    "attention_bias": True,
    "mlp_bias": True,
    "rope_theta": None,
    "hidden_dropout_prob": 0.1,
    "attention_probs_dropout_prob": 0.1,
}
_ONLY_FOR_TRAINING = {
    "hidden_dropout_prob",
    "embedding_dropout_prob",
    "attention_probs_dropout_prob",
    "initializer_range",
    "padding_id",
}
_LLAMA3_KEYS = ("low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


@dataclass(frozen=True)
class LanguageSpec:
    """The defaults are Llama's."""

    name: str
    vocab_size: int
    hidden_size: int
    num_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    ffn_hidden_size: int
    max_position_embeddings: int = 2048
    hidden_act: str = "silu"
    norm_epsilon: float = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_theta: float | None = 10000.0
    rope_scaling: dict[str, Any] | None = None
    hidden_dropout_prob: float = 0.0
    embedding_dropout_prob: float = 0.0
    attention_probs_dropout_prob: float = 0.0
    initializer_range: float = 0.02
    padding_id: int | None = None
    """A token whose embedding learns nothing from being an input."""
    eos_ids: tuple[int, ...] = ()
    carried: dict[str, Any] = field(default_factory=dict)
    """Keys of a published config.json that mean nothing here, and are written back with the model."""

    @property
    def max_positions(self) -> int:
        return self.max_position_embeddings

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads

    @property
    def is_gpt(self) -> bool:
        return self.name == "GPT"

    def architecture(self) -> dict[str, Any]:
        left_out = _ONLY_FOR_TRAINING | {"eos_ids", "carried"}
        return {key: value for key, value in dataclasses.asdict(self).items() if key not in left_out}

    def block(self) -> BlockSpec:
        return BlockSpec(
            width=self.hidden_size,
            heads=self.num_attention_heads,
            kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim,
            ffn_width=self.ffn_hidden_size,
            activation=self.hidden_act,
            epsilon=self.norm_epsilon,
            causal=True,
            init_std=self.initializer_range,
            output_init_std=self.initializer_range / math.sqrt(2 * self.num_layers),
            rms_norm=not self.is_gpt,
            gated=not self.is_gpt,
            qk_norm=self.name == "Qwen3",
            qkv_bias=self.attention_bias,
            out_bias=self.attention_bias and self.name != "Qwen2",
            mlp_bias=self.mlp_bias,
            residual_dropout=self.hidden_dropout_prob,
            attention_dropout=self.attention_probs_dropout_prob,
        )


SPEC_KEYS = frozenset(entry.name for entry in dataclasses.fields(LanguageSpec))
SIZE_KEYS = SPEC_KEYS - _ONLY_FOR_TRAINING - {"name"}


def language_spec(keys: Mapping[str, Any], base: LanguageSpec | None = None) -> LanguageSpec:
    """The written `Model` keys, over a pretrained model's spec or the family's defaults."""
    values = {key: value for key, value in keys.items() if key in SPEC_KEYS}
    if values.get("name") == "GPT-cn":
        values["name"] = "GPT"
    if "rope_scaling" in values:
        values["rope_scaling"] = {key: value for key, value in values["rope_scaling"].items() if value is not None}
    if base is not None and values.get("name", base.name) != base.name:
        raise ConfigError(
            f"Model.name is {values['name']}, but the pretrained model is a {base.name}. Remove Model.name."
        )
    if base is None:
        values = _with_defaults(values)
    if "hidden_dropout_prob" in values and (base.name if base else values["name"]) == "GPT":
        values.setdefault("embedding_dropout_prob", values["hidden_dropout_prob"])
    spec = LanguageSpec(**values) if base is None else dataclasses.replace(base, **values)
    unit = keys.get("vocab_size_divisible_unit", 1)
    spec = dataclasses.replace(spec, vocab_size=math.ceil(spec.vocab_size / unit) * unit)
    _check(spec)
    return spec


def _with_defaults(values: dict[str, Any]) -> dict[str, Any]:
    if "vocab_size" not in values:
        raise ConfigError("Model.vocab_size is not set. Set it, or Model.tokenizer, or Model.pretrained.")
    values = {"name": "GPT", "hidden_size": 768, "num_layers": 12, "num_attention_heads": 12, **values}
    width, heads = values["hidden_size"], values["num_attention_heads"]
    if "head_dim" not in values and width % heads:
        raise ConfigError(f"Model.num_attention_heads ({heads}) must divide Model.hidden_size ({width}).")
    defaults: dict[str, Any] = {"num_key_value_heads": heads, "head_dim": width // heads}
    if values["name"] == "GPT":
        defaults |= _GPT_DEFAULTS | {"ffn_hidden_size": 4 * width}
    else:  # Three matrices with about as many weights as GPT's two.
        defaults |= {"ffn_hidden_size": math.ceil(width * 8 / 3 / 64) * 64, "attention_bias": values["name"] == "Qwen2"}
    return defaults | values


def _check(spec: LanguageSpec) -> None:
    heads = spec.num_attention_heads
    fixed: dict[str, Any] = {"hidden_act": "silu"}
    if spec.is_gpt:
        fixed = {key: _GPT_DEFAULTS.get(key) for key in ("attention_bias", "mlp_bias", "rope_theta", "rope_scaling")}
        fixed |= {"num_key_value_heads": heads, "head_dim": spec.hidden_size // heads}
    elif spec.name != "Llama":
        fixed |= {"mlp_bias": False} | ({"attention_bias": True} if spec.name == "Qwen2" else {})
    for key, value in fixed.items():
        if getattr(spec, key) != value:
            raise ConfigError(
                f"Model.{key} is {getattr(spec, key)}, but this {spec.name} can only have {value}. "
                "Remove the key, or choose another family with Model.name."
            )
    if heads % spec.num_key_value_heads:
        raise ConfigError(
            f"Model.num_key_value_heads ({spec.num_key_value_heads}) must divide Model.num_attention_heads ({heads})."
        )
    if not spec.is_gpt and spec.head_dim % 2:
        raise ConfigError(f"Model.head_dim is {spec.head_dim}, but rotary positions need an even number.")
    scaling = spec.rope_scaling or {}
    for key in _LLAMA3_KEYS if scaling else ():
        if (key in scaling) != (scaling["rope_type"] == "llama3"):
            raise ConfigError(f"Model.rope_scaling.{key} must be set if, and only if, rope_type is llama3.")
    if scaling.get("low_freq_factor", 0) >= scaling.get("high_freq_factor", 1):
        raise ConfigError("Model.rope_scaling.low_freq_factor must be less than high_freq_factor.")
