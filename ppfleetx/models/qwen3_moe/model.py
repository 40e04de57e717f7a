"""Qwen3-MoE: Qwen3 with many narrow experts, in all layers or in some."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from ppfleetx.models.common.experts import WithExperts
from ppfleetx.models.hf.config_json import PublishedConfig
from ppfleetx.models.hf.weight_names import ExpertNames
from ppfleetx.models.qwen.model import Qwen3
from ppfleetx.models.qwen3_moe import Keys


@dataclass(frozen=True, kw_only=True)
class Qwen3Moe(WithExperts, Qwen3):
    name = "Qwen3-MoE"
    model_type = "qwen3_moe"
    architectures = ("Qwen3MoeForCausalLM", "Qwen3MoeModel")
    config_schema = Keys
    block_names = replace(Qwen3.block_names, experts=ExpertNames("mlp", ["gate_proj", "up_proj"], "down_proj"))

    def fixed(self) -> dict[str, Any]:
        return super().fixed() | {"num_shared_experts": 0}

    @classmethod
    def read_config(cls, config: PublishedConfig) -> dict[str, Any]:
        width, heads = map(config.count, ("hidden_size", "num_attention_heads"))
        head_dim = config.count("head_dim", width // heads)
        config.assume(hidden_size=width, num_attention_heads=heads, head_dim=head_dim, num_key_value_heads=4)
        config.only("use_sliding_window", False)
        fields = super().read_config(config)
        step, plain = config.count("decoder_sparse_step", 1), config.layers("mlp_only_layers")
        experts = {
            "num_experts": config.count("num_experts", config.count("num_local_experts", 128)),
            "num_experts_per_tok": config.count("num_experts_per_tok", 8),
            "moe_ffn_hidden_size": config.count("moe_intermediate_size", 768),
            "dense_layers": tuple(at for at in range(fields["num_layers"]) if at in plain or (at + 1) % step),
            "norm_topk_prob": config.switch("norm_topk_prob", False),
        }
        return fields | experts | cls.read_balancing(config)

    def write_config(self) -> dict[str, Any]:
        experts = {
            "num_experts": self.num_experts,
            "num_experts_per_tok": self.num_experts_per_tok,
            "moe_intermediate_size": self.expert_width,
            "decoder_sparse_step": 1,
            "mlp_only_layers": list(self.dense_layers),
            "norm_topk_prob": self.norm_topk_prob,
        }
        return super().write_config() | experts | self.write_balancing()
