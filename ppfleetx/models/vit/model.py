"""The vision transformer."""

from __future__ import annotations

import paddle
from paddle import nn

from ppfleetx import ops
from ppfleetx.distributed.plan import Plan
from ppfleetx.models.blocks import Block, Dropout, Execution, normal, plan_of_blocks
from ppfleetx.models.vit.spec import ViTSpec
from ppfleetx.ops.layers import Linear


class Embeddings(nn.Layer):
    def __init__(self, spec: ViTSpec) -> None:
        super().__init__()
        self._spec = spec
        self._features = spec.in_chans * spec.patch_size**2
        # Patches do not overlap, so their convolution is one product.
        self.patches = Linear(self._features, spec.embed_dim, weight_attr=normal(self._features**-0.5))
        self.class_token = self.create_parameter([1, 1, spec.embed_dim], attr=normal(0.02))
        self.positions = self.create_parameter([1, spec.grid**2 + 1, spec.embed_dim], attr=normal(0.02))
        self.dropout = Dropout(spec.drop_rate)

    def forward(self, images: paddle.Tensor) -> paddle.Tensor:
        grid, size = self._spec.grid, self._spec.patch_size
        if grid * size != self._spec.img_size:
            images = images[:, :, : grid * size, : grid * size]
        cut = images.reshape([-1, self._spec.in_chans, grid, size, grid, size]).transpose([0, 2, 4, 1, 3, 5])
        patches = ops.to_float32(self.patches(cut.reshape([-1, grid * grid, self._features])))
        class_tokens = ops.add(paddle.zeros_like(patches[:, :1]), self.class_token)
        return self.dropout(ops.add(paddle.concat([class_tokens, patches], axis=1), self.positions))


class Head(nn.Layer):
    """From the last block's output to float32 logits."""

    def __init__(self, spec: ViTSpec) -> None:
        super().__init__()
        width = spec.representation_size or spec.embed_dim
        self.norm = spec.block().norm()
        self.representation = None
        if spec.representation_size:
            self.representation = Linear(spec.embed_dim, width, weight_attr=normal(spec.embed_dim**-0.5))
        self.classifier = Linear(width, spec.class_num, weight_attr=normal(0.02))

    def forward(self, hidden: paddle.Tensor) -> paddle.Tensor:
        summary = self.norm(hidden[:, 0])
        if self.representation is not None:
            summary = paddle.tanh(ops.to_float32(self.representation(summary)))
        return ops.to_float32(self.classifier(summary))


class ViT(nn.Layer):
    def __init__(self, spec: ViTSpec, execution: Execution | None = None) -> None:
        super().__init__()
        self.spec = spec
        self.embeddings = Embeddings(spec)
        rise = spec.drop_path_rate / max(1, spec.depth - 1)
        self.layers = nn.LayerList(
            [Block(spec.block(), index, execution or Execution(), index * rise) for index in range(spec.depth)]
        )
        self.head = Head(spec)

    def forward(self, images: paddle.Tensor) -> paddle.Tensor:
        """Logits for images of shape [batch, channels, height, width]."""
        return self.head(self.run_layers(images))

    def run_layers(self, images: paddle.Tensor) -> paddle.Tensor:
        hidden = self.embeddings(images)
        for block in self.layers:
            hidden = block(hidden)
        return hidden

    def parallel_plan(self) -> Plan:
        divisible = {"Model.model.num_heads": self.spec.num_heads, "the MLP's width": self.spec.mlp_dim}
        return plan_of_blocks(self.spec.block(), divisible=divisible, head=["head"], vocabulary=[])
