"""Mistral: Llama without biases, and with a sliding window in every layer."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from ppfleetx.models.common.blocks import BlockSpec
from ppfleetx.models.hf.config_json import PublishedConfig
from ppfleetx.models.llama.model import Llama
from ppfleetx.models.mistral import Keys


@dataclass(frozen=True, kw_only=True)
class Mistral(Llama):
    name = "Mistral"
    model_type = "mistral"
    architectures = ("MistralForCausalLM", "MistralModel")
    config_schema = Keys
    adjustable = Llama.adjustable | {"sliding_window"}

    sliding_window: int = 0

    def fixed(self) -> dict[str, Any]:
        return super().fixed() | {"attention_bias": False, "mlp_bias": False}

    def block(self, index: int = 0) -> BlockSpec:
        return replace(super().block(index), window=self.sliding_window or None)

    @classmethod
    def read_config(cls, config: PublishedConfig) -> dict[str, Any]:
        config.assume(sliding_window=4096, num_key_value_heads=8, max_position_embeddings=131072)
        config.only("attention_bias", False)
        config.only("mlp_bias", False)
        config.only("layer_types")  # With it, transformers loads another architecture.
        window = 0 if config.peek("sliding_window") is None else config.count("sliding_window")
        return super().read_config(config) | {"sliding_window": window}

    def write_config(self) -> dict[str, Any]:
        return super().write_config() | {"sliding_window": self.sliding_window or None}
