"""Llama: rotary positions, RMSNorm, grouped-query attention and SwiGLU. Most later families derive from it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from ppfleetx.errors import CheckpointError
from ppfleetx.models.common.rotary import SCALING_KEYS
from ppfleetx.models.common.spec import LanguageSpec
from ppfleetx.models.hf.config_json import PublishedConfig, token_ids
from ppfleetx.models.hf.weight_names import BlockNames, Piece, WeightMap, norm

_BLOCK = BlockNames(
    "model.layers",
    "input_layernorm",
    ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "self_attn.o_proj",
    "post_attention_layernorm",
    ["mlp.gate_proj", "mlp.up_proj"],
    "mlp.down_proj",
)


@dataclass(frozen=True, kw_only=True)
class Llama(LanguageSpec):
    name = "Llama"
    model_type = "llama"
    architectures = ("LlamaForCausalLM", "LlamaModel")
    base_prefix = "model."
    buffers = r".*\.rotary_emb\.inv_freq"
    harmless: ClassVar[tuple[str, ...]] = ("pretraining_tp", "is_llama_config")
    block_names: ClassVar[BlockNames] = _BLOCK

    def fixed(self) -> dict[str, Any]:
        return {"hidden_act": "silu"}

    @classmethod
    def read_config(cls, config: PublishedConfig) -> dict[str, Any]:
        width, heads, layers = map(config.count, ("hidden_size", "num_attention_heads", "num_hidden_layers"))
        config.only("hidden_act", "silu", "swish")
        config.only("partial_rotary_factor", 1)
        config.only("rope_interleaved", False)
        config.only("use_mrope", False)
        config.only("is_causal", True)
        config.only("layer_types", ["full_attention"] * layers)
        config.only("sliding_window")
        positions = config.count("max_position_embeddings", 2048)
        theta, scaling = _read_rope(config, positions)
        return {
            "vocab_size": config.count("vocab_size"),
            "hidden_size": width,
            "num_layers": layers,
            "num_attention_heads": heads,
            "num_key_value_heads": config.count("num_key_value_heads", heads),
            "head_dim": config.count("head_dim", width // heads),
            "ffn_hidden_size": config.count("intermediate_size"),
            "max_position_embeddings": positions,
            "norm_epsilon": config.positive("rms_norm_eps", 1e-6),
            "tie_word_embeddings": config.switch("tie_word_embeddings", False),
            "attention_bias": config.switch("attention_bias", False),
            "mlp_bias": config.switch("mlp_bias", False),
            "rope_theta": theta,
            "rope_scaling": scaling,
            "hidden_dropout_prob": config.probability("ppfleetx_hidden_dropout_prob", 0.0),
            "attention_probs_dropout_prob": config.probability("attention_dropout", 0.0),
            "initializer_range": config.positive("initializer_range", 0.02),
            "padding_id": next(iter(token_ids(config.peek("pad_token_id"))), None),
            "eos_ids": token_ids(config.peek("eos_token_id")),
        }

    def write_config(self) -> dict[str, Any]:
        config = {
            "vocab_size": self.vocab_size,
            "hidden_size": self.hidden_size,
            "num_hidden_layers": self.num_layers,
            "num_attention_heads": self.num_attention_heads,
            "num_key_value_heads": self.num_key_value_heads,
            "head_dim": self.head_dim,
            "intermediate_size": self.ffn_hidden_size,
            "max_position_embeddings": self.max_positions,
            "hidden_act": "silu",
            "rms_norm_eps": self.norm_epsilon,
            "tie_word_embeddings": self.tie_word_embeddings,
            # The older spelling, which every release of transformers reads.
            "rope_theta": self.rope_theta,
            "rope_scaling": self.rope_scaling,
            "attention_dropout": self.attention_probs_dropout_prob,
            "initializer_range": self.initializer_range,
        }
        config |= {key: getattr(self, key) for key in ("attention_bias", "mlp_bias") if key not in self.fixed()}
        if self.hidden_dropout_prob:
            config["ppfleetx_hidden_dropout_prob"] = self.hidden_dropout_prob
        return config

    def weight_map(self) -> WeightMap:
        shape = (self.vocab_size, self.hidden_size)
        table = {"embeddings.tokens.weight": [Piece("model.embed_tokens.weight", shape)]}
        table |= self.block_names.weight_map(self.block, self.num_layers)
        table |= norm("norm", "model.norm", self.hidden_size, False)
        if not self.tie_word_embeddings:
            table["head.weight"] = [Piece("lm_head.weight", shape)]
        return table


def _read_rope(config: PublishedConfig, positions: int) -> tuple[float, dict[str, Any] | None]:
    """Up to transformers 4 these were `rope_theta` and `rope_scaling`; now both are in `rope_parameters`."""
    key = "rope_scaling" if config.peek("rope_scaling") else "rope_parameters"
    given = {spelling: config.take(spelling, {}) for spelling in ("rope_scaling", "rope_parameters")}
    for spelling, value in given.items():
        if not isinstance(value, dict):
            config.wrong(spelling, value, "an object")
    rope = {entry: value for entry, value in given[key].items() if value is not None}
    theta = config.as_positive("rope_theta", rope.pop("rope_theta", config.take("rope_theta", 10000.0)))
    if (trained := given["rope_parameters"].get("rope_theta")) not in (None, theta):
        raise CheckpointError(
            f"{config.path}: rope_scaling replaces rope_parameters, so rope_theta would be {theta} and not {trained}. "
            "Move its entries into rope_parameters."
        )
    kind = rope.pop("rope_type", rope.pop("type", "default"))
    if kind not in list(SCALING_KEYS):
        config.refuse(f"{key}.rope_type", kind, ", ".join(SCALING_KEYS))
    needed, optional = SCALING_KEYS[kind]
    if "original_max_position_embeddings" in needed:
        rope["original_max_position_embeddings"] = config.take(
            "original_max_position_embeddings", rope.get("original_max_position_embeddings", positions)
        )
    scaling = {entry: rope.pop(entry, None) for entry in (*needed, *optional) if entry in needed or entry in rope}
    for entry, value in scaling.items():
        if entry != "truncate":
            config.as_positive(f"{key}.{entry}", value)
        elif not isinstance(value, bool):
            config.wrong(f"{key}.{entry}", value, "true or false")
    for entry, value in rope.items():
        if (entry, value) != ("partial_rotary_factor", 1):
            config.refuse(f"{key}.{entry}", value, f"rope_type {kind} without it")
    if kind == "llama3" and scaling["low_freq_factor"] >= scaling["high_freq_factor"]:
        config.wrong(f"{key}.low_freq_factor", scaling["low_freq_factor"], "less than high_freq_factor")
    return theta, {"rope_type": kind, **scaling} if scaling else None
