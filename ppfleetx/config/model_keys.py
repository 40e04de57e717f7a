"""The `Model` section of each built-in module.

None means "not written": the value then comes from `pretrained`, or from the family's defaults.
"""

from __future__ import annotations

from typing import Annotated, ClassVar, Literal

from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt

from ppfleetx.config.section import Section

Probability = Annotated[float, Field(ge=0, lt=1)]


class ModelKeys(Section):
    """What every built-in module takes."""

    module: str | None = None
    pretrained: str | None = None
    attn_implementation: Literal["auto", "eager", "sdpa", "flash", "flash_attention_2"] | None = None
    use_recompute: bool | None = None
    recompute_granularity: Literal["full", "full_attn", "core_attn"] | None = None
    no_recompute_layers: list[NonNegativeInt] | None = None
    # The older places of two `Distributed` keys.
    sequence_parallel: bool | None = None
    virtual_pp_degree: PositiveInt | None = None


class RopeScalingKeys(Section):
    rope_type: Literal["linear", "llama3"]
    factor: PositiveFloat
    low_freq_factor: PositiveFloat | None = None
    high_freq_factor: PositiveFloat | None = None
    original_max_position_embeddings: PositiveInt | None = None


class LanguageKeys(ModelKeys):
    without_effect: ClassVar[dict[str, str]] = {
        "type_vocab_size": "GPT has no token types",
        "fused_linear": "products are always fused with their bias",
        "fuse_attn_qkv": "q, k and v are always one product, and checkpoints of either form load",
        "scale_qk_by_layer_num": "it does not change the result",
        "fused_softmax_with_triangular": "Model.attn_implementation chooses the attention kernel",
    }

    name: Literal["GPT", "GPT-cn", "Llama", "Qwen2", "Qwen3"] | None = None
    tokenizer: str | None = None

    vocab_size: PositiveInt | None = None
    vocab_size_divisible_unit: PositiveInt | None = None
    hidden_size: PositiveInt | None = None
    num_layers: PositiveInt | None = None
    num_attention_heads: PositiveInt | None = None
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    ffn_hidden_size: PositiveInt | None = None
    max_position_embeddings: PositiveInt | None = None
    hidden_act: Literal["gelu", "gelu_tanh", "relu", "silu"] | None = None
    norm_epsilon: PositiveFloat | None = None
    tie_word_embeddings: bool | None = None
    attention_bias: bool | None = None
    mlp_bias: bool | None = None
    rope_theta: PositiveFloat | None = None
    rope_scaling: RopeScalingKeys | None = None

    hidden_dropout_prob: Probability | None = None
    attention_probs_dropout_prob: Probability | None = None
    initializer_range: PositiveFloat | None = None

    loss_chunk_size: PositiveInt | None = None
    use_flash_attn: bool | None = None


class ViTKeys(Section):
    name: (
        Literal[
            "ViT",
            "ViT_tiny_patch16_224",
            "ViT_base_patch16_224",
            "ViT_base_patch16_384",
            "ViT_base_patch32_224",
            "ViT_base_patch32_384",
            "ViT_large_patch16_224",
            "ViT_large_patch16_384",
            "ViT_large_patch32_224",
            "ViT_large_patch32_384",
            "ViT_huge_patch14_224",
            "ViT_huge_patch14_384",
            "ViT_g_patch14_224",
            "ViT_G_patch14_224",
            "ViT_6B_patch14_224",
        ]
        | None
    ) = None
    class_num: PositiveInt | None = None
    img_size: PositiveInt | None = None
    patch_size: PositiveInt | None = None
    in_chans: PositiveInt | None = None
    embed_dim: PositiveInt | None = None
    depth: PositiveInt | None = None
    num_heads: PositiveInt | None = None
    mlp_ratio: PositiveFloat | None = None
    qkv_bias: bool | None = None
    epsilon: PositiveFloat | None = None
    representation_size: NonNegativeInt | None = None
    drop_rate: Probability | None = None
    attn_drop_rate: Probability | None = None
    drop_path_rate: Probability | None = None


class ClassLossKeys(Section):
    name: Literal["CELoss", "ViTCELoss"] | None = None
    epsilon: Probability | None = None


class ClassLossesKeys(Section):
    train: ClassLossKeys | None = None
    eval: ClassLossKeys | None = None


class ClassMetricKeys(Section):
    name: Literal["TopkAcc"] | None = None
    topk: PositiveInt | list[PositiveInt] | None = None


class ClassMetricsKeys(Section):
    train: ClassMetricKeys | None = None
    eval: ClassMetricKeys | None = None


class ClassifierKeys(ModelKeys):
    model: ViTKeys | None = None
    loss: ClassLossesKeys | None = None
    metric: ClassMetricsKeys | None = None


MODULES: dict[str, type[BaseModel]] = {
    "CausalLMModule": LanguageKeys,
    "GPTModule": LanguageKeys,
    "GPTGenerationModule": LanguageKeys,
    "GPTEvalModule": LanguageKeys,
    "GeneralClsModule": ClassifierKeys,
}

_OWN_MODULE = "Write it as a module of your own, and name it as path/file.py:Class."
REFUSED_MODULES: dict[str, str] = {
    "ErnieModule": f"ERNIE is not implemented. {_OWN_MODULE}",
    "ErnieSeqClsModule": f"ERNIE is not implemented. {_OWN_MODULE}",
    "GPTFinetuneModule": "Its GLUE tasks are not implemented. To fine-tune on text, use GPTModule with JsonlDataset.",
    "MoEModule": f"Mixtures of experts are not implemented. {_OWN_MODULE}",
}
