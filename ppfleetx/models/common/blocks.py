"""The parts that families build a transformer from, and their floating-point operations."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import nn
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker

from ppfleetx import ops
from ppfleetx.distributed import topology
from ppfleetx.distributed.context.attention import over_heads
from ppfleetx.distributed.expert.routing import Rows
from ppfleetx.distributed.plan import Plan
from ppfleetx.distributed.rng import REPLICATED_STREAM, split_stream
from ppfleetx.errors import ConfigError
from ppfleetx.log import notice
from ppfleetx.ops.layers import Embedding, LayerNorm, Linear, OffsetRMSNorm, RMSNorm, fuses_head_norms, norm_heads
from ppfleetx.ops.paddle_amp import unrounded


@dataclass(frozen=True)
class ExpertSpec:
    count: int
    per_token: int
    ffn_width: int
    normalize: bool
    router_bias: bool
    loss_coefficient: float
    """This layer's share."""
    bias_rate: float


@dataclass(frozen=True)
class BlockSpec:
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn_width: int
    activation: Any
    epsilon: float
    causal: bool
    init_std: float
    output_init_std: float
    rms_norm: bool = False
    gated: bool = False
    qk_norm: bool = False
    qkv_bias: bool = True
    out_bias: bool = True
    mlp_bias: bool = True
    residual_dropout: float = 0.0
    attention_dropout: float = 0.0
    window: int | None = None
    """The most keys that a query sees, its own included."""
    experts: ExpertSpec | None = None
    """With them, `ffn_width` is that of all shared experts, and may be 0."""
    attention_scale: float | None = None
    interleaved_rotary: bool = False
    """Whether rotary positions turn pairs of neighbours, and not a head's two halves."""
    own_rope_theta: float | None = None
    """In place of the model's rotary base and its scaling."""
    offset_norm: bool = False

    @property
    def qkv_widths(self) -> tuple[int, int, int]:
        return self.heads * self.head_dim, self.kv_heads * self.head_dim, self.kv_heads * self.head_dim

    def norm(self) -> nn.Layer:
        return (self.rms_class if self.rms_norm else LayerNorm)(self.width, self.epsilon)

    @property
    def rms_class(self) -> type[nn.Layer]:
        return OffsetRMSNorm if self.offset_norm else RMSNorm


@dataclass(frozen=True)
class Execution:
    """Settings that change time and memory, and never the result."""

    attention: Any = "auto"
    recompute: str | None = None
    no_recompute_layers: tuple[int, ...] = ()
    loss_chunk_size: int | None = None

    @staticmethod
    def from_config(configs: Mapping[str, Any], layers: int) -> Execution:
        keys = written(configs.get("Model"))
        recompute = keys.get("recompute_granularity", "full") if keys.get("use_recompute") else None
        kept = tuple(keys.get("no_recompute_layers", ()))
        if any(index >= layers for index in kept):
            raise ConfigError(
                f"Model.no_recompute_layers names layer {max(kept)}, but the layers are 0 to {layers - 1}."
            )
        if not recompute and (kept or keys.get("recompute_granularity", "full") != "full"):
            notice("Model.recompute_granularity and no_recompute_layers have no effect without Model.use_recompute.")
        attention = keys.get("attn_implementation", "flash" if keys.get("use_flash_attn") else "auto")
        return Execution(
            attention="flash" if attention == "flash_attention_2" else attention,
            recompute=recompute,
            no_recompute_layers=kept,
            loss_chunk_size=keys.get("loss_chunk_size"),
        )

    def recompute_of(self, layer: int) -> str | None:
        return None if layer in self.no_recompute_layers else self.recompute


class Context:
    """What all blocks need to know of a batch's positions. It always covers the whole length."""

    def __init__(self, rotary: Any = None, starts: paddle.Tensor | None = None, cache: Any = None) -> None:
        self.rotary = rotary
        self.starts = starts
        self.cache = cache
        self.length = 0
        self.own_rotary: dict[float, Any] = {}
        """By `BlockSpec.own_rope_theta`."""
        self.rows: Rows | None = None
        """For balancing experts in training."""
        self.images: Any = None
        """A `BatchImages`, for a model with a vision tower."""
        self.compaction: Any = None
        """A `Compaction`, if the blocks take the batch as one sequence."""


class Dropout(nn.Dropout):
    @property
    def rate(self) -> float:
        return self.p if self.training else 0.0

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return ops.dropout(x, self.p, True) if self.rate else x


class Embeddings(nn.Layer):
    def __init__(
        self,
        tokens: int,
        width: int,
        positions: int | None,
        std: float,
        dropout: float,
        padding_id: int | None,
        scale: float = 1.0,
    ) -> None:
        super().__init__()
        self._padding_id, self._scale = padding_id, scale
        self._learned_positions = positions is not None
        self.tokens = Embedding(tokens, width, weight_attr=normal(std))
        if positions is not None:
            self.positions = Embedding(positions, width, weight_attr=normal(std))
        self.dropout = Dropout(dropout)

    def forward(self, input_ids: paddle.Tensor, position_ids: paddle.Tensor) -> paddle.Tensor:
        hidden = ops.to_float32(self.tokens(input_ids))
        if self._padding_id is not None and self.training:
            # Paddle's own `padding_idx` would also zero the token's vector.
            hidden = paddle.where((input_ids == self._padding_id).unsqueeze(-1), hidden.detach(), hidden)
        if self._scale != 1:
            with unrounded():
                hidden = hidden * self._scale
        if self._learned_positions:
            hidden = ops.add(hidden, self.positions(position_ids))
        return self.dropout(hidden)


class Attention(nn.Layer):
    def __init__(self, spec: BlockSpec, index: int, execution: Execution) -> None:
        super().__init__()
        self._spec = spec
        self._index = index
        self._implementation = execution.attention
        self._recompute = execution.recompute_of(index) == "core_attn"
        self.qkv = Linear(spec.width, sum(spec.qkv_widths), bias=spec.qkv_bias, weight_attr=normal(spec.init_std))
        if spec.qk_norm:
            self.q_norm = spec.rms_class(spec.head_dim, spec.epsilon)
            self.k_norm = spec.rms_class(spec.head_dim, spec.epsilon)
        self.dropout = Dropout(spec.attention_dropout)
        self.out = Linear(spec.qkv_widths[0], spec.width, bias=spec.out_bias, weight_attr=normal(spec.output_init_std))

    def forward(self, hidden: paddle.Tensor, context: Context) -> paddle.Tensor:
        return self.out(_run(self._attend, self.qkv(hidden), context, self._recompute and self.training))

    def _attend(self, qkv: paddle.Tensor, context: Context) -> paddle.Tensor:
        # Tensor parallelism leaves this rank some of the heads.
        parts = sum(self._spec.qkv_widths) // qkv.shape[-1]
        heads, kv_heads = self._spec.heads // parts, self._spec.kv_heads // parts
        if context.cache is not None or not paddle.in_dynamic_mode():
            return self._attend_heads(context, qkv, heads, kv_heads)
        return over_heads(qkv, heads, kv_heads, functools.partial(self._attend_heads, context))

    def _attend_heads(self, context: Context, qkv: paddle.Tensor, heads: int, kv_heads: int) -> paddle.Tensor:
        spec = self._spec
        rotary = context.own_rotary[spec.own_rope_theta] if spec.own_rope_theta else context.rotary
        needs_norm = spec.qk_norm
        if needs_norm and fuses_head_norms(qkv, self.q_norm, self.k_norm):
            qkv, needs_norm = norm_heads(qkv, heads, kv_heads, self.q_norm, self.k_norm), False
        stays_whole = not (needs_norm or spec.interleaved_rotary)
        fusable = hasattr(context.cache, "views") and stays_whole and not (spec.attention_scale or self.training)
        if fusable and ops.fuses_decoding(qkv, self._implementation):
            keys, values = context.cache.views(self._index, kv_heads, spec.head_dim, qkv.dtype)
            return ops.cached_attention(qkv, keys, values, rotary=rotary, starts=context.starts, window=spec.window)
        options: dict[str, Any] = {
            "causal": spec.causal,
            "starts": context.starts,
            "window": spec.window,
            "dropout": self.dropout.rate,
            "scale": spec.attention_scale,
            "implementation": self._implementation,
        }
        if context.compaction is not None:
            options |= context.compaction.mask(spec.window)
        stream = split_stream() if self.dropout.rate else contextlib.nullcontext()
        if context.cache is None and stays_whole:
            with stream:
                return ops.self_attention(qkv, heads, kv_heads, rotary=rotary, **options)

        by_head = qkv.reshape([0, 0, heads + 2 * kv_heads, spec.head_dim])
        q, k, v = paddle.split(by_head, [heads, kv_heads, kv_heads], axis=2)
        if needs_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        if spec.interleaved_rotary:  # A score is the same in any order of the features.
            q, k = _evens_then_odds(q), _evens_then_odds(k)
        if rotary is not None:
            q, k = ops.rotary(q, *rotary), ops.rotary(k, *rotary)
        if context.cache is not None:
            k, v = context.cache.extend(self._index, k, v)
        with stream:
            return ops.attention(q, k, v, **options).reshape([0, 0, heads * spec.head_dim])


def _evens_then_odds(x: paddle.Tensor) -> paddle.Tensor:
    heads, dim = x.shape[2:]
    return x.reshape([0, 0, heads, dim // 2, 2]).transpose([0, 1, 2, 4, 3]).reshape([0, 0, heads, dim])


class MLP(nn.Layer):
    """When gated, `up` holds the gate's columns and then its own."""

    def __init__(self, spec: BlockSpec) -> None:
        super().__init__()
        self._gate = spec.activation if spec.gated else None
        self.up = Linear(
            spec.width,
            spec.ffn_width * (2 if spec.gated else 1),
            bias=spec.mlp_bias,
            activation=None if spec.gated else spec.activation,
            weight_attr=normal(spec.init_std),
        )
        self.down = Linear(spec.ffn_width, spec.width, bias=spec.mlp_bias, weight_attr=normal(spec.output_init_std))

    def forward(self, hidden: paddle.Tensor) -> paddle.Tensor:
        hidden = self.up(hidden)
        return self.down(ops.glu(hidden, self._gate) if self._gate else hidden)


class DropPath(Dropout):
    """Drops a whole branch for a sample. All of a sample's tokens agree, on whichever ranks they lie."""

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        if not self.rate:
            return x
        shared = topology.current().same_samples.size > 1
        with get_rng_state_tracker().rng_state(REPLICATED_STREAM) if shared else contextlib.nullcontext():
            kept = (paddle.rand([x.shape[0], 1, 1]) >= self.p).astype("float32")
        return ops.to_float32(x) * (kept / (1 - self.p))


class Block(nn.Layer):
    """Attention and an MLP, each after a norm and inside a residual connection.

    `mlp_norm(branch, residual)` returns the norm of their sum, and the sum. `out_norms` follow the two branches.
    """

    def __init__(
        self,
        attention_norm: nn.Layer,
        attention: nn.Layer,
        mlp_norm: nn.Layer,
        mlp: nn.Layer,
        *,
        recompute: str | None = None,
        dropout: float = 0.0,
        drop_path: float = 0.0,
        out_norms: tuple[Any, Any] = (None, None),
    ) -> None:
        super().__init__()
        self._recompute = recompute
        self.attention_norm, self.attention, self.mlp_norm, self.mlp = attention_norm, attention, mlp_norm, mlp
        self.attention_out_norm, self.mlp_out_norm = out_norms
        self.dropout = Dropout(dropout)
        self.drop_path = DropPath(drop_path)

    def forward(self, hidden: paddle.Tensor, context: Context | None = None) -> paddle.Tensor:
        recompute = self._recompute == "full" and self.training
        if recompute and hidden.stop_gradient:  # A frozen block above frozen ones keeps no activations anyway.
            recompute = any(weight.trainable for weight in self.parameters())
        return _run(self._compute, hidden, context or Context(), recompute)

    def _compute(self, hidden: paddle.Tensor, context: Context) -> paddle.Tensor:
        normed = self.attention_norm(hidden)
        attended = _run(self.attention, normed, context, self._recompute == "full_attn" and self.training)
        attended = attended if self.attention_out_norm is None else self.attention_out_norm(attended)
        normed, hidden = self.mlp_norm(self._drop(attended), hidden)
        branch = self.mlp(normed, context) if getattr(self.mlp, "takes_context", False) else self.mlp(normed)
        branch = branch if self.mlp_out_norm is None else self.mlp_out_norm(branch)
        return ops.add(self._drop(branch), hidden)

    def _drop(self, branch: paddle.Tensor) -> paddle.Tensor:
        if self.training and (self.dropout.p or self.drop_path.p):
            return self.drop_path(self.dropout(branch))
        return branch


def plan_of_blocks(spec: BlockSpec, *, divisible: Mapping[str, int], head: list[str], vocabulary: list[str]) -> Plan:
    """The plan of a model that is `embeddings`, then blocks named `layers`, then `head`."""
    sections: dict[str, tuple[int, ...]] = {"layers.*.attention.qkv": spec.qkv_widths}
    if spec.gated:
        sections["layers.*.mlp.up"] = (spec.ffn_width, spec.ffn_width)
    return Plan(
        column=["layers.*.attention.qkv", "layers.*.mlp.up"],
        row=["layers.*.attention.out", "layers.*.mlp.down"],
        vocabulary=vocabulary,
        sections=sections,
        partial=["layers.*.attention.q_norm", "layers.*.attention.k_norm"] if spec.qk_norm else [],
        divisible=divisible,
        sequence=["layers.*"],
        stages=["embeddings", "layers.*"],
        head=head,
    )


def normal(std: float) -> paddle.ParamAttr:
    return paddle.ParamAttr(initializer=nn.initializer.Normal(std=std))


def written(section: Mapping[str, Any] | None) -> dict[str, Any]:
    """The keys of a config section that have a value."""
    return {key: value for key, value in (section or {}).items() if value is not None}


def _run(part: Callable[..., paddle.Tensor], x: paddle.Tensor, context: Context, recompute: bool) -> paddle.Tensor:
    if recompute and paddle.is_grad_enabled():
        return ops.recompute(part, x, context)
    return part(x, context)


# A multiply and an add, in the forward pass and twice in the backward pass.
TRAINING_FLOPS_PER_PRODUCT = 6


def pairs_in_row(block: BlockSpec, length: int) -> int:
    """Each of a row's tokens, counted once for every key that it sees."""
    seen = min(length, block.window or length)
    return seen * (seen + 1) // 2 + (length - seen) * seen if block.causal else length * length


def block_products(block: BlockSpec, tokens: int, pairs: int) -> int:
    """Multiplications in one block's forward pass, where `pairs` counts each query with each key that it sees."""
    attention_width = block.heads * block.head_dim
    projections = block.width * (2 * attention_width + 2 * block.kv_heads * block.head_dim)
    routed, router = (
        (0, 0) if (sparse := block.experts) is None else (sparse.per_token * sparse.ffn_width, sparse.count)
    )
    mlp = block.width * ((block.ffn_width + routed) * (3 if block.gated else 2) + router)
    return tokens * (projections + mlp) + pairs * 2 * attention_width
