"""The floating-point operations that a model's products need. Recomputed ones do not count."""

from __future__ import annotations

from ppfleetx.models.blocks import BlockSpec

# A multiply and an add, in the forward pass and twice in the backward pass.
TRAINING_FLOPS_PER_PRODUCT = 6


def block_products(block: BlockSpec, tokens: int, pairs: int) -> int:
    """Multiplications in one block's forward pass, where `pairs` counts each query with each key that it sees."""
    attention_width = block.heads * block.head_dim
    projections = block.width * (2 * attention_width + 2 * block.kv_heads * block.head_dim)
    mlp = block.width * block.ffn_width * (3 if block.gated else 2)
    return tokens * (projections + mlp) + pairs * 2 * attention_width
