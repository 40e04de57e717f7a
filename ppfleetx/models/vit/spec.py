"""What a vision transformer is, under the names of the `Model.model` keys."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ppfleetx.errors import ConfigError
from ppfleetx.models.blocks import BlockSpec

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
