"""ViT as transformers stores it."""

from __future__ import annotations

from typing import Any

from ppfleetx.models.hf.config_json import Format, PublishedConfig, activation_name
from ppfleetx.models.hf.weight_names import BlockNames, Layout, Piece, linear, norm
from ppfleetx.models.vit.model import ViTSpec

_BLOCK = BlockNames(
    "vit.encoder.layer",
    "layernorm_before",
    [f"attention.attention.{part}" for part in ("query", "key", "value")],
    "attention.output.dense",
    "layernorm_after",
    ["intermediate.dense"],
    "output.dense",
)


def _read_config(config: PublishedConfig) -> ViTSpec:
    width, heads = config.count("hidden_size", 768), config.count("num_attention_heads", 12)
    config.only("head_dim", width // heads)
    labels = config.peek("id2label") or {}
    if not isinstance(labels, dict) or set(labels) != set(map(str, range(len(labels)))):
        config.wrong("id2label", labels, "a name for each class, counted from 0")
    return ViTSpec(
        class_num=config.count("num_labels", len(labels) or 2),
        img_size=config.count("image_size", 224),
        patch_size=config.count("patch_size", 16),
        in_chans=config.count("num_channels", 3),
        embed_dim=width,
        depth=config.count("num_hidden_layers", 12),
        num_heads=heads,
        mlp_dim=config.count("intermediate_size", 3072),
        activation=config.activation("hidden_act", "gelu"),
        qkv_bias=config.switch("qkv_bias", True),
        epsilon=config.positive("layer_norm_eps", 1e-12),
        representation_size=config.take("ppfleetx_representation_size", 0),
        drop_rate=config.probability("hidden_dropout_prob", 0.0),
        attn_drop_rate=config.probability("attention_probs_dropout_prob", 0.0),
        drop_path_rate=config.probability("ppfleetx_drop_path_rate", 0.0),
        carried=config.finish(
            "initializer_range", "encoder_stride", "pooler_output_size", "pooler_act", "problem_type"
        ),
    )


def _write_config(spec: ViTSpec) -> dict[str, Any]:
    labels = spec.carried.get("id2label") or {str(index): f"LABEL_{index}" for index in range(spec.class_num)}
    ours = {"ppfleetx_representation_size": spec.representation_size, "ppfleetx_drop_path_rate": spec.drop_path_rate}
    return {
        "image_size": spec.img_size,
        "patch_size": spec.patch_size,
        "num_channels": spec.in_chans,
        "hidden_size": spec.embed_dim,
        "num_hidden_layers": spec.depth,
        "num_attention_heads": spec.num_heads,
        "intermediate_size": spec.mlp_dim,
        "hidden_act": activation_name(spec.activation),
        "qkv_bias": spec.qkv_bias,
        "layer_norm_eps": spec.epsilon,
        "hidden_dropout_prob": spec.drop_rate,
        "attention_probs_dropout_prob": spec.attn_drop_rate,
        "id2label": labels,
        "label2id": {label: int(index) for index, label in labels.items()},
    } | {key: value for key, value in ours.items() if value}


def _layout(spec: ViTSpec) -> Layout:
    width, patches = spec.embed_dim, "vit.embeddings.patch_embeddings.projection"
    kernel = (width, spec.in_chans, spec.patch_size, spec.patch_size)
    layout = {
        "embeddings.class_token": [Piece("vit.embeddings.cls_token", (1, 1, width))],
        "embeddings.positions": [Piece("vit.embeddings.position_embeddings", (1, spec.grid**2 + 1, width))],
        "embeddings.patches.weight": [Piece(f"{patches}.weight", kernel, transposed=True)],
        "embeddings.patches.bias": [Piece(f"{patches}.bias", (width,))],
    }
    layout |= _BLOCK.layout(spec.block(), spec.depth) | norm("head.norm", "vit.layernorm", width)
    if spec.representation_size:
        layout |= linear("head.representation", {"vit.pooler.dense": spec.representation_size}, width, bias=True)
    if spec.class_num:
        layout |= linear("head.classifier", {"classifier": spec.class_num}, spec.representation_size or width, True)
    return layout


VIT = Format(
    ("ViTForImageClassification", "ViTModel"), "vit.", _read_config, _write_config, _layout, r".*\.position_ids"
)
