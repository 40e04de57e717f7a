"""The angles of rotary positions."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle

from ppfleetx import device, ops


def frequencies(head_dim: int, theta: float, scaling: Mapping[str, Any] | None) -> np.ndarray:
    """Radians per position for each pair of features."""
    # Rounded where the published models were, since a long context magnifies the last bit.
    exponents = (np.arange(0, head_dim, 2) / head_dim).astype(np.float32)
    plain = 1 / (theta ** exponents.astype(np.float64)).astype(np.float32)
    if scaling is None:
        return plain
    kept = np.zeros_like(plain)
    if scaling["rope_type"] == "llama3":
        # Features that turn often within the original length stay as they are, slow ones are stretched.
        turns = scaling["original_max_position_embeddings"] * plain / (2 * np.pi)
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        kept = np.clip((turns - low) / (high - low), 0, 1)
    return (plain * (kept + (1 - kept) / scaling["factor"])).astype(np.float32)


def cos_and_sin(position_ids: paddle.Tensor, radians: np.ndarray) -> tuple[paddle.Tensor, paddle.Tensor]:
    # Half precision cannot tell neighbouring positions apart.
    with ops.autocast("float32"):
        angles = position_ids.astype("float32").unsqueeze(-1) * device.to_tensor(radians)
        return paddle.cos(angles), paddle.sin(angles)
