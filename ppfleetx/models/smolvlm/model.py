"""SmolVLM, which transformers calls Idefics3: a Llama in whose input some tokens are a vision tower's features."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

from paddle import nn

from ppfleetx.data.text.images import ImageProcessor
from ppfleetx.data.text.tokenizer import Tokenizer
from ppfleetx.distributed.plan import Plan
from ppfleetx.errors import ConfigError
from ppfleetx.models import smolvlm
from ppfleetx.models.common.blocks import BlockSpec, Execution
from ppfleetx.models.hf.config_json import PublishedConfig, activation_name, token_ids
from ppfleetx.models.hf.weight_names import BlockNames, Piece, WeightMap, linear, norm
from ppfleetx.models.llama.model import Llama
from ppfleetx.models.smolvlm.tower import VisionTower

_TOWER = "model.vision_model"
_TOWER_BLOCK = BlockNames(
    f"{_TOWER}.encoder.layers",
    "layer_norm1",
    ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "self_attn.out_proj",
    "layer_norm2",
    ["mlp.fc1"],
    "mlp.fc2",
)
_COUNTS = {
    "vision_hidden_size": ("hidden_size", 1152),
    "vision_ffn_hidden_size": ("intermediate_size", 3072),
    "vision_num_layers": ("num_hidden_layers", 12),
    "vision_num_attention_heads": ("num_attention_heads", 16),
    "image_size": ("image_size", 224),
    "patch_size": ("patch_size", 32),
}
"""Our fields, with their keys in `vision_config` and transformers' defaults."""
# The published configs keep these from the code that trained them.
_UNREAD_IN_TEXT = ("perceiver_config", "pixel_shuffle_factor", "neftune_noise_alpha", *Llama.harmless)
_UNREAD_IN_VISION = ("initializer_range", "max_image_size", "size", "use_base_siglip", "tie_word_embeddings")


@dataclass(frozen=True, kw_only=True)
class SmolVLM(Llama):
    name = "SmolVLM"
    model_type = "idefics3"
    architectures = ("Idefics3ForConditionalGeneration", "Idefics3Model")
    config_schema = smolvlm.Keys
    reads_images = True
    harmless = ("vocab_size",)
    training_only = Llama.training_only | {"freeze_vision", "shard_vision", "image_longest_edge", "image_token_id"}

    image_size: int = 512
    patch_size: int = 16
    scale_factor: int = 4
    vision_hidden_size: int = 768
    vision_ffn_hidden_size: int = 3072
    vision_num_layers: int = 12
    vision_num_attention_heads: int = 12
    vision_hidden_act: str = "gelu_tanh"
    vision_norm_epsilon: float = 1e-6
    image_token_id: int | None = None
    image_longest_edge: int | None = None
    freeze_vision: bool = False
    shard_vision: bool = True

    @property
    def grid(self) -> int:
        """Patches along a tile's side."""
        return self.image_size // self.patch_size

    def check(self) -> None:
        super().check()
        if self.vision_hidden_size % self.vision_num_attention_heads:
            raise ConfigError(
                f"Model.vision_num_attention_heads ({self.vision_num_attention_heads}) must divide "
                f"Model.vision_hidden_size ({self.vision_hidden_size})."
            )
        if not self.grid or self.grid % self.scale_factor:
            raise ConfigError(
                f"Model.scale_factor ({self.scale_factor}) must divide the {self.grid} patches of a tile's side, "
                "which are Model.image_size over Model.patch_size."
            )

    def for_tokenizer(self, tokenizer: Tokenizer) -> SmolVLM:
        if tokenizer.images is None:
            return self
        self.check_tiles(tokenizer.images)
        return dataclasses.replace(self, image_token_id=tokenizer.image_id)

    def check_tiles(self, images: ImageProcessor) -> None:
        ours = self.image_size, (self.grid // self.scale_factor) ** 2
        if ours != (theirs := (images.tile_size, images.image_seq_len)):
            raise ConfigError(
                "The model turns a tile of {} pixels into {} tokens, but the tokenizer's image processor says {} and "
                "{}. Make its max_image_size and image_seq_len agree with Model.image_size, patch_size and "
                "scale_factor.".format(*ours, *theirs)
            )

    def vision_block(self, index: int = 0) -> BlockSpec:
        width, heads = self.vision_hidden_size, self.vision_num_attention_heads
        return BlockSpec(
            width=width,
            heads=heads,
            kv_heads=heads,
            head_dim=width // heads,
            ffn_width=self.vision_ffn_hidden_size,
            activation=self.vision_hidden_act,
            epsilon=self.vision_norm_epsilon,
            causal=False,
            init_std=(2 * width) ** -0.5,
            output_init_std=(2 * width) ** -0.5,
        )

    def build_vision(self, execution: Execution) -> nn.Layer:
        return VisionTower(self, execution)

    def plan(self) -> Plan:
        plan = super().plan()
        plan = dataclasses.replace(plan, stages=["vision", *plan.stages])
        if not self.shard_vision:
            return dataclasses.replace(plan, unsharded=["vision"])
        counts = ("vision_num_attention_heads", "vision_ffn_hidden_size")
        return dataclasses.replace(
            plan,
            column=[*plan.column, "vision.layers.*.attention.qkv", "vision.layers.*.mlp.up"],
            row=[*plan.row, "vision.layers.*.attention.out", "vision.layers.*.mlp.down"],
            sections={**plan.sections, "vision.layers.*.attention.qkv": self.vision_block().qkv_widths},
            divisible={**plan.divisible, **{f"Model.{key}": getattr(self, key) for key in counts}},
        )

    @classmethod
    def read_config(cls, config: PublishedConfig) -> dict[str, Any]:
        text, vision = (_section(config, key) for key in ("text_config", "vision_config"))
        text.only("model_type", "llama")
        text.only("use_resampler", False)
        text.only("qk_layer_norms", False)
        vision.only("num_channels", 3)
        vision.only("attention_dropout", 0)
        fields = Llama.read_config(text) | {ours: vision.count(*theirs) for ours, theirs in _COUNTS.items()}
        fields |= {
            "vision_hidden_act": vision.activation("hidden_act", "gelu_pytorch_tanh"),
            "vision_norm_epsilon": vision.positive("layer_norm_eps", 1e-6),
            "scale_factor": config.count("scale_factor", 2),
            "image_token_id": config.whole("image_token_id", 128257),
            "tie_word_embeddings": config.switch("tie_word_embeddings", False),
            "eos_ids": token_ids(config.peek("eos_token_id")) or fields["eos_ids"],
        }
        config.carry(text_config=text.finish(*_UNREAD_IN_TEXT), vision_config=vision.finish(*_UNREAD_IN_VISION))
        return fields

    def write_config(self) -> dict[str, Any]:
        tokens = {"bos_token_id": None, "eos_token_id": list(self.eos_ids) or None}
        text = tokens | self.carried.get("text_config", {}) | super().write_config() | {"model_type": "llama"}
        vision = {key: getattr(self, ours) for ours, (key, _) in _COUNTS.items()}
        vision |= {"hidden_act": activation_name(self.vision_hidden_act), "layer_norm_eps": self.vision_norm_epsilon}
        config = {
            "text_config": text,
            "vision_config": self.carried.get("vision_config", {}) | vision,
            "scale_factor": self.scale_factor,
            "tie_word_embeddings": self.tie_word_embeddings,
            "vocab_size": self.vocab_size,
        }
        return config if self.image_token_id is None else config | {"image_token_id": self.image_token_id}

    def weight_map(self) -> WeightMap:
        table = {
            name: [dataclasses.replace(one, name=one.name.replace("model.", "model.text_model.", 1)) for one in pieces]
            for name, pieces in super().weight_map().items()
        }
        width, patches = self.vision_hidden_size, f"{_TOWER}.embeddings.patch_embedding"
        tower = {
            "patches.weight": [Piece(f"{patches}.weight", (width, 3, self.patch_size, self.patch_size), True)],
            "patches.bias": [Piece(f"{patches}.bias", (width,))],
            "positions": [Piece(f"{_TOWER}.embeddings.position_embedding.weight", (self.grid**2, width))],
        }
        tower |= _TOWER_BLOCK.weight_map(self.vision_block, self.vision_num_layers)
        tower |= norm("norm", f"{_TOWER}.post_layernorm", width)
        projection = {"model.connector.modality_projection.proj": self.hidden_size}
        tower |= linear("projection", projection, width * self.scale_factor**2, bias=False)
        return table | {f"vision.{name}": pieces for name, pieces in tower.items()}


def _section(config: PublishedConfig, key: str) -> PublishedConfig:
    """Without its type of number, which would outlive a conversion to another."""
    if not isinstance(values := config.take(key), dict):
        config.wrong(key, values, "an object")
    return PublishedConfig(config.path, {name: one for name, one in values.items() if not name.endswith("dtype")})
