"""The encoder's layers."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import nn

from ppfleetx import ops
from ppfleetx.distributed.plan import Plan
from ppfleetx.models.bert.model import BERT
from ppfleetx.models.common.blocks import MLP, Attention, Context, Dropout, Execution, normal, plan_of_blocks
from ppfleetx.models.common.padding import PaddedInputs
from ppfleetx.ops.layers import Embedding, Linear, OutputHead


class Embeddings(nn.Layer):
    def __init__(self, spec: BERT) -> None:
        super().__init__()
        self._spec = spec
        width, std = spec.hidden_size, spec.initializer_range
        self.tokens = Embedding(spec.vocab_size, width, weight_attr=normal(std))
        self.positions = Embedding(spec.max_positions, width, weight_attr=normal(std))
        self.types = Embedding(spec.type_vocab_size, width, weight_attr=normal(std))
        if spec.task_types:
            self.tasks = Embedding(spec.task_types[0], width, weight_attr=normal(std))
        self.norm = spec.block().norm()
        self.dropout = Dropout(spec.hidden_dropout_prob)

    def forward(self, inputs: PaddedInputs) -> paddle.Tensor:
        spec, ids = self._spec, inputs.ids
        hidden = ops.to_float32(self.tokens(ids))
        if spec.pad_token_id is not None and self.training:
            hidden = paddle.where((ids == spec.pad_token_id).unsqueeze(-1), hidden.detach(), hidden)
        types = paddle.zeros_like(ids) if inputs.types is None else inputs.types
        hidden = ops.add(ops.add(hidden, self.types(types)), self.positions(inputs.positions))
        if spec.task_types:
            hidden = ops.add(hidden, self.tasks(paddle.full_like(ids, spec.task_types[1])))
        return self.dropout(ops.to_float32(self.norm(hidden)))


class PostNormBlock(nn.Layer):
    """Attention and an MLP, each inside a residual connection and before a norm."""

    def __init__(self, spec: BERT, index: int, execution: Execution) -> None:
        super().__init__()
        block = spec.block(index)
        self._recompute = execution.recompute_of(index)
        self.attention, self.attention_norm = Attention(block, index, execution), block.norm()
        self.mlp, self.mlp_norm = MLP(block), block.norm()
        self.dropout = Dropout(block.residual_dropout)

    def forward(self, hidden: paddle.Tensor, context: Context) -> paddle.Tensor:
        return self._run("full", self._compute, hidden, context)

    def _compute(self, hidden: paddle.Tensor, context: Context) -> paddle.Tensor:
        attended = self._run("full_attn", self.attention, hidden, context)
        hidden = ops.to_float32(self.attention_norm(self.dropout(attended), hidden)[0])
        return ops.to_float32(self.mlp_norm(self.dropout(self.mlp(hidden)), hidden)[0])

    def _run(self, granularity: str, part: Any, hidden: paddle.Tensor, context: Context) -> paddle.Tensor:
        if self._recompute == granularity and self.training and paddle.is_grad_enabled():
            return ops.recompute(part, hidden, context)
        return part(hidden, context)


class Head(nn.Layer):
    """The heads that the spec has. Their logits are float32."""

    def __init__(self, spec: BERT, tokens: paddle.Tensor) -> None:
        super().__init__()
        self._spec = spec
        width, std = spec.hidden_size, spec.initializer_range
        if spec.pooler:
            self.pooler = Linear(width, width, weight_attr=normal(std))
        if spec.masked_lm:
            self.transform = Linear(width, width, activation=spec.hidden_act, weight_attr=normal(std))
            self.norm = spec.block().norm()
            self.decoder = OutputHead(spec.vocab_size, width, weight=tokens)
            self.bias = self.create_parameter([spec.vocab_size], is_bias=True)
        if spec.binary_head:
            self.binary = Linear(width, 2, weight_attr=normal(std))
        if spec.num_classes:
            rate = spec.hidden_dropout_prob if spec.classifier_dropout is None else spec.classifier_dropout
            self.dropout = Dropout(rate)
            self.classifier = Linear(width, spec.num_classes, weight_attr=normal(std))

    def forward(
        self, hidden: paddle.Tensor, inputs: PaddedInputs, columns: paddle.Tensor | None = None
    ) -> dict[str, paddle.Tensor]:
        """`logits` of the classes, or of the tokens at `columns`; and with a binary head, `binary_logits`."""
        spec, outputs = self._spec, {}
        if spec.masked_lm:
            tokens = self.norm(self.transform(inputs.picked(hidden, columns)))
            outputs["logits"] = self.decoder(tokens) + self.bias
        if spec.pooler:
            pooled = paddle.tanh(ops.to_float32(self.pooler(inputs.first(hidden))))
            if spec.binary_head:
                outputs["binary_logits"] = ops.to_float32(self.binary(pooled))
            if spec.num_classes:
                outputs["logits"] = ops.to_float32(self.classifier(self.dropout(pooled)))
        return outputs


class Encoder(nn.Layer):
    def __init__(self, spec: BERT, execution: Execution | None = None) -> None:
        super().__init__()
        self.spec = spec
        self.embeddings = Embeddings(spec)
        self.layers = nn.LayerList([PostNormBlock(spec, i, execution or Execution()) for i in range(spec.num_layers)])
        self.head = Head(spec, self.embeddings.tokens.weight)

    def forward(
        self,
        input_ids: paddle.Tensor,
        attention_mask: paddle.Tensor | None = None,
        token_type_ids: paddle.Tensor | None = None,
    ) -> dict[str, paddle.Tensor]:
        """The head's outputs, for inputs of shape [batch, length]."""
        inputs = PaddedInputs(input_ids, attention_mask, token_type_ids)
        hidden, context = self.embed(inputs), self.context_of(inputs)
        for block in self.layers:
            hidden = block(hidden, context)
        return self.outputs(hidden, inputs)

    def embed(self, inputs: PaddedInputs) -> paddle.Tensor:
        return self.embeddings(inputs)

    def context_of(self, inputs: PaddedInputs) -> Context:
        return Context(starts=inputs.starts)

    def outputs(self, hidden: paddle.Tensor, inputs: PaddedInputs) -> dict[str, paddle.Tensor]:
        return self.head(hidden, inputs)

    def parallel_plan(self) -> Plan:
        spec = self.spec
        divisible = {f"Model.{key}": getattr(spec, key) for key in ("num_attention_heads", "ffn_hidden_size")}
        vocabulary = ["embeddings.tokens", *(["head.decoder"] if spec.masked_lm else [])]
        return plan_of_blocks(spec.block(), divisible=divisible, head=["head"], vocabulary=vocabulary)
