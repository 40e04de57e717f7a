"""The `Model` section of each built-in module.

None means "not written": the value then comes from `pretrained`, or from the family's defaults.
"""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import (
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from ppfleetx.config.schema import limits
from ppfleetx.config.schema.section import Section

Probability = Annotated[float, Field(ge=0, lt=1)]
Attention = Literal["auto", "eager", "sdpa", "flash", "flash_attention_2"]


class OwnModelKeys(Section):
    """The keys that the engine itself reads from the `Model` section of a user's module."""

    model_config = ConfigDict(extra="allow")

    module: Any = None
    use_recompute: bool | None = None
    sequence_parallel: bool | None = None
    virtual_pp_degree: int | None = None


class ModelKeys(Section):
    """What every built-in module takes."""

    module: str | None = None
    """A built-in module, `package.module:Class` or `path/file.py:Class`."""
    pretrained: str | None = None
    """A Hugging Face folder, hub name or checkpoint, whose config other keys override. Or a file of weights alone."""
    attn_implementation: Attention | None = None
    """The attention kernel. By default `auto`, the fastest that fits."""
    use_recompute: bool | None = None
    """Keep fewer activations, and compute them again in the backward pass."""
    recompute_granularity: Literal["full", "full_attn", "core_attn"] | None = None
    """What is recomputed: the block (default), its attention layer, or attention without its projections."""
    no_recompute_layers: list[NonNegativeInt] | None = None
    """Layers that keep their activations, counted from 0."""
    sequence_parallel: bool | None = None
    """The older place of `Distributed.sequence_parallel`."""
    virtual_pp_degree: PositiveInt | None = None
    """The older place of `Distributed.virtual_pp_degree`."""


class RopeScalingKeys(Section):
    """How rotary positions are stretched to a longer context."""

    rope_type: Literal["linear", "llama3", "yarn"]
    """`linear` stretches every feature, `llama3` and `yarn` only the slow ones."""
    factor: PositiveFloat
    """How far positions are stretched."""
    low_freq_factor: PositiveFloat | None = None
    """For `llama3`: features with fewer turns in the original length are fully stretched."""
    high_freq_factor: PositiveFloat | None = None
    """For `llama3`: features with more turns in the original length are kept."""
    original_max_position_embeddings: PositiveInt | None = None
    """For `llama3` and `yarn`: the length that the model first learnt."""
    beta_fast: PositiveFloat | None = None
    """For `yarn`: features with more turns in the original length are kept. By default 32."""
    beta_slow: PositiveFloat | None = None
    """For `yarn`: features with fewer turns are fully stretched. By default 1."""
    truncate: bool | None = None
    """For `yarn`: round those two borders outwards to integers. By default true."""
    attention_factor: PositiveFloat | None = None
    """For `yarn`: multiplies queries and keys. By default 1 + 0.1 ln `factor`."""
    mscale: PositiveFloat | None = None
    """For `yarn`, with `mscale_all_dim`: multiplies the 0.1 in that default."""
    mscale_all_dim: PositiveFloat | None = None
    """For `yarn`, with `mscale`: the default is then divided by the same formula with this."""


LORA_SECTIONS = {
    "attention.qkv": ("q", "k", "v"),
    "attention.out": ("o",),
    "mlp.up": ("gate", "up"),
    "mlp.down": ("down",),
}
"""A block's linear layers, each with the projections that it joins."""
LoraTarget = Literal[
    "q", "k", "v", "o", "gate", "up", "down", "all-linear", "attention.qkv", "attention.out", "mlp.up", "mlp.down"
]


class LoraKeys(Section):
    """Train only a correction of low rank to some of each block's weights."""

    rank: int = Field(8, gt=0, le=limits.LORA_RANK)
    """The correction's inner width."""
    alpha: PositiveFloat | None = None
    """The correction is scaled by this divided by `rank`. By default it equals `rank`."""
    targets: list[LoraTarget] = Field(default_factory=lambda: list(get_args(LoraTarget)[-4:]), min_length=1)
    """Any of `q`, `k`, `v`, `o`, `gate`, `up` and `down`, or `all-linear`. A fused layer gets one correction."""
    dropout: Probability = 0.0
    """On each correction's input."""
    layers: list[NonNegativeInt] | None = Field(None, min_length=1)
    """The blocks to adapt, counted from 0. By default all."""
    trainable_tokens: list[NonNegativeInt | str] | None = None
    """Ids or tokens whose embedding and output rows are trained too. By default those that `pretrained` lacks."""

    @field_validator("targets", mode="before")
    @classmethod
    def _read_pefts_names(cls, targets: Any) -> Any:
        names = [targets] if isinstance(targets, str) else targets
        return [str(name).removesuffix("_proj") for name in names] if isinstance(names, list) else targets

    @field_validator("targets")
    @classmethod
    def _check_overlap(cls, targets: list[LoraTarget]) -> list[LoraTarget]:
        for layer in (layer for layer in LORA_SECTIONS if layer in targets):
            if twice := [target for target in targets if target in (*LORA_SECTIONS[layer], "all-linear")]:
                raise ValueError(f"must not name both {layer} and {twice[0]}, which overlap")
        return targets

    @property
    def scale(self) -> float:
        return (self.alpha or self.rank) / self.rank

    def architecture(self) -> dict[str, Any]:
        """What decides the meaning of the weights."""
        optional = {"layers": self.layers and sorted(set(self.layers)), "trainable_tokens": self.trainable_tokens}
        return self.model_dump(include={"rank", "alpha", "targets"}) | {key: on for key, on in optional.items() if on}


class LanguageKeys(ModelKeys):
    """A language model. A family may add keys, which [models.md](models.md) lists."""

    without_effect: ClassVar[dict[str, str]] = {
        "type_vocab_size": "GPT has no token types",
        "fused_linear": "matmuls are always fused with their bias",
        "fuse_attn_qkv": "q, k and v are always one matmul, and checkpoints of either form load",
        "scale_qk_by_layer_num": "it does not change the result",
        "fused_softmax_with_triangular": "Model.attn_implementation chooses the attention kernel",
    }

    name: Any = None
    """A family, or `path/file.py:Class` for your own. By default that of `pretrained`, else GPT. GPT-cn is GPT."""
    tokenizer: str | None = None
    """A tokenizer file, folder or hub name. By default that of `pretrained`, else the data's."""

    vocab_size: limits.Vocabulary | None = None
    """By default the tokenizer's."""
    vocab_size_divisible_unit: limits.Vocabulary | None = None
    """Rounds `vocab_size` up to a multiple of this, whatever the layout."""
    hidden_size: limits.Width | None = None
    """The model's width. By default 768."""
    num_layers: limits.Layers | None = None
    """By default 12."""
    num_attention_heads: limits.Heads | None = None
    """By default 12."""
    num_key_value_heads: limits.Heads | None = None
    """Llama family: fewer than the heads gives grouped-query attention."""
    head_dim: limits.Width | None = None
    """Llama family. By default the width divided by the heads."""
    ffn_hidden_size: limits.Width | None = None
    """By default 4 times the width for GPT, else 8/3 of it, rounded up to a multiple of 64."""
    max_position_embeddings: limits.Positions | None = None
    """The longest sequence. By default 512 for GPT, else 2048."""
    hidden_act: Literal["gelu", "gelu_tanh", "relu", "silu"] | None = None
    """The activation of GPT and Gemma3, by default `gelu_tanh`. The other families always have SwiGLU."""
    norm_epsilon: PositiveFloat | None = None
    """By default 1e-5 for GPT and Ernie4.5, else 1e-6."""
    tie_word_embeddings: bool | None = None
    """The output layer is the embedding. By default in GPT, Ernie4.5 and Gemma3."""
    attention_bias: bool | None = None
    """Llama, Qwen3 and Gemma3: biases in attention; Ernie4.5: in the MLP too. By default none."""
    mlp_bias: bool | None = None
    """Llama: biases in the MLP. By default none."""
    rope_theta: PositiveFloat | None = None
    """Llama family: the base of rotary positions. By default 10,000; 500,000 for Ernie4.5, and a million for Gemma3."""
    rope_scaling: RopeScalingKeys | None = None
    """Llama family: stretches rotary positions."""

    hidden_dropout_prob: Probability | None = None
    """Dropout on each block's two branches, and on GPT's embeddings. By default 0.1 for GPT, else 0."""
    attention_probs_dropout_prob: Probability | None = None
    """Dropout on attention weights. By default 0.1 for GPT, else 0."""
    initializer_range: PositiveFloat | None = None
    """The standard deviation of new weights. By default 0.02."""

    lora: LoraKeys | None = None
    adapter: str | None = None
    """A PEFT LoRA folder or hub name, put on `pretrained`. Training continues it."""
    merge_adapter: bool | None = None
    """Merge `adapter` into the weights, and then train all of them, or a new `lora`."""
    save_adapter_only: bool | None = None
    """Checkpoints leave out the frozen weights, and name `pretrained` by its revision and checksum."""

    z_loss_coef: Annotated[float, Field(ge=0, le=1e-3)] | None = None
    """In training, add this times the square of each token's log-sum-exp to its loss. 1e-4 is usual."""
    loss_chunk_size: PositiveInt | None = None
    """Tokens per chunk of the fused output layer and loss."""
    sample_prompts: list[str] | None = None
    """Texts that the model continues after each evaluation in training, for VisualDL. By default an empty one."""
    use_flash_attn: bool | None = None
    """The older form of `attn_implementation: flash`."""

    @model_validator(mode="after")
    def _check_adapter(self) -> LanguageKeys:
        if self.merge_adapter and self.adapter is None:
            raise ValueError("has merge_adapter, but no adapter to merge")
        if self.pretrained is None and (self.adapter is not None or self.save_adapter_only):
            raise ValueError("needs pretrained, the model under the adapter")
        if self.save_adapter_only and self.lora is None and (self.adapter is None or self.merge_adapter):
            raise ValueError("has save_adapter_only, but trains no adapter. Set lora")
        return self


class ViTWeightsKeys(Section):
    """The older form of `Model.pretrained`."""

    prefix_path: str
    """A .pdparams file without that ending."""
    finetune: bool | None = None
    """Leave out the pretrained head. The new classifier starts at zero."""


class ExpertKeys(Section):
    """What the families with [experts](experts.md) add."""

    num_experts: limits.Experts | None = None
    """The routed experts of each sparse layer. By default none in GPT, else 8."""
    num_experts_per_tok: PositiveInt | None = None
    """How many of them each token goes through. By default 2."""
    moe_ffn_hidden_size: limits.Width | None = None
    """The width of an expert's MLP. By default `ffn_hidden_size`."""
    num_shared_experts: limits.Experts | None = None
    """Further experts that take every token. By default none."""
    dense_layers: list[NonNegativeInt] | None = None
    """Layers that have a plain MLP, counted from 0."""
    norm_topk_prob: bool | None = None
    """Divide the chosen experts' probabilities by their sum. By default true."""
    router_aux_loss_coef: NonNegativeFloat | None = None
    """The weight of the balance loss. By default 0.01, or what `pretrained` trains with."""
    router_bias_update_rate: NonNegativeFloat | None = None
    """How far each update moves an expert's bias towards an even load. By default 0."""


class ViTKeys(Section):
    """The sizes of a vision transformer."""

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
    """A named size. The keys below override it; plain `ViT` has the base size."""
    class_num: limits.Vocabulary | None = None
    """By default 1000."""
    img_size: limits.Pixels | None = None
    """The side of an image in pixels."""
    patch_size: limits.Pixels | None = None
    """The side of a patch in pixels."""
    in_chans: limits.Width | None = None
    """Channels of an image. By default 3."""
    embed_dim: limits.Width | None = None
    """The model's width."""
    depth: limits.Layers | None = None
    """The number of blocks."""
    num_heads: limits.Heads | None = None
    """Attention heads."""
    mlp_ratio: Annotated[float, Field(gt=0, le=1024)] | None = None
    """The MLP's width as a multiple of the model's."""
    qkv_bias: bool | None = None
    """Biases for q, k and v. By default true."""
    epsilon: PositiveFloat | None = None
    """Of the layer norms. By default 1e-6."""
    representation_size: Annotated[int, Field(ge=0, le=limits.WIDTH)] | None = None
    """The width of a tanh layer before the classifier; 0 is none. Named sizes at 224 have one."""
    drop_rate: Probability | None = None
    """Dropout on the embeddings and on each block's two branches."""
    attn_drop_rate: Probability | None = None
    """Dropout on attention weights."""
    drop_path_rate: Probability | None = None
    """The chance that a sample skips a branch of the last block. It rises from 0 at the first."""
    pretrained: ViTWeightsKeys | None = None


class ClassLossKeys(Section):
    """A classifier's loss."""

    name: Literal["CELoss", "ViTCELoss"] | None = None
    """Softmax cross-entropy (default), or a sigmoid loss summed over the classes."""
    epsilon: Probability | None = None
    """Label smoothing."""


class ClassLossesKeys(Section):
    """A classifier's loss in each mode."""

    train: ClassLossKeys | None = None
    """The loss in training."""
    eval: ClassLossKeys | None = None
    """The loss in evaluation. By default training's, without smoothing."""


class ClassMetricKeys(Section):
    """A classifier's metric."""

    name: Literal["TopkAcc"] | None = None
    """Top-k accuracy, logged as `top1`, `top5` and so on."""
    topk: PositiveInt | list[PositiveInt] | None = None
    """By default 1 and, with more than five classes, 5."""


class ClassMetricsKeys(Section):
    """A classifier's metric in each mode."""

    train: ClassMetricKeys | None = None
    """The metric in training."""
    eval: ClassMetricKeys | None = None
    """The metric in evaluation."""


class ClassifierKeys(ModelKeys):
    """Image classification with a vision transformer."""

    model: ViTKeys | None = None
    """The vision transformer."""
    loss: ClassLossesKeys | None = None
    """Losses for training and evaluation."""
    metric: ClassMetricsKeys | None = None
    """Metrics for training and evaluation."""
