"""ERNIE 4.5: Llama whose rotary positions turn neighbouring features, with one switch for all biases."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ppfleetx.errors import ConfigError
from ppfleetx.models.common.blocks import BlockSpec
from ppfleetx.models.common.spec import LanguageSpec
from ppfleetx.models.hf.config_json import PublishedConfig
from ppfleetx.models.llama.model import Llama


@dataclass(frozen=True, kw_only=True)
class Ernie45(Llama):
    name = "Ernie4.5"
    model_type = "ernie4_5"
    architectures = ("Ernie4_5ForCausalLM", "Ernie4_5Model")

    norm_epsilon: float = 1e-5
    rope_theta: float | None = 500000.0
    tie_word_embeddings: bool = True

    def overridden(self, values: Mapping[str, Any]) -> LanguageSpec:
        bias = values.get("attention_bias", values.get("mlp_bias", self.attention_bias))
        return super().overridden({"attention_bias": bias, "mlp_bias": bias, **values})

    def check(self) -> None:
        super().check()
        if self.attention_bias != self.mlp_bias:
            raise ConfigError(f"{self.name} has biases everywhere or nowhere. Write only Model.attention_bias.")

    def block(self, index: int = 0) -> BlockSpec:
        return replace(super().block(index), interleaved_rotary=True)

    @classmethod
    def read_config(cls, config: PublishedConfig) -> dict[str, Any]:
        config.assume(rms_norm_eps=1e-5, rope_theta=500000.0, tie_word_embeddings=True, pad_token_id=0)
        config.assume(max_position_embeddings=131072, num_key_value_heads=2, head_dim=128)
        for key in ("attention_bias", "mlp_bias"):
            config.only(key, False)
        bias = config.switch("use_bias", False)
        return super().read_config(config) | {"attention_bias": bias, "mlp_bias": bias}

    def write_config(self) -> dict[str, Any]:
        config = {key: value for key, value in super().write_config().items() if not key.endswith("_bias")}
        return config | {"use_bias": self.attention_bias, "pad_token_id": self.padding_id}
