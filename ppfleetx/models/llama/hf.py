"""Llama, Qwen2 and Qwen3 as transformers stores them."""

from __future__ import annotations

from functools import partial
from typing import Any

from ppfleetx.errors import CheckpointError
from ppfleetx.models.common.spec import LanguageSpec
from ppfleetx.models.hf.config_json import Format, PublishedConfig, token_ids
from ppfleetx.models.hf.weight_names import BlockNames, Layout, Piece, norm

_BLOCK = BlockNames(
    "model.layers",
    "input_layernorm",
    ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "self_attn.o_proj",
    "post_attention_layernorm",
    ["mlp.gate_proj", "mlp.up_proj"],
    "mlp.down_proj",
)
_SCALING_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


def _read_config(name: str, config: PublishedConfig) -> LanguageSpec:
    width, heads, layers = map(config.count, ("hidden_size", "num_attention_heads", "num_hidden_layers"))
    config.only("hidden_act", "silu", "swish")
    config.only("partial_rotary_factor", 1)
    config.only("rope_interleaved", False)
    config.only("use_mrope", False)
    config.only("is_causal", True)
    _refuse_windows(name, config, layers)
    if name != "Llama":
        config.only("mlp_bias", False)
    positions = config.count("max_position_embeddings", 2048 if name == "Llama" else 32768)
    theta, scaling = _read_rope(config, positions)
    return LanguageSpec(
        name=name,
        vocab_size=config.count("vocab_size"),
        hidden_size=width,
        num_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=config.count("num_key_value_heads", heads),
        head_dim=config.count("head_dim", 128 if name == "Qwen3" else width // heads),
        ffn_hidden_size=config.count("intermediate_size"),
        max_position_embeddings=positions,
        norm_epsilon=config.positive("rms_norm_eps", 1e-6),
        tie_word_embeddings=config.switch("tie_word_embeddings", False),
        attention_bias=config.switch("attention_bias", False) or name == "Qwen2",
        mlp_bias=config.switch("mlp_bias", False),
        rope_theta=theta,
        rope_scaling=scaling,
        hidden_dropout_prob=config.probability("ppfleetx_hidden_dropout_prob", 0.0),
        attention_probs_dropout_prob=config.probability("attention_dropout", 0.0),
        initializer_range=config.positive("initializer_range", 0.02),
        padding_id=next(iter(token_ids(config.peek("pad_token_id"))), None),
        eos_ids=token_ids(config.peek("eos_token_id")),
        carried=config.finish("pretraining_tp", "is_llama_config"),
    )


def _refuse_windows(name: str, config: PublishedConfig, layers: int) -> None:
    config.only("layer_types", ["full_attention"] * layers)
    if name == "Llama":
        config.only("sliding_window")
        return
    window, first_windowed = config.take("sliding_window"), config.take("max_window_layers", 28)
    if config.switch("use_sliding_window", False) and first_windowed != layers:
        config.refuse("use_sliding_window", True, f"full attention in every layer, not a window of {window}")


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
    if kind not in list(_SCALING_KEYS):
        config.refuse(f"{key}.rope_type", kind, ", ".join(_SCALING_KEYS))
    if kind == "llama3":
        rope.setdefault("original_max_position_embeddings", positions)
    scaling = {entry: rope.pop(entry, None) for entry in _SCALING_KEYS[kind]}
    for entry, value in scaling.items():
        config.as_positive(f"{key}.{entry}", value)
    for entry, value in rope.items():
        if (entry, value) != ("partial_rotary_factor", 1):
            config.refuse(f"{key}.{entry}", value, f"rope_type {kind} without it")
    if kind == "llama3" and scaling["low_freq_factor"] >= scaling["high_freq_factor"]:
        config.wrong(f"{key}.low_freq_factor", scaling["low_freq_factor"], "less than high_freq_factor")
    return theta, {"rope_type": kind, **scaling} if scaling else None


def _write_config(spec: LanguageSpec) -> dict[str, Any]:
    config = {
        "vocab_size": spec.vocab_size,
        "hidden_size": spec.hidden_size,
        "num_hidden_layers": spec.num_layers,
        "num_attention_heads": spec.num_attention_heads,
        "num_key_value_heads": spec.num_key_value_heads,
        "head_dim": spec.head_dim,
        "intermediate_size": spec.ffn_hidden_size,
        "max_position_embeddings": spec.max_positions,
        "hidden_act": "silu",
        "rms_norm_eps": spec.norm_epsilon,
        "tie_word_embeddings": spec.tie_word_embeddings,
        # The older spelling, which every release of transformers reads.
        "rope_theta": spec.rope_theta,
        "rope_scaling": spec.rope_scaling,
        "attention_dropout": spec.attention_probs_dropout_prob,
        "initializer_range": spec.initializer_range,
    }
    if spec.name != "Qwen2":
        config["attention_bias"] = spec.attention_bias
    if spec.name == "Llama":
        config["mlp_bias"] = spec.mlp_bias
    if spec.hidden_dropout_prob:
        config["ppfleetx_hidden_dropout_prob"] = spec.hidden_dropout_prob
    return config


def _layout(spec: LanguageSpec) -> Layout:
    table = (spec.vocab_size, spec.hidden_size)
    layout = {"embeddings.tokens.weight": [Piece("model.embed_tokens.weight", table)]}
    layout |= _BLOCK.layout(spec.block(), spec.num_layers)
    for index in range(spec.num_layers if spec.block().qk_norm else 0):
        for part in ("q_norm", "k_norm"):
            theirs = f"model.layers.{index}.self_attn.{part}"
            layout |= norm(f"layers.{index}.attention.{part}", theirs, spec.head_dim, bias=False)
    layout |= norm("norm", "model.norm", spec.hidden_size, bias=False)
    if not spec.tie_word_embeddings:
        layout["head.weight"] = [Piece("lm_head.weight", table)]
    return layout


def _format(name: str) -> Format:
    classes = (f"{name}ForCausalLM", f"{name}Model")
    return Format(classes, "model.", partial(_read_config, name), _write_config, _layout, r".*\.rotary_emb\.inv_freq")


LLAMA, QWEN2, QWEN3 = map(_format, ("Llama", "Qwen2", "Qwen3"))
