"""A batch as one sequence of the tokens that its loss needs: no padding, and what rows begin with alike only once.

Under causal attention, a token's hidden state depends only on the tokens before it. So a prompt has the same states
before each of its answers, and the sum of their gradients can go back through one copy.
"""

from __future__ import annotations

import functools
import inspect
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import paddle
from paddle import nn

from ppfleetx import device
from ppfleetx import paddle_private as private
from ppfleetx.data.loading.language_batch import CheckedBatch
from ppfleetx.ops.cpu.gather import Gather
from ppfleetx.ops.layers import methods_of

# To save fewer of the tokens than this does not repay the copies.
_LEAST_SAVING = 0.04
# Of Paddle's layers, these treat every position alike, whatever lies beside it.
_POSITIONWISE = ("ppfleetx.", "paddle.distributed.", "paddle.nn.layer.container")


@dataclass
class Compaction:
    """The sequence is a tree, depth first: a token is followed by all that continue from it."""

    index: np.ndarray
    """[batch, length]: each place's token in the sequence, or -1."""
    originals: np.ndarray
    """For each token of the sequence, one of its places in the flattened batch."""
    depths: np.ndarray
    """How many tokens of its row come before it."""
    ends: np.ndarray | None
    """The first token that does not continue from it. None if no rows share any."""
    _masks: dict[int | None, dict[str, Any]] = field(default_factory=dict)

    @staticmethod
    def of(batch: CheckedBatch, share: bool) -> Compaction | None:
        """None where too little would be saved. Without `share`, it only leaves out the padding."""
        columns = np.arange(batch.tokens.shape[1])
        # A reward model reads the token after the last label.
        kept = np.flatnonzero(columns <= (batch.visible > 0).sum(axis=1, keepdims=True))
        depths = np.broadcast_to(columns - (0 if batch.starts is None else batch.starts), batch.tokens.shape).ravel()
        rows = np.split(kept, np.flatnonzero(depths[kept] == 0)[1:])
        contents = np.stack([batch.tokens.ravel(), batch.position_ids.ravel()], axis=1)
        if share:  # Then a row shares no more with any earlier row than with the one just before it.
            rows.sort(key=lambda row: contents[row].tobytes())
        index, originals, ends = np.full(len(contents), -1), np.empty_like(kept), np.empty_like(kept)
        count = 0
        for before, row in zip([kept[:0], *rows], rows, strict=False):
            length = min(len(before), len(row)) * share
            shared = int(np.append((contents[before[:length]] != contents[row[:length]]).any(axis=1), True).argmax())
            own = np.arange(count, count := count + len(row) - shared)
            index[row] = np.append(index[before[:shared]], own)
            originals[own], ends[index[row]] = row[shared:], count
        if count > (1 - _LEAST_SAVING) * index.size:
            return None
        originals = originals[:count]
        branches = ends[:count] if count < len(kept) else None
        return Compaction(index.reshape(batch.tokens.shape), originals, depths[originals], branches)

    def computed(self, values: np.ndarray) -> np.ndarray:
        """From [batch, length] to [1, tokens]."""
        return values.ravel()[None, self.originals]

    def starts(self, window: int | None = None) -> np.ndarray:
        """[1, tokens]: the first key that each sees. A window counts along its own row."""
        back = self.depths if window is None else np.minimum(self.depths, window - 1)
        return self.index.ravel()[None, self.originals - back]

    def mask(self, window: int | None) -> dict[str, Any]:
        """Arguments for `ops.attention`."""
        if window not in self._masks:
            ends = None if self.ends is None else device.to_tensor(self.ends[None])
            self._masks[window] = {"starts": device.to_tensor(self.starts(window)), "ends": ends, "window": None}
        return self._masks[window]

    def restored(self, hidden: paddle.Tensor) -> paddle.Tensor:
        """From [1, tokens, width] to [batch, length, width], with zeros in the padding."""
        return Gather(self.index, len(self.originals))(hidden)


def has_users_code(root: nn.Layer) -> bool:
    """Whether it holds a layer, hook or method of the user's, which may read the batch's shape or any position."""
    layers: list[Any] = [root]
    added: list[Any] = []
    for layer in layers:  # It grows. `sublayers` would take several times as long.
        if layer is None:
            continue
        own, methods = vars(layer), methods_of(layer.__class__)
        for hooks in (private.pre_hooks.of(layer), private.post_hooks.of(layer)):
            added += hooks.values()
        if not methods.isdisjoint(own):
            added += [own[name] for name in methods & own.keys()]
        layers += private.own_sublayers.of(layer).values()
    kinds: set[Any] = set(map(type, layers)) - {type(None)}
    is_foreign = any(not kind.__module__.startswith(_POSITIONWISE) or _is_users(kind.forward) for kind in kinds)
    return is_foreign or any(map(_is_users, added))


def _is_users(code: Any) -> bool:
    if isinstance(code, functools.partial):  # A layout wraps a `forward` in one.
        return any(_is_users(part) for part in (code.func, *code.args) if callable(part))
    if inspect.ismethod(code):
        return _is_users(code.__func__)
    # `functools.wraps` would copy `__module__`.
    home = getattr(code, "__globals__", {}).get("__name__", type(code).__module__)
    return not home.startswith(("ppfleetx.", "paddle."))
