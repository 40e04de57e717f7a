"""The decoder of every family of language models, made of the parts that its spec builds, and its rotary angles."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle
from paddle import nn

from ppfleetx import device, ops
from ppfleetx.distributed.plan import Plan
from ppfleetx.models.common.blocks import Context, Execution, normal
from ppfleetx.models.common.spec import LanguageSpec
from ppfleetx.ops.layers import OutputHead


class CausalLM(nn.Layer):
    def __init__(self, spec: LanguageSpec, execution: Execution | None = None) -> None:
        super().__init__()
        execution = execution or Execution()
        self.spec = spec
        self.embeddings = spec.build_embeddings()
        self.layers = nn.LayerList([spec.build_block(index, execution) for index in range(spec.num_layers)])
        self.norm = spec.build_norm()
        self.head = OutputHead(
            spec.vocab_size,
            spec.hidden_size,
            weight=self.embeddings.tokens.weight if spec.tie_word_embeddings else None,
            weight_attr=None if spec.tie_word_embeddings else normal(spec.initializer_range),
            chunk_size=execution.loss_chunk_size,
        )
        self._radians = None
        if spec.rope_theta is not None:
            self._radians = frequencies(spec.head_dim, spec.rope_theta, spec.rope_scaling)

    def forward(self, input_ids: paddle.Tensor, position_ids: paddle.Tensor | None = None) -> paddle.Tensor:
        """Logits of shape [batch, length, vocabulary]."""
        return self.head(self.hidden_states(input_ids, position_ids))

    def hidden_states(
        self,
        input_ids: paddle.Tensor,
        position_ids: paddle.Tensor | None = None,
        *,
        starts: paddle.Tensor | None = None,
        cache: Any = None,
    ) -> paddle.Tensor:
        """What `head` takes. `starts` is the first key that each token sees; `cache.extend` adds earlier keys."""
        if position_ids is None:
            position_ids = paddle.cumsum(paddle.ones_like(input_ids), axis=1) - 1
        return self.norm(self.run_layers(input_ids, position_ids, self.context(position_ids, starts, cache)))

    def context(self, position_ids: paddle.Tensor, starts: paddle.Tensor | None = None, cache: Any = None) -> Context:
        angles = None if self._radians is None else cos_and_sin(position_ids, self._radians)
        return Context(angles, starts, cache)

    def run_layers(self, input_ids: paddle.Tensor, position_ids: paddle.Tensor, context: Context) -> paddle.Tensor:
        hidden = self.embeddings(input_ids, position_ids)
        for block in self.layers:
            hidden = block(hidden, context)
        return hidden

    def parallel_plan(self) -> Plan:
        return self.spec.plan()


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
