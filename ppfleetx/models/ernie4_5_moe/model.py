"""ERNIE 4.5 with experts: shared ones beside the routed, a bias on the router's choice, and dense first layers."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from ppfleetx.errors import ConfigError
from ppfleetx.log import notice
from ppfleetx.models.common.experts import WithExperts
from ppfleetx.models.ernie4_5.model import Ernie45
from ppfleetx.models.ernie4_5_moe import Keys
from ppfleetx.models.hf.config_json import PublishedConfig
from ppfleetx.models.hf.weight_names import ExpertNames


@dataclass(frozen=True, kw_only=True)
class Ernie45Moe(WithExperts, Ernie45):
    name = "Ernie4.5-MoE"
    model_type = "ernie4_5_moe"
    architectures = ("Ernie4_5_MoeForCausalLM", "Ernie4_5_MoeModel")
    config_schema = Keys
    buffers = rf"{Ernie45.buffers}|(model\.)?mtp_.*"
    harmless = (*Ernie45.harmless, "moe_capacity", "moe_gate", "moe_use_aux_free")
    block_names = replace(Ernie45.block_names, experts=ExpertNames("mlp", ["gate_proj", "up_proj"], "down_proj"))
    has_router_bias = True

    norm_epsilon: float = 1e-5
    rope_theta: float | None = 500000.0
    tie_word_embeddings: bool = True

    def fixed(self) -> dict[str, Any]:
        return super().fixed() | {"attention_bias": False, "mlp_bias": False, "norm_topk_prob": True}

    def check(self) -> None:
        super().check()
        if _sparse_layers(self.num_layers, *self._pattern) != self.sparse_layers:
            raise ConfigError(
                f"Model.dense_layers leaves the sparse layers {self.sparse_layers}. In {self.name} they are every "
                "n-th layer within one range, counting from 1. Change the list, or use Qwen3-MoE."
            )

    @property
    def _pattern(self) -> tuple[int, int, int]:
        """The first sparse layer, the last, and their distance."""
        if not (sparse := self.sparse_layers):
            return self.num_layers, self.num_layers - 1, 1
        return sparse[0], sparse[-1], sparse[1] - sparse[0] if len(sparse) > 1 else 1

    @classmethod
    def read_config(cls, config: PublishedConfig) -> dict[str, Any]:
        config.assume(num_key_value_heads=4, head_dim=None)
        config.only("use_bias", False)  # With it, the output layer has a bias too.
        config.only("moe_norm_min", 1e-12)
        if any([config.take("num_nextn_predict_layers"), config.take("num_mtp_layers")]):
            notice(f"{config.path}: the layer for multi-token prediction is left out, and is not written back.")
        fields = super().read_config(config)
        layers, end = fields["num_layers"], config.take("moe_layer_end_index", -1)
        if type(end) is not int:
            config.wrong("moe_layer_end_index", end, "a layer, or -1")
        start, interval = config.whole("moe_layer_start_index", 1), config.count("moe_layer_interval", 1)
        sparse = _sparse_layers(layers, start, layers if end == -1 else end, interval)
        experts = {
            "num_experts": config.count("num_experts", config.count("moe_num_experts", 64)),
            "num_experts_per_tok": config.count("num_experts_per_tok", config.count("moe_k", 6)),
            "moe_ffn_hidden_size": config.count("moe_intermediate_size", 1536),
            "num_shared_experts": config.whole("moe_num_shared_experts", 2),
            "dense_layers": tuple(index for index in range(layers) if index not in sparse),
        }
        return fields | experts | cls.read_balancing(config)

    def write_config(self) -> dict[str, Any]:
        experts = {
            "moe_num_experts": self.num_experts,
            "moe_k": self.num_experts_per_tok,
            "moe_intermediate_size": self.expert_width,
            "moe_num_shared_experts": self.num_shared_experts,
        }
        keys = ("moe_layer_start_index", "moe_layer_end_index", "moe_layer_interval")
        return super().write_config() | experts | dict(zip(keys, self._pattern, strict=True)) | self.write_balancing()


def _sparse_layers(layers: int, start: int, end: int, interval: int) -> list[int]:
    return [index for index in range(layers) if start <= index <= end and (index + 1) % interval == 0]
