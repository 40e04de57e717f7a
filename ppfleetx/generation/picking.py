"""Sampling and scoring for all rows of a step, where their logits are. An accelerator answers in one download."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import paddle

from ppfleetx import device, ops
from ppfleetx.errors import DataError
from ppfleetx.generation.sampling import Sampler, TokenScore, adjusted, require_finite, score
from ppfleetx.ops.native.library import kernels

_ROWS_AT_ONCE = 64
"""It bounds the memory for float64 copies of the logits."""


class Pick(NamedTuple):
    row: int
    token: Sampler | int
    """What chooses it, unless it is given, as in a prompt."""
    top: int | None
    """How many of the likeliest to list beside its score. None asks for no score."""


def pick(logits: paddle.Tensor | np.ndarray, picks: Sequence[Pick]) -> list[tuple[int, TokenScore | None]]:
    if not picks:
        return []
    if isinstance(logits, np.ndarray):
        return _on_host(logits, picks)
    if logits.place.is_cpu_place():
        return _on_host(device.host_array(logits), picks)
    scored = [one.top for one in picks if one.top is not None]
    most = min(max(scored), logits.shape[1]) if scored else None
    with paddle.no_grad(), ops.autocast("float32"):
        starts = range(0, len(picks), _ROWS_AT_ONCE)
        table = paddle.concat([_table(logits, picks[start : start + _ROWS_AT_ONCE], most) for start in starts])
    return [_read(line, one) for line, one in zip(device.host_array(table).tolist(), picks, strict=True)]


def _on_host(logits: np.ndarray, picks: Sequence[Pick]) -> list[tuple[int, TokenScore | None]]:
    """The kernel does the common work. Penalties and lists of alternatives are left to NumPy."""
    if kernels() is None:
        tokens = [token.choose(logits[row]) if isinstance(token, Sampler) else token for row, token, _ in picks]
        return [
            (token, None if top is None else score(logits[row], token, top))
            for token, (row, _, top) in zip(tokens, picks, strict=True)
        ]
    logits = np.ascontiguousarray(logits, np.float32)
    table = np.zeros((len(picks), 10))  # The columns of `Pick` in sampling.cc.
    for line, (row, token, top) in zip(table, picks, strict=True):
        if isinstance(token, Sampler) and not token.adjusts:
            sampling = token.sampling
            top_k = min(sampling.top_k, logits.shape[1])
            line[:7] = (
                row,
                -1,
                sampling.temperature,
                top_k,
                sampling.top_p,
                sampling.temperature and token.draw(),
                top == 0,
            )
        else:
            given = token.choose(logits[row]) if isinstance(token, Sampler) else token
            if not 0 <= given < logits.shape[1]:
                raise DataError(f"The token {given} cannot be scored: the model's are 0 to {logits.shape[1] - 1}.")
            line[:7] = row, given, 0, 0, 1, 0, top == 0
    choosing = table[:, 1] < 0
    kernels().pick_tokens(logits.ctypes.data, logits.shape[1], table.ctypes.data, len(picks))
    found = []
    for (row, source, top), chosen, (_, number, *_, best, logprob, rank) in zip(
        picks, choosing, table.tolist(), strict=True
    ):
        require_finite(best)
        token = int(number)
        if chosen and isinstance(source, Sampler):
            source.record(token)
        own = TokenScore(token, logprob, int(rank), ()) if top == 0 else None
        found.append((token, score(logits[row], token, top) if top else own))
    return found


def _table(logits: paddle.Tensor, picks: Sequence[Pick], most: int | None) -> paddle.Tensor:
    """A line for each pick: its token, and a number that must be finite. Then, if any is scored, the scores."""
    logits = paddle.gather(logits, device.to_tensor([one.row for one in picks], "int64"))
    ids = paddle.arange(logits.shape[1], dtype="int64").unsqueeze(0)
    largest = logits.max(1, keepdim=True)
    # Unlike a maximum, a sum shows a NaN on every device.
    check = normaliser = _wide(largest) + _wide(paddle.exp(logits - largest)).sum(1, keepdim=True).log()
    tokens = device.to_tensor([[-1 if isinstance(one.token, Sampler) else one.token] for one in picks], "int64")
    if samplers := {index: one.token for index, one in enumerate(picks) if isinstance(one.token, Sampler)}:
        chosen, best = _choose(logits, samplers, ids)
        tokens, check = paddle.where(tokens < 0, chosen, tokens), check + best
    columns = [tokens, check]
    if most is not None:
        own = paddle.index_sample(logits, tokens)
        columns += [_wide(own) - normaliser, (logits > own).cast("int32").sum(1, keepdim=True) + 1]
    if most:
        # `topk` orders ties as it likes. The bits that float64 adds to a logit put the lower id first.
        wide = _wide(logits)
        likeliest = paddle.topk(wide - (wide.abs() + 1e-30) * (_wide(ids + 1) * 2.0**-48), most)[1]
        columns += [likeliest, paddle.index_sample(wide, likeliest) - normaliser]
    return paddle.concat([_wide(column) for column in columns], axis=1)


def _read(line: list[float], one: Pick) -> tuple[int, TokenScore | None]:
    require_finite(line[1])
    token = int(line[0])
    if isinstance(one.token, Sampler):
        one.token.record(token)
    if one.top is None:
        return token, None
    logprob, rank, *likeliest = line[2:]
    half = len(likeliest) // 2
    top = tuple(zip(map(int, likeliest[:half]), likeliest[half:], strict=True))
    return token, TokenScore(token, logprob, int(rank), top[: one.top])


def _choose(
    logits: paddle.Tensor, samplers: dict[int, Sampler], ids: paddle.Tensor
) -> tuple[paddle.Tensor, paddle.Tensor]:
    """`Sampler.choose` for each row, with the same draws and in float64 too. Also each row's best logit."""
    rows, size = logits.shape
    logits = _adjusted(_wide(logits), samplers)
    best = logits.max(1, keepdim=True)
    eligible = logits >= best
    drawing = {row: sampler for row, sampler in samplers.items() if sampler.sampling.temperature > 0}
    if drawing:
        # A greedy row is one that keeps only its best tokens, and draws 0.
        settings = np.tile([1.0, 1.0, 1.0, 0.0], (rows, 1))
        for row, sampler in drawing.items():
            sampling = sampler.sampling
            settings[row] = (
                sampling.temperature,
                sampling.top_k * (sampling.top_k < size),
                sampling.top_p,
                sampler.draw(),
            )
        temperature, top_k, top_p, draw = device.to_tensor(settings).split(4, axis=1)
        weights = paddle.exp((logits - best) / temperature)
        if most := int(settings[:, 1].max()):
            least = paddle.index_sample(paddle.topk(logits, most)[0], (top_k.cast("int64") - 1).clip(min=0))
            weights = weights * _wide((logits >= least) | (top_k == 0))
        if settings[:, 2].min() < 1:
            descending = paddle.sort(weights, axis=1, descending=True)
            covered = descending.cumsum(1)
            least = paddle.index_sample(descending, _first(covered >= top_p * covered[:, -1:], ids))
            weights = weights * _wide((weights >= least) | (top_p == 1))
        # A parallel sum may rise by a rounding error where the weight is 0.
        bounds = weights.cumsum(1) * _wide(weights > 0)
        eligible = bounds > draw * bounds.max(1, keepdim=True)
    return _first(eligible, ids), best


def _adjusted(logits: paddle.Tensor, samplers: dict[int, Sampler]) -> paddle.Tensor:
    found = {row: adjustment for row, sampler in samplers.items() if (adjustment := sampler.adjustment()) is not None}
    if not found:
        return logits
    index = device.to_tensor(np.concatenate([row * logits.shape[1] + ids for row, (ids, _) in found.items()]))
    terms = device.to_tensor(np.concatenate([terms for _, terms in found.values()], axis=1))
    flat = logits.reshape([-1])
    return paddle.scatter(flat, index, adjusted(paddle.gather(flat, index), terms, paddle.where)).reshape(logits.shape)


def _first(holds: paddle.Tensor, ids: paddle.Tensor) -> paddle.Tensor:
    """Each row's first column that does. The last if none does, which takes a NaN."""
    return paddle.where(holds, ids.expand(holds.shape), ids[:, -1:].expand(holds.shape)).min(1, keepdim=True)


def _wide(tensor: paddle.Tensor) -> paddle.Tensor:
    return tensor if tensor.dtype == paddle.float64 else tensor.cast("float64")
