"""SigLIP's vision transformer, and the projection of its patches into a language model's tokens."""

from __future__ import annotations

from typing import TYPE_CHECKING

import paddle
from paddle import nn

from ppfleetx import ops
from ppfleetx.errors import DataError
from ppfleetx.models.common.blocks import MLP, Attention, Block, Execution, normal
from ppfleetx.ops.layers import Linear

if TYPE_CHECKING:
    from ppfleetx.models.smolvlm.model import SmolVLM


class VisionTower(nn.Layer):
    def __init__(self, spec: SmolVLM, execution: Execution) -> None:
        super().__init__()
        self._spec, block = spec, spec.vision_block()
        features, joined = 3 * spec.patch_size**2, block.width * spec.scale_factor**2
        # Patches do not overlap, so their convolution is one matmul.
        self.patches = Linear(features, block.width, weight_attr=normal(features**-0.5))
        self.positions = self.create_parameter([spec.grid**2, block.width], attr=normal(block.width**-0.5))
        execution = Execution(execution.attention, execution.recompute)
        self.layers = nn.LayerList(
            Block(
                block.norm(), Attention(block, at, execution), block.norm(), MLP(block), recompute=execution.recompute
            )
            for at in range(spec.vision_num_layers)
        )
        self.norm = block.norm()
        for weight in self.parameters() if spec.freeze_vision else ():
            weight.stop_gradient = True
        std = spec.initializer_range * joined**-0.5  # Its outputs start as large as the embeddings.
        self.projection = Linear(joined, spec.hidden_size, bias=False, weight_attr=normal(std))

    def forward(self, pixels: paddle.Tensor | None) -> paddle.Tensor:
        """From [tiles, 3, side, side] to [tokens, width]. None is the blank patches of one token, which cost little."""
        size, factor = self._spec.patch_size, self._spec.scale_factor
        if pixels is None:
            grid, patches = factor, paddle.zeros([1, factor**2, 3 * size**2])
        else:
            grid, patches = self._spec.grid, self._cut(pixels)
        hidden = ops.add(self.patches(patches), self.positions[: grid**2])
        for block in self.layers:
            hidden = block(hidden)
        width, side = hidden.shape[-1], grid // factor
        squares = self.norm(hidden).reshape([-1, factor, side, factor * width]).transpose([0, 2, 1, 3])
        return ops.to_float32(self.projection(squares.reshape([-1, factor**2 * width])))

    def _cut(self, pixels: paddle.Tensor) -> paddle.Tensor:
        grid, size, side = self._spec.grid, self._spec.patch_size, self._spec.image_size
        if list(pixels.shape[1:]) != [3, side, side]:
            raise DataError(f"The model reads tiles of shape {[3, side, side]}, not {list(pixels.shape[1:])}.")
        if grid * size != side:
            pixels = pixels[:, :, : grid * size, : grid * size]
        cut = pixels.reshape([-1, 3, grid, size, grid, size]).transpose([0, 2, 4, 1, 3, 5])
        return cut.reshape([-1, grid**2, 3 * size**2])
