"""Gemma 3's text model: windows in most layers, norms on both sides of each branch, a gated GELU, scaled embeddings."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from paddle import nn

from ppfleetx.models.common.blocks import Block, BlockSpec, Execution
from ppfleetx.models.gemma3 import Keys
from ppfleetx.models.hf.config_json import PublishedConfig
from ppfleetx.models.hf.weight_names import WeightMap, norm
from ppfleetx.models.llama.model import Llama

_FULL, _SLIDING = "full_attention", "sliding_attention"
_ACTIVATIONS = {"gelu_tanh": "gelu_pytorch_tanh"}


@dataclass(frozen=True, kw_only=True)
class Gemma3(Llama):
    name = "Gemma3"
    model_type = "gemma3_text"
    architectures = ("Gemma3ForCausalLM", "Gemma3TextModel")
    config_schema = Keys
    harmless = ("cache_implementation",)
    adjustable = Llama.adjustable | {"sliding_window", "rope_local_theta"}
    layer_lists = ("full_attention_layers",)
    block_names = replace(Llama.block_names, mlp_norm="pre_feedforward_layernorm")

    hidden_act: str = "gelu_tanh"
    tie_word_embeddings: bool = True
    rope_theta: float | None = 1e6
    sliding_window: int = 4096
    full_attention_layers: tuple[int, ...] | None = None
    rope_local_theta: float = 10000.0
    query_pre_attn_scalar: int | None = None

    @property
    def embedding_scale(self) -> float:
        return math.sqrt(self.hidden_size)

    @property
    def _full_layers(self) -> tuple[int, ...]:
        given = self.full_attention_layers
        return tuple(range(5, self.num_layers, 6)) if given is None else given

    def fixed(self) -> dict[str, Any]:
        return {"mlp_bias": False}

    def architecture(self) -> dict[str, Any]:
        return super().architecture() | {
            "sliding_window": self.sliding_window or self.max_positions,
            "full_attention_layers": self._full_layers,
            "query_pre_attn_scalar": self.query_pre_attn_scalar or self.head_dim,
        }

    def block(self, index: int = 0) -> BlockSpec:
        block = replace(super().block(index), qk_norm=True, offset_norm=True)
        block = replace(block, attention_scale=(self.query_pre_attn_scalar or self.head_dim) ** -0.5)
        if index in self._full_layers:
            return block
        return replace(block, window=self.sliding_window or None, own_rope_theta=self.rope_local_theta)

    def build_block(self, index: int, execution: Execution) -> nn.Layer:
        parts = self.build_norm(), self.build_attention(index, execution), self.build_norm(), self.build_mlp(index)
        options: dict[str, Any] = {"recompute": execution.recompute_of(index), "dropout": self.hidden_dropout_prob}
        return Block(*parts, out_norms=(self.build_norm(), self.build_norm()), **options)

    @classmethod
    def read_config(cls, config: PublishedConfig) -> dict[str, Any]:
        config.assume(vocab_size=262208, num_key_value_heads=4, head_dim=256, max_position_embeddings=131072)
        config.assume(tie_word_embeddings=True, pad_token_id=0, rope_theta=1e6)
        for key in ("final_logit_softcapping", "attn_logit_softcapping"):
            config.only(key)
        config.only("use_bidirectional_attention", False)
        config.only("mlp_bias", False)
        config.take("hidden_act")  # Transformers reads only the next.
        own = {
            "hidden_act": config.activation("hidden_activation", "gelu_pytorch_tanh"),
            "sliding_window": config.count("sliding_window", 4096),
            "query_pre_attn_scalar": config.count("query_pre_attn_scalar", 256),
            "rope_local_theta": _read_local_theta(config),
        }
        kinds, pattern = config.take("layer_types"), config.count("sliding_window_pattern", 6)
        fields = super().read_config(config)
        layers = range(fields["num_layers"])
        kinds = [_SLIDING if (index + 1) % pattern else _FULL for index in layers] if kinds is None else kinds
        if not isinstance(kinds, list) or len(kinds) != len(layers) or any(k not in (_FULL, _SLIDING) for k in kinds):
            config.wrong("layer_types", kinds, f"{_FULL} or {_SLIDING} for each layer")
        return fields | own | {"full_attention_layers": tuple(index for index in layers if kinds[index] == _FULL)}

    def write_config(self) -> dict[str, Any]:
        config = {key: value for key, value in super().write_config().items() if key != "hidden_act"}
        return config | {
            "hidden_activation": _ACTIVATIONS.get(self.hidden_act, self.hidden_act),
            "sliding_window": self.sliding_window or self.max_positions,
            "layer_types": [_FULL if index in self._full_layers else _SLIDING for index in range(self.num_layers)],
            "query_pre_attn_scalar": self.query_pre_attn_scalar or self.head_dim,
            "rope_local_base_freq": self.rope_local_theta,
            "pad_token_id": self.padding_id,
        }

    def weight_map(self) -> WeightMap:
        table = super().weight_map()
        for index in range(self.num_layers):
            for ours, theirs in (("attention", "attention"), ("mlp", "feedforward")):
                names = f"layers.{index}.{ours}_out_norm", f"model.layers.{index}.post_{theirs}_layernorm"
                table |= norm(*names, self.hidden_size, bias=False)
        return table


def _read_local_theta(config: PublishedConfig) -> float:
    """It leaves the full layers' `rope_parameters` in the form that Llama has."""
    by_kind, theta = config.take("rope_parameters", {}), config.take("rope_local_base_freq", 10000.0)
    fits = isinstance(by_kind, dict) and all(isinstance(part, dict | None) for part in by_kind.values())
    if not fits or by_kind.keys() - {_FULL, _SLIDING}:
        config.wrong("rope_parameters", by_kind, f"an object for {_FULL} and one for {_SLIDING}")
    config.assume(rope_parameters=by_kind.get(_FULL))
    local = {"rope_type": "default", "rope_theta": theta} | (by_kind.get(_SLIDING) or {})
    if len(local) > 2 or local["rope_type"] != "default":
        config.refuse(f"rope_parameters.{_SLIDING}", by_kind[_SLIDING], "rope_type default, with a rope_theta")
    return config.as_positive(f"rope_parameters.{_SLIDING}.rope_theta", local["rope_theta"])
