"""Gemma 3's `Model` keys. This file does not import Paddle."""

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from ppfleetx.models import mistral


class Keys(mistral.Keys):
    full_attention_layers: list[NonNegativeInt] | None = None
    """Layers without the sliding window, counted from 0. By default every sixth."""
    rope_local_theta: PositiveFloat | None = None
    """The base of rotary positions in the other layers, which are never stretched. By default 10000."""
    query_pre_attn_scalar: PositiveInt | None = None
    """Attention scores are divided by its square root. By default `head_dim`."""
