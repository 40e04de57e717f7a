"""The vision transformer, and its spec under the names of the `Model.model` keys."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import paddle
from paddle import nn

from ppfleetx import ops
from ppfleetx.distributed.plan import Plan
from ppfleetx.errors import ConfigError
from ppfleetx.models.common.blocks import Block, BlockSpec, Dropout, Execution, normal, plan_of_blocks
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


@dataclass(frozen=True)
class ViTSpec:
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
    carried: dict[str, Any] = field(default_factory=dict)
    """Keys of a published config.json that mean nothing here, and are written back with the model."""

    name = "ViT"

    @property
    def grid(self) -> int:
        return self.img_size // self.patch_size

    def architecture(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self).items()
        return {"name": self.name} | {key: value for key, value in fields if "drop" not in key and key != "carried"}

    def block(self) -> BlockSpec:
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
        of_the_head = ("id2label", "label2id", "problem_type")
        kept = {key: value for key, value in spec.carried.items() if key not in of_the_head}
        spec = dataclasses.replace(spec, carried=kept)
    return spec


class Embeddings(nn.Layer):
    def __init__(self, spec: ViTSpec) -> None:
        super().__init__()
        self._spec = spec
        self._features = spec.in_chans * spec.patch_size**2
        # Patches do not overlap, so their convolution is one product.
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
        rise = spec.drop_path_rate / max(1, spec.depth - 1)
        self.layers = nn.LayerList(
            [Block(spec.block(), index, execution or Execution(), index * rise) for index in range(spec.depth)]
        )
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
