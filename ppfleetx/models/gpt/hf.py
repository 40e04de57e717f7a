"""GPT-2 as transformers stores it."""

from __future__ import annotations

from typing import Any

from ppfleetx.models.common.spec import LanguageSpec
from ppfleetx.models.hf.config_json import Format, PublishedConfig, activation_name, token_ids
from ppfleetx.models.hf.weight_names import BlockNames, Layout, Piece, norm

_BLOCK = BlockNames(
    "transformer.h", "ln_1", ["attn.c_attn"], "attn.c_proj", "ln_2", ["mlp.c_fc"], "mlp.c_proj", transposed=False
)
_HARMLESS = (
    "n_ctx",
    "reorder_and_upcast_attn",
    "summary_type",
    "summary_use_proj",
    "summary_activation",
    "summary_proj_to_labels",
    "summary_first_dropout",
)


def _read_config(config: PublishedConfig) -> LanguageSpec:
    def size(key: str, alias: str, default: int) -> int:
        return config.count(alias, config.count(key, default))

    config.only("scale_attn_weights", True)
    config.only("scale_attn_by_inverse_layer_idx", False)
    config.only("is_causal", True)
    width, heads = size("n_embd", "hidden_size", 768), size("n_head", "num_attention_heads", 12)
    if width % heads:
        config.wrong("n_head", heads, f"a divisor of n_embd ({width})")
    return LanguageSpec(
        name="GPT",
        vocab_size=config.count("vocab_size", 50257),
        hidden_size=width,
        num_layers=size("n_layer", "num_hidden_layers", 12),
        num_attention_heads=heads,
        num_key_value_heads=heads,
        head_dim=width // heads,
        ffn_hidden_size=config.count("n_inner", 4 * width),
        max_position_embeddings=size("n_positions", "max_position_embeddings", 1024),
        hidden_act=config.activation("activation_function", "gelu_new"),
        norm_epsilon=config.positive("layer_norm_epsilon", 1e-5),
        tie_word_embeddings=config.switch("tie_word_embeddings", True),
        attention_bias=True,
        mlp_bias=True,
        rope_theta=None,
        hidden_dropout_prob=config.probability("resid_pdrop", 0.1),
        embedding_dropout_prob=config.probability("embd_pdrop", 0.1),
        attention_probs_dropout_prob=config.probability("attn_pdrop", 0.1),
        initializer_range=config.positive("initializer_range", 0.02),
        eos_ids=token_ids(config.peek("eos_token_id")),
        carried=config.finish(*_HARMLESS),
    )


def _write_config(spec: LanguageSpec) -> dict[str, Any]:
    return {
        "vocab_size": spec.vocab_size,
        "n_embd": spec.hidden_size,
        "n_layer": spec.num_layers,
        "n_head": spec.num_attention_heads,
        "n_inner": spec.ffn_hidden_size,
        "n_positions": spec.max_positions,
        "activation_function": activation_name(spec.hidden_act),
        "layer_norm_epsilon": spec.norm_epsilon,
        "tie_word_embeddings": spec.tie_word_embeddings,
        "resid_pdrop": spec.hidden_dropout_prob,
        "embd_pdrop": spec.embedding_dropout_prob,
        "attn_pdrop": spec.attention_probs_dropout_prob,
        "initializer_range": spec.initializer_range,
    }


def _layout(spec: LanguageSpec) -> Layout:
    width = spec.hidden_size
    layout = {
        "embeddings.tokens.weight": [Piece("transformer.wte.weight", (spec.vocab_size, width))],
        "embeddings.positions.weight": [Piece("transformer.wpe.weight", (spec.max_positions, width))],
    }
    layout |= _BLOCK.layout(spec.block(), spec.num_layers) | norm("norm", "transformer.ln_f", width)
    if not spec.tie_word_embeddings:
        layout["head.weight"] = [Piece("lm_head.weight", (spec.vocab_size, width))]
    return layout


GPT2 = Format(
    ("GPT2LMHeadModel", "GPT2Model"),
    "transformer.",
    _read_config,
    _write_config,
    _layout,
    buffers=r".*\.attn\.(bias|masked_bias)",
)
