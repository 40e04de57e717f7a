"""GPT: learned positions, LayerNorm and a plain MLP. Transformers stores it as GPT-2."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from pydantic import BaseModel

from ppfleetx.config.messages import check
from ppfleetx.models.common.blocks import BlockSpec
from ppfleetx.models.common.experts import WithExperts
from ppfleetx.models.common.spec import LanguageSpec
from ppfleetx.models.gpt import Keys
from ppfleetx.models.hf.config_json import PublishedConfig, activation_name, token_ids
from ppfleetx.models.hf.weight_names import BlockNames, ExpertNames, Piece, WeightMap, norm

_BLOCK = BlockNames(
    "transformer.h",
    "ln_1",
    ["attn.c_attn"],
    "attn.c_proj",
    "ln_2",
    ["mlp.c_fc"],
    "mlp.c_proj",
    transposed=False,
    experts=ExpertNames("mlp", ["c_fc"], "c_proj"),
)


@dataclass(frozen=True, kw_only=True)
class GPT(WithExperts):
    name = "GPT"
    model_type = "gpt2"
    architectures = ("GPT2LMHeadModel", "GPT2Model")
    base_prefix = "transformer."
    buffers = r".*\.attn\.(bias|masked_bias)"
    harmless = (
        "n_ctx",
        "reorder_and_upcast_attn",
        "summary_type",
        "summary_use_proj",
        "summary_activation",
        "summary_proj_to_labels",
        "summary_first_dropout",
    )
    learned_positions = True
    has_router_bias = True
    config_schema: ClassVar[type[BaseModel] | None] = Keys

    max_position_embeddings: int = 512
    hidden_act: str = "gelu_tanh"
    norm_epsilon: float = 1e-5
    tie_word_embeddings: bool = True
    attention_bias: bool = True
    mlp_bias: bool = True
    rope_theta: float | None = None
    hidden_dropout_prob: float = 0.1
    embedding_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    num_experts: int = 0

    @classmethod
    def default_ffn_size(cls, width: int) -> int:
        return 4 * width

    def overridden(self, values: Mapping[str, Any]) -> LanguageSpec:
        dropout = values.get("hidden_dropout_prob", self.embedding_dropout_prob)
        return super().overridden({"embedding_dropout_prob": dropout, **values})

    def fixed(self) -> dict[str, Any]:
        heads = self.num_attention_heads
        options = {"attention_bias": True, "mlp_bias": True, "rope_theta": None, "rope_scaling": None}
        return options | {"num_key_value_heads": heads, "head_dim": self.hidden_size // heads}

    def block(self, index: int = 0) -> BlockSpec:
        return replace(super().block(index), rms_norm=False, gated=False)

    @classmethod
    def read_config(cls, config: PublishedConfig) -> dict[str, Any]:
        def size(key: str, alias: str, default: int) -> int:
            return config.count(alias, config.count(key, default))

        config.only("scale_attn_weights", True)
        config.only("scale_attn_by_inverse_layer_idx", False)
        config.only("is_causal", True)
        width, heads = size("n_embd", "hidden_size", 768), size("n_head", "num_attention_heads", 12)
        if width % heads:
            config.wrong("n_head", heads, f"a divisor of n_embd ({width})")
        return {
            "vocab_size": config.count("vocab_size", 50257),
            "hidden_size": width,
            "num_layers": size("n_layer", "num_hidden_layers", 12),
            "num_attention_heads": heads,
            "num_key_value_heads": heads,
            "head_dim": width // heads,
            "ffn_hidden_size": config.count("n_inner", 4 * width),
            "max_position_embeddings": size("n_positions", "max_position_embeddings", 1024),
            "hidden_act": config.activation("activation_function", "gelu_new"),
            "norm_epsilon": config.positive("layer_norm_epsilon", 1e-5),
            "tie_word_embeddings": config.switch("tie_word_embeddings", True),
            "hidden_dropout_prob": config.probability("resid_pdrop", 0.1),
            "embedding_dropout_prob": config.probability("embd_pdrop", 0.1),
            "attention_probs_dropout_prob": config.probability("attn_pdrop", 0.1),
            "initializer_range": config.positive("initializer_range", 0.02),
            "eos_ids": token_ids(config.peek("eos_token_id")),
        } | _read_experts(config)

    def write_config(self) -> dict[str, Any]:
        experts = {"ppfleetx_experts": {key: getattr(self, key) for key in Keys.model_fields}}
        return (experts if self.num_experts else {}) | {
            "vocab_size": self.vocab_size,
            "n_embd": self.hidden_size,
            "n_layer": self.num_layers,
            "n_head": self.num_attention_heads,
            "n_inner": self.ffn_hidden_size,
            "n_positions": self.max_positions,
            "activation_function": activation_name(self.hidden_act),
            "layer_norm_epsilon": self.norm_epsilon,
            "tie_word_embeddings": self.tie_word_embeddings,
            "resid_pdrop": self.hidden_dropout_prob,
            "embd_pdrop": self.embedding_dropout_prob,
            "attn_pdrop": self.attention_probs_dropout_prob,
            "initializer_range": self.initializer_range,
        }

    def why_unconvertible(self) -> str | None:
        reason = (
            "is a GPT with experts, which transformers has no class for. It has Mixtral, Qwen3-MoE and Ernie4.5-MoE."
        )
        return reason if self.num_experts else None

    def weight_map(self) -> WeightMap:
        width = self.hidden_size
        table = {
            "embeddings.tokens.weight": [Piece("transformer.wte.weight", (self.vocab_size, width))],
            "embeddings.positions.weight": [Piece("transformer.wpe.weight", (self.max_positions, width))],
        }
        table |= _BLOCK.weight_map(self.block, self.num_layers) | norm("norm", "transformer.ln_f", width)
        if not self.tie_word_embeddings:
            table["head.weight"] = [Piece("lm_head.weight", (self.vocab_size, width))]
        return table


def _read_experts(config: PublishedConfig) -> dict[str, Any]:
    """Only our own checkpoints have them."""
    values = config.take("ppfleetx_experts", {})
    keys = check(Keys, values, f"{config.path}: ppfleetx_experts").model_dump(exclude_none=True)
    return keys | {"dense_layers": tuple(keys.get("dense_layers", ()))}
