"""The angles of rotary positions, and the ways to stretch them over a longer context."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle

from ppfleetx import device, ops
from ppfleetx.errors import ConfigError

_ORIGINAL = "original_max_position_embeddings"
SCALING_KEYS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "default": ((), ()),
    "linear": (("factor",), ()),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL), ()),
    "yarn": (
        ("factor", _ORIGINAL),
        ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    ),
}
"""For each `rope_type`, the keys that it needs and those that it may have."""


def check_scaling(scaling: Mapping[str, Any]) -> None:
    needed, optional = SCALING_KEYS[kind := scaling["rope_type"]]
    if missing := [key for key in needed if key not in scaling]:
        raise ConfigError(f"Model.rope_scaling.{missing[0]} must be set, since rope_type is {kind}.")
    if stray := scaling.keys() - {"rope_type", *needed, *optional}:
        raise ConfigError(f"Model.rope_scaling.{min(stray)} is no key of rope_type {kind}. Remove it.")
    if scaling.get("low_freq_factor", 0) >= scaling.get("high_freq_factor", 1):
        raise ConfigError("Model.rope_scaling.low_freq_factor must be less than high_freq_factor.")
    if scaling.get("beta_slow", 1) > scaling.get("beta_fast", 32):
        raise ConfigError("Model.rope_scaling.beta_slow (by default 1) must be at most beta_fast (by default 32).")


def frequencies(head_dim: int, theta: float, scaling: Mapping[str, Any] | None) -> np.ndarray:
    """Radians per position for each pair of features."""
    # Rounded where the published models were, since a long context magnifies the last bit.
    exponents = (np.arange(0, head_dim, 2) / head_dim).astype(np.float32)
    plain = 1 / (theta ** exponents.astype(np.float64)).astype(np.float32)
    if scaling is None:
        return plain
    # Features that turn often within the original length may stay as they are. Slow ones are stretched.
    kept = np.zeros_like(plain)
    if scaling["rope_type"] == "llama3":
        turns = scaling[_ORIGINAL] * plain / (2 * np.pi)
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        kept = np.clip((turns - low) / (high - low), 0, 1)
    elif scaling["rope_type"] == "yarn":
        kept = _kept_by_yarn(head_dim, theta, scaling)
    return (plain * (kept + (1 - kept) / scaling["factor"])).astype(np.float32)


def _kept_by_yarn(head_dim: int, theta: float, scaling: Mapping[str, Any]) -> np.ndarray:
    """It falls evenly from the pair that makes `beta_fast` turns to the one that makes `beta_slow`."""
    first, last = (
        head_dim / 2 * math.log(scaling[_ORIGINAL] / (2 * math.pi * turns), theta)
        for turns in (scaling.get("beta_fast", 32), scaling.get("beta_slow", 1))
    )
    if scaling.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    return 1 - np.clip((np.arange(head_dim // 2) - first) / (last - first or 0.001), 0, 1)


def attention_factor(scaling: Mapping[str, Any] | None) -> float:
    """YaRN lengthens queries and keys, to keep attention as sharp over more positions."""
    if scaling is None or scaling["rope_type"] != "yarn":
        return 1.0
    growth = 0.1 * math.log(max(scaling["factor"], 1))
    above, below = (
        (scaling["mscale"], scaling["mscale_all_dim"]) if {"mscale", "mscale_all_dim"} <= {*scaling} else (1, 0)
    )
    return float(scaling.get("attention_factor", (1 + above * growth) / (1 + below * growth)))


def cos_and_sin(
    position_ids: paddle.Tensor, radians: np.ndarray, factor: float = 1.0
) -> tuple[paddle.Tensor, paddle.Tensor]:
    # Half precision cannot tell neighbouring positions apart.
    with ops.autocast("float32"):
        angles = position_ids.astype("float32").unsqueeze(-1) * device.to_tensor(radians)
        cos, sin = paddle.cos(angles), paddle.sin(angles)
        return (cos, sin) if factor == 1 else (cos * factor, sin * factor)
