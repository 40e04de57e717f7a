"""SmolVLM's `Model` keys. This file does not import Paddle."""

from ppfleetx.config import Section
from ppfleetx.config.schema import limits


class Keys(Section):
    freeze_vision: bool | None = None
    """Do not train the vision tower. Its projection into the language model still learns."""
    shard_vision: bool | None = None
    """With false, tensor parallelism and sharding leave the vision tower unsplit on each rank. By default true."""
    image_longest_edge: limits.Pixels | None = None
    """Images are resized to this many pixels, and then cut into tiles. By default as the tokenizer's processor says."""
    image_size: limits.Pixels | None = None
    """A tile's side in pixels. By default 512."""
    patch_size: limits.Pixels | None = None
    """A patch's side in pixels. By default 16."""
    scale_factor: limits.Pixels | None = None
    """A square of this many patches a side becomes one token. By default 4."""
    vision_hidden_size: limits.Width | None = None
    """The vision tower's width. By default 768."""
    vision_ffn_hidden_size: limits.Width | None = None
    """The width of its MLPs. By default 3072."""
    vision_num_layers: limits.Layers | None = None
    """By default 12."""
    vision_num_attention_heads: limits.Heads | None = None
    """By default 12."""
