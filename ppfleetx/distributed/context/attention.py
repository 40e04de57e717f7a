"""Attention over a shared sequence. An all-to-all gives each rank all positions of some heads, and back."""

from __future__ import annotations

import math
from collections.abc import Callable

import paddle
import paddle.distributed as dist

from ppfleetx.distributed import topology
from ppfleetx.distributed.context.positions import by_rank, end_to_end, linear_map, whole_length
from ppfleetx.distributed.timers import span
from ppfleetx.ops.precision import widened


def over_heads(
    qkv: paddle.Tensor, heads: int, kv_heads: int, attend: Callable[[paddle.Tensor, int, int], paddle.Tensor]
) -> paddle.Tensor:
    """`attend(qkv, heads, kv_heads)` for this rank's positions. It is given whole sequences, so masks are as ever."""
    if not (length := whole_length.get()):
        return attend(qkv, heads, kv_heads)
    ranks, (batch, each, width) = topology.current().cp.size, qkv.shape
    dim = width // (heads + 2 * kv_heads)
    copies = ranks // math.gcd(ranks, kv_heads)  # A key-value head goes to every rank that has one of its queries.
    own_heads, own_kv_heads = heads // ranks, kv_heads * copies // ranks

    def deal(part: paddle.Tensor) -> paddle.Tensor:
        q, *kv = paddle.split(part.reshape([batch * each, -1, dim]), [heads, kv_heads, kv_heads], axis=1)
        kv = [paddle.concat([one] * copies, axis=2) if copies > 1 else one for one in kv]
        by_head = paddle.concat([one.contiguous().reshape([batch, each, ranks, -1]) for one in (q, *kv)], axis=3)
        return to_sequences(by_head)

    def collect(whole: paddle.Tensor) -> paddle.Tensor:
        q, *kv = paddle.split(to_parts(whole), [count * dim for count in (own_heads, own_kv_heads, own_kv_heads)], 3)
        if copies > 1:
            kv = [widened(one.contiguous()).reshape([-1, copies, dim]).sum(1).astype(q.dtype) for one in kv]
        return paddle.concat([one.contiguous().reshape([batch, each, -1]) for one in (q, *kv)], axis=2)

    def to_sequences(part: paddle.Tensor) -> paddle.Tensor:
        sent = part.contiguous().reshape([batch, each, ranks, -1]).transpose([2, 0, 1, 3]).contiguous()
        return end_to_end(_all_to_all(sent.reshape([ranks * batch, each, -1])), length)

    def to_parts(whole: paddle.Tensor) -> paddle.Tensor:
        return _all_to_all(by_rank(whole)).reshape([ranks, batch, each, -1]).transpose([1, 2, 0, 3]).contiguous()

    attended = attend(linear_map(qkv, deal, collect), own_heads, own_kv_heads)
    return linear_map(attended, lambda whole: to_parts(whole).reshape([batch, each, -1]), to_sequences)


def _all_to_all(sent: paddle.Tensor) -> paddle.Tensor:
    axis, received = topology.current().cp, paddle.empty(sent.shape, sent.dtype)
    rows = [sent.shape[0] // axis.size] * axis.size
    with span("context"):
        dist.stream.alltoall_single(received, sent, rows, rows, axis.group, use_calc_stream=True)
    return received
