"""The vision transformer: its spec under the names of the `Model.model` keys, its form in transformers, its layers."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import nn

from ppfleetx import ops
from ppfleetx.distributed.plan import Plan
from ppfleetx.errors import ConfigError
from ppfleetx.models.common.blocks import MLP, Attention, Block, BlockSpec, Dropout, Execution, normal, plan_of_blocks
from ppfleetx.models.hf.config_json import PublishedConfig, activation_name
from ppfleetx.models.hf.weight_names import BlockNames, Piece, WeightMap, linear, norm
from ppfleetx.models.registry import Family
from ppfleetx.ops.layers import Linear

# Width, depth, heads and the MLP's width.
_SIZES = {
    "tiny": (192, 12, 3, 768),
    "base": (768, 12, 12, 3072),
    "large": (1024, 24, 16, 4096),
    "huge": (1280, 32, 16, 5120),
    "g": (1408, 40, 16, 6144),
    "G": (1664, 48, 16, 8192),
    "6B": (2320, 80, 16, 11495),
}
_BLOCK = BlockNames(
    "vit.encoder.layer",
    "layernorm_before",
    [f"attention.attention.{part}" for part in ("query", "key", "value")],
    "attention.output.dense",
    "layernorm_after",
    ["intermediate.dense"],
    "output.dense",
)


@dataclass(frozen=True, kw_only=True)
class ViTSpec(Family):
    name = "ViT"
    model_type = "vit"
    architectures = ("ViTForImageClassification", "ViTModel")
    base_prefix = "vit."
    buffers = r".*\.position_ids"
    harmless = ("initializer_range", "encoder_stride", "pooler_output_size", "pooler_act", "problem_type")
    training_only = frozenset({"drop_rate", "attn_drop_rate", "drop_path_rate"})
    adjustable = frozenset({"epsilon", "class_num", "img_size", "representation_size"})
    kind = "a ViT"
    module = "GeneralClsModule"

    class_num: int = 1000
    img_size: int = 224
    patch_size: int = 16
    in_chans: int = 3
    embed_dim: int = 768
    depth: int = 12
    num_heads: int = 12
    mlp_dim: int = 3072
    activation: str = "gelu"
    qkv_bias: bool = True
    epsilon: float = 1e-6
    representation_size: int = 0
    drop_rate: float = 0.0
    attn_drop_rate: float = 0.0
    drop_path_rate: float = 0.0

    @property
    def grid(self) -> int:
        return self.img_size // self.patch_size

    def block(self, index: int = 0) -> BlockSpec:
        std = (2 * self.embed_dim) ** -0.5
        return BlockSpec(
            width=self.embed_dim,
            heads=self.num_heads,
            kv_heads=self.num_heads,
            head_dim=self.embed_dim // self.num_heads,
            ffn_width=self.mlp_dim,
            activation=self.activation,
            epsilon=self.epsilon,
            causal=False,
            init_std=std,
            output_init_std=std,
            qkv_bias=self.qkv_bias,
            residual_dropout=self.drop_rate,
            attention_dropout=self.attn_drop_rate,
        )

    def build_block(self, index: int, execution: Execution) -> nn.Layer:
        block, rise = self.block(index), self.drop_path_rate / max(1, self.depth - 1)
        parts = block.norm(), Attention(block, index, execution), block.norm(), MLP(block)
        return Block(*parts, recompute=execution.recompute_of(index), dropout=self.drop_rate, drop_path=index * rise)

    @classmethod
    def read_config(cls, config: PublishedConfig) -> dict[str, Any]:
        width, heads = config.count("hidden_size", 768), config.count("num_attention_heads", 12)
        config.only("head_dim", width // heads)
        labels = config.peek("id2label") or {}
        if not isinstance(labels, dict) or set(labels) != set(map(str, range(len(labels)))):
            config.wrong("id2label", labels, "a name for each class, counted from 0")
        classes = config.count("num_labels", len(labels) or 2)
        return {
            "class_num": 0 if config.peek("architectures") == ["ViTModel"] else classes,
            "img_size": config.count("image_size", 224),
            "patch_size": config.count("patch_size", 16),
            "in_chans": config.count("num_channels", 3),
            "embed_dim": width,
            "depth": config.count("num_hidden_layers", 12),
            "num_heads": heads,
            "mlp_dim": config.count("intermediate_size", 3072),
            "activation": config.activation("hidden_act", "gelu"),
            "qkv_bias": config.switch("qkv_bias", True),
            "epsilon": config.positive("layer_norm_eps", 1e-12),
            "representation_size": config.take("ppfleetx_representation_size", 0),
            "drop_rate": config.probability("hidden_dropout_prob", 0.0),
            "attn_drop_rate": config.probability("attention_probs_dropout_prob", 0.0),
            "drop_path_rate": config.probability("ppfleetx_drop_path_rate", 0.0),
        }

    def write_config(self) -> dict[str, Any]:
        labels = self.carried.get("id2label") or {str(index): f"LABEL_{index}" for index in range(self.class_num)}
        ours = {
            "ppfleetx_representation_size": self.representation_size,
            "ppfleetx_drop_path_rate": self.drop_path_rate,
        }
        return {
            "image_size": self.img_size,
            "patch_size": self.patch_size,
            "num_channels": self.in_chans,
            "hidden_size": self.embed_dim,
            "num_hidden_layers": self.depth,
            "num_attention_heads": self.num_heads,
            "intermediate_size": self.mlp_dim,
            "hidden_act": activation_name(self.activation),
            "qkv_bias": self.qkv_bias,
            "layer_norm_eps": self.epsilon,
            "hidden_dropout_prob": self.drop_rate,
            "attention_probs_dropout_prob": self.attn_drop_rate,
            "id2label": labels,
            "label2id": {label: int(index) for index, label in labels.items()},
        } | {key: value for key, value in ours.items() if value}

    def weight_map(self) -> WeightMap:
        width, patches = self.embed_dim, "vit.embeddings.patch_embeddings.projection"
        kernel = (width, self.in_chans, self.patch_size, self.patch_size)
        table = {
            "embeddings.class_token": [Piece("vit.embeddings.cls_token", (1, 1, width))],
            "embeddings.positions": [Piece("vit.embeddings.position_embeddings", (1, self.grid**2 + 1, width))],
            "embeddings.patches.weight": [Piece(f"{patches}.weight", kernel, transposed=True)],
            "embeddings.patches.bias": [Piece(f"{patches}.bias", (width,))],
        }
        table |= _BLOCK.weight_map(self.block, self.depth) | norm("head.norm", "vit.layernorm", width)
        if self.representation_size:
            table |= linear("head.representation", {"vit.pooler.dense": self.representation_size}, width, bias=True)
        if self.class_num:
            table |= linear("head.classifier", {"classifier": self.class_num}, self.representation_size or width, True)
        return table

    def why_unconvertible(self) -> str | None:
        if self.class_num and not self.representation_size:
            return None
        return (
            "has a representation layer or no classifier, unlike transformers' ViTForImageClassification. "
            "Only a ViT trained with Model.model.representation_size: 0 converts."
        )


def vit_spec(keys: Mapping[str, Any], base: ViTSpec | None = None) -> ViTSpec:
    """The written keys, over the named size, over a pretrained model's spec."""
    values = dict(keys)
    name = values.pop("name", "ViT")
    spec = base or ViTSpec()
    if name != "ViT":
        _, size, patch, side = name.split("_")
        width, depth, heads, mlp_dim = _SIZES[size]
        sizes = {"embed_dim": width, "depth": depth, "num_heads": heads, "mlp_dim": mlp_dim}
        spec = dataclasses.replace(spec, patch_size=int(patch.removeprefix("patch")), img_size=int(side), **sizes)  # type: ignore[arg-type]
        if base is None and side == "224":
            values.setdefault("representation_size", values.get("embed_dim", width))
    ratio = values.pop("mlp_ratio", spec.mlp_dim / spec.embed_dim)
    spec = dataclasses.replace(spec, mlp_dim=max(1, round(ratio * values.get("embed_dim", spec.embed_dim))), **values)
    if spec.embed_dim % spec.num_heads:
        raise ConfigError(f"Model.model.num_heads ({spec.num_heads}) must divide embed_dim ({spec.embed_dim}).")
    if spec.patch_size > spec.img_size:
        raise ConfigError(f"Model.model.patch_size ({spec.patch_size}) must not exceed img_size ({spec.img_size}).")
    if base is not None and (spec.class_num, spec.representation_size) != (base.class_num, base.representation_size):
        return without_class_names(spec)
    return spec


def without_class_names(spec: ViTSpec) -> ViTSpec:
    kept = {key: value for key, value in spec.carried.items() if key not in ("id2label", "label2id", "problem_type")}
    return dataclasses.replace(spec, carried=kept)


class Embeddings(nn.Layer):
    def __init__(self, spec: ViTSpec) -> None:
        super().__init__()
        self._spec = spec
        self._features = spec.in_chans * spec.patch_size**2
        # Patches do not overlap, so their convolution is one matmul.
        self.patches = Linear(self._features, spec.embed_dim, weight_attr=normal(self._features**-0.5))
        self.class_token = self.create_parameter([1, 1, spec.embed_dim], attr=normal(0.02))
        self.positions = self.create_parameter([1, spec.grid**2 + 1, spec.embed_dim], attr=normal(0.02))
        self.dropout = Dropout(spec.drop_rate)

    def forward(self, images: paddle.Tensor) -> paddle.Tensor:
        grid, size = self._spec.grid, self._spec.patch_size
        if grid * size != self._spec.img_size:
            images = images[:, :, : grid * size, : grid * size]
        cut = images.reshape([-1, self._spec.in_chans, grid, size, grid, size]).transpose([0, 2, 4, 1, 3, 5])
        patches = ops.to_float32(self.patches(cut.reshape([-1, grid * grid, self._features])))
        class_tokens = ops.add(paddle.zeros_like(patches[:, :1]), self.class_token)
        return self.dropout(ops.add(paddle.concat([class_tokens, patches], axis=1), self.positions))


class Head(nn.Layer):
    """From the last block's output to float32 logits."""

    def __init__(self, spec: ViTSpec) -> None:
        super().__init__()
        width = spec.representation_size or spec.embed_dim
        self.norm = spec.block().norm()
        self.representation = None
        if spec.representation_size:
            self.representation = Linear(spec.embed_dim, width, weight_attr=normal(spec.embed_dim**-0.5))
        self.classifier = Linear(width, spec.class_num, weight_attr=normal(0.02))

    def forward(self, hidden: paddle.Tensor) -> paddle.Tensor:
        summary = self.norm(hidden[:, 0])
        if self.representation is not None:
            summary = paddle.tanh(ops.to_float32(self.representation(summary)))
        return ops.to_float32(self.classifier(summary))


class ViT(nn.Layer):
    def __init__(self, spec: ViTSpec, execution: Execution | None = None) -> None:
        super().__init__()
        self.spec = spec
        self.embeddings = Embeddings(spec)
        self.layers = nn.LayerList([spec.build_block(index, execution or Execution()) for index in range(spec.depth)])
        self.head = Head(spec)

    def forward(self, images: paddle.Tensor) -> paddle.Tensor:
        """Logits for images of shape [batch, channels, height, width]."""
        return self.head(self.run_layers(images))

    def run_layers(self, images: paddle.Tensor) -> paddle.Tensor:
        hidden = self.embeddings(images)
        for block in self.layers:
            hidden = block(hidden)
        return hidden

    def parallel_plan(self) -> Plan:
        divisible = {"Model.model.num_heads": self.spec.num_heads, "the MLP's width": self.spec.mlp_dim}
        return plan_of_blocks(self.spec.block(), divisible=divisible, head=["head"], vocabulary=[])
