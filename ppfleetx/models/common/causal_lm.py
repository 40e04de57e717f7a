"""The decoder that is GPT or a member of the Llama family, as its spec says."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import nn

from ppfleetx import ops
from ppfleetx.distributed.plan import Plan
from ppfleetx.models.common import rotary
from ppfleetx.models.common.blocks import Block, Context, Dropout, Execution, normal, plan_of_blocks
from ppfleetx.models.common.spec import LanguageSpec
from ppfleetx.ops.layers import Embedding, OutputHead


class Embeddings(nn.Layer):
    def __init__(self, spec: LanguageSpec) -> None:
        super().__init__()
        self._padding_id = spec.padding_id
        self._learned_positions = spec.is_gpt
        std = spec.initializer_range
        self.tokens = Embedding(spec.vocab_size, spec.hidden_size, weight_attr=normal(std))
        if self._learned_positions:
            self.positions = Embedding(spec.max_positions, spec.hidden_size, weight_attr=normal(std))
        self.dropout = Dropout(spec.embedding_dropout_prob)

    def forward(self, input_ids: paddle.Tensor, position_ids: paddle.Tensor) -> paddle.Tensor:
        hidden = ops.to_float32(self.tokens(input_ids))
        if self._padding_id is not None and self.training:
            # Paddle's own `padding_idx` would also zero the token's vector.
            hidden = paddle.where((input_ids == self._padding_id).unsqueeze(-1), hidden.detach(), hidden)
        if self._learned_positions:
            hidden = ops.add(hidden, self.positions(position_ids))
        return self.dropout(hidden)


class CausalLM(nn.Layer):
    def __init__(self, spec: LanguageSpec, execution: Execution | None = None) -> None:
        super().__init__()
        execution = execution or Execution()
        block = spec.block()
        self.spec = spec
        self.embeddings = Embeddings(spec)
        self.layers = nn.LayerList([Block(block, index, execution) for index in range(spec.num_layers)])
        self.norm = block.norm()
        self.head = OutputHead(
            spec.vocab_size,
            spec.hidden_size,
            weight=self.embeddings.tokens.weight if spec.tie_word_embeddings else None,
            weight_attr=None if spec.tie_word_embeddings else normal(spec.initializer_range),
            chunk_size=execution.loss_chunk_size,
        )
        self._radians = None
        if spec.rope_theta is not None:
            self._radians = rotary.frequencies(spec.head_dim, spec.rope_theta, spec.rope_scaling)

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
        angles = None if self._radians is None else rotary.cos_and_sin(position_ids, self._radians)
        return Context(angles, starts, cache)

    def run_layers(self, input_ids: paddle.Tensor, position_ids: paddle.Tensor, context: Context) -> paddle.Tensor:
        hidden = self.embeddings(input_ids, position_ids)
        for block in self.layers:
            hidden = block(hidden, context)
        return hidden

    def parallel_plan(self) -> Plan:
        counts = ("num_attention_heads", "num_key_value_heads", "ffn_hidden_size")
        return plan_of_blocks(
            self.spec.block(),
            divisible={f"Model.{key}": getattr(self.spec, key) for key in counts},
            head=["norm", "head"],
            vocabulary=["embeddings.tokens", "head"],
        )
