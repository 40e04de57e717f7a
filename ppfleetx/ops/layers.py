"""Layers over our operations. Their parameters are built in float32, and a matrix may then be held in half."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import paddle
from paddle import nn

from ppfleetx import paddle_private as private
from ppfleetx.ops import functional, loss
from ppfleetx.ops.cpu import rows
from ppfleetx.ops.cpu.memory import takes
from ppfleetx.ops.experts.layer import Experts
from ppfleetx.ops.loss import VocabularyShard
from ppfleetx.ops.paddle_amp import unrounded

__all__ = ["Embedding", "Experts", "LayerNorm", "Linear", "OutputHead", "RMSNorm", "VocabularyShard"]


def is_plain(layer: nn.Layer, *kinds: type[nn.Layer]) -> bool:
    """Whether it is exactly one of `kinds` and a call runs only our code, so that a kernel may stand in for it."""
    kind: Any = type(layer)
    if kind not in kinds or private.pre_hooks.of(layer) or private.post_hooks.of(layer):
        return False
    is_ours = getattr(kind.forward, "__globals__", {}).get("__name__", "").startswith("ppfleetx.")
    return is_ours and methods_of(kind).isdisjoint(vars(layer))


@functools.cache
def methods_of(kind: type) -> frozenset[str]:
    return frozenset(name for name, _ in inspect.getmembers(kind, inspect.isfunction))


class Linear(nn.Linear):
    """A product with its bias and activation in one pass."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        activation: str | None = None,
        weight_attr: Any = None,
    ) -> None:
        super().__init__(in_features, out_features, weight_attr, None if bias else False)
        self.activation = activation

    def forward(self, input: paddle.Tensor) -> paddle.Tensor:
        return functional.linear(input, self.weight, self.bias, self.activation)


class Embedding(nn.Embedding):
    def __init__(self, count: int, width: int, weight_attr: Any = None) -> None:
        super().__init__(count, width, weight_attr=weight_attr)

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return functional.embedding(x, self.weight)


class _Norm(nn.Layer):
    def __init__(self, width: int, epsilon: float, centred: bool) -> None:
        super().__init__()
        self.epsilon, self.centred = epsilon, centred
        self.weight = self.create_parameter([width], default_initializer=nn.initializer.Constant(1.0))
        self.bias = self.create_parameter([width], is_bias=True) if centred else None

    def forward(self, x: paddle.Tensor, residual: paddle.Tensor | None = None) -> Any:
        """The norm of `x`; or, given `residual`, the norm of `x + residual` and that sum in float32."""
        normed, total = functional.norm(x, residual, self.weight, self.bias, self.epsilon, self.centred)
        return normed if residual is None else (normed, total)


class LayerNorm(_Norm):
    def __init__(self, width: int, epsilon: float = 1e-5) -> None:
        super().__init__(width, epsilon, centred=True)


class RMSNorm(_Norm):
    def __init__(self, width: int, epsilon: float = 1e-6) -> None:
        super().__init__(width, epsilon, centred=False)


class OffsetRMSNorm(nn.Layer):
    """`RMSNorm` that scales by 1 + `weight`."""

    def __init__(self, width: int, epsilon: float = 1e-6) -> None:
        super().__init__()
        self.epsilon = epsilon
        self.weight = self.create_parameter([width], default_initializer=nn.initializer.Constant(0.0))

    def forward(self, x: paddle.Tensor, residual: paddle.Tensor | None = None) -> Any:
        normed, total = functional.norm(x, residual, _scales(self), None, self.epsilon, centred=False)
        return normed if residual is None else (normed, total)


def _scales(norm: Any) -> paddle.Tensor:
    if not isinstance(norm, OffsetRMSNorm):
        return norm.weight
    with unrounded():
        return norm.weight + 1.0


def fuses_head_norms(qkv: paddle.Tensor, q_norm: Any, k_norm: Any) -> bool:
    """Whether `norm_heads` may stand in for calls of these layers."""
    are_plain = all(is_plain(norm, RMSNorm, OffsetRMSNorm) for norm in (q_norm, k_norm))
    return are_plain and q_norm.epsilon == k_norm.epsilon and takes(qkv, q_norm.weight, k_norm.weight)


def norm_heads(qkv: paddle.Tensor, heads: int, kv_heads: int, q_norm: Any, k_norm: Any) -> paddle.Tensor:
    """[batch, length, q | k | v] after the norms of its query and key heads. Ask `fuses_head_norms` first."""
    return rows.norm_heads(qkv, _scales(q_norm), _scales(k_norm), rows.HeadsForm(heads, kv_heads, q_norm.epsilon))


class OutputHead(nn.Layer):
    """The output layer and its loss. Pass an embedding's `weight` to tie the two."""

    def __init__(
        self,
        vocab: int,
        width: int,
        weight: paddle.Tensor | None = None,
        weight_attr: Any = None,
        chunk_size: int | None = None,
    ) -> None:
        super().__init__()
        if weight is not None and list(weight.shape) != [vocab, width]:
            raise ValueError(f"a tied output weight must have shape {[vocab, width]}, not {weight.shape}")
        if chunk_size is not None and chunk_size < 1:
            raise ValueError(f"chunk_size must be positive, not {chunk_size}")
        self.weight = self.create_parameter([vocab, width], attr=weight_attr) if weight is None else weight
        self.chunk_size = chunk_size
        self.shard: VocabularyShard | None = None

    def forward(
        self,
        hidden: paddle.Tensor,
        labels: paddle.Tensor | None = None,
        token_weights: paddle.Tensor | None = None,
        *,
        fused: Callable[[paddle.Tensor, paddle.Tensor], paddle.Tensor] | None = None,
        z_loss: float = 0.0,
    ) -> paddle.Tensor:
        """The logits; with `labels`, each token's loss; with `token_weights` too, the weighted sum of the losses.

        `fused(hidden, weight)` is another loss. It runs in here, where sharding stage 3 has gathered the weight.
        """
        if fused is not None:
            return fused(hidden, self.matrix())
        if labels is None:
            return loss.logits(hidden, self.matrix(), self.shard)
        return loss.cross_entropy(hidden, self.matrix(), labels, token_weights, self.shard, self.chunk_size, z_loss)

    def matrix(self) -> paddle.Tensor:
        """What the hidden states are multiplied by. An adapter may replace some of the weight's rows."""
        return self.weight
