"""Qwen2 is Llama with biases on q, k and v. Qwen3 has a norm on each head's q and k in their place."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from ppfleetx.models.common.blocks import BlockSpec
from ppfleetx.models.hf.config_json import PublishedConfig
from ppfleetx.models.llama.model import Llama


class _Qwen(Llama):
    def fixed(self) -> dict[str, Any]:
        return super().fixed() | {"mlp_bias": False}

    @classmethod
    def read_config(cls, config: PublishedConfig) -> dict[str, Any]:
        window, first_windowed = config.take("sliding_window"), config.take("max_window_layers", 28)
        if config.switch("use_sliding_window", False) and first_windowed != config.peek("num_hidden_layers"):
            config.refuse("use_sliding_window", True, f"full attention in every layer, not a window of {window}")
        config.only("mlp_bias", False)
        config.assume(max_position_embeddings=config.count("max_position_embeddings", 32768))
        return super().read_config(config)


@dataclass(frozen=True, kw_only=True)
class Qwen2(_Qwen):
    name = "Qwen2"
    model_type = "qwen2"
    architectures = ("Qwen2ForCausalLM", "Qwen2Model")

    attention_bias: bool = True

    def fixed(self) -> dict[str, Any]:
        return super().fixed() | {"attention_bias": True}

    def block(self, index: int = 0) -> BlockSpec:
        return replace(super().block(index), out_bias=False)

    @classmethod
    def read_config(cls, config: PublishedConfig) -> dict[str, Any]:
        return super().read_config(config) | {"attention_bias": True}


@dataclass(frozen=True, kw_only=True)
class Qwen3(_Qwen):
    name = "Qwen3"
    model_type = "qwen3"
    architectures = ("Qwen3ForCausalLM", "Qwen3Model")

    def block(self, index: int = 0) -> BlockSpec:
        return replace(super().block(index), qk_norm=True)

    @classmethod
    def read_config(cls, config: PublishedConfig) -> dict[str, Any]:
        head_dim = config.count("head_dim", 128)
        return super().read_config(config) | {"head_dim": head_dim}
