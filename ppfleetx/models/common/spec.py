"""What a language model is: its sizes and options under the names of the `Model` keys, and the parts made of them."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from paddle import nn

from ppfleetx.config.messages import check
from ppfleetx.config.modules import FAMILIES, reads
from ppfleetx.data.text.tokenizer import Tokenizer
from ppfleetx.distributed.plan import Plan
from ppfleetx.errors import ConfigError
from ppfleetx.models.common.blocks import MLP, Attention, Block, BlockSpec, Embeddings, Execution, plan_of_blocks
from ppfleetx.models.common.rotary import check_scaling
from ppfleetx.models.registry import Family, families, family_named


@dataclass(frozen=True, kw_only=True)
class LanguageSpec(Family):
    """The base of every family of decoders. The defaults are Llama's."""

    kind = "a language model"
    module = "CausalLMModule"
    training_only = frozenset(
        {"hidden_dropout_prob", "embedding_dropout_prob", "attention_probs_dropout_prob"}
        | {"initializer_range", "padding_id", "eos_ids"}
    )
    adjustable = frozenset({"hidden_act", "norm_epsilon", "rope_theta", "rope_scaling"})
    learned_positions: ClassVar[bool] = False
    reads_images: ClassVar[bool] = False
    """Whether it has `build_vision`, `check_tiles` and an `image_token_id`."""
    layer_lists: ClassVar[tuple[str, ...]] = ()
    """Fields that list layers. They follow a lower `num_layers`."""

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

    @property
    def max_positions(self) -> int:
        return self.max_position_embeddings

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads

    @property
    def embedding_scale(self) -> float:
        return 1.0

    @functools.cached_property
    def block_counts(self) -> Counter[BlockSpec]:
        return Counter(map(self.block, range(self.num_layers)))

    # Defaults and checks

    @classmethod
    def default_ffn_size(cls, width: int) -> int:
        """Three matrices with about as many weights as two of 4 times the width."""
        return math.ceil(width * 8 / 3 / 64) * 64

    def overridden(self, values: Mapping[str, Any]) -> LanguageSpec:
        """With the `Model` keys that a config writes."""
        layers, lists = values.get("num_layers", self.num_layers), {}
        for key in self.layer_lists:
            if (last := max(values.get(key) or [0])) >= layers:
                raise ConfigError(f"Model.{key} names layer {last}, but the layers are 0 to {layers - 1}.")
            if (listed := values.get(key, getattr(self, key))) is not None:
                lists[key] = tuple(sorted({index for index in listed if index < layers}))
        return dataclasses.replace(self, **{**values, **lists})

    def for_tokenizer(self, tokenizer: Tokenizer) -> LanguageSpec:
        """With any fields that follow from it."""
        return self

    def fixed(self) -> dict[str, Any]:
        """Fields that can have only one value in this family."""
        return {}

    def check(self) -> None:
        for key, value in self.fixed().items():
            if getattr(self, key) != value:
                raise ConfigError(
                    f"Model.{key} is {getattr(self, key)}, but this {self.name} can only have {value}. "
                    "Remove the key, or choose another family with Model.name."
                )
        if (heads := self.num_attention_heads) % self.kv_heads:
            raise ConfigError(
                f"Model.num_key_value_heads ({self.kv_heads}) must divide Model.num_attention_heads ({heads})."
            )
        if self.rope_theta is not None and self.head_dim % 2:
            raise ConfigError(f"Model.head_dim is {self.head_dim}, but rotary positions need an even number.")
        if self.rope_scaling:
            check_scaling(self.rope_scaling)

    # Parts

    def block(self, index: int = 0) -> BlockSpec:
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
            rms_norm=True,
            gated=True,
            qkv_bias=self.attention_bias,
            out_bias=self.attention_bias,
            mlp_bias=self.mlp_bias,
            residual_dropout=self.hidden_dropout_prob,
            attention_dropout=self.attention_probs_dropout_prob,
        )

    def build_vision(self, execution: Execution) -> nn.Layer:
        """A layer from tiles, or None for as little work as touches every weight, to a row for each image token."""
        raise NotImplementedError

    def build_embeddings(self) -> nn.Layer:
        positions = self.max_positions if self.learned_positions else None
        options = self.initializer_range, self.embedding_dropout_prob, self.padding_id, self.embedding_scale
        return Embeddings(self.vocab_size, self.hidden_size, positions, *options)

    def build_norm(self) -> nn.Layer:
        return self.block().norm()

    def build_attention(self, index: int, execution: Execution) -> nn.Layer:
        return Attention(self.block(index), index, execution)

    def build_mlp(self, index: int) -> nn.Layer:
        return MLP(self.block(index))

    def build_block(self, index: int, execution: Execution) -> nn.Layer:
        parts = self.build_norm(), self.build_attention(index, execution), self.build_norm(), self.build_mlp(index)
        return Block(*parts, recompute=execution.recompute_of(index), dropout=self.hidden_dropout_prob)

    def plan(self) -> Plan:
        counts = ("num_attention_heads", "num_key_value_heads", "ffn_hidden_size")
        divisible = {f"Model.{key}": getattr(self, key) for key in counts}
        vocabulary = ["embeddings.tokens", "head"]
        return plan_of_blocks(self.block(), divisible=divisible, head=["norm", "head"], vocabulary=vocabulary)


_SHARED_KEYS = frozenset(field.name for field in dataclasses.fields(LanguageSpec))
SIZE_KEYS = _SHARED_KEYS - LanguageSpec.training_only


def spec_keys() -> set[str]:
    """The `Model` keys that describe a language model of any family."""
    return {"name", *_SHARED_KEYS}.union(*map(_added_keys, families()))


def _added_keys(family: type[Family]) -> set[str]:
    return set(getattr(family.config_schema, "model_fields", ()))


def language_spec(keys: Mapping[str, Any], base: LanguageSpec | None = None, module: type = object) -> LanguageSpec:
    """The written `Model` keys, over a pretrained model's spec or the family's defaults. `module` may read others."""
    family = family_named(keys.get("name", "GPT" if base is None else base.name))
    if base is not None and family.name != base.name:
        raise ConfigError(f"Model.name is {family.name}, but the pretrained model is a {base.name}. Remove Model.name.")
    if not issubclass(family, LanguageSpec):
        raise ConfigError(f"Model.name: {family.name} is {family.kind}, which only {family.module} can run.")
    values = {key: value for key, value in keys.items() if key in _SHARED_KEYS}
    if "rope_scaling" in values:
        values["rope_scaling"] = {key: value for key, value in values["rope_scaling"].items() if value is not None}
    if family.config_schema is not None:
        added = {key: keys[key] for key in keys.keys() & _added_keys(family)}
        values |= check(family.config_schema, added, "Model").model_dump(exclude_unset=True)
    for key in sorted(keys.keys() & spec_keys() - {"name", *values}):
        if not reads(module, key):
            raise ConfigError(f"Model.{key} is no key of {family.name}. Remove it, or set another Model.name.")
    spec = (base or _from_scratch(family, values)).overridden(values)
    unit = keys.get("vocab_size_divisible_unit", 1)
    spec = dataclasses.replace(spec, vocab_size=math.ceil(spec.vocab_size / unit) * unit)
    spec.check()
    if spec.name not in FAMILIES:
        spec.check_saved_whole()
    return spec


def _from_scratch(family: type[LanguageSpec], values: dict[str, Any]) -> LanguageSpec:
    if "vocab_size" not in values:
        raise ConfigError("Model.vocab_size is not set. Set it, or Model.tokenizer, or Model.pretrained.")
    values = {"hidden_size": 768, "num_layers": 12, "num_attention_heads": 12, **values}
    width, heads = values["hidden_size"], values["num_attention_heads"]
    if "head_dim" not in values and width % heads:
        raise ConfigError(f"Model.num_attention_heads ({heads}) must divide Model.hidden_size ({width}).")
    derived = {
        "num_key_value_heads": heads,
        "head_dim": width // heads,
        "ffn_hidden_size": family.default_ffn_size(width),
    }
    return family(**derived | values)
