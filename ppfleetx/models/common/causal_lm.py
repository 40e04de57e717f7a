"""The decoder of every family of language models, made of the parts that its spec builds."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
from paddle import nn

from ppfleetx.distributed.plan import Plan
from ppfleetx.errors import ModuleError
from ppfleetx.models.common import native_decoder
from ppfleetx.models.common.blocks import Attention, Block, Context, Execution, normal
from ppfleetx.models.common.images import BatchImages, with_features
from ppfleetx.models.common.rotary import attention_factor, cos_and_sin, frequencies
from ppfleetx.models.common.spec import LanguageSpec
from ppfleetx.ops.cpu.decoder import PackedModel
from ppfleetx.ops.layers import OutputHead


class CausalLM(nn.Layer):
    def __init__(self, spec: LanguageSpec, execution: Execution | None = None) -> None:
        super().__init__()
        execution = execution or Execution()
        self.spec = spec
        self.vision: Any = spec.build_vision(execution) if spec.reads_images else None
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
        thetas = {block.own_rope_theta for block in spec.block_counts}
        self._own_radians = {theta: frequencies(spec.head_dim, theta, None) for theta in thetas if theta}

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
        image_features: tuple[paddle.Tensor, np.ndarray] | None = None,
    ) -> paddle.Tensor:
        """What `head` takes. `starts` is the first key that each token sees; `cache.extend` adds earlier keys.

        `image_features` are rows from `vision`, and for each token the row that replaces it, or -1.
        """
        if position_ids is None:
            position_ids = paddle.cumsum(paddle.ones_like(input_ids), axis=1) - 1
        context = self.context(position_ids, starts, cache)
        if image_features is not None:
            context.images = BatchImages((), image_features[1], image_features[0])
        return self.norm(self.run_layers(input_ids, position_ids, context))

    def context(self, position_ids: paddle.Tensor, starts: paddle.Tensor | None = None, cache: Any = None) -> Context:
        factor = attention_factor(self.spec.rope_scaling)
        angles = None if self._radians is None else cos_and_sin(position_ids, self._radians, factor)
        context = Context(angles, starts, cache)
        context.length = position_ids.shape[1]
        context.own_rotary = {theta: cos_and_sin(position_ids, each) for theta, each in self._own_radians.items()}
        return context

    def run_layers(self, input_ids: paddle.Tensor, position_ids: paddle.Tensor, context: Context) -> paddle.Tensor:
        features = None
        if (images := context.images) is not None:
            features = self.vision(images.pixels()) if images.features is None else images.features
        hidden = self.run_unit(self.embeddings, features, input_ids, position_ids, context)
        for block in self.layers:
            hidden = block(hidden, context)
        return hidden

    def run_unit(
        self, unit: nn.Layer, hidden: Any, input_ids: paddle.Tensor, position_ids: paddle.Tensor, context: Context
    ) -> paddle.Tensor:
        """One of the plan's `stages`, on the output of the one before."""
        if unit is self.vision:
            return unit(context.images.pixels())
        if hidden is None:
            return unit(input_ids, position_ids)
        if unit is self.embeddings:
            return with_features(unit(input_ids, position_ids), hidden, context.images.slots)
        return unit(hidden, context)

    def packed(self, dtype: str) -> PackedModel | None:
        """A copy of the current weights that generates in one call to the CPU kernels, if those cover this model."""
        return native_decoder.copy_of(self, dtype) if type(self) is CausalLM else None

    def context_blocks(self) -> list[nn.Layer]:
        """For context parallelism. Their attention must be an `Attention`, which exchanges positions for heads."""
        for name, block in self.layers.named_children():
            attention = getattr(block, "attention", None)
            if not isinstance(block, Block) or getattr(type(attention), "forward", None) is not Attention.forward:
                raise ModuleError(
                    f"layers.{name} has an attention of its own, which would see only a part of each sequence. "
                    "Set Distributed.cp_degree to 1."
                )
        return list(self.layers)

    def parallel_plan(self) -> Plan:
        return self.spec.plan()
