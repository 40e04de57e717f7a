"""Mixtral: Mistral with experts in every layer."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from ppfleetx.models.common.experts import WithExperts
from ppfleetx.models.hf.config_json import PublishedConfig
from ppfleetx.models.hf.weight_names import ExpertNames
from ppfleetx.models.mistral.model import Mistral
from ppfleetx.models.mixtral import Keys


@dataclass(frozen=True, kw_only=True)
class Mixtral(WithExperts, Mistral):
    name = "Mixtral"
    model_type = "mixtral"
    architectures = ("MixtralForCausalLM", "MixtralModel")
    config_schema = Keys
    block_names = replace(Mistral.block_names, experts=ExpertNames("block_sparse_moe", ["w1", "w3"], "w2"))

    def fixed(self) -> dict[str, Any]:
        options = {"num_shared_experts": 0, "dense_layers": (), "norm_topk_prob": True, "moe_ffn_hidden_size": None}
        return super().fixed() | options

    @classmethod
    def read_config(cls, config: PublishedConfig) -> dict[str, Any]:
        config.assume(sliding_window=None, rms_norm_eps=1e-5, rope_theta=1e6)
        config.only("router_jitter_noise", 0)
        experts = {
            "num_experts": config.count("num_experts", config.count("num_local_experts", 8)),
            "num_experts_per_tok": config.count("num_experts_per_tok", 2),
        }
        return super().read_config(config) | experts | cls.read_balancing(config)

    def write_config(self) -> dict[str, Any]:
        experts = {"num_local_experts": self.num_experts, "num_experts_per_tok": self.num_experts_per_tok}
        return super().write_config() | experts | self.write_balancing()
